// What finite differences cannot check: kinks and ties, what has no gradient, and errors.
#include <gtest/gtest.h>

#include <cmath>

#include "autodiff/gradient_case.h"
#include "autodiff/gradients.h"
#include "ops/op.h"
#include "ops/op_sample.h"

namespace weft::test::autodiff_test {
namespace {

using Values = std::vector<double>;

Tensor vector_of(const Values& values) { return tensor_of(DType::F32, {std::ssize(values)}, values); }

// The gradient of the sum of op(x, rest...), or of its first result.
Values gradient_of_sum(const std::string& op, const Values& x, const Arguments& rest = {}) {
  GraphCase g;
  NodeRef y = g.op(op, Arguments{g.input(vector_of(x))} + rest);
  if (TypedGraph(*g.graph, g.bindings()).type(y).get_if<NodeType::List>() != nullptr) y = g.op("getitem", {y, 0});
  g.graph->add_output({g.op("sum", {y})});
  const GradientCase c{g, {0}, {0}, {tensor_of(DType::F32, {}, {1})}};
  Values joint = values_of(c.joint().run(cpu_device())[0]);
  EXPECT_EQ(values_of(c.backward(c.split(), cpu_device()).run(cpu_device())[0]), joint) << op;
  return joint;
}

TEST(Autodiff, ChoosesPyTorchsSlopeAtAKink) {
  EXPECT_EQ(gradient_of_sum("relu", {-1, 0, 1}), (Values{0, 0, 1}));
  EXPECT_EQ(gradient_of_sum("abs", {-1, 0, 1}), (Values{-1, 0, 1}));
  EXPECT_EQ(gradient_of_sum("leaky_relu", {-1, 0, 1}, {0.25}), (Values{0.25, 0.25, 1}));
  EXPECT_EQ(gradient_of_sum("hardtanh", {0, 3, 6}, {0, 6}), (Values{0, 1, 0}));
  EXPECT_EQ(gradient_of_sum("clamp", {-1, 0, 6, 7}, {0, 6}), (Values{0, 1, 1, 0}));
  EXPECT_EQ(gradient_of_sum("clamp_min", {-1, 0}, {0}), (Values{0, 1}));
  EXPECT_EQ(gradient_of_sum("maximum", {-1, 0, 1}, {0}), (Values{0, 0.5, 1}));
  EXPECT_EQ(gradient_of_sum("log_sigmoid_forward", {0}), (Values{0.5}));
}

TEST(Autodiff, SharesTheGradientAmongTiesUnlessAPositionIsReturned) {
  EXPECT_EQ(gradient_of_sum("amax", {3, 1, 3}, {Dims{0}, false}), (Values{0.5, 0, 0.5}));
  EXPECT_EQ(gradient_of_sum("max.dim", {3, 1, 3}, {0, false}), (Values{1, 0, 0}));
  EXPECT_EQ(gradient_of_sum("min", {1, NAN}), (Values{0, 1}));
}

TEST(Autodiff, GivesProductsWithZerosTheirGradient) {
  EXPECT_EQ(gradient_of_sum("prod", {2, 0, 4}), (Values{0, 8, 0}));
  EXPECT_EQ(gradient_of_sum("prod", {0, 0, 4}), (Values{0, 0, 0}));
  EXPECT_EQ(gradient_of_sum("cumprod", {2, 0, 4, 0, 5}, {0}), (Values{1, 10, 0, 0, 0}));
}

TEST(Autodiff, LetsNoNanOutOfABranchThatWasNotTaken) {
  EXPECT_EQ(gradient_of_sum("elu", {1000}, {1, 1, 1}), (Values{1}));
  EXPECT_EQ(gradient_of_sum("softplus", {1000, -1000}, {1, 20}), (Values{1, 0}));
  EXPECT_EQ(gradient_of_sum("sinc", {0}), (Values{0}));
  EXPECT_EQ(gradient_of_sum("pow.Tensor_Tensor", {0}, {0}), (Values{0}));
  EXPECT_EQ(gradient_of_sum("linalg_vector_norm", {0, 0}, {2}), (Values{0, 0}));
  EXPECT_EQ(gradient_of_sum("linalg_vector_norm", {0}, {3}), (Values{0}));
  EXPECT_EQ(gradient_of_sum("std_mean.correction", {5, 5}), (Values{0, 0}));
  EXPECT_EQ(gradient_of_sum("sqrt", {0}), (Values{INFINITY}));
  EXPECT_EQ(gradient_of_sum("std.correction", {5, 5}), (Values{0, 0}));
  EXPECT_EQ(gradient_of_sum("_safe_softmax", {-INFINITY, -INFINITY}, {0}), (Values{0, 0}));
}

TEST(Autodiff, GivesTheSpreadOfHugeAndTinyValuesItsGradient) {
  for (const double size : {0x1p60, 0x1p-100}) {
    EXPECT_EQ(gradient_of_sum("var.correction", {-size, 0, size}), (Values{-size, 0, size}));
    EXPECT_EQ(gradient_of_sum("std.correction", {-size, 0, size}), (Values{-0.5, 0, 0.5}));
  }
}

TEST(Autodiff, LeavesAnEmbeddingsPaddingRowAlone) {
  GraphCase g;
  const NodeRef table = g.input(tensor_of(DType::F32, {3, 1}, {1, 2, 3}));
  g.graph->add_output({g.op("embedding", {table, g.input(tensor_of(DType::I64, {4}, {0, 1, 1, 2})), 2, false, false})});
  const GradientCase c{g, {0}, {0}, {tensor_of(DType::F32, {4, 1}, {1, 2, 4, 8})}};
  EXPECT_EQ(values_of(c.joint().run(cpu_device())[0]), (Values{1, 6, 0}));
}

TEST(Autodiff, SumsTheGradientsOfATensorPassedTwice) {
  GraphCase g;
  const NodeRef x = g.input(vector_of({3, -2}));
  g.graph->add_output({g.op("mul.Tensor", {x, x})});
  g.graph->add_output({x});
  const GradientCase c{g, {0, 1}, {0}, {vector_of({1, 1}), vector_of({100, 100})}};
  EXPECT_EQ(values_of(c.joint().run(cpu_device())[0]), (Values{106, 96}));
}

TEST(Autodiff, JoinsTheGradientsOfASplitInOneAssembly) {
  Rng rng(1);
  GraphCase g;
  const NodeRef pieces = g.op("split.Tensor", {g.input(random_tensor(rng, DType::F32, {4, 24})), 8, 1});
  for (int i = 0; i < 3; ++i) g.graph->add_output({g.op("getitem", {pieces, i})});
  const GraphCase joint = GradientCase::of(g, rng).joint();
  const BoundGraph bound = decompose(*joint.graph, joint.bindings());
  const Node& last = bound.program.producer(std::get<ValueId>(bound.outputs[0]));
  EXPECT_NE(last.as<prim::Assemble>(), nullptr);
  EXPECT_EQ(last.inputs.size(), 3);
}

class Appending : public testing::Test {
 protected:
  NodeRef input(DType dtype = DType::F32) { return graph_.add_input(InputKind::Tensor, TensorType{dtype, {2, 3}}); }
  NodeRef op(const char* name, const Arguments& args) {
    return graph_.add_node(name, std::get<GraphArg::List>(Argument(args).arg.value));
  }
  std::vector<std::optional<NodeRef>> gradients(NodeRef value, NodeRef tangent, const std::vector<NodeRef>& targets) {
    return append_gradients(graph_, std::array{Seed{value, tangent}}, targets);
  }

