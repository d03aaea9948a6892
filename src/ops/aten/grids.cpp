// Ops that read or write images at places that tensors give: grid sampling, fractional pooling and unpooling.
#include <algorithm>

#include "ops/aten/families.h"
#include "ops/builder/cubic.h"
#include "ops/builder/sampling.h"
#include "ops/builder/selection.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// A place on an axis of the input, and its derivative by the grid's coordinate.
struct Coordinate {
  Val at;
  Val slope;
};

class GridSampler {
 public:
  explicit GridSampler(const Call& c)
      : rank_(c.integer("rank")),
        x_(expect_rank(expect_float(c.self(), "input"), "input", rank_ + 2)),
        grid_(expect_dtype(expect_rank(c.tensor("grid"), "grid", rank_ + 2), "grid", x_.dtype())),
        interpolation_(c.integer("interpolation_mode")),
        padding_(c.integer("padding_mode")),
        aligns_(c.flag("align_corners")),
        output_(joined(part(x_.sizes(), 0, 2), part(grid_.sizes(), 1, rank_ + 1))) {
    check(grid_.size(0) == x_.size(0) && grid_.size(-1) == rank_, "got the grid ", grid_, ", expected the batch of ",
          x_, " and ", rank_, " coordinates");
    check(element_count(part(x_.sizes(), 2, rank_ + 2)) > 0, "got ", x_, ", expected no spatial axis to be empty");
    check(interpolation_ >= 0 && interpolation_ <= kCubic && padding_ >= 0 && padding_ <= kReflection,
          "got interpolation ", interpolation_, " and padding ", padding_, ", expected 0 to 2");
    for (int64_t d = 0; d < rank_; ++d) add_axis(d);
  }

  Val output() const { return cast(reshape(sample(x_, taps_), output_), x_.dtype()); }

  Val input_gradient(Val given) const {
    return cast(spread(gradient(given), taps_, part(x_.sizes(), 2, rank_ + 2)), x_.dtype());
  }

  Val grid_gradient(Val given) const {
    const Val g = widen(gradient(given));
    if (interpolation_ == kNearest) return zeros(grid_, grid_.sizes());
    Vals parts;
    for (int64_t d = rank_ - 1; d >= 0; --d) {
      std::vector<AxisTaps> differentiated = taps_;
      differentiated[d].weights = slopes_[d];
      parts.push_back(
          cast(reshape(sum(g * sample(x_, differentiated), {1}), with_size(grid_.sizes(), rank_ + 1, 1)), x_.dtype()));
    }
    return concatenate(parts, rank_ + 1);
  }

 private:
  static constexpr int64_t kNearest = 1;
  static constexpr int64_t kCubic = 2;
  static constexpr int64_t kZeros = 0;
  static constexpr int64_t kReflection = 2;

  int64_t points() const { return element_count(part(output_, 2, rank_ + 2)); }
  Val gradient(Val g) const {
    return reshape(cast(expect_sizes(g, "gradient", output_), x_.dtype()), {x_.size(0), x_.size(1), points()});
  }

  Coordinate padded(Coordinate p, int64_t size) const {
    if (padding_ == kZeros) return p;
    if (padding_ == kReflection && size > 1) {
      const double low = aligns_ ? 0 : -0.5;
      const int64_t span = aligns_ ? size - 1 : size;
      const Val lap = apply("fmod", {abs(p.at - low), 2 * span});
      p = {where(lap < span, lap, 2 * span - lap) + low, where(eq(lap < span, p.at >= low), p.slope, -p.slope)};
    }
    return {apply("fmin", {apply("fmax", {p.at, 0}), size - 1}), where((p.at > 0) & (p.at < size - 1), p.slope, 0)};
  }

