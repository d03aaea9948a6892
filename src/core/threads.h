// The engine is handed its threads, because two spinning pools in one process halve each other.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>

namespace weft {

// Work may be cut this much finer than there are threads, so that a slow core takes less of it.
inline constexpr int kMostPartsPerThread = 8;

class Threads {
 public:
  using Task = void (*)(const void* context, int part);

  virtual ~Threads() = default;
  virtual int count() const = 0;

  // Calls work(0) ... work(parts - 1), each once, and waits. Any thread may take any part, so none may wait for another
  // and no result may depend on which does. The first exception that a part throws is thrown again here.
  template <class Work>
  void run(int parts, const Work& work) const {
    if (parts == 1) {
      work(0);
    } else if (parts > 1) {
      run_catching(
          parts, [](const void* context, int part) { (*static_cast<const Work*>(context))(part); }, &work);
    }
  }

  // Calls `body` on this thread, with threads that stay together in one parallel region from its first run() to its
  // end.
  virtual void as_team(const std::function<void(const Threads& team)>& body) const { body(*this); }
  // Ends a team's parallel region, before code that is not Weft's runs. The next run() begins another.
  virtual void disband() const {}

 protected:
  // `task` does not throw.
  virtual void dispatch(int parts, Task task, const void* context) const = 0;

 private:
  void run_catching(int parts, Task task, const void* context) const;
};

// Lends threads to one team after another. A subclass only starts them and waits for them.
class ThreadPool : public Threads {
 public:
  using Helper = void (*)(void* team, int index);

  void as_team(const std::function<void(const Threads&)>& body) const final;

  // Starts helper(team, i) on a thread of its own for some or all i from 1 to count() - 1, and returns at once. If it
  // gives false none has started, and join() is not called.
  virtual bool fork(Helper helper, void* team) const = 0;
  virtual void join() const = 0;

 protected:
  void dispatch(int parts, Task task, const void* context) const final;
};

// Weft's own pool, for programs without PyTorch. A count of 1 starts no thread.
std::unique_ptr<Threads> make_thread_pool(int count);
const Threads& calling_thread();

// How many parts so many element operations are worth: no more than the threads while a part takes microseconds, and
// with `most_each` above 1 several for each thread once it takes hundreds.
int parts_for(double operations, int threads, int most_each = 1);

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
