#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <thread>

#include "core/error.h"
#include "runtime/plan_cache.h"
#include "support/graph_case.h"

namespace weft::test::runtime_test {
namespace {

GraphCase scaled_sum(const Tensor& x, double factor, int64_t axis, InputKind kind = InputKind::Tensor) {
  GraphCase g;
  g.graph->add_output(
      {g.op("sum.dim_IntList", {g.op("mul.Tensor", {g.input(x, kind), factor}), Dims{axis}, false, {}})});
  return g;
}

PlanKey key_of(const GraphCase& g, int threads = 1) { return {cpu_device(), g.graph, g.inputs, threads}; }

int64_t count_steps(const std::vector<std::string>& steps, std::string_view prefix) {
  return std::ranges::count_if(steps, [&](const std::string& step) { return step.starts_with(prefix); });
}

struct ConvBlock : GraphCase {
  ConvBlock(Rng& rng, bool training, InputKind weights) {
    const auto vector = [&] {
      return input(random_tensor(rng, DType::F32, {16}, LayoutKind::Any, {0.5, 1.5}), weights);
    };
    const NodeRef x = input(random_tensor(rng, DType::F32, {2, 16, 9, 9}, LayoutKind::Contiguous));
    const NodeRef y = conv2d(x, input(random_tensor(rng, DType::F32, {16, 16, 3, 3}), weights), vector(), 1);
    const NodeRef norm =
        training ? op("native_batch_norm", {y, vector(), vector(), {}, {}, true, 0.1, 1e-5})
                 : op("_native_batch_norm_legit_no_training", {y, vector(), vector(), vector(), vector(), 0.1, 1e-5});
    graph->add_output({op("relu", {op("add.Tensor", {op("getitem", {norm, 0}), x, 1})}), identity_order(4)});
  }
};

TEST(PlanCache, TellsKeysApartEvenWhenEveryHashCollides) {
  Rng rng(1);
  const Tensor x = random_tensor(rng, DType::F32, {4, 4}, LayoutKind::Contiguous);
  Tensor transposed = x;
  transposed.layout.strides = {1, 4};
  Tensor shorter = x;
  shorter.layout.sizes = {3, 4};
  const std::vector<GraphCase> cases{
      scaled_sum(x, 0.0, 0),
      scaled_sum(x, -0.0, 0),
      scaled_sum(x, 1e-320, 0),
      scaled_sum(x, NAN, 0),
      scaled_sum(x, 0.0, 1),
      scaled_sum(transposed, 0.0, 0),
      scaled_sum(shorter, 0.0, 0),
      scaled_sum(x, 0.0, 0, InputKind::FrozenTensor),
      scaled_sum(random_tensor(rng, DType::F64, {4, 4}, LayoutKind::Contiguous), 0.0, 0)};
  PlanCache cache(1 << 24, 0);
  std::set<const Plan*> plans;
  for (int round = 0; round < 2; ++round) {
    for (const GraphCase& g : cases) plans.insert(cache.find_or_build(key_of(g)).get());
    plans.insert(cache.find_or_build(key_of(cases[0], 2)).get());
    plans.insert(cache.find_or_build({reference_device(), cases[0].graph, cases[0].inputs, 1}).get());
  }
  EXPECT_EQ(plans.size(), cases.size() + 2);
  EXPECT_EQ(cache.counts().built, std::ssize(plans));
  EXPECT_TRUE(plans.contains(cache.find_or_build(key_of(scaled_sum(x, NAN, 0))).get()));
}

TEST(PlanCache, AddressesAndNumbersAreNotInTheKey) {
  GraphCase g;
  g.graph->add_output({g.op("mul.Tensor", {g.input(Tensor{}), g.input(Scalar(0.0), InputKind::Number)})});
  const int64_t built = stats()["plans_built"];
  for (const double factor : {0.5, 3.0, -1.0}) {
    g.inputs = {tensor_of(DType::F32, {2}, {1, 2}), Scalar(factor)};
    EXPECT_EQ(values_of(g.run(cpu_device())[0]), (std::vector{factor, 2 * factor}));
  }
  EXPECT_EQ(stats()["plans_built"], built + 1);
}

TEST(PlanCache, StaysWithinItsBytesAndKeepsWhatIsInUse) {
  Rng rng(2);
  constexpr int64_t kCapacity = 64 << 10;
  PlanCache cache(kCapacity);
  const GraphCase favourite = scaled_sum(random_tensor(rng, DType::F32, {3, 3}), 2.0, 0);
  const std::shared_ptr<const Plan> plan = cache.find_or_build(key_of(favourite));
  for (int64_t size = 1; size < 200; ++size) {
    cache.find_or_build(key_of(scaled_sum(random_tensor(rng, DType::F32, {size}), 2.0, 0)));
    ASSERT_EQ(cache.find_or_build(key_of(favourite)), plan);
    ASSERT_LE(cache.counts().bytes, kCapacity);
  }
  EXPECT_GT(cache.counts().evicted, 100);
}

TEST(Engine, ThreadsShareAColdCache) {
  std::vector<std::thread> callers;
  for (int seed = 1; seed <= 4; ++seed) {
    callers.emplace_back([seed] {
      for (int64_t size = 300; size < 340; ++size) {
        const GraphCase g = scaled_sum(tensor_of(DType::F32, {size}, std::vector<double>(size, seed)), 2.0, 0);
        EXPECT_EQ(values_of(g.run(cpu_device())[0])[0], 2.0 * seed * static_cast<double>(size));
        if (size % 16 == 0) empty_cache();
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST(Engine, SwapsInputsThatOverwriteEachOther) {
  for (const Device* device : {&cpu_device(), &reference_device()}) {
    GraphCase g;
    const NodeRef a = g.input(tensor_of(DType::F32, {3}, {1, 2, 3}));
    const NodeRef b = g.input(tensor_of(DType::F32, {3}, {4, 5, 6}));
    g.graph->add_output({.value = g.op("flip", {b, Dims{0}}), .overwrites_input = 0});
    g.graph->add_output({.value = a, .overwrites_input = 1});
    g.run(*device);
    EXPECT_EQ(values_of(std::get<Tensor>(g.inputs[0])), (std::vector<double>{6, 5, 4}));
    EXPECT_EQ(values_of(std::get<Tensor>(g.inputs[1])), (std::vector<double>{1, 2, 3}));
  }
}

TEST(Fusion, ConvolutionTakesTheWholeBlockAsItsEpilogue) {
  Rng rng(3);
  const ConvBlock block(rng, false, InputKind::FrozenTensor);
  const std::shared_ptr<FrozenConstants> frozen = make_frozen_constants();
  expect_close(block.run(cpu_device(), {.frozen = frozen.get()}), block.run(reference_device()), 1e-4);
  const std::vector<std::string> steps = block.steps(cpu_device(), {.frozen = frozen.get()});
  ASSERT_EQ(steps.size(), 1U);
  EXPECT_TRUE(steps[0].ends_with("add in registers, add maximum#")) << steps[0];
}

TEST(Fusion, BatchNormStatisticsComeFromTheEpilogue) {
  Rng rng(4);
  const ConvBlock block(rng, true, InputKind::Tensor);
  expect_close(block.run(cpu_device()), block.run(reference_device()), 1e-4);
  const std::vector<std::string> steps = block.steps(cpu_device());
  const auto conv = std::ranges::find_if(steps, [](const std::string& step) { return step.starts_with("conv"); });
  ASSERT_NE(conv, steps.end());
  EXPECT_TRUE(conv->ends_with("moments")) << *conv;
  EXPECT_EQ(count_steps(steps, "copy"), 0);
}

TEST(Fusion, WideRowsTakeTheirStatisticsAsSingleValues) {
  Rng rng(9);
  for (const int64_t width : {256, 301, 5000}) {
    GraphCase g;
    const NodeRef x = g.input(random_tensor(rng, DType::F32, {2, 6, width}, LayoutKind::Contiguous));
    const NodeRef weight = g.input(random_tensor(rng, DType::F32, {width}));
    const NodeRef bound = g.input(random_tensor(rng, DType::F32, {6, 1}));
    g.graph->add_output({g.op("getitem", {g.op("native_layer_norm", {x, Dims{width}, weight, weight, 1e-5}), 0})});
    g.graph->add_output({g.op("getitem", {g.op("native_group_norm", {x, {}, {}, 2, 6, width, 3, 1e-5}), 0})});
    g.graph->add_output({g.op("_log_softmax", {g.op("maximum", {x, bound}), 2, false})});
    for (const std::string& target : cpu_targets())
      expect_close(g.run(cpu_device(target)), g.run(reference_device()), 1e-5);
    const std::vector<std::string> steps = g.steps(cpu_device());
    EXPECT_TRUE(std::ranges::any_of(
        steps, [](const std::string& step) { return step.find("sub# mul#") != std::string::npos; }));
  }
}

TEST(Freeze, ANewBatchSizeReusesThePackedWeights) {
  Rng rng(5);
  ConvBlock block(rng, false, InputKind::FrozenTensor);
  const std::shared_ptr<FrozenConstants> frozen = make_frozen_constants();
  EXPECT_EQ(count_steps(block.steps(cpu_device(), {.frozen = frozen.get()}), "pack"), 1);
  block.inputs[0] = random_tensor(rng, DType::F32, {3, 16, 9, 9}, LayoutKind::Contiguous);
  EXPECT_EQ(block.steps(cpu_device(), {.frozen = frozen.get()}).size(), 1U);
  expect_close(block.run(cpu_device(), {.frozen = frozen.get()}), block.run(reference_device()), 1e-4);
}

TEST(Layouts, OnlyAReshapeAcrossRunsIsCopiedAndCounted) {
  const auto copies = [](const Dims& sizes) {
    Rng rng(6);
    GraphCase g;
    const NodeRef x =
        g.op("view", {g.input(random_tensor(rng, DType::F32, {2, 6, 7, 9}, LayoutKind::ChannelsLast)), sizes});
    g.graph->add_output({g.op("mm", {x, g.input(random_tensor(rng, DType::F32, {sizes[1], 5}))})});
    const int64_t before = stats()["layout_copies"];
    expect_close(g.run(cpu_device()), g.run(reference_device()), 1e-5);
    return stats()["layout_copies"] - before;
  };
  EXPECT_EQ(copies({2, 378}), 0);
  EXPECT_EQ(copies({84, 9}), 0);
  EXPECT_EQ(copies({7, 108}), 1);
}

TEST(Layouts, ACopyCountsEvenInALoopThatDoesMore) {
  Rng rng(6);
  GraphCase g;
  const NodeRef x = g.input(random_tensor(rng, DType::F32, {2, 6, 7, 9}, LayoutKind::ChannelsLast));
  g.graph->add_output({g.op("sum", {x, {}})});
  const NodeRef rows = g.op("view", {x, Dims{7, 108}});
  g.graph->add_output({g.op("mm", {rows, g.input(random_tensor(rng, DType::F32, {108, 5}))})});
  const int64_t before = stats()["layout_copies"];
  EXPECT_EQ(g.steps(cpu_device()).size(), 2);
  EXPECT_EQ(stats()["layout_copies"] - before, 1);
}

TEST(Reductions, StayAccurateFarFromZero) {
  Rng rng(7);
  // The fewer the columns, the taller a tile is.
  for (const Dims& sizes : {Dims{40000, 24}, Dims{3, 300000}, Dims{40000, 8}, Dims{40000, 16}}) {
    GraphCase g;
    const int64_t axis = sizes[0] > sizes[1] ? 0 : 1;
    const NodeRef x = g.input(random_tensor(rng, DType::F32, sizes, LayoutKind::Contiguous, {9999, 10001}));
    g.graph->add_output({g.op("var.correction", {x, Dims{axis}, 0, false})});
    g.graph->add_output({g.op("sum.dim_IntList", {x, Dims{axis}, false, {}})});
    const std::vector<Tensor> want = g.run(reference_device());
    for (const std::string& target : cpu_targets()) expect_close(g.run(cpu_device(target)), want, 2e-7);
  }
}

}  // namespace
}  // namespace weft::test::runtime_test
