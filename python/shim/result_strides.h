// The strides that PyTorch's CPU gives an op's results.
#pragma once

#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/layout.h"

namespace weft::shim {

enum class StrideRule : uint8_t {
  Contiguous,
  ColumnMajor,
  Elementwise,          // the axis order that TensorIterator takes from the operands, the first having the most say
  ElementwiseFromLast,  // the same, for ops that hand it their operands in reverse
  Scaled,               // the same, but the second is first made a contiguous power of two, as in ldexp
  Indexed,              // the same, from the axes that indexing keeps and then from the indices
  Preserved,            // that of the main operand, as empty_like
  Image,                // channels-last if the main operand suggests it
  Volume,               // the same, but four axes are a volume without a batch
  Rolled,               // as Image, but contiguous if an axis is rolled by a whole turn
  Concatenated,         // channels-last if all the operands suggest it
  Convolved,            // if the main operand or the next, a weight, does
};

struct Operands {
  std::vector<Layout> layouts;  // of all the op's tensors, in order
  std::vector<DType> dtypes;    // of those that are not numbers
  size_t main = 0;
  std::vector<bool> is_indexed;  // for an op with a list of indices, which of them are not None
  std::vector<Dims> integers;    // for a roll, its shifts and its axes
};

// `op` has no overload.
StrideRule stride_rule(std::string_view op, bool is_pointwise);
constexpr bool is_elementwise(StrideRule rule) {
  return rule == StrideRule::Elementwise || rule == StrideRule::ElementwiseFromLast || rule == StrideRule::Scaled;
}

// Dense.
Layout result_layout(StrideRule rule, const Dims& sizes, const Operands& operands);

}  // namespace weft::shim
