#include "autodiff/slots.h"

#include "ops/gradients/tape.h"
#include "passes/binder.h"

namespace weft::autodiff {
namespace {

// Other indices may mean other items at other sizes, so their getitem is an op like any other.
bool picks_fixed_item(const GraphNode& node) {
  const auto* index = node.op == "getitem" ? node.args[1].get_if<Scalar>() : nullptr;
  return index != nullptr && index->to_int() >= 0;
}

}  // namespace

Slots::Slots(const TypedGraph& graph) : binder_(graph.binder()) {
  for (const GraphNode& node : graph.graph().nodes()) {
    const int number = static_cast<int>(by_node_.size());
    SlotIds ids;
    Dims path;
    if (picks_fixed_item(node)) {
      ids = picked(node);
    } else {
      add_slots(binder_.result({number}), number, path, ids);
    }
    by_node_.push_back(std::move(ids));
  }
}

SlotIds Slots::in(const GraphArg::List& args) const {
  SlotIds ids;
  for_each_ref(args, [&](NodeRef node) { ids.insert(ids.end(), of(node).begin(), of(node).end()); });
  return ids;
}

std::optional<SlotId> Slots::single(NodeRef node) const {
  if (binder_.result(node).get_if<ops::Val>() == nullptr) return std::nullopt;
  return of(node)[0];
}

SlotIds Slots::picked(const GraphNode& getitem) const {
  const auto items = std::get<ops::Value::List>(binder_.resolve(getitem.args[0]).value);
  const auto item = items.begin() + std::get<Scalar>(getitem.args[1].value).to_int();
  const SlotIds all = in({getitem.args[0]});
  const auto first = all.begin() + std::ssize(ops::tensors_in({ops::Value::List(items.begin(), item)}));
  return {first, first + std::ssize(ops::tensors_in(*item))};
}

void Slots::add_slots(const ops::Value& value, int node, Dims& path, SlotIds& ids) {
  if (const auto* tensor = value.get_if<ops::Val>()) {
    ids.push_back(count());
    slots_.push_back({node, path, *tensor});
  } else if (const auto* list = value.get_if<ops::Value::List>()) {
    for (path.push_back(0); path.back() < std::ssize(*list); ++path.back()) {
      add_slots((*list)[path.back()], node, path, ids);
    }
    path.pop_back();
  }
}

}  // namespace weft::autodiff
