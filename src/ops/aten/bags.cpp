// Reductions over segments of a tensor: bags of embeddings, and segment_reduce.
#include "graph/routines.h"
#include "ops/aten/families.h"
#include "ops/builder/require.h"
#include "ops/builder/selection.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

enum class BagMode : uint8_t { Sum, Mean, Max };

BagMode bag_mode(const Call& c) {
  const int64_t code = c.integer("mode");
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
  Bags(const Call& c, int64_t count)
      : count(count), padding(c.integer("padding_idx")), words(integer_vector(c.tensor("indices"), "indices")) {
    const Val offsets = integer_vector(c.tensor("offsets"), "offsets");
    check(count >= 0 && count <= offsets.count() && count + 1 >= offsets.count(), "got offsets ", offsets,
          ", expected one for each bag, and perhaps one for the end");
    const Val rises = (offsets >= shifted(offsets, 0, 1, 0)) & (offsets <= words.count());
    const Val is_valid = rises & (eq(offsets, 0) | (positions_along(offsets, 0) > 0));
    const Val starts = require(offsets, is_valid, Rule::Offsets);
    bounds = pad(starts, {0}, {count + 1 - offsets.count()}, full(c.program(), {}, words.count(), DType::I64));
    owners = maximum(segment_numbers(starts, words.count()) - 1, 0);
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
  Val sizes() const {
    if (padding < 0) return narrow(bounds, 0, 1, count) - narrow(bounds, 0, 0, count);
    return combined(full(words.program(), words.sizes(), 1, DType::I64), 0, Combine::Add);
  }
  Val rows_of(Val weight) const { return widen(gather(weight, Selection::slices(weight.sizes(), 0, words))); }

  Val weighted(const Call& c, Val rows, DType dtype) const {
    if (!c.has("per_sample_weights")) return rows;
    const Val weights = expect_sizes(c.tensor("per_sample_weights"), "per-sample weights", words.sizes());
    return rows * unsqueeze(widen(expect_dtype(weights, "per-sample weights", dtype)), 1);
  }

  int64_t count;
  int64_t padding;
  Val words, bounds, owners, places;
};

void refuse_sparse(bool is_sparse) {
  if (is_sparse) fail(ErrorKind::Unsupported, "its gradient is a sparse tensor");
}

// (output, each index's bag, each bag's size, the index of each maximum)
Vals embedding_bag(const Call& c) {
  const Val weight = expect_rank(expect_float(c.tensor("weight"), "weight"), "weight", 2);
  const BagMode mode = bag_mode(c);
  refuse_sparse(c.flag("sparse") && !c.has("forward_only"));
  check(!c.has("per_sample_weights") || mode == BagMode::Sum,
        "got per-sample weights, expected them only with mode 'sum'");
  const Bags bags(c, c.tensor("offsets").count() - (c.flag("include_last_offset") ? 1 : 0));
  const Val rows = bags.weighted(c, bags.rows_of(weight), weight.dtype());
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
    const Val factors = c.has("per_sample_weights") ? widen(c.tensor("per_sample_weights")) : Val{};
    output = prefers_routine({weight, bags.words, sizes})
                 ? emit_routine({routines::kSumBags, {bags.padding}}, {weight, bags.words, bags.bounds, factors},
                                {{rows.dtype(), {bags.count, weight.size(1)}}})[0]
                 : bags.combined(rows, 0, Combine::Add);
    if (mode == BagMode::Mean) output = output / maximum(sizes, 1);
  }
  const DType integers = promote(c.tensor("indices").dtype(), c.tensor("offsets").dtype());
  return {cast(output, weight.dtype()), cast(bags.owners, integers), cast(flatten(sizes), integers),
          cast(winners, integers)};
}

// The bags are found again from the offsets, since PyTorch's own forward pass does not always record them.
Val embedding_bag_backward(const Call& c) {
  const Val given = expect_rank(expect_float(c.grad(), "gradient"), "gradient", 2);
  const BagMode mode = bag_mode(c);
  refuse_sparse(c.flag("sparse"));
  const Bags bags(c, given.size(0));
  const Val sizes = unsqueeze(bags.sizes(), 1);
  const Val g = widen(given);
  if (mode == BagMode::Max) {
    const Val table = zeros(g, {c.integer("num_weights"), g.size(1)});
    const Selection winners =
        Selection::elements(table.sizes(), 0, expect_sizes(c.tensor("maximum_indices"), "maxima", g.sizes()));
    return cast(scatter(table, winners, where(sizes > 0, g, 0), Combine::Add), given.dtype());
  }
  const Val rows = bags.weighted(c, bags.spread(mode == BagMode::Mean ? g / maximum(sizes, 1) : g), given.dtype());
  return cast(call_op(c, "embedding_dense_backward",
                      {rows, bags.words, c.integer("num_weights"), -1, c.flag("scale_grad_by_freq")}),
              given.dtype());
}

