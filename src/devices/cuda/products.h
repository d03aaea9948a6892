// What to ask of cuBLASLt for a matrix product and its loop. It calls no library.
#pragma once

#include "devices/cuda/cublas_api.h"
#include "devices/gpu/library_step.h"

namespace weft::cuda::lt {

// As it lies in memory, column after column.
struct Matrix {
  Operand operand;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t leading = 0;
  int64_t batch_stride = 0;
  bool transposed = false;  // before it is multiplied
};

// d = activation(a b + c + bias), where c and the bias may be in no buffer.
struct Product {
  int64_t batch = 1;
  Matrix a, b, c, d;
  Operand bias;  // with an element for each row of d
  int epilogue = kPlain;
  int compute_type = kCompute32;
  std::string name;
  std::optional<Loop> after;
};

// Those that leave the least to a loop come first. Raises Unsupported, with the reason, if there are none.
std::vector<Product> describe_products(const gpu::Offer& offer, bool may_fuse_relu);

}  // namespace weft::cuda::lt
