// Exponentials and logarithms on vectors of either float type, and the float64 twins of vector_math.h. They give what C
// gives for NaN, infinities and zeros, unless a range is stated. The polynomials are Chebyshev fits.
#pragma once

#include <array>
#include <bit>
#include <limits>
#include <numbers>

#include "devices/cpu/kernels/simd/vector_math.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

template <class V>
using LaneOf = hn::TFromV<V>;
template <class V>
inline constexpr bool kIsDouble = std::is_same_v<LaneOf<V>, double>;

namespace math {

template <class V>
HWY_INLINE V constant(double value) {
  return splat(static_cast<LaneOf<V>>(value));
}

// The constant term comes first. Odd and even terms go apart, which halves the chain of dependent operations.
template <class V, size_t kCount>
HWY_INLINE V polynomial(V x, const std::array<LaneOf<V>, kCount>& terms) {
  const V square = hn::Mul(x, x);
  V sums[2] = {splat(terms[kCount - 1]), splat(terms[kCount - 2])};
#pragma GCC unroll 32
  for (size_t i = 2; i + 1 < kCount; ++i) sums[i % 2] = hn::MulAdd(sums[i % 2], square, splat(terms[kCount - 1 - i]));
  return hn::MulAdd(hn::MulAdd(sums[(kCount - 1) % 2], x, sums[kCount % 2]), x, splat(terms[0]));
}

template <class V>
HWY_INLINE V by_width(V x, [[maybe_unused]] const auto& in_float32, [[maybe_unused]] const auto& in_float64) {
  if constexpr (kIsDouble<V>) {
    return polynomial(x, in_float64);
  } else {
    return polynomial(x, in_float32);
  }
}

// A number that is the sum of two, for twice the digits.
template <class V>
struct Split {
  V high;
  V low;
};

template <class V>
HWY_INLINE Split<V> exact_product(V a, V b) {
  const V high = hn::Mul(a, b);
  if constexpr (HWY_NATIVE_FMA) return {high, hn::MulSub(a, b, high)};
  const auto halves = [](V x) HWY_ATTR {  // Dekker's
    const V spread = hn::Mul(x, constant<V>(kIsDouble<V> ? 0x1p27 + 1 : 0x1p12 + 1));
    const V top = hn::Sub(spread, hn::Sub(spread, x));
    return Split<V>{top, hn::Sub(x, top)};
  };
  const Split<V> x = halves(a), y = halves(b);
  const V rest = hn::MulAdd(x.low, y.high, hn::MulAdd(x.high, y.low, hn::MulSub(x.high, y.high, high)));
  return {high, hn::MulAdd(x.low, y.low, rest)};
}

// `a` is zero or the larger.
template <class V>
HWY_INLINE Split<V> exact_sum(V a, V b) {
  const V high = hn::Add(a, b);
  return {high, hn::Add(hn::Sub(a, high), b)};
}

template <class V>
inline constexpr int kFractionBits = std::numeric_limits<LaneOf<V>>::digits - 1;
template <class V>
inline constexpr int kBias = std::numeric_limits<LaneOf<V>>::max_exponent - 1;
// Adding this rounds to an integer, which is left in the low bits.
template <class V>
inline constexpr double kShifter = kIsDouble<V> ? 0x1.8p52 : 0x1.8p23;
template <class V>
inline constexpr double kShortLn2 = kIsDouble<V> ? 0x1.62e42fefa38p-1 : kLn2High;
template <class V>
inline constexpr double kRestOfLn2 = kIsDouble<V> ? 0x1.ef35793c7673p-45 : kLn2Low;

template <class V>
HWY_INLINE V nearest_integer(V x) {
  return hn::Sub(hn::Add(x, constant<V>(kShifter<V>)), constant<V>(kShifter<V>));
}

// For a whole n that gives a normal number.
template <class V>
HWY_INLINE V two_to_the(V n) {
  const hn::DFromV<V> d;
  const auto biased = hn::BitCast(hn::RebindToUnsigned<decltype(d)>(), hn::Add(n, constant<V>(kShifter<V> + kBias<V>)));
  return hn::BitCast(d, hn::ShiftLeft<kFractionBits<V>>(biased));
}

// Keeps a NaN.
template <class V>
HWY_INLINE V clamped(V x, double low, double high) {
  const V above = hn::IfThenElse(hn::Lt(x, constant<V>(low)), constant<V>(low), x);
  return hn::IfThenElse(hn::Gt(x, constant<V>(high)), constant<V>(high), above);
}

// exp(r) - 1, for |r| up to log(2) / 2.
template <class V>
HWY_INLINE V excess_of_exp(V r) {
  return hn::MulAdd(
      hn::Mul(r, r),
      by_width(r, std::array{0.5F, 0.16666667F, 0.041666463F, 0.008333298F, 0.0013933734F, 0.00019899392F},
               std::array{0.5, 0.1666666666666667, 0.04166666666666668, 0.008333333333326082, 0.0013888888888879001,
                          0.00019841269875003973, 2.480158733663232e-05, 2.7557255168123062e-06, 2.755726307600547e-07,
                          2.5105313423078524e-08, 2.0918212752506956e-09}),
      r);
}

// x - n log(2)
template <class V>
HWY_INLINE V less_octaves(V x, V n) {
  return hn::NegMulAdd(n, constant<V>(kRestOfLn2<V>), hn::NegMulAdd(n, constant<V>(kShortLn2<V>), x));
}

// 2^n exp(r). The scale comes in two halves, which reach both subnormals and infinity.
template <class V>
HWY_INLINE V scaled_exp(V n, V r) {
  const V half = nearest_integer(hn::Mul(n, constant<V>(0.5)));
  const V scale = two_to_the(half);
  return hn::Mul(hn::MulAdd(scale, excess_of_exp(r), scale), two_to_the(hn::Sub(n, half)));
}

// exp(high + low), where `low` is tiny.
template <class V>
HWY_INLINE V exp_of(Split<V> x) {
  const V bounded = clamped(x.high, -1.2 * kBias<V>, kBias<V>);
  const V n = nearest_integer(hn::Mul(bounded, constant<V>(std::numbers::log2e)));
  return scaled_exp(n, hn::Add(less_octaves(bounded, n), hn::IfThenElseZero(hn::Eq(bounded, x.high), x.low)));
}

// x = 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2), for a positive and finite x.
template <class V>
struct Octave {
  V n;
  V f;

