#include "graph/graph.h"

#include "core/error.h"

namespace weft {
namespace {

std::string describe(const GraphArg::List& list);

std::string describe(const GraphArg& arg) {
  if (const auto* scalar = arg.get_if<Scalar>()) return to_text(*scalar);
  if (const auto* string = arg.get_if<std::string>()) return text("'", *string, "'");
  if (const auto* dtype = arg.get_if<DType>()) return to_text(*dtype);
  if (const auto* ref = arg.get_if<NodeRef>()) return text("%", ref->node);
  if (const auto* list = arg.get_if<GraphArg::List>()) return text("[", describe(*list), "]");
  return "None";
}

std::string describe(const GraphArg::List& list) {
  std::string joined;
  for (const GraphArg& arg : list) joined += text(joined.empty() ? "" : ", ", describe(arg));
  return joined;
}

}  // namespace

NodeRef Graph::add_input(InputKind kind, std::optional<int> name) {
  const NodeRef ref = add_node("", {});
  inputs_.push_back({ref.node, kind, name});
  return ref;
}

NodeRef Graph::add_node(std::string op, std::vector<GraphArg> args) {
  for (const GraphArg& arg : args) absorb(arg);
  hash_ = mix_hash(hash_, std::hash<std::string>{}(op));
  bytes_ += static_cast<int64_t>(sizeof(GraphNode) + op.size());
  nodes_.push_back({std::move(op), std::move(args)});
  return {static_cast<int>(nodes_.size()) - 1};
}

void Graph::add_output(GraphOutput output) {
  absorb({output.value});
  if (const std::optional<int> input = output.overwrites_input) {
    check(*input >= 0 && *input < std::ssize(inputs_) && inputs_[*input].kind == InputKind::Tensor,
          "an output overwrites input ", *input, ", expected a tensor input that is not frozen");
  }
  outputs_.push_back(std::move(output));
}

void Graph::absorb(const GraphArg& arg) {
  bytes_ += sizeof(GraphArg);
  if (const auto* ref = arg.get_if<NodeRef>()) {
    check(ref->node >= 0 && ref->node < std::ssize(nodes_), "got a reference to node ", ref->node,
          ", expected one of the graph's ", nodes_.size(), " nodes");
    hash_ = mix_hash(hash_, ref->node);
  } else if (const auto* scalar = arg.get_if<Scalar>()) {
    hash_ = mix_hash(hash_, scalar->bits());
  } else if (const auto* list = arg.get_if<GraphArg::List>()) {
    for (const GraphArg& item : *list) absorb(item);
  }
}

std::string to_text(const Graph& graph) {
  std::string lines;
  for (size_t n = 0; n < graph.nodes().size(); ++n) {
    const GraphNode& node = graph.nodes()[n];
    lines += text("%", n, " = ", node.op.empty() ? "input" : node.op, "(", describe(node.args), ")\n");
  }
  GraphArg::List outputs;
  for (const GraphOutput& output : graph.outputs()) outputs.push_back({output.value});
  return text(lines, "return ", describe(outputs), "\n");
}

}  // namespace weft
