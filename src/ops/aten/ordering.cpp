// Ops that rest on the order of values: medians, running extremes, searches and distinct values.
#include "ops/aten/families.h"
#include "ops/builder/selection.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// For ops of the form (x, axis, keepdim) that choose one element of each row.
struct RankedRows {
  explicit RankedRows(const Call& c)
      : x(at_least_1d(c.self())), axis(c.axis(c.self().rank())), keep(c.flag("keepdim") && c.self().rank() > 0) {
    if (x.size(axis) == 0)
      fail(ErrorKind::Index, "got ", c.self(), ", expected the reduced axis ", axis, " not to be empty");
  }

  // The element at this position in each row, and the position.
  Vals choose(Val position) const {
    Vals results{take_along(x, axis, position), position};
    for (Val& result : results) result = keep ? result : drop_axes(result, {axis});
    return results;
  }

  Val x;
  int64_t axis;
  bool keep;
};

// That of the lower median. Unless NaN is skipped, the first NaN is the median.
Val median_position(const Call& c, Val x, int64_t axis) {
  const int64_t length = x.size(axis);
  const auto middle = [&] { return sorted(x, axis, false, 1, (length - 1) / 2).positions; };
  if (!is_float(x.dtype())) return middle();
  if (c.has("skips_nan")) {
    const Val numbers = sum(cast(eq(x, x), DType::I64), {axis});
    return take_along(sorted(x, axis).positions, axis,
                      apply("shift_right", {where(numbers > 0, numbers, length) - 1, 1}));
  }
  const Val positions = along(iota(x.program(), length, position_type(length)), axis, x.rank());
  const Val first_nan = cast(reduce(Reduction::Min, where(eq(x, x), length, positions), {axis}), DType::I64);
  return where(first_nan < length, first_nan, middle());
}

Val median_of_all(const Call& c) {
  const Val x = flatten(c.self());
  if (x.count() == 0) return full(c.program(), {}, kNan, x.dtype());
  return reshape(take_along(x, 0, median_position(c, x, 0)), {});
}

// Whether each element differs from the one before it. The first does.
Val starts_run(Val x, int64_t axis) {
  const int64_t rest = std::max<int64_t>(x.size(axis) - 1, 0);
  const Val first = full(x.program(), with_size(x.sizes(), axis, x.size(axis) - rest), true, DType::Bool);
  return concatenate({first, ne(narrow(x, axis, x.size(axis) - rest, rest), narrow(x, axis, 0, rest))}, axis);
}

// Of the commonest values the smallest, and its last position.
Vals mode(const Call& c) {
  const RankedRows rows(c);
  const int64_t axis = rows.axis;
  const Sorted order = sorted(rows.x, axis);
  const int64_t length = rows.x.size(axis);
  const Val places = along(iota(c.program(), length, position_type(length)), axis, rows.x.rank());
  const Val run_starts = running_extreme(where(starts_run(order.values, axis), places, 0), axis, true).values;
  return rows.choose(take_along(order.positions, axis, call_op(c, "argmax", {places - run_starts, axis, true})));
}

Vals cumulative_extreme(const Call& c) {
  const Val x = c.self();
  const Sorted extremes = running_extreme(at_least_1d(x), c.axis(x.rank()), c.has("max"));
  return {reshape(extremes.values, x.sizes()), reshape(extremes.positions, x.sizes())};
}

Val logcumsumexp(const Call& c) {
  const Val x = expect_float(c.self(), "input");
  const Val sums = running(at_least_1d(widen(x)), c.axis(x.rank()), [](Val a, Val b) {
    return apply("logaddexp", {a, b});
  });
  return cast(reshape(sums, x.sizes()), x.dtype());
}

Val insertion_points(const Call& c, Val boundaries, Val values, bool right) {
  expect_rank(boundaries, "sorted sequence", 1, INT64_MAX);
  const int64_t last = boundaries.rank() - 1;
  check(last == 0 || (values.rank() == last + 1 && part(values.sizes(), 0, last) == part(boundaries.sizes(), 0, last)),
        "got the sorted sequence ", boundaries, " and values ", values,
        ", expected a vector, or the same sizes but for the last");
  const DType dtype = result_type({boundaries, values});
  const Val points = search(cast(boundaries, dtype), cast(values, dtype), right);
  return cast(points, c.flag("out_int32") ? DType::I32 : DType::I64);
}

Val searchsorted(const Call& c) {
  Val boundaries = expect_rank(c.tensor("sorted_sequence"), "sorted sequence", 1, INT64_MAX);
  const std::string side = c.has("side") ? c.string("side") : "";
  check(!c.has("side") || side == "right" || (side == "left" && !c.flag("right")), "got side '", side,
        "', expected 'right', or 'left' without right=True");
  if (c.has("sorter")) {
    const Val sorter =
        expect_dtype(expect_sizes(c.tensor("sorter"), "sorter", boundaries.sizes()), "sorter", DType::I64);
    boundaries = take_along(boundaries, boundaries.rank() - 1, sorter);
  }
  return insertion_points(c, boundaries, c.operand("self"), c.flag("right") || side == "right");
}

Val isin(const Call& c) {
  const DType dtype = result_type({c.operand("elements"), c.operand("test_elements")});
  check(c.operand("elements").dtype() != DType::Bool && c.operand("test_elements").dtype() != DType::Bool,
        "got bool operands, expected integers or floats");
  const Val x = cast(c.operand("elements"), dtype);
  const Val members = flatten(cast(c.operand("test_elements"), dtype));
  constexpr int64_t kMostToCompare = 12;
  Val found = full(c.program(), x.sizes(), false, DType::Bool);
  if (members.count() <= kMostToCompare) {
    for (int64_t i = 0; i < members.count(); ++i) found = found | eq(x, pick(members, 0, i));
  } else {
    const Val set = sorted(members, 0).values;
    const Val place = search(is_float(dtype) ? apply("fmin", {set, kInfinity}) : set, x, false);
    found = eq(gather(set, Selection::slices(set.sizes(), 0, minimum(place, set.count() - 1))), x);
  }
  return c.flag("invert") ? eq(found, false) : found;
}

