#include "core/memory.h"

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <list>
#include <mutex>
#include <utility>

#include "core/error.h"
#include "core/free_ranges.h"
#include "core/layout.h"
#include "core/platform.h"

namespace weft {
namespace {

using platform::kHugePage;

constexpr int64_t kSharedMappingBytes = int64_t{1} << 30;
constexpr int64_t kArenaMappingBytes = int64_t{32} << 20;
constexpr int64_t kLargestRequest = int64_t{1} << 46;
constexpr int64_t kLargestSmallBlock = int64_t{64} << 10;
constexpr int64_t kMostBytesInAClass = 2 * kLargestSmallBlock;  // that wait to be taken again
constexpr int64_t kLargestScratch = int64_t{4} << 20;           // more would not stay in a core's cache
constexpr auto kIdleTime = std::chrono::seconds(30);

#if defined(__SANITIZE_ADDRESS__)
constexpr bool kSanitized = true;
#elif defined(__has_feature)
constexpr bool kSanitized = __has_feature(address_sanitizer);
#else
constexpr bool kSanitized = false;
#endif

// Address space whose pages are touched from the low end up.
struct Mapping {
  char* first;
  char* base;  // of its first huge page
  int64_t bytes;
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

  void drop_free_pages(int64_t from) {
    gaps.for_each([&](int64_t offset, int64_t length) {
      const int64_t start = std::max(offset, from);
      platform::drop_pages(base + start, offset + length - start);
      if (offset + length == bytes) touched_end = std::min(touched_end, round_up(start, kHugePage));
    });
  }
};

// Address-ordered first fit, which packs large blocks tightly. Small blocks are rounded up to a size class, four to
// each doubling, and a few of each class are kept apart, to be taken again without a search.
class alignas(2 * kAlignment) Heap {
 public:
  enum class Use : uint8_t { Shared, Scratch, SmallBlocks };

  explicit Heap(Use use) : use_(use) {}

  std::mutex& mutex() { return mutex_; }

  Storage allocate(int64_t bytes) {
    int64_t length = round_up(std::max<int64_t>(bytes, 1), kAlignment);
    if (use_ == Use::SmallBlocks) length = round_up(length, class_step(length));
    const Block block = take(length);
    if (block.data == nullptr) return nullptr;
    return {block.data, [this, block](void* /*data*/) { give_back(block); }};
  }

  void release() {
    const std::scoped_lock lock(mutex_);
    for (Mapping& mapping : mappings_) mapping.recent_end = 0;
    decay();
  }

  void add_use_to(MemoryUse& total) {
    const std::scoped_lock lock(mutex_);
    total.in_use += in_use_;
    total.peak += peak_;
    for (const Mapping& mapping : mappings_) total.reserved += mapping.touched_end;
  }

  void reset_peak() {
    const std::scoped_lock lock(mutex_);
    peak_ = in_use_;
  }

 private:
  struct Block {
    Mapping* mapping = nullptr;
    char* data = nullptr;
    int64_t length = 0;

    void free() const { mapping->gaps.give_back(data - mapping->base, length); }
  };

  static int64_t class_step(int64_t length) {
    return std::max(static_cast<int64_t>(std::bit_floor<uint64_t>(length - 1)) / 4, kAlignment);
  }

  std::vector<Block>* size_class(int64_t length) {
    if (use_ != Use::SmallBlocks) return nullptr;
    const int64_t step = class_step(length);
    return &classes_.at(4 * std::countr_zero<uint64_t>(step / kAlignment) + length / step - 1);
  }

  Block take(int64_t length) {
    const std::scoped_lock lock(mutex_);
    Block block;
    if (std::vector<Block>* const kept = size_class(length); kept != nullptr && !kept->empty()) {
      block = kept->back();
      kept->pop_back();
    } else {
      block = find_gap(length);
    }
    in_use_ += block.length;
    peak_ = std::max(peak_, in_use_);
    return block;
  }

  void give_back(const Block& block) {
    const std::scoped_lock lock(mutex_);
    in_use_ -= block.length;
    std::vector<Block>* const kept = size_class(block.length);
    if (kept == nullptr || std::ssize(*kept) * block.length >= kMostBytesInAClass) return block.free();
    kept->push_back(block);
  }

  Block find_gap(int64_t length) {
    if (std::chrono::steady_clock::now() - last_decay_ > kIdleTime) decay();
    for (Mapping& mapping : mappings_) {
      if (char* const data = mapping.take(length)) return {&mapping, data, length};
    }
    if (!add_mapping(std::max(length, next_mapping_bytes())) && !add_mapping(length)) return {};
    return {&mappings_.back(), mappings_.back().take(length), length};
  }

