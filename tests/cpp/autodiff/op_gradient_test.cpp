// Every op in the table, in float64: its gradient and the gradient of that must agree with finite differences, and a
// split graph on the CPU must give what the joint graph gives on the reference device.
//
// An op that takes no float tensor, or gives none, has no gradient. For any other, finding none counts as finding zero.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "autodiff/gradient_case.h"
#include "ops/op.h"
#include "ops/op_sample.h"

namespace weft::test::op_gradient_test {
namespace {

struct Exemption {
  const char* ops;
  const char* reason;
  bool first_input_only = false;
  bool has_no_rule = false;
};

constexpr Exemption kExemptions[] = {
    {"detach", "it stops gradients on purpose"},
    {"special_zeta*", "as in PyTorch, the derivative by the exponent is refused", true},
    {"igamma*", "as in PyTorch, the derivative by the first operand is refused", true},
    {"special_*polynomial*", "as in PyTorch, there is none", false, true},
    {"special_airy_ai", "likewise", false, true},
    {"geqrf", "likewise", false, true},
    {"_*_grad", "as in PyTorch, samples of a gamma or a Dirichlet have no second derivative", false, true},
    {"_standard_gamma", "a sample moves with its quantile, which no seed fixes; tests/python holds it to the CDF"},
    {"_sample_dirichlet", "likewise"},
    {"weft.attention", "it is for inference, and refuses to be differentiated"},
    {"weft.dropout_attention*", "PyTorch's autograd pairs the two, which tests/python holds to eager's gradients"},
    {"weft.*_linear", "their weights' scales have no gradient"},
    {"_amp_update_scale", "it takes only float32, which is too short to difference"},
};

const Exemption* exemption_of(const std::string& op) {
  const auto* found = std::ranges::find_if(kExemptions, [&](const Exemption& e) { return matches(e.ops, op); });
  return found != std::end(kExemptions) ? found : nullptr;
}

constexpr double kStep = 1e-5;
// Of the sum of the terms' magnitudes. The differences themselves are good to about kStep^4.
constexpr double kTolerance = 1e-7;
// Of the values themselves, whose rounding errors are divided by the step.
constexpr double kRoundingNoise = 1e-9;
constexpr int kMostDraws = 300;
constexpr int64_t kMostElements = 4000;

bool is_double(const Tensor& x) { return x.dtype == DType::F64 && element_count(x.sizes()) > 0; }

// The sum of output * tangent along a line through the inputs, from five points a step apart.
struct Difference {
  double slope = 0;
  double allowed_error = 0;
  bool is_smooth = false;  // finite, and with no kink or jump between the points
};

Difference difference(const GradientCase& c, int input, const std::vector<double>& direction, uint64_t seed) {
  const auto& x = std::get<Tensor>(c.forward.inputs[input]);
  const std::vector<double> middle = values_of(x);
  std::vector<RunValue> inputs = c.forward.inputs;
  for (const int target : c.targets) {  // all contiguous, so that one plan serves them all
    const auto& given = std::get<Tensor>(c.forward.inputs[target]);
    inputs[target] = tensor_of(DType::F64, given.sizes(), values_of(given));
  }
  std::array<std::vector<double>, 5> terms;
  for (int k = 0; k < 5; ++k) {
    std::vector<double> moved = middle;
    for (size_t i = 0; i < moved.size(); ++i) moved[i] += (k - 2) * kStep * direction[i];
    inputs[input] = tensor_of(DType::F64, x.sizes(), moved);
    const std::vector<RunValue> results = run(reference_device(), c.forward.graph, inputs, {.seed = seed});
    for (size_t o = 0; o < c.outputs.size(); ++o) {
      const std::vector<double> y = values_of(std::get<Tensor>(results[c.outputs[o]]));
      const std::vector<double> tangent = values_of(c.tangents[o]);
      for (size_t i = 0; i < y.size(); ++i) terms[k].push_back(y[i] * tangent[i]);
    }
  }
  Difference found;
  double roughness = 0;
  for (size_t i = 0; i < terms[0].size(); ++i) {
    const auto at = [&](int k) { return terms[k + 2][i] - terms[2][i]; };
    const double slope = (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * kStep);
    found.slope += slope;
    found.allowed_error += kTolerance * std::abs(slope) + kRoundingNoise * std::max(std::abs(terms[2][i]), 1.0);
    const double third = at(2) - at(-2) - 2 * (at(1) - at(-1));
    const double fourth = at(2) + at(-2) - 4 * (at(1) + at(-1));
    roughness += (std::abs(third) + std::abs(fourth)) / kStep;
  }
  found.is_smooth = std::isfinite(roughness) && roughness <= found.allowed_error;
  return found;
}

// False if the case has a kink, a jump or a value that is not finite, and so says nothing.
bool compare_with_differences(const GradientCase& c, Rng& rng, uint64_t seed) {
  std::vector<std::vector<double>> directions;
  std::vector<Difference> differences;
  for (const int target : c.targets) {
    std::vector<double>& direction = directions.emplace_back(values_of(std::get<Tensor>(c.forward.inputs[target])));
    if (!std::ranges::all_of(direction, [](double value) { return std::isfinite(value); })) return false;
    for (double& value : direction) value = rng.real(0.5, 1) * (rng.chance(0.5) ? 1 : -1);
    // Some draws are refused only as they run.
    if (error_of([&] { differences.push_back(difference(c, target, direction, seed)); })) return false;
    if (!differences.back().is_smooth) return false;
  }

  SCOPED_TRACE(text("seed ", seed, ", outputs ", Dims(c.outputs.begin(), c.outputs.end()), "\n", c.forward.listing()));
  const std::vector<Tensor> gradients = c.joint().run(reference_device(), {.seed = seed});
  for (size_t t = 0; t < c.targets.size(); ++t) {
    EXPECT_EQ(gradients[t].dtype, DType::F64);
    EXPECT_EQ(gradients[t].sizes(), std::get<Tensor>(c.forward.inputs[c.targets[t]]).sizes());
    const std::vector<double> gradient = values_of(gradients[t]);
    double slope = 0;
    for (size_t i = 0; i < gradient.size(); ++i) slope += gradient[i] * directions[t][i];
    EXPECT_NEAR(slope, differences[t].slope, differences[t].allowed_error) << "input " << c.targets[t];
  }
  const Device& cpu = cpu_device();
  expect_close(c.backward(c.split(), cpu, seed).run(cpu, {.seed = seed + 1}), gradients, 1e-10);
  return true;
}

// Only float64 can be differenced. Op rules take the first output's tangent and give the first arguments' gradients,
// so those are also tried alone.
GradientCase narrowed(const GradientCase& all, bool one_output, bool one_target) {
  GradientCase c{all.forward, {}, {}, {}};
  for (size_t o = 0; o < all.outputs.size(); ++o) {
    if (!is_double(all.tangents[o]) || (one_output && !c.outputs.empty())) continue;
    c.outputs.push_back(all.outputs[o]);
    c.tangents.push_back(all.tangents[o]);
  }
  for (const int target : all.targets) {
    if (is_double(std::get<Tensor>(all.forward.inputs[target])) && (!one_target || c.targets.empty())) {
      c.targets.push_back(target);
    }
  }
  return c;
}

bool is_large(const GradientCase& c) {
  int64_t elements = 0;
  for (const int target : c.targets) elements += element_count(std::get<Tensor>(c.forward.inputs[target]).sizes());
  return elements > kMostElements;
}

void add_tensor_outputs(const Sample& sample, NodeRef value, const NodeType& type) {
  if (const auto* tensor = type.get_if<TensorType>()) {
    sample.graph.graph->add_output({is_complex(tensor->dtype) ? sample.graph.op("view_as_real", {value}) : value});
  }
  if (const auto* items = type.get_if<NodeType::List>()) {
    for (int i = 0; i < std::ssize(*items); ++i) add_tensor_outputs(sample, sample.item(value, i), (*items)[i]);
  }
}

GradientCase with_all_gradients(const GraphCase& graph, Sample& sample) {
  GradientCase c = GradientCase::of(graph, sample.rng);
  const Exemption* exempt = exemption_of(sample.name);
  if (exempt != nullptr && exempt->first_input_only) std::erase(c.targets, 0);
  return c;
}

// An expanded tensor is full of ties. There a median is straight along any line, and yet has no gradient.
void break_ties(Sample& sample) {
  for (RunValue& input : sample.graph.inputs) {
    auto* x = std::get_if<Tensor>(&input);
    if (x == nullptr || !is_double(*x) || std::ranges::count(x->strides(), 0) == 0) continue;
    std::vector<double> values = values_of(*x);
    for (double& value : values) value *= sample.rng.real(0.5, 1);
    *x = tensor_of(DType::F64, x->sizes(), values);
  }
}

// Nothing if the op refuses the draw.
std::optional<GradientCase> draw_case(Sample& sample) {
  NodeRef result{};
  NodeType type;
  if (error_of([&] {
        result = sample.graph.op(sample.name, draw_for(sample.name)(sample));
        type = TypedGraph(*sample.graph.graph, sample.graph.bindings()).type(result);
      })) {
    return std::nullopt;
  }
  add_tensor_outputs(sample, result, type);
  break_ties(sample);
  return with_all_gradients(sample.graph, sample);
}

bool maps_floats_to_floats(const std::string& op) {
  constexpr int kDraws = 40;
  for (int draw = 0; draw < kDraws; ++draw) {
    Sample sample(op, draw % 2 == 0 ? DType::F64 : DType::F32, first_seed(op) + draw);
    const std::optional<GradientCase> all = draw_case(sample);
    if (all && !all->outputs.empty() && !all->targets.empty()) return true;
  }
  return false;
}

class EveryGradient : public testing::TestWithParam<std::string> {};

TEST_P(EveryGradient, AgreesWithFiniteDifferences) {
  const std::string& op = GetParam();
  ASSERT_TRUE(draw_for(op)) << "op_signatures.cpp does not say how to call " << op;
  if (const Exemption* exempt = exemption_of(op); exempt != nullptr && !exempt->first_input_only) {
    GTEST_SKIP() << exempt->reason;
  }

  if (!maps_floats_to_floats(op)) return RecordProperty("no_gradient", "it takes no float tensor, or gives none");

  const int rounds = std::getenv("WEFT_TEST_FULL") != nullptr ? 4 : 1;
  const int wanted = 4 * rounds;
  uint64_t seed = first_seed(op);
  int first_order = 0;
  int second_order = 0;
  for (int draws = 0; draws < kMostDraws * rounds && (first_order < wanted || second_order < rounds); ++draws) {
    Sample sample(op, DType::F64, ++seed);
    const std::optional<GradientCase> all = draw_case(sample);
    if (!all || is_large(*all)) continue;
    const GradientCase c = narrowed(*all, first_order % 2 == 0, first_order % 4 == 2);
    if (c.outputs.empty() || c.targets.empty() || !compare_with_differences(c, sample.rng, seed)) continue;
    ++first_order;
    if (second_order < rounds && !HasFailure()) {
      const GradientCase again = narrowed(with_all_gradients(c.joint(), sample), false, false);
      second_order += compare_with_differences(again, sample.rng, seed) ? 1 : 0;
    }
    if (HasFailure()) return;
  }
  EXPECT_GE(first_order, wanted) << "too few draws were finite and free of kinks";
  EXPECT_GE(second_order, rounds) << "too few draws had a gradient that was finite and free of kinks";
}

TEST_P(EveryGradient, AgreesForComplexNumbers) {
  const std::string& op = GetParam();
  if (!has_trait(op, ops::Trait::TakesComplex) || exemption_of(op) != nullptr) return;
  uint64_t seed = first_seed(op);
  int compared = 0;
  bool has_gradient = false;
  for (int draws = 0; draws < kMostDraws / 10 && compared < 3 && !HasFailure(); ++draws) {
    Sample sample(op, DType::C128, ++seed);
    sample.splits_complex = true;
    const std::optional<GradientCase> all = draw_case(sample);
    if (!all || is_large(*all)) continue;
    const GradientCase c = narrowed(*all, false, false);
    if (c.outputs.empty() || c.targets.empty()) continue;
    has_gradient = true;
    compared += compare_with_differences(c, sample.rng, seed) ? 1 : 0;
  }
  if (!has_gradient) GTEST_SKIP() << "no result has a gradient by a complex operand";
  EXPECT_GT(compared, 0);
}

// A formula that sets a value aside, as where(x == 0, 0, x * y) does, loses its slope there. Random values miss those.
TEST_P(EveryGradient, HoldsAtZerosOnesAndTies) {
  const std::string& op = GetParam();
  if (ops::find_op(op)->formula_operands == 0 || exemption_of(op) != nullptr) return;
  if (matches("*shrink", op)) GTEST_SKIP() << "as in PyTorch, a dead zone of no width still has the slope 0";
  constexpr int kDraws = 48;
  constexpr std::array<double, 4> kPoints{0, 1, -1, 2};
  for (int draw = 0; draw < kDraws && !HasFailure(); ++draw) {
    Sample sample(op, DType::F64, first_seed(op) + draw);
    sample.sizes = {2};
    std::optional<GradientCase> all = draw_case(sample);
    if (!all) continue;
    int digits = draw;
    for (RunValue& input : all->forward.inputs) {
      auto* x = std::get_if<Tensor>(&input);
      if (x == nullptr || !is_double(*x)) continue;
      *x = tensor_of(DType::F64, x->sizes(), std::vector(element_count(x->sizes()), kPoints[digits % kPoints.size()]));
      digits /= kPoints.size();
    }
    const GradientCase c = narrowed(*all, false, false);
    SCOPED_TRACE(text("the points of draw ", draw));
    if (!c.outputs.empty() && !c.targets.empty()) compare_with_differences(c, sample.rng, draw);
  }
}

// Planning is enough to find a rule that mixes dtypes, or that trips over an empty tensor.
TEST_P(EveryGradient, HasItsInputsTypeInEveryFloatDtype) {
  const std::string& op = GetParam();
  ASSERT_TRUE(draw_for(op));
  if (const Exemption* exempt = exemption_of(op); exempt != nullptr && (exempt->has_no_rule || op.starts_with("weft.")))
    return;
  const int draws = std::getenv("WEFT_TEST_FULL") != nullptr ? 36 : 9;
  for (int draw = 0; draw < draws && !HasFailure(); ++draw) {
    Sample sample(op, std::array{DType::F32, DType::F16, DType::BF16}[draw % 3], first_seed(op) + draw);
    const std::optional<GradientCase> c = draw_case(sample);
    if (!c) continue;
    const std::optional<Error> error = error_of([&] {
      const GraphCase joint = c->joint();
      const std::vector<InputBinding> inputs = joint.bindings();
      const BoundGraph bound = decompose(*joint.graph, inputs);
      for (size_t t = 0; t < c->targets.size(); ++t) {
        EXPECT_EQ(bound.program.type(std::get<ValueId>(bound.outputs[t])), std::get<TensorType>(inputs[c->targets[t]]));
      }
      c->split();
    });
    if (error) ADD_FAILURE() << error->what() << "\n" << c->forward.listing();
  }
}

INSTANTIATE_TEST_SUITE_P(Ops, EveryGradient, testing::ValuesIn(op_names()),
                         [](const auto& op) { return test_name(op.param); });

}  // namespace
}  // namespace weft::test::op_gradient_test
