// Reading and writing a table's elements by index tensors.
#pragma once

#include "ops/builder/val.h"

namespace weft::ops {

using prim::Combine;

// Which element of a table each position of `sizes` stands for. The indices broadcast to `sizes`.
struct Selection {
  prim::Indexing indexing;
  Vals indices;
  Dims sizes;

  // table[indices], as in NumPy. An absent index keeps its axis whole.
  static Selection advanced(const Dims& table, const Vals& indices, bool wraps_negative);
  // The axes of `index` take the place of `axis`, as in index_select and embedding.
  static Selection slices(const Dims& table, int64_t axis, Val index, bool wraps_negative = false);
  // `index` has the table's rank and names one element at each position, as in gather.
  static Selection elements(const Dims& table, int64_t axis, Val index);
};

Val gather(Val table, const Selection& selection);
// `updates` has the table's dtype, and broadcasts to the selection's sizes.
Val scatter(Val table, const Selection& selection, Val updates, Combine combine);

}  // namespace weft::ops
