// The element-wise functions that join no chain, in float32 and float64, and the division of integers. Each has a
// vector form for a range of arguments. The rare lanes outside that range go through its plain loop.
#include <hwy/contrib/math/math-inl.h>

#include "devices/cpu/kernels/loops/functions.h"
#include "devices/cpu/kernels/simd/elementary.h"
#include "ops/reference.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace partial_functions {

using math::by_width;
using math::constant;
using math::Split;
using std::numbers::pi;

template <class V>
HWY_INLINE auto is_below(V x, double bound) {
  return hn::Lt(hn::Abs(x), constant<V>(bound));
}

template <class V>
HWY_INLINE auto is_between(V x, double low, double high) {
  return hn::And(hn::Gt(x, constant<V>(low)), hn::Lt(x, constant<V>(high)));
}

template <class V>
HWY_INLINE auto always(V /*x*/) {
  return hn::Eq(constant<V>(0), constant<V>(0));
}

template <class V>
HWY_INLINE auto has_sign_bit(V x) {
  return hn::Lt(hn::CopySignToAbs(constant<V>(1), x), constant<V>(0));
}

template <class V>
HWY_INLINE V truncated(V x) {
  return hn::CopySign(hn::Trunc(x), x);
}

// Exact, for a quotient that the type holds with two bits to spare.
template <class V>
HWY_INLINE V truncated_remainder(V a, V b) {
  const V divisor = hn::Abs(b);
  const Split<V> whole = math::exact_product(hn::Trunc(hn::Div(hn::Abs(a), divisor)), divisor);
  const V rest = hn::Sub(hn::Sub(hn::Abs(a), whole.high), whole.low);
  return hn::CopySign(hn::Add(rest, hn::IfThenElseZero(hn::Lt(rest, constant<V>(0)), divisor)), a);
}

template <class V>
HWY_INLINE auto has_short_quotient(V a, V b) {
  return hn::And(is_between(hn::Abs(b), 0x1p-60, 0x1p60), is_below(hn::Div(a, b), kIsDouble<V> ? 0x1p51 : 0x1p22));
}

template <class V>
HWY_INLINE auto rounds_up(V rest, V divisor) {
  const V zero = constant<V>(0);
  return hn::AndNot(hn::Eq(rest, zero), hn::Xor(hn::Lt(rest, zero), hn::Lt(divisor, zero)));
}

template <class V>
HWY_INLINE V floored_remainder(V a, V b) {
  const V rest = truncated_remainder(a, b);
  return hn::IfThenElse(rounds_up(rest, b), hn::Add(rest, b), rest);
}

template <class V>
HWY_INLINE V floored_quotient(V a, V b) {
  const V rest = truncated_remainder(a, b);
  const V whole = hn::Round(hn::Div(hn::Sub(a, rest), b));
  return hn::CopySign(hn::Sub(whole, hn::IfThenElseZero(rounds_up(rest, b), constant<V>(1))), hn::Xor(a, b));
}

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
HWY_INLINE auto has_plain_power(V base, V exponent) {
  const V zero = constant<V>(0);
  const auto is_real = hn::Or(hn::Gt(base, zero), hn::And(hn::Lt(base, zero), hn::Eq(exponent, hn::Trunc(exponent))));
  return hn::And(hn::And(hn::IsFinite(base), is_below(exponent, 0x1p60)),
                 hn::Or(is_real, hn::And(hn::Eq(base, zero), hn::Gt(exponent, zero))));
}

// Rounded well enough to be exact for powers of ten.
HWY_INLINE Vec<double> long_log10(Vec<double> x) {
  const auto logarithm = math::long_log(x);
  const auto factor = splat(std::numbers::log10e);
  const auto product = math::exact_product(logarithm.high, factor);
  const auto small =
      hn::MulAdd(logarithm.high, splat(1.098319650216765e-17), hn::MulAdd(logarithm.low, factor, product.low));
  return math::logarithm_or_edge(x, hn::Add(product.high, small));
}

template <class V>
HWY_INLINE V angle_of(V y, V x) {
  const V across = hn::Abs(x), up = hn::Abs(y);
  V angle = hn::Atan(hn::DFromV<V>(), hn::Div(hn::Min(across, up), hn::Max(across, up)));
  angle = hn::IfThenElse(hn::Gt(up, across), hn::Sub(constant<V>(pi / 2), angle), angle);
  return hn::CopySignToAbs(hn::IfThenElse(has_sign_bit(x), hn::Sub(constant<V>(pi), angle), angle), y);
}

template <class V>
HWY_INLINE V hyperbolic_sine(V x) {
  const V grown = vector_expm1(hn::Abs(x));
  return hn::CopySign(hn::Mul(hn::Add(grown, hn::Div(grown, hn::Add(grown, constant<V>(1)))), constant<V>(0.5)), x);
}

