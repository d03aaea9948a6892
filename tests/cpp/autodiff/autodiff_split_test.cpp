// A split graph must give what the joint graph gives, and save no more than it has to.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

#include "autodiff/gradient_case.h"
#include "ops/op_sample.h"

namespace weft::test::autodiff_split_test {
namespace {

// Builds layers with fresh parameters.
struct Model : GraphCase {
  explicit Model(DType dtype = DType::F32) : dtype(dtype) {}

  NodeRef tensor(const Dims& sizes) { return input(random_tensor(rng, dtype, sizes, LayoutKind::Contiguous)); }
  NodeRef first(const std::string& name, const Arguments& args) const { return op("getitem", {op(name, args), 0}); }
  NodeRef add(NodeRef a, NodeRef b) const { return op("add.Tensor", {a, b, 1}); }

  NodeRef conv_norm(NodeRef x, int64_t channels) {
    const NodeRef y = conv2d(x, tensor({channels, channels, 3, 3}), {}, 1);
    const Arguments parameters{tensor({channels}), tensor({channels}), tensor({channels}), tensor({channels})};
    return first("_native_batch_norm_legit_functional", Arguments{y} + parameters + Arguments{true, 0.1, 1e-5});
  }
  NodeRef linear(NodeRef x, int64_t in, int64_t out) {
    const NodeRef bias = tensor({out});
    return op("addmm", {bias, x, op("t", {tensor({out, in})}), 1, 1});
  }
  NodeRef layer_norm(NodeRef x, int64_t width) {
    return first("native_layer_norm", {x, Dims{width}, tensor({width}), tensor({width}), 1e-5});
  }

