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
  const int64_t k = rng.integer(1, 70);
  const bool by_dots = kernel.b == kernel.packed_b && rng.chance(0.3);
  SCOPED_TRACE(text(m, " x ", k, " x ", n, by_dots ? " by dots" : ""));
  const auto operand = [&](DType dtype, const Dims& sizes) {
    return by_dots ? random_tensor(rng, dtype, sizes, LayoutKind::Contiguous) : random_tensor(rng, dtype, sizes);
  };
  const Tensor a = operand(kernel.a, {m, k});
  const Tensor b = operand(kernel.b, {n, k});
  const Tensor c = random_tensor(rng, kernel.accumulator, {m, n}, LayoutKind::Contiguous);
  const std::vector<double> before = values_of(c);

  const int64_t panel_stride = round_up(k, kernel.k_step) * kernel.nr;
  const Tensor panels = Tensor::empty(kernel.packed_b, Layout::contiguous({ceil_div(n, kernel.nr), panel_stride}));
  kernel.pack(b.data, b.strides()[1], b.strides()[0], panels.data, panel_stride, k, n);
  const Dims rows = multiples(m, a.strides()[0]);
  const Dims steps = multiples(k, a.strides()[1]);
  const Dims targets = by_dots || rng.chance(0.5) ? identity_order(m) : rng.permutation(m);
  // Prefetches of memory that does not exist must change nothing.
  cpu::Prefetcher prefetcher;
  prefetcher.add({nullptr, 1, rng.integer(1, 100000), 0, rng.chance(0.5)});
  prefetcher.add({a.data, rng.integer(1, 300), rng.integer(1, 500), 4096});
  prefetcher.spread_over(rng.integer(1, 5000));
  const cpu::Gemm gemm{{a.data, rows.data(), steps.data()},
                       by_dots ? cpu::PanelsB{b.data, 1, k} : cpu::PanelsB{panels.data, kernel.nr, panel_stride},
                       {c.data, n, rng.chance(0.5), targets != identity_order(m) ? targets.data() : nullptr},
                       m,
                       n,
                       k,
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
