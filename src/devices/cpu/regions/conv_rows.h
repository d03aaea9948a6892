// Convolutions, in any direction, on a few rows of one flat image.
#pragma once

#include "devices/cpu/sliding.h"
#include "passes/step.h"

namespace weft::cpu {

// The axes of an image, which is [N, C, D, H, W].
inline constexpr size_t kHeightAxis = 3;
inline constexpr size_t kWidthAxis = 4;

inline int64_t extent(const Operand& operand, size_t axis) { return axis_size(operand.access.axes[axis]); }
bool is_dense_channels_last(const Operand& image);

// A convolution's operands, under their names in the forward direction.
struct ConvOperands {
  explicit ConvOperands(KernelCall& call);

  Operand& x;
  Operand& weight;
  Operand& y;
  prim::ConvGeometry& geometry;
};

// The rows of x and y that one launch works on.
struct ConvRows {
  Range x;
  Range y;
  int64_t padding;  // above them

  // One of `cuts` even shares of the result, or of dy for the weight's gradient.
  static ConvRows of(KernelCall call, int64_t cuts, int64_t cut);

  std::array<int64_t, 3> shape() const { return {x.size(), y.size(), padding}; }
};

// The same call on those rows of its first image.
KernelCall call_for(KernelCall whole, const ConvRows& rows);

}  // namespace weft::cpu
