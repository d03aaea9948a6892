#include "api/derivative.h"

#include <algorithm>

#include "api/aliasing.h"
#include "api/trace.h"
#include "devices/transfer.h"
#include "runtime/plan_cache.h"
#include "weft/grad.h"

namespace weft::v1::detail {
namespace {

Graph without_outputs(const Graph& graph) {
  Graph copy;
  for (const GraphNode& node : graph.nodes()) {
    node.op.empty() ? copy.add_input(graph.inputs()[copy.inputs().size()].kind) : copy.add_node(node.op, node.args);
  }
  return copy;
}

// Keeps the first `wanted` outputs and those that are saved, and points `saved` at their new places.
Graph with_needed_outputs(const Graph& graph, size_t wanted, std::vector<SavedValue>& saved) {
  Graph needed = without_outputs(graph);
  std::unordered_map<int, int> output_of_node;
  const auto add = [&](const GraphOutput& output) {
    if (!output.overwrites_input) output_of_node.emplace(output.value.node, static_cast<int>(needed.outputs().size()));
    needed.add_output(output);
  };
  for (const GraphOutput& output : std::span(graph.outputs()).first(wanted)) add(output);
  for (SavedValue& value : saved) {
    if (value.from != SavedValue::From::Output) continue;
    const GraphOutput& output = graph.outputs()[value.index];
    if (!output_of_node.contains(output.value.node)) add(output);
    value.index = output_of_node.at(output.value.node);
  }
  return needed;
}

weft::Tensor copied(const weft::Device& device, const weft::Tensor& tensor, const Layout& layout) {
  weft::Tensor copy = device.empty(tensor.dtype, layout);
  transfer(device, copy, device, tensor, current_threads().get());
  return copy;
}

// Strides that are never taken count as zero, as they do in a plan's key.
void append_strides(const Layout& layout, Dims& strides) {
  const bool is_empty = std::ranges::count(layout.sizes, 0) > 0;
  for (size_t axis = 0; axis < layout.sizes.size(); ++axis) {
    strides.push_back(is_empty || layout.sizes[axis] == 1 ? 0 : layout.strides[axis]);
  }
}

}  // namespace

Derivative::Derivative(Trace& trace, RecordedCall& recording, Structure outputs, std::span<const Tensor> results,
                       std::vector<GradientRequest> targets)
    : device_(recording.device), outputs_(std::move(outputs)), targets_(std::move(targets)) {
  // A result may be a view of an input or of another output, so each gets an output of its own just for the split.
  std::vector<int> seeded;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined() || !is_inexact(results[i].dtype())) continue;
    differentiable_.push_back(i);
    seeded.push_back(static_cast<int>(trace.graph().graph().outputs().size()));
    trace.graph().add_output({trace.read(results[i], "vjp")});
  }
  std::vector<int> inputs;
  for (const GradientRequest& target : targets_) {
    gradient_of_.push_back(std::find(inputs.begin(), inputs.end(), target.input) - inputs.begin());
    if (gradient_of_.back() == inputs.size()) inputs.push_back(target.input);
  }

  const SplitGraph& split = split_.emplace(trace.graph(), seeded, inputs);
  saved_ = split.saved();
  recording.graph = interned(with_needed_outputs(split.forward(), recording.graph->outputs().size(), saved_));
  for (const SavedValue& value : saved_) {
    needs_copy_.push_back(value.from == SavedValue::From::Input && trace.is_changed(value.index));
  }
}

std::vector<GraphValue> Derivative::forward(const RecordedCall& recording, const Bindings& bindings,
                                            Saved& saved) const {
  saved.values.resize(saved_.size());
  const auto keep = [&](size_t i, const TensorData& data) {
    saved.watched.push_back({i, data.writes, data.writes->guard(data.base)});
    saved.values[i] = data.writes->read(saved.watched.back().guarded);
  };
  for (size_t i = 0; i < saved_.size(); ++i) {
    if (saved_[i].from != SavedValue::From::Input) continue;
    const RecordedCall::Input& input = recording.inputs[saved_[i].index];
    if (input.is_number) {
      saved.values[i] = bindings.numbers[input.binding];
      continue;
    }
    const TensorData& data = Internals::impl(bindings.tensors[input.binding])->data;
    const weft::Tensor& base = data.base;
    if (!saved_[i].is_read) {
      saved.values[i] = stand_in(base);
    } else if (needs_copy_[i]) {
      saved.values[i] = copied(*device_, base, Layout::dense(base.sizes(), order_of(base.layout)));
    } else {
      keep(i, data);
    }
  }

  std::vector<GraphValue> outputs = recording.run(bindings);
  for (size_t i = 0; i < saved_.size(); ++i) {
    if (saved_[i].from == SavedValue::From::Output) {
      const GraphValue& output = outputs[saved_[i].index];
      if (const auto* number = std::get_if<Scalar>(&output)) saved.values[i] = *number;
      if (const auto* tensor = std::get_if<Tensor>(&output)) keep(i, Internals::impl(*tensor)->data);
    }
  }
  for (Saved::Watched& watched : saved.watched) watched.count = *watched.writes;
  return outputs;
}

