#include "api/graph_call.h"

#include <algorithm>

#include "api/trace.h"
#include "autodiff/slots.h"

namespace weft::v1::detail {
namespace {

// Adds the graph to the trace. Its integer outputs go to `numbers`, and leave undefined tensors in their places.
std::vector<Tensor> inline_graph(Trace& trace, std::string_view name, const Graph& graph,
                                 std::span<const GraphValue> inputs, std::vector<std::optional<Scalar>>& numbers) {
  GraphArg::List nodes(graph.nodes().size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const GraphInput& input = graph.inputs()[i];
    if (const auto* number = std::get_if<Scalar>(&inputs[i])) {
      nodes[input.node] = input.kind == InputKind::Size ? GraphArg{*number} : trace.read(*number);
    } else {
      nodes[input.node] = {trace.read(std::get<Tensor>(inputs[i]), name)};
    }
  }
  for (size_t n = 0; n < nodes.size(); ++n) {
    const GraphNode& node = graph.nodes()[n];
    if (node.op.empty()) continue;
    const auto in_trace = [&](NodeRef arg) { return nodes[arg.node]; };
    nodes[n] = {trace.add(node.op, autodiff::with_refs_replaced(node.args, in_trace))};
  }

  std::vector<Tensor> results;
  for (const GraphOutput& output : graph.outputs()) {
    const auto* node = nodes[output.value.node].get_if<NodeRef>();
    const NodeType type =
        node != nullptr ? trace.graph().type(*node) : NodeType{*nodes[output.value.node].get_if<Scalar>()};
    const auto* number = type.get_if<Scalar>();
    const auto* tensor = type.get_if<TensorType>();
    check(number != nullptr || tensor != nullptr, name, ": got an output that is neither a tensor nor a number");
    numbers.push_back(number != nullptr ? std::optional(*number) : std::nullopt);
    results.push_back(tensor != nullptr && !output.overwrites_input ? trace.tensor(*node, output.order) : Tensor());
    if (tensor == nullptr || !output.overwrites_input) continue;
    const auto& target = std::get<Tensor>(inputs[*output.overwrites_input]);
    const TensorType expected = data_of(target, name).type();
    check(*tensor == expected, name, ": got a ", *tensor, " to write, expected a ", expected);
    trace.write(target, *node, name);
  }
  return results;
}

// Whether the engine can take the tensors as they are.
bool can_run_directly(std::string_view name, const weft::Device& device, const Graph& graph,
                      std::span<const GraphValue> inputs) {
  const auto is_plain = [&](const GraphValue& input) {
    const auto* tensor = std::get_if<Tensor>(&input);
    return tensor == nullptr || (memory_of(*tensor, name).views.empty() && memory_of(*tensor, name).device == &device);
  };
  const auto is_shared = [&](const GraphOutput& output) {
    if (!output.writes_directly) return false;
    const auto storage_of = [&](const GraphValue& input) {
      const auto* tensor = std::get_if<Tensor>(&input);
      return tensor != nullptr ? data_of(*tensor, name).base.storage.get() : nullptr;
    };
    return std::ranges::count(inputs, storage_of(inputs[output.overwrites_input.value()]), storage_of) > 1;
  };
  return Trace::current() == nullptr && std::ranges::all_of(inputs, is_plain) &&
         std::ranges::none_of(graph.outputs(), is_shared) &&
         std::ranges::none_of(graph.outputs(), [&](const GraphOutput& output) {
           return output.overwrites_input &&
                  data_of(std::get<Tensor>(inputs[*output.overwrites_input]), name).read_only;
         });
}

}  // namespace

std::vector<GraphValue> call_graph(std::string_view name, const Device& device,
                                   const std::shared_ptr<const Graph>& graph, std::span<const GraphValue> inputs,
                                   const GraphCallOptions& options) {
  check(inputs.size() == graph->inputs().size(), name, ": got ", inputs.size(), " inputs, expected ",
        graph->inputs().size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const InputKind kind = graph->inputs()[i].kind;
    const bool is_tensor = kind == InputKind::Tensor || kind == InputKind::FrozenTensor;
    check(std::holds_alternative<Tensor>(inputs[i]) == is_tensor, name, ": expected a ",
          is_tensor ? "tensor" : "number", " as input ", i);
  }

  const weft::Device& engine = Internals::engine(device);
  if (can_run_directly(name, engine, *graph, inputs)) {
    std::vector<RunValue> values;
    values.reserve(inputs.size());
    for (const GraphValue& input : inputs) {
      const auto* tensor = std::get_if<Tensor>(&input);
      values.push_back(tensor != nullptr ? RunValue(data_of(*tensor, name).base) : std::get<Scalar>(input));
    }
    for (const GraphOutput& output : graph->outputs()) {
      if (output.overwrites_input) ++*data_of(std::get<Tensor>(inputs[*output.overwrites_input]), name).writes;
    }
    return run_graph(engine, graph, std::move(values), options);
  }

  std::vector<std::optional<Scalar>> numbers;
  const std::vector<Tensor> tensors = evaluate([&](Trace& trace) {
    trace.use_device(engine, name);
    return inline_graph(trace, name, *graph, inputs, numbers);
  });
  std::vector<GraphValue> outputs;
  for (size_t i = 0; i < tensors.size(); ++i) outputs.push_back(numbers[i] ? GraphValue(*numbers[i]) : tensors[i]);
  return outputs;
}

}  // namespace weft::v1::detail
