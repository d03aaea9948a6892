#pragma once

#include "passes/problem.h"

namespace weft {

// Computes only the slice of a value that is read. A classifier that reads one token thus spares its last layer the
// others.
void narrow_values(Problem& problem);

}  // namespace weft
