// Activation functions, softmax, and their gradients.
#include <numbers>

#include "ops/aten/families.h"
#include "ops/aten/numbers.h"
#include "ops/builder/complex.h"
#include "ops/builder/reduce.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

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
  const bool tanh_form = is_tanh_form(c.string("approximate"));
  const Val cdf = normal_cdf(x, tanh_form);
  const Val density =
      tanh_form ? cdf * (1 - cdf) * fma(x * x, 3 * kGeluCubic, kGeluLinear) : exp(x * x * -0.5) * kNormalPeak;
  return g * fma(x, density, cdf);
}

Val hardtanh(const Call& c, Val x) {
  const DType compute = compute_type(x.dtype());
  const auto bound = [&](Name name, bool is_lower) {
    return cast(expect_bound(c.number(name), c.operand("self").dtype(), is_lower), compute);
  };
  return clamp(cast(x, compute), bound("min_val", true), bound("max_val", false));
}

// A number that is used in the dtype that x is computed in.
Val parameter(const Call& c, Name name, Val x) { return expect_held(c.number(name), x.dtype()); }

Val elu(Val x, Val alpha, Operand scale, Val input_scale) {
  return where(x > 0, x * scale, apply("expm1", {x * input_scale}) * (alpha * scale));
}

Val celu(const Call& c, Val x) {
  check(!is_constant(c.number("alpha"), 0), "ZeroDivisionError: got an alpha of 0, expected any other");
  return elu(x, parameter(c, "alpha", x), 1, 1 / c.number("alpha"));
}

Val elu_backward(const Call& c) {
  check(!c.flag("is_result") || !is_constant(c.number("alpha") < 0, 1),
        "got a negative alpha and only the result of an in-place call, "
        "which does not tell the input's sign, expected a call that is not in place");
  const DType dtype = operand_type(FloatOnly, {c.grad(), c.tensor("self_or_result")});
  const Val g = widen_as(c.grad(), dtype);
  const Val x = widen_as(c.tensor("self_or_result"), dtype);
  const Val saturation = c.number("alpha") * c.number("scale");
  const Val slope = c.flag("is_result") ? x + saturation : exp(x * c.number("input_scale")) * saturation;
  return cast(where(x <= 0, g * c.number("input_scale") * slope, g * c.number("scale")), dtype);
}

Val softplus(const Call& c, Val x) {
  const Val scaled = x * parameter(c, "beta", x);
  return where(scaled > parameter(c, "threshold", x), x, log1p(exp(scaled)) / c.number("beta"));
}

Val softplus_backward(const Call& c, Val g, Val x) {
  const Val scaled = x * c.number("beta");
  return where(scaled > c.number("threshold"), g, g * sigmoid(scaled));
}

Val mish_gate(Val x) { return apply("tanh", {log1p(exp(x))}); }

Val logit(const Call& c, Val x) {
  if (c.has("eps") && c.real("eps") >= 0) x = where(x < c.real("eps"), c.real("eps"), minimum(x, 1 - c.real("eps")));
  return log(x / (1 - x));
}

Val logit_backward(const Call& c, Val g, Val x) {
  const bool clamps = c.has("eps") && c.real("eps") >= 0;
  const double low = clamps ? c.real("eps") : 0;
  return where((x < low) | (x > 1 - low), clamps ? 0 : kNan, g / abs(x * (1 - x)));  // abs for -0
}

// The threshold as x's own dtype holds it, which is how the shrinking functions compare.
Val is_shrunk(Val x, Val threshold, DType dtype) { return abs(x) <= widen(fill_value(threshold, dtype)); }

Val softshrink(const Call& c, Val x) {
  check(!is_constant(c.number("lambd") < 0, 1), "got lambda ", describe(c.value("lambd")),
        ", expected it not to be negative");
  return x - clamp(x, -c.number("lambd"), expect_held(c.number("lambd"), c.operand("self").dtype()));
}

Vals prelu_backward(const Call& c) {
  const Val x = expect_float(c.self(), "input");
  const Val g = widen(expect_dtype(c.grad(), "gradient", x.dtype()));
  const Val weight = widen(expect_dtype(c.tensor("weight"), "weight", x.dtype()));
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
  const Val x = c.self();
  const auto [value, gate] = glu_halves(x, c.axis(x.rank()));
  return cast(value * gate, x.dtype());
}

