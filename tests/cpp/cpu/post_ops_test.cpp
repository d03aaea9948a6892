// Epilogues that start in a kernel's registers.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "support/graph_case.h"

namespace weft::test::post_ops_test {
namespace {

// Whether some step finishes in registers on the best target.
bool expect_matches_reference(const GraphCase& g, int thread_count) {
  const std::unique_ptr<Threads> threads = make_thread_pool(thread_count);
  const std::vector<Tensor> expected = g.run(reference_device());
  for (const std::string& target : cpu_targets()) {
    SCOPED_TRACE(target);
    expect_close(g.run(cpu_device(target), {.threads = threads.get()}), expected, 1e-5);
  }
  return std::ranges::any_of(g.steps(cpu_device(), {.threads = threads.get()}),
                             [](const std::string& step) { return step.find("in registers") != std::string::npos; });
}

struct Product {
  NodeRef value;
  Dims sizes;
};

Product random_product(GraphCase& g, Rng& rng) {
  const InputKind kind = rng.pick({InputKind::Tensor, InputKind::FrozenTensor});
  const auto weight = [&](const Dims& sizes) { return g.input(random_tensor(rng, DType::F32, sizes), kind); };
  if (rng.chance(0.3)) {
    const Dims sizes{rng.integer(1, 60), rng.integer(1, 150)};
    const int64_t depth = rng.pick({3, 40, 800});
    return {g.op("mm", {g.input(random_tensor(rng, DType::F32, {sizes[0], depth})), weight({depth, sizes[1]})}), sizes};
  }
  const int64_t groups = rng.pick({1, 1, 3, 16, 21});
  const int64_t inputs = groups > 3 ? 1 : rng.integer(1, 9);
  const int64_t outputs = groups > 3 ? 1 : rng.integer(1, 70 / groups);
  const int64_t kernel = rng.pick({1, 3});
  const int64_t stride = rng.pick({1, 2});
  const bool transposed = rng.chance(0.3);
  const Dims image{rng.integer(1, 2), groups * inputs, rng.integer(3, 9), rng.integer(3, 9)};
  const auto side = [&](int64_t size) {
    return transposed ? (size - 1) * stride + kernel : (size - kernel) / stride + 1;
  };
  const Dims filter{groups * (transposed ? inputs : outputs), transposed ? outputs : inputs, kernel, kernel};
  return {g.op("convolution", {g.input(random_tensor(rng, DType::F32, image)),
                               weight(filter),
                               {},
                               Dims(2, stride),
                               Dims{0, 0},
                               Dims{1, 1},
                               transposed,
                               Dims{0, 0},
                               groups}),
          {image[0], groups * outputs, side(image[2]), side(image[3])}};
}

TEST(PostOps, RandomProductsAndEpilogues) {
  int finished = 0;
  constexpr int kSeeds = 150;
  for (int seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Rng rng(seed);
    GraphCase g;
    auto [y, sizes] = random_product(g, rng);
    const auto perhaps = [&](NodeRef before, const std::string& op, std::vector<Argument> args) {
      if (rng.chance(0.1)) g.graph->add_output({before});
      args.insert(args.begin(), before);
      return rng.chance(0.7) ? g.op(op, args) : before;
    };
    Dims by_channel(sizes.size() - 1, 1);
    by_channel[0] = sizes[1];
    const LayoutKind dense = sizes.size() == 4 ? LayoutKind::ChannelsLast : LayoutKind::Contiguous;
    y = perhaps(y, "add.Tensor", {g.input(random_tensor(rng, DType::F32, by_channel, LayoutKind::Contiguous)), 1});
    const Tensor addend =
        rng.chance(0.7) ? random_tensor(rng, DType::F32, sizes, dense) : random_tensor(rng, DType::F32, sizes);
    y = perhaps(y, "add.Tensor", {g.input(addend), 1});
    y = perhaps(y, "clamp_min", {-0.25});
    y = perhaps(y, "clamp_max", {0.5});
    g.graph->add_output({rng.chance(0.3) ? g.op("tanh", {y}) : y});
    if (rng.chance(0.2)) g.graph->add_output({g.op("sum.dim_IntList", {y, Dims{0}, false})});
    finished += static_cast<int>(expect_matches_reference(g, static_cast<int>(rng.integer(1, 3))));
  }
  EXPECT_GT(finished, kSeeds / 2);
}

TEST(PostOps, BoundsKeepANaN) {
  for (const int64_t columns : {64, 21}) {
    Rng rng(1);
    GraphCase g;
    const NodeRef x = g.input(tensor_of(DType::F32, {2, 2}, {NAN, 1, 1, 1}));
    g.graph->add_output(
        {g.op("hardtanh", {g.op("mm", {x, g.input(random_tensor(rng, DType::F32, {2, columns}))}), 0, 6})});
    for (const std::string& target : cpu_targets()) {
      EXPECT_EQ(std::ranges::count_if(values_of(g.run(cpu_device(target))[0]), [](double y) { return std::isnan(y); }),
                columns);
    }
  }
}

// The product is deep enough to keep partial sums in its result.
TEST(PostOps, AnAddendThatIsWrittenOverIsReadFirst) {
  Rng rng(2);
  GraphCase g;
  const Tensor total = random_tensor(rng, DType::F32, {24, 64}, LayoutKind::Contiguous);
  const NodeRef addend = g.input(total);
  const NodeRef product = g.op("mm", {g.input(random_tensor(rng, DType::F32, {24, 3000})),
                                      g.input(random_tensor(rng, DType::F32, {3000, 64}), InputKind::FrozenTensor)});
  const NodeRef sum = g.op("add.Tensor", {addend, product, 1});
  GraphCase functional{std::make_shared<Graph>(*g.graph), g.inputs};
  functional.graph->add_output({sum});
  const std::vector<Tensor> expected = functional.run(reference_device());
  g.graph->add_output({.value = sum, .overwrites_input = 0, .writes_directly = true});
  run(cpu_device(), g.graph, g.inputs, {});
  expect_close({total}, expected, 1e-5);
}

}  // namespace
}  // namespace weft::test::post_ops_test
