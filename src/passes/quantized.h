// Finds the products whose weight is made from bytes, as other libraries spell them, and lets QuantizedMatMul read the
// bytes. It is for devices that have a kernel for that.
#pragma once

#include "passes/problem.h"

namespace weft {

void find_quantized_products(Problem& problem);

}  // namespace weft
