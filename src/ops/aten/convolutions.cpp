// Convolution, plain and transposed, in one to three dimensions.
#include "ops/aten/families.h"
#include "ops/builder/reduce.h"
#include "ops/builder/spatial.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

class Convolution {
 public:
  explicit Convolution(const Call& c)
      : x(c.self()), weight(expect_rank(c.tensor("weight"), "weight", 3, 5)), transposed(c.flag("transposed")) {
    expect_dtype(weight, "weight", expect_rank(x, "input", weight.rank()).dtype());
    check(x.dtype() != DType::Bool, "got bool operands, expected integers or floats");
    const int64_t rank = spatial_rank();
    geometry_ = {to_spatial(c.integers("stride", rank), "stride", 1, 1),
                 to_spatial(c.integers("padding", rank), "padding", 0, 0),
                 to_spatial(c.integers("dilation", rank), "dilation", 1, 1), c.integer("groups")};
    check_channels();
    output = transposed ? transposed_sizes(to_spatial(c.integers("output_padding", rank), "output padding", 0, 0))
                        : convolved_sizes(x.sizes());
  }

  // The three products, named as for a convolution that is not transposed. They give the compute type.
  Val forward(Val input) const { return run(prim::Conv{geometry_}, input, weight, convolved_sizes(input.sizes())); }
  Val input_gradient(Val dy, const Dims& sizes) const { return run(prim::ConvInputGrad{geometry_}, dy, weight, sizes); }
  Val weight_gradient(Val input, Val dy) const {
    return run(prim::ConvWeightGrad{geometry_}, input, fitted(dy, convolved_sizes(input.sizes())), weight.sizes());
  }

  Val x, weight;
  bool transposed;
  Dims output;

 private:
  int64_t spatial_rank() const { return weight.rank() - 2; }
  // Which of depth, height and width a tensor's axis is.
  size_t spatial(int64_t axis) const { return axis + 3 - weight.rank(); }
  int64_t extent(int64_t axis) const { return window_extent(weight.size(axis), geometry_.dilation[spatial(axis)]); }

  void check_channels() const {
    const int64_t groups = geometry_.groups;
    check(groups > 0 && weight.size(0) >= groups && weight.size(0) % groups == 0, "got ", groups,
          " groups, expected a divisor of the first size of the weight ", weight);
    const int64_t channels = transposed ? weight.size(0) : weight.size(1) * groups;
    check(x.size(1) == channels, "got input ", x, ", expected ", channels, " channels for the weight ", weight, " in ",
          groups, " groups");
    if (weight.size(1) == 0) fail(ErrorKind::Unsupported, "the weight has no channels");
    check(weight.count() > 0 && (x.count() > 0 || x.size(0) == 0), "got input ", x, " and weight ", weight,
          ", expected nothing but the batch to be empty");
  }

  Dims convolved_sizes(Dims sizes) const {
    sizes[1] = weight.size(0);
    for (int64_t axis = 2; axis < weight.rank(); ++axis) {
      const int64_t padded = checked_add(sizes[axis], 2 * geometry_.padding[spatial(axis)]);
      check(extent(axis) <= padded, "got a kernel that spans ", extent(axis), " on axis ", axis,
            ", expected at most the padded input's ", padded);
      sizes[axis] = (padded - extent(axis)) / geometry_.stride[spatial(axis)] + 1;
    }
    return sizes;
  }

  Dims transposed_sizes(const Spatial& output_padding) const {
    Dims sizes = with_size(x.sizes(), 1, weight.size(1) * geometry_.groups);
    for (int64_t axis = 2; axis < weight.rank(); ++axis) {
      const size_t d = spatial(axis);
      check(output_padding[d] < std::max(geometry_.stride[d], geometry_.dilation[d]), "got output padding ",
            output_padding[d], ", expected less than the stride or the dilation");
      const int64_t reach = checked_add(checked_mul(sizes[axis] - 1, geometry_.stride[d]), extent(axis));
      sizes[axis] = checked_add(reach, output_padding[d] - 2 * geometry_.padding[d]);
      check(sizes[axis] >= 0, "got an output size of ", sizes[axis], " on axis ", axis, ", expected at least 0");
    }
    return sizes;
  }

  Val run(const Primitive& primitive, Val a, Val b, const Dims& sizes) const {
    const int64_t rank = spatial_rank();
    return reshape(emit_sum(primitive, {to_5d(a, rank), to_5d(b, rank)}, to_5d(sizes, rank)), sizes);
  }

  prim::ConvGeometry geometry_{};
};

Val convolution(const Call& c) {
  const Convolution conv(c);
  const DType dtype = conv.x.dtype();
  const Val y = conv.transposed ? conv.input_gradient(conv.x, conv.output) : conv.forward(conv.x);
  const Val bias = expect_dtype(expect_sizes(c.optional_tensor("bias"), "bias", {y.size(1)}), "bias", dtype);
  return cast(bias ? y + along(cast(bias, y.dtype()), 1, y.rank()) : y, dtype);
}

Vals convolution_backward(const Call& c) {
  const Convolution conv(c);
  const Val x = expect_float(conv.x, "input");
  const Val g = expect_dtype(expect_sizes(c.grad(), "gradient", conv.output), "gradient", x.dtype());
  const Dims wanted = c.integers("output_mask", 3);
  Vals gradients(3);
  if (wanted[0] != 0) {
    gradients[0] = conv.transposed ? fitted(conv.forward(g), x.sizes()) : conv.input_gradient(g, x.sizes());
  }
  if (wanted[1] != 0) gradients[1] = conv.transposed ? conv.weight_gradient(g, x) : conv.weight_gradient(x, g);
  if (wanted[2] != 0) gradients[2] = flatten(sum(g, joined({0}, axis_range(2, g.rank()))));
  for (Val& gradient : gradients) {
    if (gradient) gradient = cast(gradient, x.dtype());
  }
  return gradients;
}

}  // namespace

void add_convolutions(Registry& table) {
  table.add("convolution(self, weight, bias, stride, padding, dilation, transposed, output_padding, groups)",
            {Convolved, InLowPrecision, Multiplying, Multilinear}, convolution);
  table.add(
      "convolution_backward(grad, self, weight, bias_sizes, stride, padding, dilation, transposed, output_padding, "
      "groups, output_mask)",
      {Convolved, Multiplying, Multilinear}, convolution_backward);
  table.declare("_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d",
                InLowPrecision);
}

}  // namespace weft::ops
