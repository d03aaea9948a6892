#include <gtest/gtest.h>

#include <algorithm>

#include "core/error.h"
#include "devices/cpu/machine.h"
#include "support/graph_case.h"

namespace weft::test::regions_of_convolutions_test {
namespace {

struct Window {
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
};

struct Network {
  GraphCase g;
  Rng rng;
  DType dtype = DType::F32;
  InputKind weights = InputKind::Tensor;

  NodeRef image(const Dims& sizes) { return g.input(random_tensor(rng, dtype, sizes)); }

  NodeRef conv(NodeRef x, int64_t channels, int64_t outputs, Window window = {}, int64_t groups = 1) {
    const NodeRef weight =
        g.input(random_tensor(rng, dtype, {outputs, channels / groups, window.kernel, window.kernel}), weights);
    const NodeRef bias = g.input(random_tensor(rng, dtype, {outputs}), weights);
    return g.op("convolution", {x, weight, bias, Dims(2, window.stride), Dims(2, window.padding),
                                Dims(2, window.dilation), false, Dims{0, 0}, groups});
  }

  NodeRef depthwise(NodeRef x, int64_t channels, Window window = {3, 1, 1}) {
    return g.op("relu", {conv(x, channels, channels, window, channels)});
  }

  // How many convolutions run in regions.
  int64_t expect_matches_reference(int threads) const {
    const std::unique_ptr<Threads> pool = make_thread_pool(threads);
    const RunOptions options{.threads = pool.get()};
    expect_close(g.run(cpu_device(), options), g.run(reference_device()), dtype == DType::BF16 ? 2e-2 : 1e-5);
    int64_t count = 0;
    for (const std::string& step : g.steps(cpu_device(), options)) {
      if (step.starts_with("region")) count += 1 + std::ranges::count(step, ';');
    }
    return count;
  }
};

TEST(RegionsOfConvolutions, RandomBlocksOnAnyThreads) {
  int fused = 0;
  constexpr int kSeeds = 40;
  for (int seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Network net{{}, Rng(seed)};
    Rng& rng = net.rng;
    net.dtype = rng.pick({DType::F32, DType::F32, DType::F64, DType::BF16});
    net.weights = rng.pick({InputKind::Tensor, InputKind::FrozenTensor});
    const int64_t channels = rng.integer(2, 5);
    const int64_t wide = rng.pick({7, 16, 40});
    NodeRef x = net.image({rng.integer(1, 3), channels, rng.integer(28, 40), rng.integer(28, 40)});
    x = net.g.op("relu", {net.conv(x, channels, wide, rng.pick<Window>({{}, {}, {3, 2, 1}, {1, 2, 0}, {2, 2, 1}}))});
    Window window{rng.pick({1, 2, 3, 3, 5}), rng.pick({1, 1, 2, 3}), 0, rng.pick({1, 1, 2})};
    window.padding = rng.integer(0, (window.kernel - 1) * window.dilation);
    x = net.depthwise(x, wide, window);
    if (rng.chance(0.7)) x = net.conv(x, wide, 6);
    net.g.graph->add_output({x});
    if (rng.chance(0.3)) net.g.graph->add_output({net.g.op("mean.dim", {x, Dims{2, 3}, false})});
    fused += static_cast<int>(net.expect_matches_reference(static_cast<int>(rng.integer(1, 3))) > 0);
  }
  EXPECT_GT(fused, kSeeds / 2);
}

// Rows so long that a tile holds only a few, and most of those that it reads are kept from the one before.
TEST(RegionsOfConvolutions, ThreadsKeepRowsFromTileToTile) {
  for (const Window& window : {Window{3, 1, 1}, Window{3, 2, 1}, Window{5, 1, 4}, Window{2, 3, 0}}) {
    Network net{{}, Rng(1)};
    constexpr int64_t kWide = 48;
    const int64_t width = cpu::cache_sizes().l2 / 24 / (kWide * int64_t{sizeof(float)});
    const NodeRef expanded = net.g.op("relu", {net.conv(net.image({3, 2, 11, width}), 2, kWide)});
    net.g.graph->add_output({net.conv(net.depthwise(expanded, kWide, window), kWide, 2)});
    EXPECT_EQ(net.expect_matches_reference(2), 3);
  }
}

TEST(RegionsOfConvolutions, OnlyWhatNothingElseReadsIsKeptInCache) {
  Network net{{}, Rng(2)};
  const NodeRef x = net.image({1, 4, 24, 24});
  const NodeRef expanded = net.conv(x, 4, 16);
  net.g.graph->add_output({net.g.op("add.Tensor", {net.conv(net.depthwise(expanded, 16), 16, 4), x, 1})});
  net.g.graph->add_output({expanded});
  EXPECT_EQ(net.expect_matches_reference(1), 2);
}

TEST(RegionsOfConvolutions, AnEpilogueMayVaryByPixel) {
  Network net{{}, Rng(3)};
  const NodeRef masked = net.g.op("mul.Tensor", {net.conv(net.image({2, 4, 24, 24}), 4, 16), net.image({24, 24})});
  net.g.graph->add_output({net.conv(net.depthwise(masked, 16), 16, 4)});
  EXPECT_EQ(net.expect_matches_reference(1), 3);
}

TEST(RegionsOfConvolutions, ThreadsDoNotWriteOverRowsThatOthersStillRead) {
  Network net{{}, Rng(4)};
  const Tensor x = random_tensor(net.rng, DType::F32, {1, 8, 40, 40}, LayoutKind::ChannelsLast);
  const NodeRef y = net.conv(net.depthwise(net.conv(net.g.input(x), 8, 48), 48), 48, 8);
  GraphCase functional{std::make_shared<Graph>(*net.g.graph), net.g.inputs};
  functional.graph->add_output({y});
  const std::vector<Tensor> expected = functional.run(reference_device());
  net.g.graph->add_output({.value = y, .overwrites_input = 0, .writes_directly = true});
  const std::unique_ptr<Threads> pool = make_thread_pool(2);
  run(cpu_device(), net.g.graph, net.g.inputs, {.threads = pool.get()});
  expect_close({x}, expected, 1e-5);
}

TEST(RegionsOfConvolutions, MoreThreadsThanRowsShareEachConvolution) {
  Network net{{}, Rng(5)};
  net.g.graph->add_output({net.conv(net.depthwise(net.conv(net.image({1, 32, 4, 40}), 32, 96), 96), 96, 32)});
  EXPECT_EQ(net.expect_matches_reference(1), 3);
  EXPECT_EQ(net.expect_matches_reference(8), 0);
}

}  // namespace
}  // namespace weft::test::regions_of_convolutions_test
