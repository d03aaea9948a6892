// Reference kernels copy their operands into row-major arrays of a wide type, so that only this file knows about
// strides and dtypes.
#pragma once

#include <algorithm>
#include <functional>
#include <span>

#include "core/tensor.h"
#include "graph/primitives.h"
#include "ops/wrapping.h"

namespace weft::reference {

using prim::Reduction;
using Tensors = std::span<const Tensor>;

// Calls row(offsets, length, steps) for each innermost row of `sizes`, in row-major order. There is an offset and a
// step for each of `strides`.
void for_each_row(const Dims& sizes, const std::vector<Dims>& strides,
                  const std::function<void(const Dims& offsets, int64_t length, const Dims& steps)>& row);

// Copies between tensors of the same sizes, as convert() does.
void convert_elements(const Tensor& from, const Tensor& to);

template <class T>
class Dense {
 public:
  // Zeros.
  explicit Dense(const Dims& sizes) : Dense(Layout::contiguous(sizes)) { std::fill_n(data(), count(), T{}); }
  explicit Dense(const Tensor& from) : Dense(Layout::contiguous(from.sizes())) { convert_elements(from, tensor_); }

  T* data() const { return static_cast<T*>(tensor_.data); }
  T& operator[](int64_t index) const { return data()[index]; }
  int64_t count() const { return element_count(tensor_.sizes()); }
  const Tensor& tensor() const { return tensor_; }

  // Does nothing if `to` is not wanted.
  void store(const Tensor& to) const {
    if (to.data != nullptr) convert_elements(tensor_, to);
  }

 private:
  static constexpr DType kFloatType = std::is_same_v<T, float> ? DType::F32 : DType::F64;

  explicit Dense(const Layout& layout)
      : tensor_(Tensor::empty(std::is_integral_v<T> ? DType::I64 : kFloatType, layout)) {}

  Tensor tensor_;
};

// Calls body(T{}) with int64_t or double, whichever holds `dtype` exactly.
template <class Body>
void with_wide_type(DType dtype, const Body& body) {
  if (is_integer(dtype)) {
    body(int64_t{});
  } else {
    body(double{});
  }
}

template <class T>
T combine(Reduction kind, T a, T b) {
  switch (kind) {
    case Reduction::Product:
      return static_cast<T>(wrapping(a) * wrapping(b));
    case Reduction::Max:
      return larger(a, b);
    case Reduction::Min:
      return smaller(a, b);
    default:
      return static_cast<T>(wrapping(a) + wrapping(b));
  }
}

}  // namespace weft::reference
