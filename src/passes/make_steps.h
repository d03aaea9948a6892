#pragma once

#include <vector>

#include "passes/layouts.h"
#include "passes/step.h"

namespace weft {

// One step for each stored value, in the program's order. A loop takes in the element-wise values and views that lead
// to its value, down to those that are stored.
std::vector<Step> make_steps(const Problem& problem, const Placement& placement, const std::vector<bool>& constant,
                             Buffers& buffers);

}  // namespace weft
