#include "devices/cpu/regions/slicing.h"

namespace weft::cpu {

Role role_of(const KernelCall& call, size_t operand) {
  using enum Role;
  if (is_any_of<prim::Conv>(call.primitive)) return std::array{X, Weight, Y}.at(operand);
  if (is_any_of<prim::ConvInputGrad>(call.primitive)) return std::array{Y, Weight, X}.at(operand);
  if (is_any_of<prim::ConvWeightGrad>(call.primitive)) return std::array{X, Y, Weight}.at(operand);
  if (is_any_of<prim::MaxPool, prim::SumPool>(call.primitive)) return operand == 0 ? X : Y;
  return Weight;
}

const Operand& operand_in(const KernelCall& call, Role role) {
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (role_of(call, i) == role) return call.inputs[i];
  }
  return call.outputs[0];
}

const prim::ConvGeometry* geometry_of(const KernelCall& call) { return conv_geometry(call.primitive); }

bool is_flat_convolution(const KernelCall& call) {
  const auto is_flat = [&](Role role) { return extent(operand_in(call, role), kDepthAxis) == 1; };
  return geometry_of(call) != nullptr && geometry_of(call)->padding[0] == 0 && is_flat(Role::X) && is_flat(Role::Y) &&
         is_flat(Role::Weight) && geometry_of(call)->stride[1] <= extent(operand_in(call, Role::X), kHeightAxis);
}

SlidingAxis height_axis(const KernelCall& convolution) {
  const auto height = [&](Role role) { return extent(operand_in(convolution, role), kHeightAxis); };
  const prim::ConvGeometry& geometry = *geometry_of(convolution);
  const bool backward = role_of(convolution, 0) == Role::Y;
  return {height(backward ? Role::Y : Role::X),
          height(backward ? Role::X : Role::Y),
          height(Role::Weight),
          geometry.stride[1],
          geometry.padding[1],
          geometry.dilation[1],
          false,
          backward};
}

ConvRows ConvRows::of(const SlidingAxis& height, Range targets) {
  const Range x = height.backward ? targets : height.reach(targets);
  const Range y = height.backward ? height.reach(targets) : targets;
  return {x, y, height.padding + x.begin - y.begin * height.stride};
}

KernelCall first_slice_of(KernelCall call, int64_t slices, const ConvRows& rows) {
  const auto shorten = [](Axis& axis, int64_t size) { axis = size > 1 ? Axis{{size, axis[0].stride}} : Axis{}; };
  const bool has_rows = rows.x.size() > 0;
  size_t index = 0;
  for (auto* operands : {&call.inputs, &call.outputs}) {
    for (Operand& operand : *operands) {
      const Role role = role_of(call, index++);
      if (role == Role::Weight) continue;
      shorten(operand.access.axes[0], extent(operand, 0) / slices);
      if (has_rows) shorten(operand.access.axes[kHeightAxis], rows.of(role).size());
    }
  }
  if (has_rows) const_cast<prim::ConvGeometry*>(geometry_of(call))->padding[1] = rows.padding;
  return call;
}

}  // namespace weft::cpu
