// Fetches a stretch of memory a little at a time while other work goes on. The processor's own prefetchers follow only
// plain streams, and a burst of prefetches stalls like a burst of loads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/layout.h"
#include "core/memory.h"

namespace weft::cpu {

class Prefetcher {
 public:
  // Aims to have fetched the `bytes` from `first` after `steps` calls of step(). The memory need not exist.
  void aim(uintptr_t first, int64_t bytes, int64_t steps) {
    const uintptr_t end = first + bytes;
    const bool continues = next_ <= end && next_ + 2 * bytes >= end;
    if (!continues) next_ = first;
    end_ = end;
    step_bytes_ =
        round_up(ceil_div(static_cast<int64_t>(end_ - next_), std::max<int64_t>(steps, 1)), kLinesAtOnce * kAlignment);
  }

  [[gnu::always_inline]] void step() {
    uintptr_t next = next_;
    for (const uintptr_t stop = std::min<uintptr_t>(next + step_bytes_, end_); next < stop;) {
      for (int line = 0; line < kLinesAtOnce; ++line, next += kAlignment) {
        __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);  // NOLINT(performance-no-int-to-ptr)
      }
    }
    next_ = next;
  }

 private:
  static constexpr int kLinesAtOnce = 4;

  uintptr_t next_ = 0;
  uintptr_t end_ = 0;
  int64_t step_bytes_ = 0;
};

}  // namespace weft::cpu
