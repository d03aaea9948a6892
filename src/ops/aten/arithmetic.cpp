// Element-wise arithmetic that takes more than one function of element_ops.cpp.
#include <cmath>
#include <numbers>

#include "ops/aten/families.h"
#include "ops/aten/numbers.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

using enum Promotion;
using std::numbers::pi;

// The alpha of add, or the value of addcmul, for operands like x.
Val factor(const Call& c, size_t i, Val x) {
  const Val alpha = c.number(i);
  check(is_float(x.dtype()) || !is_float(alpha.dtype()), "got the factor ", describe(c.value(i)), " for ", x.dtype(),
        " operands, expected an integer");
  return fill_value(alpha, x.dtype());
}

Val subtract(const Call& c, Val a, Val b) { return a - b * factor(c, 2, a); }

Val divide(const Call& c) {
  const std::string mode = c.has(2) ? c.string(2) : "";
  check(!c.has(2) || mode == "floor" || mode == "trunc", "got rounding mode '", mode,
        "', expected None, 'floor' or 'trunc'");
  const DType dtype = operand_type(c.has(2) ? NotBool : ToFloat, {c.operand(0), c.operand(1)});
  return cast(
      apply(c.has(2) ? mode + "_divide" : "div", {widen_as(c.operand(0), dtype), widen_as(c.operand(1), dtype)}),
      dtype);
}

Val power(const Call& c, Val x, Val exponent) {
  check(is_float(x.dtype()) || !is_constant(c.number(1) < 0, 1), "got the exponent ", describe(c.value(1)),
        " for integers, expected one that is not negative");
  return pow(x, exponent);
}

// Either bound may be absent.
Val clamped(Val x, Val low, Val high) {
  check(low || high, "got no bound, expected a minimum or a maximum");
  const DType dtype = result_type({x, low, high});
  // Integers are compared as int64, so that a bound outside their range does not wrap.
  const DType compute = is_integer(dtype) ? DType::I64 : dtype;
  x = widen_as(x, compute);
  if (low) x = maximum(x, widen_as(expect_bound(low, dtype, true), compute));
  if (high) x = minimum(x, widen_as(expect_bound(high, dtype, false), compute));
  return cast(x, dtype);
}

Val optional_operand(const Call& c, size_t i) { return c.has(i) ? c.operand(i) : Val{}; }

// Starts from the nearer end, so that weights of 0 and 1 are exact.
Val lerp(const Call& c, Val start, Val end, Val weight) {
  expect_held(c.operand(2), start.dtype());
  const Val is_near_start = abs(weight) < 0.5;
  return fma(where(is_near_start, weight, weight - 1), end - start, where(is_near_start, start, end));
}

Val bitwise(const Call& c, Val a, Val b) {
  const std::string_view function = c.name().substr(0, c.name().find('.'));
  if (a.dtype() != DType::Bool) return apply(function, {a, b});
  if (function == "bitwise_xor") return ne(a, b);
  return function == "bitwise_and" ? a & b : a | b;
}

Val is_equal_to_float(Val x, double value) {
  return is_float(x.dtype()) ? eq(x, value) : full(x.program(), x.sizes(), false, DType::Bool);
}

Val nan_to_num(const Call& c, Val x) {
  if (!is_float(x.dtype())) return x;
  const double largest = largest_finite(c.operand(0).dtype());
  const auto given_or = [&](size_t i, double otherwise) { return c.has(i) ? Operand(c.number(i)) : otherwise; };
  const Val finite = where(eq(x, kInfinity), given_or(2, largest), where(eq(x, -kInfinity), given_or(3, -largest), x));
  return where(ne(x, x), given_or(1, 0), finite);
}

Val round_to_decimals(const Call& c, Val x) {
  const double decimals = c.real(1);
  const double scale = std::pow(10.0, std::abs(decimals));
  return decimals < 0 ? apply("round", {x / scale}) * scale : apply("round", {x * scale}) / scale;
}

