#pragma once

#include <cstdint>

#include "core/dlpack.h"

namespace weft::python {

// A hash of a few runs of a tensor's bytes, spread evenly from its first to its last; of all of them if it is small.
// It tells of writes that PyTorch does not count, so long as they reach one of those runs. The memory is the host's.
uint64_t fingerprint(const dlpack::View& view);

// Asks for those runs, so that the cache misses of many tensors overlap.
void prefetch_samples(const dlpack::View& view);

}  // namespace weft::python
