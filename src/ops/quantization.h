// The format of quantised weights. It is the order in which dot-product instructions read them on every processor, so a
// weight is stored once and never packed.
//
// A weight of N columns (a linear layer's outputs) and depth K is filled up with zeros to whole panels and blocks.
//
//   codes, in 8 bits:  int8  [panels, depth / 4, 16, 4]   element [p, i, c, j] is at depth 4 i + j of column 16 p + c
//   codes, in 4 bits:  uint8 [panels, depth / 8, 16, 4]   the low half is at depth 8 i + j and the high at 8 i + 4 + j,
//                                                         each as its code + 8
//   scales, offsets:   float [panels, groups, 16]         a group is one or more blocks of the depth
//
// A weight is code * scale + offset.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/tensor.h"
#include "core/threads.h"

namespace weft {

inline constexpr int64_t kPanelColumns = 16;
inline constexpr int64_t kBlockDepth = 32;
inline constexpr int64_t kQuad = 4;  // the codes that one lane of a dot product takes
inline constexpr int kNibbleZero = 8;

// The depth that each index of the codes' second axis covers.
constexpr int64_t depth_of_quad(DType codes) { return codes == DType::U8 ? 2 * kQuad : kQuad; }

// How a block of activations is rounded: code = nearest(x * inverse), and x is then code * scale.
struct BlockScale {
  float scale;
  float inverse;

  // The scale is NaN unless `largest`, the block's greatest magnitude, is finite.
  static BlockScale of(float largest) {
    constexpr float kLeastWithAnInverse = 0x1p-120F;
    const float bounded = std::max(largest, kLeastWithAnInverse);
    return {largest == 0 ? 0 : bounded * (1.0F / 127) + largest * 0, 127 / bounded};
  }
};

struct QuantizedWeight {
  Tensor codes;
  Tensor scales;     // bfloat16, for groups of one block
  double error = 0;  // the norm of what rounding changed, over that of the weight
};

// `weight` is a float [N, K], and `bits` 8 or 4. A block that is not finite gets the scale NaN.
QuantizedWeight quantize_weight(const Tensor& weight, int bits, const Threads& threads);

}  // namespace weft
