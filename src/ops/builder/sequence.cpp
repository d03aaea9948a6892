#include "ops/builder/sequence.h"

#include "graph/routines.h"
#include "ops/builder/selection.h"
#include "ops/builder/views.h"

namespace weft::ops {

Val positions_along(Val x, int64_t axis) { return along(iota(x.program(), x.size(axis)), axis, x.rank()); }

Val pick(Val x, int64_t axis, int64_t index) { return view(x, Placement::whole(x.sizes()).select(axis, index)); }

Val reversed(Val x, int64_t axis) {
  return view(x, Placement::whole(x.sizes()).slice(axis, x.size(axis) - 1, x.size(axis), -1));
}

Val shifted(Val x, int64_t axis, int64_t distance, Scalar fill) {
  distance = std::min(distance, x.size(axis));
  const Val start = full(x.program(), with_size(x.sizes(), axis, distance), fill, x.dtype());
  return concatenate({start, narrow(x, axis, 0, x.size(axis) - distance)}, axis);
}

Val take_along(Val x, int64_t axis, Val index) {
  return gather(x, Selection::elements(x.sizes(), axis, expand(index, with_size(x.sizes(), axis, index.size(axis)))));
}

Val running_sum(Val x, int64_t axis) {
  x = cast(x, x.dtype() == DType::Bool ? DType::I64 : compute_type(x.dtype()));
  return emit_one(prim::Scan{Reduction::Sum, axis}, {x}, x.dtype(), x.sizes());
}

// Scans the pairs, which gives the results at odd positions. Each even one is then a single step from its neighbour.
Val running(Val x, int64_t axis, const std::function<Val(Val earlier, Val later)>& combine) {
  const int64_t length = x.size(axis);
  if (length < 2 || x.count() == 0) return x;
  const Placement whole = Placement::whole(x.sizes());
  const Placement odd = whole.slice(axis, 1, length / 2, 2);
  const Placement even = whole.slice(axis, 2, (length - 1) / 2, 2);
  const Val at_odd = running(combine(view(x, whole.slice(axis, 0, length / 2, 2)), view(x, odd)), axis, combine);
  const Val at_even = combine(narrow(at_odd, axis, 0, even.sizes[axis]), view(x, even));
  return overwrite(overwrite(x, odd, at_odd), even, at_even);
}

Sorted running_extreme(Val x, int64_t axis, bool is_max) {
  if (prefers_routine({x})) {
    const Val wide = cast(x, compute_type(x.dtype()));
    const Vals results = emit_routine({routines::kRunningExtreme, {axis, is_max}}, {wide},
                                      {{wide.dtype(), x.sizes()}, {DType::I64, x.sizes()}});
    return {cast(results[0], x.dtype()), results[1]};
  }
  const Val extremes = running(x, axis, [&](Val a, Val b) { return is_max ? maximum(a, b) : minimum(a, b); });
  const Val marks = where(eq(x, extremes) | ne(x, x), positions_along(x, axis), 0);
  const Val positions = running(marks, axis, [](Val a, Val b) { return maximum(a, b); });
  return {take_along(x, axis, positions), positions};
}

Sorted sorted(Val x, int64_t axis, bool descending, int64_t count, int64_t first) {
  if (x.rank() == 0) return {x, full(x.program(), {}, 0, DType::I64)};
  const Dims sizes = count < 0 ? x.sizes() : with_size(x.sizes(), axis, count);
  const Vals results =
      emit(x.program(), prim::Sort{axis, descending, first}, {x}, {{x.dtype(), sizes}, {DType::I64, sizes}});
  return {results[0], results[1]};
}

Val unsorted(Val x, int64_t axis, Val positions) {
  return scatter(zeros(x, x.sizes()), Selection::elements(x.sizes(), axis, positions), x, Combine::Replace);
}

Val search(Val table, Val values, bool right) {
  const int64_t length = table.size(-1);
  const Dims sizes = values.sizes();
  if (prefers_routine({table, values})) {
    const DType compute = compute_type(table.dtype());
    const Val sought = at_least_1d(cast(values, compute));
    const Val tables = expand(cast(table, compute), with_size(sought.sizes(), sought.rank() - 1, length));
    return reshape(emit_routine({routines::kSearch, {right}}, {tables, sought}, {{DType::I64, sought.sizes()}})[0],
                   sizes);
  }
  const auto comes_before = [&](Val element) { return eq(right ? element > values : element >= values, false); };
  Val low = full(table.program(), sizes, 0, DType::I64);
  Val high = full(table.program(), sizes, length, DType::I64);
  for (int64_t left = length; left > 0; left /= 2) {
    const Val middle = apply("shift_right", {low + high, 1});
    const Val index = minimum(middle, length - 1);
    const Val goes_up = comes_before(table.rank() == 1 ? gather(table, Selection::slices({length}, 0, index))
                                                       : take_along(table, table.rank() - 1, index));
    low = where(goes_up, minimum(middle + 1, high), low);
    high = where(goes_up, high, middle);
  }
  return low;
}

Val true_positions(Val mask, int64_t count) {
  mask = flatten(mask);
  if (prefers_routine({mask})) return emit_routine({routines::kCompact}, {mask}, {{DType::I64, {count}}})[0];
  // What is left out goes to one more place at the end.
  const Val places = where(mask, minimum(running_sum(mask, 0) - 1, count), count);
  const Val table = full(mask.program(), {checked_add(count, 1)}, -1, DType::I64);
  return narrow(scatter(table, Selection::slices(table.sizes(), 0, places), positions_along(mask, 0), Combine::Replace),
                0, 0, count);
}

Val segment_numbers(Val ends, int64_t length) {
  const int64_t axis = ends.rank() - 1;
  const Val none = zeros(ends, with_size(ends.sizes(), axis, checked_add(length, 1)));
  const Selection places = Selection::elements(none.sizes(), axis, clamp(ends, 0, length));
  return running_sum(narrow(scatter(none, places, number(ends.program(), 1), Combine::Add), axis, 0, length), axis);
}

}  // namespace weft::ops
