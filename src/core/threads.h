#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

namespace weft {

// The engine is handed its threads, because two spinning pools in one process halve each other.
class Threads {
 public:
  using Task = void (*)(const void* context, int part);

  virtual ~Threads() = default;
  virtual int count() const = 0;

  // Calls work(0) ... work(parts - 1), each once, and waits. Parts may share a thread, so none may wait for another.
  // The first exception that a part throws is thrown again here.
  template <class Work>
  void run(int parts, const Work& work) const {
    if (parts == 1) {
      work(0);
    } else if (parts > 1) {
      run_catching(
          parts, [](const void* context, int part) { (*static_cast<const Work*>(context))(part); }, &work);
    }
  }

 protected:
  // `task` does not throw.
  virtual void dispatch(int parts, Task task, const void* context) const = 0;

 private:
  void run_catching(int parts, Task task, const void* context) const;
};

// Weft's own pool, for programs without PyTorch. A count of 1 starts no thread.
std::unique_ptr<Threads> make_thread_pool(int count);

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

// One of `parts` even shares of [0, total), cut at multiples of `quantum`.
inline Range share(int64_t total, int64_t parts, int64_t part, int64_t quantum = 1) {
  const int64_t units = (total + quantum - 1) / quantum;
  const auto edge = [&](int64_t p) {
    return std::min(total, (units / parts * p + std::min(p, units % parts)) * quantum);
  };
  return {edge(part), edge(part + 1)};
}

}  // namespace weft
