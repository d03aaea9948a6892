// Gradients of reductions and running totals.
#include "ops/builder/reduce.h"
#include "ops/builder/sequence.h"
#include "ops/gradients/primitive_rules.h"

namespace weft::ops {
namespace {

// The axes on which `reduced` has another size than `sizes`.
Dims changed_axes(const Dims& sizes, const Dims& reduced) {
  Dims axes = identity_order(sizes.size());
  std::erase_if(axes, [&](int64_t axis) { return sizes[axis] == reduced[axis]; });
  return axes;
}

// The sum from each position to the end.
Val sum_onwards(Val x, int64_t axis) { return reversed(running_sum(reversed(x, axis), axis), axis); }

}  // namespace

Val sum_to(Val x, const Dims& sizes) {
  if (x.sizes() == sizes) return x;
  return reshape(sum(x, changed_axes(x.sizes(), joined(Dims(x.rank() - sizes.size(), 1), sizes))), sizes);
}

// Zeros are taken out before dividing. A single other zero stays a factor, so that the second derivative holds too.
Val product_of_others(Val factors, const std::function<Val(Val)>& group_sum,
                      const std::function<Val(Val)>& group_product) {
  const Val is_zero = eq(factors, 0);
  const auto of_others = [&](Val x) { return group_sum(x) - x; };
  const Val zero_count = of_others(cast(is_zero, factors.dtype()));
  const Val zero = where(eq(zero_count, 1), of_others(where(is_zero, factors, 0)), 0);
  const Val rest = where(is_zero, 1, factors);
  return group_product(rest) / rest * where(eq(zero_count, 0), 1, zero);
}

Vals input_gradients(const prim::Reduce& reduction, const NodeTangents& at) {
  const Val x = at.inputs[0];
  const Val y = at.outputs[0];
  const Val g = at.tangents[0];
  const Dims axes = changed_axes(x.sizes(), y.sizes());
  const auto total_along = [&](Val terms) { return sum(terms, axes); };
  switch (reduction.kind) {
    case Reduction::Sum:
      return {expand(g, x.sizes())};
    case Reduction::Product:
      return {g * product_of_others(x, total_along, [&](Val rest) { return reduce(Reduction::Product, rest, axes); })};
    case Reduction::Moments: {
      const Val of_mean = g ? expand(g / count_along(x, axes), x.sizes()) : Val{};
      if (!at.tangents[1]) return {of_mean};
      return {g ? fma(x - y, at.tangents[1] * 2, of_mean) : (x - y) * (at.tangents[1] * 2)};
    }
    default: {  // equal extremes share the gradient
      const Val wins = eq(x, y) | ne(x, x);
      return {where(wins, g / total_along(cast(wins, g.dtype())), 0)};
    }
  }
}

Vals input_gradients(const prim::Scan& scan, const NodeTangents& at) {
  const Val g = at.tangents[0];
  if (scan.kind == Reduction::Sum) return {sum_onwards(g, scan.axis)};
  // Products past the first zero depend on that zero alone.
  const Val x = at.inputs[0];
  const Val is_zero = eq(x, 0);
  const Val is_first_zero = is_zero & eq(running_sum(cast(is_zero, x.dtype()), scan.axis), 1);
  const Val without_it = emit_one(scan, {where(is_first_zero, 1, x)}, x.dtype(), x.sizes());
  return {where(is_first_zero, sum_onwards(g * without_it, scan.axis),
                sum_onwards(g * at.outputs[0], scan.axis) / where(is_zero, 1, x))};
}

}  // namespace weft::ops
