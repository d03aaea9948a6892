#include "core/scalar.h"

#include <cstring>

#include "core/element.h"

namespace weft {

int64_t Scalar::to_int() const { return dtype_ == DType::F64 ? convert<int64_t>(to_double()) : bits_; }

Scalar Scalar::load(const void* element, DType dtype) {
  return visit_dtype(dtype, [&]<class T>(T value) -> Scalar {
    std::memcpy(&value, element, sizeof(T));
    if (dtype == DType::Bool) return convert<int64_t>(value) != 0;
    if (is_float(dtype)) return convert<double>(value);
    return convert<int64_t>(value);
  });
}

void Scalar::store(void* element, DType dtype) const {
  visit_dtype(dtype, [&]<class T>(T) {
    const T value = dtype_ == DType::F64 ? convert<T>(to_double()) : convert<T>(bits_);
    std::memcpy(element, &value, sizeof(T));
  });
}

Scalar Scalar::rounded_to(DType dtype) const {
  int64_t element = 0;
  store(&element, dtype);
  return load(&element, dtype);
}

std::string to_text(const Scalar& scalar) {
  if (scalar.dtype() == DType::Bool) return scalar.bits() != 0 ? "True" : "False";
  return scalar.dtype() == DType::F64 ? to_text(scalar.to_double()) : std::to_string(scalar.bits());
}

}  // namespace weft
