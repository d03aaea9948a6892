// Activation functions, softmax, and their gradients.
#include <numbers>

#include "ops/aten/families.h"
#include "ops/aten/numbers.h"
#include "ops/builder/reduce.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

using enum Promotion;

constexpr double kRootHalf = std::numbers::sqrt2 / 2;
constexpr double kNormalPeak = kRootHalf * std::numbers::inv_sqrtpi;
// The tanh form of GELU is x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x)).
constexpr double kGeluLinear = 4 * kNormalPeak;
constexpr double kGeluCubic = kGeluLinear * 0.044715;

bool is_tanh_form(const std::string& approximation) {
  check(approximation == "none" || approximation == "tanh", "got approximation '", approximation,
        "', expected 'none' or 'tanh'");
  return approximation == "tanh";
}

Val normal_cdf(Val x, bool tanh_form) {
  if (tanh_form) return sigmoid(x * fma(x * x, kGeluCubic, kGeluLinear));
  return fma(apply("erf", {x * kRootHalf}), 0.5, 0.5);
}

Val gelu_backward(const Call& c, Val g, Val x) {
  const bool tanh_form = is_tanh_form(c.string(2));
  const Val cdf = normal_cdf(x, tanh_form);
  const Val density =
      tanh_form ? cdf * (1 - cdf) * fma(x * x, 3 * kGeluCubic, kGeluLinear) : exp(x * x * -0.5) * kNormalPeak;
  return g * fma(x, density, cdf);
}

Val hardtanh(const Call& c, Val x) {
  const DType compute = compute_type(x.dtype());
  const auto bound = [&](size_t i) { return cast(expect_bound(c.number(i), c.operand(0).dtype(), i == 1), compute); };
  return clamp(cast(x, compute), bound(1), bound(2));
}

// A number that is used in the dtype that x is computed in.
Val parameter(const Call& c, size_t i, Val x) { return expect_held(c.number(i), x.dtype()); }

Val elu(Val x, Val alpha, Operand scale, Val input_scale) {
  return where(x > 0, x * scale, apply("expm1", {x * input_scale}) * (alpha * scale));
}

Val celu(const Call& c, Val x) {
  check(!is_constant(c.number(1), 0), "ZeroDivisionError: got an alpha of 0, expected any other");
  return elu(x, parameter(c, 1, x), 1, 1 / c.number(1));
}

Val elu_backward(const Call& c) {
  check(!c.flag(4) || !is_constant(c.number(1) < 0, 1),
        "got a negative alpha and only the result of an in-place call, "
        "which does not tell the input's sign, expected a call that is not in place");
  const DType dtype = operand_type(FloatOnly, {c.tensor(0), c.tensor(5)});
  const Val g = widen_as(c.tensor(0), dtype);
  const Val x = widen_as(c.tensor(5), dtype);
  const Val saturation = c.number(1) * c.number(2);
  const Val slope = c.flag(4) ? x + saturation : exp(x * c.number(3)) * saturation;
  return cast(where(x <= 0, g * c.number(3) * slope, g * c.number(2)), dtype);
}

Val softplus(const Call& c, Val x) {
  const Val scaled = x * parameter(c, 1, x);
  return where(scaled > parameter(c, 2, x), x, log1p(exp(scaled)) / c.number(1));
}

Val softplus_backward(const Call& c, Val g, Val x) {
  const Val scaled = x * c.number(2);
  return where(scaled > c.number(3), g, g * sigmoid(scaled));
}

Val mish_gate(Val x) { return apply("tanh", {log1p(exp(x))}); }

Val logit(const Call& c, Val x) {
  if (c.has(1) && c.real(1) >= 0) x = where(x < c.real(1), c.real(1), minimum(x, 1 - c.real(1)));
  return log(x / (1 - x));
}

Val logit_backward(const Call& c, Val g, Val x) {
  const bool clamps = c.has(2) && c.real(2) >= 0;
  const double low = clamps ? c.real(2) : 0;
  return where((x < low) | (x > 1 - low), clamps ? 0 : kNan, g / abs(x * (1 - x)));  // abs for -0
}

