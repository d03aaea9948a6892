// Vector forms of powers and of the error, gamma, zeta and Bessel functions, each for the range that it states.
#pragma once

#include "devices/cpu/kernels/simd/elementary.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::special {

using math::by_width;
using math::constant;
using math::Split;

// For a positive base, and a negative one with a whole exponent.
template <bool kToFloat32>
HWY_INLINE Vec<double> power(Vec<double> base, Vec<double> exponent) {
  using V = Vec<double>;
  V size;
  if constexpr (kToFloat32) {
    size = vector_exp(hn::Mul(exponent, vector_log(hn::Abs(base))));
  } else {
    const Split<V> logarithm = math::long_log(hn::Abs(base));
    const Split<V> product = math::exact_product(exponent, logarithm.high);
    size = math::exp_of<V>({product.high, hn::MulAdd(exponent, logarithm.low, product.low)});
    size = hn::IfThenZeroElse(hn::Eq(base, splat(0.0)), size);
  }
  const V half = hn::Mul(exponent, splat(0.5));
  return hn::IfThenElse(hn::Eq(half, hn::Trunc(half)), size,
                        hn::IfThenElse(hn::Eq(exponent, hn::Trunc(exponent)), hn::CopySignToAbs(size, base), size));
}

template <class V>
HWY_INLINE V complementary_erf(V x) {
  const V tail = math::tail_of_erf(hn::Abs(x));
  return hn::IfThenElse(hn::Lt(x, constant<V>(0)), hn::Sub(constant<V>(2), tail), tail);
}

template <class V>
HWY_INLINE V scaled_erfc(V x) {
  const V positive = math::scaled_erfc(hn::Abs(x));
  const V mirrored = hn::MulSub(math::exp_of(math::exact_product(x, x)), constant<V>(2), positive);
  return hn::IfThenElse(hn::Lt(x, constant<V>(0)), mirrored, positive);
}

// erfinv(x) / x, from 1 - x * x, which is 2^-52 at least (Giles, 2011).
template <class V>
HWY_INLINE V erf_root_ratio(V complement) {
  const V w = hn::Neg(vector_log(complement));
  const auto is_central = hn::Lt(w, constant<V>(6.25));
  const V central = by_width(
      hn::Sub(w, constant<V>(3.125)),
      std::array{1.6536546F, 0.24015819F, -0.00603371F, -0.00074070215F, 0.00018678153F, -1.3885766e-05F,
                 -1.3863032e-06F, 4.2549308e-07F, -2.4913625e-08F, -4.599974e-09F, 6.68134e-10F},
      std::array{1.6536545626831027,      0.24015818242558834,     -0.006033670871427803,  -0.0007407025341546572,
                 0.00018673420802445552,  -1.3882523393920442e-05, -1.365469184753234e-06, 4.2347881677716927e-07,
                 -2.9070382513851824e-08, -4.1126604066482585e-09, 1.0512182736096884e-09, -5.4143045472080583e-11,
                 -1.2976921089952883e-11, 2.6305301926231066e-12,  -8.117720363510667e-14, -4.0020617748552674e-14,
                 6.5955746141136816e-15,  -3.933508641199522e-17,  -1.301058090875769e-16, 1.5506009496679205e-17,
                 1.1472892499658116e-18,  -3.4715307676023003e-19, -1.062661045960373e-21, 3.1905586173417536e-21});
  if (hn::AllTrue(hn::DFromV<V>(), is_central)) return central;
  const V root = hn::Sqrt(w);
  const V near = by_width(
      hn::Sub(root, constant<V>(3.25)),
      std::array{3.0838857F, 1.0052587F, 0.005371317F, -0.0037445433F, 0.0024856608F, -0.0017303758F, 0.0009825665F,
                 -0.00025819757F, -3.7368194e-05F},
      std::array{3.0838856104922208,      1.0052589676941655,     0.005370914553571544,  -0.003751208508224261,
                 0.0024914420969882754,   -0.0016882755354636595, 0.0009532893636238467, -0.0003550378135746499,
                 2.403125811582288e-05,   6.828711576985263e-05,  -4.73189897999412e-05, 1.2465035568283125e-05,
                 2.925746394013068e-06,   -3.985726034382243e-06, 1.498682725581901e-06, -2.7584506876359507e-08,
                 -2.7131624527580294e-07, 1.3155760748321638e-07, 6.854906430026906e-10, -1.5294532436152358e-08});
  const V far = by_width(
      hn::Sub(root, constant<V>(5)),
      std::array{4.8499064F, 1.0103003F, -0.00013871351F, -0.00021393999F, 7.58461e-05F, -2.1699463e-05F,
                 4.9180344e-06F},
      std::array{4.849906401408584, 1.0103004648645455, -0.00013871931837763845, -0.00021503011983227575,
                 7.599527802691423e-05, -1.968177063701276e-05, 4.526053269293934e-06, -9.930297985101025e-07,
                 2.290488844234623e-07, -6.755473839959919e-08, 2.9030276854035635e-08, -1.525799767132805e-08,
                 7.801330870545583e-09, -3.4679865702884544e-09, 1.3361895467905464e-09, -4.3956994576841887e-10,
                 5.865163918757593e-11, 4.336065037419886e-11, -1.7936838534799474e-11});
  return hn::IfThenElse(is_central, central, hn::IfThenElse(hn::Lt(w, constant<V>(16)), near, far));
}

