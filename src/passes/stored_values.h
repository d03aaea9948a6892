#pragma once

#include <vector>

#include "passes/problem.h"

namespace weft {

// For each value, whether it gets memory. The other element-wise values are worked out inside each loop that reads
// them.
std::vector<bool> choose_stored_values(const Problem& problem, const std::vector<bool>& constant);

}  // namespace weft
