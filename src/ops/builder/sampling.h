// Weighted sums of a few elements each, at places that tensors give, and their transposes. Sums have the compute type.
#pragma once

#include "ops/builder/val.h"

namespace weft::ops {

// What each output along one axis reads. Both are [outputs, taps], and absent weights are 1.
struct Filter {
  Val positions;
  Val weights{};
  bool skips_zeros = false;  // a tap of no weight passes on no NaN
};

Val resample(Val x, int64_t axis, const Filter& filter);
Val resample_transposed(Val g, int64_t axis, const Filter& filter, int64_t length);

// What each point reads along one spatial axis. Both broadcast to [N, taps, points].
struct AxisTaps {
  Val places;  // whole floats. One that is outside the axis, or NaN, reads zero.
  Val weights;
};

// [N, C, spatial...] -> [N, C, points]
Val sample(Val x, const std::vector<AxisTaps>& axes);
Val spread(Val g, const std::vector<AxisTaps>& axes, const Dims& spatial);

}  // namespace weft::ops
