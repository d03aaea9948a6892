// A device's memory, kept for reuse. OpenCL's buffers have no addresses, so each block is given a range of made-up
// ones, which the host can add offsets to but never read, and which a launch turns back into a block and an offset.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "core/memory.h"
#include "devices/gpu/driver.h"

namespace weft::gpu {

// Safe under threads. It must outlive what it gives. A block is reused at once, since the one queue runs in order.
class MemoryPool {
 public:
  explicit MemoryPool(Driver& driver) : driver_(driver) {}

  Storage allocate(int64_t bytes);

  struct Location {
    Block block;
    int64_t offset;
    std::optional<int64_t> block_bytes;  // as many as were asked for; unknown in another's memory

    // Raises unless the bytes from `low` to `high`, counted from the offset, lie in the block.
    void check_bounds(int64_t low, int64_t high) const;
  };
  // Raises if the address is not in a block that is in use.
  Location locate(const void* address) const;

  MemoryUse use() const;
  void reset_peak();
  void release_idle();

 private:
  struct Allocation {
    Block block;
    int64_t capacity;
    int64_t bytes;
  };
  using Allocations = std::map<uintptr_t, Allocation>;

  Allocations::node_type take_block(int64_t capacity);
  void give_back(void* address);
  void drop_idle();

  Driver& driver_;
  mutable std::mutex mutex_;
  Allocations in_use_;
  // By capacity and then by address, whatever the order of their freeing, so that a steady loop meets the same ones.
  std::map<std::pair<int64_t, uintptr_t>, Allocations::node_type> idle_;
  MemoryUse use_{};
};

}  // namespace weft::gpu
