#include "ops/builder/selection.h"

#include "ops/builder/views.h"

namespace weft::ops {
namespace {

Val as_index(Val index) {
  check(index.dtype() == DType::I64 || index.dtype() == DType::I32 || index.count() == 0, "got indices ", index,
        ", expected int64 or int32");
  return cast(index, DType::I64);
}

Vals with_indices(Vals inputs, const Selection& selection) {
  if (inputs[0].count() == 0 && element_count(selection.sizes) > 0) {
    fail(ErrorKind::Index, "every index is out of range for the empty ", inputs[0]);
  }
  for (const Val index : selection.indices) inputs.push_back(expand(index, selection.sizes));
  return inputs;
}

}  // namespace

Selection Selection::advanced(const Dims& table, const Vals& indices, bool wraps_negative) {
  if (indices.size() > table.size()) {
    fail(ErrorKind::Index, "got ", indices.size(), " indices, expected at most one for each axis of ", table);
  }
  Dims indexed;
  Dims whole;
  Dims block;
  for (int64_t axis = 0; axis < std::ssize(table); ++axis) {
    const bool has_index = axis < std::ssize(indices) && indices[axis];
    (has_index ? indexed : whole).push_back(axis);
    if (has_index) block = broadcast_sizes(block, indices[axis].sizes());
  }
  check(!indexed.empty(), "got no index tensor, expected at least one");

  // The indices' axes stand where the indexed ones stood if those are adjacent, and otherwise in front.
  const int64_t first = indexed.back() - indexed[0] + 1 == std::ssize(indexed) ? indexed[0] : 0;
  Selection selection{{indexed, whole, wraps_negative}, {}, {}};
  for (const int64_t axis : whole) selection.sizes.push_back(table[axis]);
  selection.sizes.insert(selection.sizes.begin() + first, block.begin(), block.end());
  selection.indexing.walks.insert(selection.indexing.walks.begin() + first, block.size(), -1);
  for (const int64_t axis : indexed) {
    Val index = as_index(indices[axis]);
    for (int64_t after = first; after < std::ssize(whole); ++after) index = unsqueeze(index, index.rank());
    selection.indices.push_back(index);
  }
  return selection;
}

Selection Selection::slices(const Dims& table, int64_t axis, Val index, bool wraps_negative) {
  Vals indices(axis);
  indices.push_back(index);
  return advanced(table, indices, wraps_negative);
}

Selection Selection::elements(const Dims& table, int64_t axis, Val index) {
  if (index.count() > 0) {
    bool fits = index.rank() == std::ssize(table);
    for (int64_t d = 0; fits && d < index.rank(); ++d) fits = d == axis || index.size(d) <= table[d];
    check(fits, "got indices ", index, ", expected the rank of ", table, " and no larger sizes except on axis ", axis);
  }
  Dims walks = identity_order(index.rank());
  if (axis < index.rank()) walks[axis] = -1;
  // Not in the braces below: GCC 12 destroys a nested aggregate twice if a later member's initialiser raises.
  const Val positions = as_index(index);
  return {{{axis}, walks, false}, {positions}, index.sizes()};
}

Val gather(Val table, const Selection& selection) {
  return emit_one(prim::Gather{selection.indexing}, with_indices({table}, selection), table.dtype(), selection.sizes);
}

Val scatter(Val table, const Selection& selection, Val updates, Combine combine) {
  const DType dtype = combine == Combine::Replace ? table.dtype() : compute_type(table.dtype());
  updates = expand(cast(updates, dtype), selection.sizes);
  if (updates.count() == 0) return table;
  const Vals inputs = with_indices({cast(table, dtype), updates}, selection);
  return cast(emit_one(prim::Scatter{selection.indexing, combine}, inputs, dtype, table.sizes()), table.dtype());
}

}  // namespace weft::ops
