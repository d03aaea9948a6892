// Arithmetic that means the same as PyTorch's on floats and on int64.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

namespace weft {

// Integers become unsigned, so that arithmetic on them wraps.
template <class T>
constexpr auto wrapping(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<uint64_t>(value);
  } else {
    return value;
  }
}

// These propagate NaN.
template <class T>
T larger(T a, T b) {
  return a > b || std::isnan(a) ? a : b;
}

template <class T>
T smaller(T a, T b) {
  return a < b || std::isnan(a) ? a : b;
}

}  // namespace weft
