#include "graph/program.h"

#include <algorithm>

#include "core/error.h"
#include "graph/graph.h"

namespace weft {

std::string_view primitive_name(const Primitive& primitive) {
  constexpr std::array<std::string_view, std::variant_size_v<Primitive>> names{"input",
                                                                               "constant",
                                                                               "iota",
                                                                               "random",
                                                                               "map",
                                                                               "cast",
                                                                               "view",
                                                                               "reshape",
                                                                               "reduce",
                                                                               "assemble",
                                                                               "matmul",
                                                                               "conv",
                                                                               "conv_input_grad",
                                                                               "conv_weight_grad",
                                                                               "attention",
                                                                               "attention_backward",
                                                                               "max_pool",
                                                                               "max_pool_backward",
                                                                               "sum_pool",
                                                                               "sum_pool_backward",
                                                                               "gather",
                                                                               "scatter",
                                                                               "scan",
                                                                               "sort",
                                                                               "quantized_matmul",
                                                                               "live_attention",
                                                                               "complex",
                                                                               "routine"};
  if (const auto* routine = std::get_if<prim::Routine>(&primitive)) return routine->name;
  const auto* map = std::get_if<prim::Map>(&primitive);
  return map != nullptr ? map->op->name : names[primitive.index()];
}

std::vector<ValueId> Program::add(Primitive primitive, std::vector<ValueId> inputs, std::vector<TensorType> outputs) {
  uint64_t hash = primitive.index();
  if (const auto* input = std::get_if<prim::Input>(&primitive)) hash = mix_hash(hash, input->index);
  if (const auto* constant = std::get_if<prim::Constant>(&primitive)) hash = mix_hash(hash, constant->value.bits());
  if (const auto* random = std::get_if<prim::Random>(&primitive)) hash = mix_hash(hash, random->stream);
  for (const ValueId input : inputs) hash = mix_hash(hash, input);
  for (const TensorType& output : outputs) hash = mix_hash(hash, byte_count(output.sizes, output.dtype));

  for (auto [entry, end] = nodes_by_hash_.equal_range(hash); entry != end; ++entry) {
    const Node& node = nodes_[entry->second];
    if (node.primitive == primitive && node.inputs == inputs &&
        std::ranges::equal(node.outputs, outputs, [&](ValueId id, const TensorType& t) { return types_[id] == t; })) {
      return node.outputs;
    }
  }

  const auto index = static_cast<int>(nodes_.size());
  Node node{std::move(primitive), std::move(inputs), {}};
  for (TensorType& output : outputs) {
    node.outputs.push_back(value_count());
    types_.push_back(std::move(output));
    producers_.push_back(index);
  }
  nodes_.push_back(std::move(node));
  origins_.push_back(origin_);
  nodes_by_hash_.emplace(hash, index);
  return nodes_.back().outputs;
}

std::string to_text(const TensorType& type) { return text(type.dtype, type.sizes); }

std::string to_text(const Program& program) {
  std::string lines;
  for (const Node& node : program.nodes()) {
    for (const ValueId output : node.outputs) lines += text("%", output, ": ", program.type(output), " ");
    lines += text("= ", primitive_name(node.primitive));
    if (const auto* constant = node.as<prim::Constant>()) lines += text(" ", constant->value);
    for (const ValueId input : node.inputs) lines += text(" %", input);
    lines += "\n";
  }
  return lines;
}

}  // namespace weft
