#pragma once

#include <cstdint>
#include <vector>

#include "core/dtype.h"

namespace weft {

using Dims = std::vector<int64_t>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

// These raise when a size is negative or the result overflows.
int64_t element_count(const Dims& sizes);
int64_t byte_count(const Dims& sizes, DType dtype);

// 0, 1, ..., rank - 1.
Dims identity_order(size_t rank);

// Sizes and strides, in elements. A stride may be zero or negative.
struct Layout {
  Dims sizes;
  Dims strides;

  static Layout contiguous(const Dims& sizes);
  // Without gaps; `order` lists the axes from outermost to innermost.
  static Layout dense(const Dims& sizes, const Dims& order);

  bool operator==(const Layout&) const = default;
};

}  // namespace weft