Val per_sample_weights_backward(const Call& c) {
  const Val weight = expect_rank(expect_float(c.tensor("weight"), "weight"), "weight", 2);
  const Val g = expect_dtype(expect_rank(c.grad(), "gradient", 2), "gradient", weight.dtype());
  expect_sizes(g, "gradient", {g.size(0), weight.size(1)});
  const Bags bags(c, g.size(0));
  return cast(flatten(sum(bags.spread(widen(g)) * bags.rows_of(weight), {1})), weight.dtype());
}

// The segments of one axis of the data. The axes before it are those of the lengths too.
struct Segments {
  Segments(const Call& c, Val data, bool must_cover) : axis(c.axis(data.rank(), "axis")) {
    const Val lengths = c.optional_tensor("lengths");
    const Val offsets = c.optional_tensor("offsets");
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

SegmentRule segment_rule(const Call& c) {
  const std::string& name = c.string("reduce");
  const auto rule = [&](Combine how, double neutral) {
    return SegmentRule{how, c.has("initial") ? c.number("initial") : number(c.program(), neutral), name == "mean"};
  };
  if (name == "sum" || name == "mean") return rule(Combine::Add, 0);
  if (name == "max" || name == "amax") return rule(Combine::Max, -kInfinity);
  if (name == "min" || name == "amin") return rule(Combine::Min, kInfinity);
  check(name == "prod", "got reduce '", name, "', expected 'sum', 'mean', 'prod', 'max' or 'min'");
  return rule(Combine::Multiply, 1);
}

Val segment_reduce(const Call& c) {
  const Val x = expect_float(c.tensor("data"), "data");
  check(!c.has("indices"), "got indices, expected lengths or offsets");
  const Segments segments(c, x, !c.has("offsets") && !c.flag("unsafe"));
  const SegmentRule rule = segment_rule(c);
  const Val y = segments.combined(widen(x), rule.start, rule.how);
  return cast(rule.averages ? y / maximum(segments.sizes, c.has("initial") ? 1 : 0) : y, x.dtype());
}

Val segment_reduce_backward(const Call& c) {
  const DType dtype = expect_float(c.tensor("data"), "data").dtype();
  const Val x = widen(c.tensor("data"));
  const Segments segments(c, x, false);
  const SegmentRule rule = segment_rule(c);
  const Dims reduced = with_size(x.sizes(), segments.axis, segments.count);
  const Val dy = widen_as(expect_sizes(c.grad(), "gradient", reduced), dtype);
  const Val g = segments.spread(rule.averages ? dy / maximum(segments.sizes, 1) : dy);
  if (rule.how == Combine::Add) return cast(g, dtype);

  const auto count_in_segment = [&](Val marked) {
    return segments.spread(segments.combined(cast(marked, DType::I64), number(c.program(), 0), Combine::Add));
  };
  const Val y = segments.spread(widen_as(expect_sizes(c.tensor("output"), "output", reduced), dtype));
  if (rule.how == Combine::Multiply) {
    const Val is_zero = eq(x, 0);
    const Val rest = segments.spread(segments.combined(where(is_zero, 1, x), rule.start, rule.how));
    return cast(g * where(is_zero, where(eq(count_in_segment(is_zero), 1), rest, 0), y / x), dtype);
  }
  // As in PyTorch, ties share only a positive gradient.
  const Val wins = eq(x, y) | ne(x, x);
  return cast(where(wins, where(g > 0, g / count_in_segment(wins), g), 0), dtype);
}

Vals embedding_bag_rule(const Forward& f) {
  return f.backward({{"maximum_indices", f.results[3]}, {"num_weights", f.tensor("weight").size(0)}});
}

}  // namespace

void add_bags(Registry& table) {
  table.add(
      "_embedding_bag _embedding_bag_forward_only[forward_only,backward=_embedding_bag_backward]"
      "(weight, indices, offsets, scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset, "
      "padding_idx)",
      {LacksIndexError, embedding_bag_rule}, embedding_bag);
  table.add(
      "_embedding_bag_backward(grad, indices, offsets, offset2bag, bag_size, maximum_indices, num_weights, "
      "scale_grad_by_freq, mode, sparse, per_sample_weights, padding_idx)",
      embedding_bag_backward);
  table.add("_embedding_bag_per_sample_weights_backward(grad, weight, indices, offsets, offset2bag, mode, padding_idx)",
            per_sample_weights_backward);
  table.add("segment_reduce(data, reduce, lengths, indices, offsets, axis, unsafe, initial)", segment_reduce);
  table.add("_segment_reduce_backward(grad, output, data, reduce, lengths, offsets, axis, initial)",
            segment_reduce_backward);
}

}  // namespace weft::ops
