#include "call_groups.h"

#include <c10/util/ScopeExit.h>

#include "devices/devices.h"
#include "registration.h"
#include "session.h"

namespace weft::shim {
namespace {

// Each call is compared with all that wait.
constexpr size_t kMostGroupedCalls = 128;

struct TouchedBytes {
  const char* begin;
  const char* end;
  bool is_written = false;

  bool conflicts(const TouchedBytes& other) const {
    return (is_written || other.is_written) && begin < other.end && other.begin < end;
  }
};

struct CallGroup {
  int device = 0;
  std::vector<std::shared_ptr<const Graph>> graphs;
  std::vector<RunValue> inputs;
  std::vector<TouchedBytes> touched;
  c10::Stack arguments;  // which own the inputs' memory
};

thread_local CallGroup* open_group = nullptr;

// PyTorch has no negative strides.
TouchedBytes bytes_of_input(const Tensor& tensor) {
  int64_t last = 0;
  for (size_t d = 0; d < tensor.sizes().size(); ++d) last += (tensor.sizes()[d] - 1) * tensor.strides()[d];
  const auto* const begin = static_cast<const char*>(tensor.data);
  return {begin, begin + (last + 1) * size_of(tensor.dtype)};
}

// One for each input. Nothing if the call might be refused, since a group has no fall-back.
std::optional<std::vector<TouchedBytes>> bytes_touched(const Graph& graph, const std::vector<RunValue>& inputs) {
  std::vector<TouchedBytes> touched(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto* const tensor = std::get_if<Tensor>(&inputs[i]);
    if (tensor == nullptr) continue;
    if (compute_type(tensor->dtype) != DType::F32 || element_count(tensor->sizes()) == 0) return std::nullopt;
    touched[i] = bytes_of_input(*tensor);
  }
  for (const GraphOutput& output : graph.outputs()) {
    if (!output.overwrites_input || !output.writes_directly) return std::nullopt;
    touched[*output.overwrites_input].is_written = true;
  }
  return touched;
}

void shift_nodes(GraphArg::List& arguments, int by) {
  for (GraphArg& argument : arguments) {
    if (auto* const node = std::get_if<NodeRef>(&argument.value)) node->node += by;
    if (auto* const list = std::get_if<GraphArg::List>(&argument.value)) shift_nodes(*list, by);
  }
}

void append_graph(Graph& whole, const Graph& part) {
  const auto first_node = static_cast<int>(whole.nodes().size());
  const auto first_input = static_cast<int>(whole.inputs().size());
  auto input = part.inputs().begin();
  for (GraphNode node : part.nodes()) {
    shift_nodes(node.args, first_node);
    node.op.empty() ? whole.add_input((input++)->kind) : whole.add_node(std::move(node.op), std::move(node.args));
  }
  for (GraphOutput output : part.outputs()) {
    output.value.node += first_node;
    output.overwrites_input.value() += first_input;
    whole.add_output(std::move(output));
  }
}

void run_composite_in_group(const c10::OperatorHandle& op, c10::Stack* stack) {
  with_calls_grouped([&] { op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack); });
}

}  // namespace

void with_calls_grouped(const std::function<void()>& work) {
  if (open_group != nullptr) return work();
  CallGroup group;
  open_group = &group;
  const auto close = c10::make_scope_exit([] { open_group = nullptr; });
  try {
    work();
  } catch (...) {
    run_grouped_calls();  // as one by one, the calls before a bad one take effect
    throw;
  }
  run_grouped_calls();
}

bool join_group(const PreparedCall& call, Signature& signature, std::span<const c10::IValue> arguments) {
  if (open_group == nullptr || offered_devices()[signature.device()]->is_host() || signature.has_uploads() ||
      signature.form().op->traits.has(Trait::Random)) {
    return false;
  }
  const auto touched = bytes_touched(*call.graph, signature.inputs());
  if (!touched) return false;
  CallGroup& group = *open_group;
  if (group.device != signature.device() || group.graphs.size() == kMostGroupedCalls ||
      std::ranges::find_first_of(*touched, group.touched, &TouchedBytes::conflicts) != touched->end()) {
    run_grouped_calls();
  }
  group.device = signature.device();
  group.graphs.push_back(call.graph);
  std::ranges::move(signature.inputs(), std::back_inserter(group.inputs));
  group.touched.insert(group.touched.end(), touched->begin(), touched->end());
  group.arguments.insert(group.arguments.end(), arguments.begin(), arguments.end());
  return true;
}

void run_grouped_calls() {
  if (open_group == nullptr || open_group->graphs.empty()) return;
  CallGroup group = std::exchange(*open_group, {});
  const auto whole = std::make_shared<Graph>();
  for (const auto& graph : group.graphs) append_graph(*whole, *graph);
  with_pytorch_errors([&] { run(device_for_op(group.device), whole, std::move(group.inputs)); });
}

void register_call_groups(torch::Library& aten) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("aten::_foreach_") || !name.name.ends_with('_')) continue;
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !op->hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd)) continue;
    aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_composite_in_group>());
  }
}

}  // namespace weft::shim
