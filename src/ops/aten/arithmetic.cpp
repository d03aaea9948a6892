// Element-wise arithmetic that takes more than one function of element_ops.cpp.
#include <cmath>
#include <numbers>

#include "ops/aten/families.h"
#include "ops/aten/numbers.h"
#include "ops/builder/complex.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

using std::numbers::pi;

// The alpha of add, or the value of addcmul, for operands like x.
Val factor(const Call& c, Name name, Val x) {
  const Val alpha = c.number(name);
  check(category(alpha.dtype()) <= std::max(category(x.dtype()), 1), "got the factor ", describe(c.value(name)),
        " for ", x.dtype(), " operands, expected ", is_float(x.dtype()) ? "a real number" : "an integer");
  return fill_value(alpha, x.dtype());
}

Val subtract(const Call& c, Val a, Val b) { return a - b * factor(c, "alpha", a); }

Val divide(const Call& c) {
  const std::string mode = c.has("rounding_mode") ? c.string("rounding_mode") : "";
  check(!c.has("rounding_mode") || mode == "floor" || mode == "trunc", "got rounding mode '", mode,
        "', expected None, 'floor' or 'trunc'");
  const DType dtype = operand_type(c.has("rounding_mode") ? NotBool : ToFloat, {c.operand("self"), c.operand("other")});
  return cast(apply(c.has("rounding_mode") ? mode + "_divide" : "div",
                    {widen_as(c.operand("self"), dtype), widen_as(c.operand("other"), dtype)}),
              dtype);
}

Val power(const Call& c, Val x, Val exponent) {
  check(is_inexact(x.dtype()) || !is_constant(c.number("exponent") < 0, 1), "got the exponent ",
        describe(c.value("exponent")), " for integers, expected one that is not negative");
  return pow(x, exponent);
}

Val bound_of(const Call& c, Name name) { return c.has(name) ? c.operand(name) : Val{}; }

Val clamped(const Call& c) {
  Val x = c.self();
  const Val low = bound_of(c, "min");
  const Val high = bound_of(c, "max");
  check(low || high, "got no bound, expected a minimum or a maximum");
  const DType dtype = result_type({x, low, high});
  // An integer bound beyond the dtype's range must not wrap.
  const auto fitted = [&](Val bound, bool is_low) {
    bound = expect_bound(bound, dtype, is_low);
    if (!is_integer(dtype) || bound.dtype() == dtype) return widen_as(bound, dtype);
    const int64_t most = largest_integer(dtype);
    bound = widen_as(bound, DType::I64);
    return widen_as(is_low ? maximum(bound, dtype == DType::U8 ? 0 : -most - 1) : minimum(bound, most), dtype);
  };
  x = widen_as(x, dtype);
  if (low) x = maximum(x, fitted(low, true));
  if (high) x = minimum(x, fitted(high, false));
  return cast(x, dtype);
}

// At a bound, the input takes all of the gradient.
Vals clamp_rule(const Forward& f) {
  const auto bound = [&](Name name, double otherwise) {
    return widen_as(f.has(name) ? f.operand(name) : number(f.program(), otherwise), f.y.dtype());
  };
  const Val x = widen_as(f.self(), f.y.dtype());
  const Val low = bound("min", -kInfinity);
  const Val high = bound("max", kInfinity);
  Vals gradients{where((x >= low) & (x <= high), f.g, 0), where((x < low) & (low <= high), f.g, 0), {}};
  gradients[f.op().place_of("max")] = where((x > high) | (low > high), f.g, 0);
  return gradients;
}

// Starts from the nearer end, so that weights of 0 and 1 are exact.
Val lerp(const Call& c, Val start, Val end, Val weight) {
  expect_held(c.operand("weight"), start.dtype());
  const Val is_near_start = abs(weight) < 0.5;
  return fma(where(is_near_start, weight, weight - 1), end - start, where(is_near_start, start, end));
}

Val is_equal_to_float(Val x, double value) {
  return is_float(x.dtype()) ? eq(x, value) : full(x.program(), x.sizes(), false, DType::Bool);
}

Val nan_to_num(const Call& c, Val x) {
  if (!is_float(x.dtype())) return x;
  const double largest = largest_finite(c.operand("self").dtype());
  const Val above = c.has("neginf") ? where(eq(x, -kInfinity), c.number("neginf"), x) : maximum(x, -largest);
  const Val finite = c.has("posinf") ? where(eq(x, kInfinity), c.number("posinf"), above) : minimum(above, largest);
  return where(ne(x, x), c.has("nan") ? Operand(c.number("nan")) : 0, finite);
}

Val round_to_decimals(const Call& c, Val x) {
  const double decimals = c.real("decimals");
  const double scale = std::pow(10.0, std::abs(decimals));
  return decimals < 0 ? apply("round", {x / scale}) * scale : apply("round", {x * scale}) / scale;
}

Val choose(const Call& c) {
  const Val given = c.tensor("condition");
  const Val condition = given.dtype() == DType::U8 ? cast(given, DType::Bool) : given;
  const DType dtype = result_type({c.operand("self"), c.operand("other")});
  return where(expect_dtype(condition, "condition", DType::Bool), cast(c.operand("self"), dtype),
               cast(c.operand("other"), dtype));
}

