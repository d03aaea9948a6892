// Random tensors from which the distributions are made. Each call draws afresh.
#pragma once

#include "ops/call.h"

namespace weft::ops {

// float32 in [0, 1), with 24 random bits.
Val draw(const Call& c, const Dims& sizes);
// In [0, 1), in the wide type, with no more bits than `dtype` holds, so that narrowing cannot round up to 1.
Val uniform(const Call& c, const Dims& sizes, DType dtype);
// float64 in (0, 1), for a result of `dtype`. It is never 0, whose logarithm is often taken.
Val open_uniform(const Call& c, const Dims& sizes, DType dtype = DType::F64);
// Standard, in the wide type.
Val normal(const Call& c, const Dims& sizes, DType dtype);

}  // namespace weft::ops
