#include "devices/gpu/runtime/memory_pool.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "core/error.h"
#include "core/layout.h"

namespace weft::gpu {
namespace {

// Idle blocks may add up to the peak in use and this much more. Beyond that, sizes have moved on.
constexpr int64_t kSpareBytes = int64_t{64} << 20;

// Eight sizes to each doubling, so that nearly equal requests share blocks.
int64_t size_class(int64_t bytes) {
  const auto grain = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 8);
  return round_up(std::max<int64_t>(bytes, 1), std::max<int64_t>(grain, 4));
}

// Far above any host's memory, and never used twice, even by two devices.
uintptr_t new_address_range(int64_t bytes) {
  static std::atomic<uintptr_t> next{uintptr_t{1} << 62};
  return next.fetch_add(round_up(bytes + 1, 4096));
}

}  // namespace

Storage MemoryPool::allocate(int64_t bytes) {
  const DriverInfo& info = driver_.info();
  if (bytes < 0 || bytes > info.largest_block) {
    fail(ErrorKind::Memory, "out of memory: got a request for ", bytes, " bytes, but the largest buffer of ",
         info.description, " is ", info.largest_block);
  }
  std::unique_lock lock(mutex_);
  const auto placed = in_use_.insert(take_block(std::min(size_class(bytes), info.largest_block))).position;
  placed->second.bytes = bytes;
  use_.in_use += placed->second.capacity;
  use_.peak = std::max(use_.peak, use_.in_use);
  void* const address = reinterpret_cast<void*>(placed->first);  // NOLINT(performance-no-int-to-ptr)
  lock.unlock();
  return {address, [this](void* freed) { give_back(freed); }};
}

MemoryPool::Allocations::node_type MemoryPool::take_block(int64_t capacity) {
  const auto idle = idle_.lower_bound({capacity, 0});
  if (idle != idle_.end() && idle->first.first <= capacity + capacity / 4) {
    return std::move(idle_.extract(idle).mapped());
  }
  const int64_t total = driver_.info().memory_bytes;
  if (use_.reserved + capacity > total || use_.reserved - use_.in_use > use_.peak + kSpareBytes) drop_idle();
  const auto refuse = [&] {
    fail(ErrorKind::Memory, "out of memory: got a request for ", capacity, " bytes, with ", use_.in_use, " of the ",
         total, " of ", driver_.info().description, " in use");
  };
  if (use_.reserved + capacity > total) refuse();
  Block block = 0;
  for (bool is_retry = false; block == 0; is_retry = true) {
    try {
      block = driver_.allocate(capacity);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::Memory) throw;
      if (is_retry) refuse();
      drop_idle();
      driver_.wait();  // until then, queued work may hold the blocks
    }
  }
  use_.reserved += capacity;
  Allocations made{{new_address_range(capacity), {block, capacity, 0}}};
  return made.extract(made.begin());
}

void MemoryPool::give_back(void* address) {
  const std::lock_guard lock(mutex_);
  Allocations::node_type node = in_use_.extract(reinterpret_cast<uintptr_t>(address));
  const int64_t capacity = node.mapped().capacity;
  use_.in_use -= capacity;
  idle_.emplace(std::pair(capacity, reinterpret_cast<uintptr_t>(address)), std::move(node));
}

void MemoryPool::drop_idle() {
  for (const auto& [key, node] : idle_) driver_.release(node.mapped().block);
  idle_.clear();
  use_.reserved = use_.in_use;
}

void MemoryPool::Location::check_bounds(int64_t low, int64_t high) const {
  if (!block_bytes) return;
  check(offset + low >= 0 && offset + high <= *block_bytes, "got a tensor that spans bytes ", offset + low, " to ",
        offset + high, " of its storage, which has ", *block_bytes);
}

MemoryPool::Location MemoryPool::locate(const void* address) const {
  const auto wanted = reinterpret_cast<uintptr_t>(address);
  const std::lock_guard lock(mutex_);
  if (auto found = in_use_.upper_bound(wanted); found != in_use_.begin()) {
    const auto& [start, allocation] = *--found;
    const auto offset = static_cast<int64_t>(wanted - start);
    if (offset >= 0 && offset <= allocation.bytes) return {allocation.block, offset, allocation.bytes};
  }
  fail(ErrorKind::Value, "got a tensor whose memory is not on ", driver_.info().description);
}

MemoryUse MemoryPool::use() const {
  const std::lock_guard lock(mutex_);
  return use_;
}

void MemoryPool::reset_peak() {
  const std::lock_guard lock(mutex_);
  use_.peak = use_.in_use;
}

void MemoryPool::release_idle() {
  const std::lock_guard lock(mutex_);
  drop_idle();
}

}  // namespace weft::gpu
