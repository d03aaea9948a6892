// Work along one axis that is not a reduction: scans, sorts and searches.
#pragma once

#include <functional>

#include "ops/builder/reduce.h"

namespace weft::ops {

// 0, 1, ... along `axis`, as a tensor that broadcasts to x.
Val positions_along(Val x, int64_t axis);
// Without that axis.
Val pick(Val x, int64_t axis, int64_t index);
Val reversed(Val x, int64_t axis);
// Moves x towards the axis's end, and lets `fill` in.
Val shifted(Val x, int64_t axis, int64_t distance, Scalar fill);
// `index` has x's rank, and broadcasts to it on the other axes.
Val take_along(Val x, int64_t axis, Val index);

// Inclusive. Bool is counted in int64, and the rest is added in its compute type.
Val running_sum(Val x, int64_t axis);
// An inclusive scan by any associative function, in linear work and logarithmic depth.
Val running(Val x, int64_t axis, const std::function<Val(Val earlier, Val later)>& combine);

// Values, and where on the axis each came from.
struct Sorted {
  Val values;
  Val positions;
};

// Of equal values the last wins, and so does the last NaN.
Sorted running_extreme(Val x, int64_t axis, bool is_max);
// Stable, with NaN the largest. It keeps `count` of them from `first` on, or all.
Sorted sorted(Val x, int64_t axis, bool descending = false, int64_t count = -1, int64_t first = 0);
// The inverse of take_along for a permutation, such as a sort's positions.
Val unsorted(Val x, int64_t axis, Val positions);

// A binary search along the last axis of `table`: how many of its elements are below each value, or with `right` not
// above it. NaN goes to the end. `table` is a vector, or has the values' sizes but for the last. Both have one dtype.
Val search(Val table, Val values, bool right);

// The row-major positions of the first `count` elements that are true, and then -1.
Val true_positions(Val mask, int64_t count);

// For each of `length` positions, how many of the int64 `ends` on the last axis are at or before it. That is the
// number of its segment.
Val segment_numbers(Val ends, int64_t length);

}  // namespace weft::ops
