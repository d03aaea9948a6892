// Transcendental functions on float32 vectors, without branches or tables. Each is within 3 ulp over all of float32,
// subnormals included, and gives NaN for NaN. The polynomials are weighted minimax fits.
#pragma once

#include <limits>

#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace math {

inline constexpr float kLog2E = 1.44269504F;
// The high part is short, so that its product with an exponent is exact even without a fused multiply-add.
inline constexpr float kLn2High = 0.693359375F;
inline constexpr float kLn2Low = -2.12194440e-4F;
// Adding this rounds to an integer, and leaves that integer plus the exponent bias in the low bits.
inline constexpr float kRounder = 0x1.8p23F + 127;

HWY_INLINE Vec<int32_t> bits_of(Vec<float> x) { return hn::BitCast(Tag<int32_t>(), x); }
HWY_INLINE Vec<float> from_bits(Vec<int32_t> bits) { return hn::BitCast(Tag<float>(), bits); }

// These two keep a NaN in `x`. On x86, min and max give their second operand when either is NaN.
HWY_INLINE Vec<float> at_least(Vec<float> x, float low) {
  return HWY_ARCH_X86 ? hn::Max(splat(low), x) : hn::IfThenElse(hn::Lt(x, splat(low)), splat(low), x);
}
HWY_INLINE Vec<float> at_most(Vec<float> x, float high) {
  return HWY_ARCH_X86 ? hn::Min(splat(high), x) : hn::IfThenElse(hn::Gt(x, splat(high)), splat(high), x);
}

// The constant term comes first.
template <class... Higher>
HWY_INLINE Vec<float> polynomial([[maybe_unused]] Vec<float> x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(lowest);
  } else {
    return hn::MulAdd(polynomial(x, higher...), x, splat(lowest));
  }
}

// exp(x) = 2^n * (1 + excess), for |x| below 300.
struct ExpParts {
  Vec<int32_t> exponent;  // n + 127 in the low bits
  Vec<float> excess;
};

HWY_INLINE ExpParts exp_parts(Vec<float> x) {
  const auto rounded = hn::MulAdd(x, splat(kLog2E), splat(kRounder));
  const auto n = hn::Sub(rounded, splat(kRounder));
  const auto r = hn::NegMulAdd(n, splat(kLn2Low), hn::NegMulAdd(n, splat(kLn2High), x));
  const auto tail = polynomial(r, 0.49999997F, 0.16666545F, 0.041667435F, 0.008366447F, 0.0013870872F);
  return {bits_of(rounded), hn::MulAdd(hn::Mul(r, r), tail, r)};
}

// 2^n for n from -126 to 127, and zero for -127.
HWY_INLINE Vec<float> power_of_two(Vec<int32_t> biased_exponent) {
  return from_bits(hn::ShiftLeft<23>(biased_exponent));
}

// exp(x) - 1, for |x| below 87.
HWY_INLINE Vec<float> small_expm1(Vec<float> x) {
  const ExpParts parts = exp_parts(x);
  const auto scale = power_of_two(parts.exponent);
  return hn::MulAdd(scale, parts.excess, hn::Sub(scale, splat(1.0F)));
}

// exp(x), for x up to 89. The scale comes in two halves, which reach both subnormals and infinity. At the lower clamp
// both are zero, which spares masked scores the slow path that some processors take on underflow.
HWY_INLINE Vec<float> bounded_exp(Vec<float> x) {
  const ExpParts parts = exp_parts(at_least(x, -176.0F));
  const auto sum = hn::Add(parts.exponent, splat(int32_t{127}));
  const auto half = hn::ShiftRight<1>(sum);
  const auto scale = power_of_two(half);
  return hn::Mul(hn::MulAdd(scale, parts.excess, scale), power_of_two(hn::Sub(sum, half)));
}

}  // namespace math

// The bounds are not NaN.
HWY_INLINE Vec<float> within_bounds(Vec<float> x, float lowest, float highest) {
  return math::at_most(math::at_least(x, lowest), highest);
}

HWY_INLINE Vec<float> vector_exp(Vec<float> x) { return math::bounded_exp(math::at_most(x, 89.0F)); }

// For softmax, whose arguments are never positive. Results below 2^-126 may be zero.
HWY_INLINE Vec<float> vector_exp_nonpositive(Vec<float> x) {
  const math::ExpParts parts = math::exp_parts(math::at_least(x, -88.0F));
  const auto scale = math::power_of_two(parts.exponent);
  return hn::MulAdd(scale, parts.excess, scale);
}

HWY_INLINE Vec<float> vector_log(Vec<float> x) {
  using Limits = std::numeric_limits<float>;
  constexpr int32_t kSqrtHalfBits = 0x3f3504f3;
  const auto subnormal = hn::Lt(x, splat(Limits::min()));
  const auto normal = hn::IfThenElse(subnormal, hn::Mul(x, splat(0x1p23F)), x);

  // x = 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const auto exponent = hn::ShiftRight<23>(hn::Sub(math::bits_of(normal), splat(kSqrtHalfBits)));
  const auto f = hn::Sub(math::from_bits(hn::Sub(math::bits_of(normal), hn::ShiftLeft<23>(exponent))), splat(1.0F));
  const auto n = hn::Sub(hn::ConvertTo(Tag<float>(), exponent), hn::IfThenElseZero(subnormal, splat(23.0F)));
  const auto tail = math::polynomial(f, -0.4999999F, 0.33333948F, -0.25001785F, 0.19962157F, -0.1657003F, 0.14916763F,
                                     -0.14309868F, 0.087405376F);
  const auto small = hn::MulAdd(hn::Mul(f, f), tail, hn::Mul(n, splat(math::kLn2Low)));
  const auto finite = hn::MulAdd(n, splat(math::kLn2High), hn::Add(small, f));

  const auto zero = splat(0.0F);
  const auto outside = hn::IfThenElse(hn::Eq(x, zero), splat(-Limits::infinity()), splat(Limits::quiet_NaN()));
  return hn::IfThenElse(hn::Gt(x, zero), hn::IfThenElse(hn::Eq(x, splat(Limits::infinity())), x, finite), outside);
}

HWY_INLINE Vec<float> vector_tanh(Vec<float> x) {
  const auto size = math::at_most(hn::Abs(x), 10.0F);
  const auto grown = math::small_expm1(hn::Add(size, size));
  return hn::CopySignToAbs(hn::Div(grown, hn::Add(grown, splat(2.0F))), x);
}

// 1 - exp(-t), where t = -log(erfc(|x|)) is smooth enough for one polynomial.
HWY_INLINE Vec<float> vector_erf(Vec<float> x) {
  const auto size = math::at_most(hn::Abs(x), 4.0F);
  const auto slope = math::polynomial(size, -0.12837918F, -0.6366183F, -0.10279191F, 0.019218188F, 2.0808653e-05F,
                                      -0.0015123154F, 0.0005419946F, -9.102017e-05F, 6.2155145e-06F);
  return hn::CopySign(math::small_expm1(hn::MulSub(size, slope, size)), x);
}

HWY_INLINE Vec<float> vector_sigmoid(Vec<float> x) {
  const auto one = splat(1.0F);
  const auto decayed = math::bounded_exp(hn::Or(x, splat(-0.0F)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0.0F)), decayed, one), hn::Add(one, decayed));
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
