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

// The kinds T, U, V and W are 0 to 3.
T chebyshev(T x, T n, T kind) {
  if (!is_degree(n)) return 0;
  n = trunc(n);
  if (fabs(x) == 1) {
    const T size = kind == 1 ? n + 1 : (kind == (x > 0 ? 3 : 2) ? 2 * n + 1 : 1);
    return x < 0 && fmod(n, (T)2) != 0 ? -size : size;
  }
  if (fabs(x) < 1 && n > 8) {
    const T angle = acos(x);
    const T offset = kind == 0 ? 0 : (kind == 1 ? 1 : (T)0.5);
    return kind == 0 || kind == 2 ? cos((n + offset) * angle) / cos(offset * angle)
                                  : sin((n + offset) * angle) / sin(offset * angle);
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
