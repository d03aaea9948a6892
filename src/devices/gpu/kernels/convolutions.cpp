// Convolutions as implicit matrix products, one for each group, that read the tensors through their own strides.
// Depthwise ones, and others with few channels to a group, take the direct kernel.
#include <algorithm>

#include "devices/gpu/kernels/product.h"
#include "devices/gpu/kernels/tile.h"

namespace weft::gpu {
namespace {

constexpr int64_t kMostDirectChannels = 4;

bool has_channels_inside(const Operand& image) {
  const std::vector<Axis>& axes = image.access.axes;
  return lies_closer(axes[1], axes[4]) && lies_closer(axes[1], axes[3]);
}

// The two functions below give coordinates in the shape of [N, C, D, H, W], with "0" on the axis that they leave out.

Names split_pixel(Writer& w, Name index, const Dims& sizes) {
  return w.split(index, {sizes[0], 1, sizes[2], sizes[3], sizes[4]});
}

// An index over channels and taps.
Names split_patch(Writer& w, Name index, int64_t channels, const Dims& taps, bool channels_inside) {
  if (!channels_inside) return w.split(index, {1, channels, taps[2], taps[3], taps[4]});
  const Names at = w.split(index, {taps[2], taps[3], taps[4], channels});
  return {"0", at[3], at[0], at[1], at[2]};
}

struct Convolution {
  Convolution(const prim::ConvGeometry& conv_geometry, const Operand& input, const Operand& filter,
              const Operand& output)
      : geometry(conv_geometry),
        x(input.access.sizes()),
        weight(filter.access.sizes()),
        y(output.access.sizes()),
        inputs(weight[1]),
        outputs(weight[0] / geometry.groups),
        taps(weight[2] * weight[3] * weight[4]),
        output_pixels(y[0] * y[2] * y[3] * y[4]) {}

  bool is_flat(size_t d) const { return x[d] == 1 && y[d] == 1 && weight[d] == 1 && geometry.padding[d - 2] == 0; }

  void reach(Writer& w, size_t d) const {
    w.reach(y[d] + 1, 4 * geometry.stride[d - 2]);
    w.reach(weight[d], 4 * geometry.dilation[d - 2]);
    w.reach(x[d] + geometry.padding[d - 2], 4);
  }

  static std::string channel(Writer& w, Name group, int64_t per_group, Name within) {
    return w.let("I", "$0 * $1 + $2", {group, w.size(per_group), within});
  }

  static std::string load_if(Writer& w, const Names& conditions, const Operand& operand, const Names& at) {
    return fill("($0 ? $1 : 0)", {join(conditions, " && ", "true"), w.load(operand, at)});
  }

  // The input that an output pixel reads at one place in its patch.
  std::string load_patch(Writer& w, const Operand& input, Name group, Name pixel, Name patch) const {
    Names at = split_pixel(w, pixel, y);
    const Names tap = split_patch(w, patch, inputs, weight, has_channels_inside(input));
    at[1] = channel(w, group, inputs, tap[1]);
    Names inside;
    for (size_t d = 2; d < 5; ++d) {
      if (is_flat(d)) continue;
      reach(w, d);
      at[d] = w.let("I", "$0 * $1 - $2 + $3 * $4",
                    {at[d], w.size(geometry.stride[d - 2]), w.size(geometry.padding[d - 2]), tap[d],
                     w.size(geometry.dilation[d - 2])});
      inside.push_back(fill("$0 >= 0 && $0 < $1", {at[d], w.size(x[d])}));
    }
    return load_if(w, inside, input, at);
  }

  bool is_thin(int64_t channels) const { return geometry.groups > 1 && channels <= kMostDirectChannels; }

  const prim::ConvGeometry& geometry;
  Dims x;
  Dims weight;
  Dims y;
  int64_t inputs;  // channels in a group, as are the outputs
  int64_t outputs;
  int64_t taps;
  int64_t output_pixels;
};

// An input position meets only every stride-th tap. So the positions are split into phases by their remainder, each
// with a product of its own, and few zeros are multiplied. A dilated axis has one phase.
class Phases {
 public:
  explicit Phases(const Convolution& conv) : conv_(conv), pixels_(conv.x), taps_(conv.weight) {
    for (size_t d = 2; d < 5; ++d) {
      counts_.push_back(std::min(step(d), conv.x[d]));
      pixels_[d] = ceil_div(conv.x[d], step(d));
      taps_[d] = ceil_div(conv.weight[d], step(d));
    }
    counts_.push_back(conv.geometry.groups);
  }