  void add_axis(int64_t d) {
    const int64_t size = x_.size(d + 2);
    const Val unit = reshape(widen(pick(grid_, rank_ + 1, rank_ - 1 - d)), {x_.size(0), 1, points()});
    const double half = static_cast<double>(aligns_ ? size - 1 : size) / 2;
    Coordinate p{(unit + 1) * half - (aligns_ ? 0 : 0.5), full(x_.program(), {}, half, unit.dtype())};
    if (interpolation_ != kCubic) p = padded(p, size);
    const Val tap = unsqueeze(iota(x_.program(), interpolation_ == kCubic ? 4 : 2, unit.dtype()), 1);
    const Val fraction = p.at - floor(p.at);
    if (interpolation_ == kNearest) {
      taps_.push_back({apply("round", {p.at}), full(x_.program(), {}, 1, unit.dtype())});
    } else if (interpolation_ == kCubic) {
      const CubicKernel cubic;
      const Val distance = abs(tap - 1 - fraction);
      const Val is_near = eq(tap, 1) | eq(tap, 2);
      taps_.push_back({padded({floor(p.at) + (tap - 1), p.slope}, size).at,
                       where(is_near, cubic.near(distance), cubic.far(distance))});
      slopes_.push_back(where(is_near, cubic.near_slope(distance), cubic.far_slope(distance)) *
                        where(tap < 2, p.slope, -p.slope));
    } else {
      taps_.push_back({floor(p.at) + tap, where(eq(tap, 0), 1 - fraction, fraction)});
      slopes_.push_back(where(eq(tap, 0), -p.slope, p.slope));
    }
  }

  int64_t rank_;
  Val x_, grid_;
  int64_t interpolation_, padding_;
  bool aligns_;
  Dims output_;
  std::vector<AxisTaps> taps_;
  Vals slopes_;  // of each axis's weights
};

Vals grid_sampler_backward(const Call& c) {
  const GridSampler sampler(c);
  return {c.integers("output_mask", 2)[0] != 0 ? sampler.input_gradient(c.grad()) : Val{},
          sampler.grid_gradient(c.grad())};
}

Val affine_grid(const Call& c) {
  const Dims sizes = c.integers("size");
  check(sizes.size() == 4 || sizes.size() == 5, "got size ", sizes, ", expected 4 or 5 integers");
  const int64_t rank = std::ssize(sizes) - 2;
  const Val given = expect_sizes(expect_float(c.tensor("theta"), "theta"), "theta", {sizes[0], rank, rank + 1});
  const Dims output = joined(joined({sizes[0]}, part(sizes, 2, rank + 2)), {rank});
  const auto column = [&](int64_t k) {
    return reshape(widen(pick(given, 2, k)), joined(joined({sizes[0]}, Dims(rank, 1)), {rank}));
  };
  Val grid = column(rank);
  for (int64_t d = 0; d < rank; ++d) {
    const int64_t size = sizes[d + 2];
    const Val centred = fma(iota(c.program(), size, grid.dtype()), 2, 1 - size);
    const Val unit = centred / std::max<int64_t>(c.flag("align_corners") ? size - 1 : size, 1);
    grid = fma(along(unit, d + 1, rank + 2), column(rank - 1 - d), grid);
  }
  return cast(expand(grid, output), given.dtype());
}

// Writes each element of x to its position in an image of `spatial` sizes.
Val unpooled(Val x, Val positions, const Dims& spatial, Combine how) {
  const int64_t rank = std::ssize(spatial);
  expect_rank(x, "input", rank + 1, rank + 2);
  expect_dtype(expect_sizes(positions, "indices", x.sizes()), "indices", DType::I64);
  const int64_t axis = x.rank() - rank;
  const Dims planes = part(x.sizes(), 0, axis);
  const Val images = zeros(x, joined(planes, {element_count(spatial)}));
  const Selection places{{{axis}, joined(identity_order(axis), Dims(rank, -1)), false}, {positions}, x.sizes()};
  return reshape(scatter(images, places, x, how), joined(planes, spatial));
}

Val max_unpool(const Call& c) {
  const Val x = expect_float(c.self(), "input");
  const Dims spatial = c.integers("output_size");
  check(std::ssize(spatial) == c.integer("rank"), "got output size ", spatial, ", expected ", c.integer("rank"),
        " integers");
  if (c.has("stride")) {
    const Dims stride = c.integers("stride");
    const Dims padding = c.integers("padding");
    check(stride.size() == 3 && padding.size() == 3 && std::ranges::min(stride) > 0, "got stride ", stride,
          " and padding ", padding, ", expected 3 integers each, and positive strides");
  }
  return unpooled(x, c.tensor("indices"), spatial, Combine::Replace);
}

