// Instructions that multiply several narrow elements into one lane. They are written as assembly, so that a vector
// target can hold them for the processors that have them, while the compiler uses them nowhere else.
#pragma once

#include <type_traits>

#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/machine.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

using Words = Vec<int32_t>;

HWY_INLINE Words load_words(const char* from) {
  return hn::BitCast(Tag<int32_t>(), load(reinterpret_cast<const uint8_t*>(from)));
}

HWY_INLINE Words splat_word(const char* from) {
  int32_t word = 0;
  __builtin_memcpy(&word, from, sizeof word);
  return splat(word);
}

// sum += a * b. Across unrolled steps GCC would move the sums between registers, and AVX2 has none to spare.
template <class V>
HWY_INLINE void add_product(V& sum, V a, V b) {
#if HWY_TARGET == HWY_AVX2
  auto raw = sum.raw;  // a member as the operand would keep the whole tile in memory
  if constexpr (std::is_same_v<V, Vec<float>>) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(raw) : "x"(a.raw), "x"(b.raw));
  } else {
    asm volatile("vfmadd231pd %2, %1, %0" : "+x"(raw) : "x"(a.raw), "x"(b.raw));
  }
  sum.raw = raw;
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

// A member as an operand would keep a whole tile of sums in memory.
// NOLINTBEGIN(bugprone-macro-parentheses): asm takes only a bare literal
#define WEFT_ACCUMULATE(instruction, registers, sum, a, b)                        \
  auto raw = (sum).raw;                                                           \
  asm(instruction : "+" registers(raw) : registers((a).raw), registers((b).raw)); \
  (sum).raw = raw
// NOLINTEND(bugprone-macro-parentheses)

// sum += the two products of bfloat16 in each lane. Subnormal numbers count as zero.
#if HWY_TARGET == HWY_AVX3
#define WEFT_HAS_PAIR_DOTS
inline constexpr Extension kPairDots = Extension::Avx512Bf16;
HWY_INLINE void add_pair_products(Vec<float>& sum, Words a, Words b) {
  WEFT_ACCUMULATE("vdpbf16ps %2, %1, %0", "v", sum, a, b);
}
#elif HWY_TARGET == HWY_NEON
#define WEFT_HAS_PAIR_DOTS
#define WEFT_ARM_EXTENSIONS ".arch armv8.2-a+crypto+dotprod+i8mm+bf16\n"
inline constexpr Extension kPairDots = Extension::ArmBf16;
HWY_INLINE void add_pair_products(Vec<float>& sum, Words a, Words b) {
  WEFT_ACCUMULATE(WEFT_ARM_EXTENSIONS "bfdot %0.4s, %1.8h, %2.8h", "w", sum, a, b);
}
#endif

// Each of these sums the four products of bytes in each lane, for weights of kBits, over the eight steps of a block:
//
//   prepare(signed bytes, or nibbles)  gives the weights as add() takes them, each raised by kRaisedBy
//   finish(sum, correction)            gives int32, where the sum began as start(correction)
struct PlainSums {
  static constexpr bool kTakesLowestByte = true;
  static HWY_INLINE Words start(Words correction) { return correction; }
  static HWY_INLINE Words finish(Words sum, Words /*correction*/) { return sum; }
};

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2

template <int kBits>
struct VnniDots : PlainSums {
  static constexpr Extension kExtension = HWY_TARGET == HWY_AVX3 ? Extension::Avx512Vnni : Extension::AvxVnni;
  static constexpr int kRaisedBy = 1 << (kBits - 1);  // one side has to be unsigned

  static HWY_INLINE Words prepare(Words codes) {
    return kBits == 8 ? hn::Xor(codes, splat(static_cast<int32_t>(0x80808080))) : codes;
  }
  static HWY_INLINE void add(Words& sum, Words weights, Words a) {
#if HWY_TARGET == HWY_AVX3
    WEFT_ACCUMULATE("vpdpbusd %2, %1, %0", "v", sum, weights, a);
#else
    WEFT_ACCUMULATE("%{vex%} vpdpbusd %2, %1, %0", "x", sum, weights, a);
#endif
  }
};

#if HWY_TARGET == HWY_AVX3
#define WEFT_X86(name) _mm512_##name
#else
#define WEFT_X86(name) _mm256_##name
#endif

// vpmaddubsw adds two products in 16 bits, and saturates. With the weight's sign moved to the activation they reach at
// most 2 * 128 * 127. Nibbles are so small that a whole block's fit: 16 * 15 * 128.
template <int kBits>
struct ShortDots {
  static constexpr Extension kExtension = Extension::None;
  static constexpr int kRaisedBy = kBits == 4 ? 8 : 0;
  static constexpr bool kTakesLowestByte = kBits == 4;

  static HWY_INLINE Words start(Words /*correction*/) { return splat(0); }
  static HWY_INLINE Words prepare(Words codes) { return codes; }
  static HWY_INLINE void add(Words& sum, Words weights, Words a) {
    auto raw = sum.raw;
    if constexpr (kBits == 4) {
      raw = WEFT_X86(add_epi16)(raw, WEFT_X86(maddubs_epi16)(weights.raw, a.raw));
    } else {
#if HWY_TARGET == HWY_AVX3
      const auto with_sign = _mm512_mask_sub_epi8(a.raw, _mm512_movepi8_mask(weights.raw), splat(0).raw, a.raw);
#else
      const auto with_sign = _mm256_sign_epi8(a.raw, weights.raw);
#endif
      raw =
          WEFT_X86(add_epi32)(raw, widened({WEFT_X86(maddubs_epi16)(WEFT_X86(abs_epi8)(weights.raw), with_sign)}).raw);
    }
    asm("" : "+v"(raw));  // or the compiler would add a block's products up last, and spill them until then
    sum.raw = raw;
  }
  static HWY_INLINE Words finish(Words sum, Words correction) {
    return kBits == 4 ? hn::Add(widened(sum), correction) : sum;
  }

 private:
  static HWY_INLINE Words widened(Words pairs) { return {WEFT_X86(madd_epi16)(pairs.raw, WEFT_X86(set1_epi16)(1))}; }
};

#elif HWY_TARGET == HWY_NEON

template <int kBits>
struct ArmDots : PlainSums {
  static constexpr Extension kExtension = Extension::DotProduct;
  static constexpr int kRaisedBy = kBits == 4 ? 8 : 0;

  static HWY_INLINE Words prepare(Words codes) { return codes; }
  static HWY_INLINE void add(Words& sum, Words weights, Words a) {
    WEFT_ACCUMULATE(WEFT_ARM_EXTENSIONS "sdot %0.4s, %1.16b, %2.16b", "w", sum, weights, a);
  }
};

// sum[2 r + c] += the eight products of row r of `a` and column c of `b`, each of which is a half of its vector.
HWY_INLINE void add_matrix_products(Words& sum, Words a, Words b) {
  WEFT_ACCUMULATE(WEFT_ARM_EXTENSIONS "smmla %0.4s, %1.16b, %2.16b", "w", sum, a, b);
}

#endif

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
