#include "autodiff/gradients.h"

#include <algorithm>

#include "autodiff/slots.h"
#include "ops/gradients/internal_ops.h"
#include "ops/gradients/tape.h"
#include "passes/binder.h"

namespace weft {
namespace autodiff {
namespace {

bool stops_gradients(const GraphNode& node) { return ops::has_trait(node.op, ops::Trait::StopsGradient); }

class GraphSweep {
 public:
  GraphSweep(TypedGraph& graph, std::span<const NodeRef> targets)
      : graph_(graph),
        node_count_(static_cast<int>(graph.graph().nodes().size())),
        slots_(graph),
        is_active_(slots_.count()),
        tangents_(slots_.count()) {
    for (const NodeRef target : targets) {
      if (const std::optional<SlotId> id = slots_.single(target)) activate(*id);
    }
    for (int n = 0; n < node_count_; ++n) {
      const GraphNode& node = graph.graph().nodes()[n];
      if (!slots_.makes_slots(n) || stops_gradients(node)) continue;
      if (std::ranges::none_of(slots_.in(node.args), [&](SlotId id) { return is_active_[id]; })) continue;
      for (const SlotId id : slots_.of({n})) activate(id);
    }
  }

  void seed(const Seed& seed) {
    const Binder& binder = graph_.binder();
    const std::optional<SlotId> id = slots_.single(seed.value);
    if (!id)
      fail(ErrorKind::Value, "cannot differentiate ", describe(binder.result(seed.value)), ": expected a tensor");
    const ops::Val value = slots_[*id].example;
    const auto* tangent = binder.result(seed.tangent).get_if<ops::Val>();
    if (tangent == nullptr || tangent->sizes() != value.sizes()) {
      fail(ErrorKind::Value, "got the tangent ", describe(binder.result(seed.tangent)), " for ", value,
           ", expected a tensor of the same sizes");
    }
    if (!is_active_[*id]) return;
    const bool fits = tangent->dtype() == value.dtype() && !tangent->is_wrapped();
    accumulate(*id, fits ? seed.tangent : graph_.add_node("_to_copy", {{seed.tangent}, {value.dtype()}}));
  }

  void run() {
    for (int n = node_count_ - 1; n >= 0; --n) {
      if (slots_.makes_slots(n)) visit(n);
    }
  }

  std::optional<NodeRef> gradient(NodeRef target) const {
    const std::optional<SlotId> id = slots_.single(target);
    return id ? tangents_[*id] : std::nullopt;
  }

 private:
  void activate(SlotId id) {
    is_active_[id] = is_inexact(slots_[id].example.dtype()) && !slots_[id].example.is_wrapped();
  }

  void accumulate(SlotId id, NodeRef term) {
    std::optional<NodeRef>& sum = tangents_[id];
    sum = sum ? graph_.add_node(kAccumulate, {{*sum}, {term}, {Scalar(1)}}) : term;
  }

  void visit(int n) {
    const SlotIds& results = slots_.of({n});
    if (std::ranges::none_of(results, [&](SlotId id) { return tangents_[id].has_value(); })) return;
    const GraphNode node = graph_.graph().nodes()[n];
    const SlotIds args = slots_.in(node.args);
    GraphArg::List places;
    SlotIds wanted;
    for (size_t i = 0; i < args.size() && !stops_gradients(node); ++i) {
      if (!is_active_[args[i]]) continue;
      places.push_back({Scalar(i)});
      wanted.push_back(args[i]);
    }
    if (wanted.empty()) return;

    GraphArg::List tangents;
    for (const SlotId id : results) tangents.push_back(tangents_[id] ? GraphArg{*tangents_[id]} : GraphArg{});
    const NodeRef vjp =
        graph_.add_node(ops::kVjp, {{node.op}, {node.args}, {NodeRef{n}}, {tangents}, {places}, draws_of(n, node)});
    // What an empty tensor cuts off may be reached at other sizes.
    const auto is_empty = [&](SlotId id) { return slots_[id].example.count() == 0; };
    const bool keeps_all = std::ranges::any_of(args, is_empty) ||
                           std::ranges::any_of(results, [&](SlotId id) { return tangents_[id] && is_empty(id); });
    const auto found = std::get<ops::Value::List>(graph_.binder().result(vjp).value);
    for (size_t i = 0; i < wanted.size(); ++i) {
      const bool is_reached = std::get<Scalar>(found[wanted.size() + i].value).to_int() != 0;
      if (is_reached || keeps_all) accumulate(wanted[i], graph_.add_node("getitem", {{vjp}, {Scalar(i)}}));
    }
  }

  GraphArg draws_of(int n, const GraphNode& node) {
    const Binder& binder = graph_.binder();
    if (!binder.program().is_random()) return {};
    const int64_t count = ops::Tape(ops::op_function(node.op), binder.resolve(node.args)).draw_count();
    return count > 0 ? GraphArg{graph_.add_node(ops::kDraws, {{NodeRef{n}}, {Scalar(count)}})} : GraphArg{};
  }

  TypedGraph& graph_;
  int node_count_;
  Slots slots_;
  std::vector<bool> is_active_;  // it is a float or complex tensor that depends on a target
  std::vector<std::optional<NodeRef>> tangents_;
};

}  // namespace
}  // namespace autodiff

std::vector<std::optional<NodeRef>> append_gradients(TypedGraph& graph, std::span<const Seed> seeds,
                                                     std::span<const NodeRef> targets) {
  autodiff::GraphSweep sweep(graph, targets);
  for (const Seed& seed : seeds) sweep.seed(seed);
  sweep.run();
  std::vector<std::optional<NodeRef>> gradients;
  for (const NodeRef target : targets) gradients.push_back(sweep.gradient(target));
  return gradients;
}

}  // namespace weft
