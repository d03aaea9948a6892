// The heaps behind workspaces, saved tensors and packed weights. They keep freed pages, so that a steady loop takes no
// page faults, and hand back those that have been idle for a while.
#pragma once

#include <cstdint>
#include <memory>

namespace weft {

using Storage = std::shared_ptr<void>;

inline constexpr int64_t kAlignment = 64;

// Uninitialised and aligned to kAlignment. Safe under threads. Raises a Memory error when it cannot be had.
Storage allocate(int64_t bytes);

// The same for memory that only the calling thread will work in. It gets what that thread had before, which is still in
// its core's cache: writing to lines that another core holds can take longer than the arithmetic.
Storage allocate_scratch(int64_t bytes);
// Under AddressSanitizer, which would miss an overrun from one part of a block into the next.
bool checks_each_allocation();

// Hands every free page back to the system.
void release_free_memory();

struct MemoryUse {
  int64_t in_use;
  int64_t peak;      // of in_use
  int64_t reserved;  // in use, or kept for reuse
};
MemoryUse memory_use();
void reset_peak_memory();

}  // namespace weft