template <class V>
HWY_INLINE V hyperbolic_cosine(V x) {
  const V grown = vector_exp(hn::Abs(x));
  return hn::MulAdd(grown, constant<V>(0.5), hn::Div(constant<V>(0.5), grown));
}

// Equal arguments, infinite ones too, have no gap.
template <class V>
HWY_INLINE V minus_gap(V a, V b) {
  return hn::IfThenZeroElse(hn::Eq(a, b), hn::Neg(hn::Abs(hn::Sub(a, b))));
}

template <class V>
HWY_INLINE V times_logarithm(V a, V b, V logarithm) {
  return hn::IfThenZeroElse(hn::And(hn::Eq(a, constant<V>(0)), hn::Eq(b, b)), hn::Mul(a, logarithm));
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

// Highway's sine of -0 is 0.
template <class V>
HWY_INLINE V sine(V x) {
  const hn::DFromV<V> d;
  return hn::IfThenElse(hn::Eq(x, hn::Zero(d)), x, hn::Sin(d, x));
}

// For two numbers that differ, of which `a` is not 0. Floats of one sign are ordered as their bits.
template <class V>
HWY_INLINE V neighbour(V a, V b) {
  const hn::DFromV<V> d;
  const hn::RebindToSigned<decltype(d)> di;
  const auto grows = hn::RebindMask(di, hn::Xor(hn::Lt(a, b), hn::Lt(a, hn::Zero(d))));
  return hn::BitCast(d, hn::Add(hn::BitCast(di, a), hn::IfThenElse(grows, hn::Set(di, 1), hn::Set(di, -1))));
}

// `holds` is the range of the vector form.
#define WEFT_FUNCTION(Type, name, arity, expression, holds)   \
  struct Type {                                               \
    static constexpr std::string_view kName = name;           \
    static constexpr int kArity = arity;                      \
    template <class V>                                        \
    static HWY_INLINE V apply(V a, [[maybe_unused]] V b) {    \
      [[maybe_unused]] const hn::DFromV<V> d;                 \
      return expression;                                      \
    }                                                         \
    template <class V>                                        \
    static HWY_INLINE auto takes(V a, [[maybe_unused]] V b) { \
      return holds;                                           \
    }                                                         \
  }

constexpr double kLargestAngle = 39000;  // Highway's

// clang-format off
WEFT_FUNCTION(Round, "round", 1, hn::CopySign(hn::Round(a), a), always(a));
WEFT_FUNCTION(SignBit, "signbit", 1, hn::IfThenElseZero(has_sign_bit(a), constant<V>(1)), always(a));
WEFT_FUNCTION(CopySign, "copysign", 2, hn::CopySign(a, b), always(a));
WEFT_FUNCTION(NextAfter, "nextafter", 2, neighbour(a, b),
              hn::AndNot(hn::Eq(a, constant<V>(0)), hn::Or(hn::Lt(a, b), hn::Gt(a, b))));
WEFT_FUNCTION(Fmax, "fmax", 2, hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(b)), a, b), always(a));
WEFT_FUNCTION(Fmin, "fmin", 2, hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(b)), a, b), always(a));
WEFT_FUNCTION(Xor, "logical_xor", 2,
              hn::IfThenElseZero(hn::Xor(hn::Eq(a, hn::Zero(d)), hn::Eq(b, hn::Zero(d))), constant<V>(1)), always(a));
