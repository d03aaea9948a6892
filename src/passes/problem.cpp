#include "passes/problem.h"

#include <algorithm>
#include <map>

namespace weft {
namespace {

// Undoes a view that only reorders axes, or adds and drops axes of size 1.
std::optional<Access> unpermuted(const AffineMap& map, const Access& view, const Dims& source_sizes) {
  Access source{std::vector<Axis>(source_sizes.size()), view.offset};
  for (size_t j = 0; j < view.axes.size(); ++j) {
    if (view.axes[j].empty()) continue;
    const Dims& steps = map.steps[j];
    const auto d = std::ranges::find(steps, 1) - steps.begin();
    if (d == std::ssize(steps) || std::ranges::count(steps, 0) + 1 != std::ssize(steps) || !source.axes[d].empty()) {
      return std::nullopt;
    }
    source.axes[d] = view.axes[j];
  }
  if (source.sizes() != source_sizes) return std::nullopt;
  return source;
}

}  // namespace

bool reads_in_loop(const Node& node, size_t input) {
  return is_any_of<prim::Map, prim::Cast, prim::Reduce, prim::Assemble>(node) ||
         (is_any_of<prim::Scatter>(node) && input == 0);
}

bool takes_epilogue(const Program& program, const Node& node) {
  return is_any_of<prim::MatMul, prim::QuantizedMatMul, prim::Conv, prim::ConvInputGrad>(node) &&
         is_float(program.type(node.inputs[0]).dtype);
}

ValueId base_of(const Program& program, ValueId value) {
  while (is_view(program.producer(value))) value = program.producer(value).inputs[0];
  return value;
}

std::optional<Access> apply_view(const Program& program, ValueId view, const Access& source) {
  const Dims& sizes = program.type(view).sizes;
  const auto* affine = program.producer(view).as<prim::View>();
  return affine != nullptr ? source.viewed(affine->map, sizes) : source.reshaped(sizes);
}

std::optional<Access> access_from_base(const Program& program, ValueId value, const Access& base) {
  const Node& node = program.producer(value);
  if (!is_view(node)) return base;
  const std::optional<Access> source = access_from_base(program, node.inputs[0], base);
  return source ? apply_view(program, value, *source) : std::nullopt;
}

std::optional<Access> access_of_base(const Program& program, ValueId value, Access access) {
  while (is_view(program.producer(value))) {
    const auto* affine = program.producer(value).as<prim::View>();
    value = program.producer(value).inputs[0];
    const Dims& sizes = program.type(value).sizes;
    std::optional<Access> source = affine != nullptr ? unpermuted(affine->map, access, sizes) : access.reshaped(sizes);
    if (!source) return std::nullopt;
    access = std::move(*source);
  }
  return access;
}

std::vector<int> use_counts(const Problem& problem) {
  std::vector<int> uses(problem.program.value_count());
  for (const Node& node : problem.program.nodes()) {
    for (const ValueId input : node.inputs) ++uses[input];
  }
  for (const ProblemOutput& output : problem.outputs) ++uses[output.value];
  return uses;
}

std::vector<bool> constant_values(const Problem& problem) {
  std::vector<bool> constant(problem.program.value_count());
  if (std::ranges::none_of(problem.inputs, &ProblemInput::frozen)) return constant;
  for (const Node& node : problem.program.nodes()) {
    bool unchanging = !is_any_of<prim::Random>(node) &&
                      std::ranges::all_of(node.inputs, [&](ValueId input) { return constant[input]; });
    if (const auto* input = node.as<prim::Input>()) unchanging = problem.inputs[input->index].frozen;
    for (const ValueId output : node.outputs) constant[output] = unchanging;
  }
  return constant;
}

std::vector<ValueId> copy_node(const Program& from, const Node& node, std::vector<ValueId> inputs, Program& to) {
  std::vector<TensorType> types;
  types.reserve(node.outputs.size());
  for (const ValueId output : node.outputs) types.push_back(from.type(output));
  to.set_origin(from.origin(node.outputs[0]), from.graph_node(node.outputs[0]));
  return to.add(node.primitive, std::move(inputs), std::move(types));
}

Program extract(const Program& program, std::span<ValueId> roots) {
  constexpr ValueId kPending = -1;
  std::map<ValueId, ValueId> renamed;  // ordered, since a value's number is above those of the values it reads
  std::vector<ValueId> work(roots.begin(), roots.end());
  while (!work.empty()) {
    const Node& node = program.producer(work.back());
    work.pop_back();
    if (renamed.emplace(node.outputs[0], kPending).second)
      work.insert(work.end(), node.inputs.begin(), node.inputs.end());
  }
  Program part;
  for (const auto& [value, name] : renamed) {
    if (name != kPending) continue;
    const Node& node = program.producer(value);
    std::vector<ValueId> inputs = node.inputs;
    for (ValueId& input : inputs) input = renamed[input];
    const std::vector<ValueId> outputs = copy_node(program, node, std::move(inputs), part);
    for (size_t i = 0; i < outputs.size(); ++i) renamed[node.outputs[i]] = outputs[i];
  }
  for (ValueId& root : roots) root = renamed[root];
  return part;
}

}  // namespace weft