  static HWY_INLINE Octave of(V x) {
    using T = LaneOf<V>;
    using Word = hwy::MakeUnsigned<T>;
    constexpr auto kRootHalf = std::bit_cast<Word>(std::numbers::sqrt2_v<T> / 2);
    constexpr auto kUnit = static_cast<T>(Word{1} << kFractionBits<V>);
    const auto is_subnormal = hn::Lt(x, splat(std::numeric_limits<T>::min()));
    const auto words = hn::Add(hn::BitCast(Tag<Word>(), hn::IfThenElse(is_subnormal, hn::Mul(x, splat(kUnit)), x)),
                               splat(std::bit_cast<Word>(T{1}) - kRootHalf));
    const V biased = hn::Or(hn::BitCast(Tag<T>(), hn::ShiftRight<kFractionBits<V>>(words)), splat(kUnit));
    const auto fraction = hn::And(words, splat((Word{1} << kFractionBits<V>)-1));
    return {hn::Sub(biased,
                    hn::IfThenElse(is_subnormal, splat(kUnit + kBias<V> + kFractionBits<V>), splat(kUnit + kBias<V>))),
            hn::Sub(hn::BitCast(Tag<T>(), hn::Add(fraction, splat(kRootHalf))), splat(T{1}))};
  }

  // log(1 + f) = 2 atanh(s)
  HWY_INLINE V log_of_fraction() const {
    const V s = hn::Div(f, hn::Add(f, constant<V>(2)));
    const V z = hn::Mul(s, s);
    return hn::NegMulAdd(
        s,
        hn::NegMulAdd(z,
                      by_width(z, std::array{0.66666687F, 0.39988726F, 0.29582036F},
                               std::array{0.666666666666667, 0.3999999999989839, 0.2857142862645262, 0.2222221106056441,
                                          0.18182894320084278, 0.15331554743280912, 0.14618452072714802}),
                      f),
        f);
  }
};

// The logarithm of a positive and finite x to 65 bits, as a power needs it.
HWY_INLINE Split<Vec<double>> long_log(Vec<double> x) {
  using V = Vec<double>;
  const auto [n, f] = Octave<V>::of(x);
  const Split<V> divisor = exact_sum(splat(2.0), f);
  const V inverse = hn::Div(splat(1.0), divisor.high);
  const V s = hn::Mul(f, inverse);
  const Split<V> back = exact_product(s, divisor.high);
  const V s_low = hn::Mul(hn::NegMulAdd(s, divisor.low, hn::Sub(hn::Sub(f, back.high), back.low)), inverse);

  // 2 atanh(s) = 2 s + s^3 (2/3 + z P(z))
  const Split<V> z = exact_product(s, s);
  Split<V> cube = exact_product(z.high, s);
  cube.low = hn::MulAdd(z.low, s, cube.low);
  const V higher = polynomial(
      z.high, std::array{0.4, 0.28571428571429375, 0.22222222221650473, 0.18181818336567224, 0.15384594841650995,
                         0.13334811057930193, 0.11706070674491437, 0.11724868277239421});
  const Split<V> factor = exact_sum(splat(2.0 / 3), hn::MulAdd(z.high, higher, splat(3.700743415417188e-17)));
  Split<V> tail = exact_product(cube.high, factor.high);
  tail.low = hn::MulAdd(cube.high, factor.low, hn::MulAdd(cube.low, factor.high, tail.low));

  const Split<V> first = exact_sum(hn::Mul(n, splat(kShortLn2<V>)), hn::Add(s, s));
  const Split<V> second = exact_sum(first.high, tail.high);
  const V from_s_low = hn::Div(hn::Add(s_low, s_low), hn::Sub(splat(1.0), z.high));
  const V small = hn::MulAdd(n, splat(kRestOfLn2<V>), hn::Add(tail.low, from_s_low));
  return exact_sum(second.high, hn::Add(hn::Add(first.low, second.low), small));
}

// `result` where x is positive and finite, and elsewhere what any logarithm gives.
template <class V>
HWY_INLINE V logarithm_or_edge(V x, V result) {
  using Limits = std::numeric_limits<LaneOf<V>>;
  const V zero = constant<V>(0);
  const V outside = hn::IfThenElse(hn::Eq(x, zero), splat(-Limits::infinity()), splat(Limits::quiet_NaN()));
  return hn::IfThenElse(hn::Gt(x, zero), hn::IfThenElse(hn::Eq(x, splat(Limits::infinity())), x, result), outside);
}

// exp(x * x) erfc(x), for a finite x that is not negative (Shepherd and Laframboise, 1981).
template <class V>
HWY_INLINE V scaled_erfc(V x) {
  const V t = hn::Div(hn::Sub(x, constant<V>(4)), hn::Add(x, constant<V>(4)));
  return hn::Div(hn::Mul(by_width(t,
                                  std::array{1.2329952F, -0.1396211F, 0.015379769F, 0.068096176F, -0.101040944F,
                                             0.0937402F, -0.06631904F, 0.03714046F, -0.016230391F, 0.0050822697F,
                                             -0.0007091328F, -0.00024843673F, 0.000114208175F},
                                  std::array{1.2329951186255526,     -0.1396211168405623,     0.015379652102619604,
                                             0.06809705425466908,    -0.10103906603630056,    0.0937328349990944,
                                             -0.06633036581218697,   0.03716751552655567,     -0.016197734059799265,
                                             0.005031970067657489,   -0.0007577732613730956,  -0.00019925714661091188,
                                             0.0001506214900124047,  -2.4397746422436416e-05, -1.1221287012353486e-05,
                                             5.706604414895734e-06,  2.919733377963012e-07,   -8.210939042560568e-07,
                                             7.746992727017941e-08,  1.0633855618594884e-07,  -2.05606492756992e-08,
                                             -1.234686604382353e-08, 3.1695881915648173e-09,  9.311744978232572e-10,
                                             -2.659599690242689e-10}),
                         constant<V>(0.5)),
                 hn::Add(x, constant<V>(0.5)));
}

// For an x that is not negative.
template <class V>
HWY_INLINE V tail_of_erf(V x) {
  const V size = clamped(x, 0, 28);
  const Split<V> square = exact_product(size, hn::Neg(size));
  return hn::Mul(exp_of(square), scaled_erfc(size));
}

}  // namespace math

