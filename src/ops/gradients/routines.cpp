// The gradients of the routines that have no other primitives. As in PyTorch, the input of a Cholesky or eigenvalue
// decomposition is taken to be symmetric, and so is its gradient.
#include "graph/routines.h"

#include "ops/builder/matrices.h"
#include "ops/gradients/primitive_rules.h"

namespace weft::ops {
namespace {

// The tangents, with zeros for those that are absent.
Val tangent_of(const NodeTangents& at, size_t output) {
  return at.tangents[output] ? at.tangents[output] : zeros(at.outputs[output], at.outputs[output].sizes());
}

Val inner_products(Val a, Val b) { return matrix_product(transposed(a), b); }

// b / a
Val over_lower(Val b, Val a) { return transposed(solve_upper(transposed(a), transposed(b))); }

Vals through_solve(const NodeTangents& at, bool is_unit) {
  const Val db = solve_upper(transposed(at.inputs[0]), at.tangents[0], is_unit);
  return {lower_triangle(-matrix_product(db, transposed(at.outputs[0])), is_unit ? -1 : 0), db};
}

Val through_cholesky(const NodeTangents& at) {
  const Val l = at.outputs[0];
  const Val m = inner_products(l, at.tangents[0]);
  return over_lower(solve_upper(transposed(l), (lower_triangle(m) + transposed(lower_triangle(m, -1))) * 0.5), l);
}

// What lies beside or below the square part is a triangular solve by it.
Val through_lu(const NodeTangents& at) {
  const Lu lu{at.outputs[0], at.outputs[1]};
  const Val g = at.tangents[0];
  const int64_t count = lu.swaps.size(-1);
  const int64_t row_axis = g.rank() - 2;
  const auto square = [&](Val x) { return first_rows(first_columns(x, count), count); };
  const auto beside = [&](Val x) { return narrow(first_rows(x, count), row_axis + 1, count, x.size(-1) - count); };
  const auto below = [&](Val x) { return narrow(first_columns(x, count), row_axis, count, x.size(-2) - count); };
  const Val l = square(lu.lower());
  const Val u = square(lu.upper());
  const Val dbeside = solve_upper(transposed(l), beside(g), true);
  const Val dbelow = over_lower(below(g), transposed(u));
  const Val dl = lower_triangle(square(g) - matrix_product(dbeside, transposed(beside(lu.factors))), -1);
  const Val du = upper_triangle(square(g) - inner_products(below(lu.factors), dbelow));
  const Val middle = lower_triangle(inner_products(l, dl), -1) + upper_triangle(matrix_product(du, transposed(u)));
  const Val dsquare = over_lower(solve_upper(transposed(l), middle, true), transposed(u));
  return lu.unpivoted(g.size(-1) > count ? concatenate({dsquare, dbeside}, row_axis + 1)
                                         : concatenate({dsquare, dbelow}, row_axis));
}

// How the vectors turn into each other, over the gaps between their `levels`.
Val turning(Val vectors, Val tangent, Val levels) {
  const Val m = inner_products(vectors, tangent);
  return (m - transposed(m)) / (as_row(levels) - as_column(levels) + identity_matrix(m, m.size(-1), m.size(-1)));
}

Val through_eigh(const NodeTangents& at) {
  const Spectral s{at.outputs[0], at.outputs[1], at.outputs[1]};
  const Val da = s.rebuilt(tangent_of(at, 0));
  if (!at.tangents[1]) return da;
  return da +
         matrix_product(s.left, matrix_product(turning(s.left, at.tangents[1], s.values) * 0.5, transposed(s.left)));
}

// The columns that only make U or V square have no gradient.
Val through_svd(const NodeTangents& at) {
  const Val values = at.outputs[0];
  const auto thin = [&](Val x) { return first_columns(x, values.size(-1)); };
  const Spectral s{values, thin(at.outputs[1]), thin(at.outputs[2])};
  const auto through = [&](Val own, Val tangent, Val other) {
    Val pulls = matrix_product(own, turning(own, tangent, values * values) * as_row(values));
    if (own.size(-2) > own.size(-1))
      pulls = pulls + (tangent - matrix_product(own, inner_products(own, tangent))) / as_row(values);
    return matrix_product(pulls, transposed(other));
  };
  Val da = s.rebuilt(tangent_of(at, 0));
  if (at.tangents[1]) da = da + through(s.left, thin(at.tangents[1]), s.right);
  return at.tangents[2] ? da + transposed(through(s.right, thin(at.tangents[2]), s.left)) : da;
}

}  // namespace

Vals input_gradients(const prim::Routine& routine, const NodeTangents& at) {
  using namespace routines;
  if (routine.name == kSolveLower) return through_solve(at, routine.option(0) != 0);
  if (routine.name == kCholesky) return {through_cholesky(at)};
  if (routine.name == kLu) return {through_lu(at)};
  if (routine.name == kEigh) return {through_eigh(at)};
  if (routine.name == kSvd) return {through_svd(at)};
  if ((routine.name != kAlignBoxes && routine.name != kSpreadBoxes) || at.wanted[1]) {
    fail(ErrorKind::Unsupported, "the derivative of the routine '", routine.name, "' is not known");
  }
  prim::Routine transpose = routine;
  transpose.name = routine.name == kAlignBoxes ? kSpreadBoxes : kAlignBoxes;
  return emit_routine(transpose, {at.tangents[0], at.inputs[1]}, {{at.tangents[0].dtype(), at.inputs[0].sizes()}});
}

}  // namespace weft::ops
