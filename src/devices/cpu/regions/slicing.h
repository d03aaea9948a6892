// How convolutions and pools are cut: along the batch, and a flat convolution in any direction also along its rows.
#pragma once

#include <array>

#include "devices/cpu/sliding.h"
#include "passes/step.h"

namespace weft::cpu {

// The axes of an image, which is [N, C, D, H, W].
inline constexpr size_t kDepthAxis = 2;
inline constexpr size_t kHeightAxis = 3;
inline constexpr size_t kWidthAxis = 4;

inline int64_t extent(const Operand& operand, size_t axis) { return axis_size(operand.access.axes[axis]); }
inline int64_t bytes_of(const Operand& operand) { return byte_count(operand.access.sizes(), operand.dtype); }

// An operand's name in the forward direction. X and Y have the batch as their first axis, and Weight is any other.
enum class Role : uint8_t { X, Y, Weight };

// Operands are numbered through the inputs and then the outputs.
Role role_of(const KernelCall& call, size_t operand);
const Operand& operand_in(const KernelCall& call, Role role);

// Null unless it is a convolution or one of its gradients.
const prim::ConvGeometry* geometry_of(const KernelCall& call);
bool is_flat_convolution(const KernelCall& call);

// Its targets are the rows of the result, or of dy for the weight's gradient.
SlidingAxis height_axis(const KernelCall& convolution);

// The rows of x and y that one launch of a convolution works on. All are zero for a launch on whole images.
struct ConvRows {
  Range x{};
  Range y{};
  int64_t padding = 0;  // above them

  static ConvRows of(const SlidingAxis& height, Range targets);

  Range of(Role role) const { return role == Role::X ? x : y; }
  // Launches of one shape share a kernel.
  std::array<int64_t, 3> shape() const { return {x.size(), y.size(), padding}; }
};

// The same call on the first of so many slices of its batch, and on as many rows as `rows` has, if it has any.
KernelCall first_slice_of(KernelCall call, int64_t slices, const ConvRows& rows);

}  // namespace weft::cpu