Val glu_backward(const Call& c) {
  const Val x = c.self();
  const int64_t axis = c.axis(x.rank());
  const auto [value, gate] = glu_halves(x, axis);
  const Val dvalue = widen_as(expect_sizes(c.grad(), "gradient", value.sizes()), x.dtype()) * gate;
  return concatenate({cast(dvalue, x.dtype()), cast(dvalue * value * (1 - gate), x.dtype())}, axis);
}

Val softmax(const Call& c) {
  const Val given = expect_float(cast(c.self(), c.dtype(c.self().dtype())), "input");
  const DType dtype = c.flag("half_to_float", false) ? DType::F32 : given.dtype();
  const Dims axes = c.axes(given.rank());
  if (given.count() == 0) return cast(given, dtype);

  const Val x = widen(given);
  const Val top = reduce(Reduction::Max, x, axes);
  const Val is_masked = c.has("safe") ? eq(top, -kInfinity) : number(c.program(), false);
  const Val shifted = x - where(is_masked, 0, top);
  const Val norm = sum(exp(shifted), axes);
  return cast(c.has("log") ? shifted - log(norm) : exp(shifted) * where(is_masked, 0, 1 / norm), dtype);
}

Val softmax_backward(const Call& c) {
  const Val y = widen(expect_float(c.tensor("output"), "output"));
  const Val g = cast(expect_sizes(c.grad(), "gradient", y.sizes()), y.dtype());
  const Dims axes = c.axes(y.rank());
  const Val dx = c.has("log") ? fma(exp(y), -sum(g, axes), g) : y * (g - sum(g * y, axes));
  const bool was_widened = c.grad().dtype() == DType::F32 && c.dtype(y.dtype(), "input_dtype") == DType::F16;
  return cast(dx, was_widened ? DType::F16 : c.grad().dtype());
}

Vals softmax_rule(const Forward& f) { return f.backward({{"output", f.y}, {"input_dtype", f.y.dtype()}}); }
Vals relu_rule(const Forward& f) { return f.backward({{"self", f.y}, {"threshold", 0}}); }

}  // namespace

