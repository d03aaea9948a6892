// Rows of float16 and bfloat16, converted a vector at a time to just what core/element.h gives.
#pragma once

#include <algorithm>

#include "core/element.h"
#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

// Without instructions for it, Highway's float16 neither rounds nor keeps infinities.
template <class Short>
inline constexpr bool kHasVectorForm = std::is_same_v<Short, BFloat16> ||
                                       (std::is_same_v<Short, Half> && HWY_TARGET != HWY_SSSE3);

template <class T>
using Narrow = hn::Rebind<T, Tag<float>>;

HWY_INLINE Vec<float> load_widened(const Half* from) {
  return hn::PromoteTo(Tag<float>(),
                       hn::LoadU(Narrow<hwy::float16_t>(), reinterpret_cast<const hwy::float16_t*>(from)));
}

HWY_INLINE Vec<float> load_widened(const BFloat16* from) {
  const auto words = hn::PromoteTo(Tag<uint32_t>(), hn::LoadU(Narrow<uint16_t>(), &from->bits));
  return hn::BitCast(Tag<float>(), hn::ShiftLeft<16>(words));
}

HWY_INLINE Vec<float> load_widened(const float* from) { return load(from); }

HWY_INLINE void store_narrowed(Vec<float> vector, Half* to) {
  hn::StoreU(hn::DemoteTo(Narrow<hwy::float16_t>(), vector), Narrow<hwy::float16_t>(),
             reinterpret_cast<hwy::float16_t*>(to));
}

// The bfloat16 is in the upper half of each word, and the lower is left over.
HWY_INLINE Vec<uint32_t> to_bfloat16_words(Vec<float> vector) {
  const auto words = hn::BitCast(Tag<uint32_t>(), vector);
#if HWY_TARGET == HWY_AVX3  // where a test and a choice are one instruction each
  const auto rounded =
      hn::Add(words, hn::IfThenElse(hn::TestBit(words, splat(0x10000U)), splat(0x8000U), splat(0x7fffU)));
#else
  const auto rounded = hn::Add(hn::Add(words, splat(0x7fffU)), hn::And(hn::ShiftRight<16>(words), splat(1U)));
#endif
  return hn::IfThenElse(hn::RebindMask(Tag<uint32_t>(), hn::Eq(vector, vector)), rounded, splat(0x7fc00000U));
}

HWY_INLINE void store_narrowed(Vec<float> vector, BFloat16* to) {
  const auto low = hn::BitCast(Tag<int32_t>(), hn::ShiftRight<16>(to_bfloat16_words(vector)));
  hn::StoreU(hn::DemoteTo(Narrow<uint16_t>(), low), Narrow<uint16_t>(), &to->bits);
}

HWY_INLINE void store_narrowed(Vec<float> vector, float* to) { store(vector, to); }

// One side is float. They must not overlap.
template <class From, class To>
HWY_INLINE void convert_row(const From* from, To* to, int64_t count) {
  constexpr int64_t kStep = kLanes<float>;
  if (count < kStep) {
    From given[kStep] = {};
    To converted[kStep];
    std::copy_n(from, count, given);
    store_narrowed(load_widened(given), converted);
    std::copy_n(converted, count, to);
    return;
  }
  int64_t i = 0;
  if constexpr (std::is_same_v<To, BFloat16>) {  // one shuffle narrows two vectors
    const Tag<uint16_t> d;
    for (; i + 2 * kStep <= count; i += 2 * kStep) {
      store(hn::ConcatOdd(d, hn::BitCast(d, to_bfloat16_words(load(from + i + kStep))),
                          hn::BitCast(d, to_bfloat16_words(load(from + i)))),
            &to[i].bits);
    }
    if (i == count) return;
  }
  // The last vector overlaps the one before it.
  for (; i + kStep < count; i += kStep) store_narrowed(load_widened(from + i), to + i);
  store_narrowed(load_widened(from + count - kStep), to + count - kStep);
}

// To the nearest Short, but still as a float.
template <class Short>
HWY_INLINE Vec<float> rounded_to(Vec<float> vector) {
  if constexpr (std::is_same_v<Short, Half>) {
    return hn::PromoteTo(Tag<float>(), hn::DemoteTo(Narrow<hwy::float16_t>(), vector));
  } else {
    return hn::BitCast(Tag<float>(), hn::And(to_bfloat16_words(vector), splat(0xffff0000U)));
  }
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
