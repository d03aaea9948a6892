// The start of an epilogue, when it is so simple that a kernel can do it while its float32 sums are in registers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace weft::cpu {

// How much of a PostOps a kernel can do.
enum class PostOpSupport : uint8_t { None, WithoutAddend, Whole };

// Element (r, c) becomes sum + bias[c] + addend[r * addend_stride + c], held within the bounds. A NaN stays.
struct PostOps {
  const float* bias = nullptr;
  const float* addend = nullptr;
  int64_t addend_stride = 0;
  float lowest = -std::numeric_limits<float>::infinity();
  float highest = std::numeric_limits<float>::infinity();

  // What a sum of zero becomes in the first row.
  float of_zero(int64_t column) const {
    const float sum = (bias != nullptr ? bias[column] : 0) + (addend != nullptr ? addend[column] : 0);
    return std::min(std::max(sum, lowest), highest);
  }

  // For a block that starts there.
  PostOps from(int64_t row, int64_t column) const {
    return {bias == nullptr ? nullptr : bias + column,
            addend == nullptr ? nullptr : addend + row * addend_stride + column, addend_stride, lowest, highest};
  }
};

}  // namespace weft::cpu
