// Each file under kernels/ is compiled once for each vector target, into that target's namespace:
//
//   #include <other headers>
//   #include "devices/cpu/kernels/simd/simd.h"
//   HWY_BEFORE_NAMESPACE();
//   namespace weft::cpu::HWY_NAMESPACE { ... }
//   HWY_AFTER_NAMESPACE();
//
// The target is switched on by those two macros and not by compiler flags, so an inline function from a shared header
// is never built with instructions that the processor may lack. Only Highway's headers are used, not its library.
#pragma once

#include <hwy/highway.h>

#include <cstdint>

// Before a loop whose turns read nothing that another writes, so that the compiler vectorises it as it is.
#ifdef __clang__
#define WEFT_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define WEFT_INDEPENDENT _Pragma("GCC ivdep")
#endif

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::ScalableTag<T>;
template <class T>
using Vec = hn::Vec<Tag<T>>;

template <class T>
inline constexpr int64_t kLanes = HWY_MAX_BYTES / sizeof(T);
inline constexpr int kVectorRegisters = HWY_ARCH_X86 && HWY_MAX_BYTES < 64 ? 16 : 32;

template <class T>
HWY_INLINE Vec<T> load(const T* from) {
  return hn::LoadU(Tag<T>(), from);
}

template <class T>
HWY_INLINE void store(Vec<T> vector, T* to) {
  hn::StoreU(vector, Tag<T>(), to);
}

template <class T>
HWY_INLINE Vec<T> splat(T value) {
  return hn::Set(Tag<T>(), value);
}

// The first `count` lanes; the rest are zero. Memory beyond them is not touched.
template <class T>
HWY_INLINE Vec<T> load_first(const T* from, int64_t count) {
#if HWY_MEM_OPS_MIGHT_FAULT
  T lanes[kLanes<T>] = {};
  for (int64_t i = 0; i < kLanes<T>; ++i) {
    if (i < count) lanes[i] = from[i];
  }
  return load(lanes);
#else
  return hn::MaskedLoad(hn::FirstN(Tag<T>(), count), Tag<T>(), from);
#endif
}

template <class T>
HWY_INLINE void store_first(Vec<T> vector, T* to, int64_t count) {
#if HWY_MEM_OPS_MIGHT_FAULT
  T lanes[kLanes<T>];
  store(vector, lanes);
  for (int64_t i = 0; i < kLanes<T>; ++i) {
    if (i < count) to[i] = lanes[i];
  }
#else
  hn::BlendedStore(vector, hn::FirstN(Tag<T>(), count), Tag<T>(), to);
#endif
}

// These propagate NaN, which Highway's Max and Min do not promise.
template <class V>
HWY_INLINE V maximum(V a, V b) {
  return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(b)), b, a);
}
template <class V>
HWY_INLINE V minimum(V a, V b) {
  return hn::IfThenElse(hn::Or(hn::Lt(b, a), hn::IsNaN(b)), b, a);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
