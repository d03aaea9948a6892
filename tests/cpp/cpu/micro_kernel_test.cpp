// Every row of every vector target's table, so a new micro-kernel is tested without a test of its own.
#include <gtest/gtest.h>

#include <cmath>

#include "core/error.h"
#include "devices/cpu/targets.h"
#include "devices/devices.h"
#include "support/random_tensor.h"

namespace weft::test::micro_kernel_test {
namespace {

Dims multiples(int64_t count, int64_t stride) {
  Dims offsets = identity_order(count);
  for (int64_t& offset : offsets) offset *= stride;
  return offsets;
}

void expect_product(const cpu::MicroKernel& kernel, Rng& rng) {
  const int64_t m = rng.integer(1, 3 * kernel.mr);
  const int64_t n = rng.integer(1, 3 * kernel.nr);
  const int64_t steps_deep = rng.integer(1, 70);
  const int64_t k = steps_deep * kernel.k_step;
  const bool by_dots = kernel.b == kernel.packed_b && rng.chance(0.3);
  SCOPED_TRACE(text(m, " x ", k, " x ", n, by_dots ? " by dots" : ""));
  const auto operand = [&](DType dtype, const Dims& sizes, bool is_plain) {
    return is_plain ? random_tensor(rng, dtype, sizes, LayoutKind::Contiguous) : random_tensor(rng, dtype, sizes);
  };
  const bool pairs = kernel.k_step == 2;
  const Tensor a = operand(kernel.a, {m, k}, by_dots || pairs);
  const Tensor b = operand(kernel.b, {n, k}, by_dots);
  const Tensor c = random_tensor(rng, kernel.accumulator, {m, n}, LayoutKind::Contiguous);
  const std::vector<double> before = values_of(c);

  const int64_t panel_stride = steps_deep * kernel.nr;
  const Tensor panels = Tensor::empty(kernel.packed_b, Layout::contiguous({ceil_div(n, kernel.nr), k * kernel.nr}));
  const cpu::Pairing pairing{pairs ? cpu::Pairing::Kind::Both : cpu::Pairing::Kind::None, b.strides()[1]};
  kernel.pack(b.data, b.strides()[1] * kernel.k_step, b.strides()[0], pairing, panels.data, panel_stride, steps_deep,
              n);
  const Dims rows = multiples(m, a.strides()[0] / kernel.k_step);
  const Dims steps = multiples(steps_deep, a.strides()[1]);
  const Dims targets = by_dots || rng.chance(0.5) ? identity_order(m) : rng.permutation(m);
  // Prefetches of memory that does not exist must change nothing.
  cpu::Prefetcher prefetcher;
  prefetcher.add({nullptr, 1, rng.integer(1, 100000), 0, rng.chance(0.5)});
  prefetcher.add({a.data, rng.integer(1, 300), rng.integer(1, 500), 4096});
  prefetcher.spread_over(rng.integer(1, 5000));
  const cpu::Gemm gemm{
      {a.data, rows.data(), steps.data()},
      by_dots ? cpu::PanelsB{b.data, 1, steps_deep} : cpu::PanelsB{panels.data, kernel.nr, panel_stride},
      {c.data, n, rng.chance(0.5), targets != identity_order(m) ? targets.data() : nullptr},
      m,
      n,
      steps_deep,
      {&prefetcher, 1}};
  (by_dots ? kernel.run_dots : kernel.run)(gemm);

  const std::vector<double> left = values_of(a);
  const std::vector<double> right = values_of(b);
  const std::vector<double> got = values_of(c);
  const double rounding = std::ldexp(static_cast<double>(k + 1), 1 - dtype_info(kernel.accumulator).digits);
  for (int64_t i = 0; i < m * n; ++i) {
    const int64_t at = targets[i / n] * n + i % n;
    double sum = gemm.c.accumulate ? before[at] : 0;
    double size = std::abs(sum);
    for (int64_t d = 0; d < k; ++d) {
      sum += left[i / n * k + d] * right[i % n * k + d];
      size += std::abs(left[i / n * k + d] * right[i % n * k + d]);
    }
    ASSERT_NEAR(got[at], sum, rounding * size) << "element " << i;
  }
}

TEST(MicroKernels, EachMultipliesAnyBlock) {
  for (const std::string& target : cpu_targets()) {
    for (const cpu::MicroKernel& kernel : cpu::find_target(target).micro_kernels()) {
      SCOPED_TRACE(text(target, ", ", kernel.a, " by ", kernel.b));
      Rng rng(1);
      for (int round = 0; round < 60 && !HasFailure(); ++round) expect_product(kernel, rng);
    }
  }
}

// Where element (k, column) of a weight lies within its panels, in elements, and which half of a byte it is.
std::pair<int64_t, bool> place_in_panels(cpu::PanelFormat format, int64_t depth, int64_t k, int64_t column) {
  using enum cpu::PanelFormat;
  const int64_t in_word = format == Float16 ? 1 : format == BFloat16 ? 2 : kQuad;
  const int64_t span = format == Int4 ? 2 * kQuad : in_word;
  return {
      ((column / kPanelColumns * depth + k) / span * kPanelColumns + column % kPanelColumns) * in_word + k % in_word,
      k % span >= in_word};
}

// With extremes, every product is as large as it can be and has one sign, which would saturate a 16-bit sum.
void expect_panel_product(const cpu::PanelKernel& kernel, Rng& rng, bool extremes) {
  using enum cpu::PanelFormat;
  const int64_t m = rng.integer(1, 2 * kernel.mr + 1);
  const int64_t n = rng.integer(1, 2 * kernel.nr / kPanelColumns + 1) * kPanelColumns;
  const int64_t groups = kernel.b == Int8 || kernel.b == Int4 ? rng.integer(1, 3) : 0;
  const int64_t blocks = std::max<int64_t>(groups, 1) * rng.integer(1, 3);
  const int64_t depth = blocks * kBlockDepth;
  SCOPED_TRACE(text(m, " x ", depth, " x ", n));
  const auto dense = [&](DType dtype, const Dims& sizes, ValueRange range) {
    if (extremes) range.high = range.low = dtype == DType::U8 ? range.high : range.low;
    return random_tensor(rng, dtype, sizes, LayoutKind::Contiguous, range);
  };
  const Tensor a = tensor_of(DType::F32, {m, depth}, values_of(dense(DType::I8, {m, depth}, {-127, 127})));
  const Tensor b = kernel.b == Int8   ? dense(DType::I8, {n * depth}, {-128, 127})
                   : kernel.b == Int4 ? dense(DType::U8, {n * depth / 2}, {0, 255})
                                      : dense(kernel.b == Float16 ? DType::F16 : DType::BF16, {n * depth}, {-1, 1});
  const Tensor scales = dense(DType::F32, {n * groups}, {-1, 1});
  const Tensor offsets = dense(DType::F32, {n * groups}, kernel.a == DType::F32 ? ValueRange{-1, 1} : ValueRange{0, 0});
  const Tensor staged = Tensor::empty(DType::U8, Layout::contiguous({m * blocks * kernel.staged_bytes}));
  for (int64_t r = 0; r < m; ++r) {
    const int64_t strip = r / kernel.mr * kernel.mr;
    ASSERT_TRUE(kernel.stage(static_cast<float*>(a.data) + r * depth, blocks, prim::Activations::Int8,
                             static_cast<char*>(staged.data) + (strip * blocks + r - strip) * kernel.staged_bytes,
                             std::min(kernel.mr, m - strip) * kernel.staged_bytes));
  }
  const Tensor c = blank_tensor(rng, DType::F32, {m, n}, LayoutKind::Contiguous);
  kernel.run({static_cast<char*>(staged.data), static_cast<char*>(b.data), static_cast<float*>(scales.data),
              static_cast<float*>(offsets.data), static_cast<float*>(c.data), n, m, n / kPanelColumns, blocks, groups});

  const auto [left, codes, by, plus, got] =
      std::array{values_of(a), values_of(b), values_of(scales), values_of(offsets), values_of(c)};
  for (int64_t i = 0; i < m * n; ++i) {
    double sum = 0;
    double size = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const auto [at, is_high] = place_in_panels(kernel.b, depth, k, i % n);
      double weight = codes[at];
      if (kernel.b == Int4) weight = (is_high ? std::floor(weight / 16) : std::fmod(weight, 16)) - kNibbleZero;
      const int64_t group = (i % n / kPanelColumns * groups + k * groups / depth) * kPanelColumns + i % kPanelColumns;
      if (groups > 0) weight = weight * by[group] + plus[group];
      sum += left[i / n * depth + k] * weight;
      size += std::abs(left[i / n * depth + k] * weight);
    }
    ASSERT_NEAR(got[i], sum, std::ldexp(size * static_cast<double>(depth), -23)) << "element " << i;
  }
}

TEST(MicroKernels, EachMultipliesPanels) {
  for (const std::string& target : cpu_targets()) {
    for (const cpu::PanelKernel& kernel : cpu::find_target(target).panel_kernels()) {
      SCOPED_TRACE(text(target, ", ", kernel.name));
      Rng rng(1);
      for (int round = 0; round < 30 && !HasFailure(); ++round) expect_panel_product(kernel, rng, round < 3);
    }
  }
}

TEST(Prefetcher, ListsEachLineOnceAndInTime) {
  alignas(cpu::kCacheLine) static constexpr std::array<char, 8192> kMemory{};
  cpu::Prefetcher prefetcher;
  prefetcher.add({&kMemory[10], 3, 60, 1024});
  prefetcher.add({&kMemory[4096], 2, 320, 320, true});
  prefetcher.spread_over(80);
  cpu::PrefetchList list({&prefetcher, 1}, 80, 8);
  std::array<Dims, 2> listed;
  for (int tile = 0; tile < 8; ++tile) {
    cpu::PrefetchList::Cursor cursor;
    const int64_t steps = list.start_tile(cursor);
    EXPECT_EQ(steps, 2);
    for (size_t i = 0; i < 2 && tile == 0; ++i) {
      for (const uintptr_t line : list.lines_left(i))
        listed[i].push_back(static_cast<int64_t>(line - reinterpret_cast<uintptr_t>(kMemory.data())));
    }
    for (int step = 0; step < steps; ++step) list.step(cursor);
    list.end_tile(cursor);
  }
  EXPECT_TRUE(list.lines_left(0).empty() && list.lines_left(1).empty());
  EXPECT_EQ(listed[0], (Dims{0, 64, 1024, 1088, 2048, 2112}));
  Dims written = multiples(10, cpu::kCacheLine);
  for (int64_t& line : written) line += 4096;
  EXPECT_EQ(listed[1], written);
}

}  // namespace
}  // namespace weft::test::micro_kernel_test
