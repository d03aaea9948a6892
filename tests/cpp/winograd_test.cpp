#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <set>

#include "core/error.h"
#include "devices/cpu/targets.h"
#include "devices/devices.h"
#include "kernel_harness.h"

namespace weft::test::winograd_test {
namespace {

// Against the harness's bound for a plain sum.
constexpr double kErrorGrowth = 4;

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
  const auto blank = [&](const Dims& sizes) { return blank_tensor(rng, lane_type(dtype), sizes, weights); };
  const prim::ConvGeometry geometry = shape.geometry();
  return {KernelCase{prim::Conv{geometry}, {x, weight}, {blank(shape.y())}, "winograd", kErrorGrowth},
          KernelCase{prim::ConvInputGrad{geometry}, {dy, weight}, {blank(shape.x())}, "winograd", kErrorGrowth},
          KernelCase{prim::ConvWeightGrad{geometry}, {x, dy}, {blank(shape.weight())}, "winograd", kErrorGrowth}};
}

std::string chosen_kernel(const KernelCase& test, int threads = 1, bool weight_is_constant = false) {
  cpu::KernelRequest request{test.primitive, {}, {}, weight_is_constant, threads};
  for (const Tensor& input : test.inputs) request.inputs.push_back({input.dtype, Access::of(input.layout)});
  request.outputs.push_back({test.outputs[0].dtype, Access::of(test.outputs[0].layout)});
  return cpu::make_kernel(cpu_targets().front(), request)->name();
}

bool is_winograd(const KernelCase& test) { return chosen_kernel(test).starts_with("winograd"); }

class ScopedSetting {
 public:
  explicit ScopedSetting(const char* value) { setenv("WEFT_WINOGRAD", value, 1); }
  ScopedSetting(const ScopedSetting&) = delete;
  ~ScopedSetting() { unsetenv("WEFT_WINOGRAD"); }
};

TEST(Winograd, RandomShapesPaddingsLayoutsAndDTypes) {
  const uint64_t seeds = std::getenv("WEFT_TEST_FULL") != nullptr ? 200 : 8;
  for (uint64_t seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Rng rng(seed);
    const Shape shape{rng.integer(2, 3),   rng.integer(24, 40), rng.integer(24, 40),
                      rng.integer(17, 24), rng.integer(17, 24), {0, rng.integer(0, 3), rng.integer(0, 3)}};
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
  KernelCase test = three_directions(rng, {2, 32, 32, 14, 14})[kInputGradient];
  for (const int64_t side : {11, 23}) {
    test.outputs[0] = blank_tensor(rng, DType::F32, {2, 32, 1, side, side});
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

TEST(Winograd, CanBeTurnedOff) {
  Rng rng(5);
  for (const KernelCase& test : three_directions(rng, {2, 32, 32, 16, 16})) {
    for (const bool on : {false, true}) {
      const ScopedSetting setting(on ? "1" : "0");
      EXPECT_EQ(is_winograd(test), on);
    }
    const ScopedSetting setting("off");
    try {
      chosen_kernel(test);
      ADD_FAILURE() << "no error";
    } catch (const Error& error) {
      EXPECT_STREQ(error.what(), "WEFT_WINOGRAD: got 'off', expected 0 or 1");
    }
  }
}

}  // namespace
}  // namespace weft::test::winograd_test