  int64_t batch() const { return element_count(counts_); }
  int64_t rows() const { return pixels_[0] * pixels_[2] * pixels_[3] * pixels_[4]; }
  int64_t depth() const { return conv_.outputs * taps_[2] * taps_[3] * taps_[4]; }

  std::string load_gradient(Writer& w, const Operand& dy, Name batch, Name row, Name k) const {
    Taps taps = find_taps(w, batch, k, has_channels_inside(dy));
    Names at = split_pixel(w, row, pixels_);
    at[1] = taps.at[0];
    for (size_t d = 2; d < 5; ++d) {
      if (conv_.is_flat(d)) continue;
      at[d] = w.let("I", "$0 + $1", {at[d], taps.shifts[d]});
      taps.exist.push_back(at[d] + " >= 0");
      if (const int64_t stride = conv_.geometry.stride[d - 2]; stride != step(d)) {
        const std::string output = w.quotient(fill("greater($0, 0)", {at[d]}), stride);
        taps.exist.push_back(fill("$0 * $1 == $2", {output, w.size(stride), at[d]}));
        at[d] = output;
      }
      taps.exist.push_back(fill("$0 < $1", {at[d], w.size(conv_.y[d])}));
    }
    return Convolution::load_if(w, taps.exist, dy, at);
  }

  std::string load_weight(Writer& w, const Operand& weight, Name batch, Name column, Name k,
                          bool channels_inside) const {
    Taps taps = find_taps(w, batch, k, channels_inside);
    taps.at[1] = column;
    return Convolution::load_if(w, taps.exist, weight, taps.at);
  }

  ResultPlace place(Writer& w, Name batch, Name row, Name column) const {
    const Names phase = w.split(batch, counts_);
    Names at = split_pixel(w, row, pixels_);
    Names inside;
    for (size_t d = 2; d < 5; ++d) {
      if (step(d) == 1) continue;
      at[d] = w.let("I", "$0 * $1 + $2", {at[d], w.size(step(d)), phase[d - 2]});
      inside.push_back(fill("$0 < $1", {at[d], w.size(conv_.x[d])}));
    }
    const Dims& x = conv_.x;
    const std::string pixel = w.let("I", w.offset(at, Layout::contiguous({x[0], 1, x[2], x[3], x[4]}).strides));
    return {"0", pixel, Convolution::channel(w, phase[3], conv_.inputs, column), join(inside, " && ", "true")};
  }

 private:
  struct Taps {
    Names at;      // in the weight, but for the input channel
    Names shifts;  // from a position in its phase to the output that it meets
    Names exist;
  };

  int64_t step(size_t d) const { return conv_.geometry.dilation[d - 2] == 1 ? conv_.geometry.stride[d - 2] : 1; }

  Taps find_taps(Writer& w, Name batch, Name k, bool channels_inside) const {
    const Names phase = w.split(batch, counts_);
    Taps taps{split_patch(w, k, conv_.outputs, taps_, channels_inside), Names(5), {}};
    taps.at[0] = Convolution::channel(w, phase[3], conv_.outputs, taps.at[1]);
    for (size_t d = 2; d < 5; ++d) {
      if (conv_.is_flat(d)) continue;
      conv_.reach(w, d);
      const std::string padding = w.size(conv_.geometry.padding[d - 2]);
      if (step(d) == 1) {
        taps.shifts[d] = w.let("I", "$0 - $1 * $2", {padding, taps.at[d], w.size(conv_.geometry.dilation[d - 2])});
        continue;
      }
      const std::string padded = w.let("I", "$0 + $1", {phase[d - 2], padding});
      taps.shifts[d] = w.let("I", "$0 - $1", {w.quotient(padded, step(d)), taps.at[d]});
      taps.at[d] = w.let("I", "$0 - $1 * $2", {padded, taps.shifts[d], w.size(step(d))});
      taps.exist.push_back(fill("$0 < $1", {taps.at[d], w.size(conv_.weight[d])}));
    }
    return taps;
  }

