#include "passes/narrow.h"

#include <algorithm>
#include <utility>

#include "passes/coverage.h"
#include "passes/slices.h"

namespace weft {
namespace {

// For each node, by its first output. Readers that differ on an axis get all of it.
std::vector<Slice> slices_to_compute(const Problem& problem) {
  const Program& program = problem.program;
  const std::vector<bool> constant = constant_values(problem);
  std::vector<std::optional<Slice>> wanted(program.value_count());
  const auto want = [&](ValueId value, Slice slice) {
    const ValueId first = program.producer(value).outputs[0];
    const Slice whole = whole_of(program, first);
    if (program.type(value).sizes != program.type(first).sizes) slice = whole;
    const Slice& earlier = wanted[first].value_or(slice);
    for (size_t d = 0; d < slice.size(); ++d) slice[d] = earlier[d] == slice[d] ? slice[d] : whole[d];
    wanted[first] = std::move(slice);
  };
  for (const ProblemOutput& output : problem.outputs) want(output.value, whole_of(program, output.value));

  std::vector<Slice> slices(program.value_count());
  for (auto node = program.nodes().rbegin(); node != program.nodes().rend(); ++node) {
    const ValueId first = node->outputs[0];
    Slice& slice = slices[first] = computable_slice(program, *node, wanted[first].value());
    // Plans share a constant. A small saving would not pay for a reader's strides.
    if (constant[first] || (!is_view(*node) && element_count(sizes_of(slice)) > count_of(program, first) / 2))
      slice = whole_of(program, first);
    for (size_t i = 0; i < node->inputs.size(); ++i) want(node->inputs[i], slice_read(program, *node, i, slice));
  }
  return slices;
}

}  // namespace

void narrow_values(Problem& problem) {
  const Program& old = problem.program;
  std::vector<Slice> slices = slices_to_compute(problem);
  const auto is_whole = [&](ValueId value) {
    const ValueId first = old.producer(value).outputs[0];
    return sizes_of(slices[first]) == old.type(first).sizes;
  };
  if (std::ranges::all_of(old.nodes(), [&](const Node& node) { return is_view(node) || is_whole(node.outputs[0]); }))
    return;
  cover(Optimisation::Narrow);
  Program narrowed;
  std::vector<ValueId> renamed(old.value_count());
  for (const Node& node : old.nodes()) {
    const ValueId first = node.outputs[0];
    std::vector<ValueId> inputs = node.inputs;
    const bool has_whole_inputs = std::ranges::all_of(inputs, is_whole);
    if (is_view(node) && has_whole_inputs) slices[first] = whole_of(old, first);
    const bool is_unchanged = has_whole_inputs && is_whole(first);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const ValueId input = std::exchange(inputs[i], renamed[inputs[i]]);
      if (is_unchanged) continue;
      const Slice held = is_whole(input) ? whole_of(old, input) : slices[old.producer(input).outputs[0]];
      inputs[i] = view_within(narrowed, inputs[i], held, slice_read(old, node, i, slices[first]));
    }
    if (!is_whole(first) && !is_view(node) && !is_element_wise(node)) cover("narrow", primitive_name(node.primitive));
    const std::vector<ValueId> results =
        is_unchanged ? copy_node(old, node, inputs, narrowed) : copy_sliced(old, node, slices[first], inputs, narrowed);
    for (size_t i = 0; i < results.size(); ++i) renamed[node.outputs[i]] = results[i];
  }
  for (ProblemOutput& output : problem.outputs) output.value = renamed[output.value];
  problem.program = std::move(narrowed);
}

}  // namespace weft
