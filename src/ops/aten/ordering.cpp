// Ops that rest on the order of values: medians, running extremes, searches and distinct values.
#include "ops/aten/families.h"
#include "ops/builder/selection.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// Each row of a tensor in order, for ops of the form (x, axis, keepdim) that choose one element of each row.
struct SortedRows {
  explicit SortedRows(const Call& c)
      : rank(c.self().rank()), axis(c.axis(rank)), keep(c.flag("keepdim")), rows(sorted(at_least_1d(c.self()), axis)) {
    if (rows.values.size(axis) == 0) {
      fail(ErrorKind::Index, "got ", c.self(), ", expected the reduced axis ", axis, " not to be empty");
    }
  }

  // The value and the original position of the element at `place` in each row.
  Vals choose(Val place) const {
    Vals results{take_along(rows.values, axis, place), take_along(rows.positions, axis, place)};
    for (Val& result : results) result = keep && rank > 0 ? result : drop_axes(result, {axis});
    return results;
  }

  int64_t rank;
  int64_t axis;
  bool keep;
  Sorted rows;
};

// Where the lower median stands among sorted values. Unless NaN is skipped, the first NaN is the median.
Val median_place(const Call& c, Val values, int64_t axis) {
  const int64_t length = values.size(axis);
  const Val numbers = sum(cast(eq(values, values), DType::I64), {axis});
  if (!c.has("skips_nan")) return where(numbers < length, numbers, (length - 1) / 2);
  return apply("shift_right", {where(numbers > 0, numbers, length) - 1, 1});
}

Val median_of_all(const Call& c) {
  const Val values = sorted(flatten(c.self()), 0).values;
  if (values.count() == 0) return full(c.program(), {}, kNan, values.dtype());
  return reshape(take_along(values, 0, median_place(c, values, 0)), {});
}

// Whether each element differs from the one before it. The first does.
Val starts_run(Val x, int64_t axis) {
  const int64_t rest = std::max<int64_t>(x.size(axis) - 1, 0);
  const Val first = full(x.program(), with_size(x.sizes(), axis, x.size(axis) - rest), true, DType::Bool);
  return concatenate({first, ne(narrow(x, axis, x.size(axis) - rest, rest), narrow(x, axis, 0, rest))}, axis);
}

// The last position so far where `marked` holds.
Val last_marked(Val marked, int64_t axis) {
  return running(where(marked, positions_along(marked, axis), 0), axis, [](Val a, Val b) { return maximum(a, b); });
}

// Of the commonest values the smallest, and its last position.
Vals mode(const Call& c) {
  const SortedRows s(c);
  const Val run_so_far =
      positions_along(s.rows.values, s.axis) - last_marked(starts_run(s.rows.values, s.axis), s.axis);
  return s.choose(call_op(c, "argmax", {run_so_far, s.axis, true}));
}

// Of equal values the last wins, and so does the last NaN.
Vals running_extreme(const Call& c) {
  const Dims sizes = c.self().sizes();
  const Val x = at_least_1d(c.self());
  const int64_t axis = c.axis(x.rank());
  const std::string_view function = c.string("function");
  const Val extremes = running(x, axis, [&](Val a, Val b) { return apply(function, {a, b}); });
  const Val positions = last_marked(eq(x, extremes) | ne(x, x), axis);
  return {reshape(take_along(x, axis, positions), sizes), reshape(positions, sizes)};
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
  values = cast(values, dtype);
  // Negated, so that NaN goes to the end.
  const Val points = search(cast(boundaries, dtype), values.sizes(),
                            [&](Val boundary) { return eq(right ? boundary > values : boundary >= values, false); });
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
  const Val set = sorted(flatten(cast(c.operand("test_elements"), dtype)), 0).values;
  if (set.count() == 0) return full(c.program(), x.sizes(), c.flag("invert"), DType::Bool);
  const Val place = minimum(search(set, x.sizes(), [&](Val member) { return member < x; }), set.count() - 1);
  const Val nearest = gather(set, Selection::slices(set.sizes(), 0, place));
  return c.flag("invert") ? ne(nearest, x) : eq(nearest, x);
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

struct Distinct {
  explicit Distinct(const Call& c)
      : x(c.has("dim") ? expect_rank(c.self(), "input", 1, INT64_MAX) : flatten(c.self())),
        axis(c.has("dim") ? c.axis(x.rank()) : 0) {
    const int64_t length = x.size(axis);
    check(length == 0 || x.count() > 0, "got ", x, ", expected no empty axis but ", axis);
    const Dims order = joined(joined({axis}, axis_range(0, axis)), axis_range(axis + 1, x.rank()));
    const Val rows = reshape(permute(x, order), {length, length == 0 ? 1 : x.count() / length});
    if (c.flag("consecutive", false)) {
      groups = running_sum(cast(flatten(reduce(Reduction::Max, starts_run(rows, 0), {1})), DType::Bool), 0) - 1;
    } else {
      groups = row_ranks(rows);
    }
  }

  Val x;
  int64_t axis;
  Val groups;  // the place in the result of each slice along the axis
};

Val unique_count(const Call& c) {
  const Val groups = Distinct(c).groups;
  return groups.count() == 0 ? zeros(groups, {}) : reshape(reduce(Reduction::Max, groups, {0}), {}) + 1;
}

Vals unique(const Call& c) {
  const Distinct d(c);
  const Dims count{c.integer("size")};
  const Selection places = Selection::slices(count, 0, d.groups);
  const Val last = full(c.program(), count, d.groups.count() - 1, DType::I64);
  const Val firsts = scatter(last, places, positions_along(d.groups, 0), Combine::Min);
  // Without an axis, a result that is not asked for is empty.
  const auto if_asked = [&](Name name, Val x) { return c.has("dim") || c.flag(name, true) ? x : zeros(x, {0}); };
  return {gather(d.x, Selection::slices(d.x.sizes(), d.axis, firsts)),
          if_asked("return_inverse", c.has("dim") ? d.groups : reshape(d.groups, c.self().sizes())),
          if_asked("return_counts", scatter(zeros(d.groups, count), places, number(c.program(), 1), Combine::Add))};
}

}  // namespace

void add_ordering(Registry& table) {
  table.add("median nanmedian[skips_nan](self)", median_of_all);
  table.add("median.dim nanmedian.dim[skips_nan](self, dim, keepdim)", [](const Call& c) {
    const SortedRows s(c);
    return s.choose(median_place(c, s.rows.values, s.axis));
  });
  table.add("mode(self, dim, keepdim)", mode);
  table.add("cummax[function=maximum] cummin[function=minimum](self, dim)", running_extreme);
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
