// For element_ops.cpp alone, and in its portable subset: the relatives of erf that C lacks.
#pragma once

#include "ops/portable.h"

namespace weft::portable {
// NOLINTBEGIN(misc-definitions-in-headers): it has one user
namespace {

WEFT_FLOAT_HELPERS(
    kErrorFunctionHelpers,
    // clang-format off
// exp(x * x) * erfc(x)
T scaled_erfc(T x) {
  if (x < 6) {
    const T whole = exp(x * x) * erfc(x);
    return isinf(whole) ? whole : fma(whole, fma(x, x, -x * x), whole);  // with what rounding took from the square
  }
  T fraction = x;
  for (int k = 18; k > 0; --k) fraction = x + (T)k / 2 / fraction;
  return (T)0.564189583547756286948 / fraction;
}

// The x whose erf is p and whose erfc is q. Both are given, since 1 - p has lost the digits of a small q.
T erf_root(T p, T q) {
  const T half_root_pi = (T)0.886226925452758013649;
  if (!(q > 0)) return q == 0 ? 1 / fabs(q) : sqrt(q);
  // Winitzki's estimate, and then Newton's method: on erf in the middle, and on log(erfc) in the tail.
  const T depth = -log(q * (1 + p));
  const T t = (T)4.33 - depth / 2;
  T x = p < (T)0.5 ? p * half_root_pi : sqrt(sqrt(t * t + depth / (T)0.147) - t);
  for (int step = 0; step < 4; ++step) {
    if (p < (T)0.5) {
      x -= (erf(x) - p) * half_root_pi * exp(x * x);
    } else {
      const T scaled = scaled_erfc(x);
      x += (log(scaled) - x * x - log(q)) * half_root_pi * scaled;
    }
  }
  return x;
}

T normal_quantile(T p) {
  const T q = 2 * (p < (T)0.5 ? p : 1 - p);
  return copysign(erf_root(fabs(2 * p - 1), q), p - (T)0.5) * (T)1.41421356237309504880;
}
    // clang-format on
)

}  // namespace
// NOLINTEND(misc-definitions-in-headers)
}  // namespace weft::portable