  const Convolution& conv_;
  Dims counts_;  // of the phases on each axis, and of the groups
  Dims pixels_;
  Dims taps_;
};

void add_image_product(StepCode& step, const KernelCall& call, Product product, bool is_thin,
                       const std::optional<Loop>& epilogue) {
  product.dtype = call.outputs[0].dtype;
  product.shape = result_shape(call);
  if (is_thin) {
    product.direct = has_channels_inside(call.inputs[0]) ? Product::Neighbours::Columns : Product::Neighbours::Rows;
  }
  add_product(step, product,
              epilogue ? *epilogue : storing_loop(call.outputs[0], product.shape, {Dims{}, Dims{0, 2, 3, 4}, Dims{1}}));
}

}  // namespace

void add_conv(StepCode& step, const KernelCall& call, const prim::ConvGeometry& geometry,
              const std::optional<Loop>& epilogue) {
  const Operand& x = call.inputs[0];
  const Operand& weight = call.inputs[1];
  const Convolution conv(geometry, x, weight, call.outputs[0]);
  Product product{
      .batch = geometry.groups, .rows = conv.output_pixels, .columns = conv.outputs, .depth = conv.inputs * conv.taps};
  product.left = {has_channels_inside(x),
                  [&](Writer& w, Name group, Name pixel, Name k) { return conv.load_patch(w, x, group, pixel, k); }};
  product.right = {!lies_closer(weight.access.axes[0], weight.access.axes[1]),
                   [&](Writer& w, Name group, Name column, Name k) {
                     Names at = split_patch(w, k, conv.inputs, conv.weight, has_channels_inside(x));
                     at[0] = Convolution::channel(w, group, conv.outputs, column);
                     return w.load(weight, at);
                   }};
  product.place = [&](Writer& w, Name group, Name pixel, Name column) {
    return ResultPlace{"0", pixel, Convolution::channel(w, group, conv.outputs, column)};
  };
  add_image_product(step, call, std::move(product), conv.is_thin(conv.outputs), epilogue);
}

void add_conv_input_grad(StepCode& step, const KernelCall& call, const prim::ConvGeometry& geometry,
                         const std::optional<Loop>& epilogue) {
  const Operand& dy = call.inputs[0];
  const Operand& weight = call.inputs[1];
  const Convolution conv(geometry, call.outputs[0], weight, dy);
  const Phases phases(conv);
  Product product{.batch = phases.batch(), .rows = phases.rows(), .columns = conv.inputs, .depth = phases.depth()};
  product.left = {has_channels_inside(dy),
                  [&](Writer& w, Name batch, Name row, Name k) { return phases.load_gradient(w, dy, batch, row, k); }};
  product.right = {lies_closer(weight.access.axes[0], weight.access.axes[1]),
                   [&](Writer& w, Name batch, Name column, Name k) {
                     return phases.load_weight(w, weight, batch, column, k, has_channels_inside(dy));
                   }};
  product.place = [&](Writer& w, Name batch, Name row, Name column) { return phases.place(w, batch, row, column); };
  add_image_product(step, call, std::move(product), conv.is_thin(conv.inputs), epilogue);
}

void add_conv_weight_grad(StepCode& step, const KernelCall& call, const prim::ConvGeometry& geometry) {
  const Operand& x = call.inputs[0];
  const Operand& dy = call.inputs[1];
  const Operand& dweight = call.outputs[0];
  const Convolution conv(geometry, x, dweight, dy);
  Product product{.dtype = dweight.dtype,
                  .batch = geometry.groups,
                  .rows = conv.outputs,
                  .columns = conv.inputs * conv.taps,
                  .depth = conv.output_pixels,
                  .shape = {1, conv.weight[0], conv.inputs * conv.taps}};
  product.left = {!has_channels_inside(dy), [&](Writer& w, Name group, Name row, Name pixel) {
                    Names at = split_pixel(w, pixel, conv.y);
                    at[1] = Convolution::channel(w, group, conv.outputs, row);
                    return w.load(dy, at);
                  }};
  product.right = {!has_channels_inside(x), [&](Writer& w, Name group, Name patch, Name pixel) {
                     return conv.load_patch(w, x, group, pixel, patch);
                   }};
  product.place = [&](Writer& w, Name group, Name row, Name column) {
    return ResultPlace{"0", Convolution::channel(w, group, conv.outputs, row), column};
  };
  if (conv.is_thin(conv.outputs)) {
    product.direct = has_channels_inside(x) ? Product::Neighbours::Rows : Product::Neighbours::Depth;
  }
  const Dims patch_axes = has_channels_inside(x) ? Dims{2, 3, 4, 1} : Dims{1, 2, 3, 4};
  add_product(step, product, storing_loop(dweight, product.shape, {Dims{}, Dims{0}, patch_axes}));
}

}  // namespace weft::gpu
