// The strides that PyTorch's CPU gives an op's results.
#pragma once

#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/layout.h"
#include "ops/traits.h"

namespace weft::shim {

using ops::StrideRule;

struct Operands {
  std::vector<Layout> layouts;  // of all the op's tensors, in order
  std::vector<DType> dtypes;    // of those that are not numbers
  size_t main = 0;
  std::vector<bool> is_indexed;  // for an op with a list of indices, which of them are not None
  std::vector<Dims> integers;    // for a roll, its shifts and its axes; for a transform, its axes
  bool is_left = true;           // the side of an equation that its matrix is on
};

constexpr bool is_elementwise(StrideRule rule) {
  return rule == StrideRule::Elementwise || rule == StrideRule::ElementwiseFromLast || rule == StrideRule::Scaled;
}

// Dense.
Layout result_layout(StrideRule rule, DType dtype, const Dims& sizes, const Operands& operands);

}  // namespace weft::shim
