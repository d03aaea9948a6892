#include "autodiff/origins.h"

#include <algorithm>

#include "ops/gradients/internal_ops.h"
#include "ops/gradients/tape.h"
#include "passes/binder.h"

namespace weft::autodiff {
namespace {

// A batch norm that measures its statistics returns them too. Given those, its result is element-wise. Short floats
// round them, and would not give the same result.
bool has_statistics_to_reuse(const GraphNode& node, const ops::Value& result) {
  if (!ops::has_trait(node.op, ops::Trait::GivesStatistics)) return false;
  const ops::Vals results = ops::tensors_in(result);
  return results[1].count() > 0 && results[0].dtype() == compute_type(results[0].dtype());
}

std::map<int, NodeRef> add_recipes(TypedGraph& graph) {
  std::map<int, NodeRef> recipes;
  for (int n = 0, count = static_cast<int>(graph.graph().nodes().size()); n < count; ++n) {
    if (!has_statistics_to_reuse(graph.graph().nodes()[n], graph.binder().result({n}))) continue;
    GraphArg::List args = graph.graph().nodes()[n].args;
    args.resize(3);
    for (const int item : {1, 2}) args.push_back({graph.add_node("getitem", {{NodeRef{n}}, {Scalar(item)}})});
    recipes.emplace(n, graph.add_node("batch_norm_elemt", std::move(args)));
  }
  return recipes;
}

Origin origin_of(const ops::Tape& tape, ops::Val result, const SlotIds& args) {
  // An empty result is a constant, but at other sizes it would be drawn.
  if (result.count() == 0 && tape.program().is_random()) return {{}, std::nullopt, true};
  Origin origin{{}, ops::element_cost(tape.program(), result.id())};
  for (const Node* node : ops::nodes_behind(tape.program(), {result.id()})) {
    if (const auto* input = node->as<prim::Input>(); input != nullptr && *input != ops::kUnsavedInput) {
      origin.reads.push_back(args[input->index]);
    }
    origin.is_random |= is_any_of<prim::Random>(node->primitive);
  }
  return origin;
}

}  // namespace

Origins::Origins(TypedGraph& graph)
    : graph_(graph), recipes_(add_recipes(graph)), slots_(graph), origins_(slots_.count()) {}

SlotId Origins::recipe(SlotId id) const {
  const auto found = slots_[id].path == Dims{0} ? recipes_.find(slots_[id].node) : recipes_.end();
  return found != recipes_.end() ? slots_.of(found->second)[0] : id;
}

const Origin& Origins::operator[](SlotId id) {
  id = recipe(id);
  if (!origins_[id]) trace(slots_[id].node);
  return *origins_[id];
}

ops::Activation Origins::activation(SlotId id, bool is_held) {
  const Origin& origin = (*this)[id];
  const ops::Val x = slots_[id].example;
  const ops::Holder holder = is_held ? ops::Holder::Keeper : ops::Holder::Nobody;
  // A number read at run time would come back as a tensor, so it is always worked out again.
  if (x.is_wrapped() && (origin.cost || !origin.reads.empty())) return {origin.reads, 0, 1, 0, {}, true};
  const auto is_small_part = [&](SlotId base) { return ops::is_small_beside(x.count(), slots_[base].example.count()); };
  const bool is_view = origin.cost == 0 && !is_held && std::ranges::none_of(origin.reads, is_small_part);
  return {origin.reads, origin.cost, x.count(), byte_count(x.sizes(), x.dtype()), holder, is_view};
}

void Origins::trace(int node) {
  const GraphNode& call = graph_.graph().nodes()[node];
  const SlotIds& results = slots_.of({node});
  if (call.op.empty() || call.op == ops::kDraws) {
    for (const SlotId id : results) origins_[id] = Origin{{}, std::nullopt, !call.op.empty()};
    return;
  }
  // A routine reads all that its other primitives would, and may read more.
  const ops::Tape tape(ops::op_function(call.op), graph_.binder().resolve(call.args), true);
  const SlotIds args = slots_.in(call.args);
  for (size_t i = 0; i < results.size(); ++i) origins_[results[i]] = origin_of(tape, tape.results()[i], args);
}

}  // namespace weft::autodiff
