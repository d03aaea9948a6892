// Arranges a loop's axes as a matrix, whose blocks are cut into tiles.
#pragma once

#include "core/threads.h"
#include "passes/loop.h"

namespace weft::cpu {

// The loop's first `row_axes` axes number the rows and the others the columns. There is at least one of each, of size 1
// if need be. A tile stays within the last of each.
struct LoopSpace {
  Loop loop;
  size_t row_axes = 0;
  int64_t rows = 1;
  int64_t columns = 1;

  // For a loop of its own: columns run along memory.
  static LoopSpace for_loop(Loop loop);
  // For an epilogue: the matrix is the product's result, or with `transposed` each batch's transpose.
  static LoopSpace for_epilogue(Loop loop, const ResultShape& shape, bool transposed);

  int64_t row_stride(const Place& place) const { return place.strides[row_axes - 1]; }
  int64_t column_stride(const Place& place) const { return place.strides.back(); }
  // How far apart the rows are, if the place is a matrix whose rows have no gaps.
  std::optional<int64_t> stride_of_rows(const Place& place) const;
};

// Whether the epilogue stores the product's result column by column, so that its transpose is the one to compute.
bool stores_transpose(const Loop& epilogue, const ResultShape& shape);

// The first of the loop's stores that is a reduction, or null.
const Store* first_reduction(const Loop& loop);
bool loads_from(const Loop& loop, BufferId buffer);

}  // namespace weft::cpu
