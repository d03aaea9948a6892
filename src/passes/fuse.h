#pragma once

#include <vector>

#include "passes/step.h"

namespace weft {

// Merges each loop into the product or loop that makes its input, or else into a loop that reads the same, and drops
// the stores that this leaves unread. Constant steps come first in the result. A loop that writes one of the buffers
// `kept_apart` joins nothing but what makes its input. Without `merges` no loop joins anything.
std::vector<Step> fuse(std::vector<Step> steps, const Buffers& buffers, const std::vector<bool>& kept_apart,
                       bool merges);

}  // namespace weft
