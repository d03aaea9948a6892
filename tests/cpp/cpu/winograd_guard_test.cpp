// Each output of Winograd's kernels is held to its own terms, and ordinary data stays on the fast path.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/error.h"
#include "cpu/kernel_harness.h"
#include "devices/devices.h"

namespace weft::test::winograd_guard_test {
namespace {

// Of an output, as a share of the sum of its |terms|.
constexpr double kLargestError = 5e-5;
// For terms that underflow.
constexpr double kLeastError = 1e-41;

enum Direction : uint8_t { kForward, kInputGradient, kWeightGradient };

// The elements of an operand in row-major order.
struct Values {
  Dims sizes;
  std::vector<double> all = std::vector<double>(element_count(sizes));

  // Sets each to change(value, index of the first axis, channel, row, column).
  template <class Change>
  void update(const Change& change) {
    auto value = all.begin();
    for (int64_t n = 0; n < sizes[0]; ++n) {
      for (int64_t c = 0; c < sizes[1]; ++c) {
        for (int64_t h = 0; h < sizes[3]; ++h) {
          for (int64_t w = 0; w < sizes[4]; ++w, ++value) *value = change(*value, n, c, h, w);
        }
      }
    }
  }

  template <class Draw>
  void fill(const Draw& draw) {
    std::ranges::generate(all, draw);
  }
};

struct Problem {
  Problem(Direction which, int64_t images, int64_t inputs, int64_t outputs, int64_t height, int64_t width,
          int64_t padding = 1)
      : direction(which), geometry{{1, 1, 1}, {0, padding, padding}, {1, 1, 1}, 1} {
    const Dims x{images, inputs, 1, height + 2 - 2 * padding, width + 2 - 2 * padding};
    const Dims y{images, outputs, 1, height, width};
    const Dims weight{outputs, inputs, 1, 3, 3};
    first = {which == kInputGradient ? y : x};
    second = {which == kWeightGradient ? y : weight};
    result = std::array{y, x, weight}[which];
  }

  KernelCase as(DType dtype, LayoutKind kind = LayoutKind::ChannelsLast) const {
    Rng rng(0);
    const std::array<Primitive, 3> primitives{prim::Conv{geometry}, prim::ConvInputGrad{geometry},
                                              prim::ConvWeightGrad{geometry}};
    KernelCase test{primitives[direction], {}, {blank_tensor(rng, compute_type(dtype), result, kind)}};
    test.kernel_name = dtype == DType::F64 ? "direct" : "winograd";
    for (const Values* const operand : {&first, &second}) {
      test.inputs.push_back(blank_tensor(rng, dtype, operand->sizes, kind));
      set_values(test.inputs.back(), operand->all);
    }
    return test;
  }

