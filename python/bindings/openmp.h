#pragma once

#include <memory>

#include "core/threads.h"

namespace weft::python {

// PyTorch's `count` threads, or as many as the cgroup's quota allows: those of its OpenMP runtime, or of Weft's own
// pool if it has none. Needs the GIL.
std::shared_ptr<const Threads> pytorch_threads(int count);

bool uses_openmp();

// A forked child has none of its parent's OpenMP threads, and would wait for them for ever.
bool is_forked();

}  // namespace weft::python
