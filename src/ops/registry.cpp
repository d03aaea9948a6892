#include "ops/registry.h"

#include "ops/aten/families.h"
#include "ops/element_ops.h"
#include "ops/gradients/internal_ops.h"

namespace weft {
namespace ops {
namespace {

// Takes off the text up to the first `separator`, and that too.
Name take_until(Name& text, char separator) {
  const Name head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

Value attribute_value(Name given) {
  if (given.empty()) return {Scalar(true)};
  return std::isdigit(given[0]) != 0 ? Value{Scalar(std::stoi(std::string(given)))} : Value{std::string(given)};
}

void add_element_ops(Registry& table) {
  constexpr std::array kOperands{"(self)", "(self, other)", "(self, other, third)"};
  for (const ElementEntry& entry : element_entries()) {
    const auto formula = [&entry](const Call&, const Vals& x) {
      return map(entry.op, x, entry.traits.promotion == Promotion::Predicate ? DType::Bool : x[0].dtype());
    };
    table.add_formula(text(entry.aten_names, kOperands[entry.op.arity - 1]), entry.traits, entry.op.arity, formula);
  }
}

}  // namespace

const std::map<std::string, Op, std::less<>>& definitions() {
  static const Registry filled = [] {
    Registry table;
    for (const auto add_family : {add_activations,
                                  add_antialiasing,
                                  add_arithmetic,
                                  add_assembly,
                                  add_bags,
                                  add_convolutions,
                                  add_ctc,
                                  add_distances,
                                  add_distributions,
                                  add_factories,
                                  add_grids,
                                  add_histograms,
                                  add_indexing,
                                  add_losses,
                                  add_masks,
                                  add_matrices,
                                  add_norms,
                                  add_optimizers,
                                  add_ordering,
                                  add_pools,
                                  add_products,
                                  add_random,
                                  add_recurrent,
                                  add_reductions,
                                  add_resampling,
                                  add_sizes,
                                  add_special,
                                  add_transformers,
                                  add_views,
                                  add_element_ops,
                                  add_internal_ops,
                                  add_complex,
                                  add_fourier,
                                  add_linear_algebra,
                                  add_recurrences,
                                  add_detection,
                                  add_grouped_products}) {
      add_family(table);
    }
    return table;
  }();
  return filled.ops;
}

void Registry::insert(Name signature, Op op) {
  while (!signature.empty()) {
    Name names = take_until(signature, '(');
    op.arguments.clear();
    for (Name list = take_until(signature, ')'); !list.empty();) {
      const Name argument = take_until(list, ',');
      op.arguments.emplace_back(argument.substr(argument.find_first_not_of(' ')));
    }
    while (!names.empty()) {
      Name word = take_until(names, ' ');
      op.name = take_until(word, '[');
      op.attributes.clear();
      for (Name list = take_until(word, ']'); !list.empty();) {
        Name attribute = take_until(list, ',');
        const Name key = take_until(attribute, '=');
        op.attributes.emplace(key, attribute_value(attribute));
      }
      check(op.name.empty() || ops.emplace(op.name, op).second, "the op ", op.name, " is defined twice");
    }
  }
}

void Registry::add(Name signature, const Traits& traits, Value (*decompose)(const Call&)) {
  insert(signature, {.traits = traits, .decompose = decompose});
}

void Registry::add(Name signature, const Traits& traits, Val (*decompose)(const Call&)) {
  insert(signature, {.traits = traits, .decompose = [=](const Call& call) { return Given(decompose(call)).value; }});
}

void Registry::add(Name signature, const Traits& traits, Vals (*decompose)(const Call&)) {
  insert(signature, {.traits = traits, .decompose = [=](const Call& call) { return Given(decompose(call)).value; }});
}

void Registry::add_formula(Name signature, const Traits& traits, int arity, const Formula& formula) {
  const Promotion promotion = traits.promotion;
  const bool gives_bool = promotion == Promotion::Predicate;
  const auto decompose = [=](const Call& call) {
    Vals operands;
    for (int i = 0; i < arity; ++i) operands.push_back(call.operand(call.op().arguments[i]));
    const DType dtype = operand_type(promotion, operands);
    // A comparison sees a number as the tensor would hold it.
    for (Val& x : operands) x = widen_as(gives_bool ? cast(x, dtype) : x, dtype);
    const Val result = formula(call, operands);
    return Value{cast(result, gives_bool ? DType::Bool : (is_complex(result.dtype()) ? dtype : real_type(dtype)))};
  };
  insert(signature, {.traits = traits, .decompose = decompose, .formula_operands = arity});
}

void Registry::add(Name signature, const Traits& traits, Val (*formula)(const Call&, Val)) {
  add_formula(signature, traits, 1, [=](const Call& call, const Vals& x) { return formula(call, x[0]); });
}

void Registry::add(Name signature, const Traits& traits, Val (*formula)(const Call&, Val, Val)) {
  add_formula(signature, traits, 2, [=](const Call& call, const Vals& x) { return formula(call, x[0], x[1]); });
}

void Registry::add(Name signature, const Traits& traits, Val (*formula)(const Call&, Val, Val, Val)) {
  add_formula(signature, traits, 3, [=](const Call& call, const Vals& x) { return formula(call, x[0], x[1], x[2]); });
}

const Op* find_op(Name name) {
  const auto found = definitions().find(name);
  return found != definitions().end() && found->second.decompose ? &found->second : nullptr;
}

const Op* Op::related(Name attribute) const {
  const auto found = attributes.find(attribute);
  return found != attributes.end() ? find_op(std::get<std::string>(found->second.value)) : nullptr;
}

DType operand_type(Promotion promotion, const Vals& operands) {
  const DType dtype = result_type(operands);
  switch (promotion) {
    case Promotion::NotBool:
      check(dtype != DType::Bool, "got bool operands, expected integers or floats");
      return dtype;
    case Promotion::FloatOnly:
      check(is_inexact(dtype), "got ", dtype, " operands, expected floats");
      return dtype;
    case Promotion::Bitwise:
      check(!is_inexact(dtype), "got ", dtype, " operands, expected integers");
      return dtype;
    case Promotion::ToFloat:
      return float_type(dtype);
    case Promotion::Logical:
      return DType::Bool;
    default:
      return dtype;
  }
}

}  // namespace ops

bool has_op(std::string_view name) { return ops::find_op(name) != nullptr && !has_trait(name, ops::Trait::Internal); }

std::vector<std::string> op_names() {
  std::vector<std::string> names;
  for (const auto& [name, op] : ops::definitions()) {
    if (has_op(name)) names.push_back(name);
  }
  return names;
}

}  // namespace weft
