// The backward graph is the joint graph with each saved tensor replaced by an input. So it still holds the forward ops
// that its nodes name only for their types: they are dead code, which a plan drops, and they give the right types at
// any sizes.
#include "autodiff/split.h"

#include <algorithm>

#include "autodiff/gradients.h"
#include "autodiff/origins.h"
#include "ops/gradients/internal_ops.h"
#include "passes/binder.h"

namespace weft {
namespace autodiff {
namespace {

// The graph, then an input for each tangent, then the gradients' nodes.
struct Joint {
  Joint(const TypedGraph& forward, std::span<const int> outputs, std::span<const int> inputs)
      : graph(forward.graph(), forward.examples()) {
    const Graph& given = forward.graph();
    for (const int output : outputs) {
      check(output >= 0 && output < std::ssize(given.outputs()), "got output ", output,
            ", expected one of the graph's ", given.outputs().size());
      const NodeRef value = given.outputs()[output].value;
      const NodeType type = graph.type(value);
      check(type.get_if<TensorType>() != nullptr, "cannot differentiate output ", output, ": expected a tensor");
      seeds.push_back({value, graph.add_input(InputKind::Tensor, *type.get_if<TensorType>())});
    }
    std::vector<NodeRef> targets;
    for (const int input : inputs) {
      check(input >= 0 && input < std::ssize(given.inputs()), "got input ", input, ", expected one of the graph's ",
            given.inputs().size());
      targets.push_back({given.inputs()[input].node});
    }
    gradients = append_gradients(graph, seeds, targets);
  }

  TypedGraph graph;
  std::vector<Seed> seeds;
  std::vector<std::optional<NodeRef>> gradients;
};

struct Demand {
  std::set<int> nodes;  // that depend on a tangent, and that the gradients read
  SlotIds tensors;      // what those read of the forward pass
};

Demand demand_of(const Joint& joint, Origins& origins) {
  const std::vector<GraphNode>& nodes = joint.graph.graph().nodes();
  std::vector<bool> is_backward(nodes.size());
  for (const Seed& seed : joint.seeds) is_backward[seed.tangent.node] = true;
  for (size_t n = 0; n < nodes.size(); ++n) {
    for_each_ref(nodes[n].args, [&](NodeRef arg) { is_backward[n] = is_backward[n] || is_backward[arg.node]; });
  }
  const Slots& slots = origins.slots();
  std::vector<bool> is_read(slots.count());
  for (const std::optional<NodeRef>& gradient : joint.gradients) {
    if (gradient) is_read[slots.of(*gradient)[0]] = true;
  }
  Demand demand;
  for (SlotId id = slots.count() - 1; id >= 0; --id) {
    if (!is_read[id]) continue;
    if (is_backward[slots[id].node]) {
      demand.nodes.insert(slots[id].node);
      for (const SlotId operand : origins[id].reads) is_read[operand] = true;
    } else {
      demand.tensors.push_back(id);
    }
  }
  return demand;
}

// Where the caller finds a tensor after the forward pass, without its being saved.
std::map<SlotId, SavedValue> held_values(const Graph& forward, const Slots& slots) {
  std::map<SlotId, SavedValue> held;
  for (int i = 0; i < std::ssize(forward.inputs()); ++i) {
    for (const SlotId id : slots.of({forward.inputs()[i].node})) held.insert({id, {SavedValue::From::Input, i}});
  }
  for (const GraphOutput& output : forward.outputs()) {
    if (output.overwrites_input) held.erase(slots.of({forward.inputs()[*output.overwrites_input].node})[0]);
  }
  for (int i = 0; i < std::ssize(forward.outputs()); ++i) {
    const GraphOutput& output = forward.outputs()[i];
    const std::optional<SlotId> id = slots.single(output.value);
    if (id && !output.overwrites_input && !slots[*id].example.is_wrapped()) {
      held.insert({*id, {SavedValue::From::Output, i}});
    }
  }
  return held;
}

// Builds the backward graph, whose inputs are the tangents and then the saved values, and adds to the forward graph the
// outputs that it needs.
class Cutter {
 public:
  Cutter(Joint& joint, Graph& forward)
      : joint_(joint.graph.graph()),
        binder_(joint.graph.binder()),
        origins_(joint.graph),
        slots_(origins_.slots()),
        forward_(forward),
        forward_nodes_(static_cast<int>(forward.nodes().size())),
        held_(held_values(forward, slots_)),
        nodes_(joint_.nodes().size()),
        tensors_(slots_.count()) {
    const Demand demand = demand_of(joint, origins_);
    to_save_ = ops::choose_saved([&](int id) { return origins_.activation(id, held_.contains(id)); }, demand.tensors);
    for (const Seed& seed : joint.seeds) nodes_[seed.tangent.node] = backward.graph.add_input(InputKind::Tensor);
    for (const int node : demand.nodes) copy_with_operands(node);
    for (const std::optional<NodeRef>& gradient : joint.gradients) {
      backward.gradients.push_back(gradient ? std::optional(tensor(slots_.of(*gradient)[0])) : std::nullopt);
    }
  }

