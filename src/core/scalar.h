#pragma once

#include <bit>
#include <concepts>
#include <cstdint>
#include <string>

#include "core/dtype.h"

namespace weft {

// A bool, int64 or double. Equality compares bits, so keys tell 0.0 from -0.0 and find NaN again.
class Scalar {
 public:
  Scalar() = default;
  template <std::integral T>
  Scalar(T value) : dtype_(std::same_as<T, bool> ? DType::Bool : DType::I64), bits_(static_cast<int64_t>(value)) {}
  template <std::floating_point T>
  Scalar(T value) : dtype_(DType::F64), bits_(std::bit_cast<int64_t>(static_cast<double>(value))) {}

  // Bool, I64 or F64.
  DType dtype() const { return dtype_; }
  int64_t bits() const { return bits_; }
  double to_double() const { return dtype_ == DType::F64 ? std::bit_cast<double>(bits_) : static_cast<double>(bits_); }
  int64_t to_int() const;

  static Scalar load(const void* element, DType dtype);
  void store(void* element, DType dtype) const;
  // The value that a tensor of `dtype` would hold.
  Scalar rounded_to(DType dtype) const;

  bool operator==(const Scalar&) const = default;

 private:
  DType dtype_ = DType::I64;
  int64_t bits_ = 0;
};

std::string to_text(const Scalar& scalar);

}  // namespace weft
