#include "core/memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <list>
#include <mutex>

#include "core/error.h"
#include "core/free_ranges.h"
#include "core/layout.h"
#include "core/scratch.h"
#include "core/system_memory.h"

namespace weft {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;
constexpr int64_t kRegionBytes = int64_t{1} << 30;
constexpr int64_t kLargestRequest = int64_t{1} << 46;
// Small blocks often outlive their neighbours, so they get regions of their own and do not split the large gaps.
constexpr int64_t kSmallBlock = int64_t{64} << 10;
constexpr int64_t kSmallRegionBytes = int64_t{32} << 20;
constexpr int64_t kLargestScratch = int64_t{4} << 20;  // more would not stay in a core's cache
constexpr size_t kScratchHeaps = 48;
constexpr auto kIdleTime = std::chrono::seconds(30);

#if defined(__SANITIZE_ADDRESS__)
constexpr bool kSanitized = true;
#elif defined(__has_feature)
constexpr bool kSanitized = __has_feature(address_sanitizer);
#else
constexpr bool kSanitized = false;
#endif

// Address space whose pages are touched from the low end up.
struct Region {
  char* mapping;
  char* base;
  int64_t bytes;
  bool for_small_blocks;
  FreeRanges gaps;
  int64_t recent_end = 0;   // the furthest that a block reached since the last decay
  int64_t touched_end = 0;  // no page past this is held

  char* take(int64_t length) {
    const std::optional<int64_t> offset = gaps.take(length);
    if (!offset) return nullptr;
    recent_end = std::max(recent_end, *offset + length);
    touched_end = std::max(touched_end, recent_end);
    return base + *offset;
  }

  void give_back(const char* block, int64_t length) { gaps.give_back(block - base, length); }

  bool is_unused() const { return gaps.longest() == bytes; }

  void drop_free_pages(int64_t from) {
    gaps.for_each([&](int64_t offset, int64_t length) {
      const int64_t first = round_up(std::max(offset, from), kHugePage);
      const int64_t last = (offset + length) / kHugePage * kHugePage;
      if (first < last) madvise(base + first, last - first, MADV_DONTNEED);
      if (offset + length == bytes) touched_end = std::min(touched_end, first);
    });
  }
};

class alignas(2 * kAlignment) Heap {
 public:
  std::mutex& mutex() { return mutex_; }
  // Its blocks are all short-lived, so they need not be kept apart.
  void use_for_scratch() { is_for_scratch_ = true; }

  Storage allocate(int64_t bytes) {
    const int64_t length = round_up(std::max<int64_t>(bytes, 1), kAlignment);
    const auto [region, block] = take(length);
    if (block == nullptr) return nullptr;
    return {block, [this, owner = region, length](void* freed) {
              const std::scoped_lock lock(mutex_);
              owner->give_back(static_cast<char*>(freed), length);
              use_.in_use -= length;
            }};
  }

  void release() {
    const std::scoped_lock lock(mutex_);
    for (Region& region : regions_) region.recent_end = 0;
    decay();
  }

  MemoryUse use() {
    const std::scoped_lock lock(mutex_);
    MemoryUse use = use_;
    for (const Region& region : regions_) use.reserved += region.touched_end;
    return use;
  }

  void reset_peak() {
    const std::scoped_lock lock(mutex_);
    use_.peak = use_.in_use;
  }

 private:
  std::pair<Region*, char*> take(int64_t length) {
    const std::scoped_lock lock(mutex_);
    if (length > kSmallBlock && std::chrono::steady_clock::now() - last_decay_ > kIdleTime) decay();
    const bool small = length <= kSmallBlock && !is_for_scratch_;
    for (auto region = regions_.begin();; ++region) {
      if (region == regions_.end()) {
        if (!add_region(std::max(length, next_region_bytes(small)), small) && !add_region(length, small)) {
          return {};
        }
        region = std::prev(regions_.end());
      }
      if (char* const block = region->for_small_blocks == small ? region->take(length) : nullptr) {
        use_.in_use += length;
        use_.peak = std::max(use_.peak, use_.in_use);
        return {&*region, block};
      }
    }
  }

  // One large region packs blocks best, and costs nothing until it is touched. Under a limit it would take what the
  // rest of the process needs, so there the heap grows by a share of what it has.
  int64_t next_region_bytes(bool small) const {
    const int64_t usual = small || is_for_scratch_ ? kSmallRegionBytes : kRegionBytes;
    if (!is_address_space_limited()) return usual;
    int64_t mapped = 0;
    for (const Region& region : regions_) mapped += region.for_small_blocks == small ? region.bytes : 0;
    return std::clamp(mapped / 4, usual / 32, usual);
  }

