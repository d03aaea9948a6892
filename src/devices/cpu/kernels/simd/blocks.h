// Moving a small matrix between any strides and dtype and the row-major form that vector code works on.
#pragma once

#include "core/dtype.h"
#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/micro_kernel.h"

namespace weft::cpu::HWY_NAMESPACE {

// In elements.
struct BlockStrides {
  int64_t row;
  int64_t column;
};

// to[r * to_stride + c] = from[r * strides.row + c * strides.column], where T is the compute type of `dtype`. Unit,
// zero and transposed strides are vectorised.
template <class T>
void read_block(const void* from, DType dtype, BlockStrides strides, T* to, int64_t to_stride, int64_t rows,
                int64_t columns);

// The same, or with a pairing words of two bfloat16.
template <class T>
void read_block(const void* from, DType dtype, Pairing pairing, BlockStrides strides, T* to, int64_t to_stride,
                int64_t rows, int64_t columns);

// The reverse of the first.
template <class T>
void write_block(const T* from, int64_t from_stride, void* to, DType dtype, BlockStrides strides, int64_t rows,
                 int64_t columns);

// Between any strides, of elements of 1, 2, 4 or 8 bytes.
void copy_block(const void* from, BlockStrides in, void* to, BlockStrides out, int64_t element_bytes, int64_t rows,
                int64_t columns);

}  // namespace weft::cpu::HWY_NAMESPACE
