#pragma once

#include "passes/problem.h"

namespace weft {

// A product whose left side is an element-wise function of inputs, and far larger than `block_bytes`, takes it in
// blocks of rows. The gradient of a language model's logits then never exists whole.
void block_products(Problem& problem, int64_t block_bytes);

}  // namespace weft
