// Every element-wise function. An entry with an ATen name is a whole op, on every device.
#include "ops/element_ops.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/error.h"
#include "ops/reference.h"
#include "ops/wrapping.h"

namespace weft {
namespace {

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
constexpr ElementEntry entry(std::string_view name, int cost, std::string_view aten_names, Promotion promotion, F) {
  using T = std::conditional_t<kLanes == kIntegers, int64_t, float>;
  constexpr int kArity = std::is_invocable_v<F, T> ? 1 : 3 - int{std::is_invocable_v<F, T, T>};
  ElementOp op{name, kArity, cost, nullptr, nullptr, nullptr};
  if constexpr (kLanes != kIntegers) {
    op.f32 = loop<float, kArity, F>;
    op.f64 = loop<double, kArity, F>;
  }
  if constexpr (kLanes != kFloats) op.i64 = loop<int64_t, kArity, F>;
  return {op, aten_names, promotion};
}

// A function of real numbers that ATen knows by the same name.
template <class F>
constexpr ElementEntry real(std::string_view name, int cost, F function) {
  return entry<kFloats>(name, cost, name, Promotion::ToFloat, function);
}

// Rounds floats, and leaves integers as they are.
template <class F>
constexpr ElementEntry rounding(std::string_view name, F) {
  return entry<kAll>(name, 1, name, Promotion::NotBool, []<class T>(T a) {
    if constexpr (std::is_integral_v<T>) {
      return a;
    } else {
      return F{}(a);
    }
  });
}

template <class T>
T truncated_quotient(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    check(b != 0, "ZeroDivisionError: an integer division or remainder got a divisor of 0, expected any other");
    return b == -1 ? static_cast<T>(0 - wrapping(a)) : a / b;
  } else {
    return std::trunc(a / b);
  }
}

// Has the sign of the dividend.
template <class T>
T truncated_remainder(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(wrapping(a) - wrapping(truncated_quotient(a, b)) * wrapping(b));
  } else {
    return std::fmod(a, b);
  }
}

template <class T>
bool rounds_up(T remainder, T divisor) {
  return remainder != 0 && (remainder < 0) != (divisor < 0);
}

// Has the sign of the divisor.
template <class T>
T floored_remainder(T a, T b) {
  const T remainder = truncated_remainder(a, b);
  return rounds_up(remainder, b) ? remainder + b : remainder;
}

template <class T>
T floored_quotient(T a, T b) {
  const T remainder = truncated_remainder(a, b);
  if constexpr (std::is_integral_v<T>) {
    return truncated_quotient(a, b) - rounds_up(remainder, b);
  } else {
    if (b == 0) return a / b;
    // floor(a / b) would be one too high where the quotient rounds up to a whole number.
    const T quotient = (a - remainder) / b - static_cast<T>(rounds_up(remainder, b));
    if (quotient == 0) return std::copysign(T{0}, a / b);
    const T whole = std::floor(quotient);
    return quotient - whole > T{0.5} ? whole + 1 : whole;
  }
}

template <class T>
T power(T base, T exponent) {
  if constexpr (std::is_integral_v<T>) {
    if (exponent < 0) return base == 1 || base == -1 ? power(base, exponent & 1) : 0;
    uint64_t result = 1;
    for (uint64_t square = wrapping(base); exponent != 0; exponent /= 2, square *= square) {
      if (exponent % 2 != 0) result *= square;
    }
    return static_cast<T>(result);
  } else {
    return std::pow(base, exponent);
  }
}

template <class T>
auto magnitude(T a) {
  if constexpr (std::is_integral_v<T>) {
    return a < 0 ? 0 - wrapping(a) : wrapping(a);
  } else {
    return std::abs(a);
  }
}

template <class T>
T multiply_add(T a, T b, T c) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(wrapping(a) * wrapping(b) + wrapping(c));
  } else {
    return std::fma(a, b, c);
  }
}

