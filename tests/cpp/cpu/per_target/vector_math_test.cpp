#include "devices/cpu/kernels/simd/vector_math.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "devices/devices.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

template <Vec<float> (*kFunction)(Vec<float>)>
HWY_NOINLINE void apply(float* values, size_t count) {
  for (size_t i = 0; i < count; i += kLanes<float>) store(kFunction(load(values + i)), values + i);
}

}  // namespace
}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace weft::cpu::HWY_NAMESPACE {
namespace {

using Limits = std::numeric_limits<float>;

// The edges of each function's range, then bit patterns spread evenly over all of float32.
std::vector<float> arguments() {
  std::vector<float> values;
  for (const float edge :
       {0.0F, Limits::denorm_min(), Limits::min(), 1.0F, 1.0000001F, 0.99999994F, 4.0F, 10.0F, 87.3F, 88.72283F,
        88.72284F, 103.9F, 104.0F, Limits::max(), Limits::infinity(), Limits::quiet_NaN()}) {
    values.insert(values.end(), {edge, -edge});
  }
  constexpr uint32_t kStep = 16381;
  for (uint32_t i = 0; i < (1U << 18); ++i) values.push_back(std::bit_cast<float>(i * kStep));
  return values;
}

double error_in_ulps(float got, double exact) {
  const auto rounded = static_cast<float>(exact);
  if (std::isnan(exact)) return std::isnan(got) ? 0 : HUGE_VAL;
  if (std::isnan(got) || std::signbit(got) != std::signbit(rounded)) return HUGE_VAL;
  if (got == rounded) return 0;
  return std::abs(got - exact) / std::ldexp(1.0, std::max(std::ilogb(exact), -126) - 23);
}

void expect_within(double ulps, void (*function)(float*, size_t), double (*exact)(double),
                   const std::vector<float>& xs = arguments()) {
  const auto& targets = cpu_targets();
  if (std::ranges::find(targets, WEFT_TARGET_NAME) == targets.end()) GTEST_SKIP() << "this processor lacks the target";
  std::vector<float> ys = xs;
  function(ys.data(), ys.size());
  for (size_t i = 0; i < xs.size(); ++i) {
    ASSERT_LE(error_in_ulps(ys[i], exact(xs[i])), ulps) << "at " << xs[i] << ", which gave " << ys[i];
  }
}

#define SUITE HWY_CONCAT(VectorMath, HWY_NAMESPACE)
#define TARGET_TEST(suite, name) TEST(suite, name)

TARGET_TEST(SUITE, Exp) {
  expect_within(1.5, apply<vector_exp>, [](double x) { return std::exp(x); });
}

TARGET_TEST(SUITE, ExpOfNonpositive) {
  std::vector<float> xs = arguments();
  for (float& x : xs) x = std::abs(x) > 87.3F && std::abs(x) < 88 ? -1 : -std::abs(x);
  expect_within(
      1.5, apply<vector_exp_nonpositive>, [](double x) { return x <= -88 ? 0 : std::exp(x); }, xs);
}

TARGET_TEST(SUITE, Log) {
  expect_within(1.5, apply<vector_log>, [](double x) { return std::log(x); });
}

TARGET_TEST(SUITE, Tanh) {
  expect_within(3, apply<vector_tanh>, [](double x) { return std::tanh(x); });
}

TARGET_TEST(SUITE, Erf) {
  expect_within(3, apply<vector_erf>, [](double x) { return std::erf(x); });
}

TARGET_TEST(SUITE, Sigmoid) {
  expect_within(3, apply<vector_sigmoid>, [](double x) { return 1 / (1 + std::exp(-x)); });
}

}  // namespace
}  // namespace weft::cpu::HWY_NAMESPACE
