#include "passes/quantized.h"

#include <numeric>

#include "ops/builder/quantized.h"
#include "ops/builder/views.h"
#include "ops/quantization.h"
#include "passes/coverage.h"

namespace weft {
namespace {

using ops::Val;

// Float32 holds the sum of so many products of two bytes exactly.
constexpr int64_t kDeepestExactSum = 1024;

Val input_of(Val x, size_t index) { return {x.program(), x.program().producer(x.id()).inputs[index]}; }

// A value, with the views that stand between it and its reader.
struct Viewed {
  Val value;
  std::vector<ValueId> views{};  // the outermost first

  // Past the views and the casts that change no value, and with `unrounded` also those between floats.
  Viewed bare(bool unrounded = false) const {
    Viewed found = *this;
    for (;; found.value = found.value.source()) {
      if (is_view(value.program().producer(found.value.id()))) {
        found.views.push_back(found.value.id());
      } else if (found.value.made_by<prim::Cast>() == nullptr || !can_pass(found.value, unrounded)) {
        return found;
      }
    }
  }

  Viewed operand(size_t index) const { return Viewed{input_of(value, index), views}.bare(); }

  bool is(std::string_view function) const {
    const auto* map = value.made_by<prim::Map>();
    return map != nullptr && map->op->name == function && is_float(value.dtype());
  }

  // As its reader sees it.
  Val seen() const {
    Val x = value;
    for (auto view = views.rbegin(); view != views.rend(); ++view) {
      const Primitive primitive = x.program().producer(*view).primitive;
      x = ops::emit_one(primitive, {x}, x.dtype(), Dims(x.program().type(*view).sizes));
    }
    return x;
  }

  // The most steps of the depth over which it stays the same, for a [depth, columns] matrix.
  int64_t group() const {
    const std::optional<Access> access =
        access_from_base(value.program(), seen().id(), Access::of(Layout::contiguous(value.sizes())));
    return access && !access->axes[0].empty() && access->axes[0].back().stride == 0 ? access->axes[0].back().size : 1;
  }

 private:
  static bool can_pass(Val cast, bool unrounded) {
    const DType from = cast.source().dtype();
    if (is_float(from)) return is_float(cast.dtype()) && (unrounded || size_of(cast.dtype()) > size_of(from));
    return is_integer(from) && size_of(from) == 1 && size_of(cast.dtype()) > 1;
  }
};

// Of a [depth, columns] matrix, the first row of each group.
Val by_group(const Viewed& table, int64_t group) {
  const Val whole = transpose(table.seen(), 0, 1);
  return cast(view(whole, ops::Placement::whole(whole.sizes()).slice(1, 0, whole.size(1) / group, group)), DType::F32);
}

// x (codes - zero points) * scales, where each of the last two may be missing.
Val float_product(Val x, const Viewed& weight, Val row_count) {
  const auto [depth, columns] = std::pair{x.size(1), weight.seen().size(1)};
  const bool is_scaled = weight.is("mul");
  const Viewed centred = is_scaled ? weight.operand(0).bare(true) : weight;
  const bool is_shifted = is_scaled && centred.is("sub");
  const Viewed codes = is_shifted ? centred.operand(0) : centred;
  if (codes.value.dtype() != DType::I8 || (is_shifted && centred.operand(1).value.dtype() != DType::I8)) return {};
  int64_t group = is_scaled ? weight.operand(1).group() : depth;
  if (is_shifted) group = std::gcd(group, centred.operand(1).group());
  if (group != depth && group % kBlockDepth != 0) return {};
  const Val scales =
      is_scaled ? by_group(weight.operand(1), group) : ops::full(x.program(), {columns, 1}, 1, DType::F32);
  const Val offsets = is_shifted ? groups_in_panels(-by_group(centred.operand(1), group) * scales) : Val{};
  return quantized_product(x, {codes_in_panels(transpose(codes.seen(), 0, 1)), groups_in_panels(scales), offsets},
                           columns, prim::Activations::Exact, row_count);
}

Val integer_product(const Viewed& left, const Viewed& weight) {
  if (weight.value.dtype() != DType::I8 || size_of(left.value.dtype()) != 1 || !is_integer(left.value.dtype()))
    return {};
  const Val codes = transpose(weight.seen(), 0, 1);
  // Unsigned bytes are signed ones plus 128, which adds 128 times each column's sum.
  const int shift = left.value.dtype() == DType::U8 ? 128 : 0;
  const Val x = cast(left.seen(), DType::F32) - shift;
  Val total;
  for (int64_t first = 0; first < x.size(1); first += kDeepestExactSum) {
    const int64_t depth = std::min(kDeepestExactSum, x.size(1) - first);
    const ops::Panels part{
        codes_in_panels(narrow(codes, 1, first, depth)),
        ops::full(x.program(), {ceil_div(codes.size(0), kPanelColumns), 1, kPanelColumns}, 1, DType::F32)};
    const auto times = [&](Val rows) {
      return cast(quantized_product(rows, part, codes.size(0), prim::Activations::Int8), DType::I64);
    };
    Val sums = times(narrow(x, 1, first, depth));
    if (shift != 0) sums = sums + times(ops::full(x.program(), {1, depth}, 1, DType::F32)) * shift;
    total = total ? total + sums : sums;
  }
  return total;
}

// Absent unless the product has such a weight.
Val quantized_form(Program& program, const std::vector<ValueId>& inputs) {
  const Val x(program, inputs[0]);
  if (x.rank() != 2 || x.dtype() == DType::F64) return {};
  const Viewed weight = Viewed{{program, inputs[1]}}.bare(true);
  if (!is_float(x.dtype())) return inputs.size() == 2 ? integer_product(Viewed{x}.bare(), weight) : Val{};
  return float_product(x, weight, inputs.size() > 2 ? Val(program, inputs[2]) : Val{});
}

}  // namespace

void find_quantized_products(Problem& problem) {
  const Program& old = problem.program;
  const auto is_byte = [&](const Node& node) { return old.type(node.outputs[0]).dtype == DType::I8; };
  if (std::ranges::none_of(old.nodes(), is_byte)) return;
  Program program;
  std::vector<ValueId> renamed(old.value_count());
  for (const Node& node : old.nodes()) {
    std::vector<ValueId> inputs = node.inputs;
    for (ValueId& input : inputs) input = renamed[input];
    std::vector<ValueId> results = copy_node(old, node, inputs, program);
    if (const Val found = is_any_of<prim::MatMul>(node) ? quantized_form(program, inputs) : Val{}) {
      results = {found.id()};
      cover(Optimisation::Quantized);
    }
    for (size_t i = 0; i < results.size(); ++i) renamed[node.outputs[i]] = results[i];
  }
  for (ProblemOutput& output : problem.outputs) output.value = renamed[output.value];
  problem.program = std::move(program);
}

}  // namespace weft