  DType dtype;
  Rng rng{7};
};

void expect_split_equals_joint(const GradientCase& c, double tolerance = 1e-10) {
  expect_close(c.backward(c.split(), cpu_device(), 5).run(cpu_device(), {.seed = 6}),
               c.joint().run(reference_device(), {.seed = 5}), tolerance);
}

// The types of what the forward graph returns only for the backward graph, of at least `count` elements.
std::vector<std::string> saved_types(const GradientCase& c, int64_t count) {
  const BoundGraph bound = decompose(c.split().forward(), c.forward.bindings());
  std::vector<std::string> types;
  for (const auto& output : std::span(bound.outputs).subspan(c.forward.graph->outputs().size())) {
    const TensorType& type = bound.program.type(std::get<ValueId>(output));
    if (element_count(type.sizes) >= count) types.push_back(to_text(type));
  }
  std::ranges::sort(types);
  return types;
}

using Types = std::vector<std::string>;

TEST(Split, SavesOnlyTheConvolutionsOfAStackWithNorms) {
  Model m(DType::F64);
  NodeRef x = m.tensor({2, 4, 6, 6});
  for (const char* activation : {"relu", "hardswish", "silu"}) x = m.op(activation, {m.conv_norm(x, 4)});
  m.graph->add_output({m.op("mean", {x})});
  const GradientCase c = GradientCase::of(m, m.rng);
  EXPECT_EQ(saved_types(c, 5), Types(3, "float64[2, 4, 6, 6]"));
  EXPECT_EQ(saved_types(c, 0).size(), 3 + 6);  // and each norm's mean and deviation
  expect_split_equals_joint(c);
}

TEST(Joint, ComputesANormalisedActivationAgainToo) {
  Model m;
  m.graph->add_output({m.conv_norm(m.op("relu", {m.conv_norm(m.tensor({2, 4, 6, 6}), 4)}), 4)});
  const std::vector<std::string> steps = GradientCase::of(m, m.rng).joint().steps(cpu_device());
  EXPECT_EQ(std::ranges::count_if(steps, [](const std::string& step) { return step.find("maximum") != step.npos; }), 2);
}

TEST(Split, SavesTheSumOfAResidualBlock) {
  Model m(DType::F64);
  NodeRef x = m.tensor({2, 4, 6, 6});
  for (int block = 0; block < 2; ++block)
    x = m.op("relu", {m.add(m.conv_norm(m.op("relu", {m.conv_norm(x, 4)}), 4), x)});
  m.graph->add_output({m.op("mean", {x})});
  const GradientCase c = GradientCase::of(m, m.rng);
  EXPECT_EQ(saved_types(c, 5).size(), 4 + 2);
  expect_split_equals_joint(c);
}

TEST(Split, SavesAnActivationInPlaceOfItsInput) {
  Model m;
  m.graph->add_output({m.linear(m.op("relu", {m.linear(m.tensor({8, 4}), 4, 16)}), 16, 2)});
  const GradientCase c = GradientCase::of(m, m.rng);
  const Graph forward = c.split().forward();
  ASSERT_EQ(forward.outputs().size(), 2);
  EXPECT_EQ(forward.nodes()[forward.outputs()[1].value.node].op, "relu");
}

TEST(Split, SavesNoScoresAndNoActivationOfATransformerBlock) {
  constexpr int64_t kTokens = 10;
  constexpr int64_t kWidth = 8;
  Model m(DType::F64);
  const NodeRef x = m.tensor({2 * kTokens, kWidth});
  const NodeRef packed =
      m.op("view", {m.linear(m.layer_norm(x, kWidth), kWidth, 3 * kWidth), Dims{-1, kTokens, 3, 2, 4}});
  const NodeRef heads = m.op("unbind.int", {m.op("permute", {packed, Dims{2, 0, 3, 1, 4}}), 0});
  const NodeRef attended =
      m.first("_scaled_dot_product_flash_attention_for_cpu",
              {m.op("getitem", {heads, 0}), m.op("getitem", {heads, 1}), m.op("getitem", {heads, 2}), 0.0, true});
  const NodeRef joined = m.op("view", {m.op("transpose.int", {attended, 1, 2}), Dims{-1, kWidth}});
  const NodeRef y = m.add(x, m.first("native_dropout", {m.linear(joined, kWidth, kWidth), 0.25, true}));
  const NodeRef hidden = m.op("gelu", {m.linear(m.layer_norm(y, kWidth), kWidth, 4 * kWidth), "none"});
  m.graph->add_output({m.add(y, m.linear(hidden, 4 * kWidth, kWidth))});
  const GradientCase c = GradientCase::of(m, m.rng);
  EXPECT_EQ(saved_types(c, 2 * kTokens * kWidth),
            (Types{"bool[20, 8]", "float64[2, 2, 10, 4]", "float64[20, 24]", "float64[20, 32]", "float64[20, 8]",
                   "float64[20, 8]", "float64[20, 8]"}));
  expect_split_equals_joint(c);
}

TEST(Split, ReadsInputsAndOutputsWhereTheyAre) {
  Model m;
  const NodeRef x = m.tensor({8, 4});
  m.graph->add_output({m.op("tanh", {m.op("mm", {x, m.tensor({4, 4})})})});
  const SplitGraph halves = GradientCase{m, {0}, {1}, {}}.split();
  EXPECT_EQ(halves.forward(), *m.graph);
  using From = SavedValue::From;
  EXPECT_TRUE(std::ranges::is_permutation(
      halves.saved(), std::vector<SavedValue>{{From::Output, 0}, {From::Input, 0}, {From::Input, 1, false}}));
}

TEST(Split, KeepsTheOldValueOfAnInputThatIsOverwritten) {
  GraphCase g;
  const NodeRef x = g.input(tensor_of(DType::F32, {2}, {3, 5}));
  g.graph->add_output({.value = g.op("neg", {x}), .overwrites_input = 0});
  g.graph->add_output({g.op("mul.Tensor", {x, x})});
  const GradientCase c{g, {1}, {0}, {tensor_of(DType::F32, {2}, {1, 1})}};
  EXPECT_EQ(values_of(c.backward(c.split(), cpu_device()).run(cpu_device())[0]), (std::vector<double>{6, 10}));
  EXPECT_EQ(values_of(std::get<Tensor>(g.inputs[0])), (std::vector<double>{-3, -5}));
}

// Both ops are linear in x, so at 1 their gradient is their result.
TEST(Split, SeesTheRandomNumbersOfTheForwardPass) {
  for (const bool is_dropout : {true, false}) {
    Model m;
    const Tensor ones = tensor_of(DType::F32, {64}, std::vector<double>(64, 1));
    const NodeRef x = m.input(ones);
    const NodeRef earlier_draw = m.op("mul.Scalar", {m.op("rand_like", {x}), 0});
    const NodeRef y = m.add(x, earlier_draw);
    m.graph->add_output({is_dropout ? m.first("native_dropout", {y, 0.5, true}) : m.op("normal.float_Tensor", {0, y})});
    const GradientCase c{m, {0}, {0}, {ones}};
    const std::vector<Tensor> result = m.run(cpu_device(), {.seed = 3});
    expect_close(c.joint().run(cpu_device(), {.seed = 3}), result, 1e-6);
    expect_close(c.backward(c.split(), cpu_device(), 3).run(cpu_device(), {.seed = 4}), result, 1e-6);
  }
}

TEST(Split, RefusesSizesAtWhichItWouldReadWhatWasNotSaved) {
  for (const bool is_dropout : {true, false}) {
    const auto with_rows = [&](int64_t rows) {
      Model m;
      const NodeRef x = m.tensor({rows, 3});
      m.graph->add_output({is_dropout ? m.first("native_dropout", {x, 0.5, true}) : m.op("amax", {x, Dims{0}, false})});
      return GradientCase::of(m, m.rng);
    };
    const SplitGraph halves = with_rows(is_dropout ? 0 : 1).split();
    const std::optional<Error> error = error_of([&] { with_rows(2).backward(halves, cpu_device()).run(cpu_device()); });
    EXPECT_EQ(error.value().kind(), ErrorKind::Unsupported);
  }
}

// Of [batch, kWidth] tensors. The graph depends on the seed alone.
GradientCase random_case(uint64_t seed, int64_t batch) {
  constexpr int64_t kWidth = 6;
  Rng rng(seed);
  Model m(DType::F64);
  std::vector<NodeRef> values{m.tensor({batch, kWidth}), m.tensor({batch, kWidth})};
  const NodeRef rows = m.input(Scalar(batch), InputKind::Size);
  const NodeRef number = m.op("sym.mul", {m.input(Scalar(0.3), InputKind::Number), 2});
  const auto any = [&] {
    return values[rng.integer(std::max<int64_t>(std::ssize(values) - 4, 0), std::ssize(values) - 1)];
  };
  const std::vector<std::function<NodeRef(NodeRef, NodeRef)>> layers{
      [&](NodeRef x, NodeRef) {
        return m.op(rng.pick({"relu", "tanh", "silu", "sin", "clone", "detach"}), {x});
      },
      [&](NodeRef x, NodeRef y) {
        return m.op(rng.pick({"add.Tensor", "sub.Tensor", "mul.Tensor"}), {x, y, 1});
      },
      [&](NodeRef x, NodeRef) {
        return m.op("mul.Tensor", {x, rng.chance(0.5) ? number : m.tensor({kWidth})});
      },
      [&](NodeRef x, NodeRef y) {
        return m.op("where.self", {m.op("gt.Scalar", {x, 0.123}), x, y});
      },
      [&](NodeRef x, NodeRef) { return m.linear(x, kWidth, kWidth); },
      [&](NodeRef x, NodeRef) { return m.layer_norm(x, kWidth); },
      [&](NodeRef x, NodeRef) {
        return m.first("_native_batch_norm_legit.no_stats", {x, {}, {}, true, 0.1, 0.1});
      },
      [&](NodeRef x, NodeRef) {
        return m.op("_softmax", {x, rng.integer(0, 1), false});
      },
      [&](NodeRef x, NodeRef) {
        return m.first("native_dropout", {x, 0.3, true});
      },
      [&](NodeRef x, NodeRef y) {
        return m.add(x, m.op("mean.dim", {y, Dims{0}, true}));
      },
      [&](NodeRef x, NodeRef) {
        return m.op("view", {m.op("t", {x}), Arguments{rows, kWidth}});
      },
      [&](NodeRef x, NodeRef y) {
        const NodeRef column = m.op("slice.Tensor", {x, 1, 2, 3, 1});
        return m.op("mul.Tensor", {y, m.op("expand", {column, Arguments{m.op("sym_size.int", {y, 0}), kWidth}})});
      },
      [&](NodeRef x, NodeRef) {
        return m.op("cat", {m.op("split.Tensor", {m.op("exp", {m.op("tanh", {x})}), 2, 1}), 1});
      },
      [&](NodeRef x, NodeRef y) {
        const NodeRef left = m.op("getitem", {m.op("split.Tensor", {x, 3, 1}), -1});
        return m.op("cat", {Arguments{left, m.first("topk", {y, 3, 1, true, true})}, 1});
      },
  };
  for (int64_t n = rng.integer(3, 20); n > 0; --n) {
    const NodeRef x = any();
    const NodeRef y = any();
    values.push_back(layers[rng.integer(0, std::ssize(layers) - 1)](x, y));
  }
  m.graph->add_output({values.back()});
  for (int64_t n = rng.integer(0, 2); n > 0; --n) m.graph->add_output({values[rng.integer(0, std::ssize(values) - 1)]});
  GradientCase c = GradientCase::of(m, m.rng);
  std::erase_if(c.targets, [&](int) { return rng.chance(0.3); });
  return c;
}

TEST(Split, EqualsTheJointGraphAtOtherSizesAndWithTangentsLeftOut) {
  const uint64_t cases = std::getenv("WEFT_TEST_FULL") != nullptr ? 1500 : 150;
  for (uint64_t seed = 0; seed < cases && !HasFailure(); ++seed) {
    const GradientCase example = random_case(seed, 3);
    const GradientCase c = random_case(seed, 2 + static_cast<int64_t>(seed % 4));
    SCOPED_TRACE(text("seed ", seed, "\n", c.forward.listing()));
    Rng rng(seed);
    GradientCase some{c.forward, {}, c.targets, {}};
    std::vector<bool> has_tangent;
    for (size_t o = 0; o < c.outputs.size(); ++o) {
      has_tangent.push_back(rng.chance(0.8));
      if (!has_tangent.back()) continue;
      some.outputs.push_back(c.outputs[o]);
      some.tangents.push_back(c.tangents[o]);
    }
    const std::vector<Tensor> want = some.joint().run(reference_device(), {.seed = seed});
    expect_close(c.backward(example.split(), cpu_device(), seed, has_tangent).run(cpu_device(), {.seed = seed + 1}),
                 want, 1e-9);
  }
}

}  // namespace
}  // namespace weft::test::autodiff_split_test
