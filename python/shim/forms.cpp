#include "forms.h"

#include <algorithm>
#include <map>

#include "fallback.h"
#include "ops/op.h"

namespace weft::shim {
namespace {

using Arguments = std::vector<c10::Argument>;

constexpr std::string_view kAten = "aten::";

// What a factory's `out=` form takes from its target.
bool is_tensor_option(std::string_view name) {
  return name == "dtype" || name == "layout" || name == "device" || name == "pin_memory" || name == "memory_format";
}

// What a form may take beyond its functional op.
bool is_ignored(std::string_view name) {
  return name == "generator" || name == "benchmark" || name == "deterministic" || name == "cudnn_enabled" ||
         name == "allow_tf32";
}

int place_of(const Arguments& arguments, std::string_view name) {
  const auto found = std::ranges::find(arguments, name, &c10::Argument::name);
  return found != arguments.end() ? static_cast<int>(found - arguments.begin()) : kAbsent;
}

const c10::Type& without_optional(const c10::Type& type) {
  const auto* optional = type.castRaw<c10::OptionalType>();
  return optional != nullptr ? *optional->getElementType() : type;
}

bool is_tensor(const c10::Argument& argument) {
  return without_optional(*argument.type()).kind() == c10::TypeKind::TensorType;
}

bool is_tensor_list(const c10::Argument& argument) { return *argument.type() == *c10::ListType::ofTensors(); }

// A kernel of Weft's would take such an op's gradient away, since it has none but that of its parts.
bool is_only_composite(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !op.hasKernelForDispatchKey(c10::DispatchKey::CUDA);
}

bool computes_tensors(const c10::FunctionSchema& schema) {
  const auto is_fresh_tensor = [](const c10::Argument& x) {
    return (is_tensor(x) || is_tensor_list(x)) && x.alias_info() == nullptr;
  };
  // The *_like and new_* ops may be asked for another device than their operand's.
  const bool places_like =
      place_of(schema.arguments(), "device") != kAbsent && place_of(schema.arguments(), "self") != kAbsent;
  return !schema.returns().empty() && std::ranges::all_of(schema.returns(), is_fresh_tensor) && !schema.is_mutable() &&
         !places_like;
}

struct TableOp {
  const ops::Op* definition;
  c10::OperatorHandle handle;
};

// By name without the overload.
const std::multimap<std::string, TableOp>& table_ops() {
  static const auto* const found = [] {
    auto* all = new std::multimap<std::string, TableOp>;
    for (const auto& [name, op] : ops::definitions()) {
      const std::optional<c10::OperatorHandle> handle = aten_op(op);
      if (!handle || !op.decompose || op.traits.has(Trait::LeftToPyTorch)) continue;
      if (computes_tensors(handle->schema())) all->emplace(op.without_overload(), TableOp{&op, *handle});
    }
    return all;
  }();
  return *found;
}

// "add" for add_, and "__and__" for __iand__.
std::string functional_name(const c10::FunctionSchema& schema) {
  std::string name = schema.name().substr(kAten.size());
  // convolution only calls _convolution, which is the one that torch.jit.trace records.
  if (name == "_convolution") return "convolution";
  if (name == "convolution") return "";
  if (schema.arguments().empty() || !is_written(schema.arguments()[0]) || schema.arguments()[0].is_out()) return name;
  if (name.starts_with("__i")) return name.erase(2, 1);
  if (name.ends_with('_')) name.pop_back();
  return name;
}

FormArgument describe_argument(const c10::Argument& argument, int source) {
  const c10::Type& type = without_optional(*argument.real_type());
  switch (type.kind()) {
    case c10::TypeKind::ScalarTypeType:
      return {source, argument.name() == "dtype" ? Role::ResultType : Role::DType};
    case c10::TypeKind::NumberType:
    case c10::TypeKind::FloatType: {
      FormArgument number{source, argument.name() == "exponent" ? Role::Exponent : Role::Number};
      if (const auto& usual = argument.default_value(); usual && usual->isScalar()) {
        const double value = usual->toScalar().toDouble();
        if (value == 0 || value == 1) number.neutral = value;
      }
      return number;
    }
    case c10::TypeKind::ListType:
      return {source, type.containedType(0)->kind() == c10::TypeKind::OptionalType ? Role::Indices : Role::Plain};
    default:
      return {is_tensor_option(argument.name()) || argument.name() == "generator" ? kAbsent : source, Role::Plain};
  }
}

bool match_arguments(const Arguments& called, const Arguments& functional, Form& form) {
  for (const c10::Argument& argument : functional) {
    int source = place_of(called, argument.name());
    if (source != kAbsent && called[source].is_out()) source = kAbsent;
    if (source == kAbsent ? !is_tensor_option(argument.name()) : *called[source].type() != *argument.type()) {
      return false;
    }
    form.arguments.push_back(describe_argument(argument, source));
  }
  return std::ranges::all_of(called, [&](const c10::Argument& argument) {
    return argument.is_out() || is_ignored(argument.name()) || place_of(functional, argument.name()) != kAbsent;
  });
}

// A functional op gives the new value of an argument `x` that it would have written as a result named `x_out`. Its
// other results go to the `out=` arguments, or to `self`, or to the caller.
bool match_results(const c10::FunctionSchema& called, const Arguments& results, Form& form) {
  const Arguments& arguments = called.arguments();
  form.targets.assign(results.size(), kAbsent);
  std::vector<int> main_targets;
  for (int i = 0; i < std::ssize(arguments); ++i) {
    if (!is_written(arguments[i])) continue;
    const int result = arguments[i].is_out() ? kAbsent : place_of(results, arguments[i].name() + "_out");
    result != kAbsent ? void(form.targets[result] = i) : main_targets.push_back(i);
  }
  for (int r = 0; r < std::ssize(results); ++r) {
    if (form.targets[r] == kAbsent) form.returned.push_back(r);
  }
  form.writes_lists = std::ranges::any_of(results, is_tensor_list);
  if (form.returned.size() != called.returns().size()) return false;
  if (form.writes_lists) return form.returned.empty() && main_targets.empty() && is_tensor_list(arguments[0]);
  if (main_targets.empty()) return true;
  if (main_targets.size() != form.returned.size()) return false;
  for (size_t i = 0; i < main_targets.size(); ++i) form.targets[form.returned[i]] = main_targets[i];
  return true;
}

void describe_overlaps(const ops::Traits& traits, Form& form) {
  if (form.targets[0] == kAbsent) return;
  if (form.targets[0] < form.first_out) {
    form.is_idempotent = traits.has(Trait::Idempotent);
    form.choice = traits.choice;
  }
  if (traits.has(Trait::ReadsAllApart)) form.first_apart = 0;
  if (traits.has(Trait::ReadsRestApart)) form.first_apart = 1;
  if (form.choice == Choice::Slices) form.first_apart = 2;
}

std::optional<Form> match(const c10::OperatorHandle& op, const TableOp& entry) {
  const auto& [definition, table_op] = entry;
  const Arguments& called = op.schema().arguments();
  const Arguments& functional = table_op.schema().arguments();
  Form form;
  if (!match_arguments(called, functional, form) || !match_results(op.schema(), table_op.schema().returns(), form)) {
    return std::nullopt;
  }
  if (std::ranges::count(definition->arguments, "of_transpose") > 0) form.arguments.push_back({0, Role::Contiguity});
  form.name = display_name(op);
  form.op = definition;
  form.argument_count = called.size();
  form.first_out = static_cast<int>(std::ranges::find_if(called, &c10::Argument::is_out) - called.begin());
  form.device_at = place_of(called, "device");
  form.generator_at = place_of(called, "generator");
  form.pin_memory_at = place_of(called, "pin_memory");
  form.stride_rule = definition->traits.strides;
  const bool is_pointwise = table_op.hasTag(at::Tag::pointwise) || is_elementwise(form.stride_rule);
  form.casts_to_target =
      definition->traits.has(Trait::CastsToOut) || (is_pointwise && !definition->traits.has(Trait::NeedsExactOut));
  describe_overlaps(definition->traits, form);
  form.main_argument =
      std::max({0, place_of(functional, "self"), place_of(functional, "input"), place_of(functional, "query")});
  return form;
}

}  // namespace

std::optional<Form> find_form(const c10::OperatorHandle& op) {
  if (!op.schema().name().starts_with(kAten) || is_only_composite(op)) return std::nullopt;
  const std::string name = functional_name(op.schema());
  for (const std::string& base : {name, name + "_functional"}) {
    for (auto [entry, end] = table_ops().equal_range(base); entry != end; ++entry) {
      if (std::optional<Form> form = match(op, entry->second)) return form;
    }
  }
  return std::nullopt;
}

std::optional<c10::OperatorHandle> aten_op(const ops::Op& op) {
  const std::string overload = op.name.substr(std::min(op.without_overload().size() + 1, op.name.size()));
  return c10::Dispatcher::singleton().findSchema({text(kAten, op.without_overload()), overload});
}

Form plain_form(const ops::Op& op, size_t result_count, StrideRule rule) {
  Form form{.name = op.name, .op = &op, .argument_count = op.arguments.size()};
  for (int i = 0; i < std::ssize(op.arguments); ++i) form.arguments.push_back({i, Role::Plain});
  for (int i = 0; i < static_cast<int>(result_count); ++i) form.returned.push_back(i);
  form.targets.assign(result_count, kAbsent);
  form.stride_rule = rule;
  return form;
}

}  // namespace weft::shim