  BackwardGraph backward;
  std::vector<SavedValue> saved;

 private:
  // What is computed again comes just before its first use, so that it lives no longer than it must.
  void copy_with_operands(int wanted) {
    for (std::vector<int> pending{wanted}; !pending.empty();) {
      const int node = pending.back();
      const std::vector<int> missing = missing_operands(node);
      if (missing.empty()) {
        if (!nodes_[node]) nodes_[node] = copy_node(node);
        pending.pop_back();
      }
      pending.insert(pending.end(), missing.rbegin(), missing.rend());
    }
  }

  std::vector<int> missing_operands(int node) const {
    std::vector<int> missing;
    for_each_ref(joint_.nodes()[node].args, [&](NodeRef arg) {
      if (slots_.of(arg).empty()) missing.push_back(arg.node);
      for (const SlotId id : slots_.of(arg)) {
        if (!to_save_.contains(id)) missing.push_back(slots_[origins_.recipe(id)].node);
      }
    });
    std::erase_if(missing, [&](int operand) { return nodes_[operand].has_value(); });
    return missing;
  }

  NodeRef copy_node(int node) {
    const GraphNode& call = joint_.nodes()[node];
    if (!call.op.empty()) {
      return backward.graph.add_node(call.op, with_refs_replaced(call.args, [&](NodeRef arg) { return operand(arg); }));
    }
    const std::vector<GraphInput>& inputs = forward_.inputs();
    const auto input = std::ranges::lower_bound(inputs, node, {}, &GraphInput::node);
    const int index = static_cast<int>(input - inputs.begin());
    if (input->kind == InputKind::Size || input->kind == InputKind::Number) {
      return add_saved({SavedValue::From::Input, index}, input->kind);
    }
    return unsaved(add_saved({SavedValue::From::Input, index, false}, InputKind::Tensor));
  }

  GraphArg operand(NodeRef node) {
    if (slots_.of(node).empty()) return {*nodes_[node.node]};
    auto next = slots_.of(node).begin();
    return with_tensors_copied(binder_.result(node), next);
  }

  GraphArg with_tensors_copied(const ops::Value& value, SlotIds::const_iterator& next) {
    if (value.get_if<ops::Val>() != nullptr) return {tensor(*next++)};
    if (const auto* scalar = value.get_if<Scalar>()) return {*scalar};
    const auto* list = value.get_if<ops::Value::List>();
    if (list == nullptr) return {};
    GraphArg::List items;
    for (const ops::Value& item : *list) items.push_back(with_tensors_copied(item, next));
    return {std::move(items)};
  }

  NodeRef tensor(SlotId id) {
    std::optional<NodeRef>& copy = tensors_[id];
    if (copy) return *copy;
    if (to_save_.contains(id)) {
      return copy.emplace(add_saved(save(id), slots_[id].example.is_wrapped() ? InputKind::Number : InputKind::Tensor));
    }
    const Slot& slot = slots_[origins_.recipe(id)];
    const NodeRef again = item_of(backward.graph, *nodes_[slot.node], slot);
    return copy.emplace(binder_.program().is_random() && origins_[id].is_random ? unsaved(again) : again);
  }