void add_activations(Registry& table) {
  table.add("relu[backward=threshold_backward](self)", {NotBool, relu_rule},
            [](const Call&, Val x) { return maximum(x, 0); });
  table.add("threshold(self, threshold, value)", {NotBool, Idempotent}, [](const Call& c, Val x) {
    return where(x <= fill_value(c.number("threshold"), x.dtype()),
                 cast(expect_held(c.number("value"), c.operand("self").dtype()), x.dtype()), x);
  });
  table.add("threshold_backward(grad, self, threshold)", {NotBool, ElementwiseFromLast},
            [](const Call& c, Val g, Val x) { return where(x <= cast(c.number("threshold"), x.dtype()), 0, g); });
  table.add("hardtanh(self, min_val, max_val)", {NotBool, backward_op}, hardtanh);
  table.add("hardtanh_backward(grad, self, min_val, max_val)", FloatOnly, [](const Call& c, Val g, Val x) {
    return where(predicate("outside", {x, c.number("min_val"), c.number("max_val")}), 0, g);
  });
  table.add("leaky_relu(self, negative_slope)", FloatOnly,
            [](const Call& c, Val x) { return where(x > 0, x, x * parameter(c, "negative_slope", x)); });
  table.add("leaky_relu_backward(grad, self, negative_slope, self_is_result)", {FloatOnly, ElementwiseFromLast},
            [](const Call& c, Val g, Val x) {
              check(!c.flag("self_is_result") || !is_constant(c.number("negative_slope") < 0, 1),
                    "got a negative slope and only the result, expected the input");
              return where(x > 0, g, g * c.number("negative_slope"));
            });
  table.add("_prelu_kernel(self, weight)", FloatOnly,
            [](const Call&, Val x, Val weight) { return where(x > 0, x, x * weight); });
  table.add("_prelu_kernel_backward(grad, self, weight)", Elementwise, prelu_backward);
  table.add("elu(self, alpha, scale, input_scale)", FloatOnly, [](const Call& c, Val x) {
    return elu(x, parameter(c, "alpha", x), parameter(c, "scale", x), parameter(c, "input_scale", x));
  });
  table.add("celu(self, alpha)", FloatOnly, celu);
  table.add("elu_backward(grad, alpha, scale, input_scale, is_result, self_or_result)", Elementwise, elu_backward);

  table.add("gelu(self, approximate)", {FloatOnly, backward_op},
            [](const Call& c, Val x) { return x * normal_cdf(x, is_tanh_form(c.string("approximate"))); });
  table.add("gelu_backward(grad, self, approximate)", FloatOnly, gelu_backward);
  table.add("silu(self)", {FloatOnly, backward_op}, [](const Call&, Val x) { return x * sigmoid(x); });
  table.add("silu_backward(grad, self)", FloatOnly,
            [](const Call&, Val g, Val x) { return g * sigmoid(x) * fma(x, 1 - sigmoid(x), 1); });
  table.add("mish(self)", {FloatOnly, backward_op}, [](const Call&, Val x) { return x * mish_gate(x); });
  table.add("mish_backward(grad, self)", FloatOnly, [](const Call&, Val g, Val x) {
    const Val gate = mish_gate(x);
    return g * fma(x * sigmoid(x), 1 - gate * gate, gate);
  });
  table.add("softplus(self, beta, threshold)", {FloatOnly, InFloat32, backward_op}, softplus);
  table.add("softplus_backward(grad, self, beta, threshold)", FloatOnly, softplus_backward);
  table.add("sigmoid_backward(grad, output)", {FloatOnly, TakesComplex},
            [](const Call&, Val g, Val y) { return g * (1 - conj(y)) * conj(y); });
  table.add("tanh_backward(grad, output)", {FloatOnly, TakesComplex},
            [](const Call&, Val g, Val y) { return g * conj(1 - y * y); });
  table.add("logit(self, eps)", ToFloat, logit);
  table.add("logit_backward(grad, self, eps)", ToFloat, logit_backward);
  table.add("log_sigmoid_forward(self)", [](const Call& c) {
    const Val x = expect_float(c.self(), "input");
    const Val decay = exp(-abs(widen(x)));
    return Vals{cast(minimum(widen(x), 0) - log1p(decay), x.dtype()), cast(decay, x.dtype())};
  });
  table.add("log_sigmoid_backward(grad, self)", {FloatOnly, Contiguous},
            [](const Call&, Val g, Val x) { return g * sigmoid(-x); });

  table.add("hardsigmoid(self)", {FloatOnly, backward_op}, [](const Call&, Val x) { return clamp(x + 3, 0, 6) / 6; });
  table.add("hardsigmoid_backward(grad, self)", FloatOnly,
            [](const Call&, Val g, Val x) { return where(abs(x) < 3, g / 6, 0); });
  table.add("hardswish(self)", {FloatOnly, backward_op}, [](const Call&, Val x) { return x * clamp(x + 3, 0, 6) / 6; });
  table.add("hardswish_backward(grad, self)", FloatOnly,
            [](const Call&, Val g, Val x) { return where(x <= -3, 0, where(x < 3, g * fma(x, 1.0 / 3, 0.5), g)); });
  table.add("hardshrink(self, lambd)", FloatOnly, [](const Call& c, Val x) {
    return where(is_shrunk(x, c.number("lambd"), c.operand("self").dtype()), 0, x);
  });
  table.add("softshrink(self, lambd)", {FloatOnly, backward_op}, softshrink);
  table.add("hardshrink_backward softshrink_backward(grad, self, lambd)", FloatOnly, [](const Call& c, Val g, Val x) {
    return where(is_shrunk(x, c.number("lambd"), c.operand("self").dtype()), 0, g);
  });

  table.add("glu(self, dim)", Preserved, glu);
  table.add("glu_backward(grad, self, dim)", glu_backward);
  table.add(
      "_softmax[backward=_softmax_backward_data] _log_softmax[log,backward=_log_softmax_backward_data]"
      "(self, dim, half_to_float) _safe_softmax[safe,backward=_softmax_backward_data](self, dim, dtype)",
      softmax_rule, softmax);
  table.add("_softmax_backward_data _log_softmax_backward_data[log](grad, output, dim, input_dtype)", softmax_backward);
  table.declare("softmax log_softmax", InFloat32);
  table.declare("prelu", InLowPrecision);
  table.declare("log_sigmoid rrelu", MistracedStrides);
}

}  // namespace weft::ops
