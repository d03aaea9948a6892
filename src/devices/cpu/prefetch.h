// The one prefetcher. The processor's own run only a little ahead of a load, and a burst of prefetches stalls as a
// burst of loads does. So a kernel queues the memory that it will need next, and fetches it a few lines at a time while
// its arithmetic goes on.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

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

// Unused entries have no rows.
using PrefetchRanges = std::array<PrefetchRange, 4>;

// NOLINTBEGIN(performance-no-int-to-ptr)
[[gnu::always_inline]] inline void prefetch_to_read(uintptr_t line) {
  __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
}

// Fetched only to read, the line would have to be claimed from the other cores' caches in a second trip.
[[gnu::always_inline]] inline void prefetch_to_write(uintptr_t line) {
#ifdef __x86_64__
  asm volatile("prefetchw (%0)" : : "r"(line));  // the builtin gives this only under a target flag of its own
#else
  __builtin_prefetch(reinterpret_cast<const void*>(line), 1, 2);
#endif
}
// NOLINTEND(performance-no-int-to-ptr)

// A queue of ranges with one deadline. Work is counted in any unit that its user likes.
class Prefetcher {
 public:
  void clear() {
    queue_.clear();
    started_ = 0;
    lines_ = row_lines_ = rate_ = credit_ = 0;
    current_ = {};
  }

  void add(PrefetchRange range) {
    if (range.rows <= 0 || range.bytes <= 0) return;
    if (range.stride == range.bytes) range.bytes *= range.rows;
    if (range.stride == 0 || range.stride * range.rows == range.bytes) range.rows = 1;
    queue_.push_back(range);
    lines_ += range.rows * lines_in(reinterpret_cast<uintptr_t>(range.first), range.bytes);
  }

  // Aims to have fetched all that was added after so much work.
  void spread_over(int64_t work) { rate_ = ceil_div(lines_ << kFractionBits, std::max<int64_t>(work, 1)); }

  // Fetches what is due after one unit of work, in whole groups, so that the loop's length can be predicted. Even
  // results are fetched only to read: claiming them in bursts is up to a third slower from main memory.
  [[gnu::always_inline]] void step() {
    for (int64_t due = ceil_div(rate_, kGroup << kFractionBits) * kGroup; due > 0 && has_lines();) {
      const auto [first, count] = take(due);
      due -= count;
#pragma GCC unroll 1
      for (uintptr_t line = first; line < first + count * kCacheLine; line += kGroup * kCacheLine) {
        for (int64_t i = 0; i < kGroup; ++i) prefetch_to_read(line + i * kCacheLine);
      }
    }
  }

 private:
  friend class PrefetchList;

  static constexpr int kFractionBits = 20;
  static constexpr int64_t kGroup = 4;

  static int64_t lines_in(uintptr_t first, int64_t bytes) {
    return ceil_div(static_cast<int64_t>(first % kCacheLine) + bytes, kCacheLine);
  }

  // The next lines of the current row: the first one's address, and how many.
  [[gnu::always_inline]] std::pair<uintptr_t, int64_t> take(int64_t most) {
    const int64_t count = std::min(most, row_lines_);
    row_lines_ -= count;
    return {std::exchange(line_, line_ + count * kCacheLine), count};
  }

  // Starts the next row if this one is done.
  [[gnu::always_inline]] bool has_lines() {
    if (row_lines_ > 0) return true;
    if (--current_.rows > 0) {
      current_.first = static_cast<const char*>(current_.first) + current_.stride;
    } else if (started_ < queue_.size()) {
      current_ = queue_[started_++];
    } else {
      rate_ = 0;
      return false;
    }
    const auto row = reinterpret_cast<uintptr_t>(current_.first);
    line_ = row / kCacheLine * kCacheLine;
    row_lines_ = lines_in(row, current_.bytes);
    return true;
  }

  std::vector<PrefetchRange> queue_;
  size_t started_ = 0;
  PrefetchRange current_;  // from the row that is being fetched
  uintptr_t line_ = 0;
  int64_t row_lines_ = 0;  // that are left in it
  int64_t lines_ = 0;      // that were added
  int64_t rate_ = 0;       // lines for a unit of work, in fixed point
  int64_t credit_ = 0;
};