  bool add_region(int64_t length, bool small) {
    const int64_t bytes = round_up(length, kHugePage);
    void* const mapping = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return false;
    const auto address = reinterpret_cast<int64_t>(mapping);
    char* const base = static_cast<char*>(mapping) + (round_up(address, kHugePage) - address);
#ifdef MADV_HUGEPAGE
    if (!small) madvise(base, bytes, MADV_HUGEPAGE);
#endif
    regions_.push_back({static_cast<char*>(mapping), base, bytes, small, FreeRanges(bytes)});
    return true;
  }

  void decay() {
    regions_.remove_if([](const Region& region) {
      return region.recent_end == 0 && region.is_unused() && munmap(region.mapping, region.bytes + kHugePage) == 0;
    });
    for (Region& region : regions_) {
      region.drop_free_pages(region.recent_end);
      region.recent_end = 0;
    }
    last_decay_ = std::chrono::steady_clock::now();
  }

  std::mutex mutex_;
  bool is_for_scratch_ = false;
  std::list<Region> regions_;
  MemoryUse use_{};
  std::chrono::steady_clock::time_point last_decay_ = std::chrono::steady_clock::now();
};

// The shared heap, and then those for threads' scratch memory.
using Heaps = std::array<Heap, 1 + kScratchHeaps>;

Heaps& heaps() {
  static Heaps* const all = [] {
    auto* const made = new Heaps;  // never destroyed: tensors may outlive static destructors
    for (size_t i = 1; i < made->size(); ++i) (*made)[i].use_for_scratch();
    // A child forked while another thread allocates must not inherit a held lock.
    const auto lock = [] {
      for (Heap& heap : heaps()) heap.mutex().lock();
    };
    const auto unlock = [] {
      for (Heap& heap : heaps()) heap.mutex().unlock();
    };
    pthread_atfork(lock, unlock, unlock);
    return made;
  }();
  return *all;
}

// A thread's hold on a scratch heap: the first that has the fewest holders, so threads that come and go reuse a few.
class ScratchHold {
 public:
  ScratchHold() {
    const auto count = [](const std::atomic<int>& holders) { return holders.load(); };
    for (int seen = -1; seen < 0 || !holders_[index_].compare_exchange_strong(seen, seen + 1);) {
      index_ = std::ranges::min_element(holders_, {}, count) - holders_.begin();
      seen = holders_[index_];
    }
  }
  ScratchHold(const ScratchHold&) = delete;
  ~ScratchHold() { --holders_[index_]; }

  Heap& heap() const { return heaps()[1 + index_]; }

 private:
  static inline std::array<std::atomic<int>, kScratchHeaps> holders_{};
  size_t index_ = 0;
};

// AddressSanitizer only sees the ends of blocks that come from its own allocator.
Storage allocate_exactly(int64_t bytes) {
  void* block = nullptr;
  if (posix_memalign(&block, kAlignment, std::max<int64_t>(bytes, 1)) != 0) return nullptr;
  return {block, std::free};
}

Storage allocate_from(Heap& heap, int64_t bytes) {
  Storage storage;
  if (bytes >= 0 && bytes < kLargestRequest) {
    storage = kSanitized ? allocate_exactly(bytes) : heap.allocate(bytes);
    if (!storage && !kSanitized) {
      release_free_memory();
      storage = heap.allocate(bytes);
    }
  }
  if (!storage) fail(ErrorKind::Memory, "out of memory: cannot allocate ", bytes, " bytes");
  return storage;
}

}  // namespace

Storage allocate(int64_t bytes) { return allocate_from(heaps()[0], bytes); }

Storage allocate_scratch(int64_t bytes) {
  thread_local const ScratchHold hold;
  return allocate_from(bytes <= kLargestScratch ? hold.heap() : heaps()[0], bytes);
}

void release_free_memory() {
  for (Heap& heap : heaps()) heap.release();
  trim_malloc();
}

MemoryUse memory_use() {
  MemoryUse total{};
  for (Heap& heap : heaps()) {
    const MemoryUse use = heap.use();
    total = {total.in_use + use.in_use, total.peak + use.peak, total.reserved + use.reserved};
  }
  return total;
}

void reset_peak_memory() {
  for (Heap& heap : heaps()) heap.reset_peak();
}

}  // namespace weft
