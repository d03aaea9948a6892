#include "ops/builder/matrices.h"

#include "graph/routines.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// Each element's column less its row.
Val diagonal_numbers(Program& program, int64_t rows, int64_t columns) {
  const DType dtype = position_type(checked_add(rows, columns));
  return iota(program, columns, dtype) - unsqueeze(iota(program, rows, dtype), 1);
}

Val last_to_first(Val a, int64_t axis) { return a.count() > 0 ? reversed(a, a.rank() + axis) : a; }

double cubic_work(Val a, double factor) {
  return factor * static_cast<double>(a.count()) * static_cast<double>(std::min(a.size(-2), a.size(-1)));
}

}  // namespace

Dims batch_of(Val a) { return part(a.sizes(), 0, a.rank() - 2); }

Val with_batch(Val a, const Dims& batch) {
  return expand(a, joined(broadcast_sizes(batch, batch_of(a)), {a.size(-2), a.size(-1)}));
}

Val transposed(Val a) { return transpose(a, a.rank() - 2, a.rank() - 1); }

Val matrix_product(Val a, Val b) {
  a = with_batch(a, batch_of(b));
  return emit_sum(prim::MatMul{}, {a, with_batch(b, batch_of(a))}, with_size(a.sizes(), a.rank() - 1, b.size(-1)));
}

Val identity_matrix(Val like, int64_t rows, int64_t columns) {
  return cast(eq(diagonal_numbers(like.program(), rows, columns), 0), like.dtype());
}

Val lower_triangle(Val a, int64_t offset) {
  return where(diagonal_numbers(a.program(), a.size(-2), a.size(-1)) <= offset, a, false);
}

Val upper_triangle(Val a, int64_t offset) {
  return where(diagonal_numbers(a.program(), a.size(-2), a.size(-1)) >= offset, a, false);
}

Val diagonal_of(Val a) { return view(a, Placement::whole(a.sizes()).diagonal(0, a.rank() - 2, a.rank() - 1)); }

Val as_row(Val vector) { return unsqueeze(vector, vector.rank() - 1); }
Val as_column(Val vector) { return unsqueeze(vector, vector.rank()); }
Val first_rows(Val a, int64_t count) { return narrow(a, a.rank() - 2, 0, count); }
Val first_columns(Val a, int64_t count) { return narrow(a, a.rank() - 1, 0, count); }

Val solve_lower(Val a, Val b, bool is_unit) {
  b = with_batch(b, batch_of(a));
  const double work = static_cast<double>(b.count()) * static_cast<double>(a.size(-1)) / 2;
  return emit_routine({routines::kSolveLower, {is_unit}, work}, {with_batch(a, batch_of(b)), b},
                      {{b.dtype(), b.sizes()}})[0];
}

Val solve_upper(Val a, Val b, bool is_unit) {
  return last_to_first(solve_lower(last_to_first(last_to_first(a, -1), -2), last_to_first(b, -2), is_unit), -2);
}

Lu Lu::of(Val a) {
  const Vals results =
      emit_routine({routines::kLu, {}, cubic_work(a, 1.0 / 3)}, {a},
                   {{a.dtype(), a.sizes()}, {DType::I64, joined(batch_of(a), {std::min(a.size(-2), a.size(-1))})}});
  return {results[0], results[1]};
}

Val Lu::lower() const {
  return lower_triangle(first_columns(factors, swaps.size(-1)), -1) +
         identity_matrix(factors, factors.size(-2), swaps.size(-1));
}

Val Lu::upper() const { return upper_triangle(first_rows(factors, swaps.size(-1))); }

Val Lu::order() const {
  const Dims sizes = with_size(swaps.sizes(), swaps.rank() - 1, factors.size(-2));
  if (swaps.count() == 0) return expand(iota(swaps.program(), factors.size(-2)), sizes);
  return emit_routine({routines::kSwapsToOrder}, {swaps}, {{DType::I64, sizes}})[0];
}

Val Lu::pivoted(Val b) const {
  b = with_batch(b, batch_of(factors));
  return take_along(b, b.rank() - 2, as_column(order()));
}

Val Lu::unpivoted(Val b) const {
  b = with_batch(b, batch_of(factors));
  return unsorted(b, b.rank() - 2, expand(as_column(order()), b.sizes()));
}

Val Lu::solve(Val b, bool is_transposed) const {
  if (!is_transposed) return solve_upper(factors, solve_lower(factors, pivoted(b), true));
  return unpivoted(solve_upper(transposed(factors), solve_lower(transposed(factors), b), true));
}

// All at once: b - V y, where each y takes off what the reflections before it have done.
Val reflected(Val vectors, Val factors, Val b, bool is_transposed) {
  const Val v = Lu{vectors, factors}.lower();
  const Val overlaps = matrix_product(transposed(v), v) * as_column(factors);
  const Val pulls = matrix_product(transposed(v), b) * as_column(factors);
  return b - matrix_product(v, (is_transposed ? solve_lower : solve_upper)(overlaps, pulls, true));
}

Spectral Spectral::eigh(Val a) {
  const Vals results = emit_routine({routines::kEigh, {}, cubic_work(a, 4)}, {a},
                                    {{a.dtype(), part(a.sizes(), 0, a.rank() - 1)}, {a.dtype(), a.sizes()}});
  return {results[0], results[1], results[1]};
}

Spectral Spectral::svd(Val a, bool is_full) {
  const int64_t count = std::min(a.size(-2), a.size(-1));
  const TensorType values{a.dtype(), joined(batch_of(a), {count})};
  const auto vectors = [&](int64_t size) {
    return TensorType{a.dtype(), joined(batch_of(a), {size, is_full ? size : count})};
  };
  if (a.count() == 0) {
    const auto any_basis = [&](int64_t size) {
      return with_batch(identity_matrix(a, size, is_full ? size : count), batch_of(a));
    };
    return {zeros(a, values.sizes), any_basis(a.size(-2)), any_basis(a.size(-1))};
  }
  const Vals results =
      emit_routine({routines::kSvd, {}, cubic_work(a, 8)}, {a}, {values, vectors(a.size(-2)), vectors(a.size(-1))});
  return {results[0], results[1], results[2]};
}

Val Spectral::rebuilt(Val diagonal) const { return matrix_product(left * as_row(diagonal), transposed(right)); }

}  // namespace weft::ops