template <class V>
HWY_INLINE V erf_root(V x) {
  return hn::Mul(x, erf_root_ratio(hn::Mul(hn::Sub(constant<V>(1), x), hn::Add(constant<V>(1), x))));
}

template <class V>
HWY_INLINE V normal_quantile(V p) {
  const V twice = hn::Add(p, p);
  const V ratio = erf_root_ratio(hn::Mul(twice, hn::Sub(constant<V>(2), twice)));
  return hn::Mul(hn::Mul(hn::Sub(twice, constant<V>(1)), ratio), constant<V>(std::numbers::sqrt2));
}

// For a positive x. Below 10 it steps to 2 + t, with |t| up to a half. From there on it is Stirling's series.
template <class V>
HWY_INLINE V log_gamma(V x) {
  const V one = constant<V>(1);
  const auto is_large = hn::Ge(x, constant<V>(10));
  const V whole = hn::IfThenZeroElse(is_large, math::nearest_integer(x));
  const V t = hn::IfThenZeroElse(is_large, hn::Sub(x, whole));
  V steps = hn::IfThenElse(hn::Lt(whole, one), hn::MulAdd(x, t, x), hn::IfThenElse(hn::Eq(whole, one), x, one));
  for (int k = 2; k < 10; ++k) {
    steps = hn::IfThenElse(hn::Gt(whole, constant<V>(k)), hn::Mul(steps, hn::Add(t, constant<V>(k))), steps);
  }
  const V logarithm = vector_log(hn::IfThenElse(is_large, x, steps));
  const V stepped =
      hn::MulAdd(t,
                 by_width(t,
                          std::array{0.42278433F, 0.32246703F, -0.06735228F, 0.020581631F, -0.007386178F, 0.0028788268F,
                                     -0.0011858377F, 0.0005703469F, -0.00025386186F},
                          std::array{0.42278433509846713, 0.32246703342411326, -0.0673523010531956,
                                     0.020580808427780335, -0.007385551028937974, 0.002890510331036772,
                                     -0.0011927539009204018, 0.0005096695153484373, -0.00022315497868931946,
                                     9.945767440096764e-05, -4.492371708374659e-05, 2.0505584372896933e-05,
                                     -9.456338120610123e-06, 4.3847319318293745e-06, -1.9741884532905586e-06,
                                     9.199898075671394e-07, -5.812501250599261e-07, 2.7880013392491846e-07}),
                 hn::IfThenElse(hn::Le(whole, one), hn::Sub(constant<V>(0), logarithm), logarithm));
  const V r = hn::Div(one, hn::Max(x, one));
  const V series =
      by_width(hn::Mul(r, r), std::array{1.0F / 12, -1.0F / 360, 1.0F / 1260},
               std::array{1.0 / 12, -1.0 / 360, 1.0 / 1260, -1.0 / 1680, 1.0 / 1188, -691.0 / 360360, 1.0 / 156});
  const V rest = hn::MulAdd(r, series, constant<V>(0.41893853320467274178));
  return hn::IfThenElse(is_large, hn::MulAdd(hn::Sub(x, constant<V>(0.5)), hn::Sub(logarithm, one), rest), stepped);
}

// For a positive x: twelve steps up, as one fraction, and then Stirling's series.
HWY_INLINE Vec<double> log_gamma_slope(Vec<double> x) {
  const auto is_small = hn::Lt(x, splat(12.0));
  auto above = splat(0.0), below = splat(1.0);
  const auto start = hn::IfThenElse(is_small, x, splat(1.0));
  for (int k = 0; k < 12; ++k) {
    const auto term = hn::Add(start, splat<double>(k));
    above = hn::MulAdd(above, term, below);
    below = hn::Mul(below, term);
  }
  x = hn::Add(x, hn::IfThenElseZero(is_small, splat(12.0)));
  const auto r = hn::Div(splat(1.0), x);
  const auto series = math::polynomial(
      hn::Mul(r, r), std::array{1.0 / 12, -1.0 / 120, 1.0 / 252, -1.0 / 240, 1.0 / 132, -691.0 / 32760, 1.0 / 12});
  const auto stirling = hn::NegMulAdd(r, hn::MulAdd(r, series, splat(0.5)), vector_log(x));
  return hn::Sub(stirling, hn::IfThenElseZero(is_small, hn::Div(above, below)));
}

