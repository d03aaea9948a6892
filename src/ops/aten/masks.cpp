// Ops that pack or spread the elements that a mask or a list of counts selects. A result's size must be known when the
// plan is made, so where it depends on the data it is an argument, which the caller has counted with another op.
#include <algorithm>

#include "ops/aten/families.h"
#include "ops/builder/require.h"
#include "ops/builder/selection.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

int64_t size_argument(const Call& c, Name name = "size") {
  check(c.integer(name) >= 0, "got ", name, " ", c.integer(name), ", expected it not to be negative");
  return c.integer(name);
}

// The first `count` of the elements of x that the mask selects, and then zeros.
Val packed(Val x, Val mask, int64_t count) {
  if (x.count() == 0) return zeros(x, {count});
  const Val found = true_positions(mask, count);
  return where(found < 0, false, take_along(flatten(x), 0, maximum(found, 0)));
}

Val nonzero_static(const Call& c) {
  const Val x = c.self();
  const int64_t count = size_argument(c);
  const int64_t fill = c.has("fill_value") ? c.integer("fill_value") : -1;
  if (x.rank() == 0 || x.count() == 0) return full(c.program(), {count, x.rank()}, fill, DType::I64);
  const Val found = unsqueeze(true_positions(cast(x, DType::Bool), count), 1);
  const Dims strides = Layout::contiguous(x.sizes()).strides;
  Vals columns;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    Val coordinate = strides[axis] > 1 ? apply("trunc_divide", {found, strides[axis]}) : found;
    if (axis > 0) coordinate = apply("fmod", {coordinate, x.size(axis)});
    columns.push_back(where(found < 0, fill, coordinate));
  }
  return concatenate(columns, 1);
}

// A tensor and the mask, broadcast to each other.
struct Masked {
  Masked(const Call& c, Val given)
      : sizes(broadcast_sizes(given.sizes(), c.tensor("mask").sizes())),
        x(expand(given, sizes)),
        mask(expand(expect_dtype(c.tensor("mask"), "mask", DType::Bool), sizes)) {}

  Val count() const { return total(cast(mask, DType::I64)); }

  Dims sizes;
  Val x, mask;
};

Val masked_scatter(const Call& c) {
  const Masked m(c, c.self());
  const Val given = flatten(expect_dtype(c.tensor("source"), "source", m.x.dtype()));
  const Val source = given.count() > 0 ? given : zeros(given, {1});
  const Val places = maximum(reshape(running_sum(flatten(m.mask), 0), m.sizes) - 1, 0);
  const Val checked = require(places, m.count() <= given.count(), Rule::EnoughSource);
  return where(m.mask, gather(source, Selection::slices(source.sizes(), 0, checked)), m.x);
}

Val repeat_interleave(const Call& c) {
  const Val given = expect_rank(c.self(), "repeats", 1);
  check(given.dtype() == DType::I64 || given.dtype() == DType::I32, "got repeats ", given, ", expected int64 or int32");
  if (!c.has("size")) fail(ErrorKind::Unsupported, "the number of repeats is not known when the plan is made");
  const int64_t count = size_argument(c);
  const Val repeats = require(cast(given, DType::I64), given >= 0, Rule::NotNegative);
  const Val owners = segment_numbers(running_sum(repeats, 0), count);
  return cast(require(owners, eq(total(repeats), count), Rule::Total), given.dtype());
}

// How many elements of a matrix lie on or below a diagonal.
int64_t lower_triangle_size(int64_t rows, int64_t columns, int64_t offset) {
  // min(1, columns) + min(2, columns) + ... + min(n, columns)
  const auto series = [&](int64_t n) {
    const int64_t rising = std::clamp<int64_t>(n, 0, columns);
    return checked_add(checked_mul(rising, rising + 1) / 2, checked_mul(std::max<int64_t>(n, 0) - rising, columns));
  };
  return series(checked_add(rows, offset)) - series(offset);
}

Val triangle_indices(const Call& c) {
  const int64_t rows = size_argument(c, "row");
  const int64_t columns = size_argument(c, "col");
  const bool is_lower = c.has("lower");
  // The upper triangle is what the lower one below it leaves.
  const int64_t offset = std::clamp(c.integer("offset"), -rows, columns) - (is_lower ? 0 : 1);
  const int64_t below = lower_triangle_size(rows, columns, offset);
  const int64_t count = is_lower ? below : checked_mul(rows, columns) - below;
  const Val cuts = clamp(iota(c.program(), rows) + (offset + 1), 0, columns);
  const Val ends = running_sum(is_lower ? cuts : columns - cuts, 0);
  const Val row = segment_numbers(ends, count);
  const Val column = iota(c.program(), count) - take_along(is_lower ? ends - cuts : ends - columns, 0, row);
  const DType dtype = c.dtype(DType::I64);
  return concatenate({cast(unsqueeze(row, 0), dtype), cast(unsqueeze(column, 0), dtype)}, 0);
}

Val equal(const Call& c) {
  if (c.self().sizes() != c.tensor("other").sizes()) return full(c.program(), {}, false, DType::Bool);
  return call_op(c, "all", {eq(c.self(), c.tensor("other"))});
}

}  // namespace

void add_masks(Registry& table) {
  table.declare("nonzero[count=count_nonzero,fill=nonzero_static](self)", {SizedByData, ColumnMajor});
  table.add("nonzero_static(self, size, fill_value)", TakesComplex, nonzero_static);
  table.declare("masked_select[count=weft.masked_count,fill=weft.masked_select](self, mask)", SizedByData);
  table.add("weft.masked_count(self, mask)", TakesComplex, [](const Call& c) { return Masked(c, c.self()).count(); });
  table.add("weft.masked_select(self, mask, size)", TakesComplex, [](const Call& c) {
    const Masked m(c, c.self());
    return packed(m.x, m.mask, size_argument(c));
  });
  table.add("masked_scatter(self, mask, source)", TakesComplex, masked_scatter);
  table.add("masked_scatter_backward(grad, mask, sizes)", TakesComplex, [](const Call& c) {
    const Masked m(c, c.grad());
    return reshape(packed(m.x, m.mask, element_count(c.integers("sizes"))), c.integers("sizes"));
  });
  table.add("repeat_interleave.Tensor[count=sum,fill=repeat_interleave.Tensor](self, size)", SizedByData,
            repeat_interleave);
  table.add("tril_indices[lower] triu_indices(row, col, offset, dtype)", triangle_indices);
  table.add("weft.equal(self, other)", TakesComplex, equal);
}

}  // namespace weft::ops
