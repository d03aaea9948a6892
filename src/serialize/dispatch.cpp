#include "serialize/dispatch.h"

#include <algorithm>

#include "core/error.h"
#include "passes/decompose.h"

namespace weft::serialize {
namespace {

constexpr size_t kMostChoices = 4096;
constexpr int64_t kLargeState = int64_t{64} << 10;

bool holds(const Condition& condition, const Dims& sizes) {
  std::vector<InputBinding> bindings;
  for (const int64_t size : sizes) bindings.emplace_back(Scalar(size));
  try {
    const BoundGraph bound = decompose(condition.graph, bindings);
    const auto* result = std::get_if<Scalar>(&bound.outputs[0]);
    return result != nullptr && *result == Scalar(true);
  } catch (const Error&) {
    return false;  // it divides by zero or overflows at these sizes
  }
}

}  // namespace

std::string type_text(const Input& input) {
  std::string sizes;
  for (const Size& size : input.sizes) {
    sizes += std::visit([&](const auto& each) { return text(sizes.empty() ? "" : ", ", each); }, size);
  }
  return text(input.dtype, "[", sizes, "]");
}

Dispatch::Dispatch(const Model& model, int64_t most_work)
    : definition_(model.definition), frozen_(model.weights.size(), true), most_work_(most_work) {
  for (const Weight& weight : model.weights) weights_.push_back({weight.tensor.dtype, weight.tensor.sizes()});
  for (const Variant& variant : definition_->inference) {
    for (const int weight : variant.updates) frozen_[weight] = false;
  }
  for (const std::vector<Variant>* mode : {&definition_->inference, &definition_->training}) {
    for (const Variant& variant : *mode)
      stages_[&variant] = stages_of(variant.graph, static_cast<int>(definition_->inputs.size()));
  }
}

Choice Dispatch::choose(std::span<const TensorType> inputs, bool training) const {
  const std::pair<const void*, Dims> key(training ? &definition_->training : &definition_->inference,
                                         axis_sizes(inputs));
  const std::scoped_lock lock(mutex_);
  if (const auto known = choices_.find(key); known != choices_.end()) return known->second;
  const Variant& variant = variant_for(key.second, training);
  return remember(key, prepare(variant, stages_.at(&variant)[0],
                               std::vector<InputBinding>(inputs.begin(), inputs.end()), training));
}

void Dispatch::check_item(const InputBinding& source) {
  const auto* type = std::get_if<TensorType>(&source);
  check(type != nullptr && type->dtype == DType::I64 && type->sizes.empty(), kItem, ": expected a 0-dim int64 tensor");
}

Choice Dispatch::choose_stage(const Variant& variant, const Stage& stage, std::span<const InputBinding> inputs,
                              bool training) const {
  std::pair<const void*, Dims> key(&stage, {});
  for (const InputBinding& input : inputs) {
    if (const auto* type = std::get_if<TensorType>(&input)) {
      key.second.insert(key.second.end(), {std::ssize(type->sizes), static_cast<int64_t>(type->dtype)});
      key.second.insert(key.second.end(), type->sizes.begin(), type->sizes.end());
    } else {
      key.second.insert(key.second.end(),
                        {-1, static_cast<int64_t>(std::get<Scalar>(input).dtype()), std::get<Scalar>(input).bits()});
    }
  }
  const std::scoped_lock lock(mutex_);
  const auto known = choices_.find(key);
  return known != choices_.end() ? known->second : remember(key, prepare(variant, stage, inputs, training));
}

Choice Dispatch::remember(const std::pair<const void*, Dims>& key, Choice choice) const {
  const auto same = std::ranges::find_if(choices_, [&](const auto& entry) {
    return entry.second.stage == choice.stage && *entry.second.graph == *choice.graph;
  });
  if (same != choices_.end()) choice.graph = same->second.graph;
  if (choices_.size() >= kMostChoices) choices_.clear();
  return choices_[key] = choice;
}

Dims Dispatch::axis_sizes(std::span<const TensorType> inputs) const {
  const std::vector<std::string>& axes = definition_->axes;
  check(inputs.size() == definition_->inputs.size(), "got ", inputs.size(), " inputs, expected ",
        definition_->inputs.size());
  Dims sizes(axes.size());
  std::vector<const Input*> set_by(axes.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Input& input = definition_->inputs[i];
    const auto refuse = [&](const auto&... more) {
      fail(ErrorKind::Value, "got ", inputs[i], " as the input '", input.name, "', expected ", type_text(input),
           more...);
    };
    if (inputs[i].dtype != input.dtype || inputs[i].sizes.size() != input.sizes.size()) refuse();
    for (size_t d = 0; d < input.sizes.size(); ++d) {
      const int64_t given = inputs[i].sizes[d];
      const auto* name = std::get_if<std::string>(&input.sizes[d]);
      if (name == nullptr) {
        if (given != std::get<int64_t>(input.sizes[d])) refuse();
        continue;
      }
      const auto axis = std::ranges::find(axes, *name) - axes.begin();
      if (set_by[axis] == nullptr) {
        set_by[axis] = &input;
        sizes[axis] = given;
      }
      if (given != sizes[axis]) refuse(" with ", *name, " = ", sizes[axis], " as in '", set_by[axis]->name, "'");
    }
  }
  return sizes;
}

const Variant& Dispatch::variant_for(const Dims& sizes, bool training) const {
  const std::vector<Variant>& variants = training ? definition_->training : definition_->inference;
  check(!variants.empty(), "the model has no training graph, since it was exported with training=False");
  const Condition* first_broken = nullptr;
  for (const Variant& variant : variants) {
    const auto broken = std::ranges::find_if(variant.conditions, [&](const Condition& c) { return !holds(c, sizes); });
    if (broken == variant.conditions.end()) return variant;
    if (first_broken == nullptr) first_broken = &*broken;
  }
  std::string given;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const std::string& name = definition_->axes[axis];
    const auto input = std::ranges::find_if(
        definition_->inputs, [&](const Input& each) { return std::ranges::count(each.sizes, Size(name)) > 0; });
    given += text(name, " = ", sizes[axis], " in the input '", input->name, "', ");
  }
  fail(ErrorKind::Value, "got ", given, "expected ", first_broken->text, training ? " in training" : "");
}