// The threshold as x's own dtype holds it, which is how the shrinking functions compare.
Val is_shrunk(Val x, Val threshold, DType dtype) { return abs(x) <= widen(fill_value(threshold, dtype)); }

Val softshrink(const Call& c, Val x) {
  check(!is_constant(c.number(1) < 0, 1), "got lambda ", describe(c.value(1)), ", expected it not to be negative");
  return x - clamp(x, -c.number(1), expect_held(c.number(1), c.operand(0).dtype()));
}

Vals prelu_backward(const Call& c) {
  const Val x = expect_float(c.tensor(1), "input");
  const Val g = widen(expect_dtype(c.tensor(0), "gradient", x.dtype()));
  const Val weight = widen(expect_dtype(c.tensor(2), "weight", x.dtype()));
  const Val dx = where(x > 0, g, g * weight);
  return {cast(dx, x.dtype()), expand(cast(where(x > 0, 0, g * widen(x)), x.dtype()), dx.sizes())};
}

// The value and the gate.
std::array<Val, 2> glu_halves(Val x, int64_t axis) {
  expect_rank(expect_float(x, "input"), "input", 1, INT64_MAX);
  check(x.size(axis) % 2 == 0, "got ", x, ", expected an even size on axis ", axis);
  const int64_t half = x.size(axis) / 2;
  return {widen(narrow(x, axis, 0, half)), sigmoid(widen(narrow(x, axis, half, half)))};
}

Val glu(const Call& c) {
  const Val x = c.tensor(0);
  const auto [value, gate] = glu_halves(x, c.axis(1, x.rank()));
  return cast(value * gate, x.dtype());
}

Val glu_backward(const Call& c) {
  const Val x = c.tensor(1);
  const int64_t axis = c.axis(2, x.rank());
  const auto [value, gate] = glu_halves(x, axis);
  const Val dvalue = widen_as(expect_sizes(c.tensor(0), "gradient", value.sizes()), x.dtype()) * gate;
  return concatenate({cast(dvalue, x.dtype()), cast(dvalue * value * (1 - gate), x.dtype())}, axis);
}

Val softmax(const Call& c) {
  const bool is_safe = c.name() == "_safe_softmax";
  const Val given = expect_float(is_safe ? cast(c.tensor(0), c.dtype(2, c.tensor(0).dtype())) : c.tensor(0), "input");
  const DType dtype = !is_safe && c.flag(2) ? DType::F32 : given.dtype();
  const Dims axes = c.axes(1, given.rank());
  if (given.count() == 0) return cast(given, dtype);

  const Val x = widen(given);
  const Val top = reduce(Reduction::Max, x, axes);
  const Val is_masked = is_safe ? eq(top, -kInfinity) : number(c.program(), false);
  const Val shifted = x - where(is_masked, 0, top);
  const Val norm = sum(exp(shifted), axes);
  return cast(c.name() == "_log_softmax" ? shifted - log(norm) : exp(shifted) * where(is_masked, 0, 1 / norm), dtype);
}

Val softmax_backward(const Call& c) {
  const Val y = widen(expect_float(c.tensor(1), "output"));
  const Val g = cast(expect_sizes(c.tensor(0), "gradient", y.sizes()), y.dtype());
  const Dims axes = c.axes(2, y.rank());
  const Val dx = c.name_has("log") ? fma(exp(y), -sum(g, axes), g) : y * (g - sum(g * y, axes));
  return cast(
      dx, c.tensor(0).dtype() == DType::F32 && c.dtype(3, y.dtype()) == DType::F16 ? DType::F16 : c.tensor(0).dtype());
}

}  // namespace

