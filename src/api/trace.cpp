#include "api/trace.h"

#include <algorithm>

#include "api/aliasing.h"
#include "devices/devices.h"
#include "passes/binder.h"

namespace weft::v1::detail {
namespace {

thread_local Trace* open_trace = nullptr;
std::atomic<uint64_t> traces_made{0};

TensorData as_value_of(const TensorData& data, uint64_t trace, int root) {
  return {data.device, {data.base.dtype, {data.base.sizes()}}, data.views, {}, data.read_only, trace, root};
}

void collect_types(const TypedGraph& graph, const GraphArg::List& args, std::vector<TensorType>& types) {
  for (const GraphArg& arg : args) {
    if (const auto* list = arg.get_if<GraphArg::List>()) collect_types(graph, *list, types);
    const auto* node = arg.get_if<NodeRef>();
    if (node == nullptr || graph.is_run_time_number(*node)) continue;
    const NodeType type = graph.type(*node);
    if (const auto* tensor = type.get_if<TensorType>()) types.push_back(*tensor);
  }
}

}  // namespace

void raise_with_operands(const Error& error, std::span<const TensorType> operands) {
  std::string listed;
  for (const TensorType& type : operands) listed += text(listed.empty() ? " (called on " : ", ", type);
  fail(error.kind(), error.what(), listed, listed.empty() ? "" : ")");
}

Trace::Open::Open(Trace& trace) { open_trace = &trace; }

Trace::Open::~Open() { open_trace = nullptr; }

Trace::Trace(Use use) : use_(use), id_(++traces_made) {}

Trace* Trace::current() { return open_trace; }

void Trace::use_device(const weft::Device& device, std::string_view op) {
  if (device_ != nullptr && device_ != &device) {
    fail(ErrorKind::Value, op, ": got tensors on ", device_->name(), " and on ", device.name(),
         ", expected an op or a traced function to use one device");
  }
  device_ = &device;
}

const weft::Tensor& Trace::memory(int root) const {
  return Internals::impl(bindings_.tensors[roots_[root].bindings[0]])->data.base;
}

int Trace::bind(const Tensor& tensor, std::string_view op) {
  const TensorData& data = memory_of(tensor, op);
  use_device(*data.device, op);
  const int binding = static_cast<int>(bindings_.tensors.size());
  bindings_.tensors.push_back(tensor);
  const Extent extent = extent_of(data.base);
  for (const int root : input_roots_) {
    if (root >= 0 && roots_[root].extent.overlaps(extent) && memory(root).data == data.base.data &&
        memory(root).dtype == data.base.dtype && memory(root).layout == data.base.layout) {
      roots_[root].bindings.push_back(binding);
      return root;
    }
  }
  const NodeRef node = graph_.add_input(InputKind::Tensor, TensorType{data.base.dtype, data.base.sizes()});
  input_roots_.push_back(static_cast<int>(roots_.size()));
  roots_.push_back({node, {}, {binding}, static_cast<int>(inputs_.size()), extent});
  inputs_.push_back({false, binding});
  return input_roots_.back();
}

int Trace::root_of(const Tensor& tensor, std::string_view op) {
  const TensorData& data = data_of(tensor, op);
  if (data.trace == id_) return data.root;
  const Internals::Impl* const impl = Internals::impl(tensor).get();
  if (const auto known = captured_roots_.find(impl); known != captured_roots_.end()) return known->second;
  const int root = bind(tensor, op);
  captured_roots_.emplace(impl, root);
  return root;
}

void Trace::bind_argument(Tensor& tensor, std::string_view op) {
  if (!tensor.defined()) return;
  const int root = bind(tensor, op);
  Internals::point(tensor, Internals::impl(make_tensor(as_value_of(data_of(tensor, op), id_, root))));
}

TensorData Trace::traced(const Tensor& tensor, std::string_view op) {
  const int root = root_of(tensor, op);
  return as_value_of(data_of(tensor, op), id_, root);
}

NodeRef Trace::add_number(Scalar number) {
  inputs_.push_back({true, static_cast<int>(bindings_.numbers.size())});
  input_roots_.push_back(-1);
  bindings_.numbers.push_back(number);
  return graph_.add_input(InputKind::Number, TensorType{number.dtype(), {}});
}

void Trace::bind_argument(Number& number) { Internals::stand_for(number, id_, add_number(Internals::scalar(number))); }

GraphArg Trace::read(Scalar number) { return use_ == Use::Once ? GraphArg{add_number(number)} : GraphArg{number}; }

GraphArg Trace::read(const Number& number, std::string_view op) {
  if (Internals::trace(number) == 0) return read(Internals::scalar(number));
  check(Internals::trace(number) == id_, op, ": got a Number that is an argument of another traced function");
  return {Internals::node(number)};
}

NodeRef Trace::value_of(int index) {
  Root& root = roots_[index];
  for (; root.input >= 0 && root.writes_seen < writes_.size(); ++root.writes_seen) {
    const Write& write = writes_[root.writes_seen];
    if (!roots_[write.root].extent.overlaps(root.extent)) continue;
    root.value = after_overlapping_write(graph_, memory(index), root.value, memory(write.root), write.value);
  }
  return root.value;
}

NodeRef Trace::apply(NodeRef value, const View& view) {
  GraphArg::List args{{value}};
  args.insert(args.end(), view.args.begin(), view.args.end());
  return graph_.add_node(view.op, std::move(args));
}

NodeRef Trace::read(const Tensor& tensor, std::string_view op) {
  NodeRef value = value_of(root_of(tensor, op));
  for (const View& view : data_of(tensor, op).views) value = apply(value, view);
  return value;
}

void Trace::store(int index, std::span<const View> views, NodeRef value) {
  std::vector<NodeRef> sources{value_of(index)};
  for (size_t i = 0; i + 1 < views.size(); ++i) {
    // The elements that are not written keep their gradient, whatever view the others are written through.
    sources.push_back(views[i].op == "detach" ? sources[i] : apply(sources[i], views[i]));
  }
  for (size_t i = views.size(); i-- > 0;) value = write_through(graph_, sources[i], views[i], value);
  Root& root = roots_[index];
  root.value = value;
  // A root that repeats elements is only ever marked, and each of its elements then counts as one of its own.
  if (root.input < 0 || may_overlap_itself(memory(index).layout)) return;
  writes_.push_back({index, value});
  root.writes_seen = writes_.size();
}

void Trace::write(const Tensor& tensor, NodeRef value, std::string_view op) {
  const TensorData& data = data_of(tensor, op);
  check(!data.read_only, op, ": got a ", data.type(),
        " that repeats elements or lies in constant memory, expected one that can be written");
  if (element_count(data.sizes()) == 0) return;
  const int root = root_of(tensor, op);
  store(root, data.views, value);
  roots_[root].written = true;
}

void Trace::store_unchanged(const Tensor& tensor, NodeRef value, std::string_view op) {
  const TensorData& data = data_of(tensor, op);
  if (element_count(data.sizes()) == 0) return;
  for (const View& view : data.views) {
    if (element_count(view.sizes) <= element_count(view.source_sizes)) continue;
    fail(ErrorKind::Unsupported, op, ": cannot differentiate with respect to a ", data.type(),
         " that was expanded from sizes ", view.source_sizes, "; use its clone()");
  }
  store(root_of(tensor, op), data.views, value);
}

NodeRef Trace::mark(const Tensor& tensor, std::string_view op) {
  const NodeRef node = add("alias", {{read(tensor, op)}});
  store_unchanged(tensor, node, op);
  return node;
}

int Trace::mark_input(const Tensor& tensor, std::string_view op) {
  const NodeRef value = read(tensor, op);
  if (const int input = roots_[root_of(tensor, op)].input; value.node == graph_.graph().inputs()[input].node) {
    store_unchanged(tensor, value, op);
    return input;
  }
  // It is a part of an input, or overlaps one that is marked. Its gradient is that of a zero that is added to it.
  const TensorType type = data_of(tensor, op).type();
  weft::Tensor zero = device_->empty(type.dtype, {});
  const int64_t bits = 0;
  device_->upload(zero.data, &bits, size_of(type.dtype));
  zero.layout = {type.sizes, Dims(type.sizes.size())};
  const Root& root = roots_[bind(adopt(*device_, std::move(zero)), op)];
  const int input = root.input;
  store_unchanged(tensor, add("add.Tensor", {{value}, {root.value}, {Scalar(1)}}), op);
  return input;
}

std::optional<Dims> Trace::order_of(const Tensor& tensor) {
  const int root = root_of(tensor, "vjp");
  if (roots_[root].input < 0 || !data_of(tensor, "vjp").views.empty()) return std::nullopt;
  return weft::order_of(memory(root).layout);
}

bool Trace::is_changed(int input) const {
  return input_roots_[input] >= 0 && std::ranges::any_of(roots_, [&](const Root& root) {
           return root.written && root.extent.overlaps(roots_[input_roots_[input]].extent);
         });
}

NodeRef Trace::add(std::string_view op, const GraphArg::List& args) {
  try {
    return graph_.add_node(std::string(op), args);
  } catch (const Error& error) {
    std::vector<TensorType> operands;
    collect_types(graph_, args, operands);
    raise_with_operands(error, operands);
  }
}

Tensor Trace::tensor(NodeRef value, std::optional<Dims> order) {
  if (device_ == nullptr) device_ = &cpu_device();
  if (graph_.is_run_time_number(value)) value = add("alias", {{value}});
  const TensorType type = *graph_.type(value).get_if<TensorType>();
  roots_.push_back({value, std::move(order)});
  return make_tensor({.device = device_,
                      .base = {type.dtype, {type.sizes}},
                      .trace = id_,
                      .root = static_cast<int>(roots_.size()) - 1});
}

std::vector<Tensor> Trace::live_tensors() const {
  std::vector<Tensor> live;
  for (const std::weak_ptr<Internals::Impl>& made : made_) {
    if (std::shared_ptr<Internals::Impl> impl = made.lock()) Internals::point(live.emplace_back(), std::move(impl));
  }
  return live;
}

RecordedCall Trace::finish(std::span<const Tensor> results) {
  constexpr std::string_view kOp = "the result of a traced function";
  std::unordered_map<int, int> uses;
  for (const Tensor& result : results) {
    if (result.defined()) ++uses[root_of(result, kOp)];
  }

  RecordedCall recording;
  const auto add_output = [&](GraphOutput output) {
    graph_.add_output(std::move(output));
    return static_cast<int>(graph_.graph().outputs().size()) - 1;
  };
  std::unordered_map<int, int> root_outputs;
  for (const Tensor& tensor : results) {
    RecordedCall::Result& result = recording.results.emplace_back();
    if (!tensor.defined()) continue;
    const TensorData& data = data_of(tensor, kOp);
    const int index = root_of(tensor, kOp);
    const Root& root = roots_[index];
    if (root.input >= 0) {
      result = {.binding = root.bindings[0], .views = data.views, .read_only = data.read_only};
    } else if (uses[index] == 1 && !data.read_only && !root.order) {
      // Nobody can tell that it is a view, so the rest of its base need not be computed.
      result.output = add_output({read(tensor, kOp)});
    } else {
      if (!root_outputs.contains(index)) root_outputs[index] = add_output({root.value, root.order});
      result = {.output = root_outputs[index], .views = data.views, .read_only = data.read_only};
    }
  }

  for (const int index : input_roots_) {
    if (index < 0 || !roots_[index].written) continue;
    const Root& root = roots_[index];
    const bool is_alone = std::ranges::none_of(input_roots_, [&](int other) {
      return other >= 0 && other != index && roots_[other].extent.overlaps(root.extent);
    });
    add_output({.value = value_of(index), .overwrites_input = root.input, .writes_directly = is_alone});
    recording.written.insert(recording.written.end(), root.bindings.begin(), root.bindings.end());
  }

  recording.device = device_ != nullptr ? device_ : &cpu_device();
  recording.graph = interned(graph_.graph());
  recording.is_random = graph_.binder().program().is_random();
  recording.inputs = inputs_;
  return recording;
}

}  // namespace weft::v1::detail
