#pragma once

#include "passes/problem.h"

namespace weft {

// Drops what no output needs.
void remove_dead_code(Problem& problem);

// Folds a frozen per-channel scale and shift into the convolution before it, and a sum into the scatter that feeds it.
// Joins the gradients of slices that do not meet. The program must have no dead code, and is left with none.
void fold(Problem& problem);

}  // namespace weft
