#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/error.h"
#include "cpu/kernel_harness.h"
#include "devices/cpu/targets.h"
#include "devices/devices.h"

namespace weft::test::winograd_test {
namespace {

// The largest error is two to four times that of a plain sum.
constexpr double kErrorGrowth = 4;
// Bounds on RoundingError for inputs that are uniform in [-1, 1].
constexpr double kTypicalError = 1.5e-6;
constexpr double kLargestError = 2e-5;

struct Shape {
  int64_t images;
  int64_t inputs;
  int64_t outputs;
  int64_t height;  // of y
  int64_t width;
  Spatial padding{0, 1, 1};

  Dims x() const { return {images, inputs, 1, height + 2 - 2 * padding[1], width + 2 - 2 * padding[2]}; }
  Dims y() const { return {images, outputs, 1, height, width}; }
  Dims weight() const { return {outputs, inputs, 1, 3, 3}; }
  prim::ConvGeometry geometry() const { return {{1, 1, 1}, padding, {1, 1, 1}, 1}; }
};

enum Direction : uint8_t { kForward, kInputGradient, kWeightGradient };

std::array<KernelCase, 3> three_directions(Rng& rng, const Shape& shape, DType dtype = DType::F32,
                                           LayoutKind images = LayoutKind::ChannelsLast,
                                           LayoutKind weights = LayoutKind::Contiguous) {
  const Tensor x = random_tensor(rng, dtype, shape.x(), images);
  const Tensor dy = random_tensor(rng, dtype, shape.y(), images);
  const Tensor weight = random_tensor(rng, dtype, shape.weight(), weights);
  const auto blank = [&](const Dims& sizes) { return blank_tensor(rng, compute_type(dtype), sizes, weights); };
  const prim::ConvGeometry geometry = shape.geometry();
  return {KernelCase{prim::Conv{geometry}, {x, weight}, {blank(shape.y())}, "winograd", kErrorGrowth},
          KernelCase{prim::ConvInputGrad{geometry}, {dy, weight}, {blank(shape.x())}, "winograd", kErrorGrowth},
          KernelCase{prim::ConvWeightGrad{geometry}, {x, dy}, {blank(shape.weight())}, "winograd", kErrorGrowth}};
}

bool is_winograd(const KernelCase& test) { return chosen_kernel(test, cpu_targets().front()).starts_with("winograd"); }

// By the direct kernel, which is much quicker than the reference.
std::vector<double> result_in_float64(KernelCase test) {
  for (Tensor& input : test.inputs) input = tensor_of(DType::F64, input.sizes(), values_of(input));
  test.outputs[0] = Tensor::empty(DType::F64, Layout::contiguous(test.outputs[0].sizes()));
  test.kernel_name = "direct";
  return values_of(run_tuned_kernel(test, cpu_targets().front())[0]);
}

// As shares of the result's root mean square.
struct RoundingError {
  double typical = 0;
  double largest = 0;
};

RoundingError error_of(const Tensor& result, const std::vector<double>& exact) {
  const std::vector<double> values = values_of(result);
  double signal = 0;
  RoundingError error;
  for (size_t i = 0; i < exact.size(); ++i) {
    signal += exact[i] * exact[i];
    error.typical += (values[i] - exact[i]) * (values[i] - exact[i]);
    error.largest = std::max(error.largest, std::abs(values[i] - exact[i]));
  }
  return {std::sqrt(error.typical / signal), error.largest / std::sqrt(signal / static_cast<double>(exact.size()))};
}

TEST(Winograd, RandomShapesPaddingsLayoutsAndDTypes) {
  const uint64_t seeds = std::getenv("WEFT_TEST_FULL") != nullptr ? 50 : 5;
  for (uint64_t seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Rng rng(seed);
    const Shape shape{rng.integer(3, 4),   rng.integer(24, 40), rng.integer(24, 40),
                      rng.integer(17, 21), rng.integer(17, 21), {0, rng.integer(0, 3), rng.integer(0, 3)}};
    const DType dtype = rng.pick({DType::F32, DType::F32, DType::F32, DType::F16, DType::BF16});
    const LayoutKind images = rng.pick({LayoutKind::ChannelsLast, LayoutKind::Any});
    const LayoutKind weights = rng.pick({LayoutKind::Contiguous, LayoutKind::ChannelsLast, LayoutKind::Any});
    for (const KernelCase& test : three_directions(rng, shape, dtype, images, weights)) expect_matches_reference(test);
  }
}

TEST(Winograd, SeveralSlicesAndBlocksOfColumns) {
  Rng rng(1);
  for (const Shape& shape : {Shape{3, 144, 160, 7, 7}, Shape{1, 70, 67, 20, 23}}) {
    for (const KernelCase& test : three_directions(rng, shape)) expect_matches_reference(test);
  }
}

TEST(Winograd, EveryMixOfSmallAndWholeTiles) {
  Rng rng(6);
  for (const auto& [height, width] : {std::pair{2, 16}, {3, 9}, {4, 5}, {5, 8}, {6, 7}, {7, 3}, {9, 10}, {12, 2}}) {
    const Shape shape{ceil_div(800, int64_t{height} * width), 48, 32, height, width};
    for (const KernelCase& test : three_directions(rng, shape)) {
      const std::vector<double> exact = result_in_float64(test);
      for (const auto& target : cpu_targets()) {
        EXPECT_LT(error_of(run_tuned_kernel(test, target)[0], exact).typical, kTypicalError) << height << "x" << width;
      }
    }
  }
}

TEST(Winograd, FewTilesTransformWeightsInRegisters) {
  Rng rng(7);
  for (const Shape& shape : {Shape{1, 136, 90, 7, 8}, Shape{1, 96, 80, 3, 12}, Shape{2, 80, 96, 4, 4}}) {
    std::array<KernelCase, 3> tests = three_directions(rng, shape);
    for (const Direction direction : {kForward, kInputGradient}) {
      for (const auto& target : cpu_targets()) {
        const bool has_32_registers = target == "AVX3" || target == "NEON";
        EXPECT_EQ(chosen_kernel(tests[direction], target) == "winograd, weights in registers", has_32_registers);
      }
      tests[direction].kernel_name = "";  // the other targets may prefer the direct kernel
      expect_matches_reference(tests[direction]);
    }
  }
}

// Too many filters to hold them transformed, or too many tiles for one block, or both.
TEST(Winograd, ErrorIsBoundedWithAnyBlocking) {
  Rng rng(8);
  for (const Shape& shape : {Shape{2, 64, 64, 56, 56}, Shape{6, 272, 264, 14, 14}, Shape{2, 384, 384, 7, 7}}) {
    for (const KernelCase& test : three_directions(rng, shape)) {
      SCOPED_TRACE(text(primitive_name(test.primitive), " of ", shape.x()));
      const std::vector<double> exact = result_in_float64(test);
      for (const auto& target : cpu_targets()) {
        for (const int threads : {1, 6}) {
          const RoundingError error = error_of(run_tuned_kernel(test, target, threads)[0], exact);
          EXPECT_LT(error.typical, kTypicalError) << target << ", threads " << threads;
          EXPECT_LT(error.largest, kLargestError) << target << ", threads " << threads;
        }
      }
      if (std::getenv("WEFT_TEST_FULL") != nullptr) expect_matches_reference(test);
    }
  }
}

TEST(Winograd, LinesLongerThanABand) {
  Rng rng(2);
  for (const LayoutKind kind : {LayoutKind::ChannelsLast, LayoutKind::Contiguous}) {
    for (const KernelCase& test : three_directions(rng, {1, 32, 32, 7, 141}, DType::F32, kind)) {
      expect_matches_reference(test);
    }
  }
}

TEST(Winograd, InputGradientOfAnySize) {
  Rng rng(3);
  KernelCase test = three_directions(rng, {4, 32, 32, 14, 14})[kInputGradient];
  for (const int64_t side : {11, 23}) {
    test.outputs[0] = blank_tensor(rng, DType::F32, {4, 32, 1, side, side});
    expect_matches_reference(test);
  }
}

TEST(Winograd, LeavesOtherConvolutionsAlone) {
  Rng rng(4);
  const Shape shape{2, 32, 32, 16, 16};
  KernelCase test = three_directions(rng, shape)[kInputGradient];
  EXPECT_TRUE(is_winograd(test));
  for (const prim::ConvGeometry& geometry :
       {prim::ConvGeometry{{1, 2, 1}, {0, 1, 1}, {1, 1, 1}, 1}, prim::ConvGeometry{{1, 1, 1}, {0, 1, 1}, {1, 1, 2}, 1},
        prim::ConvGeometry{{1, 1, 1}, {1, 1, 1}, {1, 1, 1}, 1}}) {
    test.primitive = prim::ConvInputGrad{geometry};
    EXPECT_FALSE(is_winograd(test));
  }
  for (const KernelCase& wide : three_directions(rng, shape, DType::F64)) EXPECT_FALSE(is_winograd(wide));
  for (const Shape& slower : {Shape{2, 3, 32, 16, 16}, Shape{8, 64, 64, 2, 2}, Shape{1, 64, 64, 1, 200}}) {
    for (const KernelCase& other : three_directions(rng, slower)) EXPECT_FALSE(is_winograd(other));
  }
}

}  // namespace
}  // namespace weft::test::winograd_test
