#include "core/dtype.h"

#include <algorithm>

namespace weft {

DType promote(DType a, DType b) {
  const DType low = std::min(a, b);
  const DType high = std::max(a, b);
  if (low == DType::U8 && high == DType::I8) return DType::I16;
  if (low == DType::F16 && high == DType::BF16) return DType::F32;
  if (low == DType::F64 && high == DType::C64) return DType::C128;
  return high;
}

std::string to_text(DType dtype) {
  constexpr std::array<const char*, kDTypeCount> names{"bool",    "uint8",   "int8",      "int16",
                                                       "int32",   "int64",   "float16",   "bfloat16",
                                                       "float32", "float64", "complex64", "complex128"};
  return names[static_cast<size_t>(dtype)];
}

}  // namespace weft
