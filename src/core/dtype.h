// The one table of dtypes. Every predicate, promotion and foreign name comes from its rows, never from their order.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "weft/basics.h"

namespace weft {

// What an element's bits mean. A packed or quantised encoding is a row of fewer than 8 bits, or a new kind here.
enum class Encoding : uint8_t { Bool, Unsigned, Signed, Float, Complex };

struct DTypeInfo {
  DType dtype;
  std::string_view name;  // PyTorch's
  Encoding encoding;
  int bits;
  int digits;        // binary, without the sign; of each part of a complex number
  int max_exponent;  // finite values lie below 2 to this power
  // What arithmetic is done in. Bool is a float 0 or 1.
  DType compute;
  std::string_view safetensors_name;  // empty where that format has none
  uint8_t dlpack_code;
  std::string_view gpu_type;    // as it lies in memory
  std::string_view gpu_packer;  // for a float that GPU kernels convert with widen_NAME() and narrow_NAME()
};

inline constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {DType::Bool, "bool", Encoding::Bool, 8, 1, 1, DType::F32, "BOOL", 6, "u8"},
    {DType::U8, "uint8", Encoding::Unsigned, 8, 8, 8, DType::I64, "U8", 1, "u8"},
    {DType::I8, "int8", Encoding::Signed, 8, 7, 7, DType::I64, "I8", 0, "i8"},
    {DType::I16, "int16", Encoding::Signed, 16, 15, 15, DType::I64, "I16", 0, "i16"},
    {DType::I32, "int32", Encoding::Signed, 32, 31, 31, DType::I64, "I32", 0, "i32"},
    {DType::I64, "int64", Encoding::Signed, 64, 63, 63, DType::I64, "I64", 0, "i64"},
    {DType::F16, "float16", Encoding::Float, 16, 11, 16, DType::F32, "F16", 2, "u16", "half"},
    {DType::BF16, "bfloat16", Encoding::Float, 16, 8, 128, DType::F32, "BF16", 4, "u16", "bfloat"},
    {DType::F32, "float32", Encoding::Float, 32, 24, 128, DType::F32, "F32", 2, "float"},
    {DType::F64, "float64", Encoding::Float, 64, 53, 1024, DType::F64, "F64", 2, "double"},
    // A program holds these as pairs of floats.
    {DType::C64, "complex64", Encoding::Complex, 64, 24, 128, DType::C64, "C64", 5},
    {DType::C128, "complex128", Encoding::Complex, 128, 53, 1024, DType::C128, "", 5},
});

// False for a number from outside that was cast to DType but is none.
constexpr bool is_dtype(DType dtype) { return static_cast<size_t>(dtype) < kDTypes.size(); }
constexpr const DTypeInfo& dtype_info(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }

constexpr int64_t size_of(DType dtype) { return dtype_info(dtype).bits / 8; }
constexpr DType compute_type(DType dtype) { return dtype_info(dtype).compute; }
constexpr bool is_integer(DType dtype) {
  return dtype_info(dtype).encoding == Encoding::Unsigned || dtype_info(dtype).encoding == Encoding::Signed;
}
constexpr bool is_float(DType dtype) { return dtype_info(dtype).encoding == Encoding::Float; }
constexpr bool is_short_float(DType dtype) { return is_float(dtype) && compute_type(dtype) != dtype; }
constexpr bool is_complex(DType dtype) { return dtype_info(dtype).encoding == Encoding::Complex; }

// What has a gradient.
constexpr bool is_inexact(DType dtype) { return is_float(dtype) || is_complex(dtype); }
// That of a complex number's parts, or else the same.
constexpr DType real_type(DType dtype) {
  return is_complex(dtype) ? (dtype == DType::C64 ? DType::F32 : DType::F64) : dtype;
}

// Bool, integers, floats, complex numbers. A result may be written to a dtype of its own category or a higher one.
constexpr int category(DType dtype) { return is_inexact(dtype) ? 2 + int{is_complex(dtype)} : int{is_integer(dtype)}; }

// PyTorch's promote_types.
DType promote(DType a, DType b);

// The dtype holds every integer from 0 to this.
int64_t largest_integer(DType dtype);
// These two are for floats.
double largest_finite(DType dtype);
double smallest_normal(DType dtype);

std::string to_text(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

}  // namespace weft