template <class T>
T log_add_exp(T a, T b) {
  if (a == b) return a + std::numbers::ln2_v<T>;  // infinities too
  return larger(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

double log_gamma(double a) {
  int sign = 0;  // std::lgamma would write it to a global
  return lgamma_r(a, &sign);
}

bool is_shift(int64_t count) { return count >= 0 && count < 64; }

using enum Promotion;

constexpr ElementEntry kEntries[] = {
    entry<kAll>("add", 1, "", Common, [](auto a, auto b) { return wrapping(a) + wrapping(b); }),
    entry<kAll>("sub", 1, "", NotBool, [](auto a, auto b) { return wrapping(a) - wrapping(b); }),
    entry<kAll>("mul", 1, "mul.Tensor mul.Scalar", Common, [](auto a, auto b) { return wrapping(a) * wrapping(b); }),
    entry<kFloats>("div", 4, "div.Tensor div.Scalar true_divide.Tensor", ToFloat, [](auto a, auto b) { return a / b; }),
    entry<kAll>("fma", 1, "prims.fma", Common, [](auto a, auto b, auto c) { return multiply_add(a, b, c); }),
    entry<kAll>("neg", 1, "neg", NotBool, [](auto a) { return -wrapping(a); }),
    entry<kAll>("abs", 1, "abs", NotBool, [](auto a) { return magnitude(a); }),
    entry<kAll>("sign", 2, "sign sgn", Common, [](auto a) { return int{a > 0} - int{a < 0}; }),
    entry<kAll>("maximum", 1, "maximum", Common, [](auto a, auto b) { return larger(a, b); }),
    entry<kAll>("minimum", 1, "minimum", Common, [](auto a, auto b) { return smaller(a, b); }),
    entry<kAll>("fmax", 4, "fmax", Common, [](auto a, auto b) { return a > b || std::isnan(b) ? a : b; }),
    entry<kAll>("fmin", 4, "fmin", Common, [](auto a, auto b) { return a < b || std::isnan(b) ? a : b; }),
    entry<kAll>("where", 1, "", Common, [](auto condition, auto a, auto b) { return condition != 0 ? a : b; }),

    entry<kAll>("eq", 1, "eq.Tensor eq.Scalar", Predicate, [](auto a, auto b) { return a == b; }),
    entry<kAll>("ne", 1, "ne.Tensor ne.Scalar", Predicate, [](auto a, auto b) { return a != b; }),
    entry<kAll>("lt", 1, "lt.Tensor lt.Scalar", Predicate, [](auto a, auto b) { return a < b; }),
    entry<kAll>("le", 1, "le.Tensor le.Scalar", Predicate, [](auto a, auto b) { return a <= b; }),
    entry<kAll>("gt", 1, "gt.Tensor gt.Scalar", Predicate, [](auto a, auto b) { return a > b; }),
    entry<kAll>("ge", 1, "ge.Tensor ge.Scalar", Predicate, [](auto a, auto b) { return a >= b; }),
    entry<kAll>("signbit", 4, "signbit", Predicate, [](auto a) { return std::signbit(a); }),
    entry<kAll>("logical_and", 1, "logical_and", Logical, [](auto a, auto b) { return a != 0 && b != 0; }),
    entry<kAll>("outside", 1, "", Logical, [](auto a, auto low, auto high) { return a <= low || a >= high; }),
    entry<kAll>("logical_or", 1, "logical_or", Logical, [](auto a, auto b) { return a != 0 || b != 0; }),
    entry<kAll>("logical_xor", 4, "logical_xor", Logical, [](auto a, auto b) { return (a != 0) != (b != 0); }),
    entry<kAll>("logical_not", 1, "logical_not", Logical, [](auto a) { return a == 0; }),

    entry<kIntegers>("bitwise_and", 4, "", Bitwise, [](auto a, auto b) { return a & b; }),
    entry<kIntegers>("bitwise_or", 4, "", Bitwise, [](auto a, auto b) { return a | b; }),
    entry<kIntegers>("bitwise_xor", 4, "", Bitwise, [](auto a, auto b) { return a ^ b; }),
    entry<kIntegers>("shift_left", 4,
                     "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar",
                     Bitwise, [](auto a, auto b) { return is_shift(b) ? wrapping(a) << b : 0; }),
    entry<kIntegers>("shift_right", 4,
                     "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor __rshift__.Scalar",
                     Bitwise, [](auto a, auto b) { return a >> (is_shift(b) ? b : 63); }),
    entry<kIntegers>("gcd", 100, "gcd", Bitwise, [](auto a, auto b) { return std::gcd(magnitude(a), magnitude(b)); }),

    entry<kAll>("trunc_divide", 40, "", NotBool, [](auto a, auto b) { return truncated_quotient(a, b); }),
    entry<kAll>("floor_divide", 60, "floor_divide floor_divide.Scalar", NotBool,
                [](auto a, auto b) { return floored_quotient(a, b); }),
    entry<kAll>("fmod", 60, "fmod.Tensor fmod.Scalar", NotBool,
                [](auto a, auto b) { return truncated_remainder(a, b); }),
    entry<kAll>("remainder", 60, "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", NotBool,
                [](auto a, auto b) { return floored_remainder(a, b); }),
    entry<kAll>("pow", 100, "pow.Tensor_Tensor pow.Scalar", NotBool, [](auto a, auto b) { return power(a, b); }),

    rounding("floor", [](auto a) { return std::floor(a); }),
    rounding("ceil", [](auto a) { return std::ceil(a); }),
    rounding("trunc", [](auto a) { return std::trunc(a); }),
    rounding("round", [](auto a) { return std::nearbyint(a); }),

    real("reciprocal", 4, [](auto a) { return 1 / a; }),
    real("sqrt", 6, [](auto a) { return std::sqrt(a); }),
    real("rsqrt", 10, [](auto a) { return 1 / std::sqrt(a); }),
    real("exp", 12, [](auto a) { return std::exp(a); }),
    real("log", 16, [](auto a) { return std::log(a); }),
    real("tanh", 18, [](auto a) { return std::tanh(a); }),
    real("sigmoid", 18, [](auto a) { return 1 / (1 + std::exp(-a)); }),
    real("erf", 20, [](auto a) { return std::erf(a); }),
    real("erfc", 100, [](auto a) { return std::erfc(a); }),
    real("exp2", 60, [](auto a) { return std::exp2(a); }),
    real("expm1", 100, [](auto a) { return std::expm1(a); }),
    real("log2", 60, [](auto a) { return std::log2(a); }),
    real("log10", 60, [](auto a) { return std::log10(a); }),
    real("log1p", 100, [](auto a) { return std::log1p(a); }),
    real("lgamma", 200, [](auto a) { return log_gamma(a); }),
    real("sin", 60, [](auto a) { return std::sin(a); }),
    real("cos", 60, [](auto a) { return std::cos(a); }),
    real("tan", 100, [](auto a) { return std::tan(a); }),
    real("asin", 100, [](auto a) { return std::asin(a); }),
    real("acos", 100, [](auto a) { return std::acos(a); }),
    real("atan", 100, [](auto a) { return std::atan(a); }),
    real("sinh", 100, [](auto a) { return std::sinh(a); }),
    real("cosh", 100, [](auto a) { return std::cosh(a); }),
    real("asinh", 100, [](auto a) { return std::asinh(a); }),
    real("acosh", 100, [](auto a) { return std::acosh(a); }),
    real("atanh", 100, [](auto a) { return std::atanh(a); }),
    real("atan2", 150, [](auto a, auto b) { return std::atan2(a, b); }),
    real("hypot", 60, [](auto a, auto b) { return std::hypot(a, b); }),
    real("logaddexp", 150, [](auto a, auto b) { return log_add_exp(a, b); }),
    entry<kFloats>("copysign", 4, "copysign.Tensor copysign.Scalar", ToFloat,
                   [](auto a, auto b) { return std::copysign(a, b); }),
    entry<kFloats>("xlogy", 60, "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", ToFloat,
                   [](auto a, auto b) { return a == 0 && !std::isnan(b) ? 0 : a * std::log(b); }),
};

}  // namespace

std::span<const ElementEntry> element_entries() { return kEntries; }

const ElementOp& element_op(std::string_view name) {
  for (const ElementEntry& candidate : kEntries) {
    if (candidate.op.name == name) return candidate.op;
  }
  fail(ErrorKind::Value, "there is no element-wise function named '", name, "'");
}

}  // namespace weft
