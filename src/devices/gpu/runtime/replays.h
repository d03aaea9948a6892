// Queues a run of tasks with one call, when it meets the very addresses and numbers that it was once recorded with.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "devices/gpu/driver.h"

namespace weft::gpu {

// Shared by a device's recordings.
struct ReplayCounts {
  std::atomic<int64_t> tasks_held{0};
  std::atomic<int64_t> replays{0};
};

// The recordings of one run of tasks. Safe under threads.
class Replays {
 public:
  Replays(Driver& driver, ReplayCounts& counts, int64_t tasks) : driver_(driver), counts_(counts), tasks_(tasks) {}
  Replays(const Replays&) = delete;
  Replays& operator=(const Replays&) = delete;
  ~Replays() { counts_.tasks_held -= tasks_ * std::ssize(recordings_); }

  // What `work` queues must depend on nothing but `key`. False if nothing was queued, which is then the caller's to do.
  bool replay(std::vector<uint64_t> key, const std::function<void()>& work);

 private:
  struct Recorded {
    std::vector<uint64_t> key;
    std::unique_ptr<CapturedWork> recording;
  };

  bool keeps_coming(const std::vector<uint64_t>& key);
  bool make_room();

  Driver& driver_;
  ReplayCounts& counts_;
  int64_t tasks_;
  std::mutex mutex_;
  std::vector<Recorded> recordings_;  // the one that was used last comes last
  std::deque<size_t> misses_;         // hashes of the latest keys that had none
  int64_t attempts_ = 0;
  int64_t hits_ = 0;
};

}  // namespace weft::gpu
