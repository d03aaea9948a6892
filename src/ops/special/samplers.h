// For element_ops.cpp alone, and in its portable subset: samplers that draw until they succeed.
// They are for float64. Each element has a seed in [0, 1) of 48 random bits, from which SplitMix64 makes its draws.
#pragma once

#include "ops/special/gamma.h"

namespace weft::portable {
// NOLINTBEGIN(misc-definitions-in-headers): it has one user
namespace {

WEFT_FLOAT_HELPERS(
    kSamplerHelpers,
    // clang-format off
// In (0, 1).
T nth_draw(T seed, int n) {
  u64 z = ((u64)(seed * (T)281474976710656.0) << 16 | (u64)n) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return ((T)(i64)((z ^ z >> 31) >> 12) + (T)0.5) / (T)4503599627370496.0;
}

// Of unit scale, by Marsaglia and Tsang's method. Leva's ratio of uniforms gives the normal numbers.
T gamma_sample(T shape, T seed) {
  if (!(shape > 0) || isinf(shape)) return shape < 0 ? sqrt(shape) : shape;
  const T d = (shape < 1 ? shape + 1 : shape) - (T)1 / 3;
  for (int n = 1; n < 300; n += 3) {
    const T u = nth_draw(seed, n);
    const T v = (T)1.7156 * (nth_draw(seed, n + 1) - (T)0.5);
    const T s = u - (T)0.449871;
    const T t = fabs(v) + (T)0.386595;
    const T q = s * s + t * ((T)0.196 * t - (T)0.25472 * s);
    if (q > (T)0.27597 && (q > (T)0.27846 || v * v > -4 * u * u * log(u))) continue;
    const T z = v / u;
    const T root = 1 + z / sqrt(9 * d);
    const T cube = root * root * root;
    const T level = nth_draw(seed, n + 2);
    if (root > 0 && (level < 1 - (T)0.0331 * z * z * z * z || log(level) < z * z / 2 + d * (1 - cube + log(cube)))) {
      return shape < 1 ? d * cube * pow(nth_draw(seed, 0), 1 / shape) : d * cube;
    }
  }
  return d;
}

// Small counts invert their distribution function. The mass at k is that at k - 1 times rise / k - fall.
T count_by_inversion(T mass, T rise, T fall, T seed) {
  T count = 0;
  for (T left = nth_draw(seed, 0) - mass; left > 0 && mass > 0 && count < 100; left -= mass) {
    count += 1;
    mass *= rise / count - fall;
  }
  return count;
}

// Large ones take Hoermann's transformed rejection, here and below.
T poisson_sample(T rate, T seed) {
  if (rate < 10) return count_by_inversion(exp(-rate), rate, (T)0, seed);
  const T b = (T)2.53 * sqrt(rate) + (T)0.931;
  const T a = (T)0.02483 * b - (T)0.059;
  for (int n = 0; n < 200 && !isinf(rate); n += 2) {
    const T u = nth_draw(seed, n) - (T)0.5;
    const T v = nth_draw(seed, n + 1);
    const T edge = (T)0.5 - fabs(u);
    const T k = floor((2 * a / edge + b) * u + rate + (T)0.43);
    if (edge >= (T)0.07 && v <= (T)0.9277 - (T)3.6224 / (b - 2)) return k;
    const T level = v * ((T)1.1239 + (T)1.1328 / (b - (T)3.4)) / (a / (edge * edge) + b);
    if (k >= 0 && level <= gamma_weight(k + 1, rate) / rate) return k;
  }
  return floor(rate);
}

// p is at most a half.
T binomial_sample(T count, T p, T seed) {
  if (isnan(count + p)) return count + p;
  const T odds = p / (1 - p);
  if (count * p < 10) {
    const T drawn = count_by_inversion(exp(count * log1p(-p)), odds * (count + 1), odds, seed);
    return drawn < count ? drawn : count;
  }
  const T deviation = sqrt(count * p * (1 - p));
  const T b = (T)2.53 * deviation + (T)1.15;
  const T a = (T)0.0248 * b - (T)0.0873 + (T)0.01 * p;
  const T mode = floor((count + 1) * p);
  for (int n = 0; n < 200 && !isinf(count); n += 2) {
    const T u = nth_draw(seed, n) - (T)0.5;
    const T v = nth_draw(seed, n + 1);
    const T edge = (T)0.5 - fabs(u);
    const T k = floor((2 * a / edge + b) * u + count * p + (T)0.5);
    if (edge >= (T)0.07 && v <= (T)0.92 - (T)4.2 / b) return k;
    if (k < 0 || k > count) continue;
    const T level = log(v * ((T)2.83 + (T)5.1 / b) * deviation / (a / (edge * edge) + b));
    const T spread = lgamma(mode + 1) - lgamma(k + 1) + lgamma(count - mode + 1) - lgamma(count - k + 1);
    if (level <= (k - mode) * log(odds) + spread) return k;
  }
  return mode;
}
    // clang-format on
)

}  // namespace
// NOLINTEND(misc-definitions-in-headers)
}  // namespace weft::portable
