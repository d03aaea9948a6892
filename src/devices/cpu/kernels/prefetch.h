// Fetches a queue of stretches a few lines at a time while other work goes on. Unlike a set of Lookaheads it has one
// cursor, which is cheap enough to move every few dozen multiply-adds.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "devices/cpu/prefetch.h"

namespace weft::cpu {

class Prefetcher {
 public:
  void clear() {
    count_ = started_ = 0;
    bursts_ = bursts_per_step_ = 0;
    current_ = {};
    line_ = row_end_ = 0;
  }

  // A full queue drops the stretch.
  void add(PrefetchRange stretch) {
    if (stretch.rows <= 0 || stretch.bytes <= 0 || count_ == queue_.size()) return;
    if (stretch.stride == stretch.bytes) stretch = {stretch.first, 1, stretch.rows * stretch.bytes, 0};
    queue_[count_++] = stretch;
    bursts_ += stretch.rows * ceil_div(stretch.bytes, kBurstBytes);
  }

  // Aims to have fetched everything after so many calls of step().
  void spread_over(int64_t steps) { bursts_per_step_ = ceil_div(bursts_, std::max<int64_t>(steps, 1)); }

  [[gnu::always_inline]] void step() {
    uintptr_t line = line_;
    for (int64_t burst = bursts_per_step_; burst > 0; --burst, line += kBurstBytes) {
      if (line >= row_end_) [[unlikely]] {
        if (!start_row()) break;
        line = reinterpret_cast<uintptr_t>(current_.first);
      }
      // Even results are fetched only to read: claiming them in bursts is up to a third slower from main memory.
      for (int64_t offset = 0; offset < kBurstBytes; offset += kCacheLine) fetch_to_read(line + offset);
    }
    line_ = line;
  }

 private:
  static constexpr int64_t kBurstBytes = 4 * kCacheLine;

  [[gnu::always_inline]] bool start_row() {
    if (--current_.rows > 0) {
      current_.first = static_cast<const char*>(current_.first) + current_.stride;
    } else if (started_ < count_) {
      current_ = queue_[started_++];
    } else {
      bursts_per_step_ = 0;
      return false;
    }
    row_end_ = reinterpret_cast<uintptr_t>(current_.first) + current_.bytes;
    return true;
  }

  std::array<PrefetchRange, 8> queue_;
  size_t count_ = 0;
  size_t started_ = 0;
  int64_t bursts_ = 0;
  int64_t bursts_per_step_ = 0;
  PrefetchRange current_;  // from the row that is being fetched
  uintptr_t line_ = 0;
  uintptr_t row_end_ = 0;
};

}  // namespace weft::cpu
