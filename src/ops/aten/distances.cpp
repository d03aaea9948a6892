// Distances between vectors, and ops that rescale vectors by their norms. Differences of all pairs exist only inside
// the loops that reduce them.
#include "graph/routines.h"
#include "ops/aten/families.h"
#include "ops/builder/selection.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// With size 1 on those axes.
Val norm_along(const Call& c, Val x, double order, const Dims& axes) {
  if (axes.empty()) return abs(x);
  if (count_along(x, axes) == 0) return sum(x, axes);
  return call_op(c, "linalg_vector_norm", {x, order, axes, true, {}});
}

double norm_order(const Call& c) {
  check(c.real("p") >= 0, "got p = ", c.real("p"), ", expected it not to be negative");
  return c.real("p");
}

void expect_two_sets(Val a, Val b) {
  expect_rank(expect_float(a, "first operand"), "first operand", 2, INT64_MAX);
  expect_rank(expect_dtype(b, "second operand", a.dtype()), "second operand", 2, INT64_MAX);
  check(a.size(-1) == b.size(-1), "got ", a, " and ", b, ", expected the same last size");
}

// [..., rows of a, rows of b, features], widened.
Val differences(Val a, Val b) {
  expect_two_sets(a, b);
  return unsqueeze(widen(a), a.rank() - 1) - unsqueeze(widen(b), b.rank() - 2);
}

bool has_distance_routine(Val differences, double order) {
  return prefers_routine({differences}) && (order == 1 || order == 2);
}

// Both are [B, rows, features].
Val distances_by_routine(Val a, Val b, double order, const Dims& sizes) {
  const double work = static_cast<double>(element_count(sizes)) * static_cast<double>(a.size(2));
  const Val sums = emit_routine({routines::kDistances, {order == 2, sizes.size() == 1}, work}, {a, b},
                                {{wide_type(a.dtype()), sizes}})[0];
  return cast(order == 2 ? sqrt(sums) : sums, a.dtype());
}

Val all_distances(const Call& c, Val a, Val b, double order) {
  Val d = differences(a, b);
  if (has_distance_routine(d, order)) {
    const Dims batch = part(d.sizes(), 0, d.rank() - 3);
    const auto stacked = [&](Val x) {
      const Dims matrix{x.size(-2), x.size(-1)};
      return reshape(expand(x, joined(batch, matrix)), joined({element_count(batch)}, matrix));
    };
    return reshape(distances_by_routine(stacked(a), stacked(b), order, {element_count(batch), a.size(-2), b.size(-2)}),
                   part(d.sizes(), 0, d.rank() - 1));
  }
  // In PyTorch, cdist's maximum passes over a NaN, and pdist's does not.
  if (order == kInfinity && c.has("x2")) d = where(eq(d, d), d, 0);
  return cast(drop_axes(norm_along(c, d, order, {d.rank() - 1}), {d.rank() - 1}), a.dtype());
}

// The gradient of all_distances() by a.
Val all_distances_backward(Val given, Val a, Val b, double order, Val distances) {
  const Val d = differences(a, b);
  if (d.count() == 0) return zeros(a, a.sizes());
  const int64_t last = d.rank() - 1;
  const auto per_pair = [&](Val x, std::string_view role) {
    return unsqueeze(widen_as(expect_sizes(x, role, part(d.sizes(), 0, last)), a.dtype()), last);
  };
  const Val g = per_pair(given, "gradient");
  const Val length = per_pair(distances, "distances");
  Val pulls = g * apply("sign", {d});
  if (order == 0) {
    pulls = zeros(d, d.sizes());
  } else if (order == 2) {
    pulls = d * where(eq(length, 0), 0, g / length);
  } else if (order == kInfinity) {
    const Val gap = cast(abs(d), a.dtype()) - length;
    pulls = where(eq(gap, 0), pulls, where(eq(gap, gap), 0, gap));
  } else if (order != 1) {
    pulls = where(eq(d, 0), 0, pulls * pow(abs(d) / length, number(d.program(), order - 1)));
  }
  return cast(drop_axes(sum(pulls, {last - 1}), {last - 1}), a.dtype());
}

// By a matrix product, which is faster but loses digits between near points.
Val euclidean_distances(const Call& c) {
  expect_two_sets(c.tensor("x1"), c.tensor("x2"));
  const Val a = widen(c.tensor("x1"));
  const Val b = transpose(widen(c.tensor("x2")), c.tensor("x2").rank() - 2, c.tensor("x2").rank() - 1);
  const Val squares = sum(a * a, {a.rank() - 1}) + sum(b * b, {b.rank() - 2});
  const Dims sizes = squares.sizes();
  const Vals factors{expand(a, with_size(sizes, squares.rank() - 1, a.size(-1))),
                     expand(b, with_size(sizes, squares.rank() - 2, a.size(-1)))};
  return cast(sqrt(maximum(fma(emit_sum(prim::MatMul{}, factors, sizes), -2, squares), 0)), c.tensor("x1").dtype());
}

// The places above the diagonal of a square matrix, row by row.
Selection pairs_of(const Call& c, int64_t count) {
  const Val both = call_op(c, "triu_indices", {count, count, 1});
  return Selection::advanced({count, count}, {pick(both, 0, 0), pick(both, 0, 1)}, false);
}

