// Reductions over segments of a tensor: bags of embeddings, and segment_reduce.
#include "ops/aten/families.h"
#include "ops/builder/require.h"
#include "ops/builder/selection.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"
#include "ops/compose.h"

namespace weft::ops {
namespace {

enum class BagMode : uint8_t { Sum, Mean, Max };

BagMode bag_mode(const Call& c, size_t i) {
  const int64_t code = c.integer(i);
  check(code >= 0 && code <= 2, "got mode ", code, ", expected 0 (sum), 1 (mean) or 2 (max)");
  return static_cast<BagMode>(code);
}

Val integer_vector(Val x, std::string_view role) {
  expect_rank(x, role, 1);
  check(x.dtype() == DType::I64 || x.dtype() == DType::I32, "got ", role, " ", x, ", expected int64 or int32");
  return cast(x, DType::I64);
}

// Which bag each index falls into. Padding, and what lies past the last bag, falls into one more bag at the end.
struct Bags {
  // The indices are argument `i`, and the offsets follow.
  Bags(const Call& c, size_t i, int64_t count, int64_t padding)
      : count(count), words(integer_vector(c.tensor(i), "indices")) {
    const Val offsets = integer_vector(c.tensor(i + 1), "offsets");
    check(count >= 0 && count <= offsets.count() && count + 1 >= offsets.count(), "got offsets ", offsets,
          ", expected one for each bag, and perhaps one for the end");
    const Val rises = (offsets >= shifted(offsets, 0, 1, 0)) & (offsets <= words.count());
    const Val is_valid = rises & (eq(offsets, 0) | (positions_along(offsets, 0) > 0));
    owners = maximum(segment_numbers(require(offsets, is_valid, Rule::Offsets), words.count()) - 1, 0);
    places = padding < 0 ? owners : where(eq(words, padding), count, owners);
  }

  // Combines the rows of each bag.
  Val combined(Val rows, Scalar start, Combine how) const {
    const Val table = full(rows.program(), with_size(rows.sizes(), 0, count + 1), start, rows.dtype());
    return narrow(scatter(table, Selection::slices(table.sizes(), 0, places), rows, how), 0, 0, count);
  }
  // For each index, its bag's row, or zeros.
  Val spread(Val rows) const {
    const Val table = pad(rows, {0, 0}, {1, 0}, zeros(rows, {}));
    return gather(table, Selection::slices(table.sizes(), 0, places));
  }
  Val sizes() const { return combined(full(words.program(), words.sizes(), 1, DType::I64), 0, Combine::Add); }
  Val rows_of(Val weight) const { return widen(gather(weight, Selection::slices(weight.sizes(), 0, words))); }

  // Multiplies by the per-sample weights at argument `i`, if there are any.
  Val weighted(const Call& c, size_t i, Val rows, DType dtype) const {
    if (!c.has(i)) return rows;
    const Val weights = expect_sizes(c.tensor(i), "per-sample weights", words.sizes());
    return rows * unsqueeze(widen(expect_dtype(weights, "per-sample weights", dtype)), 1);
  }

