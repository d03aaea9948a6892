// Ops that count values into bins.
#include <cmath>

#include "graph/routines.h"
#include "ops/aten/families.h"
#include "ops/builder/require.h"
#include "ops/builder/selection.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// The sum of the weights, or the count, of the points in each bin. Those of other bins than 0 to length - 1 are left
// out.
Val tally(Val bins, Val weights, int64_t length) {
  const Val amounts =
      expand(weights ? cast(weights, DType::F64) : full(bins.program(), {}, 1, DType::I64), bins.sizes());
  if (prefers_routine({bins}))
    return emit_routine({routines::kTally}, {bins, amounts}, {{amounts.dtype(), {length}}})[0];
  const Val none = zeros(amounts, {checked_add(length, 1)});
  const Selection places = Selection::slices(none.sizes(), 0, where((bins >= 0) & (bins < length), bins, length));
  return narrow(scatter(none, places, amounts, Combine::Add), 0, 0, length);
}

Val bin_numbers(const Call& c) {
  const Val x = expect_rank(c.self(), "input", 1);
  check(is_integer(x.dtype()) || x.count() == 0, "got input ", x, ", expected integers");
  return cast(x, DType::I64);
}

Val unless_negative(Val bins, Val result) {
  return bins.count() == 0 ? result : require(result, reduce(Reduction::Min, bins, {0}) >= 0, Rule::NotNegative);
}

Val bincount_length(const Call& c) {
  const Val x = bin_numbers(c);
  check(c.integer("minlength") >= 0, "got minlength ", c.integer("minlength"), ", expected it not to be negative");
  const Val least = full(c.program(), {}, c.integer("minlength"), DType::I64);
  if (x.count() == 0) return least;
  return unless_negative(x, maximum(minimum(reshape(reduce(Reduction::Max, x, {0}), {}), INT64_MAX - 1) + 1, least));
}

Val bincount(const Call& c) {
  const Val x = bin_numbers(c);
  const Val weights = x.count() > 0 ? expect_sizes(c.optional_tensor("weights"), "weights", x.sizes()) : Val{};
  check(c.integer("size") >= 0, "got length ", c.integer("size"), ", expected it not to be negative");
  const Val sums = unless_negative(x, tally(x, weights, c.integer("size")));
  return weights && weights.dtype() == DType::F32 ? cast(sums, DType::F32) : sums;
}

// The outer edges of some bins, in float64.
struct Span {
  Val low, high;

  static Span given(const Call& c, double low, double high) {
    check(std::isfinite(low) && std::isfinite(high) && low <= high, "got the range ", low, " to ", high,
          ", expected finite bounds in order");
    return {full(c.program(), {}, low, DType::F64), full(c.program(), {}, high, DType::F64)};
  }

  static Span of(Val x) {
    const auto bound = [&](Reduction kind) {
      const Val value = cast(reshape(reduce(kind, x, {0}), {}), DType::F64);
      return require(value, abs(value) < kInfinity, Rule::Finite);
    };
    return {bound(Reduction::Min), bound(Reduction::Max)};
  }

  Span widened_if_empty(double margin) const {
    const Val is_empty = eq(low, high);
    return {where(is_empty, low - margin, low), where(is_empty, high + margin, high)};
  }
};

int64_t checked_bins(int64_t bins) {
  check(bins > 0, "got ", bins, " bins, expected at least 1");
  return bins;
}

Val histc(const Call& c) {
  const DType dtype = c.self().dtype();
  // PyTorch's GPUs take integers, and so libraries give them to any device.
  check(dtype != DType::Bool, "got a bool input, expected integers or floats");
  const DType compute = is_float(dtype) ? dtype : DType::F64;
  const Val x = widen_as(flatten(c.self()), compute);
  const int64_t bins = checked_bins(c.integer("bins"));
  const bool follows_data = c.real("min") == c.real("max") && x.count() > 0;
  const Span span = (follows_data ? Span::of(x) : Span::given(c, c.real("min"), c.real("max"))).widened_if_empty(1);
  const Val low = widen_as(span.low, compute);
  const Val high = widen_as(span.high, compute);
  const Val inside = (x >= low) & (x <= high);
  const Val bin = minimum(cast(where(inside, (x - low) * bins / (high - low), -1), DType::I64), bins - 1);
  return cast(tally(bin, {}, bins), dtype);
}

