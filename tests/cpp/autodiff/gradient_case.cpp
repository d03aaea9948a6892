#include "autodiff/gradient_case.h"

#include "autodiff/gradients.h"
#include "runtime/device.h"
#include "support/comparison.h"

namespace weft::test {
namespace {

void add_gradient_outputs(const GradientCase& of, const std::vector<std::optional<NodeRef>>& gradients,
                          const GraphCase& to) {
  for (size_t i = 0; i < gradients.size(); ++i) {
    const auto& target = std::get<Tensor>(of.forward.inputs[of.targets[i]]);
    to.graph->add_output({gradients[i] ? *gradients[i] : to.op("zeros", {target.sizes(), target.dtype})});
  }
}

}  // namespace

GradientCase GradientCase::of(const GraphCase& forward, Rng& rng) {
  GradientCase all{forward, {}, {}, {}};
  const TypedGraph graph = all.typed();
  for (int i = 0; i < std::ssize(graph.graph().outputs()); ++i) {
    const NodeType type = graph.type(graph.graph().outputs()[i].value);
    const auto* tensor = type.get_if<TensorType>();
    if (tensor == nullptr || !is_float(tensor->dtype) || graph.graph().outputs()[i].overwrites_input) continue;
    all.outputs.push_back(i);
    all.tangents.push_back(random_tensor(rng, tensor->dtype, tensor->sizes));
  }
  for (int i = 0; i < std::ssize(forward.inputs); ++i) {
    const auto* tensor = std::get_if<Tensor>(&forward.inputs[i]);
    if (tensor != nullptr && is_float(tensor->dtype)) all.targets.push_back(i);
  }
  return all;
}

TypedGraph GradientCase::typed() const {
  TypedGraph graph(*forward.graph, forward.bindings());
  for (const GraphOutput& output : forward.graph->outputs()) graph.add_output(output);
  return graph;
}

GraphCase GradientCase::joint() const {
  TypedGraph graph(*forward.graph, forward.bindings());
  GraphCase whole{{}, forward.inputs};
  std::vector<Seed> seeds;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const TensorType type{tangents[i].dtype, tangents[i].sizes()};
    seeds.push_back({forward.graph->outputs()[outputs[i]].value, graph.add_input(InputKind::Tensor, type)});
    whole.inputs.emplace_back(tangents[i]);
  }
  std::vector<NodeRef> nodes;
  nodes.reserve(targets.size());
  for (const int target : targets) nodes.push_back({forward.graph->inputs()[target].node});
  const std::vector<std::optional<NodeRef>> gradients = append_gradients(graph, seeds, nodes);
  whole.graph = std::make_shared<Graph>(graph.graph());
  add_gradient_outputs(*this, gradients, whole);
  return whole;
}

GraphCase GradientCase::backward(const SplitGraph& halves, const Device& device, uint64_t seed,
                                 std::vector<bool> has_tangent) const {
  has_tangent.resize(outputs.size(), true);
  const std::vector<RunValue> results =
      run_from_host(device, {std::make_shared<Graph>(halves.forward()), forward.inputs}, {.seed = seed});
  const BackwardGraph variant = halves.backward(has_tangent);
  GraphCase half{std::make_shared<Graph>(variant.graph), {}};
  for (const SavedValue& saved : halves.saved()) {
    RunValue& value =
        half.inputs.emplace_back((saved.from == SavedValue::From::Input ? forward.inputs : results)[saved.index]);
    if (!saved.is_read && device.is_host()) value = stand_in(std::get<Tensor>(value));
  }
  for (size_t i = 0; i < tangents.size(); ++i) {
    if (has_tangent[i]) half.inputs.emplace_back(tangents[i]);
  }
  add_gradient_outputs(*this, variant.gradients, half);
  return half;
}

}  // namespace weft::test
