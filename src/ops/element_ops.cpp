// Every element-wise function. An entry with an ATen name is a whole op, on every device.
//
// Each is written once, and is both compiled here and kept as text for the GPU kernel generator. So entries and helpers
// keep to what C++, OpenCL C and CUDA share:
//  - T is the compute type, and U the type in which arithmetic wraps: unsigned for integers, and T for floats.
//  - C's statements, casts, int, i64, u64, bool and local arrays. No recursion, pointers, macros, templates or `std::`.
//  - A fraction is written (T)0.5, so that float32 arithmetic stays in float32.
//  - Calls go to the helpers, to the C functions that ops/portable.h lists, to zero_divisor() and to broken_rule().
//
// A function that gives floats also has SLOPES: its derivative by each operand, written with ops/builder/val.h.
#include "ops/element_ops.h"

#include <algorithm>
#include <functional>
#include <numbers>

#include "core/error.h"
#include "ops/portable.h"
#include "ops/reference.h"
#include "ops/special/bessel.h"
#include "ops/special/error_function.h"
#include "ops/special/gamma.h"
#include "ops/special/polynomials.h"
#include "ops/special/samplers.h"

namespace weft {
namespace portable {
namespace {

// A helper may call those above it.
WEFT_FLOAT_HELPERS(
    kFloatHelpers,
    // clang-format off
bool is_nan(T a) { return isnan(a); }
bool is_negative(T a) { return signbit(a); }
T magnitude(T a) { return fabs(a); }
T maximum(T a, T b) { return a > b || isnan(a) ? a : b; }
T minimum(T a, T b) { return a < b || isnan(a) ? a : b; }
T multiply_add(T a, T b, T c) { return fma(a, b, c); }
T power(T base, T exponent) { return pow(base, exponent); }
T truncated_quotient(T a, T b) { return trunc(a / b); }
T truncated_remainder(T a, T b) { return fmod(a, b); }
bool rounds_up(T rest, T divisor) { return rest != 0 && (rest < 0) != (divisor < 0); }

// Has the sign of the divisor.
T floored_remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rounds_up(rest, b) ? rest + b : rest;
}

T floored_quotient(T a, T b) {
  if (b == 0) return a / b;
  // floor(a / b) would be one too high where the quotient rounds up to a whole number.
  const T rest = fmod(a, b);
  const T quotient = (a - rest) / b - (T)rounds_up(rest, b);
  if (quotient == 0) return copysign((T)0, a / b);
  const T whole = floor(quotient);
  return quotient - whole > (T)0.5 ? whole + 1 : whole;
}

T log_add_exp(T a, T b) {
  if (a == b) return a + (T)0.693147180559945309417;  // infinities too
  return maximum(a, b) + log1p(exp(-fabs(a - b)));
}
    // clang-format on
)

WEFT_INTEGER_HELPERS(
    // clang-format off
bool is_nan(T a) { return isnan((float)a); }
bool is_negative(T a) { return a < 0; }
U magnitude(T a) { return a < 0 ? 0 - (U)a : (U)a; }
T maximum(T a, T b) { return a > b ? a : b; }
T minimum(T a, T b) { return a < b ? a : b; }
T multiply_add(T a, T b, T c) { return (T)((U)a * (U)b + (U)c); }
bool is_shift(T count) { return count >= 0 && count < 64; }
bool rounds_up(T rest, T divisor) { return rest != 0 && (rest < 0) != (divisor < 0); }

T power(T base, T exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  U result = 1;
  U square = (U)base;
  for (T left = exponent < 0 ? exponent & 1 : exponent; left != 0; left /= 2) {
    if (left % 2 != 0) result *= square;
    square *= square;
  }
  return (T)result;
}

T truncated_quotient(T a, T b) {
  if (b == 0) return zero_divisor();
  return b == -1 ? (T)(0 - (U)a) : a / b;
}

// Has the sign of the dividend.
T truncated_remainder(T a, T b) { return (T)((U)a - (U)truncated_quotient(a, b) * (U)b); }

// Has the sign of the divisor.
T floored_remainder(T a, T b) {
  const T rest = truncated_remainder(a, b);
  return rounds_up(rest, b) ? rest + b : rest;
}

T floored_quotient(T a, T b) { return truncated_quotient(a, b) - (T)rounds_up(truncated_remainder(a, b), b); }

T common_divisor(T a, T b) {
  U divisor = magnitude(a);
  for (U rest = magnitude(b); rest != 0;) {
    const U next = divisor % rest;
    divisor = rest;
    rest = next;
  }
  return (T)divisor;
}
    // clang-format on
)

template <class T, int kArity, class F>
void loop(void* out, const void* const* in, int64_t count) {
  auto* result = static_cast<T*>(out);
  const auto* a = static_cast<const T*>(in[0]);
  const auto* b = static_cast<const T*>(in[std::min(1, kArity - 1)]);
  const auto* c = static_cast<const T*>(in[kArity - 1]);
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (kArity == 1) result[i] = static_cast<T>(F{}(a[i]));
    if constexpr (kArity == 2) result[i] = static_cast<T>(F{}(a[i], b[i]));
    if constexpr (kArity == 3) result[i] = static_cast<T>(F{}(a[i], b[i], c[i]));
  }
}

enum Lanes : uint8_t { kFloats, kIntegers, kAll };

template <Lanes kLanes, class F>
constexpr ElementEntry entry(std::string_view name, int cost, std::string_view aten_names, ops::Traits traits,
                             Expression<F> expression, Slopes slopes = nullptr) {
  using Lane = std::conditional_t<kLanes == kIntegers, int64_t, float>;
  constexpr int kArity = std::is_invocable_v<F, Lane> ? 1 : 3 - int{std::is_invocable_v<F, Lane, Lane>};
  ElementEntry made{{name, kArity, cost, nullptr, nullptr, nullptr}, aten_names, traits, {}, slopes};
  if constexpr (kLanes != kIntegers) {
    made.op.f32 = loop<float, kArity, F>;
    made.op.f64 = loop<double, kArity, F>;
    made.expression.on_floats = expression.source;
  }
  if constexpr (kLanes != kFloats) {
    made.op.i64 = loop<int64_t, kArity, F>;
    made.expression.on_integers = expression.source;
  }
  return made;
}

// A function of real numbers that ATen knows by the same name.
template <class F>
constexpr ElementEntry real(std::string_view name, int cost, Expression<F> expression, Slopes slopes = nullptr) {
  return entry<kFloats>(name, cost, name, ops::Promotion::ToFloat, expression, slopes);
}

constexpr ElementEntry with(auto trait, ElementEntry made) {
  made.traits.set(trait);
  return made;
}

constexpr ElementEntry complex_too(ElementEntry made) { return with(ops::Trait::TakesComplex, made); }

// Outside the template below, where Clang 14 would take the 0 for a count.
constexpr Slopes kFlat = SLOPES(0);

// Rounds floats, and leaves integers as they are.
template <class F>
constexpr ElementEntry rounding(std::string_view name, Expression<F> expression) {
  ElementEntry made = entry<kFloats>(name, 1, name, ops::Promotion::NotBool, expression, kFlat);
  made.op.i64 = loop<int64_t, 1, std::identity>;
  made.expression.on_integers = "a";
  return made;
}

// The slope of the larger of two values by the first. Equal ones share the gradient.
ops::Val share(ops::Val a, ops::Val b) { return where(eq(a, b), 0.5, cast(eq(a < b, false), a.dtype())); }

ops::Val ratio_or_zero(ops::Val a, ops::Val b) { return where(eq(b, 0), 0, a / b); }

ops::Val gamma_density(ops::Val a, ops::Val x) { return exp((a - 1) * log(x) - x - ops::apply("lgamma", {a})); }

using enum ops::Promotion;
using enum ops::Autocast;
using enum ops::Trait;
using ops::apply;
using std::numbers::inv_sqrtpi, std::numbers::ln2, std::numbers::log10e, std::numbers::log2e, std::numbers::sqrt2;

constexpr ElementEntry kEntries[] = {
    // clang-format off
    entry<kAll>("add", 1, "", Common, OF_AB((U)a + (U)b), SLOPES(1, 1)),
    entry<kAll>("sub", 1, "", NotBool, OF_AB((U)a - (U)b), SLOPES(1, -1)),
    complex_too(entry<kAll>("mul", 1, "mul.Tensor mul.Scalar", {Common, RunTimeOperand},
                OF_AB((U)a * (U)b), SLOPES(b, a))),
    complex_too(entry<kFloats>("div", 4, "div.Tensor div.Scalar true_divide.Tensor", {ToFloat, RunTimeOperand},
                OF_AB(a / b), SLOPES(1 / b, -y / b))),
    complex_too(entry<kAll>("fma", 1, "prims.fma", Common, OF_ABC(multiply_add(a, b, c)), SLOPES(b, a, 1))),
    complex_too(entry<kAll>("neg", 1, "neg", NotBool, OF_A(-(U)a), SLOPES(-1))),
    complex_too(entry<kAll>("abs", 1, "abs", NotBool, OF_A(magnitude(a)), SLOPES(apply("sign", {a})))),
    complex_too(entry<kAll>("sign", 2, "sign sgn", Common, OF_A((a > 0) - (a < 0)), SLOPES(0))),
    entry<kAll>("maximum", 1, "maximum", Common, OF_AB(maximum(a, b)), SLOPES(share(a, b), share(b, a))),
    entry<kAll>("minimum", 1, "minimum", Common, OF_AB(minimum(a, b)), SLOPES(share(b, a), share(a, b))),
    entry<kAll>("fmax", 4, "fmax", Common, OF_AB(a > b || is_nan(b) ? a : b),
                SLOPES((a >= b) | ne(b, b), ne(y, a) & eq(b, b))),
    entry<kAll>("fmin", 4, "fmin", Common, OF_AB(a < b || is_nan(b) ? a : b),
                SLOPES((a <= b) | ne(b, b), ne(y, a) & eq(b, b))),
    entry<kAll>("where", 1, "", Common, OF_ABC(a != 0 ? b : c), SLOPES(0, cast(a, DType::Bool), eq(a, 0))),

    complex_too(entry<kAll>("eq", 1, "eq.Tensor eq.Scalar", Predicate, OF_AB(a == b))),
    complex_too(entry<kAll>("ne", 1, "ne.Tensor ne.Scalar", Predicate, OF_AB(a != b))),
    entry<kAll>("lt", 1, "lt.Tensor lt.Scalar", Predicate, OF_AB(a < b)),
    entry<kAll>("le", 1, "le.Tensor le.Scalar", Predicate, OF_AB(a <= b)),
    entry<kAll>("gt", 1, "gt.Tensor gt.Scalar", Predicate, OF_AB(a > b)),
    entry<kAll>("ge", 1, "ge.Tensor ge.Scalar", Predicate, OF_AB(a >= b)),
    entry<kAll>("signbit", 4, "signbit", Predicate, OF_A(is_negative(a))),
    entry<kAll>("logical_and", 1, "logical_and", Logical, OF_AB(a != 0 && b != 0)),
    entry<kAll>("outside", 1, "", Logical, OF_ABC(a <= b || a >= c)),
    entry<kAll>("logical_or", 1, "logical_or", Logical, OF_AB(a != 0 || b != 0)),
    entry<kAll>("logical_xor", 4, "logical_xor", Logical, OF_AB((a != 0) != (b != 0))),
    entry<kAll>("logical_not", 1, "logical_not", Logical, OF_A(a == 0)),

    entry<kIntegers>("bitwise_and", 4, "", Bitwise, OF_AB((U)a & (U)b)),
    entry<kIntegers>("bitwise_or", 4, "", Bitwise, OF_AB(a | b)),
    entry<kIntegers>("bitwise_xor", 4, "", Bitwise, OF_AB(a ^ b)),
    entry<kIntegers>("shift_left", 4,
                     "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar",
                     Bitwise, OF_AB(is_shift(b) ? (U)a << b : 0)),
    entry<kIntegers>("shift_right", 4,
                     "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor __rshift__.Scalar",
                     Bitwise, OF_AB(a >> (is_shift(b) ? b : 63))),
    entry<kIntegers>("gcd", 100, "gcd", Bitwise, OF_AB(common_divisor(a, b))),
    entry<kIntegers>("require", 1, "", Predicate, OF_AB(a != 0 ? 1 : broken_rule(b))),

    entry<kAll>("trunc_divide", 40, "", NotBool, OF_AB(truncated_quotient(a, b)), SLOPES(0, 0)),
    entry<kAll>("floor_divide", 60, "floor_divide floor_divide.Scalar", NotBool, OF_AB(floored_quotient(a, b)),
                SLOPES(0, 0)),
    entry<kAll>("fmod", 60, "fmod.Tensor fmod.Scalar", NotBool, OF_AB(truncated_remainder(a, b)),
                SLOPES(1, -apply("trunc_divide", {a, b}))),
    entry<kAll>("remainder", 60, "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", NotBool,
                OF_AB(floored_remainder(a, b)), SLOPES(1, -apply("floor_divide", {a, b}))),
    complex_too(entry<kAll>("pow", 100, "pow.Tensor_Tensor pow.Scalar", {NotBool, InFloat32}, OF_AB(power(a, b)),
                            SLOPES(where(eq(b, 0), 0, b * pow(a, b - 1)), where(eq(a, 0) & (b >= 0), 0, y * log(a))))),

    rounding("floor", OF_A(floor(a))),
    rounding("ceil", OF_A(ceil(a))),
    rounding("trunc", OF_A(trunc(a))),
    rounding("round", OF_A(rint(a))),

    complex_too(with(InFloat32, real("reciprocal", 4, OF_A(1 / a), SLOPES(-y * y)))),
    complex_too(real("sqrt", 6, OF_A(sqrt(a)), SLOPES(0.5 / y))),
    complex_too(with(InFloat32, real("rsqrt", 10, OF_A(1 / sqrt(a)), SLOPES(-0.5 * y * y * y)))),
    complex_too(with(InFloat32, real("exp", 12, OF_A(exp(a)), SLOPES(y)))),
    complex_too(with(InFloat32, real("log", 16, OF_A(log(a)), SLOPES(1 / a)))),
    // OpenCL lets tanh stop short of 1, as PoCL's does, and its slope would then never reach 0.
    complex_too(real("tanh", 18, OF_A(fabs(a) > 20 ? copysign((T)1, a) : tanh(a)), SLOPES(1 - y * y))),
    complex_too(real("sigmoid", 18, OF_A(1 / (1 + exp(-a))), SLOPES((1 - y) * y))),
    real("erf", 20, OF_A(erf(a)), SLOPES(2 * inv_sqrtpi * exp(-a * a))),
    real("erfc", 30, OF_A(erfc(a)), SLOPES(-2 * inv_sqrtpi * exp(-a * a))),
    complex_too(real("exp2", 14, OF_A(exp2(a)), SLOPES(y * ln2))),
    complex_too(with(InFloat32, real("expm1", 14, OF_A(expm1(a)), SLOPES(exp(a))))),
    complex_too(with(InFloat32, real("log2", 18, OF_A(log2(a)), SLOPES(log2e / a)))),
    complex_too(with(InFloat32, real("log10", 18, OF_A(log10(a)), SLOPES(log10e / a)))),
    complex_too(with(InFloat32, real("log1p", 22, OF_A(log1p(a)), SLOPES(1 / (a + 1))))),
    // Mesa's lgamma gives -inf back.
    real("lgamma", 200, OF_A(isinf(a) ? fabs(a) : lgamma(a)), SLOPES(apply("digamma", {a}))),
    complex_too(real("sin", 22, OF_A(sin(a)), SLOPES(apply("cos", {a})))),
    complex_too(real("cos", 22, OF_A(cos(a)), SLOPES(-apply("sin", {a})))),
    complex_too(with(InFloat32, real("tan", 30, OF_A(tan(a)), SLOPES(1 + y * y)))),
    with(InFloat32, real("asin", 26, OF_A(asin(a)), SLOPES(rsqrt(1 - a * a)))),
    with(InFloat32, real("acos", 26, OF_A(acos(a)), SLOPES(-rsqrt(1 - a * a)))),
    real("atan", 26, OF_A(atan(a)), SLOPES(1 / (1 + a * a))),
    complex_too(with(InFloat32, real("sinh", 24, OF_A(sinh(a)), SLOPES(apply("cosh", {a}))))),
    complex_too(with(InFloat32, real("cosh", 20, OF_A(cosh(a)), SLOPES(apply("sinh", {a}))))),
    real("asinh", 36, OF_A(asinh(a)), SLOPES(rsqrt(a * a + 1))),
    real("acosh", 36, OF_A(acosh(a)), SLOPES(rsqrt(a * a - 1))),
    real("atanh", 30, OF_A(atanh(a)), SLOPES(1 / (1 - a * a))),
    with(InWidest, real("atan2", 34, OF_AB(atan2(a, b)),
                        SLOPES(ratio_or_zero(b, a * a + b * b), ratio_or_zero(-a, a * a + b * b)))),
    real("hypot", 14, OF_AB(hypot(a, b)), SLOPES(ratio_or_zero(a, y), ratio_or_zero(b, y))),
    real("logaddexp", 40, OF_AB(log_add_exp(a, b)), SLOPES(sigmoid(a - b), sigmoid(b - a))),
    entry<kFloats>("logaddexp2", 150, "logaddexp2", FloatOnly,
                   OF_AB(a == b ? a + 1 : maximum(a, b) + log1p(exp2(-fabs(a - b))) * (T)1.44269504088896340736),
                   SLOPES(sigmoid((a - b) * ln2), sigmoid((b - a) * ln2))),
    entry<kFloats>("copysign", 4, "copysign.Tensor copysign.Scalar", ToFloat, OF_AB(copysign(a, b)),
                   SLOPES(apply("sign", {a}) * apply("sign", {y}), 0)),
    entry<kFloats>("xlogy", 60, "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", ToFloat,
                   OF_AB(a == 0 && !is_nan(b) ? 0 : a * log(b)), SLOPES(where(eq(a, 0) & (b <= 0), 0, log(b)), a / b)),
    entry<kFloats>("xlog1py", 100, "special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar", ToFloat,
                   OF_AB(a == 0 && !is_nan(b) ? 0 : a * log1p(b)),
                   SLOPES(where(eq(a, 0) & (b <= -1), 0, log1p(b)), a / (b + 1))),
    entry<kFloats>("nextafter", 20, "", FloatOnly, OF_AB(nextafter(a, b)), SLOPES(1, 0)),

    real("digamma", 200, OF_A(log_gamma_slope(a)), SLOPES(apply("zeta", {2, a}))),
    with(InFloat32, real("erfinv", 600, OF_A(copysign(erf_root(fabs(a), 1 - fabs(a)), a)),
                         SLOPES(exp(y * y) / (2 * inv_sqrtpi)))),
    entry<kFloats>("ndtri", 600, "special_ndtri", ToFloat, OF_A(normal_quantile(a)),
                   SLOPES(exp(y * y / 2) * (sqrt2 / inv_sqrtpi))),
    entry<kFloats>("erfcx", 150, "special_erfcx", ToFloat, OF_A(scaled_erfc(a)), SLOPES(2 * (a * y - inv_sqrtpi))),
    entry<kFloats>("i0e", 200, "special_i0e", ToFloat, OF_A(scaled_bessel_i((T)0, fabs(a))),
                   SLOPES(apply("i1e", {a}) - apply("sign", {a}) * y)),
    entry<kFloats>("i1e", 200, "special_i1e", ToFloat, OF_A(copysign(scaled_bessel_i((T)1, fabs(a)), a)),
                   SLOPES(where(eq(a, 0), 0.5, apply("i0e", {a}) - y * (apply("sign", {a}) + 1 / a)))),
    // As in PyTorch, it has no derivative by its exponent.
    entry<kFloats>("zeta", 1000, "special_zeta special_zeta.self_scalar special_zeta.other_scalar", ToFloat,
                   OF_AB(hurwitz_zeta(a, b)), SLOPES(ops::kNan, -a * apply("zeta", {a + 1, b}))),
    // Nor have these two by their first operand.
    entry<kFloats>("igamma", 1000, "igamma", FloatOnly, OF_AB(incomplete_gamma(a, b, false)),
                   SLOPES(ops::kNan, gamma_density(a, b))),
    entry<kFloats>("igammac", 1000, "igammac", FloatOnly, OF_AB(incomplete_gamma(a, b, true)),
                   SLOPES(ops::kNan, -gamma_density(a, b))),
    entry<kFloats>("j0", 200, "special_bessel_j0", ToFloat, OF_A(cylinder_function(false, false, fabs(a))),
                   SLOPES(-apply("j1", {a}))),
    entry<kFloats>("j1", 200, "special_bessel_j1", ToFloat,
                   OF_A(cylinder_function(false, true, fabs(a)) * copysign((T)1, a)),
                   SLOPES(where(eq(a, 0), 0.5, apply("j0", {a}) - y / a))),
    entry<kFloats>("y0", 200, "special_bessel_y0", ToFloat, OF_A(cylinder_function(true, false, a)),
                   SLOPES(-apply("y1", {a}))),
    entry<kFloats>("y1", 200, "special_bessel_y1", ToFloat, OF_A(cylinder_function(true, true, a)),
                   SLOPES(apply("y0", {a}) - y / a)),
    entry<kFloats>("k0", 200, "special_modified_bessel_k0", ToFloat, OF_A(bessel_k(false, false, a)),
                   SLOPES(-apply("k1", {a}))),
    entry<kFloats>("k1", 200, "special_modified_bessel_k1", ToFloat, OF_A(bessel_k(true, false, a)),
                   SLOPES(-apply("k0", {a}) - y / a)),
    entry<kFloats>("k0e", 200, "special_scaled_modified_bessel_k0", ToFloat, OF_A(bessel_k(false, true, a)),
                   SLOPES(y - apply("k1e", {a}))),
    entry<kFloats>("k1e", 200, "special_scaled_modified_bessel_k1", ToFloat, OF_A(bessel_k(true, true, a)),
                   SLOPES(y - apply("k0e", {a}) - y / a)),
    // From here on PyTorch has no derivatives, but for a gamma sample.
    entry<kFloats>("airy_ai", 200, "special_airy_ai", ToFloat, OF_A(airy(a)), SLOPES(ops::kNan)),
    entry<kFloats>("chebyshev", 200, "", ToFloat, OF_ABC(chebyshev(a, b, c)), SLOPES(ops::kNan, 0, 0)),
    entry<kFloats>("hermite", 200, "", ToFloat, OF_ABC(hermite(a, b, c)), SLOPES(ops::kNan, 0, 0)),
    entry<kFloats>("laguerre_or_legendre", 200, "", ToFloat, OF_ABC(laguerre_or_legendre(a, b, c != 0)),
                   SLOPES(ops::kNan, 0, 0)),
    entry<kFloats>("gamma_sample_slope", 1000, "_standard_gamma_grad", FloatOnly, OF_AB(gamma_sample_slope(a, b)),
                   SLOPES(ops::kNan, ops::kNan)),
    entry<kFloats>("dirichlet_sample_slope", 1000, "_dirichlet_grad", FloatOnly,
                   OF_ABC(dirichlet_sample_slope(a, b, c)), SLOPES(ops::kNan, ops::kNan, ops::kNan)),
    entry<kFloats>("gamma_sample", 400, "", FloatOnly, OF_AB(gamma_sample(a, b)),
                   SLOPES(apply("gamma_sample_slope", {a, y}), 0)),
    entry<kFloats>("poisson_sample", 400, "", FloatOnly, OF_AB(poisson_sample(a, b)), SLOPES(0, 0)),
    entry<kFloats>("binomial_sample", 400, "", FloatOnly, OF_ABC(binomial_sample(a, b, c)), SLOPES(0, 0, 0)),
    // clang-format on
};

}  // namespace
}  // namespace portable

