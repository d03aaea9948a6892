#include <gtest/gtest.h>

#include <cmath>

#include "core/error.h"
#include "cpu/kernel_harness.h"
#include "ops/quantization.h"
#include "ops/reference.h"
#include "support/graph_case.h"

namespace weft::test::quantized_test {
namespace {

using prim::Activations;

KernelCase product(Activations activations, std::vector<Tensor> inputs, int64_t columns) {
  const Tensor result = Tensor::empty(DType::F32, Layout::contiguous({inputs[0].sizes()[0], columns}));
  return {prim::QuantizedMatMul{activations}, std::move(inputs), {result}, "panels of int"};
}

TEST(QuantizedMatMul, RandomShapesLayoutsAndDTypes) {
  for (uint64_t seed = 0; seed < 80 && !HasFailure(); ++seed) {
    Rng rng(seed);
    const int64_t rows = rng.pick({1, 2, 3, 7, 50, 210});
    const int64_t depth = rng.pick({1, 31, 64, 100, 192});
    const int64_t columns = rng.pick({1, 16, 33, 100, rows < 50 ? 700 : 48});
    const Activations activations = rng.pick({Activations::Exact, Activations::Rounded, Activations::Int8});
    const auto any_float = [&] { return rng.pick({DType::F32, DType::BF16, DType::F16}); };
    const DType bytes = rng.pick({DType::I8, DType::U8});
    const int64_t blocks = ceil_div(depth, kBlockDepth);
    const Dims table{ceil_div(columns, kPanelColumns), rng.chance(0.7) ? blocks : 1, kPanelColumns};
    const Tensor whole =
        random_tensor(rng, DType::I8, {rows, depth}, LayoutKind::Contiguous, {rng.pick({-128., -127.}), 127});
    std::vector<Tensor> inputs{
        activations == Activations::Int8 ? tensor_of(DType::F32, {rows, depth}, values_of(whole))
                                         : random_tensor(rng, any_float(), {rows, depth}),
        random_tensor(rng, bytes, {table[0], blocks * kBlockDepth / depth_of_quad(bytes), kPanelColumns, kQuad},
                      rng.pick({LayoutKind::Contiguous, LayoutKind::Any}),
                      bytes == DType::I8 ? ValueRange{-128, 127} : ValueRange{0, 255}),
        // Those of `optimize` are streamed.
        seed % 2 == 0 ? random_tensor(rng, DType::BF16, table, LayoutKind::Contiguous)
                      : random_tensor(rng, any_float(), table)};
    if (activations == Activations::Exact && rng.chance(0.5)) inputs.push_back(random_tensor(rng, any_float(), table));
    if (rng.chance(0.3)) inputs.push_back(tensor_of(DType::I64, {}, {static_cast<double>(rng.integer(0, rows))}));
    expect_matches_reference(product(activations, inputs, columns));
  }
}

std::vector<double> rows_times(const Tensor& x, const Tensor& weight, int bits, std::string_view target) {
  const auto [codes, scales, error] = quantize_weight(weight, bits, calling_thread());
  return values_of(run_tuned_kernel(product(Activations::Rounded, {x, codes, scales}, weight.sizes()[0]), target)[0]);
}

TEST(QuantizedMatMul, WhatIsNotFiniteReachesOnlyItsOwnRowOrColumn) {
  constexpr int64_t kSide = 5;
  constexpr int64_t kDepth = 40;
  // Ones, but for zeros in line 1, a NaN in line 2, an infinity in line 3 and a huge outlier in line 4.
  std::vector<double> values(kSide * kDepth, 1);
  std::fill_n(values.begin() + kDepth, kDepth, 0);
  values[2 * kDepth + 35] = NAN;
  values[3 * kDepth] = HUGE_VAL;
  values[4 * kDepth + 1] = 1e15;
  const Tensor lines = tensor_of(DType::F32, {kSide, kDepth}, values);
  for (const std::string& target : cpu_targets()) {
    for (const int bits : {8, 4}) {
      const std::vector<double> got = rows_times(lines, lines, bits, target);
      for (int64_t i = 0; i < kSide * kSide; ++i) {
        double exact = 0;
        for (int64_t k = 0; k < kDepth; ++k) exact += values[i / kSide * kDepth + k] * values[i % kSide * kDepth + k];
        EXPECT_TRUE(std::isfinite(exact) ? std::abs(got[i] - exact) <= 0.02 * exact : std::isnan(got[i]))
            << target << ", " << bits << " bits: element " << i << " is " << got[i] << ", not " << exact;
      }
    }
  }
}

TEST(QuantizeWeight, KeepsEachWeightAtAnyScale) {
  constexpr int64_t kDepth = 96;
  std::vector<double> identity(kDepth * kDepth);
  for (int64_t k = 0; k < kDepth; ++k) identity[k * kDepth + k] = 1;
  for (const double scale : {1e-30, 1.0, 1e30}) {
    Rng rng(1);
    const Tensor weight = random_tensor(rng, DType::F32, {21, kDepth}, LayoutKind::Any, {-scale, scale});
    const std::vector<double> exact = values_of(weight);
    for (const auto& [bits, levels] : {std::pair{8, 254}, std::pair{4, 15}}) {
      const std::vector<double> got =
          rows_times(tensor_of(DType::F32, {kDepth, kDepth}, identity), weight, bits, cpu_targets()[0]);
      double squares = 0;
      for (int64_t i = 0; i < std::ssize(exact); ++i)
        squares += std::pow((got[i % kDepth * 21 + i / kDepth] - exact[i]) / scale, 2);
      // That of even steps across the whole range.
      EXPECT_LT(std::sqrt(squares / static_cast<double>(exact.size())), 2.0 / levels / std::sqrt(12))
          << bits << " bits at " << scale;
    }
  }
}

TEST(QuantizedMatMul, ProductsOfBytesAreExactAtAnyDepth) {
  for (const DType dtype : {DType::I8, DType::U8}) {
    for (const double low : {-128.0, 120.0}) {
      Rng rng(1);
      GraphCase g;
      const double shift = dtype == DType::U8 ? 128 : 0;
      const NodeRef x = g.input(random_tensor(rng, dtype, {7, 2500}, LayoutKind::Any, {low + shift, 127 + shift}));
      g.graph->add_output(
          {g.op("_int_mm", {x, g.input(random_tensor(rng, DType::I8, {2500, 19}, LayoutKind::Any, {low, 127}))})});
      for (const std::string& target : cpu_targets())
        EXPECT_EQ(values_of(g.run(cpu_device(target))[0]), values_of(g.run(reference_device())[0])) << target;
    }
  }
}

}  // namespace
}  // namespace weft::test::quantized_test
