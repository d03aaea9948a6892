// Reductions. Results have the input's compute type, and size 1 on the reduced axes.
#pragma once

#include "ops/builder/val.h"

namespace weft::ops {

using prim::Reduction;

// How many elements are reduced into each result.
int64_t count_along(Val x, const Dims& axes);
// Removes reduced axes.
Val drop_axes(Val x, const Dims& axes);

// Max and Min raise over an empty axis.
Val reduce(Reduction kind, Val x, const Dims& axes);
Val sum(Val x, const Dims& axes);
Val mean(Val x, const Dims& axes);
// The sum of every element, 0-dim.
Val total(Val x);

struct Moments {
  Val mean;
  Val squares;  // the sum of squared deviations
  int64_t count;

  Val variance(double correction = 0) const;
};

Moments moments(Val x, const Dims& axes);

}  // namespace weft::ops
