// Interpolation whose filter widens as an image shrinks.
#include <algorithm>
#include <cmath>

#include "ops/aten/families.h"
#include "ops/builder/cubic.h"
#include "ops/builder/sampling.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// A triangle, a cubic or Lanczos's window.
Val filter_weight(const Call& c, Val distance) {
  if (c.integer("radius") == 1) return 1 - distance;
  if (c.integer("radius") == 3) return call_op(c, "sinc", {distance}) * call_op(c, "sinc", {distance / 3});
  const CubicKernel cubic{-0.5};
  return where(distance < 1, cubic.near(distance), cubic.far(distance));
}

// 0 if there is none.
double given_factor(const Call& c, int64_t axis) {
  const Name name = axis == 2 ? "scales_h" : "scales_w";
  return c.has(name) ? c.real(name) : 0;
}

Filter filter_for(const Call& c, DType dtype, int64_t axis, int64_t inputs, int64_t outputs) {
  const double factor = given_factor(c, axis);
  double ratio = factor > 0 ? 1 / factor : static_cast<double>(inputs) / static_cast<double>(outputs);
  if (c.flag("align_corners"))
    ratio = outputs > 1 ? static_cast<double>(inputs - 1) / static_cast<double>(outputs - 1) : 0;
  const double stretch = std::max(ratio, 1.0);
  const double reach = c.real("radius") * stretch;
  const auto taps = static_cast<int64_t>(std::min(2 * std::ceil(reach) + 1, static_cast<double>(inputs)));

  const Val centre = unsqueeze((iota(c.program(), outputs, dtype) + 0.5) * ratio, 1);
  const Val place = maximum(floor(centre - reach + 0.5), 0) + iota(c.program(), taps, dtype);
  const Val distance = abs(place - centre + 0.5) * (1 / stretch);
  const Val weights = where((distance < c.integer("radius")) & (place < inputs), filter_weight(c, distance), 0);
  const Val whole = sum(weights, {1});
  return {minimum(cast(minimum(place, inputs), DType::I64), inputs - 1), weights / where(eq(whole, 0), 1, whole), true};
}

// OpenCV's INTER_AREA. If neither axis grows, an output is the mean of the area that it covers.
Filter area_filter(const Call& c, int64_t inputs, int64_t outputs, double factor, bool shrinks) {
  constexpr double kThinnestSliver = 1e-3;
  const double ratio = 1 / factor;
  const auto taps = shrinks ? static_cast<int64_t>(std::min(std::ceil(ratio), static_cast<double>(inputs))) + 1 : 2;
  const Val output = unsqueeze(iota(c.program(), outputs, DType::F64), 1);
  const Val start = output * ratio;
  const Val tap = iota(c.program(), taps, DType::F64);
  const Val place = floor(start) + tap;
  Val weights;
  if (shrinks) {
    const Val end = minimum(start + ratio, inputs);
    const Val overlap = minimum(place + 1, end) - maximum(place, start);
    weights = where(overlap > kThinnestSliver, overlap / (end - start), 0);
  } else {
    const Val beyond = maximum(cast(output + 1 - (floor(start) + 1) * factor, wide_type(c.self().dtype())), 0);
    weights = where(eq(tap, 0), 1 - (beyond - floor(beyond)), beyond - floor(beyond));
  }
  return {cast(minimum(place, inputs - 1), DType::I64), cast(weights, wide_type(c.self().dtype())), true};
}

Dims checked_output(const Call& c, Val x, const Dims& input) {
  const Dims output = c.integers("output_size", 2);
  check(input.size() == 4 && std::ranges::min(joined(part(input, 2, 4), output)) > 0, "got input sizes ", input,
        " and output size ", output, ", expected N, C and 2 positive spatial sizes");
  if (x.dtype() == DType::U8) fail(ErrorKind::Unsupported, "PyTorch interpolates uint8 in fixed point");
  expect_float(x, "input");
  return joined(part(input, 0, 2), output);
}

Val antialiased(const Call& c) {
  const Dims output = checked_output(c, c.self(), c.self().sizes());
  Val x = c.self();
  for (const int64_t axis : {2, 3}) {
    if (x.size(axis) != output[axis])
      x = resample(x, axis, filter_for(c, wide_type(x.dtype()), axis, x.size(axis), output[axis]));
  }
  return cast(x, c.self().dtype());
}

Val resized_by_area(const Call& c) {
  const Dims input = c.self().sizes();
  const Dims output = checked_output(c, c.self(), input);
  if (output == input) return c.self();
  const auto factor = [&](int64_t axis) {
    const double given = given_factor(c, axis);
    const auto size = static_cast<double>(input[axis]);
    const auto wanted = static_cast<double>(output[axis]);
    if (given <= 0) return wanted / size;
    check(std::floor(size * given) == wanted, "got the factor ", given, ", expected one that takes ", input[axis],
          " to ", output[axis]);
    return given;
  };
  const bool shrinks = factor(2) <= 1 && factor(3) <= 1;
  Val x = c.self();
  for (const int64_t axis : {2, 3})
    x = resample(x, axis, area_filter(c, input[axis], output[axis], factor(axis), shrinks));
  return cast(x, c.self().dtype());
}

Val antialiased_backward(const Call& c) {
  const Dims input = c.integers("input_size");
  Val g = widen(expect_sizes(c.grad(), "gradient", checked_output(c, c.grad(), input)));
  for (const int64_t axis : {2, 3}) {
    if (g.size(axis) == input[axis]) continue;
    g = resample_transposed(g, axis, filter_for(c, g.dtype(), axis, input[axis], g.size(axis)), input[axis]);
  }
  return cast(g, c.grad().dtype());
}

}  // namespace

void add_antialiasing(Registry& table) {
  constexpr Name kForward = "(self, output_size, align_corners, scales_h, scales_w)";
  table.add(text("_upsample_bilinear2d_aa[radius=1] _upsample_bicubic2d_aa[radius=2]", kForward), {Image, InFloat32},
            antialiased);
  table.add(text("_upsample_lanczos2d_aa[radius=3]", kForward), Image, antialiased);
  table.add(
      "_upsample_bilinear2d_aa_backward[radius=1] _upsample_bicubic2d_aa_backward[radius=2] "
      "_upsample_lanczos2d_aa_backward[radius=3](grad, output_size, input_size, align_corners, scales_h, scales_w)",
      Image, antialiased_backward);
  table.add("_upsample_inter_area2d(self, output_size, scales_h, scales_w)", Image, resized_by_area);
}

}  // namespace weft::ops