  int64_t count;
  Val words, owners, places;
};

void refuse_sparse(bool is_sparse) {
  if (is_sparse) fail(ErrorKind::Unsupported, "its gradient is a sparse tensor");
}

// (output, each index's bag, each bag's size, the index of each maximum)
Vals embedding_bag(const Call& c) {
  const Val weight = expect_rank(expect_float(c.tensor(0), "weight"), "weight", 2);
  const BagMode mode = bag_mode(c, 4);
  refuse_sparse(c.flag(5) && c.name() == "_embedding_bag");
  check(!c.has(6) || mode == BagMode::Sum, "got per-sample weights, expected them only with mode 'sum'");
  const Bags bags(c, 1, c.tensor(2).count() - (c.flag(7) ? 1 : 0), c.integer(8));
  const Val rows = bags.weighted(c, 6, bags.rows_of(weight), weight.dtype());
  const Val sizes = unsqueeze(bags.sizes(), 1);
  Val output;
  Val winners = zeros(sizes, {bags.count});
  if (mode == BagMode::Max) {
    const int64_t none = bags.words.count();
    // As in PyTorch, a row replaces the maximum only if it is greater, so a NaN counts only in a bag's first row.
    const Val positions = positions_along(rows, 0);
    const Val is_first = eq(positions, bags.spread(bags.combined(positions, none, Combine::Min)));
    const Val rivals = where(is_first | eq(rows, rows), rows, -kInfinity);
    output = where(sizes > 0, bags.combined(rivals, -kInfinity, Combine::Max), 0);
    const Val wins = eq(rivals, bags.spread(output)) | ne(rivals, rivals);
    const Val firsts = bags.combined(where(wins, positions, none), none, Combine::Min);
    winners = gather(pad(bags.words, {0}, {1}, zeros(sizes, {})), Selection::slices({none + 1}, 0, firsts));
  } else {
    output = bags.combined(rows, 0, Combine::Add);
    if (mode == BagMode::Mean) output = output / maximum(sizes, 1);
  }
  const DType integers = promote(c.tensor(1).dtype(), c.tensor(2).dtype());
  return {cast(output, weight.dtype()), cast(bags.owners, integers), cast(flatten(sizes), integers),
          cast(winners, integers)};
}

// The bags are found again from the offsets, since PyTorch's own forward pass does not always record them.
Val embedding_bag_backward(const Call& c) {
  const Val given = expect_rank(expect_float(c.tensor(0), "gradient"), "gradient", 2);
  const BagMode mode = bag_mode(c, 8);
  refuse_sparse(c.flag(9));
  const Bags bags(c, 1, given.size(0), c.integer(11));
  const Val sizes = unsqueeze(bags.sizes(), 1);
  const Val g = widen(given);
  if (mode == BagMode::Max) {
    const Val table = zeros(g, {c.integer(6), g.size(1)});
    const Selection winners = Selection::elements(table.sizes(), 0, expect_sizes(c.tensor(5), "maxima", g.sizes()));
    return cast(scatter(table, winners, where(sizes > 0, g, 0), Combine::Add), given.dtype());
  }
  const Val rows = bags.weighted(c, 10, bags.spread(mode == BagMode::Mean ? g / maximum(sizes, 1) : g), given.dtype());
  return cast(call_op(c, "embedding_dense_backward", {rows, bags.words, c.integer(6), -1, c.flag(7)}), given.dtype());
}

Val per_sample_weights_backward(const Call& c) {
  const Val weight = expect_rank(expect_float(c.tensor(1), "weight"), "weight", 2);
  const Val g = expect_dtype(expect_rank(c.tensor(0), "gradient", 2), "gradient", weight.dtype());
  expect_sizes(g, "gradient", {g.size(0), weight.size(1)});
  const Bags bags(c, 2, g.size(0), c.integer(6));
  return cast(flatten(sum(bags.spread(widen(g)) * bags.rows_of(weight), {1})), weight.dtype());
}

// The segments of one axis of the data. The axes before it are those of the lengths too.
struct Segments {
  Segments(const Call& c, Val data, Val lengths, Val offsets, size_t axis_at, bool must_cover)
      : axis(c.axis(axis_at, data.rank())) {
    check(lengths || offsets, "got neither lengths nor offsets, expected one");
    const Val given = cast(offsets ? offsets : lengths, DType::I64);
    check(given.rank() == axis + 1 && axis < data.rank() &&
              part(given.sizes(), 0, axis) == part(data.sizes(), 0, axis) && (!offsets || given.size(axis) > 0),
          "got the segments ", given, ", expected the sizes of ", data, " before axis ", axis, " and one more axis");
    count = given.size(axis) - (offsets ? 1 : 0);
    const Val bounds =
        offsets ? given
                : running_sum(pad(given, with_size(Dims(axis + 1), axis, 1), Dims(axis + 1), zeros(given, {})), axis);
    const int64_t length = data.size(axis);
    Val checked = require(bounds, (bounds >= shifted(bounds, axis, 1, 0)) & (bounds <= length), Rule::Offsets);
    if (must_cover) checked = require(checked, eq(pick(bounds, axis, count), length), Rule::Total);
    // What lies outside every segment falls into one more at the end.
    const Val passed = segment_numbers(checked, length);
    places = expand(lifted(where(passed > 0, passed - 1, count), data), data.sizes());
    sizes = lifted(narrow(bounds, axis, 1, count) - narrow(bounds, axis, 0, count), data);
  }

