#include "devices/cpu/regions/conv_rows.h"

namespace weft::cpu {
namespace {

prim::ConvGeometry& geometry_in(Primitive& primitive) {
  if (auto* conv = std::get_if<prim::Conv>(&primitive)) return conv->geometry;
  if (auto* gradient = std::get_if<prim::ConvInputGrad>(&primitive)) return gradient->geometry;
  return std::get<prim::ConvWeightGrad>(primitive).geometry;
}

Operand& y_of(KernelCall& call) {
  if (is_any_of<prim::Conv>(call.primitive)) return call.outputs[0];
  return call.inputs[is_any_of<prim::ConvInputGrad>(call.primitive) ? 0 : 1];
}

void keep_rows(Operand& image, Range rows) {
  image.access.axes[0].clear();
  Axis& height = image.access.axes[kHeightAxis];
  image.access.offset += axis_offset(height, rows.begin);
  height = rows.size() > 1 ? Axis{{rows.size(), height[0].stride}} : Axis{};
}

}  // namespace

bool is_dense_channels_last(const Operand& image) {
  return image.access == Access::of(Layout::dense(image.access.sizes(), {0, 2, 3, 4, 1}));
}

ConvOperands::ConvOperands(KernelCall& call)
    : x(is_any_of<prim::ConvInputGrad>(call.primitive) ? call.outputs[0] : call.inputs[0]),
      weight(is_any_of<prim::ConvWeightGrad>(call.primitive) ? call.outputs[0] : call.inputs[1]),
      y(y_of(call)),
      geometry(geometry_in(call.primitive)) {}

ConvRows ConvRows::of(KernelCall call, int64_t cuts, int64_t cut) {
  const ConvOperands conv(call);
  const bool backward = is_any_of<prim::ConvInputGrad>(call.primitive);
  const int64_t stride = conv.geometry.stride[1];
  const SlidingAxis axis{extent(backward ? conv.y : conv.x, kHeightAxis),
                         extent(backward ? conv.x : conv.y, kHeightAxis),
                         extent(conv.weight, kHeightAxis),
                         stride,
                         conv.geometry.padding[1],
                         conv.geometry.dilation[1],
                         false,
                         backward};
  const Range target = share(axis.targets, cuts, cut, backward ? stride : 1);
  const Range source = axis.reach(target);
  const Range x = backward ? target : source;
  const Range y = backward ? source : target;
  return {x, y, axis.padding + x.begin - y.begin * stride};
}

KernelCall call_for(KernelCall whole, const ConvRows& rows) {
  const ConvOperands conv(whole);
  keep_rows(conv.x, rows.x);
  keep_rows(conv.y, rows.y);
  conv.geometry.padding[1] = rows.padding;
  return whole;
}

}  // namespace weft::cpu
