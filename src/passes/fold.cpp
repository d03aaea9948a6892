#include "passes/fold.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "ops/reference.h"
#include "passes/coverage.h"

namespace weft {
namespace {

// If one of the two is a sum that nothing else reads, that comes first.
using Addends = std::array<ValueId, 2>;

class Folder {
 public:
  explicit Folder(const Problem& problem)
      : old_(problem.program),
        constant_(constant_values(problem)),
        uses_(use_counts(problem)),
        renamed_(old_.value_count()),
        addends_(old_.value_count()),
        is_partial_sum_(old_.value_count()) {
    for (const Node& node : old_.nodes()) {
      const std::optional<Addends>& addends = addends_[node.outputs[0]] = addends_of(node.outputs[0]);
      if (addends) is_partial_sum_[addends->front()] = is_private_sum(addends->front());
    }
  }

  Program run(std::vector<ProblemOutput>& outputs) {
    for (const Node& node : old_.nodes()) {
      std::optional<ValueId> folded;
      if (is_map(node, "fma")) folded = scale_into_weights(node);
      if (is_map(node, "le")) folded = compare_before_rectifier(node);
      if (is_map(node, "add")) folded = sum_into_scatter(node);
      if (!folded && addends_[node.outputs[0]] && !is_partial_sum_[node.outputs[0]]) folded = join_patches(node);
      if (folded) {
        cover(Optimisation::Fold);
        cover("fold", primitive_name(node.primitive));
      }
      const std::vector<ValueId> results =
          folded ? std::vector{*folded} : copy_node(old_, node, renamed(node.inputs), new_);
      for (size_t i = 0; i < results.size(); ++i) renamed_[node.outputs[i]] = results[i];
    }
    for (ProblemOutput& output : outputs) output.value = renamed_[output.value];
    return std::move(new_);
  }

 private:
  static bool is_map(const Node& node, std::string_view name) {
    const auto* map = node.as<prim::Map>();
    return map != nullptr && map->op->name == name;
  }

  std::vector<ValueId> renamed(std::vector<ValueId> values) const {
    for (ValueId& value : values) value = renamed_[value];
    return values;
  }

  // Also true of a view that only adds or drops axes of size 1.
  bool is_reshape(ValueId value) const {
    if (!is_view(old_.producer(value))) return false;
    const auto in_order = [&](ValueId id) { return Access::of(Layout::contiguous(old_.type(id).sizes)); };
    const ValueId source = old_.producer(value).inputs[0];
    return count_of(old_, source) == count_of(old_, value) &&
           apply_view(old_, value, in_order(source)) == in_order(value);
  }

  // The node behind `value`, past any reshapes, if nothing else reads it.
  const Node* private_source(ValueId value) const {
    for (; uses_[value] == 1; value = old_.producer(value).inputs[0]) {
      if (!is_reshape(value)) return &old_.producer(value);
    }
    return nullptr;
  }

  // As private_source(), and past roundings to bfloat16 too.
  const Node* unrounded_source(ValueId value) const {
    const Node* node = private_source(value);
    while (node != nullptr && is_any_of<prim::Cast>(*node) && is_bfloat16_cast(*node))
      node = private_source(node->inputs[0]);
    return node;
  }

  bool is_bfloat16_cast(const Node& cast) const {
    const std::array dtypes{old_.type(cast.inputs[0]).dtype, old_.type(cast.outputs[0]).dtype};
    return std::ranges::is_permutation(dtypes, std::array{DType::F32, DType::BF16});
  }

  // The weight in the dtype of the sums. Autocast rounds a float32 one, which can as well be scaled before that.
  std::optional<ValueId> wide_weight(const Node& conv) {
    ValueId value = conv.inputs[1];
    const TensorType& type = old_.type(value);
    if (type.dtype == old_.type(conv.outputs[0]).dtype) return renamed_[value];
    while (is_reshape(value)) value = old_.producer(value).inputs[0];
    const Node& cast = old_.producer(value);
    if (!is_any_of<prim::Cast>(cast) || !is_bfloat16_cast(cast)) return std::nullopt;
    return add(prim::Reshape{}, {renamed_[cast.inputs[0]]}, type.sizes);
  }