Vals fractional_max_pool(const Call& c) {
  const int64_t rank = c.integer("rank");
  const Val given = expect_rank(expect_float(c.self(), "input"), "input", rank + 1, rank + 2);
  const Val x = given.rank() == rank + 1 ? unsqueeze(given, 0) : given;
  const Dims kernel = c.integers("kernel_size", rank);
  const Dims counts = c.integers("output_size", rank);
  const Val draws =
      expect_dtype(expect_rank(c.tensor("random_samples"), "random samples", 3), "random samples", x.dtype());
  check(draws.size(0) >= x.size(0) && draws.size(1) == x.size(1) && draws.size(2) == rank, "got random samples ", draws,
        ", expected ", rank, " for each plane of ", given);
  const Dims output = joined(part(x.sizes(), 0, 2), counts);
  const int64_t taps = element_count(kernel);
  // Over [N, C, output..., tap].
  Selection windows{{axis_range(2, rank + 2), joined({0, 1}, Dims(rank + 1, -1)), false}, {}, joined(output, {taps})};
  Val positions = number(c.program(), 0);
  for (int64_t d = 0; d < rank; ++d) {
    const int64_t slack = x.size(d + 2) - kernel[d];
    check(kernel[d] > 0 && counts[d] > 0 && counts[d] - 1 <= slack, "got kernel size ", kernel, " and output size ",
          counts, ", expected them to be positive and to fit ", given);
    // In two dimensions the width's sample comes first. The arithmetic is rounded as PyTorch's is.
    const Val draw = reshape(narrow(pick(draws, 2, rank == 2 ? 1 - d : d), 0, 0, x.size(0)),
                             joined(part(output, 0, 2), Dims(rank + 1, 1)));
    const Val step = full(c.program(), {}, slack, x.dtype()) / std::max<int64_t>(counts[d] - 1, 1);
    const Val window = along(iota(c.program(), counts[d]), d + 2, rank + 3);
    const Val start = cast((window + draw) * step, DType::I64) - cast(draw * step, DType::I64);
    const int64_t inner = element_count(part(kernel, d + 1, rank));
    const Val tap = apply("fmod", {apply("trunc_divide", {iota(c.program(), taps), inner}), kernel[d]});
    windows.indices.push_back(where(window < counts[d] - 1, clamp(start, 0, slack), slack) + tap);
    positions = fma(positions, x.size(d + 2), windows.indices.back());
  }
  Vals results = call_op_for_list(c, "max.dim", {gather(x, windows), rank + 2, true});
  results[1] = take_along(positions, rank + 2, results[1]);
  for (Val& result : results) result = reshape(result, part(output, x.rank() - given.rank(), rank + 2));
  return results;
}

Val fractional_max_pool_backward(const Call& c) {
  const int64_t rank = c.integer("rank");
  const Val x = expect_rank(expect_float(c.self(), "input"), "input", rank + 1, rank + 2);
  const Dims output = joined(part(x.sizes(), 0, x.rank() - rank), c.integers("output_size", rank));
  const Val g = expect_dtype(expect_sizes(c.grad(), "gradient", output), "gradient", x.dtype());
  return unpooled(g, c.tensor("indices"), part(x.sizes(), x.rank() - rank, x.rank()), Combine::Add);
}

}  // namespace

void add_grids(Registry& table) {
  constexpr Name kSampling = "self, grid, interpolation_mode, padding_mode, align_corners";
  table.add(text("grid_sampler_2d[rank=2] grid_sampler_3d[rank=3](", kSampling, ")"),
            [](const Call& c) { return GridSampler(c).output(); });
  table.add(
      text("grid_sampler_2d_backward[rank=2] grid_sampler_3d_backward[rank=3](grad, ", kSampling, ", output_mask)"),
      grid_sampler_backward);
  table.declare("grid_sampler", InWidest);
  table.add("affine_grid_generator(theta, size, align_corners)", affine_grid);
  table.add("max_unpool2d[rank=2](self, indices, output_size)", {Image, LacksIndexError}, max_unpool);
  table.add("max_unpool3d[rank=3](self, indices, output_size, stride, padding)", LacksIndexError, max_unpool);
  table.add(
      "fractional_max_pool2d[rank=2] fractional_max_pool3d[rank=3](self, kernel_size, output_size, random_samples)",
      fractional_max_pool);
  table.add(
      "fractional_max_pool2d_backward[rank=2] fractional_max_pool3d_backward[rank=3]"
      "(grad, self, kernel_size, output_size, indices)",
      fractional_max_pool_backward);
}

}  // namespace weft::ops
