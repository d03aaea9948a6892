#include <algorithm>

#include "core/error.h"
#include "devices/cuda/operations.h"

namespace weft::cuda::dnn {
namespace {

// Nothing if the tensor fits both formats.
std::optional<bool> has_channels_inside(const Operand& image) {
  const auto [sizes, strides] = image.access.layout();
  for (size_t d = sizes.size() - 1; d > 1 && sizes[1] > 1; --d) {
    if (sizes[d] > 1) return strides[1] < strides[d];
  }
  return std::nullopt;
}

// The order of axes of the first of these tensors that shows one.
Dims format_of(std::initializer_list<const Operand*> images) {
  Dims order = identity_order((*images.begin())->access.axes.size());
  const auto* shown =
      std::ranges::find_if(images, [](const Operand* i) { return has_channels_inside(*i).has_value(); });
  if (shown == images.end() || has_channels_inside(**shown).value_or(true)) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  }
  return order;
}

bool is_packed(const Operand& image, const Dims& order) {
  return lies_as(image.access.layout(), Layout::dense(image.access.sizes(), order));
}

// The tensors are named as in the forward pass.
Operations describe_convolution(int kind, const prim::ConvGeometry& geometry, Operand x, Operand weight, Operand y,
                                Tf32 tf32) {
  Operations operations;
  const auto size = [](const Operand& image, size_t d) { return axis_size(image.access.axes[d + 2]); };
  // cuDNN has far more engines for two dimensions than for three.
  const bool is_flat = size(x, 0) == 1 && size(weight, 0) == 1 && size(y, 0) == 1 && geometry.padding[0] == 0;
  for (size_t d = is_flat ? 1 : 0; d < 3; ++d) {
    const int64_t slack = size(x, d) + 2 * geometry.padding[d] - (size(weight, d) - 1) * geometry.dilation[d] - 1;
    if (slack < 0 || slack / geometry.stride[d] + 1 != size(y, d)) {
      fail(ErrorKind::Unsupported, "the sizes ", y.access.sizes(), " do not follow from ", x.access.sizes());
    }
    operations.stride.push_back(geometry.stride[d]);
    operations.padding.push_back(geometry.padding[d]);
    operations.dilation.push_back(geometry.dilation[d]);
  }
  for (Operand* image : {&x, &weight, &y}) {
    if (is_flat) image->access.axes.erase(image->access.axes.begin() + 2);
  }
  if (!is_packed(weight, format_of({&weight}))) {
    fail(ErrorKind::Unsupported, "the weight has the strides ", weight.access.layout().strides);
  }
  Operation convolution{kind, {}, tensor_type(compute_type(x.dtype))};
  for (const Operand* image : {&x, &weight, &y}) {
    convolution.values.push_back(operations.add(*image, format_of({image, &x, &y, &weight})));
  }
  operations.list.push_back(std::move(convolution));
  if (x.dtype == DType::F32) {
    operations.may_use_tensor_cores = tf32.convolutions;
    if (tf32.convolutions) operations.name += " in TF32";
  }
  return operations;
}

}  // namespace

std::vector<Operations> describe_convolutions(const gpu::Offer& offer, NarrowOutputs& outputs) {
  const Operand& first = offer.call.inputs[0];
  const Operand& second = offer.call.inputs[1];
  const Dims order = format_of({&first, &second});
  if (const auto* gradient = std::get_if<prim::ConvWeightGrad>(&offer.call.primitive)) {
    const Operand weight =
        outputs.place(offer.call.outputs[0], order, [&](const Operand& place) { return is_packed(place, order); });
    return {describe_convolution(kWeightGradOp, gradient->geometry, first, weight, second, offer.tf32)};
  }

  // cuDNN's result has its inputs' dtype, so short floats are rounded before the loop sees them.
  const Epilogue epilogue(offer.call, offer.step.loop.value());
  std::vector<Epilogue::Cut> cuts;
  if (const std::optional<int> rounded = epilogue.find_cast(epilogue.result(), first.dtype)) {
    cuts = epilogue.cuts_at(*rounded, first.dtype, order, offer.buffers);
  }
  if (cuts.empty()) cuts = epilogue.cuts_at(epilogue.result(), first.dtype, order, offer.buffers);
  if (cuts.empty()) fail(ErrorKind::Unsupported, "an axis of the result has several strides");

  std::vector<Operations> choices;
  const auto* forward = std::get_if<prim::Conv>(&offer.call.primitive);
  for (Epilogue::Cut& cut : cuts) {
    choices.push_back(forward != nullptr
                          ? describe_convolution(kForwardOp, forward->geometry, first, second, cut.stored, offer.tf32)
                          : describe_convolution(kInputGradOp,
                                                 std::get<prim::ConvInputGrad>(offer.call.primitive).geometry,
                                                 cut.stored, second, first, offer.tf32));
    choices.back().after = std::move(cut.rest);
  }
  return choices;
}

}  // namespace weft::cuda::dnn
