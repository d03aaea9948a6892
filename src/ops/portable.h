// For element_ops.cpp alone: the macros that compile a function and also keep its text.
#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include "ops/element_ops.h"
#include "ops/rules.h"
#include "ops/wrapping.h"

namespace weft::portable {

// The C functions that every GPU dialect has too, for float32 and float64 alike.
using std::acos, std::acosh, std::asin, std::asinh, std::atan, std::atan2, std::atanh, std::cbrt, std::ceil;
using std::copysign, std::cos, std::cosh, std::erf, std::erfc, std::exp, std::exp2, std::expm1, std::fabs, std::floor;
using std::fma, std::fmod, std::hypot, std::isfinite, std::isinf, std::isnan, std::log, std::log10, std::log1p;
using std::log2, std::nextafter, std::pow, std::rint, std::signbit, std::sin, std::sinh, std::sqrt, std::tan;
using std::tanh, std::tgamma, std::trunc;

using i64 = int64_t;
using u64 = uint64_t;

template <class T>
T lgamma(T a) {
  int sign = 0;  // std::lgamma would write it to a global
  return static_cast<T>(lgamma_r(a, &sign));
}

// A GPU notes the fault and goes on with 0.
inline int64_t zero_divisor() { fail_zero_divisor(); }
inline int64_t broken_rule(int64_t rule) { fail_rule(rule); }

template <class F>
struct Expression {
  std::string_view source;
};

template <class F>
constexpr Expression<F> expression_of(F, std::string_view source) {
  return {source};
}

}  // namespace weft::portable

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are parameter lists and definitions
#define WEFT_EXPRESSION(parameters, source, ...)            \
  expression_of(                                            \
      []<class T> parameters {                              \
        using U [[maybe_unused]] = decltype(wrapping(T{})); \
        return __VA_ARGS__;                                 \
      },                                                    \
      source)

// An expression in a; in a and b; or in a, b and c.
#define OF_A(...) WEFT_EXPRESSION((T a), #__VA_ARGS__, __VA_ARGS__)
#define OF_AB(...) WEFT_EXPRESSION((T a, T b), #__VA_ARGS__, __VA_ARGS__)
#define OF_ABC(...) WEFT_EXPRESSION((T a, T b, T c), #__VA_ARGS__, __VA_ARGS__)

// One expression in a, b, c and y for each operand.
#define SLOPES(...)                                                                         \
  []([[maybe_unused]] ops::Val a, [[maybe_unused]] ops::Val b, [[maybe_unused]] ops::Val c, \
     [[maybe_unused]] ops::Val y) { return std::vector<ops::Operand>{__VA_ARGS__}; }

// The lanes' definitions overload each other.
#define WEFT_ON_LANE(lane, Type, ...) \
  namespace lane {                    \
  using T = Type;                     \
  using U = decltype(wrapping(T{}));  \
  __VA_ARGS__                         \
  }                                   \
  using namespace lane;

#define WEFT_FLOAT_HELPERS(name, ...)           \
  WEFT_ON_LANE(on_float32, float, __VA_ARGS__)  \
  WEFT_ON_LANE(on_float64, double, __VA_ARGS__) \
  inline constexpr std::string_view name = #__VA_ARGS__;

#define WEFT_INTEGER_HELPERS(...)              \
  WEFT_ON_LANE(on_int64, int64_t, __VA_ARGS__) \
  constexpr std::string_view kIntegerHelpers = #__VA_ARGS__;
// NOLINTEND(bugprone-macro-parentheses)
