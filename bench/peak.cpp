// Measures what the machine can do at best, and prints it as JSON: float32 operations a second from a loop of nothing
// but multiply-adds, and bytes a second for working sets of several sizes. It shares no code with the engine.
#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <span>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
using Vector [[gnu::vector_size(kVectorBytes)]] = float;

// Enough independent sums to hide the latency of every multiply-add unit, yet all in registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kSums = 24;
#else
constexpr int kSums = 12;
#endif

// Volatile, so that the compiler can neither foresee nor drop the work.
volatile float unknown = 1;
thread_local volatile float result;

void multiply_and_add(int64_t rounds) {
  const Vector factor = Vector{} + unknown * 0.5F;
  const Vector term = Vector{} + unknown;
  Vector sums[kSums];
#pragma GCC unroll 24
  for (Vector& sum : sums) sum = Vector{} + unknown;
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Vector& sum : sums) sum = sum * factor + term;
  }
  Vector total{};
#pragma GCC unroll 24
  for (const Vector& sum : sums) total += sum;
  for (int lane = 0; lane < kVectorBytes / 4; ++lane) result = total[lane];
}

// Reads and writes each byte once. In place, since a write elsewhere would first read its line, at a cost not counted.
void update(std::span<Vector> data) {
  const Vector term = Vector{} + unknown;
  const size_t quarter = data.size() / 4;  // several streams keep more lines in flight
  for (size_t i = 0; i < quarter; ++i) {
#pragma GCC unroll 4
    for (size_t stream = 0; stream < 4; ++stream) data[stream * quarter + i] += term;
  }
}

// The least time in which all threads do work(thread), of several tries.
double best_seconds(int threads, int tries, const std::function<void(int)>& work) {
  using Clock = std::chrono::steady_clock;
  std::vector<Clock::time_point> marks;
  marks.reserve(tries + 1);
  std::barrier all(threads, [&]() noexcept { marks.push_back(Clock::now()); });
  std::vector<std::thread> team;
  team.reserve(threads);
  for (int thread = 0; thread < threads; ++thread) {
    team.emplace_back([&, thread] {
      all.arrive_and_wait();
      for (int i = 0; i < tries; ++i) {
        work(thread);
        all.arrive_and_wait();
      }
    });
  }
  for (std::thread& thread : team) thread.join();
  Clock::duration best = Clock::duration::max();
  for (int i = 0; i < tries; ++i) best = std::min(best, marks[i + 1] - marks[i]);
  return std::chrono::duration<double>(best).count();
}

}  // namespace

int main(int count, char** arguments) {
  const int threads = count == 2 ? std::atoi(arguments[1]) : 0;
  if (threads < 1) {
    std::fprintf(stderr, "usage: %s THREADS\n", arguments[0]);
    return 2;
  }
  constexpr int64_t kRounds = 1 << 20;
  const double flops = 2.0 * kRounds * kSums * kVectorBytes / sizeof(float) * threads;
  std::printf(R"({"flops": %g, "bandwidths": [)",
              flops / best_seconds(threads, 60, [](int) { multiply_and_add(kRounds); }));

  constexpr int64_t kLargest = int64_t{512} << 20;
  std::vector<Vector> memory(kLargest / kVectorBytes);
  for (int64_t bytes = int64_t{128} << 10; bytes <= kLargest; bytes *= 4) {
    const size_t share = bytes / kVectorBytes / threads;
    const int64_t passes = std::max<int64_t>(1, kLargest / 4 / bytes);
    const double seconds = best_seconds(threads, 10, [&](int thread) {
      for (int64_t pass = 0; pass < passes; ++pass) update(std::span(memory).subspan(thread * share, share));
    });
    std::printf("[%g, %g]%s", static_cast<double>(bytes), 2.0 * bytes * passes / seconds,
                bytes < kLargest ? ", " : "]}\n");
  }
}