WEFT_FUNCTION(TruncDivide, "trunc_divide", 2, truncated(hn::Div(a, b)), always(a));
WEFT_FUNCTION(FloorDivide, "floor_divide", 2, floored_quotient(a, b), has_short_quotient(a, b));
WEFT_FUNCTION(Fmod, "fmod", 2, truncated_remainder(a, b), has_short_quotient(a, b));
WEFT_FUNCTION(Remainder, "remainder", 2, floored_remainder(a, b), has_short_quotient(a, b));
WEFT_FUNCTION(Pow, "pow", 2, power<false>(a, b), has_plain_power(a, b));
WEFT_FUNCTION(ShortPow, "pow", 2, power<true>(a, b), has_plain_power(a, b));
WEFT_FUNCTION(Exp2, "exp2", 1, vector_exp2(a), always(a));
WEFT_FUNCTION(Expm1, "expm1", 1, vector_expm1(a), hn::Not(hn::Gt(a, constant<V>(kLargestForExpm1<V>))));
WEFT_FUNCTION(Log2, "log2", 1, vector_log2(a), always(a));
WEFT_FUNCTION(Log10, "log10", 1, long_log10(a), always(a));
WEFT_FUNCTION(ShortLog10, "log10", 1, hn::Mul(vector_log(a), constant<V>(std::numbers::log10e)), always(a));
WEFT_FUNCTION(Log1p, "log1p", 1, vector_log1p(a), always(a));
WEFT_FUNCTION(Sin, "sin", 1, sine(a), is_below(a, kLargestAngle));
WEFT_FUNCTION(Cos, "cos", 1, hn::Cos(d, a), is_below(a, kLargestAngle));
WEFT_FUNCTION(Tan, "tan", 1, hn::Div(sine(a), hn::Cos(d, a)), is_below(a, kLargestAngle));
WEFT_FUNCTION(Asin, "asin", 1, hn::Asin(d, a), hn::Le(hn::Abs(a), constant<V>(1)));
WEFT_FUNCTION(Acos, "acos", 1, hn::Acos(d, a), hn::Le(hn::Abs(a), constant<V>(1)));
WEFT_FUNCTION(Atan, "atan", 1, hn::Atan(d, a), hn::IsFinite(a));
WEFT_FUNCTION(Atan2, "atan2", 2, angle_of(a, b), is_between(hn::Add(hn::Abs(a), hn::Abs(b)), 0, HUGE_VAL));
WEFT_FUNCTION(Sinh, "sinh", 1, hyperbolic_sine(a), is_below(a, kLargestForExpm1<V>));
WEFT_FUNCTION(Cosh, "cosh", 1, hyperbolic_cosine(a), is_below(a, kLargestForExpm1<V>));
WEFT_FUNCTION(Asinh, "asinh", 1, hn::Asinh(d, a), is_below(a, 0x1p100));
WEFT_FUNCTION(Acosh, "acosh", 1, hn::Acosh(d, a), is_between(a, 1, 0x1p100));
WEFT_FUNCTION(Atanh, "atanh", 1, hn::Atanh(d, a), is_below(a, 1));
WEFT_FUNCTION(Hypot, "hypot", 2, hn::Sqrt(hn::MulAdd(a, a, hn::Mul(b, b))),
              hn::Or(is_between(hn::Add(hn::Abs(a), hn::Abs(b)), kIsDouble<V> ? 0x1p-400 : 0x1p-40, kIsDouble<V> ? 0x1p500 : 0x1p60),
                     hn::Eq(hn::Add(hn::Abs(a), hn::Abs(b)), constant<V>(0))));
WEFT_FUNCTION(LogAddExp, "logaddexp", 2, hn::Add(maximum(a, b), vector_log1p(vector_exp(minus_gap(a, b)))), always(a));
WEFT_FUNCTION(LogAddExp2, "logaddexp2", 2,
              hn::MulAdd(vector_log1p(vector_exp2(minus_gap(a, b))), constant<V>(std::numbers::log2e), maximum(a, b)),
              always(a));
WEFT_FUNCTION(XLogY, "xlogy", 2, times_logarithm(a, b, vector_log(b)), always(a));
WEFT_FUNCTION(XLog1pY, "xlog1py", 2, times_logarithm(a, b, vector_log1p(b)), always(a));
WEFT_FUNCTION(Erfc, "erfc", 1, complementary_erf(a), always(a));
WEFT_FUNCTION(Erfcx, "erfcx", 1, scaled_erfc(a), is_between(a, -9, HUGE_VAL));
WEFT_FUNCTION(Erfinv, "erfinv", 1, erf_root(a), is_below(a, 1));
WEFT_FUNCTION(Ndtri, "ndtri", 1, normal_quantile(a), is_between(a, 0x1p-54, 1));
WEFT_FUNCTION(Lgamma, "lgamma", 1, log_gamma(a), is_between(a, 0x1p-100, 0x1p100));
WEFT_FUNCTION(Digamma, "digamma", 1, log_gamma_slope(a), is_between(a, 0x1p-100, 0x1p100));
WEFT_FUNCTION(Zeta, "zeta", 2, sum_of_powers(a, b), hn::And(is_between(a, 1, 32), is_between(b, 0x1p-30, 0x1p30)));
WEFT_FUNCTION(I0e, "i0e", 1, scaled_bessel_i<0>(a), hn::IsFinite(a));
WEFT_FUNCTION(I1e, "i1e", 1, scaled_bessel_i<1>(a), hn::IsFinite(a));
// clang-format on
#undef WEFT_FUNCTION

// Float32 through the float64 form.
template <class F>
struct Widened : F {
  static HWY_INLINE Vec<float> apply(Vec<float> a, Vec<float> b) {
    const hn::Half<Tag<float>> half;
    const auto of_half = [&](auto x, auto y) HWY_ATTR {
      return hn::DemoteTo(half, F::apply(hn::PromoteTo(Tag<double>(), x), hn::PromoteTo(Tag<double>(), y)));
    };
    return hn::Combine(Tag<float>(), of_half(hn::UpperHalf(half, a), hn::UpperHalf(half, b)),
                       of_half(hn::LowerHalf(half, a), hn::LowerHalf(half, b)));
  }
};

