// Direct convolution. The shapes keep clear of those that the depthwise and Winograd kernels take.
#include <gtest/gtest.h>

#include <cmath>

#include "core/error.h"
#include "cpu/kernel_harness.h"
#include "devices/devices.h"

namespace weft::test::conv_test {
namespace {

struct Shape {
  Dims x;
  int64_t outputs;
  Spatial kernel;
  prim::ConvGeometry geometry;

  Dims weight() const { return {outputs, x[1] / geometry.groups, kernel[0], kernel[1], kernel[2]}; }
  Dims y() const {
    Dims sizes{x[0], outputs};
    for (size_t a = 0; a < 3; ++a) {
      const int64_t span = (kernel[a] - 1) * geometry.dilation[a] + 1;
      sizes.push_back((x[a + 2] + 2 * geometry.padding[a] - span) / geometry.stride[a] + 1);
    }
    return sizes;
  }
};

Shape square(int64_t images, int64_t inputs, int64_t outputs, int64_t side, int64_t kernel, int64_t stride,
             int64_t groups = 1) {
  return {{images, inputs, 1, side, side},
          outputs,
          {1, kernel, kernel},
          {{1, stride, stride}, {0, kernel / 2, kernel / 2}, {1, 1, 1}, groups}};
}

std::array<KernelCase, 3> directions(Rng& rng, const Shape& shape, const Tensor& x, const Tensor& weight,
                                     const Tensor& dy, LayoutKind weight_kind) {
  const auto blank = [&](const Dims& sizes) { return blank_tensor(rng, compute_type(x.dtype), sizes, weight_kind); };
  const prim::ConvGeometry& geometry = shape.geometry;
  const bool is_matmul = shape.kernel == Spatial{1, 1, 1} && geometry.groups == 1 && geometry.padding == Spatial{};
  return {{{prim::Conv{geometry}, {x, weight}, {blank(shape.y())}, "direct"},
           {prim::ConvInputGrad{geometry}, {dy, weight}, {blank(shape.x)}, "direct"},
           {prim::ConvWeightGrad{geometry}, {x, dy}, {blank(shape.weight())}, is_matmul ? "matmul" : "direct"}}};
}

void expect_three_directions(Rng& rng, const Shape& shape, DType dtype, LayoutKind kind, LayoutKind weight_kind) {
  const prim::ConvGeometry& geometry = shape.geometry;
  SCOPED_TRACE(text("stride ", Dims(geometry.stride.begin(), geometry.stride.end()), ", padding ",
                    Dims(geometry.padding.begin(), geometry.padding.end()), ", dilation ",
                    Dims(geometry.dilation.begin(), geometry.dilation.end()), ", groups ", geometry.groups));
  const Tensor x = random_tensor(rng, dtype, shape.x, kind);
  const Tensor weight = random_tensor(rng, dtype, shape.weight(), weight_kind);
  const Tensor dy = random_tensor(rng, dtype, shape.y(), kind);
  for (const KernelCase& test : directions(rng, shape, x, weight, dy, weight_kind)) expect_matches_reference(test);
}

void expect_in_both_formats(Rng& rng, const Shape& shape) {
  for (const LayoutKind kind : {LayoutKind::Contiguous, LayoutKind::ChannelsLast}) {
    expect_three_directions(rng, shape, DType::F32, kind, kind);
  }
}

Shape random_shape(Rng& rng) {
  const auto groups = rng.pick<int64_t>({1, 1, 1, 2, 3});
  const auto channels = [&] { return rng.pick<int64_t>({1, 2, 3, 5, 16, 19}); };
  const int64_t inputs = channels();
  int64_t outputs = channels();
  // The depthwise kernel would take these.
  if (outputs == inputs && (inputs == 1 || (groups > 1 && inputs % 2 == 0))) ++outputs;
  Shape shape = square(rng.integer(1, 3), groups * inputs, groups * outputs, 1, 1, 1, groups);
  const int64_t first_axis = rng.pick({0, 1, 1, 2});
  for (int64_t a = first_axis; a < 3; ++a) {
    shape.kernel[a] = rng.integer(1, first_axis == 0 ? 3 : 5);
    shape.geometry.stride[a] = rng.pick({1, 1, 1, 2, 2, 3, 4});
    shape.geometry.dilation[a] = rng.pick({1, 1, 1, 2, 3});
    shape.geometry.padding[a] = rng.chance(0.3) ? 0 : rng.integer(0, shape.kernel[a]);
    const int64_t least = (shape.kernel[a] - 1) * shape.geometry.dilation[a] + 1 - 2 * shape.geometry.padding[a];
    shape.x[a + 2] = std::max<int64_t>(least, 1) + rng.integer(0, a == 2 ? 12 : 3);
  }
  return shape;
}

TEST(Conv, RandomShapesLayoutsAndDTypes) {
  for (uint64_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Rng rng(seed);
    const Shape shape = random_shape(rng);
    const DType dtype = rng.pick({DType::F32, DType::F32, DType::F32, DType::F64, DType::F16, DType::BF16});
    const LayoutKind kind = rng.pick({LayoutKind::ChannelsLast, LayoutKind::Any});
    expect_three_directions(rng, shape, dtype, kind, rng.pick({LayoutKind::Contiguous, LayoutKind::Any}));
  }
}

TEST(Conv, LayersOfCommonModels) {
  Rng rng(1);
  Shape patches = square(2, 3, 40, 32, 16, 16);
  patches.geometry.padding = {};
  for (const Shape& shape : {square(2, 3, 32, 22, 7, 2), square(1, 3, 16, 19, 3, 1), square(2, 32, 70, 9, 3, 2),
                             square(2, 48, 80, 7, 1, 1), square(2, 48, 80, 8, 1, 2), patches}) {
    expect_in_both_formats(rng, shape);
  }
}

TEST(Conv, Groups) {
  Rng rng(2);
  for (const Shape& shape : {square(1, 76, 95, 7, 3, 1, 19), square(1, 6, 18, 9, 3, 2, 6), square(2, 18, 6, 6, 2, 1, 6),
                             square(1, 40, 140, 5, 1, 1, 2), square(1, 300, 12, 5, 3, 2, 3)}) {
    expect_in_both_formats(rng, shape);
  }
}

// Each shape is long in the one or two directions whose blocks it crosses, which keeps the reference quick.
TEST(Conv, CrossesEachCacheBlock) {
  Rng rng(3);
  const Shape long_line{{2, 3, 1, 1, 2500}, 5, {1, 1, 4}, {{1, 1, 3}, {0, 0, 2}, {1, 1, 2}, 1}};
  const Shape wide_image{{1, 4, 1, 5, 600}, 3, {1, 3, 2}, {{1, 2, 1}, {0, 1, 1}, {1, 1, 1}, 1}};
  const Shape volume{{2, 3, 11, 12, 13}, 4, {3, 2, 3}, {{2, 1, 2}, {1, 0, 1}, {1, 2, 1}, 1}};
  const Shape long_filter{{1, 2, 1, 1, 1100}, 3, {1, 1, 1000}, {{1, 1, 2}, {0, 0, 5}, {1, 1, 1}, 1}};
  for (const Shape& shape : {long_line, wide_image, volume, long_filter, square(1, 170, 150, 3, 3, 2),
                             square(1, 3, 2100, 3, 2, 1), square(1, 2100, 3, 3, 2, 1), square(1, 900, 20, 4, 1, 1),
                             square(1, 30, 2, 41, 5, 1), square(70, 4, 6, 4, 2, 1), square(3, 8, 16, 45, 1, 1)}) {
    expect_in_both_formats(rng, shape);
  }
}

TEST(Conv, InputGradientOfAnySize) {
  Rng rng(4);
  const Tensor dy = random_tensor(rng, DType::F32, {2, 6, 1, 5, 5});
  const Tensor weight = random_tensor(rng, DType::F32, {6, 5, 1, 3, 3});
  for (const int64_t stride : {1, 2, 4}) {
    for (const int64_t side : {1, 2, 9, 23}) {
      expect_matches_reference({prim::ConvInputGrad{square(2, 5, 6, side, 3, stride).geometry},
                                {dy, weight},
                                {blank_tensor(rng, DType::F32, {2, 5, 1, side, side})},
                                "direct"});
    }
  }
}

// Without dilation the phases of a strided gradient read one window of dy.
TEST(Conv, PhasesShareTheirWindow) {
  for (uint64_t seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Rng rng(seed);
    Shape shape = random_shape(rng);
    shape.geometry.dilation = {1, 1, 1};
    shape.geometry.stride[2] = rng.integer(2, 5);
    shape.kernel[2] = std::max<int64_t>(shape.kernel[2], 2);
    shape.x[4] += rng.pick({1, 1, 30, 800});  // so that boxes also begin within an image and within a line
    const DType dtype = rng.pick({DType::F32, DType::F32, DType::F64, DType::BF16});
    const Tensor dy = random_tensor(rng, dtype, shape.y(), rng.pick({LayoutKind::ChannelsLast, LayoutKind::Any}));
    expect_matches_reference({prim::ConvInputGrad{shape.geometry},
                              {dy, random_tensor(rng, dtype, shape.weight())},
                              {blank_tensor(rng, compute_type(dtype), shape.x)},
                              "direct"});
  }
}

// The zeros around dy are not terms of the gradient, so they make no NaN of the weight.
TEST(Conv, AnInfiniteWeightReachesOnlyTheInputsThatItMet) {
  for (uint64_t seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Rng rng(seed);
    const Shape shape = seed < 2 ? square(1, 150, 170, 5, 3, 2) : random_shape(rng);
    const DType dtype = rng.pick({DType::F32, DType::F32, DType::F64, DType::BF16});
    std::vector<double> weights = values_of(random_tensor(rng, dtype, shape.weight()));
    weights[rng.integer(0, std::ssize(weights) - 1)] = rng.pick({INFINITY, -INFINITY, NAN});
    expect_matches_reference({prim::ConvInputGrad{shape.geometry},
                              {random_tensor(rng, dtype, shape.y()), tensor_of(dtype, shape.weight(), weights)},
                              {blank_tensor(rng, compute_type(dtype), shape.x)},
                              "direct"});
  }
}

// Small whole numbers add up exactly, so however the threads divide the work they must agree.
TEST(Conv, AnyThreadCount) {
  Rng rng(5);
  const auto whole_numbers = [&](const Dims& sizes) {
    return tensor_of(DType::F32, sizes, values_of(random_tensor(rng, DType::I8, sizes)));
  };
  for (const Shape& shape : {square(3, 20, 70, 21, 3, 2), square(1, 400, 140, 4, 2, 1), square(2, 40, 50, 14, 5, 1, 10),
                             square(4, 24, 16, 30, 1, 1)}) {
    const Tensor x = whole_numbers(shape.x);
    const Tensor weight = whole_numbers(shape.weight());
    for (const KernelCase& test : directions(rng, shape, x, weight, whole_numbers(shape.y()), LayoutKind::Any)) {
      for (const auto& target : cpu_targets()) {
        const std::vector<double> alone = values_of(run_tuned_kernel(test, target)[0]);
        for (const int threads : {2, 4, 7, 16}) {
          EXPECT_TRUE(values_of(run_tuned_kernel(test, target, threads)[0]) == alone)
              << primitive_name(test.primitive) << " of " << describe(x) << " on " << target << ", " << threads;
        }
      }
    }
  }
}

}  // namespace
}  // namespace weft::test::conv_test
