// Complex values, as pairs of real ones. The rest of the builder hands its complex operands to these.
#pragma once

#include "ops/builder/val.h"

namespace weft::ops {

// The complex dtype whose parts have this one.
DType complex_type(DType part);
// As it lies in memory: a complex tensor is a real one with a last axis of two.
TensorType stored_type(TensorType type);

// The parts have one dtype, and broadcast.
Val complex(Val real_part, Val imaginary_part);
// These three take real values too.
Val real(Val z);
Val imag(Val z);
Val conj(Val z);

Val from_pairs(Val pairs);
Val to_pairs(Val z);

// A primitive that is linear in its complex inputs, or a product of two. Any other is Unsupported.
Val emit_on_parts(const Primitive& primitive, const Vals& inputs, const TensorType& result);
// An element-wise function. The result may be real, as that of abs is.
Val map_on_parts(std::string_view function, const Vals& inputs);

}  // namespace weft::ops