  TypedGraph graph_;
};

TEST_F(Appending, GivesNoGradientWhereNoneFlows) {
  const std::vector targets{input(),           input(),
                            input(),           input(),
                            input(DType::I64), graph_.add_input(InputKind::Number, TensorType{DType::F64, {}})};
  NodeRef y = op("detach", {targets[1]});
  for (const NodeRef factor :
       {op("ones_like", {targets[2]}), op("gt.Scalar", {targets[3], 0}), targets[4], targets[5]}) {
    y = op("mul.Tensor", {y, factor});
  }
  for (const std::optional<NodeRef>& gradient : gradients(y, input(), targets)) EXPECT_FALSE(gradient);
}

TEST_F(Appending, GivesEachGradientItsTargetsType) {
  const NodeRef half = input(DType::BF16);
  const NodeRef middle = op("sum.dim_IntList", {input(), Dims{0}});
  const auto found = gradients(op("mul.Tensor", {half, middle}), input(DType::F64), {half, middle});
  EXPECT_EQ(graph_.type(found.at(0).value()), graph_.type(half));
  EXPECT_EQ(graph_.type(found.at(1).value()), graph_.type(middle));
}

TEST_F(Appending, RefusesATangentOfOtherSizes) {
  const NodeRef x = input();
  const std::optional<Error> error = error_of([&] { gradients(op("t", {x}), input(), {x}); });
  EXPECT_STREQ(error.value().what(),
               "got the tangent float32[2, 3] for float32[3, 2], expected a tensor of the same sizes");
  EXPECT_TRUE(error_of([&] { gradients(op("sym_numel", {x}), x, {x}); }));
  EXPECT_TRUE(error_of([&] { gradients(x, x, {{99}}); }));
}

TEST_F(Appending, AddsNothingWhenAnOpRefuses) {
  const NodeRef x = input();
  const Graph before = graph_.graph();
  EXPECT_TRUE(std::string_view(error_of([&] { op("mm", {x, x}); }).value().what()).starts_with("mm: got"));
  EXPECT_TRUE(error_of([&] { op("relu", {NodeRef{1}}); }));
  EXPECT_EQ(graph_.graph(), before);
  EXPECT_EQ(graph_.type(op("t", {x})), (NodeType{TensorType{DType::F32, {3, 2}}}));
}

TEST(Autodiff, KeepsItsOwnOpsFromFrontEnds) {
  EXPECT_FALSE(has_op("autodiff.vjp"));
  for (const std::string& name : op_names()) EXPECT_FALSE(name.starts_with("autodiff"));
}

}  // namespace
}  // namespace weft::test::autodiff_test
