// The element-wise functions that join no chain, in float32 and float64, and the division of integers. Each has a
// vector form for a range of arguments. The rare lanes outside that range go through its plain loop.
#include <hwy/contrib/math/math-inl.h>

#include "devices/cpu/kernels/loops/functions.h"
#include "devices/cpu/kernels/simd/special.h"
#include "ops/reference.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace partial_functions {

using namespace special;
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

// Below 0 it reflects, in float64, since near the function's zeros the two terms cancel.
struct ReflectedLgamma {
  static HWY_INLINE Vec<double> apply(Vec<double> x, Vec<double> /*unused*/) {
    const Vec<double> size = hn::Abs(x);
    const Vec<double> wave = hn::Abs(sine(hn::Mul(hn::Sub(size, hn::Round(size)), splat(pi))));
    return hn::Sub(vector_log(hn::Div(splat(pi), hn::Mul(size, wave))), log_gamma(size));
  }
};

struct ShortLgamma : Lgamma {
  static HWY_INLINE Vec<float> apply(Vec<float> a, Vec<float> b) {
    const auto is_negative = hn::Lt(a, splat(0.0F));
    const Vec<float> y = log_gamma(hn::Abs(a));
    return hn::AllFalse(Tag<float>(), is_negative)
               ? y
               : hn::IfThenElse(is_negative, Widened<ReflectedLgamma>::apply(a, b), y);
  }
  static HWY_INLINE auto takes(Vec<float> a, Vec<float> b) { return Lgamma::takes(hn::Abs(a), b); }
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
               LogAddExp, LogAddExp2, XLogY, XLog1pY, Erfc, Erfcx, Erfinv, Ndtri, I0e, I1e, Own...>(name);
}

}  // namespace partial_functions

ElementOp::Loop find_partial_function(std::string_view name, DType tile) {
  using namespace partial_functions;
  if (tile == DType::F32)
    return on_floats<float, ShortLgamma, Widened<ShortPow>, Widened<ShortLog10>, Widened<Digamma>, Widened<Zeta>>(name);
  if (tile == DType::F64) return on_floats<double, Lgamma, Pow, Log10, Digamma, Zeta>(name);
  if (tile != DType::I64) return nullptr;
  return among<int64_t, AsFloats<TruncDivide>, AsFloats<FloorDivide>, AsFloats<Fmod>, AsFloats<Remainder>>(name);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