// For each element, how many distinct smaller values its column holds. Each NaN is distinct.
Val dense_ranks(Val columns) {
  const Sorted order = sorted(columns, 0);
  return unsorted(running_sum(starts_run(order.values, 0), 0) - 1, 0, order.positions);
}

// The same for whole rows of a matrix. Neighbouring columns are merged in pairs until one is left.
Val row_ranks(Val rows) {
  Val ranks = dense_ranks(rows);
  checked_mul(rows.size(0), rows.size(0));
  while (ranks.size(1) > 1) {
    const Val even = pad(ranks, {0, 0}, {0, ranks.size(1) % 2}, zeros(ranks, {}));
    const Val pairs = reshape(even, {rows.size(0), even.size(1) / 2, 2});
    ranks = dense_ranks(fma(pick(pairs, 2, 0), rows.size(0), pick(pairs, 2, 1)));
  }
  return flatten(ranks);
}

// The slices along an axis, in an order in which equal ones are neighbours.
struct Distinct {
  explicit Distinct(const Call& c)
      : x(c.has("dim") ? expect_rank(c.self(), "input", 1, INT64_MAX) : flatten(c.self())),
        axis(c.has("dim") ? c.axis(x.rank()) : 0) {
    const int64_t length = x.size(axis);
    check(length == 0 || x.count() > 0, "got ", x, ", expected no empty axis but ", axis);
    const Dims axes = joined(joined({axis}, axis_range(0, axis)), axis_range(axis + 1, x.rank()));
    const Val rows = reshape(permute(x, axes), {length, length == 0 ? 1 : x.count() / length});
    if (c.flag("consecutive", false)) {
      starts = cast(flatten(reduce(Reduction::Max, starts_run(rows, 0), {1})), DType::Bool);
    } else {
      const Sorted keys = sorted(rows.size(1) == 1 ? flatten(rows) : row_ranks(rows), 0);
      starts = starts_run(keys.values, 0);
      order = keys.positions;
    }
  }

  Val x;
  int64_t axis;
  Val order;   // absent if it is their own
  Val starts;  // in that order, whether each differs from the one before it
};

Val unique_count(const Call& c) { return total(cast(Distinct(c).starts, DType::I64)); }

Vals unique(const Call& c) {
  const Distinct d(c);
  const int64_t length = d.starts.count();
  check(c.integer("size") >= 0, "got size ", c.integer("size"), ", expected it not to be negative");
  const int64_t count = c.integer("size");
  const Val found = true_positions(d.starts, checked_add(count, 1));
  const Val bounds = where(found < 0, length, found);
  const Val firsts = minimum(narrow(bounds, 0, 0, count), length - 1);
  const Val numbers = running_sum(d.starts, 0) - 1;
  const Val groups = d.order ? unsorted(numbers, 0, d.order) : numbers;
  // Without an axis, a result that is not asked for is empty.
  const auto if_asked = [&](Name name, Val x) { return c.has("dim") || c.flag(name, true) ? x : zeros(x, {0}); };
  return {gather(d.x, Selection::slices(d.x.sizes(), d.axis, d.order ? take_along(d.order, 0, firsts) : firsts)),
          if_asked("return_inverse", c.has("dim") ? groups : reshape(groups, c.self().sizes())),
          if_asked("return_counts", narrow(bounds, 0, 1, count) - narrow(bounds, 0, 0, count))};
}

}  // namespace

void add_ordering(Registry& table) {
  table.add("median nanmedian[skips_nan](self)", median_of_all);
  table.add("median.dim nanmedian.dim[skips_nan](self, dim, keepdim)", [](const Call& c) {
    const RankedRows rows(c);
    return rows.choose(median_position(c, rows.x, rows.axis));
  });
  table.add("mode(self, dim, keepdim)", mode);
  table.add("cummax[max] cummin(self, dim)", cumulative_extreme);
  table.add("logcumsumexp _logcumsumexp(self, dim)", Summing, logcumsumexp);
  table.add("searchsorted.Tensor searchsorted.Scalar(sorted_sequence, self, out_int32, right, side, sorter)",
            searchsorted);
  table.add("bucketize.Tensor bucketize.Scalar(self, boundaries, out_int32, right)", [](const Call& c) {
    return insertion_points(c, expect_rank(c.tensor("boundaries"), "boundaries", 1), c.operand("self"),
                            c.flag("right"));
  });
  table.add("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor(elements, test_elements, assume_unique, invert)",
            isin);
  const auto declare = [&](Name name, Name attributes, Name arguments) {
    table.declare(text(name, "[count=weft.unique_count,fill=weft.unique", attributes, "]", arguments),
                  {SizedByData, DimOutermost});
  };
  declare("_unique", "", "(self, sorted, return_inverse)");
  declare("_unique2", "", "(self, sorted, return_inverse, return_counts)");
  declare("unique_dim", "", "(self, dim)");
  declare("unique_dim_consecutive", ",consecutive", "(self, dim)");
  declare("unique_consecutive", ",consecutive", "(self, return_inverse, return_counts, dim)");
  table.add("weft.unique_count(self, consecutive, dim)", unique_count);
  table.add("weft.unique(self, consecutive, dim, size, return_inverse, return_counts)", unique);
}

}  // namespace weft::ops