std::span<const ElementEntry> element_entries() { return portable::kEntries; }

PortableSource element_helpers() {
  using namespace portable;
  static const std::string on_floats = text(kFloatHelpers, " ", kErrorFunctionHelpers, " ", kGammaHelpers, " ",
                                            kBesselHelpers, " ", kPolynomialHelpers, " ", kSamplerHelpers);
  return {on_floats, kIntegerHelpers};
}

bool may_raise(const ElementOp& op) {
  const std::span<const ElementEntry> entries = element_entries();
  const std::string_view source =
      std::ranges::find(entries, &op, [](const ElementEntry& entry) { return &entry.op; })->expression.on_integers;
  const auto calls = [&](std::string_view name) { return source.find(name) != std::string_view::npos; };
  return calls("_quotient(") || calls("_remainder(") || calls("zero_divisor(") || calls("broken_rule(");
}

void fail_zero_divisor() {
  fail(ErrorKind::Value, "ZeroDivisionError: an integer division or remainder got a divisor of 0, expected any other");
}

const ElementOp& element_op(std::string_view name) {
  for (const ElementEntry& candidate : element_entries()) {
    if (candidate.op.name == name) return candidate.op;
  }
  fail(ErrorKind::Value, "there is no element-wise function named '", name, "'");
}

}  // namespace weft