// kCount terms of a series that starts at 1, from the ratio of each to the one before.
template <class T, size_t kCount>
constexpr std::array<T, kCount> series_terms(auto ratio) {
  std::array<T, kCount> terms{};
  double term = 1;
  for (size_t k = 0; k < kCount; term *= ratio(static_cast<double>(++k))) terms[k] = static_cast<T>(term);
  return terms;
}

// exp(-|x|) I(x): the power series up to where the asymptotic one is exact enough.
template <int kOrder, class V>
HWY_INLINE V scaled_bessel_i(V signed_x) {
  using T = hn::TFromV<V>;
  static constexpr auto kNear = series_terms < T,
                        kIsDouble<V> ? 36 : 17 > ([](double k) { return 1 / (k * (k + kOrder)); });
  static constexpr auto kFar = series_terms < T,
                        kIsDouble<V>
                            ? 26
                            : 13 > ([](double k) { return ((2 * k - 1) * (2 * k - 1) - 4 * kOrder) / (8 * k); });
  const V x = hn::Abs(signed_x);
  const V half = hn::Mul(x, constant<V>(0.5));
  const auto is_near = hn::Lt(x, constant<V>(kIsDouble<V> ? 20 : 9));
  V y = hn::Mul(math::polynomial(hn::Mul(half, half), kNear), vector_exp(hn::Neg(x)));
  if (kOrder == 1) y = hn::Mul(y, half);
  if (!hn::AllTrue(hn::DFromV<V>(), is_near)) {
    const V sum = math::polynomial(hn::Div(constant<V>(1), x), kFar);
    y = hn::IfThenElse(is_near, y, hn::Div(hn::Mul(sum, constant<V>(0.398942280401432677940)), hn::Sqrt(x)));
  }
  return kOrder == 1 ? hn::CopySignToAbs(y, signed_x) : y;
}

// Hurwitz's zeta function for s > 1 and a positive q, as power_tail() sums it.
HWY_INLINE Vec<double> sum_of_powers(Vec<double> s, Vec<double> q) {
  using V = Vec<double>;
  static constexpr std::array kWeights{8.33333333333333333e-2,  -1.38888888888888889e-3, 3.30687830687830688e-5,
                                       -8.26719576719576720e-7, 2.08767569878680990e-8,  -5.28419013868749318e-10,
                                       1.33825365306846788e-11, -3.38968029632258287e-13};
  const V one = splat(1.0);
  // The polygamma functions have small whole exponents, which take a few products. Each lane chooses by its own.
  const auto is_whole = hn::And(hn::Eq(s, hn::Trunc(s)), hn::Lt(s, splat(8.0)));
  const bool are_whole = hn::AllTrue(Tag<double>(), is_whole);
  const auto has_four = hn::Ge(s, splat(4.0));
  const V rest = hn::Sub(s, hn::IfThenElseZero(has_four, splat(4.0)));
  const auto has_two = hn::Ge(rest, splat(2.0));
  const auto has_one = hn::Gt(rest, hn::IfThenElseZero(has_two, splat(2.0)));
  V sum = splat(0.0), last = sum;
  for (int k = 0; k <= 12; ++k) {
    sum = hn::Add(sum, last);
    const V base = hn::Add(q, splat<double>(k));
    const V square = hn::Mul(base, base);
    const V low = hn::Mul(hn::IfThenElse(has_one, base, one), hn::IfThenElse(has_two, square, one));
    last = hn::Div(one, hn::Mul(low, hn::IfThenElse(has_four, hn::Mul(square, square), one)));
    if (!are_whole) last = hn::IfThenElse(is_whole, last, power<false>(base, hn::Neg(s)));
  }
  const V end = hn::Add(q, splat(12.0));
  const V inverse = hn::Div(one, end);
  sum = hn::MulAdd(last, hn::Add(hn::Div(end, hn::Sub(s, one)), splat(0.5)), sum);
  V slope = hn::Mul(hn::Mul(last, s), inverse);
  for (const double weight : kWeights) {
    sum = hn::MulAdd(splat(weight), slope, sum);
    slope = hn::Mul(slope, hn::Mul(hn::Mul(hn::Add(s, one), inverse), hn::Mul(hn::Add(s, splat(2.0)), inverse)));
    s = hn::Add(s, splat(2.0));
  }
  return sum;
}

}  // namespace weft::cpu::HWY_NAMESPACE::special
HWY_AFTER_NAMESPACE();
