// Moves blocks of a 3x3 filter, of any strides, to and from the order that the transforms work in.
#pragma once

#include "devices/cpu/kernels/conv/window.h"
#include "devices/cpu/kernels/winograd/product.h"

namespace weft::cpu::HWY_NAMESPACE::winograd {

// So many rows of taps stay in L1 between being moved and being transformed.
inline constexpr int64_t kChunkRows = 8;
inline constexpr int64_t kChunkSize = kChunkRows * kTaps * kBlockColumns;

// The filter as a matrix of 3x3 squares. A block of it is held as [row][tap][column], with the columns filled up to
// whole vectors.
class FilterMatrix {
 public:
  FilterMatrix(const OperandSpec& spec, bool columns_are_outputs);

  const Filter& layout() const { return filter_; }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }

  void read(const void* filter, Range rows, Range columns, float* block) const;
  void write(const float* block, void* filter, Range rows, Range columns) const;
  // Adds the block's memory, if each output's weights are dense.
  void prefetch(const void* filter, Range rows, Range columns, Prefetcher& prefetcher) const;

 private:
  // Calls move(offset in the filter, its strides, offset in the block, the stride there, lines) for matrices of
  // `lines` by the columns that together make up the block.
  template <class Move>
  void for_each_matrix(Range rows, Range columns, const Move& move) const;

  Filter filter_;
  DType dtype_;
  bool columns_are_outputs_;
  int64_t rows_;
  int64_t columns_;
  BlockStrides strides_;
};

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