  Direction direction;
  prim::ConvGeometry geometry;
  Values first;
  Values second;
  Dims result;
  int threads = 1;
};

std::vector<double> result_of(const KernelCase& test, std::string_view target = cpu_targets().front(),
                              int threads = 1) {
  return values_of(run_tuned_kernel(test, target, threads)[0]);
}

void expect_within(double share, Problem problem, DType dtype) {
  const KernelCase test = problem.as(dtype);
  problem.first.all = values_of(test.inputs[0]);
  problem.second.all = values_of(test.inputs[1]);
  const std::vector<double> exact = result_of(problem.as(DType::F64));
  const KernelCase moved = problem.as(dtype, LayoutKind::Sliced);
  for (Values* const operand : {&problem.first, &problem.second}) {
    for (double& value : operand->all) value = std::abs(value);
  }
  const std::vector<double> terms = result_of(problem.as(DType::F64));
  for (const auto& target : cpu_targets()) {
    const std::vector<double> got = result_of(test, target, problem.threads);
    const std::vector<double> again = result_of(moved, target, problem.threads);
    for (size_t i = 0; i < got.size(); ++i) {
      const bool both_nan = std::isnan(got[i]) && std::isnan(again[i]);
      const double bound = terms[i] > 0 && share > 0 ? share * terms[i] + kLeastError : 0;
      const bool is_right = std::isnan(exact[i])   ? std::isnan(got[i])
                            : std::isinf(exact[i]) ? got[i] == exact[i]
                                                   : terms[i] > 1e38 || std::abs(got[i] - exact[i]) <= bound;
      if (is_right && (both_nan || got[i] == again[i])) continue;
      FAIL() << target << ": element " << i << " is " << got[i] << ", and in another layout " << again[i]
             << ", expected " << exact[i] << " from terms of " << terms[i];
    }
  }
}

double bell(Rng& rng) { return rng.real(-1, 1) + rng.real(-1, 1) + rng.real(-1, 1); }

// Makes some elements much smaller or larger than others, in one of the ways that real data does.
void make_uneven(Rng& rng, Values& values) {
  const Dims& sizes = values.sizes;
  const double huge = std::pow(10, rng.real(1, rng.pick({3, 9})));
  const double faint = rng.pick({0.0, 1 / huge});
  const int64_t channel = rng.integer(0, sizes[1] - 1);
  const int64_t row = rng.integer(0, sizes[3] - 1);
  const int64_t column = rng.integer(0, sizes[4] - 1);
  const double down = rng.real(-1.2, 1.2);
  const double across = rng.real(-1.2, 1.2);
  const double density = std::pow(10, rng.real(-2.5, 0));
  const int64_t period = rng.integer(2, 4);
  const double extreme = std::pow(10, rng.real(-30, 17));
  const int64_t kind = rng.integer(0, 9);
  values.update([&](double value, int64_t n, int64_t c, int64_t h, int64_t w) {
    switch (kind) {
      case 0:  // a ramp
        return value * std::exp(down * static_cast<double>(h - row) + across * static_cast<double>(w - column));
      case 1:  // a mask, or a masked kernel
        return h < row || (h == row && w <= column) ? value : value * faint;
      case 2:  // one channel in each pixel
        return c == (n + 7 * h + 3 * w + channel) % sizes[1] ? value : value * faint;
      case 3:
        return rng.chance(density) ? value : value * faint;
      case 4:
        return c == channel ? value * huge : value;
      case 5:
        return n == 0 && h == row && w == column && (c == channel || period == 2) ? value * huge : value;
      case 6:  // a lattice, which may miss the other operand's
        return h % period == row % period && w % period == column % period ? value : value * faint;
      case 7:  // heavy tails
        return value * std::exp(3 * bell(rng));
      case 8:  // one element
        return n == 0 && c == channel && h == row && w == column ? value : value * faint;
      default:
        return value * extreme;
    }
  });
}

// Large enough that Winograd's algorithm is chosen on every target.
Problem random_problem(Rng& rng, Direction direction) {
  const auto threads = rng.pick({1, 1, 4});
  Problem problem{direction,           2 * threads,         rng.pick({32, 43, 72}), rng.pick({32, 45, 70}),
                  rng.integer(16, 19), rng.integer(16, 19), rng.pick({1, 1, 0, 2})};
  problem.threads = threads;
  return problem;
}

TEST(WinogradGuard, ErrorsAreBoundedByEachOutputsTerms) {
  const uint64_t seeds = std::getenv("WEFT_TEST_FULL") != nullptr ? 900 : 60;
  for (uint64_t seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Rng rng(seed);
    Problem problem = random_problem(rng, static_cast<Direction>(seed % 3));
    for (Values* const operand : {&problem.first, &problem.second}) {
      const int64_t kind = rng.integer(0, 3);
      const double constant = rng.real(0.1, 1);
      operand->fill([&] {
        return kind == 0 ? bell(rng) : kind == 1 ? std::max(bell(rng), 0.0) : kind == 2 ? rng.real(0, 1) : constant;
      });
      if (rng.chance(0.8)) make_uneven(rng, *operand);
    }
    expect_within(kLargestError, problem, rng.pick({DType::F32, DType::F32, DType::F32, DType::BF16}));
  }
}

TEST(WinogradGuard, SmallIntegersStayExact) {
  Rng rng(1);
  for (const Direction direction : {kForward, kInputGradient, kWeightGradient}) {
    for (const DType dtype : {DType::F32, DType::F16, DType::BF16}) {
      Problem problem = random_problem(rng, direction);
      const int64_t most = rng.pick({1, 5, 100});
      problem.first.fill([&] { return static_cast<double>(rng.integer(-most, most)); });
      problem.second.fill([&] { return static_cast<double>(rng.integer(-most, most)) / 2; });
      expect_within(0, problem, dtype);
    }
  }
}

TEST(WinogradGuard, ExtremeValuesReachOnlyTheOutputsThatReadThem) {
  Rng rng(2);
  for (const Direction direction : {kForward, kInputGradient, kWeightGradient}) {
    for (const double extreme : {double{NAN}, double{INFINITY}, -3.4e38, 1e20}) {
      for (const bool is_in_first : {true, false}) {
        SCOPED_TRACE(text("direction ", int{direction}, ", ", extreme, " in operand ", is_in_first ? 0 : 1));
        Problem problem = random_problem(rng, direction);
        problem.first.fill([&] { return rng.real(-1, 1); });
        problem.second.fill([&] { return rng.real(-1, 1); });
        std::vector<double>& values = (is_in_first ? problem.first : problem.second).all;
        values[0] = values[rng.integer(0, std::ssize(values) - 1)] = extreme;
        expect_within(kLargestError, problem, DType::F32);
      }
    }
  }
}

// The share of outputs that were computed directly. Scaled out of the transforms' range, every output is, and that
// changes no bit but the exponent. Winograd's result has the same bits only by chance, so runs of four are compared.
double share_computed_directly(Problem problem, DType dtype, std::string_view target) {
  constexpr double kScale = 0x1p-70;
  const std::vector<double> usual = result_of(problem.as(dtype), target);
  for (double& value : problem.first.all) value *= kScale;
  const std::vector<double> direct = result_of(problem.as(dtype), target);
  const int64_t step = element_count(problem.result) / problem.result[0] / problem.result[1];
  const int64_t runs = std::ssize(usual) - 3 * step;
  int64_t same = 0;
  for (int64_t i = 0; i < runs; ++i) {
    const auto is_same = [&](int64_t channel) {
      return usual[i + channel * step] * kScale == direct[i + channel * step];
    };
    same += usual[i] != 0 && is_same(0) && is_same(1) && is_same(2) && is_same(3) ? 1 : 0;
  }
  return static_cast<double>(same) / static_cast<double>(runs);
}

TEST(WinogradGuard, OrdinaryDataStaysOnTheFastPath) {
  Rng rng(3);
  for (const Direction direction : {kForward, kInputGradient, kWeightGradient}) {
    for (const auto& [channels, side] : {std::pair<int64_t, int64_t>{64, 28}, {128, 7}}) {
      Problem problem(direction, side < 10 ? 16 : 2, channels, channels, side, side);
      // Activations after ReLU with dead channels, or a gradient that came through pooling too.
      const double density = direction == kInputGradient ? 0.25 : 1;
      problem.first.update([&](double, int64_t, int64_t c, int64_t, int64_t) {
        return c % 11 == 0 || !rng.chance(density) ? 0 : std::max(bell(rng), 0.0);
      });
      problem.second.fill([&] { return bell(rng) * std::exp(bell(rng) / 2); });
      for (const auto& target : cpu_targets()) {
        for (const DType dtype : {DType::F32, DType::BF16}) {
          // With small caches, dot products are quicker, and there is no guard.
          if (chosen_kernel(problem.as(dtype), target) == "direct convolution in bfloat16") continue;
          EXPECT_LT(share_computed_directly(problem, dtype, target), 0.005)
              << target << ", direction " << int{direction} << ", side " << side << text(", ", dtype);
        }
      }
    }
  }
}

TEST(WinogradGuard, WeightsOfOneBitAreAllComputedDirectly) {
  Rng rng(4);
  Problem problem = random_problem(rng, kForward);
  problem.first.fill([&] { return bell(rng); });
  problem.second.fill([&] { return rng.pick({-1.0, 1.0}); });
  EXPECT_GT(share_computed_directly(problem, DType::F32, cpu_targets().front()), 0.99);
}

}  // namespace
}  // namespace weft::test::winograd_guard_test
