// This vector target's table of micro-kernels, and what their callers share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "devices/cpu/kernels/simd/blocks.h"
#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/micro_kernel.h"

// The loops over a register tile must be unrolled early, or its accumulators do not stay in registers.
#define WEFT_UNROLLED _Pragma("GCC unroll 8")

namespace weft::cpu::HWY_NAMESPACE {

// The tile of the float kernels, for callers that lay out their own memory at compile time.
inline constexpr int64_t kMr = 6;
inline constexpr int64_t kNrVectors = kVectorRegisters / 8;
template <class T>
inline constexpr int64_t kNr = kNrVectors* kLanes<T>;

// Those that this processor runs, the fastest first.
std::span<const MicroKernel> micro_kernels();
std::span<const PanelKernel> panel_kernels();
// For a B of this dtype. Raises Unsupported if there is none.
const MicroKernel& micro_kernel_for(DType b, bool can_pair = false);

template <class Row, size_t kCount>
std::vector<Row> those_that_run(const std::array<Row, kCount>& table) {
  std::vector<Row> rows(table.begin(), table.end());
  std::erase_if(rows, [](const Row& row) { return !has_extension(row.extension); });
  return rows;
}

inline const void* element_at(const void* data, DType dtype, int64_t offset) {
  return static_cast<const char*>(data) + offset * size_of(dtype);
}

inline void fill_offsets(int64_t* offsets, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) offsets[i] = i * stride;
}

// The rows or the steps of a MatrixA that has one stride.
inline Dims offsets_of(int64_t count, int64_t stride) {
  Dims offsets(count);
  fill_offsets(offsets.data(), count, stride);
  return offsets;
}

// The size of the fewest equal pieces of `total`, in multiples of `quantum`, that are about `most` or smaller.
inline int64_t even_piece(int64_t total, int64_t most, int64_t quantum = 1) {
  return std::min(total, round_up(ceil_div(total, ceil_div(total, std::max(most, quantum))), quantum));
}

// The least odd number of cache lines that holds `count` elements. Rows this far apart use every set of a cache.
template <class T>
constexpr int64_t odd_pitch(int64_t count) {
  constexpr int64_t kLine = kCacheLine / sizeof(T);
  return (ceil_div(count, kLine) | 1) * kLine;
}

}  // namespace weft::cpu::HWY_NAMESPACE
