// The libraries' sums, quick enough for whole models, and sharing no kernel with the engine that they check.
// T is float or double.
#pragma once

#include <vector>

#include "core/tensor.h"
#include "graph/primitives.h"

namespace weft::emulator {

// In row-major order.
template <class T>
std::vector<T> read_all(const Tensor& tensor);
template <class T>
void write_all(const Tensor& tensor, const std::vector<T>& values);

// A copy with the 10 bits of mantissa that TensorFloat-32 keeps.
Tensor as_tf32(const Tensor& tensor);

// Of [..., rows, depth] and [..., depth, columns], which have the same leading sizes. In row-major order.
template <class T>
std::vector<T> multiply_all(const Tensor& a, const Tensor& b);

enum class Unknown : uint8_t { Input, Weight, Output };

// Writes the output of a convolution over [N, C, D, H, W], or the gradient of its input or weight given `y`'s.
template <class T>
void convolve(const prim::ConvGeometry& geometry, const Tensor& x, const Tensor& weight, const Tensor& y,
              Unknown unknown);

}  // namespace weft::emulator
