// PyTorch's allocators over the engine's memory, which does the caching.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include "core/memory.h"

namespace weft::shim {

// Allocates on the current device.
c10::Allocator& device_allocator();
c10::DataPtr to_data_ptr(void* data, Storage owner, int device);
// Keeps as much of the contents as fits.
void resize_storage(const c10::Storage& storage, size_t bytes);
// Drops plans too.
void empty_all_caches();

// Host memory that reports itself as pinned. No copy needs that: each has read its source when it returns.
c10::Allocator& pinned_allocator();
bool is_pinned(const void* address);

}  // namespace weft::shim
