#include "ops/builder/val.h"

#include <algorithm>
#include <cmath>

#include "ops/builder/complex.h"
#include "ops/builder/views.h"
#include "ops/reference.h"

namespace weft::ops {
namespace {

// Whether x is known to be the same all along `axis`.
bool is_broadcast(Val x, int64_t axis) {
  if (axis < 0 || x.size(axis) == 1) return true;
  const auto* view = x.made_by<prim::View>();
  return view != nullptr && std::ranges::all_of(view->map.steps[axis], [](int64_t step) { return step == 0; });
}

// Adds a Map or a Cast, over only the axes along which an input varies.
Val emit_elementwise(const Primitive& primitive, const Vals& inputs, DType dtype, const Dims& sizes) {
  Dims varying = sizes;
  for (int64_t axis = 0, rank = std::ssize(sizes); axis < rank; ++axis) {
    const auto is_same_along_axis = [&](Val x) { return is_broadcast(x, axis - rank + x.rank()); };
    if (sizes[axis] > 1 && std::ranges::all_of(inputs, is_same_along_axis)) varying[axis] = 1;
  }
  Vals operands;
  for (const Val x : inputs) operands.push_back(view(x, {Placement::whole(x.sizes()).expand(sizes).map, varying}));
  return expand(emit_one(primitive, operands, dtype, varying), sizes);
}

std::optional<Scalar> fold(const ElementOp& function, const Vals& inputs) {
  const DType compute = compute_type(inputs.back().dtype());
  alignas(8) std::array<std::array<std::byte, 8>, 3> lanes{};
  for (size_t k = 0; k < inputs.size(); ++k) {
    const std::optional<Scalar> value = constant_of(inputs[k]);
    if (!value) return std::nullopt;
    value->store(&lanes.at(k), compute);
  }
  const std::array<const void*, 3> operands{&lanes[0], &lanes[1], &lanes[2]};
  function.loop(compute)(&lanes[0], operands.data(), 1);
  return Scalar::load(&lanes[0], compute);
}

// The input that the function would hand on unchanged, if there is one.
Val unchanged_input(std::string_view function, const Vals& in) {
  if ((function == "mul" || function == "div") && is_constant(in[1], 1)) return in[0];
  if (function == "mul" && is_constant(in[0], 1)) return in[1];
  if (function == "add" && is_integer(in[1].dtype()) && is_constant(in[1], 0)) return in[0];
  if (function == "where" && constant_of(in[0])) return in[is_constant(in[0], 0) ? 2 : 1];
  return {};
}

bool all_wrapped(const Vals& operands) {
  return std::ranges::all_of(operands, [](Val x) { return x.is_wrapped(); });
}

Vals bound(std::initializer_list<Operand> operands, Program* program = nullptr) {
  for (const Operand& operand : operands) {
    if (operand.value) program = &operand.value.program();
  }
  check(program != nullptr, "got None, expected a tensor");
  Vals values;
  for (const Operand& operand : operands) {
    values.push_back(operand.value ? operand.value : number(*program, operand.literal));
  }
  return values;
}

Vals promoted(Vals operands, bool to_float = false) {
  DType dtype = result_type(operands);
  if (to_float) dtype = float_type(dtype);
  if (is_inexact(dtype) && all_wrapped(operands)) dtype = promote(dtype, DType::F64);
  for (Val& x : operands) x = cast(x, dtype);
  return operands;
}

Val wrapped_like(Val result, const Vals& operands) { return {result.program(), result.id(), all_wrapped(operands)}; }

Val whole_power(Val x, int exponent) {
  if (exponent == 1) return x;
  if (exponent % 2 != 0) return whole_power(x, exponent - 1) * x;
  const Val root = whole_power(x, exponent / 2);
  return root * root;
}

}  // namespace

Dims Val::sizes() const { return program_->type(id_).sizes; }

std::string to_text(Val x) { return x ? to_text(x.program().type(x.id())) : "None"; }

Vals emit(Program& program, const Primitive& primitive, const Vals& inputs, const std::vector<TensorType>& outputs) {
  Vals results;
  const auto is_empty = [](const TensorType& type) { return element_count(type.sizes) == 0; };
  if (std::ranges::all_of(outputs, is_empty) && !std::holds_alternative<prim::View>(primitive)) {
    for (const TensorType& type : outputs) results.push_back(full(program, type.sizes, 0, type.dtype));
    return results;
  }
  if (std::ranges::any_of(inputs, [](Val x) { return is_complex(x.dtype()); })) {
    return {emit_on_parts(primitive, inputs, outputs[0])};
  }
  std::vector<ValueId> ids;
  for (const Val input : inputs) ids.push_back(input.id());
  for (const ValueId id : program.add(primitive, std::move(ids), outputs)) results.emplace_back(program, id);
  return results;
}

Val emit_one(const Primitive& primitive, const Vals& inputs, DType dtype, const Dims& sizes) {
  return emit(inputs[0].program(), primitive, inputs, {{dtype, sizes}})[0];
}

bool prefers_routine(const Vals& inputs) {
  return inputs[0].program().prefers_routines() &&
         std::ranges::all_of(inputs, [](Val x) { return !x || (x.count() > 0 && !is_complex(x.dtype())); });
}

Vals emit_routine(const prim::Routine& routine, Vals inputs, const std::vector<TensorType>& outputs) {
  std::erase_if(inputs, [](Val x) { return !x; });
  return emit(inputs[0].program(), routine, inputs, outputs);
}

Val emit_sum(const Primitive& primitive, const Vals& inputs, const Dims& sizes) {
  const DType compute = compute_type(inputs[0].dtype());
  if (std::ranges::any_of(inputs, [](Val x) { return x.count() == 0; })) {
    return full(inputs[0].program(), sizes, 0, compute);
  }
  return emit_one(primitive, inputs, compute, sizes);
}

Val number(Program& program, Scalar value) { return {program, full(program, {}, value, value.dtype()).id(), true}; }

Val full(Program& program, const Dims& sizes, Scalar value, DType dtype) {
  element_count(sizes);
  if (is_complex(dtype)) return cast(full(program, sizes, value, real_type(dtype)), dtype);
  return expand(emit(program, prim::Constant{value.rounded_to(dtype)}, {}, {{dtype, {}}})[0], sizes);
}

Val zeros(Val like, const Dims& sizes) { return full(like.program(), sizes, 0, like.dtype()); }

Val iota(Program& program, int64_t length, DType dtype) {
  return cast(emit(program, prim::Iota{}, {}, {{DType::I64, {length}}})[0], dtype);
}

DType position_type(int64_t length) { return length <= (1 << 24) ? DType::F32 : DType::I64; }

std::optional<Scalar> constant_of(Val x) {
  while (x.made_by<prim::View>() != nullptr) x = x.source();
  const auto* constant = x.made_by<prim::Constant>();
  return constant != nullptr ? std::optional(constant->value) : std::nullopt;
}

bool is_constant(Val x, double value) {
  if (is_complex(x.dtype())) return is_constant(real(x), value) && is_constant(imag(x), 0);
  const std::optional<Scalar> constant = constant_of(x);
  return constant && constant->to_double() == value;
}

DType result_type(const Vals& operands) {
  // Tensors with axes decide, then 0-dim tensors, then numbers. A later tier counts only if it is of a higher category.
  std::array<DType, 3> tiers{DType::Bool, DType::Bool, DType::Bool};
  for (const Val x : operands) {
    if (!x) continue;
    DType& tier = tiers[x.is_wrapped() ? 2 : int{x.rank() == 0}];
    const bool takes_default = x.is_wrapped() && is_inexact(x.dtype());
    tier = promote(tier, takes_default ? (is_complex(x.dtype()) ? DType::C64 : DType::F32) : x.dtype());
  }
  DType result = tiers[0];
  for (const DType tier : tiers) {
    if (category(tier) <= category(result)) continue;
    result = is_float(result) ? complex_type(result == DType::BF16 ? DType::F32 : result) : tier;
  }
  return result;
}

DType wide_type(DType dtype) { return is_float(dtype) ? compute_type(dtype) : dtype; }

DType float_type(DType dtype) { return is_inexact(dtype) ? dtype : DType::F32; }

Val cast(Val x, DType dtype) {
  if (x.dtype() == dtype) return {x.program(), x.id()};
  if (is_complex(dtype)) return complex(cast(real(x), real_type(dtype)), cast(imag(x), real_type(dtype)));
  if (is_complex(x.dtype())) return dtype == DType::Bool ? ne(real(x), 0) | ne(imag(x), 0) : cast(real(x), dtype);
  if (const std::optional<Scalar> value = constant_of(x)) return full(x.program(), x.sizes(), *value, dtype);
  const bool undoes_widening = x.made_by<prim::Cast>() != nullptr && x.source().dtype() == dtype &&
                               promote(dtype, x.dtype()) == x.dtype() && category(dtype) == category(x.dtype());
  return undoes_widening ? x.source() : emit_elementwise(prim::Cast{}, {x}, dtype, x.sizes());
}

Val widen(Val x) { return cast(x, wide_type(x.dtype())); }

Val widen_as(Val x, DType dtype) { return cast(x.is_wrapped() ? x : cast(x, dtype), wide_type(dtype)); }

Val map(const ElementOp& function, const Vals& inputs, DType result) {
  const DType dtype = inputs.back().dtype();
  if (is_complex(dtype)) return map_on_parts(function.name, inputs);
  check(function.loop(compute_type(dtype)) != nullptr, "got ", dtype, " operands, expected ",
        function.i64 != nullptr ? "integers" : "floats");
  Dims sizes;
  for (const Val x : inputs) sizes = broadcast_sizes(sizes, x.sizes());
  Program& program = inputs[0].program();
  if (element_count(sizes) == 0) return full(program, sizes, 0, result);
  if (const std::optional<Scalar> value = fold(function, inputs)) return full(program, sizes, *value, result);
  if (const Val same = unchanged_input(function.name, inputs)) return expand(cast(same, result), sizes);
  return emit_elementwise(prim::Map{&function}, inputs, result, sizes);
}

Val apply(std::string_view function, std::initializer_list<Operand> operands) {
  const ElementOp& op = element_op(function);
  const Vals given = bound(operands);
  const Vals inputs = promoted(given, op.i64 == nullptr);
  return wrapped_like(map(op, inputs, inputs[0].dtype()), given);
}

Val predicate(std::string_view function, std::initializer_list<Operand> operands) {
  const Vals given = bound(operands);
  return wrapped_like(map(element_op(function), promoted(given), DType::Bool), given);
}

Val where(Val condition, Operand a, Operand b) {
  Vals given = bound({a, b}, &condition.program());
  const Vals choices = promoted(given);
  given.push_back(condition);
  return wrapped_like(map(element_op("where"), {condition, choices[0], choices[1]}, choices[0].dtype()), given);
}

Val operator+(Operand a, Operand b) { return apply("add", {a, b}); }
Val operator-(Operand a, Operand b) { return apply("sub", {a, b}); }
Val operator*(Operand a, Operand b) { return apply("mul", {a, b}); }
Val operator/(Operand a, Operand b) { return apply("div", {a, b}); }
Val operator-(Val a) { return apply("neg", {a}); }
Val operator<(Operand a, Operand b) { return predicate("lt", {a, b}); }
Val operator<=(Operand a, Operand b) { return predicate("le", {a, b}); }
Val operator>(Operand a, Operand b) { return predicate("gt", {a, b}); }
Val operator>=(Operand a, Operand b) { return predicate("ge", {a, b}); }
Val operator&(Val a, Val b) { return predicate("logical_and", {a, b}); }
Val operator|(Val a, Val b) { return predicate("logical_or", {a, b}); }
Val eq(Operand a, Operand b) { return predicate("eq", {a, b}); }
Val ne(Operand a, Operand b) { return predicate("ne", {a, b}); }
Val maximum(Operand a, Operand b) { return apply("maximum", {a, b}); }
Val minimum(Operand a, Operand b) { return apply("minimum", {a, b}); }
Val clamp(Val x, Operand low, Operand high) { return minimum(maximum(x, low), high); }
Val abs(Val x) { return apply("abs", {x}); }
Val exp(Val x) { return apply("exp", {x}); }
Val log(Val x) { return apply("log", {x}); }
Val log1p(Val x) { return apply("log1p", {x}); }
Val sqrt(Val x) { return apply("sqrt", {x}); }
Val rsqrt(Val x) { return apply("rsqrt", {x}); }
Val sigmoid(Val x) { return apply("sigmoid", {x}); }
Val floor(Val x) { return apply("floor", {x}); }

Val fma(Operand a, Operand b, Operand c) {
  const Vals in = bound({a, b, c});
  if (is_constant(in[0], 1) || is_constant(in[1], 1)) return in[2] + in[0] * in[1];
  return apply("fma", {in[0], in[1], in[2]});
}

Val pow(Val x, Val exponent) {
  constexpr double kLargestProduct = 8;
  const std::optional<Scalar> constant = is_constant(imag(exponent), 0) ? constant_of(real(exponent)) : std::nullopt;
  if (constant && exponent.rank() == 0 && result_type({x, exponent}) == x.dtype()) {
    const double n = constant->to_double();
    if (n == 0) return full(x.program(), x.sizes(), 1, x.dtype());
    if (n >= 1 && n <= kLargestProduct && n == std::floor(n)) return whole_power(x, static_cast<int>(n));
    if (is_inexact(x.dtype())) {
      if (n == 0.5) return sqrt(x);
      if (n == -0.5) return rsqrt(x);
      if (n == -1 || n == -2) return apply("reciprocal", {whole_power(x, static_cast<int>(-n))});
    }
  }
  return apply("pow", {x, exponent});
}

}  // namespace weft::ops
