#include "passes/block_products.h"

#include <algorithm>

#include "passes/coverage.h"
#include "passes/fold.h"
#include "passes/slices.h"

namespace weft {
namespace {

// 1 unless the node is a product whose sizes suit.
int64_t blocks_by_size(const Program& program, const Node& node, int64_t block_bytes) {
  // Each block packs the right side again, and the result takes one more pass.
  constexpr int64_t kFewestRows = 256;
  constexpr int64_t kLeastDepthToColumns = 8;
  constexpr int64_t kMostBlocks = 32;
  if (!is_any_of<prim::MatMul>(node) || node.inputs.size() != 2) return 1;
  const auto& [dtype, sizes] = program.type(node.inputs[0]);
  if (sizes.size() != 2 || sizes[1] < kLeastDepthToColumns * program.type(node.outputs[0]).sizes[1]) return 1;
  return std::clamp<int64_t>(std::min(byte_count(sizes, dtype) / block_bytes, sizes[0] / kFewestRows), 1, kMostBlocks);
}

class Blocker {
 public:
  Blocker(const Problem& problem, int64_t block_bytes)
      : old_(problem.program),
        constant_(constant_values(problem)),
        block_bytes_(block_bytes),
        uses_(use_counts(problem)),
        renamed_(old_.value_count()) {}

  // 1 unless the left side can be made in blocks too.
  int64_t blocks_of(const Node& node) const {
    const int64_t blocks = blocks_by_size(old_, node, block_bytes_);
    if (blocks == 1) return 1;
    const int64_t count = count_of(old_, node.inputs[0]);
    ValueId left = node.inputs[0];
    while (uses_[left] == 1 && is_view(old_.producer(left))) left = old_.producer(left).inputs[0];
    int budget = kMostNodes;
    return uses_[left] == 1 && is_computed_in_blocks(left, count) && comes_from_inputs(node.inputs[0], count, budget)
               ? blocks
               : 1;
  }

  Program run(std::vector<ProblemOutput>& outputs) {
    for (const Node& node : old_.nodes()) {
      std::vector<ValueId> inputs = node.inputs;
      for (ValueId& input : inputs) input = renamed_[input];
      const int64_t blocks = blocks_of(node);
      const std::vector<ValueId> results = blocks > 1 ? in_blocks(node, blocks) : copy_node(old_, node, inputs, new_);
      for (size_t i = 0; i < results.size(); ++i) renamed_[node.outputs[i]] = results[i];
    }
    for (ProblemOutput& output : outputs) output.value = renamed_[output.value];
    return std::move(new_);
  }

 private:
  static constexpr int kMostNodes = 64;

  bool is_computed_in_blocks(ValueId value, int64_t count) const {
    const ValueId base = base_of(old_, value);
    return is_any_of<prim::Map, prim::Cast>(old_.producer(base)) && count_of(old_, base) == count && !constant_[base];
  }

  // Any other large source would be stored whole, where its own kernel could have made the left side instead.
  bool comes_from_inputs(ValueId value, int64_t count, int& budget) const {
    const Node& node = old_.producer(value);
    if (!is_computed_in_blocks(value, count)) {
      const ValueId base = base_of(old_, value);
      return count_of(old_, base) < count || is_any_of<prim::Input, prim::Iota, prim::Random>(old_.producer(base));
    }
    return --budget >= 0 &&
           std::ranges::all_of(node.inputs, [&](ValueId input) { return comes_from_inputs(input, count, budget); });
  }

  ValueId slice_of(ValueId value, const Slice& slice, int64_t count) {
    const Node& node = old_.producer(value);
    if (!is_computed_in_blocks(value, count) || computable_slice(old_, node, slice) != slice)
      return view_within(new_, renamed_[value], whole_of(old_, value), slice);
    std::vector<ValueId> inputs = node.inputs;
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = slice_of(inputs[i], slice_read(old_, node, i, slice), count);
    return copy_sliced(old_, node, slice, inputs, new_)[0];
  }

  std::vector<ValueId> in_blocks(const Node& product, int64_t blocks) {
    cover(Optimisation::Blocks);
    const TensorType& type = old_.type(product.outputs[0]);
    prim::Assemble assemble;
    std::vector<ValueId> parts;
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t first = type.sizes[0] * block / blocks;
      const Slice rows{{first, 1, type.sizes[0] * (block + 1) / blocks - first}, {0, 1, type.sizes[1]}};
      const ValueId left =
          slice_of(product.inputs[0], slice_read(old_, product, 0, rows), count_of(old_, product.inputs[0]));
      parts.push_back(copy_sliced(old_, product, rows, {left, renamed_[product.inputs[1]]}, new_)[0]);
      assemble.places.push_back({{first, 0}, {{1, 0}, {0, 1}}});
    }
    return new_.add(std::move(assemble), parts, {type});
  }

  const Program& old_;
  std::vector<bool> constant_;
  int64_t block_bytes_;
  std::vector<int> uses_;
  std::vector<ValueId> renamed_;
  Program new_;
};

}  // namespace

void block_products(Problem& problem, int64_t block_bytes) {
  const auto suits = [&](const Node& node) { return blocks_by_size(problem.program, node, block_bytes) > 1; };
  if (std::ranges::none_of(problem.program.nodes(), suits)) return;
  remove_dead_code(problem);  // whose reads would count
  problem.program = Blocker(problem, block_bytes).run(problem.outputs);
}

}  // namespace weft
