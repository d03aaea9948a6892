// Whole random programs on the CPU device. WEFT_TEST_PROGRAMS="5000 1000" runs 1000 of them, from seed 5000.
#include <algorithm>
#include <iostream>
#include <sstream>

#include "core/error.h"
#include "passes/coverage.h"
#include "passes/random_program.h"
#include "support/scoped_settings.h"

namespace weft::test::random_program_test {
namespace {

// Enough to reach everything.
constexpr uint64_t kSamplePrograms = 1000;
constexpr int kMostFailures = 20;

// Any number of threads on one core, with the parts in an order that changes from call to call.
class ShuffledThreads final : public Threads {
 public:
  ShuffledThreads(int count, uint64_t seed) : count_(count), rng_(seed) {}
  int count() const override { return count_; }

 protected:
  void dispatch(int parts, Task task, const void* context) const override {
    for (const int64_t part : rng_.permutation(parts)) task(context, static_cast<int>(part));
  }

 private:
  int count_;
  mutable Rng rng_;
};

std::string some_optimisations(Rng& rng) {
  if (rng.chance(0.1)) return "all";
  std::string names;
  for (int count = rng.pick({1, 1, 3}); count > 0; --count) {
    names += text(kOptimisationNames[rng.integer(0, kOptimisationNames.size() - 1)], ",");
  }
  return names;
}

bool are_identical(const std::vector<Tensor>& a, const std::vector<Tensor>& b) {
  const auto same = [](double x, double y) { return x == y || (x != x && y != y); };
  return std::ranges::equal(
      a, b, [&](const Tensor& x, const Tensor& y) { return std::ranges::equal(values_of(x), values_of(y), same); });
}

void try_program(uint64_t seed, const Threads& pool) {
  Rng rng(seed ^ 0x5eed);
  RandomProgram program(seed);
  const ScopedCaches caches(program.caches());
  SCOPED_TRACE(text("program ", seed, ", with an L2 of ", program.caches().l2, "\n", program.listing()));
  const auto some_threads = [&] { return rng.chance(0.7) ? rng.integer(1, 4) : rng.integer(5, 64); };
  for (const std::string& target : cpu_targets()) {
    const Device& device = cpu_device(target);
    EXPECT_TRUE(program.agrees(program.run(device, nullptr))) << target << ", 1 thread";
    const bool has_real_threads = rng.chance(0.2);
    const ShuffledThreads many(has_real_threads ? pool.count() : static_cast<int>(some_threads()), seed);
    const std::vector<Tensor> results = program.run(device, has_real_threads ? &pool : &many);
    EXPECT_TRUE(program.agrees(results)) << target << ", " << many.count() << " threads";
    EXPECT_TRUE(are_identical(program.run(device, &many), results)) << target << ", " << many.count() << " threads";
  }
  const std::string disabled = some_optimisations(rng);
  const ScopedVariable without("WEFT_DISABLE", disabled);
  const ShuffledThreads few(static_cast<int>(some_threads()), seed);
  EXPECT_TRUE(program.agrees(program.run(cpu_device(), &few))) << few.count() << " threads, without " << disabled;
}

std::vector<std::string> all_to_reach() {
  std::vector<std::string> names{"fold: fma",
                                 "fold: le",
                                 "fold: add",
                                 "fold: autocast",
                                 "fold: patches",
                                 "narrow: matmul",
                                 "narrow: attention",
                                 "narrow: reduce",
                                 "region: loops into kernels",
                                 "region: loops into kernels, with halos",
                                 "region: convolutions, with halos",
                                 "region: reductions",
                                 "matmul: matmul",
                                 "matmul: matmul (dots)",
                                 "attention: attention by rows",
                                 "attention: attention by panels",
                                 "attention_backward: attention gradient",
                                 "max_pool: max pool",
                                 "max_pool_backward: max pool gradient",
                                 "sum_pool: sum pool",
                                 "sum_pool_backward: sum pool",
                                 "gather: gather",
                                 "gather: gather rows",
                                 "scatter: scatter",
                                 "scatter: scatter rows",
                                 "scan: lines",
                                 "sort: radix",
                                 "conv: planar",
                                 "conv_input_grad: planar",
                                 "max_pool: planar pool",
                                 "matmul: matmul (tiny)",
                                 "own width: uint8",
                                 "own width: int32",
                                 "own width: copy of short floats",
                                 "resample: routine",
                                 "fourier: routine",
                                 "recurrence: routine"};
  for (const std::string primitive : {"conv", "conv_input_grad", "conv_weight_grad"}) {
    const char* const suffix = primitive == "conv_weight_grad" ? " weight gradient" : "";
    for (const char* kernel : {"depthwise", "narrow groups"}) names.push_back(text(primitive, ": ", kernel, suffix));
    for (const char* kernel : {"direct convolution", "winograd, weights whole", "winograd, weights in cache"}) {
      names.push_back(text(primitive, ": ", kernel));
    }
  }
  for (const std::string_view pass : std::span(kOptimisationNames).first(static_cast<size_t>(Optimisation::Rows))) {
    names.push_back(text("pass: ", pass));
  }
  for (const std::string_view chain : all_chains()) names.push_back(text("chain: ", chain));
  return names;
}

TEST(RandomPrograms, MatchTheReferenceAndReachEveryPassChainAndKernel) {
  uint64_t first = 0;
  uint64_t count = std::getenv("WEFT_TEST_FULL") != nullptr ? 5 * kSamplePrograms : kSamplePrograms;
  const char* const range = std::getenv("WEFT_TEST_PROGRAMS");
  ASSERT_TRUE(range == nullptr || std::istringstream(range) >> first >> count)
      << "WEFT_TEST_PROGRAMS is '" << range << "', not a first seed and a count";
  const std::unique_ptr<Threads> pool = make_thread_pool(3);
  start_coverage();
  const testing::TestResult& so_far = *testing::UnitTest::GetInstance()->current_test_info()->result();
  for (uint64_t seed = first; seed < first + count && so_far.total_part_count() < kMostFailures; ++seed) {
    EXPECT_NO_THROW(try_program(seed, *pool)) << "program " << seed;
  }
  if (HasFailure()) return;
  const std::map<std::string, int64_t> reached = coverage();
  if (range != nullptr) {
    for (const auto& [name, times] : reached) std::cout << times << "\t" << name << "\n";
  }
  if (count < kSamplePrograms) return;
  for (const std::string& name : all_to_reach()) EXPECT_TRUE(reached.contains(name)) << "no program reached " << name;
}

}  // namespace
}  // namespace weft::test::random_program_test
