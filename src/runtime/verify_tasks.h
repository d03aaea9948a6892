#pragma once

#include <span>

#include "passes/plan_memory.h"
#include "runtime/lowering.h"

namespace weft {

// Raises InvalidPlan unless each task finds its buffers written, held and not donated. `lifetimes` has one for each
// task.
void verify_tasks(const Lowering& lowering, std::span<const Lifetimes> lifetimes);

}  // namespace weft