Val masked_fill(const Call& c) {
  const Val x = c.self();
  return where(expect_dtype(c.tensor("mask"), "mask", DType::Bool), fill_value(c.number("value"), x.dtype()), x);
}

Val triangle(const Call& c) {
  const Val x = expect_rank(c.self(), "input", 2, INT64_MAX);
  const DType dtype = position_type(checked_add(x.size(-2), x.size(-1)));
  const int64_t offset = std::clamp(c.integer("diagonal"), -x.size(-2), x.size(-1));
  const Val diagonal = unsqueeze(iota(c.program(), x.size(-2), dtype) + offset, 1);
  const Val column = iota(c.program(), x.size(-1), dtype);
  return where(c.op().traits.choice == Choice::AboveDiagonal ? column <= diagonal : column >= diagonal, x, false);
}

}  // namespace

void add_arithmetic(Registry& table) {
  table.add("add.Tensor add.Scalar(self, other, alpha)", {TakesComplex, Common, RunTimeOperand},
            [](const Call& c, Val a, Val b) { return fma(b, factor(c, "alpha", a), a); });
  table.add("sub.Tensor sub.Scalar(self, other, alpha)", {TakesComplex, NotBool, RunTimeOperand}, subtract);
  table.add("rsub.Tensor rsub.Scalar(self, other, alpha)", {TakesComplex, NotBool, ElementwiseFromLast},
            [](const Call& c, Val a, Val b) { return subtract(c, b, a); });
  table.add("div.Tensor_mode div.Scalar_mode(self, other, rounding_mode)", {Elementwise, TakesComplex}, divide);
  table.add("pow.Tensor_Scalar(self, exponent)", {TakesComplex, Common, InFloat32}, power);
  table.add("addcmul(self, tensor1, tensor2, value)", {TakesComplex, NotBool, InWidest},
            [](const Call& c, Val x, Val a, Val b) { return fma(a * factor(c, "value", x), b, x); });
  table.add("addcdiv(self, tensor1, tensor2, value)", {TakesComplex, FloatOnly, InWidest},
            [](const Call& c, Val x, Val a, Val b) { return x + a * factor(c, "value", x) / b; });
  table.add("lerp.Scalar lerp.Tensor(self, end, weight)", {FloatOnly, TakesComplex}, lerp);

  table.add(
      "clamp clamp.Tensor(self, min, max) clamp_min clamp_min.Tensor(self, min) clamp_max clamp_max.Tensor(self, max)",
      {Elementwise, clamp_rule}, clamped);
  table.add("where.self(condition, self, other)", {Elementwise, TakesComplex}, choose);
  table.add("masked_fill.Scalar masked_fill.Tensor(self, mask, value)", {Choice::Mask, TakesComplex}, masked_fill);
  table.add("tril(self, diagonal)", {Choice::AboveDiagonal, TakesComplex}, triangle);
  table.add("triu(self, diagonal)", {Choice::BelowDiagonal, TakesComplex}, triangle);
  table.add("bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor(self, other)", Bitwise,
            [](const Call&, Val a, Val b) {
              return a.dtype() == DType::Bool ? a & b : apply("bitwise_and", {a, b});
            });
  table.add("bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor(self, other)", Bitwise,
            [](const Call&, Val a, Val b) {
              return a.dtype() == DType::Bool ? a | b : apply("bitwise_or", {a, b});
            });
  table.add("bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor(self, other)", Bitwise,
            [](const Call&, Val a, Val b) {
              return a.dtype() == DType::Bool ? ne(a, b) : apply("bitwise_xor", {a, b});
            });
  table.add("bitwise_not(self)", Bitwise,
            [](const Call&, Val x) { return x.dtype() == DType::Bool ? eq(x, false) : -1 - x; });

  table.add("isnan(self)", {Predicate, TakesComplex}, [](const Call&, Val x) { return ne(x, x); });
  table.add("isinf(self)", {Predicate, TakesComplex}, [](const Call&, Val x) {
    const Val is_infinite = is_equal_to_float(abs(real(x)), kInfinity);
    return is_complex(x.dtype()) ? is_infinite | eq(abs(imag(x)), kInfinity) : is_infinite;
  });
  table.add("isposinf(self)", Predicate, [](const Call&, Val x) { return is_equal_to_float(x, kInfinity); });
  table.add("isneginf(self)", Predicate, [](const Call&, Val x) { return is_equal_to_float(x, -kInfinity); });
  table.add("nan_to_num(self, nan, posinf, neginf)", {Common, Preserved}, nan_to_num);

  table.add("frac(self)", FloatOnly, [](const Call&, Val x) { return x - apply("trunc", {x}); });
  table.add("round.decimals(self, decimals)", FloatOnly, round_to_decimals);
  table.add("deg2rad(self)", {ToFloat, Preserved}, [](const Call&, Val x) { return x * (pi / 180); });
  table.add("rad2deg(self)", {ToFloat, Preserved}, [](const Call&, Val x) { return x * (180 / pi); });
  table.add("sinc(self)", {ToFloat, TakesComplex},
            [](const Call&, Val x) { return where(eq(x, 0), 1, apply("sin", {x * pi}) / (x * pi)); });
  table.add("heaviside(self, values)", Common,
            [](const Call&, Val x, Val at_zero) { return where(eq(x, 0), at_zero, cast(x > 0, x.dtype())); });
}

}  // namespace weft::ops
