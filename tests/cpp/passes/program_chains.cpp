// Spells each of the CPU's fused chains in ops, so that a chain is tested from the day that it joins the table.
#include <algorithm>
#include <sstream>

#include "devices/cpu/loops/functions.h"
#include "devices/cpu/targets.h"
#include "passes/program_builder.h"

namespace weft::test {
namespace {

class ChainSpeller {
 public:
  ChainSpeller(ProgramBuilder& builder, DType dtype, Dims sizes)
      : b_(builder), dtype_(dtype), sizes_(std::move(sizes)) {}

  // Quarters, so that comparisons meet ties, and positive, for roots and logarithms.
  ProgramValue quarters(const Dims& sizes) {
    std::vector<double> values(element_count(sizes));
    for (double& value : values) value = static_cast<double>(b_.rng.integer(2, 6)) / 4;
    const Tensor tensor = blank_tensor(b_.rng, dtype_, sizes, b_.rng.pick({LayoutKind::Contiguous, LayoutKind::Any}));
    set_values(tensor, values);
    return b_.input(tensor, InputRole::Fixed);
  }

  ProgramValue spell(std::string_view chain, ProgramValue x) {
    std::istringstream stages{std::string(chain)};
    for (std::string stage; stages >> stage;) {
      const auto singles = std::ranges::count(stage, '#');
      stage.resize(stage.size() - singles);
      if (stage == "outside") return masked_outside(x, singles > 0, chain.ends_with("where#"));
      x = apply(stage, singles, x);
    }
    return x;
  }

 private:
  ProgramValue operand(bool is_single) {
    if (!is_single) return quarters(sizes_);
    return b_.op("full", {Dims{}, b_.rng.pick({0.75, 1.25}), dtype_, {}, {}, {}});
  }

  ProgramValue cast(const ProgramValue& x, DType dtype) { return b_.op("_to_copy", {x, dtype, {}, {}, {}, false, {}}); }

  ProgramValue apply(const std::string& stage, int64_t singles, const ProgramValue& x) {
    const auto is_one_of = [&](std::initializer_list<const char*> names) {
      return std::ranges::count(names, stage) > 0;
    };
    if (is_one_of({"add", "sub"})) return b_.op(stage + ".Tensor", {x, operand(singles > 0), 1});
    if (is_one_of({"mul", "div", "eq", "ne", "lt", "le", "gt", "ge"})) {
      return b_.op(stage + ".Tensor", {x, operand(singles > 0)});
    }
    if (is_one_of({"maximum", "minimum", "logical_and", "logical_or"})) return b_.op(stage, {x, operand(singles > 0)});
    if (stage == "fma") return b_.op("prims.fma", {x, operand(singles > 0), operand(singles > 1)});
    if (stage == "bfloat16") return cast(cast(x, DType::BF16), x.dtype);
    if (stage != "where") return b_.op(stage, {x});
    const ProgramValue mask = x.dtype == DType::Bool ? x : b_.input(DType::Bool, sizes_, InputRole::Fixed, {0, 1});
    return b_.op("where.self", {mask, operand(singles > 0), operand(false)});
  }

  // Only hardtanh's gradient has this stage. A mask that two of them share ends its chain.
  ProgramValue masked_outside(const ProgramValue& x, bool has_constant_bounds, bool joins_where) {
    const Argument low = has_constant_bounds ? Argument(0.75) : b_.number(0.75);
    const Argument high = has_constant_bounds ? Argument(2.0) : b_.number(2);
    ProgramValue first = b_.op("hardtanh_backward", {operand(false), x, low, high});
    if (joins_where) return first;
    return b_.op("sub.Tensor", {first, b_.op("hardtanh_backward", {operand(false), x, low, high}), 1});
  }

  ProgramBuilder& b_;
  DType dtype_;
  Dims sizes_;
};

}  // namespace

ProgramValue add_chain(ProgramBuilder& builder, std::string_view chain, const std::optional<ProgramValue>& x) {
  if (x) return ChainSpeller(builder, x->dtype, x->sizes).spell(chain, *x);
  const Dims sizes{builder.rng.integer(1, 5), builder.rng.integer(2, 50)};
  ChainSpeller speller(builder, DType::F32, sizes);
  return speller.spell(chain, speller.quarters(sizes));
}

std::span<const std::string_view> all_chains() {
  static const std::vector<std::string_view> names =
      cpu::find_target(cpu_targets().front()).loop_functions().chain_names();
  return names;
}

}  // namespace weft::test