void add_activations(Registry& table) {
  table.add("relu", NotBool, [](const Call&, Val x) { return maximum(x, 0); });
  table.add("threshold", NotBool, [](const Call& c, Val x) {
    return where(x <= fill_value(c.number(1), x.dtype()),
                 cast(expect_held(c.number(2), c.operand(0).dtype()), x.dtype()), x);
  });
  table.add("threshold_backward", NotBool,
            [](const Call& c, Val g, Val x) { return where(x <= cast(c.number(2), x.dtype()), 0, g); });
  table.add("hardtanh", NotBool, hardtanh);
  table.add("hardtanh_backward", FloatOnly, [](const Call& c, Val g, Val x) {
    return where(predicate("outside", {x, c.number(2), c.number(3)}), 0, g);
  });
  table.add("leaky_relu", FloatOnly, [](const Call& c, Val x) { return where(x > 0, x, x * parameter(c, 1, x)); });
  table.add("leaky_relu_backward", FloatOnly, [](const Call& c, Val g, Val x) {
    check(!c.flag(3) || !is_constant(c.number(2) < 0, 1),
          "got a negative slope and only the result, expected the input");
    return where(x > 0, g, g * c.number(2));
  });
  table.add("_prelu_kernel", FloatOnly, [](const Call&, Val x, Val weight) { return where(x > 0, x, x * weight); });
  table.add("_prelu_kernel_backward", prelu_backward);
  table.add("elu", FloatOnly,
            [](const Call& c, Val x) { return elu(x, parameter(c, 1, x), parameter(c, 2, x), parameter(c, 3, x)); });
  table.add("celu", FloatOnly, celu);
  table.add("elu_backward", elu_backward);

  table.add("gelu", FloatOnly, [](const Call& c, Val x) { return x * normal_cdf(x, is_tanh_form(c.string(1))); });
  table.add("gelu_backward", FloatOnly, gelu_backward);
  table.add("silu", FloatOnly, [](const Call&, Val x) { return x * sigmoid(x); });
  table.add("silu_backward", FloatOnly,
            [](const Call&, Val g, Val x) { return g * sigmoid(x) * fma(x, 1 - sigmoid(x), 1); });
  table.add("mish", FloatOnly, [](const Call&, Val x) { return x * mish_gate(x); });
  table.add("mish_backward", FloatOnly, [](const Call&, Val g, Val x) {
    const Val gate = mish_gate(x);
    return g * fma(x * sigmoid(x), 1 - gate * gate, gate);
  });
  table.add("softplus", FloatOnly, softplus);
  table.add("softplus_backward", FloatOnly, softplus_backward);
  table.add("sigmoid_backward", FloatOnly, [](const Call&, Val g, Val y) { return g * (1 - y) * y; });
  table.add("tanh_backward", FloatOnly, [](const Call&, Val g, Val y) { return g * (1 - y * y); });
  table.add("logit", ToFloat, logit);
  table.add("logit_backward", ToFloat, logit_backward);
  table.add("log_sigmoid_forward", [](const Call& c) {
    const Val x = expect_float(c.tensor(0), "input");
    const Val decay = exp(-abs(widen(x)));
    return Vals{cast(minimum(widen(x), 0) - log1p(decay), x.dtype()), cast(decay, x.dtype())};
  });
  table.add("log_sigmoid_backward", FloatOnly, [](const Call&, Val g, Val x) { return g * sigmoid(-x); });

  table.add("hardsigmoid", FloatOnly, [](const Call&, Val x) { return clamp(x + 3, 0, 6) / 6; });
  table.add("hardsigmoid_backward", FloatOnly, [](const Call&, Val g, Val x) { return where(abs(x) < 3, g / 6, 0); });
  table.add("hardswish", FloatOnly, [](const Call&, Val x) { return x * clamp(x + 3, 0, 6) / 6; });
  table.add("hardswish_backward", FloatOnly,
            [](const Call&, Val g, Val x) { return where(x <= -3, 0, where(x < 3, g * fma(x, 1.0 / 3, 0.5), g)); });
  table.add("hardshrink", FloatOnly,
            [](const Call& c, Val x) { return where(is_shrunk(x, c.number(1), c.operand(0).dtype()), 0, x); });
  table.add("softshrink", FloatOnly, softshrink);
  table.add("hardshrink_backward softshrink_backward", FloatOnly,
            [](const Call& c, Val g, Val x) { return where(is_shrunk(x, c.number(2), c.operand(1).dtype()), 0, g); });

  table.add("glu", glu);
  table.add("glu_backward", glu_backward);
  table.add("_softmax _log_softmax _safe_softmax", softmax);
  table.add("_softmax_backward_data _log_softmax_backward_data", softmax_backward);
}

}  // namespace weft::ops