  void attribute_to(const Node& node) {
    new_.set_origin(old_.origin(node.outputs[0]), old_.graph_node(node.outputs[0]));
  }

  ValueId add(Primitive primitive, std::vector<ValueId> inputs, Dims sizes) {
    const DType dtype = new_.type(inputs[0]).dtype;
    return new_.add(std::move(primitive), std::move(inputs), {{dtype, std::move(sizes)}})[0];
  }

  ValueId map(std::string_view name, const std::vector<ValueId>& inputs) {
    return add(prim::Map{&element_op(name)}, inputs, new_.type(inputs[0]).sizes);
  }

  ValueId spread(ValueId vector, const Dims& sizes, size_t axis) {
    AffineMap along{{0}, std::vector<Dims>(sizes.size(), Dims{0})};
    along.steps[axis] = {1};
    return add(prim::View{along}, {vector}, sizes);
  }

  // `value` as a vector, if it is constant and, seen with a convolution's `sizes`, varies by channel alone.
  std::optional<ValueId> per_channel(ValueId value, const Dims& sizes) {
    if (!constant_[value]) return std::nullopt;
    const ValueId base = base_of(old_, value);
    std::optional<Access> access = access_from_base(old_, value, Access::of(Layout::contiguous(old_.type(base).sizes)));
    if (access) access = access->reshaped(sizes);
    if (!access || !access->is_simple()) return std::nullopt;
    Dims strides = access->layout().strides;
    const int64_t step = std::exchange(strides[1], 0);
    if (strides != Dims(sizes.size())) return std::nullopt;
    const ValueId flat = add(prim::Reshape{}, {renamed_[base]}, {count_of(old_, base)});
    return add(prim::View{{{access->offset}, {{step}}}}, {flat}, {sizes[1]});
  }

  // (conv(x, w) + bias) * scale + shift = conv(x, w * scale) + (bias * scale + shift)
  std::optional<ValueId> scale_into_weights(const Node& fma) {
    const Node* conv = unrounded_source(fma.inputs[0]);
    const Node* const biased = conv != nullptr && is_map(*conv, "add") ? conv : nullptr;
    if (biased != nullptr) conv = private_source(biased->inputs[0]);
    if (conv == nullptr || !is_any_of<prim::Conv>(*conv) || !constant_[conv->inputs[1]]) return std::nullopt;
    const TensorType& weight = old_.type(conv->inputs[1]);
    const TensorType& result = old_.type(conv->outputs[0]);
    if (old_.type(fma.outputs[0]).dtype != result.dtype) return std::nullopt;
    const bool was_rounded = private_source(fma.inputs[0]) != (biased != nullptr ? biased : conv);
    if (was_rounded && weight.dtype != DType::BF16) return std::nullopt;

    attribute_to(fma);
    const std::optional<ValueId> scale = per_channel(fma.inputs[1], result.sizes);
    std::optional<ValueId> shift = per_channel(fma.inputs[2], result.sizes);
    const std::optional<ValueId> wide = wide_weight(*conv);
    if (!scale || !shift || !wide) return std::nullopt;
    if (biased != nullptr) {
      const std::optional<ValueId> bias = per_channel(biased->inputs[1], result.sizes);
      if (!bias) return std::nullopt;
      shift = map("fma", {*bias, *scale, *shift});
    }
    ValueId scaled = map("mul", {*wide, spread(*scale, weight.sizes, 0)});
    if (weight.dtype != result.dtype) {
      cover("fold", "autocast");
      scaled = new_.add(prim::Cast{}, {scaled}, {weight})[0];
    }
    attribute_to(*conv);
    const ValueId product = new_.add(conv->primitive, {renamed_[conv->inputs[0]], scaled}, {result})[0];
    attribute_to(fma);
    return add(prim::Reshape{}, {map("add", {product, spread(*shift, result.sizes, 1)})},
               old_.type(fma.outputs[0]).sizes);
  }

