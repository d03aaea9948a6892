// The C++ type behind each dtype, and conversion between them as PyTorch does it.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/dtype.h"
#include "core/error.h"

namespace weft {

struct Half {
  uint16_t bits;

  static Half from(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value);
    const uint32_t sign = (word >> 16) & 0x8000U;
    const uint32_t magnitude = word & 0x7fffffffU;
    uint32_t rounded = 0;
    if (magnitude >= 0x47800000U) {  // 65536 and above, or NaN
      rounded = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
    } else if (magnitude < 0x38800000U) {  // subnormal: adding 0.5 makes the hardware round to units of 2^-24
      rounded = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
    } else {
      rounded = (magnitude - 0x38000000U + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    }
    return {static_cast<uint16_t>(sign | rounded)};
  }

  float widen() const {
    const uint32_t magnitude = bits & 0x7fffU;
    uint32_t word = (magnitude << 13) + (magnitude >= 0x7c00U ? 0x70000000U : 0x38000000U);
    if (magnitude < 0x400U) word = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return std::bit_cast<float>(word | ((bits & 0x8000U) << 16));
  }
};

struct BFloat16 {
  uint16_t bits;

  static BFloat16 from(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value);
    const bool is_nan = (word & 0x7fffffffU) > 0x7f800000U;
    return {static_cast<uint16_t>(is_nan ? 0x7fc0U : (word + 0x7fffU + ((word >> 16) & 1U)) >> 16)};
  }

  float widen() const { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }
};

// A byte, because memory from outside may hold a true that is not 1.
struct Boolean {
  uint8_t bits;
};

template <class T>
inline constexpr bool kIsShortFloat = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

// What sums and products of T are taken in: signed overflow is undefined, where PyTorch wraps.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

// C++ leaves an out-of-range float's conversion undefined, and PyTorch gives what the processor's instruction does.
// Arm saturates and turns NaN into 0. x86 gives the integer's lowest value.
#ifdef __aarch64__
inline constexpr bool kConversionSaturates = true;
#else
inline constexpr bool kConversionSaturates = false;
#endif

// `Word` is int32_t or int64_t.
template <class Word, class Float>
Word truncate_to(Float value) {
  using Limits = std::numeric_limits<Word>;
  constexpr auto kLowest = static_cast<Float>(Limits::min());
  if (value >= kLowest && value < -kLowest) return static_cast<Word>(value);
  if (!kConversionSaturates || value < 0) return Limits::min();
  return value > 0 ? Limits::max() : 0;
}

// Floats round to nearest even, and integers wrap. A float reaches int8 and int16 through int32, and uint8 through
// int64.
template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (kIsShortFloat<From>) {
    return convert<To>(value.widen());
  } else if constexpr (std::is_same_v<From, Boolean>) {
    return convert<To>(static_cast<int32_t>(value.bits != 0));
  } else if constexpr (kIsShortFloat<To>) {
    return To::from(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, Boolean>) {
    return {static_cast<uint8_t>(value != 0)};
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Word = std::conditional_t<std::is_signed_v<To> && sizeof(To) <= sizeof(int32_t), int32_t, int64_t>;
    return static_cast<To>(truncate_to<Word>(value));
  } else {
    return static_cast<To>(value);
  }
}

// Calls visitor(T{}) with the element type of a real dtype.
template <class Visitor>
decltype(auto) visit_dtype(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::Bool:
      return visitor(Boolean{});
    case DType::U8:
      return visitor(uint8_t{});
    case DType::I8:
      return visitor(int8_t{});
    case DType::I16:
      return visitor(int16_t{});
    case DType::I32:
      return visitor(int32_t{});
    case DType::I64:
      return visitor(int64_t{});
    case DType::F16:
      return visitor(Half{});
    case DType::BF16:
      return visitor(BFloat16{});
    case DType::F32:
      return visitor(float{});
    case DType::F64:
      return visitor(double{});
    default:
      fail(ErrorKind::Unsupported, "got ", dtype, ", expected a real dtype");
  }
}

// The C++ side of compute_type().
template <class Element>
using ComputeTypeOf = std::conditional_t<std::is_integral_v<Element>, int64_t,
                                         std::conditional_t<std::is_same_v<Element, double>, double, float>>;

template <class Visitor>
decltype(auto) visit_compute_type(DType dtype, const Visitor& visitor) {
  if (compute_type(dtype) == DType::F32) return visitor(float{});
  return compute_type(dtype) == DType::F64 ? visitor(double{}) : visitor(int64_t{});
}

}  // namespace weft