HWY_INLINE Vec<double> vector_exp(Vec<double> x) { return math::exp_of<Vec<double>>({x, splat(0.0)}); }

template <class V>
HWY_INLINE V vector_exp2(V x) {
  const V bounded = math::clamped(x, -1.5 * math::kBias<V>, 1.5 * math::kBias<V>);
  const V n = math::nearest_integer(bounded);
  return math::scaled_exp(n, hn::Mul(hn::Sub(bounded, n), math::constant<V>(std::numbers::ln2)));
}

// Up to here, a power of two holds the whole scale.
template <class V>
inline constexpr double kLargestForExpm1 = kIsDouble<V> ? 709 : 88;

template <class V>
HWY_INLINE V vector_expm1(V x) {
  const V bounded = math::clamped(x, -50, kLargestForExpm1<V>);
  const V n = math::nearest_integer(hn::Mul(bounded, math::constant<V>(std::numbers::log2e)));
  const V scale = math::two_to_the(n);
  const V excess = math::excess_of_exp(math::less_octaves(bounded, n));
  return hn::CopySign(hn::MulAdd(scale, excess, hn::Sub(scale, math::constant<V>(1))), x);
}

HWY_INLINE Vec<double> vector_log(Vec<double> x) {
  using V = Vec<double>;
  const auto octave = math::Octave<V>::of(x);
  const V small = hn::MulAdd(octave.n, splat(math::kRestOfLn2<V>), octave.log_of_fraction());
  return math::logarithm_or_edge(x, hn::MulAdd(octave.n, splat(math::kShortLn2<V>), small));
}

