// For element_ops.cpp alone, and in its portable subset: orthogonal polynomials of degree n.
// As in PyTorch, n is truncated, and a negative one gives 0.
#pragma once

#include "ops/portable.h"

namespace weft::portable {
// NOLINTBEGIN(misc-definitions-in-headers): it has one user
namespace {

WEFT_FLOAT_HELPERS(
    kPolynomialHelpers,
    // clang-format off
bool is_degree(T n) { return n > -1 && n < (T)9.2e18; }

// A recurrence of more steps than this gives NaN.
bool is_too_long(T n) { return n >= 16777216; }

// T_n + weight U_(n-1) for |x| < 1, from (x + r)^n = T_n + r U_(n-1), where r^2 = x^2 - 1.
// In cos(n acos(x)) the last bit of acos, which differs between devices, would count n times.
T chebyshev_by_squaring(T x, i64 n, T weight) {
  const T r2 = (x - 1) * (x + 1);
  T t = 1;
  T u = 0;
  T base_t = x;
  T base_u = 1;
  for (; n > 0; n /= 2) {
    if (n % 2 != 0) {
      const T next = t * base_t + r2 * u * base_u;
      u = t * base_u + u * base_t;
      t = next;
    }
    const T tt = base_t * base_t;
    const T uu = r2 * base_u * base_u;
    const T to_unit_circle = 2 - (tt - uu);
    base_u = 2 * base_t * base_u * to_unit_circle;
    base_t = (tt + uu) * to_unit_circle;
  }
  return t + weight * u;
}

// The kinds T, U, V and W are 0 to 3.
T chebyshev(T x, T n, T kind) {
  if (!is_degree(n)) return 0;
  n = trunc(n);
  if (fabs(x) == 1) {
    const T size = kind == 1 ? n + 1 : (kind == (x > 0 ? 3 : 2) ? 2 * n + 1 : 1);
    return x < 0 && fmod(n, (T)2) != 0 ? -size : size;
  }
  if (fabs(x) < 1 && n > 8) {
    return chebyshev_by_squaring(x, (i64)n, kind == 0 ? 0 : (kind == 1 ? x : x + (2 * kind - 5)));
  }
  T before = kind == 0 ? x : (kind == 1 ? 0 : 5 - 2 * kind);
  T value = 1;
  for (T k = 0; k < n && !isnan(value); k += 1) {
    const T next = k == 0 && kind == 0 ? x : 2 * x * value - before;
    before = value;
    value = is_too_long(n) ? (n - n) / (n - n) : next;
  }
  return value;
}

// `scale` is 2 for the physicists' H, and 1 for the probabilists' He.
T hermite(T x, T n, T scale) {
  if (!is_degree(n)) return 0;
  if (n >= (sizeof(T) == 4 ? 129 : 513)) return (n - n) / (n - n);
  T before = 0;
  T value = 1;
  for (T k = 0; k + 1 <= n; k += 1) {
    const T next = scale * x * value - scale * k * before;
    before = value;
    value = next;
  }
  return value;
}

T laguerre_or_legendre(T x, T n, bool is_legendre) {
  if (!is_degree(n)) return 0;
  if (is_legendre ? fabs(x) == 1 : x == 0) return x < 0 && fmod(trunc(n), (T)2) != 0 ? -1 : 1;
  if (is_too_long(n)) return (n - n) / (n - n);
  T before = 0;
  T value = 1;
  for (T k = 0; k + 1 <= n && !isnan(value); k += 1) {
    const T next = ((is_legendre ? (2 * k + 1) * x : 2 * k + (1 - x)) * value - k * before) / (k + 1);
    before = value;
    value = next;
  }
  return value;
}
    // clang-format on
)

}  // namespace
// NOLINTEND(misc-definitions-in-headers)
}  // namespace weft::portable
