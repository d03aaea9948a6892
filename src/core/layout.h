#pragma once

#include <cstdint>
#include <vector>

#include "core/dtype.h"

namespace weft {

// For b > 0. Not (a + b - 1) / b, since a step or a stride may be as large as an integer can be.
constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0 ? 1 : 0); }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

// These raise when a size is negative or the result overflows.
int64_t element_count(const Dims& sizes);
int64_t byte_count(const Dims& sizes, DType dtype);

// 0, 1, ..., rank - 1.
Dims identity_order(size_t rank);

// The axes from the largest stride to the smallest, whatever their signs.
Dims axes_by_stride(const Dims& strides);

// Sizes and strides, in elements. A stride may be zero or negative.
struct Layout {
  Dims sizes;
  Dims strides;

  static Layout contiguous(const Dims& sizes);
  // Without gaps; `order` lists the axes from outermost to innermost.
  static Layout dense(const Dims& sizes, const Dims& order);

  bool operator==(const Layout&) const = default;
};

// The order in which the axes lie in memory. Those with no stride to go by keep their place.
Dims order_of(const Layout& layout);

// Whether the strides of `given` take it to the addresses of `expected`, over the sizes of `expected`.
bool lies_as(const Layout& given, const Layout& expected);

// Whether two of its elements may lie in one place.
bool may_overlap_itself(const Layout& layout);

}  // namespace weft