// [points, coordinates]
Val points_of(const Call& c) {
  const Val x = expect_float(c.self(), "input");
  if (!c.has("coordinates")) return unsqueeze(flatten(x), 1);
  expect_rank(x, "input", 2, INT64_MAX);
  return reshape(x, {element_count(part(x.sizes(), 0, x.rank() - 1)), x.size(-1)});
}

Vals even_edges(const Call& c) {
  const Val points = points_of(c);
  const Dims bins = c.integers("bins");
  check(std::ssize(bins) == points.size(1), "got bins ", bins, ", expected ", points.size(1), " numbers");
  const auto limit = [&](int64_t i) { return c.scalar("range", c.list("range")[i]).to_double(); };
  check(!c.has("range") || c.list("range").size() == 2 * bins.size(), "got the range ", describe(c.value("range")),
        ", expected ", 2 * bins.size(), " numbers");
  Vals edges;
  for (int64_t d = 0; d < points.size(1); ++d) {
    Span span = c.has("range") ? Span::given(c, limit(2 * d), limit(2 * d + 1)) : Span::given(c, 0, 1);
    if (!c.has("range") && points.count() > 0) span = Span::of(pick(points, 1, d));
    span = span.widened_if_empty(0.5);
    edges.push_back(
        call_op(c, "linspace", {span.low, span.high, checked_add(checked_bins(bins[d]), 1), points.dtype()}));
  }
  return edges;
}

Val histogram(const Call& c, const Vals& edges) {
  const Val points = points_of(c);
  check(std::ssize(edges) == points.size(1), "got ", edges.size(), " lists of edges, expected ", points.size(1));
  Val weights = expect_dtype(c.optional_tensor("weight"), "weight", points.dtype());
  if (weights) weights = reshape(weights, {points.size(0)});
  Val bin = full(c.program(), {points.size(0)}, 0, DType::I64);
  Val inside = number(c.program(), true);
  Val volumes = full(c.program(), {}, 1, DType::F64);
  Dims sizes;
  for (int64_t d = 0; d < points.size(1); ++d) {
    const Val cuts = expect_dtype(expect_rank(edges[d], "edges", 1), "edges", points.dtype());
    const int64_t bins = checked_bins(cuts.count() - 1);
    const Val x = pick(points, 1, d);
    inside = inside & (x >= pick(cuts, 0, 0)) & (x <= pick(cuts, 0, bins));
    bin = fma(bin, bins, search(narrow(cuts, 0, 1, bins - 1), x, true));
    const Val widths = cast(narrow(cuts, 0, 1, bins), DType::F64) - narrow(cuts, 0, 0, bins);
    volumes = unsqueeze(volumes, d) * widths;
    sizes.push_back(bins);
  }
  const Val sums = cast(reshape(tally(where(inside, bin, -1), weights, element_count(sizes)), sizes), DType::F64);
  return cast(c.flag("density") ? sums / total(sums) / volumes : sums, points.dtype());
}

}  // namespace

void add_histograms(Registry& table) {
  table.declare("bincount[count=weft.bincount_length,fill=weft.bincount](self, weights, minlength)", SizedByData);
  table.add("weft.bincount_length(self, minlength)", bincount_length);
  table.add("weft.bincount(self, weights, size)", bincount);
  table.add("histc(self, bins, min, max)", histc);
  table.add("histogram.bin_ct(self, bins, range, weight, density)", [](const Call& c) {
    const Vals edges = even_edges(c);
    return Vals{histogram(c, edges), edges[0]};
  });
  table.add("histogram.bins_tensor(self, bins, weight, density)", [](const Call& c) {
    return Vals{histogram(c, {c.tensor("bins")}), c.tensor("bins")};
  });
  table.add("_histogramdd_bin_edges[coordinates](self, bins, range)", even_edges);
  table.add("_histogramdd_from_bin_cts[coordinates](self, bins, range, weight, density)",
            [](const Call& c) { return histogram(c, even_edges(c)); });
  table.add("_histogramdd_from_bin_tensors[coordinates](self, bins, weight, density)",
            [](const Call& c) { return histogram(c, c.tensors("bins")); });
}

}  // namespace weft::ops
