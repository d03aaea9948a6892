#include <gtest/gtest.h>

#include <algorithm>

#include "core/error.h"
#include "devices/cpu/machine.h"
#include "support/graph_case.h"

namespace weft::test::regions_of_reductions_test {
namespace {

// So many rows that the loops are just large enough for a region, and no thread's share is whole tiles.
int64_t rows_for(int64_t columns, int threads) {
  return std::max<int64_t>(threads * cpu::cache_sizes().l2 / 8 / columns, int64_t{8} * threads) + 3;
}

// How many loops run in regions.
int64_t expect_matches_reference(const GraphCase& g, int thread_count, double tolerance = 1e-5) {
  const std::unique_ptr<Threads> threads = make_thread_pool(thread_count);
  const RunOptions options{.threads = threads.get()};
  const std::vector<Tensor> results = g.run(cpu_device(), options);
  expect_close(results, g.run(reference_device()), tolerance);
  expect_close(results, g.run(cpu_device(), options), 0);
  int64_t count = 0;
  for (const std::string& step : g.steps(cpu_device(), options)) {
    if (step.starts_with("region")) count += 1 + std::ranges::count(step, ';');
  }
  return count;
}

NodeRef dense(GraphCase& g, Rng& rng, const Dims& sizes, DType dtype = DType::F32) {
  return g.input(random_tensor(rng, dtype, sizes, LayoutKind::Contiguous));
}

TEST(RegionsOfReductions, SoftmaxPassesMemoryOnce) {
  for (const auto& [columns, threads] : {std::pair{7, 1}, {1000, 2}, {9001, 3}}) {
    for (const char* op : {"_softmax", "_log_softmax"}) {
      Rng rng(1);
      GraphCase g;
      g.graph->add_output({g.op(op, {dense(g, rng, {rows_for(columns, threads), columns}), 1, false})});
      EXPECT_EQ(expect_matches_reference(g, threads), 4) << op << " of " << columns;
    }
  }
}

TEST(RegionsOfReductions, ANormsGradientAlsoSumsDownItsColumns) {
  constexpr int64_t kColumns = 300;
  Rng rng(2);
  GraphCase g;
  const Dims sizes{rows_for(kColumns, 2), kColumns};
  const NodeRef gradients = g.op("native_layer_norm_backward",
                                 {dense(g, rng, sizes), dense(g, rng, sizes), Dims{kColumns},
                                  dense(g, rng, {sizes[0], 1}), dense(g, rng, {sizes[0], 1}), dense(g, rng, {kColumns}),
                                  dense(g, rng, {kColumns}), std::vector{true, true, true}});
  for (const int index : {0, 1, 2}) g.graph->add_output({g.op("getitem", {gradients, index})});
  EXPECT_GE(expect_matches_reference(g, 2), 3);
}

TEST(RegionsOfReductions, AReductionOfAllRowsEndsARegion) {
  for (const Dims& axes : {Dims{0}, Dims{0, 1}}) {
    Rng rng(3);
    GraphCase g;
    const NodeRef x = dense(g, rng, {rows_for(50, 2), 50});
    g.graph->add_output({g.op("sub.Tensor", {x, g.op("mean.dim", {x, axes, true}), 1})});
    EXPECT_EQ(expect_matches_reference(g, 2), 0);
  }
}

TEST(RegionsOfReductions, RandomChainsOfReductionsAndViews) {
  int fused = 0;
  constexpr int kSeeds = 40;
  for (int seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Rng rng(seed);
    GraphCase g;
    const auto threads = static_cast<int>(rng.integer(1, 2));
    const DType dtype = rng.pick({DType::F32, DType::F32, DType::F64});
    Dims sizes{0, rng.pick({1, 6, 40}), rng.pick({5, 33, 260})};
    sizes[0] = rows_for(sizes[1] * sizes[2], threads);
    NodeRef x = rng.chance(0.7) ? dense(g, rng, sizes, dtype) : g.input(random_tensor(rng, dtype, sizes));
    for (int64_t left = rng.integer(1, 3); left > 0; --left) {
      const Dims axes = rng.pick<Dims>({{2}, {2}, {1}, {1, 2}, {0}});
      NodeRef total = g.op(rng.pick({"mean.dim", "amax"}), {x, axes, true});
      if (rng.chance(0.2)) g.graph->add_output({total});
      if (rng.chance(0.15)) total = g.op("flip", {total, Dims{rng.integer(0, 2)}});
      if (rng.chance(0.15)) x = g.op("flip", {x, Dims{rng.integer(0, 2)}});
      x = g.op("tanh", {g.op("sub.Tensor", {x, total, 1})});
      if (rng.chance(0.2)) g.graph->add_output({x});
    }
    g.graph->add_output({rng.chance(0.3) ? g.op("cumsum", {x, 1}) : x});
    fused += static_cast<int>(expect_matches_reference(g, threads) > 0);
  }
  EXPECT_GT(fused, kSeeds / 3);
}

}  // namespace
}  // namespace weft::test::regions_of_reductions_test