  SavedValue save(SlotId id) {
    if (const auto found = held_.find(id); found != held_.end()) return found->second;
    const Slot& slot = slots_[id];
    const GraphNode& node = joint_.nodes()[slot.node];
    const bool is_new = slot.node >= forward_nodes_;  // an op's draws
    forward_.add_output({item_of(forward_, is_new ? forward_.add_node(node.op, node.args) : NodeRef{slot.node}, slot)});
    return {SavedValue::From::Output, static_cast<int>(forward_.outputs().size()) - 1};
  }

  static NodeRef item_of(Graph& graph, NodeRef node, const Slot& slot) {
    for (const int64_t item : slot.path) node = graph.add_node("getitem", {{node}, {Scalar(item)}});
    return node;
  }

  NodeRef add_saved(const SavedValue& value, InputKind kind) {
    saved.push_back(value);
    return backward.graph.add_input(kind);
  }

  NodeRef unsaved(NodeRef value) { return backward.graph.add_node(ops::kUnsaved, {{value}}); }

  const Graph& joint_;
  const Binder& binder_;
  Origins origins_;
  const Slots& slots_;
  Graph& forward_;
  int forward_nodes_;
  std::map<SlotId, SavedValue> held_;
  std::set<SlotId> to_save_;
  // Their copies in the backward graph.
  std::vector<std::optional<NodeRef>> nodes_;
  std::vector<std::optional<NodeRef>> tensors_;
};

// A node that reads a tangent is linear in its tangents, so it is zero, here None, if they all are.
GraphArg add_unless_zero(Graph& graph, const GraphNode& node, const GraphArg::List& copies) {
  GraphArg::List args = with_refs_replaced(node.args, [&](NodeRef arg) { return copies[arg.node]; });
  bool reads_zero = false;
  for_each_ref(node.args, [&](NodeRef arg) { reads_zero |= copies[arg.node].is_none(); });
  if (reads_zero) {
    if (node.op == kAccumulate) return args[args[0].is_none() ? 1 : 0];
    if (node.op != ops::kVjp) return {};
    if (std::ranges::all_of(std::get<GraphArg::List>(args[ops::kVjpTangents].value), &GraphArg::is_none)) return {};
  }
  return {graph.add_node(node.op, std::move(args))};
}

}  // namespace
}  // namespace autodiff

Tensor stand_in(const Tensor& like) {
  alignas(16) static std::array<std::byte, 16> nothing{};  // the engine refuses a null address
  return {like.dtype, {like.sizes(), Dims(like.sizes().size())}, nothing.data(), {}};
}

SplitGraph::SplitGraph(const TypedGraph& graph, std::span<const int> outputs, std::span<const int> inputs)
    : forward_(graph.graph()) {
  autodiff::Joint joint(graph, outputs, inputs);
  autodiff::Cutter cut(joint, forward_);
  saved_ = std::move(cut.saved);
  backward_ = std::move(cut.backward);
}

BackwardGraph SplitGraph::backward(const std::vector<bool>& has_tangent) const {
  const std::vector<GraphInput>& inputs = backward_.graph.inputs();
  const size_t tangents = inputs.size() - saved_.size();
  check(has_tangent.size() == tangents, "got ", has_tangent.size(), " tangents, expected ", tangents);

  BackwardGraph variant;
  const std::vector<GraphNode>& nodes = backward_.graph.nodes();
  GraphArg::List copies(nodes.size());
  for (size_t i = tangents; i < inputs.size(); ++i) copies[inputs[i].node] = {variant.graph.add_input(inputs[i].kind)};
  for (size_t i = 0; i < tangents; ++i) {
    if (has_tangent[i]) copies[inputs[i].node] = {variant.graph.add_input(InputKind::Tensor)};
  }
  for (size_t n = 0; n < nodes.size(); ++n) {
    if (!nodes[n].op.empty()) copies[n] = autodiff::add_unless_zero(variant.graph, nodes[n], copies);
  }
  for (const std::optional<NodeRef>& gradient : backward_.gradients) {
    const NodeRef* copy = gradient ? copies[gradient->node].get_if<NodeRef>() : nullptr;
    variant.gradients.push_back(copy != nullptr ? std::optional(*copy) : std::nullopt);
  }
  return variant;
}

}  // namespace weft
