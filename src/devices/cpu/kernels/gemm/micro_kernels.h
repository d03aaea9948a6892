// The register tiles under every matrix product and convolution. They work on blocks that their callers keep in cache.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "devices/cpu/epilogue/post_ops.h"
#include "devices/cpu/kernels/simd/blocks.h"
#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/prefetch.h"

// The loops over a register tile must be unrolled early, or its sums do not stay in registers.
#define WEFT_UNROLLED _Pragma("GCC unroll 8")

namespace weft::cpu::HWY_NAMESPACE {

inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kTileVectors = kVectorRegisters / 8;
template <class T>
inline constexpr int64_t kPanelWidth = kTileVectors* kLanes<T>;

// Element (r, k) is data[rows[r] + steps[k]]. So a matrix with any strides, or the patches of an image, are multiplied
// where they lie.
template <class T>
struct Left {
  const T* data;
  const int64_t* rows;
  const int64_t* steps;
};

// Element (k, c) is data[c / kPanelWidth * panel_stride + k * step + c % kPanelWidth]. Whole vectors are read.
template <class T>
struct Panels {
  const T* data;
  int64_t step;
  int64_t panel_stride;
};

// Element (r, c) is data[r * stride + c], or data[rows[r] * stride + c] if there are `rows`.
template <class T>
struct Sums {
  T* data;
  int64_t stride;
  bool accumulate;
  const int64_t* rows = nullptr;
  const PostOps* finish = nullptr;  // for float32 sums that this call completes
};

struct Extent {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

// Their work is counted in vector multiply-adds.
struct Lookaheads {
  static constexpr size_t kEach = std::tuple_size_v<PrefetchRanges>;

  Lookahead& left() { return all[0]; }
  Lookahead& sums() { return all[1]; }
  Lookahead& addend() { return all[2]; }
  Lookahead& sink(size_t index) { return all[3 + index]; }
  Lookahead& right() { return all[3 + kEach]; }
  Lookahead& later(size_t index) { return all[4 + kEach + index]; }

  std::array<Lookahead, 4 + 2 * kEach> all;  // the most urgent first
};

// Each call sums from zero and only then adds what is there, so a long sum taken in slices keeps a small error.
template <class T>
void multiply(const Left<T>& left, const Panels<T>& right, const Sums<T>& sums, const Extent& extent,
              Lookaheads& ahead);

// The same for operands that are both dense along the depth: row r starts at left + left_rows[r], and column c at
// right + c * right_stride. It needs no packing, which wins when one side is only a few wide. Ignores Sums::rows
// and Sums::finish.
template <class T>
void multiply_dots(const T* left, const int64_t* left_rows, const T* right, int64_t right_stride, const Sums<T>& sums,
                   const Extent& extent);

// Copies a [depth, columns] matrix into panels whose step is kPanelWidth. The last vector is filled up with zeros.
template <class T>
void pack_panels(const void* from, DType dtype, BlockStrides strides, T* to, int64_t panel_stride, int64_t depth,
                 int64_t columns);

inline const void* element_at(const void* data, DType dtype, int64_t offset) {
  return static_cast<const char*>(data) + offset * size_of(dtype);
}

inline void fill_offsets(int64_t* offsets, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) offsets[i] = i * stride;
}

// The size of the fewest equal pieces of `total`, in multiples of `quantum`, that are about `most` or smaller.
inline int64_t even_piece(int64_t total, int64_t most, int64_t quantum = 1) {
  return std::min(total, round_up(ceil_div(total, ceil_div(total, std::max(most, quantum))), quantum));
}

// The least odd number of cache lines that holds `count` elements. Rows this far apart use every set of a cache.
template <class T>
constexpr int64_t odd_pitch(int64_t count) {
  constexpr int64_t kLine = kCacheLine / sizeof(T);
  return (((count + kLine - 1) / kLine) | 1) * kLine;
}

}  // namespace weft::cpu::HWY_NAMESPACE
