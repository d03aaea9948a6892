// The rules that hold between passes. Each function raises InvalidPlan for the first that is broken.
#pragma once

#include <span>

#include "passes/schedule.h"
#include "passes/verify/invalid_plan.h"

namespace weft {

// Each node meets its primitive's contract, and views stay inside their sources. The program has no dead code.
void verify_program(const Problem& problem);

// Each access lies inside its buffer, at the size that this really has. A buffer is whole before it is read, and is not
// written after that. Outputs are whole at the end. Donations meet their conditions.
void verify_schedule(const Problem& problem, const Schedule& schedule);

// Each `to` may lie in the memory of its `from`: from the first write of `to` on, the only read of `from` is that
// write's own, of the element that it replaces.
void verify_shared_memory(const Schedule& schedule, std::span<const Donation> pairs);

}  // namespace weft