std::shared_ptr<const Graph> Derivative::graph_for(const std::vector<bool>& has_tangent) const {
  const std::scoped_lock lock(mutex_);
  if (const auto known = graphs_.find(has_tangent); known != graphs_.end()) return known->second;
  BackwardGraph backward = split_->backward(has_tangent);  // NOLINT(bugprone-unchecked-optional-access): always set
  for (size_t i = 0; i < targets_.size(); ++i) {
    const TensorType& type = targets_[i].type;
    const std::optional<NodeRef> gradient = backward.gradients[gradient_of_[i]];
    backward.graph.add_output(
        {gradient ? *gradient : backward.graph.add_node("zeros", {integers(type.sizes), {type.dtype}}),
         targets_[i].order});
  }
  constexpr size_t kMostGraphs = 16;
  if (graphs_.size() == kMostGraphs) graphs_.erase(graphs_.begin());
  return graphs_[has_tangent] = interned(backward.graph);
}

void Derivative::expect_tangents_like(std::span<const Tensor> results, const Saved& saved, bool plan_now) const {
  std::vector<RunValue> inputs;
  {
    const std::scoped_lock lock(mutex_);
    if (expected_.size() == differentiable_.size()) return;
    inputs = saved.values;
    for (const size_t index : differentiable_) {
      const TensorData& data = Internals::impl(results[index])->data;
      expected_.push_back(data.views.empty() ? Layout::dense(data.sizes(), order_of(data.base.layout))
                                             : Layout::contiguous(data.sizes()));
      inputs.emplace_back(weft::Tensor{data.base.dtype, expected_.back(), data.base.data});
    }
  }
  if (!plan_now || targets_.empty()) return;
  PlanCache::shared().find_or_build(
      {*device_, graph_for(std::vector<bool>(differentiable_.size(), true)), inputs, current_threads()->count()});
}

bool Derivative::admit(Dims strides) const {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(other_strides_, strides) > 0) return true;
  if (other_strides_.size() == kMostTangentLayouts) return false;
  other_strides_.push_back(std::move(strides));
  return true;
}

std::vector<Tensor> Derivative::backward(const Saved& saved, std::span<const Tensor> tangents) const {
  std::vector<RunValue> inputs;
  inputs.reserve(saved.values.size() + differentiable_.size());
  inputs = saved.values;
  for (const auto& [value, writes, guarded, count] : saved.watched) {
    if (writes->may_miss()) inputs[value] = writes->read(guarded);
    if (*writes == count) continue;
    const auto& tensor = std::get<weft::Tensor>(inputs[value]);
    fail(ErrorKind::Value, "pullback: it needs a ", TensorType{tensor.dtype, tensor.sizes()},
         " whose memory has been written since the forward pass; write to a clone(), or call the pullback first");
  }

  std::vector<bool> has_tangent;
  std::vector<std::pair<size_t, const Layout*>> unexpected;  // inputs, and how they were expected to lie
  Dims strides;
  for (size_t i = 0; i < differentiable_.size(); ++i) {
    const Tensor& tangent = tangents[differentiable_[i]];
    const Layout& expected = expected_[i];
    has_tangent.push_back(tangent.defined());
    if (!tangent.defined()) {
      append_strides(expected, strides);
      continue;
    }
    const TensorData& data = memory_of(tangent, "pullback");
    if (data.device != device_) {
      fail(ErrorKind::Value, "pullback: got a ", data.type(), " on ", data.device->name(), ", expected it on ",
           device_->name());
    }
    if (!data.views.empty()) count_layout_copies(1);
    inputs.emplace_back(data.views.empty() ? data.base : memory_of(tangent.clone(order_of(expected)), "pullback").base);
    const Layout& given = std::get<weft::Tensor>(inputs.back()).layout;
    append_strides(given, strides);
    if (!lies_as(given, expected)) unexpected.emplace_back(inputs.size() - 1, &expected);
  }
  if (!unexpected.empty() && !admit(std::move(strides))) {
    for (const auto& [input, layout] : unexpected)
      inputs[input] = copied(*device_, std::get<weft::Tensor>(inputs[input]), *layout);
    count_layout_copies(std::ssize(unexpected));
  }

  std::vector<Tensor> gradients;
  gradients.reserve(targets_.size());
  for (const GraphValue& value : run_graph(*device_, graph_for(has_tangent), std::move(inputs), {.is_random = false})) {
    gradients.push_back(std::get<Tensor>(value));
  }
  return gradients;
}

}  // namespace weft::v1::detail
