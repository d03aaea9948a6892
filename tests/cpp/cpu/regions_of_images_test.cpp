#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "devices/cpu/machine.h"
#include "support/graph_case.h"

namespace weft::test::regions_of_images_test {
namespace {

struct Shape {
  int64_t batch;
  int64_t channels;
  int64_t kernel;
  int64_t stride;
  int64_t groups;
};

// Batch norm's inverse deviation, whose moments can be a product's epilogue.
NodeRef channel_statistic(GraphCase& g, NodeRef x) {
  return g.op("getitem", {g.op("_native_batch_norm_legit.no_stats", {x, {}, {}, true, 0.1, 1e-5}), 2});
}

// Images large enough that a batch of them outgrows the cache several times over.
Dims image_sizes(const Shape& shape, int threads) {
  constexpr int64_t kWidth = 37;
  const int64_t floats = 5 * threads * cpu::cache_sizes().l2 / int64_t{sizeof(float)};
  return {shape.batch, shape.channels, ceil_div(floats, shape.batch * shape.channels * kWidth), kWidth};
}

NodeRef image(GraphCase& g, Rng& rng, const Dims& sizes) {
  return g.input(random_tensor(rng, DType::F32, sizes, LayoutKind::ChannelsLast));
}

NodeRef activated(GraphCase& g, Rng& rng, const Dims& sizes) {
  const NodeRef scale = g.input(random_tensor(rng, DType::F32, {sizes[1], 1, 1}));
  return g.op("relu", {g.op("mul.Tensor", {image(g, rng, sizes), scale})});
}

// Gives its number of tiles.
int expect_region(const GraphCase& g, const Threads& threads) {
  const std::vector<std::string> steps = g.steps(cpu_device(), {.threads = &threads});
  const auto is_region = [](const std::string& step) { return step.starts_with("region ("); };
  EXPECT_EQ(std::ranges::count_if(steps, is_region), 1);
  expect_close(g.run(cpu_device(), {.threads = &threads}), g.run(reference_device()), 1e-4);
  const auto region = std::ranges::find_if(steps, is_region);
  return region == steps.end() ? 0 : std::stoi(region->substr(region->find('(') + 1));
}

TEST(RegionsOfImages, ConvolutionAndItsStatisticsMatchTheReference) {
  Rng rng(1);
  const std::unique_ptr<Threads> threads = make_thread_pool(1);
  for (const Shape& shape : {Shape{4, 3, 1, 1, 1}, Shape{10, 18, 3, 2, 18}}) {
    GraphCase g;
    const NodeRef weight = g.input(
        random_tensor(rng, DType::F32, {shape.channels, shape.channels / shape.groups, shape.kernel, shape.kernel}));
    const NodeRef y = g.op("convolution", {activated(g, rng, image_sizes(shape, 1)),
                                           weight,
                                           {},
                                           Dims(2, shape.stride),
                                           Dims(2, shape.kernel / 2),
                                           Dims{1, 1},
                                           false,
                                           Dims{0, 0},
                                           shape.groups});
    g.graph->add_output({y});
    g.graph->add_output({channel_statistic(g, y)});
    expect_region(g, *threads);
  }
}

void expect_both_gradients(int64_t batch, int thread_count) {
  Rng rng(2);
  const std::unique_ptr<Threads> threads = make_thread_pool(thread_count);
  const Dims sizes = image_sizes({batch, 2, 1, 1, 1}, thread_count);
  GraphCase g;
  const NodeRef weight = g.input(random_tensor(rng, DType::F32, {2, 2, 1, 1}));
  const NodeRef gradients = g.op("convolution_backward", {activated(g, rng, sizes),
                                                          activated(g, rng, sizes),
                                                          weight,
                                                          {},
                                                          Dims{1, 1},
                                                          Dims{0, 0},
                                                          Dims{1, 1},
                                                          false,
                                                          Dims{0, 0},
                                                          1,
                                                          std::vector{true, true, false}});
  for (const int index : {0, 1}) g.graph->add_output({g.op("getitem", {gradients, index})});
  g.graph->add_output({channel_statistic(g, g.op("getitem", {gradients, 0}))});
  expect_region(g, *threads);
  // Whichever thread takes which task.
  expect_close(g.run(cpu_device(), {.threads = threads.get()}), g.run(cpu_device(), {.threads = threads.get()}), 0);
}

TEST(RegionsOfImages, BothGradientsShareOneTangentInTasks) { expect_both_gradients(18, 2); }

TEST(RegionsOfImages, ThreadsShareEachTileOfAnUnevenBatch) { expect_both_gradients(5, 2); }

// Wide images under narrow results, so that each image is cut into runs of rows.
TEST(RegionsOfImages, CutsImagesForEachDirectionAndWindow) {
  struct Window {
    int64_t kernel, stride, padding, dilation;
  };
  constexpr int64_t kBatch = 4;
  int seed = 0;
  for (const Window& window : {Window{1, 1, 0, 1}, {1, 2, 0, 1}, {3, 2, 1, 1}, {2, 3, 0, 2}}) {
    for (const bool is_gradient : {false, true}) {
      SCOPED_TRACE(text("seed ", ++seed));
      Rng rng(seed);
      const int thread_count = 1 + seed / 2 % 2;
      const std::unique_ptr<Threads> threads = make_thread_pool(thread_count);
      const int64_t wide = 8 * (is_gradient ? window.stride * window.stride : 1);
      const int64_t side = static_cast<int64_t>(std::sqrt(cpu::cache_sizes().l2 / (wide * int64_t{sizeof(float)}))) + 2;
      const Dims carried{kBatch, wide, side, side + 1};
      const Dims stride(2, window.stride), padding(2, window.padding), dilation(2, window.dilation);
      GraphCase g;
      const Dims filter{is_gradient ? wide : 2, is_gradient ? 2 : wide, window.kernel, window.kernel};
      const NodeRef weight = g.input(random_tensor(rng, DType::F32, filter));
      const NodeRef made = activated(g, rng, carried);
      NodeRef result;
      if (is_gradient) {
        const auto source = [&](int64_t size) {
          return size * window.stride - 2 * window.padding + (window.kernel - 1) * window.dilation;
        };
        const NodeRef x = g.input(random_tensor(rng, DType::F32, {kBatch, 2, source(side), source(side + 1)}));
        const NodeRef gradients = g.op(
            "convolution_backward",
            {made, x, weight, {}, stride, padding, dilation, false, Dims{0, 0}, 1, std::vector{true, true, false}});
        result = g.op("getitem", {gradients, 0});
        g.graph->add_output({g.op("getitem", {gradients, 1})});
      } else {
        const NodeRef bias = g.input(random_tensor(rng, DType::F32, {2}));
        result = g.op("convolution", {made, weight, bias, stride, padding, dilation, false, Dims{0, 0}, 1});
      }
      g.graph->add_output({result});
      g.graph->add_output({channel_statistic(g, result)});
      EXPECT_GT(expect_region(g, *threads), kBatch);
    }
  }
}

TEST(RegionsOfImages, PoolWritesEachTileToItsPlace) {
  Rng rng(3);
  const std::unique_ptr<Threads> threads = make_thread_pool(1);
  GraphCase g;
  const NodeRef x = g.op("abs", {image(g, rng, image_sizes({8, 5, 1, 1, 1}, 1))});
  const NodeRef pooled = g.op("max_pool2d_with_indices", {x, Dims{2, 2}, Dims{2, 2}, Dims{0, 0}, Dims{1, 1}, false});
  for (const int index : {0, 1}) g.graph->add_output({g.op("getitem", {pooled, index})});
  expect_region(g, *threads);
}

}  // namespace
}  // namespace weft::test::regions_of_images_test