  // (max(norm(x), 0) <= 0) = (norm(x) <= 0). The norm's gradient reads x anyway, so this spares it a second tensor.
  std::optional<ValueId> compare_before_rectifier(const Node& comparison) {
    const Node& rectifier = old_.producer(comparison.inputs[0]);
    if (!is_map(rectifier, "maximum") || rectifier.inputs[1] != comparison.inputs[1] ||
        !is_map(old_.producer(rectifier.inputs[0]), "fma") ||
        old_.type(rectifier.inputs[0]) != old_.type(rectifier.outputs[0])) {
      return std::nullopt;
    }
    const auto* bound = old_.producer(base_of(old_, rectifier.inputs[1])).as<prim::Constant>();
    if (bound == nullptr || bound->value.to_double() != 0) return std::nullopt;
    return copy_node(old_, comparison, renamed(rectifier.inputs), new_)[0];
  }

  // y + scatter_add(zeros, ...) = scatter_add(y, ...), which spares a tied embedding two tables of gradient.
  std::optional<ValueId> sum_into_scatter(const Node& sum) {
    for (size_t side = 0; side < 2; ++side) {
      const Node& node = old_.producer(sum.inputs[side]);
      const auto* scatter = node.as<prim::Scatter>();
      if (scatter == nullptr || scatter->combine != prim::Combine::Add || uses_[sum.inputs[side]] != 1) continue;
      const auto* table = old_.producer(base_of(old_, node.inputs[0])).as<prim::Constant>();
      if (table == nullptr || table->value.to_double() != 0 ||
          old_.type(sum.outputs[0]) != old_.type(node.outputs[0])) {
        continue;
      }
      std::vector<ValueId> inputs = renamed(node.inputs);
      inputs[0] = renamed_[sum.inputs[1 - side]];
      return copy_node(old_, node, std::move(inputs), new_)[0];
    }
    return std::nullopt;
  }

  // Two values of the result's type that it is the sum of. Short floats are added in float32 and rounded.
  std::optional<Addends> addends_of(ValueId result) const {
    const auto before_cast = [&](ValueId value) {
      const Node& node = old_.producer(value);
      return is_any_of<prim::Cast>(node) && (value == result || uses_[value] == 1) ? node.inputs[0] : value;
    };
    const bool is_short = is_short_float(old_.type(result).dtype);
    const ValueId sum = is_short ? before_cast(result) : result;
    const Node& node = old_.producer(sum);
    if (!is_map(node, "add") || old_.type(sum).dtype != compute_type(old_.type(result).dtype)) return std::nullopt;
    if (is_short && uses_[sum] != 1) return std::nullopt;
    Addends addends{node.inputs[0], node.inputs[1]};
    for (ValueId& addend : addends) {
      if (old_.type(addend) != old_.type(sum)) return std::nullopt;
      if (is_short) addend = before_cast(addend);
      if (old_.type(addend) != old_.type(result)) return std::nullopt;
    }
    if (!is_private_sum(addends[0]) && is_private_sum(addends[1])) std::swap(addends[0], addends[1]);
    return addends;
  }

  bool is_private_sum(ValueId value) const { return uses_[value] == 1 && addends_[value].has_value(); }

  // In the order in which they are added.
  std::vector<ValueId> terms_of(ValueId total) const {
    std::vector<ValueId> terms{total};
    do {
      const auto [earlier, last] = *addends_[terms.back()];
      terms.back() = last;
      terms.push_back(earlier);
    } while (is_private_sum(terms.back()));
    std::ranges::reverse(terms);
    return terms;
  }

