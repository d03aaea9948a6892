#include "passes/decompose.h"

#include <algorithm>

#include "ops/gradients/internal_ops.h"
#include "passes/binder.h"

namespace weft {
namespace {

// What a backward graph reads is found for one example of its sizes. An op may read more at others.
void refuse_unsaved_reads(const BoundGraph& bound) {
  std::vector<bool> is_read(bound.program.value_count());
  for (const auto& output : bound.outputs) {
    if (const auto* value = std::get_if<ValueId>(&output)) is_read[*value] = true;
  }
  const std::vector<Node>& nodes = bound.program.nodes();
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (std::ranges::none_of(node->outputs, [&](ValueId output) { return is_read[output]; })) continue;
    for (const ValueId input : node->inputs) is_read[input] = true;
    if (const auto* input = node->as<prim::Input>(); input != nullptr && *input == ops::kUnsavedInput) {
      fail(ErrorKind::Unsupported, "at these sizes the gradients read a ", bound.program.type(node->outputs[0]),
           " that was not saved; differentiate the graph with an example of these sizes");
    }
  }
}

}  // namespace

BoundGraph decompose(const Graph& graph, std::span<const InputBinding> inputs, bool prefers_routines) {
  Binder binder(graph, inputs, prefers_routines);
  BoundGraph bound;
  for (const GraphOutput& output : graph.outputs()) {
    const ops::Value& result = binder.result(output.value);
    if (const auto* tensor = result.get_if<ops::Val>()) {
      bound.outputs.emplace_back(std::in_place_type<ValueId>, tensor->id());
    } else if (const auto* scalar = result.get_if<Scalar>()) {
      bound.outputs.emplace_back(*scalar);
    } else {
      throw Error(ErrorKind::Value,
                  text(graph.nodes()[output.value.node].op, ": got ", describe(result),
                       " as an output of the graph, expected a tensor or a number"),
                  output.value.node);
    }
  }
  bound.program = std::move(binder).take_program();
  refuse_unsaved_reads(bound);
  return bound;
}

}  // namespace weft