  static Val lifted(Val x, Val data) { return reshape(x, joined(x.sizes(), Dims(data.rank() - x.rank(), 1))); }

  Val combined(Val x, Val start, Combine how) const {
    const Val table = expand(cast(start, x.dtype()), with_size(x.sizes(), axis, count + 1));
    return narrow(scatter(table, Selection::elements(table.sizes(), axis, places), x, how), axis, 0, count);
  }
  Val spread(Val y) const {
    return take_along(concatenate({y, zeros(y, with_size(y.sizes(), axis, 1))}, axis), axis, places);
  }

  int64_t axis;
  int64_t count = 0;
  Val places, sizes;
};

struct SegmentRule {
  Combine how;
  Val start;
  bool averages;
};

SegmentRule segment_rule(const Call& c, size_t name_at, size_t initial_at) {
  const std::string& name = c.string(name_at);
  const auto rule = [&](Combine how, double neutral) {
    return SegmentRule{how, c.has(initial_at) ? c.number(initial_at) : number(c.program(), neutral), name == "mean"};
  };
  if (name == "sum" || name == "mean") return rule(Combine::Add, 0);
  if (name == "max" || name == "amax") return rule(Combine::Max, -kInfinity);
  if (name == "min" || name == "amin") return rule(Combine::Min, kInfinity);
  check(name == "prod", "got reduce '", name, "', expected 'sum', 'mean', 'prod', 'max' or 'min'");
  return rule(Combine::Multiply, 1);
}

Val segment_reduce(const Call& c) {
  const Val x = expect_float(c.tensor(0), "data");
  check(!c.has(3), "got indices, expected lengths or offsets");
  const Segments segments(c, x, c.optional_tensor(2), c.optional_tensor(4), 5, !c.has(4) && !c.flag(6));
  const SegmentRule rule = segment_rule(c, 1, 7);
  const Val y = segments.combined(widen(x), rule.start, rule.how);
  return cast(rule.averages ? y / maximum(segments.sizes, c.has(7) ? 1 : 0) : y, x.dtype());
}

Val segment_reduce_backward(const Call& c) {
  const DType dtype = expect_float(c.tensor(2), "data").dtype();
  const Val x = widen(c.tensor(2));
  const Segments segments(c, x, c.optional_tensor(4), c.optional_tensor(5), 6, false);
  const SegmentRule rule = segment_rule(c, 3, 7);
  const Dims reduced = with_size(x.sizes(), segments.axis, segments.count);
  const Val dy = widen_as(expect_sizes(c.tensor(0), "gradient", reduced), dtype);
  const Val g = segments.spread(rule.averages ? dy / maximum(segments.sizes, 1) : dy);
  if (rule.how == Combine::Add) return cast(g, dtype);

  const auto count_in_segment = [&](Val marked) {
    return segments.spread(segments.combined(cast(marked, DType::I64), number(c.program(), 0), Combine::Add));
  };
  const Val y = segments.spread(widen_as(expect_sizes(c.tensor(1), "output", reduced), dtype));
  if (rule.how == Combine::Multiply) {
    const Val is_zero = eq(x, 0);
    const Val rest = segments.spread(segments.combined(where(is_zero, 1, x), rule.start, rule.how));
    return cast(g * where(is_zero, where(eq(count_in_segment(is_zero), 1), rest, 0), y / x), dtype);
  }
  // As in PyTorch, ties share only a positive gradient.
  const Val wins = eq(x, y) | ne(x, x);
  return cast(where(wins, where(g > 0, g / count_in_segment(wins), g), 0), dtype);
}

}  // namespace

void add_bags(Registry& table) {
  table.add("_embedding_bag _embedding_bag_forward_only", embedding_bag);
  table.add("_embedding_bag_backward", embedding_bag_backward);
  table.add("_embedding_bag_per_sample_weights_backward", per_sample_weights_backward);
  table.add("segment_reduce", segment_reduce);
  table.add("_segment_reduce_backward", segment_reduce_backward);
}

}  // namespace weft::ops
