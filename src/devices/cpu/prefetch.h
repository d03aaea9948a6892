// Memory that a kernel will need next. The processor's own prefetchers run only a little ahead of a load, and a burst
// of prefetches stalls as a burst of loads does, so kernels fetch it line by line while their arithmetic goes on.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "core/layout.h"
#include "core/threads.h"

namespace weft::cpu {

inline constexpr int64_t kCacheLine = 64;

// `rows` runs of `bytes`, `stride` bytes apart. The memory need not exist.
struct PrefetchRange {
  const void* first = nullptr;
  int64_t rows = 0;
  int64_t bytes = 0;
  int64_t stride = 0;
  bool is_written = false;

  // One of so many even shares of each row.
  PrefetchRange share(int64_t parts, int64_t part) const {
    const Range own = weft::share(bytes, parts, part, kCacheLine);
    return {static_cast<const char*>(first) + own.begin, rows, own.size(), stride, is_written};
  }
};

// Set in the address of a line that will be written. Fetched only to read, it would have to be claimed from the other
// cores' caches in a second trip.
inline constexpr uintptr_t kToWrite = 1;

// What a sink will touch for one block. Unused entries have no rows.
using PrefetchRanges = std::array<PrefetchRange, 4>;

// Deals out the lines of one stretch evenly over some amount of work.
class Lookahead {
 public:
  static constexpr int kFractionBits = 20;
  // Lines are written in whole groups, which spares short rows a loop over the rest. A list needs that much spare room.
  static constexpr int64_t kGroup = 4;

  // Lines for a unit of work, in fixed point.
  int64_t rate() const { return rows_ == 0 ? 0 : rate_; }

  void aim(PrefetchRange stretch, int64_t work) {
    if (stretch.rows > 1 && (stretch.stride == stretch.bytes || stretch.stride == 0)) {
      if (stretch.stride != 0) stretch.bytes *= stretch.rows;
      stretch.rows = 1;
    }
    rows_ = stretch.rows;
    if (rows_ == 0) return;
    bytes_ = stretch.bytes;
    stride_ = stretch.stride;
    mark_ = stretch.is_written ? kToWrite : 0;
    start_row(reinterpret_cast<uintptr_t>(stretch.first));
    rate_ = ceil_div(rows_ * lines_ << kFractionBits, std::max<int64_t>(work, 1));
    credit_ = 0;
  }

  // Writes the lines that are due after `work` more, as far as they fit before `end`, and returns where they stop.
  [[gnu::always_inline]] uintptr_t* advance(int64_t work, uintptr_t* lines, const uintptr_t* end) {
    if (rows_ == 0) return lines;
    credit_ += work * rate_;
    int64_t due = std::min<int64_t>(credit_ >> kFractionBits, end - lines);
    credit_ -= due << kFractionBits;
    while (due > 0) {
      const int64_t count = std::min(due, lines_);
      const uintptr_t first = line_;
      Group group = first + Group{0, 1, 2, 3} * kCacheLine;
#pragma GCC unroll 1
      for (int64_t i = 0; i < count; i += kGroup, group += kGroup * kCacheLine) {
        std::memcpy(lines + i, &group, sizeof group);
      }
      lines += count;
      due -= count;
      line_ = first + count * kCacheLine;
      lines_ -= count;
      if (lines_ > 0 || --rows_ == 0) break;
      start_row(row_ + stride_);
    }
    return lines;
  }

 private:
  using Group = uintptr_t __attribute__((vector_size(kGroup * sizeof(uintptr_t))));

  void start_row(uintptr_t row) {
    row_ = row;
    line_ = row / kCacheLine * kCacheLine + mark_;
    lines_ = ceil_div(static_cast<int64_t>(row % kCacheLine) + bytes_, kCacheLine);
  }

  uintptr_t row_ = 0;
  uintptr_t line_ = 0;
  uintptr_t mark_ = 0;
  int64_t lines_ = 0;  // left in this row
  int64_t rows_ = 0;
  int64_t bytes_ = 0;
  int64_t stride_ = 0;
  int64_t rate_ = 0;
  int64_t credit_ = 0;
};

[[gnu::always_inline]] inline void fetch_to_read(uintptr_t line) {
  __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

[[gnu::always_inline]] inline void fetch_to_write(uintptr_t line) {
#ifdef __x86_64__
  asm volatile("prefetchw (%0)" : : "r"(line));  // the builtin gives this only under a target flag of its own
#else
  __builtin_prefetch(reinterpret_cast<const void*>(line), 1, 2);  // NOLINT(performance-no-int-to-ptr)
#endif
}

[[gnu::always_inline]] inline void fetch_line(uintptr_t line) {
  (line & kToWrite) == 0 ? fetch_to_read(line) : fetch_to_write(line);
}

}  // namespace weft::cpu
