#include <gtest/gtest.h>

#include <cmath>

#include "core/error.h"
#include "cpu/kernel_harness.h"

namespace weft::test::depthwise_test {
namespace {

struct Shape {
  Dims x;
  Spatial kernel;
  prim::ConvGeometry geometry;
};

Shape square(int64_t images, int64_t channels, int64_t side, int64_t kernel, int64_t stride, int64_t width = 1) {
  return {{images, channels, 1, side, side},
          {1, kernel, kernel},
          {{1, stride, stride}, {0, kernel / 2, kernel / 2}, {1, 1, 1}, channels / width}};
}

// Groups that are wider than some target's vector go to the direct kernel there.
std::string_view kernel_for(int64_t width, DType dtype) {
  if (width == 1) return "depthwise";
  return width * size_of(compute_type(dtype)) <= 16 ? "narrow groups" : "";
}

void expect_three_directions(Rng& rng, const Shape& shape, DType dtype, LayoutKind kind) {
  const prim::ConvGeometry& geometry = shape.geometry;
  SCOPED_TRACE(text("stride ", Dims(geometry.stride.begin(), geometry.stride.end()), ", padding ",
                    Dims(geometry.padding.begin(), geometry.padding.end()), ", dilation ",
                    Dims(geometry.dilation.begin(), geometry.dilation.end())));
  Dims y_sizes = shape.x;
  for (size_t a = 0; a < 3; ++a) {
    const int64_t span = (shape.kernel[a] - 1) * geometry.dilation[a] + 1;
    y_sizes[a + 2] = (shape.x[a + 2] + 2 * geometry.padding[a] - span) / geometry.stride[a] + 1;
  }
  const int64_t width = shape.x[1] / geometry.groups;
  const std::string_view name = kernel_for(width, dtype);
  const Dims weight_sizes{shape.x[1], width, shape.kernel[0], shape.kernel[1], shape.kernel[2]};
  const Tensor x = random_tensor(rng, dtype, shape.x, kind);
  const Tensor dy = random_tensor(rng, dtype, y_sizes, kind);
  const Tensor weight = random_tensor(rng, dtype, weight_sizes);
  const auto blank = [&](const Dims& sizes) { return blank_tensor(rng, compute_type(dtype), sizes); };
  expect_matches_reference({prim::Conv{geometry}, {x, weight}, {blank(y_sizes)}, name});
  expect_matches_reference({prim::ConvInputGrad{geometry}, {dy, weight}, {blank(shape.x)}, name});
  expect_matches_reference({prim::ConvWeightGrad{geometry}, {x, dy}, {blank(weight_sizes)}, name});
}

TEST(Depthwise, EachFilterWidthAndStride) {
  Rng rng(1);
  for (const int64_t kernel : {1, 2, 3, 4, 5, 7, 9}) {
    for (const int64_t stride : {1, 2, 3}) {
      expect_three_directions(rng, square(1, 19, 18, kernel, stride), DType::F32, LayoutKind::ChannelsLast);
    }
  }
}

void expect_random_case(Rng& rng, int64_t groups, int64_t width) {
  Shape shape = square(rng.integer(1, 2), groups * width, 1, 1, 1, width);
  for (int64_t a = rng.pick({0, 1, 1, 2}); a < 3; ++a) {
    shape.kernel[a] = rng.integer(1, a == 2 ? 7 : 3);
    shape.geometry.stride[a] = rng.pick({1, 1, 2, 2, 3, 4});
    shape.geometry.dilation[a] = rng.pick({1, 1, 1, 2, 3});
    shape.geometry.padding[a] = rng.integer(0, shape.kernel[a]);
    const int64_t least = (shape.kernel[a] - 1) * shape.geometry.dilation[a] + 1 - 2 * shape.geometry.padding[a];
    shape.x[a + 2] = std::max<int64_t>(least, 1) + rng.integer(0, a == 2 ? 20 : 4);
  }
  const DType dtype = rng.pick({DType::F32, DType::F32, DType::F32, DType::F64, DType::F16, DType::BF16});
  expect_three_directions(rng, shape, dtype, rng.pick({LayoutKind::ChannelsLast, LayoutKind::Any}));
}

TEST(Depthwise, RandomShapesLayoutsAndDTypes) {
  for (uint64_t seed = 0; seed < 120 && !HasFailure(); ++seed) {
    Rng rng(seed);
    expect_random_case(rng, rng.pick<int64_t>({1, 3, 8, 17, 32, 45}), 1);
  }
}

TEST(Depthwise, SpansManyTiles) {
  Rng rng(2);
  const Shape long_line{{1, 37, 1, 1, 4500}, {1, 1, 3}, {{1, 1, 2}, {0, 0, 1}, {1, 1, 1}, 37}};
  for (const LayoutKind kind : {LayoutKind::ChannelsLast, LayoutKind::Contiguous}) {
    for (const Shape& shape : {square(1, 35, 50, 3, 1), square(1, 2101, 4, 3, 1), long_line}) {
      expect_three_directions(rng, shape, DType::F32, kind);
    }
  }
}

TEST(Depthwise, InputGradientOfAnySize) {
  Rng rng(3);
  const Tensor dy = random_tensor(rng, DType::F32, {2, 16, 1, 5, 5});
  const Tensor weight = random_tensor(rng, DType::F32, {16, 1, 1, 3, 3});
  for (const int64_t side : {2, 9, 23}) {
    expect_matches_reference({prim::ConvInputGrad{square(2, 16, side, 3, 2).geometry},
                              {dy, weight},
                              {blank_tensor(rng, DType::F32, {2, 16, 1, side, side})},
                              "depthwise"});
  }
}

TEST(NarrowGroups, EachGroupWidthFilterWidthAndStride) {
  Rng rng(4);
  for (const int64_t width : {2, 4, 8, 16}) {
    for (const int64_t kernel : {1, 2, 3, 5, 7}) {
      for (const int64_t stride : {1, 2}) {
        Shape shape = square(1, 32 + width, 19, kernel, stride, width);
        shape.x[3] = 3;
        expect_three_directions(rng, shape, DType::F32, LayoutKind::ChannelsLast);
      }
    }
  }
}

TEST(NarrowGroups, RandomShapesLayoutsAndDTypes) {
  for (uint64_t seed = 0; seed < 80 && !HasFailure(); ++seed) {
    Rng rng(seed);
    const auto groups = rng.pick<int64_t>({2, 3, 5, 9});
    expect_random_case(rng, groups, rng.pick<int64_t>({2, 4, 4, 8}));
  }
}

TEST(NarrowGroups, SpansManyTiles) {
  Rng rng(5);
  for (const LayoutKind kind : {LayoutKind::ChannelsLast, LayoutKind::Contiguous}) {
    for (const Shape& shape : {square(1, 36, 47, 3, 1, 4), square(1, 2100, 3, 3, 1, 4)}) {
      expect_three_directions(rng, shape, DType::F32, kind);
    }
  }
}

TEST(NarrowGroups, PixelsAPowerOfTwoApart) {
  Rng rng(7);
  for (const int64_t stride : {1, 2}) {
    Shape shape = square(1, 1024, 10, 3, stride, 4);
    shape.x[3] = 3;
    expect_three_directions(rng, shape, DType::F32, LayoutKind::ChannelsLast);
  }
}

// Lines of these lengths end in a short block, whose missing pixels must form no products.
TEST(Depthwise, AnInfinityReachesOnlyTheTapsThatReadIt) {
  Rng rng(7);
  for (const int64_t width : {1, 2}) {
    for (const auto& [side, stride] : {std::pair<int64_t, int64_t>{7, 1}, {13, 1}, {10, 2}}) {
      const Shape shape = square(1, 20, side, 3, stride, width);
      std::vector<double> x = values_of(random_tensor(rng, DType::F32, shape.x));
      for (int64_t column = 0; column < side; ++column) x[(column * side + 2) * side + column] = INFINITY;
      const int64_t outputs = ceil_div(side, stride);
      expect_matches_reference(
          {prim::ConvWeightGrad{shape.geometry},
           {tensor_of(DType::F32, shape.x, x), random_tensor(rng, DType::F32, {1, 20, 1, outputs, outputs})},
           {blank_tensor(rng, DType::F32, {20, width, 1, 3, 3})},
           kernel_for(width, DType::F32)});
    }
  }
}

TEST(NarrowGroups, NanStaysInItsGroup) {
  Rng rng(6);
  for (const int64_t width : {2, 4, 8}) {
    const Shape shape = square(1, 5 * width, 5, 3, 1, width);
    const Dims weight_sizes{5 * width, width, 1, 3, 3};
    const Tensor x = random_tensor(rng, DType::F32, shape.x, LayoutKind::ChannelsLast);
    const Tensor dy = random_tensor(rng, DType::F32, shape.x, LayoutKind::ChannelsLast);
    const Tensor weight = random_tensor(rng, DType::F32, weight_sizes);
    const Dims& strides = x.layout.strides;
    static_cast<float*>(x.data)[(width + 1) * strides[1] + 2 * strides[3] + 2 * strides[4]] = std::nanf("");
    const Tensor image = blank_tensor(rng, DType::F32, shape.x);
    const std::string_view name = kernel_for(width, DType::F32);
    expect_matches_reference({prim::Conv{shape.geometry}, {x, weight}, {image}, name});
    expect_matches_reference({prim::ConvInputGrad{shape.geometry}, {x, weight}, {image}, name});
    expect_matches_reference(
        {prim::ConvWeightGrad{shape.geometry}, {x, dy}, {blank_tensor(rng, DType::F32, weight_sizes)}, name});
  }
}

}  // namespace
}  // namespace weft::test::depthwise_test
