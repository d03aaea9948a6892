#include "serialize/stages.h"

#include <set>

#include "autodiff/slots.h"
#include "core/error.h"

namespace weft::serialize {
namespace {

std::vector<int> operands_of(const GraphNode& node) {
  std::vector<int> found;
  autodiff::with_refs_replaced(node.args, [&](NodeRef ref) {
    found.push_back(ref.node);
    return GraphArg{};
  });
  return found;
}

}  // namespace

std::vector<Stage> stages_of(const Graph& graph, int first_weight) {
  const std::vector<GraphNode>& nodes = graph.nodes();
  const auto first_op = static_cast<int>(graph.inputs().size());
  // Ops stay in their order, so that values die as they did. A list is taken apart where it is made.
  std::vector<int> stage_of(nodes.size(), -1);
  std::vector<std::set<int>> reads(1);
  std::vector<std::set<int>> writes(1);
  std::vector<Stage> stages(1);
  const auto note_read = [&](int stage, int node) {
    if (stage_of[node] == stage || (node >= first_weight && node < first_op)) return;
    reads[stage].insert(node);
    if (node >= first_op && nodes[node].op != kItem) writes[stage_of[node]].insert(node);
  };
  for (int i = 0; i < first_weight; ++i) reads[0].insert(i);
  for (int n = first_op; n < std::ssize(nodes); ++n) {
    const std::vector<int> operands = operands_of(nodes[n]);
    const bool is_item = nodes[n].op == kItem;
    const bool is_part = nodes[n].op == "getitem" && operands.size() == 1 && stage_of[operands[0]] >= 0;
    const int stage = is_part ? stage_of[operands[0]] : static_cast<int>(stages.size()) - 1;
    for (const int operand : operands) note_read(stage, operand);
    if (!is_item) {
      stage_of[n] = stage;
      continue;
    }
    check(operands.size() == 1 && nodes[n].args.size() == 1, kItem, ": expected one tensor");
    writes[stage].insert(operands[0]);
    stages.back().item = n;
    stages.back().item_source = operands[0];
    stages.emplace_back();
    reads.emplace_back();
    writes.emplace_back();
  }
  for (const GraphOutput& output : graph.outputs()) note_read(static_cast<int>(stages.size()) - 1, output.value.node);

  std::vector<NodeRef> refs(nodes.size());
  for (int s = 0; s < std::ssize(stages); ++s) {
    Stage& stage = stages[s];
    stage.reads.assign(reads[s].begin(), reads[s].end());
    stage.writes.assign(writes[s].begin(), writes[s].end());
    for (const int node : stage.reads) refs[node] = stage.graph.add_input(InputKind::Tensor);
    for (int weight = first_weight; weight < first_op; ++weight)
      refs[weight] = stage.graph.add_input(InputKind::Tensor);
    for (int n = first_op; n < std::ssize(nodes); ++n) {
      if (stage_of[n] != s) continue;
      refs[n] = stage.graph.add_node(nodes[n].op, autodiff::with_refs_replaced(nodes[n].args, [&](NodeRef ref) {
                                       return GraphArg{refs[ref.node]};
                                     }));
    }
    for (const int node : stage.writes) stage.graph.add_output({refs[node]});
  }
  for (const GraphOutput& output : graph.outputs()) stages.back().graph.add_output({refs[output.value.node]});
  return stages;
}

}  // namespace weft::serialize
