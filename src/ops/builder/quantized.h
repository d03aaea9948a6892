// Products by quantised weights, whose format is in ops/quantization.h.
#pragma once

#include "ops/builder/val.h"

namespace weft::ops {

struct Panels {
  Val codes;
  Val scales;
  Val offsets{};
};

// x [M, K] times a weight of so many columns, in float32. Raises if the sizes do not fit.
Val quantized_product(Val x, const Panels& weight, int64_t columns, prim::Activations activations, Val row_count = {});

// The weight as a float32 [columns, depth].
Val dequantized(const Panels& weight, int64_t columns, int64_t depth);

// These take a matrix with a row for each column of the weight: its int8 codes, or its scales or offsets by group.
Val codes_in_panels(Val codes);
Val groups_in_panels(Val table);

}  // namespace weft::ops
