// Views, reshapes and concatenation. Axes given here are in range; sizes are checked.
#pragma once

#include "ops/builder/val.h"

namespace weft::ops {

// These raise on overflow.
int64_t checked_add(int64_t a, int64_t b);
int64_t checked_mul(int64_t a, int64_t b);

// Counts a negative axis from the end, and raises if it is out of range. Rank 0 has axes 0 and -1, as in PyTorch.
int64_t wrap_axis(int64_t axis, int64_t rank);
// first, first + 1, ..., last - 1.
Dims axis_range(int64_t first, int64_t last);
// dims[first:last].
Dims part(const Dims& dims, int64_t first, int64_t last);
Dims joined(Dims a, const Dims& b);
Dims with_size(Dims sizes, int64_t axis, int64_t size);
Dims broadcast_sizes(const Dims& a, const Dims& b);

// A view that is not yet of any tensor, and so serves for reading and for writing.
struct Placement {
  AffineMap map;
  Dims sizes;

  static Placement whole(const Dims& sizes);
  Placement slice(int64_t axis, int64_t start, int64_t length, int64_t step = 1) const;
  Placement select(int64_t axis, int64_t index) const;
  Placement permute(const Dims& order) const;
  Placement expand(const Dims& to) const;
  // The diagonal becomes the last axis.
  Placement diagonal(int64_t offset, int64_t first, int64_t second) const;
  // `axis` counts the windows, and a new last axis runs through each.
  Placement unfold(int64_t axis, int64_t size, int64_t step, int64_t dilation = 1) const;
};

Val view(Val x, Placement placement);
Val expand(Val x, const Dims& sizes);
Val permute(Val x, const Dims& order);
Val transpose(Val x, int64_t first, int64_t second);
Val narrow(Val x, int64_t axis, int64_t start, int64_t length);
Val reshape(Val x, const Dims& sizes);
Val flatten(Val x);
Val unsqueeze(Val x, int64_t axis);
// A 0-dim tensor gets one axis, for ops that let it be addressed as axis 0.
Val at_least_1d(Val x);
// A vector as a tensor of `rank` that broadcasts along all but `axis`.
Val along(Val vector, int64_t axis, int64_t rank);

// The parts have one dtype and rank.
Val concatenate(const Vals& parts, int64_t axis);
// Parts of one dtype, each with its place in a tensor of `sizes`. Together they cover it.
Val assemble(const std::vector<std::pair<Val, Placement>>& parts, const Dims& sizes);
// `base` with `source`, of its dtype, written to a placement that holds no element twice.
Val overwrite(Val base, const Placement& placement, Val source);
// Surrounds x by the 0-dim `fill`. There is an amount for each axis, and a negative one crops.
Val pad(Val x, const Dims& before, const Dims& after, Val fill);

}  // namespace weft::ops