  // One large mapping packs blocks best, and costs nothing until it is touched. Under a limit it would take what the
  // rest of the process needs, so there the heap grows by a share of what it has.
  int64_t next_mapping_bytes() const {
    const int64_t usual = use_ == Use::Shared ? kSharedMappingBytes : kArenaMappingBytes;
    if (!platform::is_address_space_limited()) return usual;
    int64_t mapped = 0;
    for (const Mapping& mapping : mappings_) mapped += mapping.bytes;
    return std::clamp(mapped / 4, usual / 32, usual);
  }

  bool add_mapping(int64_t length) {
    const int64_t bytes = round_up(length, kHugePage);
    char* const first = static_cast<char*>(platform::map_pages(bytes + kHugePage));
    if (first == nullptr) return false;
    const auto address = reinterpret_cast<int64_t>(first);
    char* const base = first + (round_up(address, kHugePage) - address);
    if (use_ != Use::SmallBlocks) platform::prefer_huge_pages(base, bytes);
    mappings_.push_back({first, base, bytes, FreeRanges(bytes)});
    return true;
  }

  void decay() {
    for (std::vector<Block>& kept : classes_) {
      for (const Block& block : std::exchange(kept, {})) block.free();
    }
    mappings_.remove_if([](const Mapping& mapping) {
      return mapping.recent_end == 0 && mapping.gaps.longest() == mapping.bytes &&
             platform::unmap_pages(mapping.first, mapping.bytes + kHugePage);
    });
    for (Mapping& mapping : mappings_) mapping.drop_free_pages(std::exchange(mapping.recent_end, 0));
    last_decay_ = std::chrono::steady_clock::now();
  }

  Use use_;
  std::mutex mutex_;
  std::list<Mapping> mappings_;
  std::array<std::vector<Block>, 4 * std::bit_width<uint64_t>(kLargestSmallBlock / kAlignment / 4)> classes_;
  int64_t in_use_ = 0;
  int64_t peak_ = 0;
  std::chrono::steady_clock::time_point last_decay_ = std::chrono::steady_clock::now();
};

// One thread's own heaps, so that it waits for no other. Small blocks often outlive their neighbours, and here they do
// not split the large gaps.
struct Arena {
  Heap scratch{Heap::Use::Scratch};
  Heap small_blocks{Heap::Use::SmallBlocks};
  bool has_thread = false;
};

struct Heaps {
  Heap shared{Heap::Use::Shared};
  std::mutex mutex;  // of the list
  std::list<Arena> arenas;

  template <class Visit>
  void for_each(const Visit& visit) {
    visit(shared);
    for (Arena& arena : arenas) {
      visit(arena.scratch);
      visit(arena.small_blocks);
    }
  }
};

Heaps& heaps() {
  static Heaps* const all = [] {
    platform::lock_across_forks(
        [] {
          heaps().mutex.lock();
          heaps().for_each([](Heap& heap) { heap.mutex().lock(); });
        },
        [] {
          heaps().for_each([](Heap& heap) { heap.mutex().unlock(); });
          heaps().mutex.unlock();
        });
    return new Heaps;  // never destroyed: tensors may outlive static destructors
  }();
  return *all;
}

// An arena whose thread has ended goes to the next new thread.
Arena& own_arena() {
  thread_local Arena* arena = nullptr;
  if (arena != nullptr) return *arena;
  thread_local const struct Tenancy {
    ~Tenancy() {
      const std::scoped_lock lock(heaps().mutex);
      arena->has_thread = false;
    }
  } tenancy;
  const std::scoped_lock lock(heaps().mutex);
  const auto vacant = std::ranges::find(heaps().arenas, false, &Arena::has_thread);
  arena = vacant != heaps().arenas.end() ? &*vacant : &heaps().arenas.emplace_back();
  arena->has_thread = true;
  return *arena;
}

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

Storage allocate(int64_t bytes) {
  return allocate_from(bytes <= kLargestSmallBlock ? own_arena().small_blocks : heaps().shared, bytes);
}

Storage allocate_scratch(int64_t bytes) {
  if (bytes <= kLargestSmallBlock) return allocate(bytes);
  return allocate_from(bytes <= kLargestScratch ? own_arena().scratch : heaps().shared, bytes);
}

bool checks_each_allocation() { return kSanitized; }

void release_free_memory() {
  const std::scoped_lock lock(heaps().mutex);
  heaps().for_each([](Heap& heap) { heap.release(); });
  platform::trim_malloc();
}

MemoryUse memory_use() {
  MemoryUse total{};
  const std::scoped_lock lock(heaps().mutex);
  heaps().for_each([&](Heap& heap) { heap.add_use_to(total); });
  return total;
}

void reset_peak_memory() {
  const std::scoped_lock lock(heaps().mutex);
  heaps().for_each([](Heap& heap) { heap.reset_peak(); });
}

}  // namespace weft