  ValueId rounded_sum(ValueId a, ValueId b) {
    const TensorType type = new_.type(a);
    if (!is_short_float(type.dtype)) return map("add", {a, b});
    const auto cast = [&](ValueId x, DType dtype) { return new_.add(prim::Cast{}, {x}, {{dtype, type.sizes}})[0]; };
    return cast(map("add", {cast(a, DType::F32), cast(b, DType::F32)}), type.dtype);
  }

  // A patch is one part written over zeros, as the gradient of a slice is. Nothing for other values.
  std::optional<ViewBounds> patch_bounds(ValueId value) const {
    const Node& node = old_.producer(value);
    const auto* assemble = node.as<prim::Assemble>();
    if (assemble == nullptr || node.inputs.size() != 2 || uses_[value] != 1) return std::nullopt;
    const auto* ground = old_.producer(base_of(old_, node.inputs[0])).as<prim::Constant>();
    if (ground == nullptr || ground->value.to_double() != 0 || std::signbit(ground->value.to_double()) ||
        old_.type(node.inputs[0]) != old_.type(value)) {
      return std::nullopt;
    }
    return ViewBounds(assemble->places[1], old_.type(node.inputs[1]).sizes);
  }

  // The sum of patches that do not meet.
  ValueId assemble_patches(std::span<const ValueId> patches) {
    cover("fold", "patches");
    const Node& first = old_.producer(patches[0]);
    prim::Assemble joined{{first.as<prim::Assemble>()->places[0]}};
    const ValueId zeros = renamed_[first.inputs[0]];
    std::vector<ValueId> parts{zeros};
    for (const ValueId patch : patches) {
      const Node& node = old_.producer(patch);
      const AffineMap& place = joined.places.emplace_back(node.as<prim::Assemble>()->places[1]);
      // Adding the others' zeros turns -0 into 0.
      const ValueId others = add(prim::View{place}, {zeros}, old_.type(node.inputs[1]).sizes);
      parts.push_back(rounded_sum(renamed_[node.inputs[1]], others));
    }
    return add(std::move(joined), std::move(parts), old_.type(patches[0]).sizes);
  }

  // A loop over a tensor's rows leaves a whole tensor of gradient for each. Neighbouring terms of the sum share one.
  std::optional<ValueId> join_patches(const Node& total) {
    const std::vector<ValueId> terms = terms_of(total.outputs[0]);
    std::vector<std::span<const ValueId>> runs;
    std::optional<ViewBounds> taken;
    for (const ValueId& term : terms) {
      const std::optional<ViewBounds> bounds = patch_bounds(term);
      if (taken && bounds && taken->join(*bounds)) {
        runs.back() = {runs.back().data(), runs.back().size() + 1};
      } else {
        runs.emplace_back(&term, 1);
        taken = bounds;
      }
    }
    if (runs.size() == terms.size()) return std::nullopt;
    attribute_to(total);
    std::optional<ValueId> sum;
    for (const std::span<const ValueId> run : runs) {
      const ValueId term = run.size() == 1 ? renamed_[run[0]] : assemble_patches(run);
      sum = sum ? rounded_sum(*sum, term) : term;
    }
    return sum;
  }

  const Program& old_;
  std::vector<bool> constant_;
  std::vector<int> uses_;
  std::vector<ValueId> renamed_;
  std::vector<std::optional<Addends>> addends_;
  std::vector<bool> is_partial_sum_;
  Program new_;
};

}  // namespace

void remove_dead_code(Problem& problem) {
  std::vector<ValueId> roots;
  roots.reserve(problem.outputs.size());
  for (const ProblemOutput& output : problem.outputs) roots.push_back(output.value);
  problem.program = extract(problem.program, roots);
  for (size_t i = 0; i < roots.size(); ++i) problem.outputs[i].value = roots[i];
}

void fold(Problem& problem) {
  problem.program = Folder(problem).run(problem.outputs);
  remove_dead_code(problem);
}

}  // namespace weft