template <class V>
HWY_INLINE V vector_log2(V x) {
  const auto octave = math::Octave<V>::of(x);
  return math::logarithm_or_edge(
      x, hn::MulAdd(octave.log_of_fraction(), math::constant<V>(std::numbers::log2e), octave.n));
}

template <class V>
HWY_INLINE V vector_log1p(V x) {
  const V one = math::constant<V>(1);
  const V sum = hn::Add(x, one);
  const V lost = hn::Div(hn::Sub(x, hn::Sub(sum, one)), sum);
  return hn::CopySign(hn::Add(vector_log(sum), hn::IfThenElseZero(hn::Eq(lost, lost), lost)), x);
}

HWY_INLINE Vec<double> vector_tanh(Vec<double> x) {
  const auto size = math::clamped(hn::Abs(x), 0, 20);
  const auto grown = vector_expm1(hn::Add(size, size));
  return hn::CopySignToAbs(hn::Div(grown, hn::Add(grown, splat(2.0))), x);
}

HWY_INLINE Vec<double> vector_erf(Vec<double> x) {
  const auto size = hn::Abs(x);
  const auto near =
      hn::MulAdd(x,
                 math::polynomial(hn::Mul(x, x),
                                  std::array{0.12837916709551256, -0.37612638903183543, 0.1128379167094513,
                                             -0.026866170643256995, 0.005223977607269946, -0.0008548325982543225,
                                             0.00012055295112667001, -1.4924740785377576e-05, 1.6447471190594618e-06,
                                             -1.6208829856810202e-07, 1.3721520406351094e-08, -7.798543850549947e-10}),
                 x);
  return hn::IfThenElse(hn::Ge(size, splat(1.0)), hn::CopySignToAbs(hn::Sub(splat(1.0), math::tail_of_erf(size)), x),
                        near);
}

HWY_INLINE Vec<double> vector_sigmoid(Vec<double> x) {
  const auto decayed = vector_exp(hn::Or(x, splat(-0.0)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0.0)), decayed, splat(1.0)), hn::Add(splat(1.0), decayed));
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
