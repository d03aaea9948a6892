// For element_ops.cpp alone, and in its portable subset: the relatives of the gamma function that C lacks.
#pragma once

#include "ops/portable.h"

namespace weft::portable {
// NOLINTBEGIN(misc-definitions-in-headers): it has one user
namespace {

WEFT_FLOAT_HELPERS(
    kGammaHelpers,
    // clang-format off
T log_gamma_slope(T x) {
  const T pi = (T)3.14159265358979323846;
  if (x == 0) return -1 / x;
  T sum = 0;
  if (x < 0) {
    if (x == trunc(x)) return (x - x) / (x - x);
    sum = -pi / tan(pi * (x - rint(x)));
    x = 1 - x;
  }
  for (; x < 12; x += 1) sum -= 1 / x;
  // Stirling's series.
  const T r = 1 / (x * x);
  const T tail = (T)1 / 240 - r * ((T)1 / 132 - r * ((T)691 / 32760 - r / 12));
  return sum + log(x) - (T)0.5 / x - r * ((T)1 / 12 - r * ((T)1 / 120 - r * ((T)1 / 252 - r * tail)));
}

// The sum of (q + k)^-s over k = 0, 1, ..., for a positive q, by Euler and Maclaurin's formula.
T power_tail(T s, T q) {
  // The Bernoulli numbers B(2k) over (2k)!.
  const T weights[8] = {(T)8.33333333333333333e-2, (T)-1.38888888888888889e-3, (T)3.30687830687830688e-5,
                        (T)-8.26719576719576720e-7, (T)2.08767569878680990e-8, (T)-5.28419013868749318e-10,
                        (T)1.33825365306846788e-11, (T)-3.38968029632258287e-13};
  T sum = 0;
  for (int k = 0; k < 12; ++k) sum += pow(q + (T)k, -s);
  const T end = q + 12;
  const T last = pow(end, -s);
  sum += pow(end, 1 - s) / (s - 1) + last / 2;
  T slope = last * s / end;
  for (int k = 0; k < 8 && last > 0; ++k) {
    sum += weights[k] * slope;
    slope *= (s + (T)(2 * k + 1)) / end * (s + (T)(2 * k + 2)) / end;
  }
  return sum;
}

T hurwitz_zeta(T s, T q) {
  const T zero = 0;
  if (s == 1) return 1 / zero;
  if (s < 1) return zero / zero;
  if (!(q <= 0)) return power_tail(s, q);
  if (q == floor(q)) return 1 / zero;
  if (s != floor(s)) return zero / zero;
  // The terms below zero are a stretch of another such sum.
  const T parity = fmod(s, (T)2) == 0 ? 1 : -1;
  return power_tail(s, q - floor(q)) + parity * power_tail(s, ceil(q) - q) - parity * power_tail(s, 1 - q);
}


// m - log(1 + m), where 1 + m = x / a
T log_gap(T a, T x) {
  const T m = (x - a) / a;
  if (fabs(m) > (T)0.25) return m - log(x / a);
  const T s = m / (2 + m);
  T series = 0;
  for (int k = 21; k > 1; k -= 2) series = series * s * s + 2 / (T)k;
  return s * (m - s * s * series);
}

// x^a exp(-x) / gamma(a). For a large a, Stirling's series keeps the large logarithms from cancelling.
T gamma_weight(T a, T x) {
  if (a < 12) return exp(a * log(x) - x) / tgamma(a);
  const T r = 1 / (a * a);
  const T tail = (T)1 / 1260 - r * ((T)1 / 1680 - r * ((T)1 / 1188 - r * 691 / 360360));
  return sqrt(a) * (T)0.398942280401432677940 * exp(-a * log_gap(a, x) - ((T)1 / 12 - r * ((T)1 / 360 - r * tail)) / a);
}

// The lower incomplete gamma function over x^a exp(-x) / a, or the derivative of that by a.
T gamma_series(T a, T x, bool is_slope) {
  T term = 1;
  T harmonic = 0;
  T sum = is_slope ? 0 : 1;
  for (T k = 1; k < 4000 && (k == 1 || sum + term * (is_slope ? harmonic : 1) != sum); k += 1) {
    const T inverse = 1 / (a + k);
    term *= x * inverse;
    harmonic -= inverse;
    sum += term * (is_slope ? harmonic : 1);
  }
  return sum;
}

// The upper one over x^a exp(-x), by Lentz's method. With `is_slope`, times `shift` plus its own derivative by a.
T gamma_fraction(T a, T x, bool is_slope, T shift) {
  T d = 1 / (x + 1 - a);
  T d_slope = d * d;
  T inverse_c = 0;
  T c_slope = 0;
  T value = d;
  T log_slope = shift + d;
  for (T k = 1; k < 4000; k += 1) {
    const T top = k * (a - k);
    const T bottom = x - a + 2 * k + 1;
    const T c = bottom + top * inverse_c;
    c_slope = (k - top * inverse_c * c_slope) * inverse_c - 1;
    inverse_c = 1 / c;
    const T pull = 1 - k * d - top * d_slope;
    d = 1 / (bottom + top * d);
    d_slope = pull * d * d;
    const T change = c_slope * inverse_c + pull * d;
    value *= c * d;
    log_slope += change;
    if (!(4 + fabs(c * d - 1) + (is_slope ? fabs(change) : 0) > 4)) break;
  }
  return is_slope ? value * log_slope : value;
}

// The regularised incomplete gamma function P, or Q = 1 - P.
T incomplete_gamma(T a, T x, bool is_upper) {
  const T zero = 0;
  if (!(a >= 0 && x >= 0) || (a == 0 && x == 0) || (isinf(a) && isinf(x))) return zero / zero;
  if (a == 0 || isinf(x)) return is_upper ? 0 : 1;
  if (x == 0 || isinf(a)) return is_upper ? 1 : 0;
  const T m = (x - a) / a;
  if (a > 50000 && fabs(m) < (T)0.2) {
    // Temme's expansion, where the two loops would take long.
    const T gap = log_gap(a, x);
    const T eta = copysign(sqrt(2 * gap), m);
    const T tail = (T)1 / 864 + eta * ((T)1 / 2835 - eta * 139 / 777600);
    const T first = -(T)1 / 3 + eta * ((T)1 / 12 + eta * (eta * tail - (T)2 / 135));
    const T rest = exp(-a * gap) * (first - ((T)1 / 540 + eta / 288) / a) * (T)0.398942280401432677940 / sqrt(a);
    return is_upper ? erfc(eta * sqrt(a / 2)) / 2 + rest : erfc(-eta * sqrt(a / 2)) / 2 - rest;
  }
  if (x > 1 && x > a + (a > 1 ? 1 : 0)) {
    const T upper = gamma_weight(a, x) * gamma_fraction(a, x, false, zero);
    return is_upper ? upper : 1 - upper;
  }
  if (is_upper && a < (T)0.1) {
    // P is so near 1 that Q needs a series of its own.
    const T lost = a - ((1 + a) - 1);
    const T level = a * log(x) - lgamma(1 + a) - lost * ((T)1.6 * a - (T)0.577215664901532860607);
    T term = 1;
    T sum = 0;
    for (T k = 1; k < 20; k += 1) {
      term *= -x / k;
      sum += term / (a + k);
    }
    return -expm1(level) - exp(level) * a * sum;
  }
  const T lower = (a < 1 ? exp(a * log(x) - x) / tgamma(1 + a) : gamma_weight(a, x) / a) * gamma_series(a, x, false);
  return is_upper ? 1 - lower : lower;
}

// How a gamma sample x moves with its concentration a, while its quantile stays.
T gamma_sample_slope(T a, T x) {
  if (x == 0) return 0;
  if (a > 50) {
    // The first two terms in 1 / a, which are within 1e-5.
    const T m = (x - a) / a;
    const T first = m == 0 ? 1 : x / a * (1 - log_gap(a, x) / m);
    const T second = fabs(m) < (T)0.1 ? (T)1 / 6 - m * ((T)1 / 12 - m / 20) : ((1 - first) / m + (T)0.5) / m;
    return first + x / a * second / a;
  }
  if (x > a + 2) return x * gamma_fraction(a, x, true, log(x) - log_gamma_slope(a));
  return -x / a * (gamma_series(a, x, false) * (log(x) - log_gamma_slope(a + 1)) + gamma_series(a, x, true));
}

// The same for a part x of a Dirichlet sample, over 1 - x. It differentiates the incomplete beta function's fraction.
T dirichlet_sample_slope(T x, T a, T total) {
  if (x == 0) return 0;
  const bool is_low = x < (a + 1) / (total + 2);
  const T p = is_low ? a : total - a;
  const T y = is_low ? x : 1 - x;
  const T moves = is_low ? 1 : 0;  // whether it is p that moves with a, or else total - p
  T inverse_c = 1;
  T c_slope = 0;
  T d = 0;
  T d_slope = 0;
  T value = 1;
  T log_slope = log(x) - log_gamma_slope(a + moves) + log_gamma_slope(total);
  for (int step = 1; step < 8000; ++step) {
    const T m = (T)(step >> 1);
    const T k = p + (T)step;
    const T scale = y / (k * (k - 1));
    const T top = scale * (step % 2 != 0 ? -(p + m) * (total + m) : m * (total - p - m));
    const T rise = step % 2 != 0 ? -(p + m) - moves * (total + m) : m * (1 - moves);
    const T top_slope = scale * rise - moves * top * (2 * k - 1) / (k * (k - 1));
    const T c = 1 + top * inverse_c;
    c_slope = (top_slope - top * inverse_c * c_slope) * inverse_c;
    inverse_c = 1 / c;
    const T pull = -top_slope * d - top * d_slope;
    d = 1 / (1 + top * d);
    d_slope = pull * d * d;
    const T change = c_slope * inverse_c + pull * d;
    value /= c * d;
    log_slope -= change;
    if (step % 2 != 0 && step > 1 && !(fabs(c * d - 1) + fabs(change) > (T)2e-7)) break;
  }
  return (is_low ? -x : x) / p * value * log_slope;
}
    // clang-format on
)

}  // namespace
// NOLINTEND(misc-definitions-in-headers)
}  // namespace weft::portable