// Integers that float64 divides exactly.
template <class F>
struct AsFloats : F {
  using V = Vec<int64_t>;
  static constexpr double kShifter = math::kShifter<Vec<double>>;
  static constexpr int64_t kLimit = int64_t{1} << 50;

  static HWY_INLINE V apply(V a, V b) {
    const V shifter = splat(std::bit_cast<int64_t>(kShifter));
    const auto widened = [&](V x) HWY_ATTR {
      return hn::Sub(hn::BitCast(Tag<double>(), hn::Add(x, shifter)), splat(kShifter));
    };
    return hn::Sub(hn::BitCast(Tag<int64_t>(), hn::Add(F::apply(widened(a), widened(b)), splat(kShifter))), shifter);
  }
  static HWY_INLINE auto takes(V a, V b) {
    const V outside = hn::And(hn::Or(hn::Add(a, splat(kLimit)), hn::Add(b, splat(kLimit))), splat(-2 * kLimit));
    return hn::AndNot(hn::Eq(b, splat(int64_t{0})), hn::Eq(outside, splat(int64_t{0})));
  }
};

template <class T>
constexpr DType kTileType = std::is_integral_v<T> ? DType::I64 : (sizeof(T) == 4 ? DType::F32 : DType::F64);

// `taken` is not zero in the lanes where `y` holds.
template <class T>
HWY_NOINLINE Vec<T> with_plain_lanes(ElementOp::Loop plain, Vec<T> y, Vec<T> taken, Vec<T> a, Vec<T> b, int64_t count) {
  T results[kLanes<T>], flags[kLanes<T>], first[kLanes<T>], second[kLanes<T>];
  store(y, results);
  store(taken, flags);
  store(a, first);
  store(b, second);
  for (int64_t i = 0; i < count; ++i) {
    if (flags[i] == 0) plain(results + i, std::array<const void*, 2>{first + i, second + i}.data(), 1);
  }
  return load(results);
}

template <class T, class F>
void run(void* out, const void* const* in, int64_t count) {
  static const ElementOp::Loop plain = element_op(F::kName).loop(kTileType<T>);
  const auto* const first = static_cast<const T*>(in[0]);
  const auto* const second = static_cast<const T*>(in[F::kArity - 1]);
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    const int64_t lanes = std::min(kLanes<T>, count - i);
    const bool is_whole = HWY_LIKELY(lanes == kLanes<T>);
    const Vec<T> a = is_whole ? load(first + i) : load_tail(first + i, lanes);
    const Vec<T> b = F::kArity == 1 ? a : (is_whole ? load(second + i) : load_tail(second + i, lanes));
    Vec<T> y = F::apply(a, b);
    if (const auto taken = F::takes(a, b); HWY_UNLIKELY(!hn::AllTrue(Tag<T>(), taken))) {
      y = with_plain_lanes<T>(plain, y, hn::IfThenElseZero(taken, splat(T{1})), a, b, lanes);
    }
    is_whole ? store(y, static_cast<T*>(out) + i) : store_tail(y, static_cast<T*>(out) + i, lanes);
  }
}

template <class T, class... Each>
ElementOp::Loop among(std::string_view name) {
  ElementOp::Loop found = nullptr;
  ((found = name == Each::kName ? run<T, Each> : found), ...);
  return found;
}

template <class T, class... Own>
ElementOp::Loop on_floats(std::string_view name) {
  return among<T, Round, SignBit, CopySign, NextAfter, Fmax, Fmin, Xor, TruncDivide, FloorDivide, Fmod, Remainder, Exp2,
               Expm1, Log2, Log1p, Sin, Cos, Tan, Asin, Acos, Atan, Atan2, Sinh, Cosh, Asinh, Acosh, Atanh, Hypot,
               LogAddExp, LogAddExp2, XLogY, XLog1pY, Erfc, Erfcx, Erfinv, Ndtri, Lgamma, I0e, I1e, Own...>(name);
}

}  // namespace partial_functions

ElementOp::Loop find_partial_function(std::string_view name, DType tile) {
  using namespace partial_functions;
  if (tile == DType::F32)
    return on_floats<float, Widened<ShortPow>, Widened<ShortLog10>, Widened<Digamma>, Widened<Zeta>>(name);
  if (tile == DType::F64) return on_floats<double, Pow, Log10, Digamma, Zeta>(name);
  if (tile != DType::I64) return nullptr;
  return among<int64_t, AsFloats<TruncDivide>, AsFloats<FloorDivide>, AsFloats<Fmod>, AsFloats<Remainder>>(name);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
