// The register tiles under every matrix product, convolution and attention. Each vector target has one table of them,
// over the types of A, B and the accumulators. They work on blocks that their callers keep in cache.
#pragma once

#include <span>

#include "core/dtype.h"
#include "devices/cpu/epilogue/post_ops.h"
#include "devices/cpu/prefetch.h"

namespace weft::cpu {

// Element (r, k) is data[rows[r] + steps[k]]. So a matrix with any strides, or the patches of an image, are multiplied
// where they lie.
struct MatrixA {
  const void* data;
  const int64_t* rows;
  const int64_t* steps;
};

// Element (k, c) is data[c / nr * panel_stride + k * step + c % nr]. Whole vectors are read.
struct PanelsB {
  const void* data;
  int64_t step;
  int64_t panel_stride;
};

// Element (r, c) is data[r * stride + c], or data[rows[r] * stride + c] if there are `rows`.
struct MatrixC {
  void* data;
  int64_t stride;
  bool accumulate;
  const int64_t* rows = nullptr;
  const PostOps* post_ops = nullptr;  // for float32 sums that this call completes
};

// C = A B, or C += A B, where A is m by k and B is k by n. It sums from zero and only then adds what is there, so a
// long sum taken in slices keeps a small error.
struct Gemm {
  MatrixA a;
  PanelsB b;
  MatrixC c;
  int64_t m;
  int64_t n;
  int64_t k;
  // Their work is counted in vector multiply-adds, and the most urgent comes first.
  std::span<Prefetcher> prefetchers{};
};

struct MicroKernel {
  DType a;
  DType b;            // as pack() reads it
  DType packed_b;     // as the panels hold it
  DType accumulator;  // and C
  int64_t mr;         // the rows and columns of a whole tile
  int64_t nr;
  int64_t k_step;  // a panel's depth is a multiple of this

  // Copies a k by n matrix with these strides into panels whose step is nr. The last vector is filled up with zeros.
  void (*pack)(const void* from, int64_t row_stride, int64_t column_stride, void* to, int64_t panel_stride, int64_t k,
               int64_t n);
  void (*run)(const Gemm& gemm);
  // The same for operands that are both dense along the depth, and so need no packing, which wins when one side is only
  // a few wide. Column c of B starts at c * panel_stride. It ignores the steps, C's rows and post-ops, and prefetchers.
  void (*run_dots)(const Gemm& gemm);
};

}  // namespace weft::cpu