Val pdist(const Call& c) {
  const Val x = expect_rank(c.self(), "input", 2);
  if (has_distance_routine(differences(x, x), norm_order(c))) {
    return distances_by_routine(unsqueeze(x, 0), unsqueeze(x, 0), norm_order(c),
                                {checked_mul(x.size(0), x.size(0) - 1) / 2});
  }
  return gather(all_distances(c, x, x, norm_order(c)), pairs_of(c, x.size(0)));
}

Val pdist_backward(const Call& c) {
  const Val x = expect_rank(c.self(), "input", 2);
  const Selection pairs = pairs_of(c, x.size(0));
  const auto symmetric = [&](Name name) {
    const Val values = expect_sizes(c.tensor(name), name, pairs.sizes);
    const Val upper = scatter(zeros(values, {x.size(0), x.size(0)}), pairs, values, Combine::Replace);
    return upper + transpose(upper, 0, 1);
  };
  return all_distances_backward(symmetric("grad"), x, x, norm_order(c), symmetric("pdist"));
}

Dims all_axes_but(Val x, int64_t axis) { return joined(axis_range(0, axis), axis_range(axis + 1, x.rank())); }

// Shrinks each slice along `axis` whose norm is above `limit`.
Val renormed(const Call& c, Val given, int64_t axis, double order, Val limit) {
  constexpr double kMargin = 1e-7;
  const Val x = widen(expect_float(given, "input"));
  const Val norms = norm_along(c, x, order, all_axes_but(x, axis));
  return cast(x * where(norms > limit, limit / (norms + kMargin), 1), given.dtype());
}

Val renorm(const Call& c) {
  const Val x = expect_rank(c.self(), "input", 2, INT64_MAX);
  check(c.real("p") > 0 && c.real("maxnorm") >= 0, "got p = ", c.real("p"), " and maxnorm ", c.real("maxnorm"),
        ", expected a positive p and no negative maxnorm");
  return renormed(c, x, c.axis(x.rank()), c.real("p"), c.number("maxnorm"));
}

Val embedding_renorm(const Call& c) {
  const Val weight = expect_rank(c.self(), "weight", 2);
  const Selection rows = Selection::slices(weight.sizes(), 0, flatten(c.tensor("indices")), true);
  return scatter(weight, rows, renormed(c, gather(weight, rows), 0, c.real("norm_type"), c.number("max_norm")),
                 Combine::Replace);
}

// The direction is `v`, and its lengths `g` run along `dim`.
struct WeightNorm {
  explicit WeightNorm(const Call& c)
      : direction(widen(expect_rank(expect_float(c.tensor("v"), "direction"), "direction", 1, INT64_MAX))),
        axis(c.axis(direction.rank())),
        others(all_axes_but(direction, axis)),
        lengths(per_slice(c.tensor("g"))) {}

  Val per_slice(Val x) const {
    check(x.count() == direction.size(axis), "got ", x, ", expected one element for each of ", direction.size(axis),
          " slices");
    return along(cast(x, direction.dtype()), axis, direction.rank());
  }

  Val direction;
  int64_t axis;
  Dims others;
  Val lengths;
};

Vals weight_norm(const Call& c) {
  const WeightNorm w(c);
  const Val norms = norm_along(c, w.direction, 2, w.others);
  return {cast(w.direction * (w.lengths / norms), c.tensor("v").dtype()), reshape(norms, c.tensor("g").sizes())};
}

Vals weight_norm_backward(const Call& c) {
  const WeightNorm w(c);
  const Val g = cast(expect_sizes(c.grad(), "gradient", w.direction.sizes()), w.direction.dtype());
  const Val norms = w.per_slice(c.tensor("saved_norms"));
  const Val dlengths = sum(g * w.direction, w.others) / norms;
  return {cast((g - w.direction * (dlengths / norms)) * (w.lengths / norms), c.tensor("v").dtype()),
          cast(reshape(dlengths, c.tensor("g").sizes()), c.tensor("g").dtype())};
}

}  // namespace

void add_distances(Registry& table) {
  table.add("dist(self, other, p)", InFloat32, [](const Call& c) {
    const DType dtype = operand_type(FloatOnly, {c.self(), c.tensor("other")});
    const Val d = widen_as(c.self(), dtype) - widen_as(c.tensor("other"), dtype);
    return cast(call_op(c, "linalg_vector_norm", {d, c.value("p")}), dtype);
  });
  table.add("_cdist_forward(x1, x2, p)",
            [](const Call& c) { return all_distances(c, c.tensor("x1"), c.tensor("x2"), norm_order(c)); });
  table.add("_cdist_backward(grad, x1, x2, p, cdist)", [](const Call& c) {
    return all_distances_backward(c.grad(), c.tensor("x1"), c.tensor("x2"), norm_order(c), c.tensor("cdist"));
  });
  table.add("_euclidean_dist(x1, x2)", euclidean_distances);
  table.add("_pdist_forward(self, p)", pdist);
  table.add("_pdist_backward(grad, self, p, pdist)", pdist_backward);
  table.add("renorm(self, p, dim, maxnorm)", {InFloat32, Summing}, renorm);
  table.add("embedding_renorm(self, indices, max_norm, norm_type)", embedding_renorm);
  table.add("_weight_norm_interface(v, g, dim)", Summing, weight_norm);
  table.add("_weight_norm_interface_backward(grad, v, g, saved_norms, dim)", Summing, weight_norm_backward);
  table.declare("pdist cdist cosine_similarity", InFloat32);
}

}  // namespace weft::ops
