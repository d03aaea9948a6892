// Times every row of every vector target's table of micro-kernels, on one core, on blocks that stay in its caches.
#include <cstdio>
#include <cstring>

#include "core/tensor.h"
#include "devices/cpu/targets.h"
#include "devices/devices.h"
#include "timing.h"

namespace {

using namespace weft;

Tensor zeros(DType dtype, const Dims& sizes) {
  Tensor tensor = Tensor::empty(dtype, Layout::contiguous(sizes));
  std::memset(tensor.data, 0, byte_count(sizes, dtype));
  return tensor;
}

// In billions a second.
template <class Work>
double rate_of(int64_t count, const Work& work) {
  std::vector<double> times(501);
  for (double& seconds : times) seconds = bench::seconds_for(work);
  return static_cast<double>(count) / bench::median(times) / 1e9;
}

void time_block(const std::string& target, const cpu::MicroKernel& kernel, int64_t m, int64_t n, int64_t k) {
  const int64_t depth = k * kernel.k_step;
  const Tensor a = zeros(kernel.a, {m, depth});
  const Tensor b = zeros(kernel.b, {depth, n});
  const Tensor panels = zeros(kernel.packed_b, {depth, n});
  const cpu::Pairing pairing{depth > k ? cpu::Pairing::Kind::Both : cpu::Pairing::Kind::None, n};
  const Tensor c = zeros(kernel.accumulator, {m, n});
  Dims rows = identity_order(m);
  for (int64_t& row : rows) row *= k;
  const Dims steps = identity_order(k);
  const cpu::Gemm gemm{
      {a.data, rows.data(), steps.data()}, {panels.data, kernel.nr, k * kernel.nr}, {c.data, n, false}, m, n, k};
  const double packing =
      rate_of(depth * n, [&] { kernel.pack(b.data, n * kernel.k_step, 1, pairing, panels.data, k * kernel.nr, k, n); });
  std::printf("%-6s %-8s %-9s %2d x %-3d %5d %8.1f %14.1f\n", target.c_str(), to_text(kernel.a).c_str(),
              to_text(kernel.b).c_str(), static_cast<int>(kernel.mr), static_cast<int>(kernel.nr),
              static_cast<int>(depth), rate_of(2 * m * n * depth, [&] { kernel.run(gemm); }), packing);
}

void time_panels(const std::string& target, const cpu::PanelKernel& kernel) {
  constexpr int64_t kBlocks = 16;
  const int64_t m = 8 * kernel.mr;
  const int64_t panels = 4 * kernel.nr / kPanelColumns;
  const int64_t n = panels * kPanelColumns;
  const Tensor bytes = zeros(DType::U8, {kBlocks * std::max(m * kernel.staged_bytes, panels * block_bytes(kernel.b))});
  const Tensor c = zeros(DType::F32, {m, n});
  const auto* const operand = static_cast<const char*>(bytes.data);
  const auto* const table = static_cast<const float*>(bytes.data);
  const cpu::PanelGemm gemm{operand, operand, table,  table,   static_cast<float*>(c.data),
                            n,       m,       panels, kBlocks, kBlocks};
  std::printf("%-6s %-26s %2d x %-3d %8.1f\n", target.c_str(), std::string(kernel.name).c_str(),
              static_cast<int>(kernel.mr), static_cast<int>(kernel.nr),
              rate_of(2 * m * n * kBlocks * kBlockDepth, [&] { kernel.run(gemm); }));
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): an error may end a benchmark
  std::printf("%-6s %-8s %-9s %-8s %5s %8s %14s\n", "target", "A", "B", "tile", "depth", "GFLOP/s", "packed, G/s");
  for (const std::string& target : cpu_targets()) {
    for (const cpu::MicroKernel& kernel : cpu::find_target(target).micro_kernels()) {
      for (const int64_t depth : {32, 256}) time_block(target, kernel, 8 * kernel.mr, 4 * kernel.nr, depth);
    }
  }
  std::printf("\n%-6s %-26s %-8s %8s\n", "target", "panels", "tile", "GOP/s");
  for (const std::string& target : cpu_targets()) {
    for (const cpu::PanelKernel& kernel : cpu::find_target(target).panel_kernels()) time_panels(target, kernel);
  }
}
