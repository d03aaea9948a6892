#include <gtest/gtest.h>

#include <cmath>

#include "core/error.h"
#include "cpu/kernel_harness.h"
#include "ops/reference.h"

namespace weft::test::pool_test {
namespace {

constexpr prim::PoolWindow kOverlapping{{1, 3, 3}, {1, 2, 2}, {0, 1, 1}, {1, 1, 1}, false};

void expect_all_four(Rng& rng, const prim::PoolWindow& window, const Tensor& x, const Dims& y_sizes, LayoutKind kind,
                     bool is_planar = false) {
  const DType lane = compute_type(x.dtype);
  const std::vector<Tensor> maxima{blank_tensor(rng, x.dtype, y_sizes, kind),
                                   blank_tensor(rng, DType::I64, y_sizes, kind)};
  KernelCase max_pool{prim::MaxPool{window}, {x}, maxima, is_planar ? "planar" : "max pool"};
  expect_matches_reference(max_pool);
  max_pool.outputs[rng.pick({0, 1, 1, 1})].data = nullptr;
  expect_matches_reference(max_pool);
  expect_matches_reference(
      {prim::SumPool{window}, {x}, {blank_tensor(rng, lane, y_sizes, kind)}, is_planar ? "planar" : "sum pool"});

  run_reference(max_pool.primitive, max_pool.inputs, maxima, 0);
  const Tensor dy = random_tensor(rng, x.dtype, y_sizes, kind);
  expect_matches_reference(
      {prim::MaxPoolBackward{window}, {dy, maxima[1]}, {blank_tensor(rng, x.dtype, x.sizes(), kind)}, "max pool"});
  expect_matches_reference(
      {prim::SumPoolBackward{window}, {dy}, {blank_tensor(rng, lane, x.sizes(), kind)}, "sum pool"});
}

TEST(Pool, RandomWindowsLayoutsAndDTypes) {
  for (uint64_t seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Rng rng(seed);
    prim::PoolWindow window{{1, 1, 1}, {1, 1, 1}, {0, 0, 0}, {1, 1, 1}, rng.chance(0.3)};
    Dims x_sizes{rng.integer(1, 2), rng.pick({1, 3, 8, 17, 35, 70}), 1, 1, 1};
    Dims y_sizes = x_sizes;
    for (int64_t a = rng.pick({0, 1, 1, 2}); a < 3; ++a) {
      window.kernel[a] = rng.integer(1, 3);
      window.stride[a] = rng.integer(1, 4);
      window.dilation[a] = rng.pick({1, 1, 2});
      window.padding[a] = rng.integer(0, window.kernel[a] / 2);
      const int64_t span = (window.kernel[a] - 1) * window.dilation[a] + 1;
      x_sizes[a + 2] = span + rng.integer(0, 5);
      y_sizes[a + 2] =
          window.adaptive ? rng.integer(1, 7) : (x_sizes[a + 2] + 2 * window.padding[a] - span) / window.stride[a] + 1;
    }
    const DType dtype = rng.pick({DType::F32, DType::F32, DType::F64, DType::F16, DType::BF16});
    const LayoutKind kind = rng.pick({LayoutKind::ChannelsLast, LayoutKind::Any});
    expect_all_four(rng, window, random_tensor(rng, dtype, x_sizes, kind), y_sizes, kind);
  }
}

TEST(Pool, SpansManyTiles) {
  Rng rng(1);
  for (const LayoutKind kind : {LayoutKind::ChannelsLast, LayoutKind::Contiguous}) {
    expect_all_four(rng, kOverlapping, random_tensor(rng, DType::F32, {1, 37, 1, 60, 58}, kind), {1, 37, 1, 30, 29},
                    kind);
    expect_all_four(rng, kOverlapping, random_tensor(rng, DType::F32, {1, 33, 1, 2, 1500}, kind), {1, 33, 1, 1, 750},
                    kind, kind == LayoutKind::Contiguous);
  }
}

TEST(Pool, TiesInfinitiesAndNaN) {
  Rng rng(2);
  for (const DType dtype : {DType::F32, DType::F64}) {
    const Tensor x = blank_tensor(rng, dtype, {1, 20, 1, 8, 8}, LayoutKind::ChannelsLast);
    std::vector<double> values(element_count(x.sizes()));
    for (double& value : values) value = rng.chance(0.7) ? -HUGE_VAL : rng.pick<double>({0, 0, 1, 1, NAN});
    set_values(x, values);
    expect_all_four(rng, kOverlapping, x, {1, 20, 1, 4, 4}, LayoutKind::ChannelsLast);
  }
}

TEST(Pool, GradientTakesPositionsOutsideTheirWindows) {
  Rng rng(3);
  const Dims y_sizes{2, 9, 1, 10, 10};
  expect_matches_reference(
      {prim::MaxPoolBackward{kOverlapping},
       {random_tensor(rng, DType::F32, y_sizes), random_tensor(rng, DType::I64, y_sizes, LayoutKind::Any, {0, 399})},
       {blank_tensor(rng, DType::F32, {2, 9, 1, 20, 20}, LayoutKind::ChannelsLast)}});
}

TEST(Pool, GradientRejectsPositionsOutsideThePlane) {
  Rng rng(4);
  const Dims one{1, 1, 1, 1, 1};
  for (const double position : {-1, 4}) {
    const KernelCase test{prim::MaxPoolBackward{kOverlapping},
                          {tensor_of(DType::F32, one, {1}), tensor_of(DType::I64, one, {position})},
                          {blank_tensor(rng, DType::F32, {1, 1, 1, 2, 2})}};
    expect_index_error(test, text("index ", static_cast<int>(position), " is out of range for a plane of size 4"));
  }
}

}  // namespace
}  // namespace weft::test::pool_test