Choice Dispatch::prepare(const Variant& variant, const Stage& stage, std::span<const InputBinding> inputs,
                         bool training) const {
  std::vector<InputBinding> types(inputs.begin(), inputs.end());
  types.insert(types.end(), weights_.begin(), weights_.end());
  const auto first_weight = static_cast<int>(inputs.size());
  const Demands demands = check_work(stage.graph, types, first_weight, most_work_);

  const auto graph = std::make_shared<Graph>();
  for (int i = 0; i < std::ssize(types); ++i) {
    const bool frozen = !training && demands.may_freeze && i >= first_weight && frozen_[i - first_weight];
    const InputKind kind = std::holds_alternative<Scalar>(types[i]) ? InputKind::Size : InputKind::Tensor;
    graph->add_input(frozen ? InputKind::FrozenTensor : kind, frozen ? std::optional(i - first_weight) : std::nullopt);
  }
  for (const GraphNode& node : std::span(stage.graph.nodes()).subspan(types.size()))
    graph->add_node(node.op, node.args);
  for (size_t i = 0; i < demands.outputs.size(); ++i) {
    GraphOutput output{stage.graph.outputs()[i].value};
    if (stage.item >= 0) {
      graph->add_output(output);
      continue;
    }
    const auto* const type = std::get_if<TensorType>(&demands.outputs[i]);
    check(type != nullptr, graph->nodes()[output.value.node].op, ": its result is an output, expected a tensor");
    if (i < variant.outputs.size()) {
      output.order = identity_order(type->sizes.size());
    } else {
      output.overwrites_input = first_weight + variant.updates[i - variant.outputs.size()];
      // Small state is written last, so that a call that fails leaves it as it was. A copy of a key-value cache for
      // each token would cost as much as the weights do.
      const auto& state = std::get<TensorType>(types[*output.overwrites_input]);
      output.writes_directly = !training && byte_count(state.sizes, state.dtype) >= kLargeState;
    }
    graph->add_output(output);
  }
  return {&variant, &stage, graph, demands.is_random};
}

}  // namespace weft::serialize