// For register tiles, which can spare neither the registers nor the branches to walk a queue: the lines that are due
// from some prefetchers, as one plain list to read and one to write. They are listed for as many tiles at once as fit.
class PrefetchList {
 public:
  // The next line of each list. A tile keeps it in registers.
  struct Cursor {
    uint64_t read;
    uint64_t write;
  };

  PrefetchList(std::span<Prefetcher> sources, int64_t work, int64_t tiles)
      : sources_(sources), tile_work_(ceil_div(work, std::max<int64_t>(tiles, 1))), unlisted_tiles_(tiles) {}

  // Gives how many times the tile should call step(), if it can.
  [[gnu::always_inline]] int64_t start_tile(Cursor& cursor) {
    if (listed_tiles_-- == 0) [[unlikely]]
      list();
    cursor = {next_[0], next_[1]};
    return steps_;
  }
  // At the end of the shorter list it stays on one line, which costs less than a branch.
  [[gnu::always_inline]] void step(Cursor& cursor) const {
    prefetch_to_read(lines_[cursor.read]);
    prefetch_to_write(lines_[cursor.write]);
    cursor.read += cursor.read < end_[0] ? 1 : 0;
    asm("" : "+r"(cursor.read));  // or GCC joins the two in a vector register, which the tile cannot spare
    cursor.write += cursor.write < end_[1] ? 1 : 0;
  }
  [[gnu::always_inline]] void end_tile(const Cursor& cursor) { next_ = {cursor.read, cursor.write}; }

  // For tests.
  std::span<const uintptr_t> lines_left(size_t list) const { return {&lines_[next_[list]], end_[list] - next_[list]}; }

 private:
  static constexpr int64_t kMostLines = 512;
  static constexpr int kFractionBits = Prefetcher::kFractionBits;
  static constexpr int64_t kGroup = Prefetcher::kGroup;

  [[gnu::noinline]] void list() {
    int64_t rate = 1;
    for (const Prefetcher& source : sources_) rate += source.rate_ * tile_work_;
    const int64_t tiles = std::max<int64_t>(std::min((kMostLines * 7 / 8 << kFractionBits) / rate, unlisted_tiles_), 1);
    unlisted_tiles_ -= tiles;
    listed_tiles_ = tiles - 1;
    std::array<uint64_t, 2> end = next_ = {0, kMostLines + kGroup};
    int64_t capacity = kMostLines;
    for (Prefetcher& source : sources_) {
      source.credit_ += tiles * tile_work_ * source.rate_;
      int64_t due = std::min(source.credit_ >> kFractionBits, capacity);
      source.credit_ -= due << kFractionBits;
      for (capacity -= due; due > 0 && source.has_lines();) {
        const auto [first, count] = source.take(due);
        uint64_t& own_end = end[source.current_.is_written ? 1 : 0];
        write_lines(&lines_[own_end], first, count);
        own_end += count;
        due -= count;
      }
    }
    for (const uint64_t last : end) lines_[last] = reinterpret_cast<uintptr_t>(this);
    steps_ = ceil_div(static_cast<int64_t>(std::max(end[0] - next_[0], end[1] - next_[1])), tiles);
    end_ = end;
  }

  // In whole groups, which spares short rows a loop over the rest.
  static void write_lines(uintptr_t* to, uintptr_t first, int64_t count) {
    using Pair = uintptr_t __attribute__((vector_size(2 * sizeof(uintptr_t))));
    Pair low = first + Pair{0, kCacheLine};
#pragma GCC unroll 1
    for (int64_t i = 0; i < count; i += kGroup, low += kGroup * kCacheLine) {
      const Pair high = low + 2 * kCacheLine;
      std::memcpy(to + i, &low, sizeof low);
      std::memcpy(to + i + 2, &high, sizeof high);
    }
  }

  std::span<Prefetcher> sources_;
  int64_t tile_work_;
  int64_t unlisted_tiles_;
  int64_t listed_tiles_ = 0;
  std::array<uint64_t, 2> next_{};
  std::array<uint64_t, 2> end_{};
  int64_t steps_ = 0;
  std::array<uintptr_t, 2 * (kMostLines + kGroup)> lines_;
};

}  // namespace weft::cpu