Val choose(const Call& c) {
  const Val given = c.tensor(0);
  const Val condition = given.dtype() == DType::U8 ? cast(given, DType::Bool) : given;
  const DType dtype = result_type({c.operand(1), c.operand(2)});
  return where(expect_dtype(condition, "condition", DType::Bool), cast(c.operand(1), dtype), cast(c.operand(2), dtype));
}

Val masked_fill(const Call& c) {
  const Val x = c.tensor(0);
  return where(expect_dtype(c.tensor(1), "mask", DType::Bool), fill_value(c.number(2), x.dtype()), x);
}

Val triangle(const Call& c) {
  const Val x = expect_rank(c.tensor(0), "input", 2, INT64_MAX);
  const DType dtype = position_type(checked_add(x.size(-2), x.size(-1)));
  const int64_t offset = std::clamp(c.integer(1), -x.size(-2), x.size(-1));
  const Val diagonal = unsqueeze(iota(c.program(), x.size(-2), dtype) + offset, 1);
  const Val column = iota(c.program(), x.size(-1), dtype);
  return where(c.name() == "tril" ? column <= diagonal : column >= diagonal, x, false);
}

}  // namespace

void add_arithmetic(Registry& table) {
  table.add("add.Tensor add.Scalar", Common, [](const Call& c, Val a, Val b) { return fma(b, factor(c, 2, a), a); });
  table.add("sub.Tensor sub.Scalar", NotBool, subtract);
  table.add("rsub.Tensor rsub.Scalar", NotBool, [](const Call& c, Val a, Val b) { return subtract(c, b, a); });
  table.add("div.Tensor_mode div.Scalar_mode", divide);
  table.add("pow.Tensor_Scalar", Common, power);
  table.add("addcmul", NotBool, [](const Call& c, Val x, Val a, Val b) { return fma(a * factor(c, 3, x), b, x); });
  table.add("addcdiv", FloatOnly, [](const Call& c, Val x, Val a, Val b) { return x + a * factor(c, 3, x) / b; });
  table.add("lerp.Scalar lerp.Tensor", FloatOnly, lerp);

  table.add("clamp clamp.Tensor",
            [](const Call& c) { return clamped(c.tensor(0), optional_operand(c, 1), optional_operand(c, 2)); });
  table.add("clamp_min clamp_min.Tensor", [](const Call& c) { return clamped(c.tensor(0), c.operand(1), {}); });
  table.add("clamp_max clamp_max.Tensor", [](const Call& c) { return clamped(c.tensor(0), {}, c.operand(1)); });
  table.add("where.self", choose);
  table.add("masked_fill.Scalar masked_fill.Tensor", masked_fill);
  table.add("tril triu", triangle);

  table.add(
      "bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor bitwise_or.Tensor bitwise_or.Scalar "
      "bitwise_or.Scalar_Tensor bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor",
      Bitwise, bitwise);
  table.add("bitwise_not", Bitwise,
            [](const Call&, Val x) { return x.dtype() == DType::Bool ? eq(x, false) : -1 - x; });

  table.add("isnan", Predicate, [](const Call&, Val x) { return ne(x, x); });
  table.add("isinf", Predicate, [](const Call&, Val x) { return is_equal_to_float(abs(x), kInfinity); });
  table.add("isposinf", Predicate, [](const Call&, Val x) { return is_equal_to_float(x, kInfinity); });
  table.add("isneginf", Predicate, [](const Call&, Val x) { return is_equal_to_float(x, -kInfinity); });
  table.add("nan_to_num", Common, nan_to_num);

  table.add("frac", FloatOnly, [](const Call&, Val x) { return x - apply("trunc", {x}); });
  table.add("round.decimals", FloatOnly, round_to_decimals);
  table.add("deg2rad", ToFloat, [](const Call&, Val x) { return x * (pi / 180); });
  table.add("rad2deg", ToFloat, [](const Call&, Val x) { return x * (180 / pi); });
  table.add("sinc", ToFloat, [](const Call&, Val x) { return where(eq(x, 0), 1, apply("sin", {x * pi}) / (x * pi)); });
  table.add("heaviside", Common,
            [](const Call&, Val x, Val at_zero) { return where(eq(x, 0), at_zero, cast(x > 0, x.dtype())); });
}

}  // namespace weft::ops
