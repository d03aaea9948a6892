// Factorisations and solves of real matrices. Pivots count from 1, and `info` is LAPACK's: 0, or where it went wrong.
#include "graph/routines.h"
#include "ops/aten/families.h"
#include "ops/builder/matrices.h"
#include "ops/builder/require.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

Val matrices(const Call& c, Name name = "self") {
  const Val a = expect_rank(c.tensor(name), "matrix", 2, INT64_MAX);
  check(a.dtype() == DType::F32 || a.dtype() == DType::F64, "got ", a, ", expected float32 or float64");
  return a;
}

Val squares(const Call& c, Name name = "self") {
  const Val a = matrices(c, name);
  check(a.size(-2) == a.size(-1), "got ", a, ", expected square matrices");
  return a;
}

Val transposed_if(bool is_wanted, Val a) { return is_wanted ? transposed(a) : a; }

// The other side of an equation in a. If a is to its right, it comes transposed.
Val right_side(Val b, Val a, bool is_left = true) {
  expect_dtype(expect_rank(b, "right-hand side", 2, INT64_MAX), "right-hand side", a.dtype());
  check(b.size(is_left ? -2 : -1) == a.size(-2), "got ", a, " and ", b, ", expected sizes that fit the equation");
  return transposed_if(!is_left, b);
}

Val not_asked_for(Val like) { return zeros(like, {0}); }

Val checked(const Call& c, Val result, Val info) {
  return c.flag("check_errors", false) ? require(result, eq(info, 0), Rule::Factorised) : result;
}

Val pivots_of(const Lu& lu) { return cast(lu.swaps + 1, DType::I32); }

Val first_zero_pivot(const Lu& lu) {
  const Val diagonal = diagonal_of(lu.factors);
  const int64_t axis = diagonal.rank() - 1;
  if (diagonal.count() == 0) return full(diagonal.program(), batch_of(lu.factors), 0, DType::I32);
  const Val first =
      reduce(Reduction::Min, where(eq(diagonal, 0), positions_along(diagonal, axis) + 1, INT32_MAX), {axis});
  return cast(drop_axes(where(eq(first, INT32_MAX), 0, first), {axis}), DType::I32);
}

Lu factorised(const Call& c) {
  check(c.flag("pivot"), "got pivot=False, expected True, since Weft always pivots");
  return Lu::of(matrices(c));
}

Lu given_factors(const Call& c, Val factors) {
  const Dims sizes = joined(batch_of(factors), {std::min(factors.size(-2), factors.size(-1))});
  return {factors,
          cast(expect_sizes(expect_dtype(c.tensor("pivots"), "pivots", DType::I32), "pivots", sizes), DType::I64) - 1};
}

Val permutation_matrix(const Lu& lu) {
  return cast(eq(as_row(lu.order()), as_column(iota(lu.factors.program(), lu.factors.size(-2)))), lu.factors.dtype());
}

Vals lu_unpack(const Call& c) {
  const Val a = matrices(c);
  const Lu lu{a, diagonal_of(a)};
  return {c.flag("unpack_pivots") ? permutation_matrix(given_factors(c, a)) : not_asked_for(a),
          c.flag("unpack_data") ? lu.lower() : not_asked_for(a), c.flag("unpack_data") ? lu.upper() : not_asked_for(a)};
}

Val lu_solve(const Call& c) {
  const bool is_left = c.flag("left");
  const Val b = right_side(c.tensor("B"), squares(c), is_left);
  return transposed_if(!is_left, given_factors(c, c.self()).solve(b, c.flag("adjoint") == is_left));
}

bool is_vector_side(Val a, Val b) { return b.rank() == 1 || b.sizes() == part(a.sizes(), 0, a.rank() - 1); }

Vals solve(const Call& c) {
  const Val a = squares(c);
  const Val b = c.tensor("B");
  const bool is_left = c.flag("left");
  const bool is_vector = is_vector_side(a, b);
  check(is_left || !is_vector, "got the vectors ", b, " with left=False, expected matrices");
  const Lu lu = Lu::of(a);
  const Val x = lu.solve(right_side(is_vector ? as_column(b) : b, a, is_left), !is_left);
  const Val info = first_zero_pivot(lu);
  return {checked(c, is_vector ? pick(x, x.rank() - 1, 0) : transposed_if(!is_left, x), info), lu.factors,
          pivots_of(lu), info};
}

Vals solve_rule(const Forward& f) {
  const bool is_left = f.flag("left");
  const bool is_vector = is_vector_side(f.self(), f.tensor("B"));
  const auto as_matrix = [&](Val x) { return is_vector ? as_column(x) : transposed_if(!is_left, x); };
  const Val db = Lu::of(f.self()).solve(as_matrix(f.g), is_left);
  return {transposed_if(!is_left, -matrix_product(db, transposed(as_matrix(f.y)))),
          is_vector ? pick(db, db.rank() - 1, 0) : transposed_if(!is_left, db)};
}

Vals inverse(const Call& c) {
  const Val a = squares(c);
  const Lu lu = Lu::of(a);
  const Val info = first_zero_pivot(lu);
  return {checked(c, lu.solve(identity_matrix(a, a.size(-1), a.size(-1))), info), info};
}

Vals inverse_rule(const Forward& f) { return {-matrix_product(transposed(f.y), matrix_product(f.g, transposed(f.y)))}; }

// PyTorch's gradient expects the factors of the transpose if the matrices were contiguous. A front end says so.
struct Determinant {
  explicit Determinant(const Call& c)
      : lu(Lu::of(transposed_if(c.flag("of_transpose", false), squares(c)))),
        axis(lu.swaps.rank() - 1),
        diagonal(diagonal_of(lu.factors) * where(eq(lu.swaps, positions_along(lu.swaps, axis)), 1, -1)) {}

  Val over_diagonal(Reduction kind, Val x) const { return drop_axes(reduce(kind, x, {axis}), {axis}); }

  Lu lu;
  int64_t axis;
  Val diagonal;  // with the sign of each swap
};

Vals determinant(const Call& c) {
  const Determinant d(c);
  return {d.over_diagonal(Reduction::Product, d.diagonal), d.lu.factors, pivots_of(d.lu)};
}

// The cofactors. A pivot of zero is taken as tiny, which gives them for a singular matrix too.
Vals determinant_rule(const Forward& f) {
  const Val a = f.self();
  const Determinant d(f);
  const Val tiny = where(eq(d.diagonal, 0), 1 / static_cast<double>(largest_integer(a.dtype())), zeros(a, {}));
  const Val identity = identity_matrix(a, a.size(-1), a.size(-1));
  const Val signs = where(eq(d.lu.swaps, positions_along(d.lu.swaps, d.axis)), tiny, -tiny);
  const Val scale = f.g * d.over_diagonal(Reduction::Product, d.diagonal + signs);
  const Lu nearby{d.lu.factors + identity * as_row(tiny), d.lu.swaps};
  return {nearby.solve(identity * as_column(as_column(scale)), !f.flag("of_transpose", false))};
}

Vals log_determinant(const Call& c) {
  const Determinant d(c);
  const Val signs = where(eq(d.diagonal, d.diagonal), apply("sign", {d.diagonal}), 0);
  return {d.over_diagonal(Reduction::Product, signs), d.over_diagonal(Reduction::Sum, log(abs(d.diagonal))),
          d.lu.factors, pivots_of(d.lu)};
}

Vals cholesky(const Call& c) {
  const Val a = transposed_if(c.flag("upper"), squares(c));
  const double work = static_cast<double>(a.count()) * static_cast<double>(a.size(-1)) / 6;
  const Vals results = a.count() == 0 ? Vals{a, full(c.program(), batch_of(a), 0, DType::I32)}
                                      : emit_routine({routines::kCholesky, {}, work}, {a},
                                                     {{a.dtype(), a.sizes()}, {DType::I32, batch_of(a)}});
  return {checked(c, transposed_if(c.flag("upper"), results[0]), results[1]), results[1]};
}

Val solve_by_cholesky(const Call& c, Val factor, Val b) {
  const Val lower = transposed_if(c.flag("upper"), factor);
  return solve_upper(transposed(lower), solve_lower(lower, b));
}

Val cholesky_inverse(const Call& c) {
  const Val a = squares(c);
  return solve_by_cholesky(c, require(a, ne(diagonal_of(a), 0), Rule::Factorised),
                           identity_matrix(a, a.size(-1), a.size(-1)));
}

Val solve_triangular(const Call& c, Val a, Val b, bool is_transposed) {
  return (c.flag("upper") != is_transposed ? solve_upper : solve_lower)(transposed_if(is_transposed, a), b,
                                                                        c.flag("unitriangular"));
}

Vals reflections_of(Val a) {
  const int64_t count = std::min(a.size(-2), a.size(-1));
  return emit_routine({routines::kReflect, {}, static_cast<double>(a.count()) * static_cast<double>(count)}, {a},
                      {{a.dtype(), a.sizes()}, {a.dtype(), joined(batch_of(a), {count})}});
}

Val reflection_factors(const Call& c, Val vectors) {
  const Val tau = expect_rank(expect_dtype(c.tensor("tau"), "factors", vectors.dtype()), "factors", vectors.rank() - 1);
  check(part(tau.sizes(), 0, tau.rank() - 1) == batch_of(vectors) &&
            tau.size(-1) <= std::min(vectors.size(-2), vectors.size(-1)),
        "got the factors ", tau, ", expected the batch of ", vectors, " and at most one for each of its reflections");
  return tau;
}

Val householder_product(const Call& c) {
  const Val a = matrices(c);
  check(a.size(-2) >= a.size(-1), "got ", a, ", expected no more columns than rows");
  return reflected(a, reflection_factors(c, a), identity_matrix(a, a.size(-2), a.size(-1)), false);
}

Val ormqr(const Call& c) {
  const Val a = matrices(c);
  const bool is_left = c.flag("from_left");
  const Val b = right_side(c.tensor("other"), a, is_left);
  check(batch_of(b) == batch_of(a), "got ", a, " and ", c.tensor("other"), ", expected the same batch");
  return transposed_if(!is_left, reflected(a, reflection_factors(c, a), b, c.flag("transpose") == is_left));
}

Vals qr(const Call& c) {
  const Val a = matrices(c);
  const std::string& mode = c.string("mode");
  check(mode == "reduced" || mode == "complete" || mode == "r", "got mode '", mode,
        "', expected 'reduced', 'complete' or 'r'");
  const Vals packed = reflections_of(a);
  const int64_t count = mode == "complete" ? a.size(-2) : packed[1].size(-1);
  return {
      mode == "r" ? not_asked_for(a) : reflected(packed[0], packed[1], identity_matrix(a, a.size(-2), count), false),
      upper_triangle(first_rows(packed[0], count))};
}

// The columns past the square part of a wide matrix are just Q times those of R.
Vals qr_rule(const Forward& f) {
  const auto [q, r] = std::pair{f.results[0], f.results[1]};
  const int64_t count = std::min(f.self().size(-2), f.self().size(-1));
  check(f.string("mode") != "r" && r.size(-2) == count, "got mode '", f.string("mode"),
        "', expected 'reduced' for a gradient");
  const auto rest = [&](Val x) { return narrow(x, x.rank() - 1, count, x.size(-1) - count); };
  const Val dr = f.tangents[1] ? f.tangents[1] : zeros(r, r.sizes());
  const Val dq = (f.g ? f.g : zeros(q, q.sizes())) + matrix_product(rest(f.self()), transposed(rest(dr)));
  const Val square = first_columns(r, count);
  const Val m = matrix_product(square, transposed(first_columns(dr, count))) - matrix_product(transposed(dq), q);
  const Val pulls = dq + matrix_product(q, lower_triangle(m) + transposed(lower_triangle(m, -1)));
  return {concatenate({transposed(solve_upper(square, transposed(pulls))), matrix_product(q, rest(dr))}, q.rank() - 1)};
}

Vals eigh(const Call& c) {
  const std::string& half = c.string("UPLO");
  check(half == "L" || half == "l" || half == "U" || half == "u", "got UPLO '", half, "', expected 'L' or 'U'");
  const Spectral s = Spectral::eigh(transposed_if(half == "U" || half == "u", squares(c)));
  return {s.values, c.flag("compute_v") ? s.left : not_asked_for(s.values)};
}

Vals svd(const Call& c) {
  check(!c.has("driver"), "got a driver, expected none: only cuSOLVER has them");
  const Spectral s = Spectral::svd(matrices(c), c.flag("full_matrices") && c.flag("compute_uv"));
  if (!c.flag("compute_uv")) return {not_asked_for(s.values), s.values, not_asked_for(s.values)};
  return {s.left, s.values, transposed(s.right)};
}

Val pseudoinverse(const Call& c) {
  const Val a = c.flag("hermitian") ? squares(c) : matrices(c);
  if (a.count() == 0) return transposed(a);
  const Spectral s = c.flag("hermitian") ? Spectral::eigh(a) : Spectral::svd(a);
  const auto tolerance = [&](Name name) {
    return as_column(cast(c.has(name) ? c.tensor(name) : zeros(a, {}), DType::F64));
  };
  const double usual =
      2 * static_cast<double>(std::max(a.size(-2), a.size(-1))) / static_cast<double>(largest_integer(a.dtype()));
  const Val relative = c.has("rtol") ? tolerance("rtol") : where(tolerance("atol") > 0, tolerance("rtol"), usual);
  const Val least = maximum(tolerance("atol"), relative * reduce(Reduction::Max, abs(s.values), {a.rank() - 2}));
  return transposed(s.rebuilt(where(abs(s.values) > least, 1 / s.values, 0)));
}

// Golub and Pereyra's, for a rank that stays as it is. Unlike that of the SVD, it bears equal singular values.
Vals pseudoinverse_rule(const Forward& f) {
  const auto times = matrix_product;
  const Val a = f.self();
  const Val p = transposed(f.y);
  const Val g = transposed(f.g);
  const Val left = times(g, times(f.y, p));
  const Val right = times(p, times(f.y, g));
  return {left - times(a, times(f.y, left)) + right - times(right, times(f.y, a)) - times(p, times(f.g, p))};
}

Val symmetric_part(Val a) { return (a + transposed(a)) * 0.5; }

Vals polar_decomposition(const Call& c) {
  const Val a = matrices(c);
  check(a.size(-2) >= a.size(-1), "got ", a, ", expected no more columns than rows");
  const Spectral s = Spectral::svd(a);
  return {matrix_product(s.left, transposed(s.right)),
          symmetric_part(Spectral{{}, s.right, s.right}.rebuilt(s.values))};
}

// x, where h x + x h = b, and h has these eigenvalues and vectors.
Val solve_sylvester(Val values, Val vectors, Val b) {
  const Val turned = matrix_product(transposed(vectors), matrix_product(b, vectors));
  return matrix_product(vectors, matrix_product(turned / (as_row(values) + as_column(values)), transposed(vectors)));
}

// H is the root of A' A, and U = A / H.
Vals polar_rule(const Forward& f) {
  const Spectral s = Spectral::svd(f.self());
  const Val direct =
      f.g ? matrix_product(f.g, Spectral{{}, s.right, s.right}.rebuilt(1 / s.values)) : zeros(f.y, f.y.sizes());
  const Val through_u = -matrix_product(transposed(f.y), direct);
  const Val dh = symmetric_part(f.tangents[1] ? f.tangents[1] + through_u : through_u);
  return {direct + matrix_product(f.self(), solve_sylvester(s.values, s.right, dh)) * 2};
}

Val root_of(Val values) { return sqrt(maximum(values, 0)); }

Vals square_root_rule(const Forward& f) {
  const Spectral s = Spectral::eigh(f.self());
  return {solve_sylvester(root_of(s.values), s.left, symmetric_part(f.g))};
}

}  // namespace

void add_linear_algebra(Registry& table) {
  const auto with = [](auto... more) { return Traits{ByColumns, Multiplying, OnlyOnCpu, more...}; };
  table.add("linalg_lu_factor_ex(self, pivot, check_errors)", with(), [](const Call& c) {
    const Lu lu = factorised(c);
    const Val info = first_zero_pivot(lu);
    return Vals{checked(c, lu.factors, info), pivots_of(lu), info};
  });
  table.add("linalg_lu(self, pivot)", with(Contiguous), [](const Call& c) {
    const Lu lu = factorised(c);
    return Vals{permutation_matrix(lu), lu.lower(), lu.upper()};
  });
  table.add("lu_unpack(self, pivots, unpack_data, unpack_pivots)", OnlyOnCpu, lu_unpack);
  table.add("linalg_lu_solve(self, pivots, B, left, adjoint)", with(), lu_solve);
  table.add("_linalg_solve_ex(self, B, left, check_errors)", with(Solved, solve_rule), solve);
  table.add("linalg_inv_ex(self, check_errors)", with(inverse_rule), inverse);
  table.add("_linalg_det(self, of_transpose)", with(determinant_rule), determinant);
  table.add("_linalg_slogdet(self, of_transpose)", with(), log_determinant);

  table.add("linalg_cholesky_ex(self, upper, check_errors)", with(), cholesky);
  table.add("cholesky_solve _cholesky_solve_helper(B, self, upper)", with(),
            [](const Call& c) { return solve_by_cholesky(c, c.self(), right_side(c.tensor("B"), squares(c))); });
  table.add("cholesky_inverse(self, upper)", with(), cholesky_inverse);
  table.add("linalg_solve_triangular(self, B, upper, left, unitriangular)", with(), [](const Call& c) {
    const bool is_left = c.flag("left");
    return transposed_if(!is_left,
                         solve_triangular(c, c.self(), right_side(c.tensor("B"), squares(c), is_left), !is_left));
  });
  table.add("triangular_solve(B, self, upper, transpose, unitriangular)", with(), [](const Call& c) {
    const Val x = solve_triangular(c, c.self(), right_side(c.tensor("B"), squares(c)), c.flag("transpose"));
    return Vals{x, with_batch(c.self(), batch_of(x))};
  });

  table.add("geqrf(self)", with(), [](const Call& c) { return reflections_of(matrices(c)); });
  table.add("linalg_householder_product(self, tau)", with(), householder_product);
  // Unlike the `left` of an equation, its side does not change the strides of the result.
  table.add("ormqr(self, tau, other, from_left, transpose)", with(), ormqr);
  table.add("linalg_qr(self, mode)", with(qr_rule, TakesAllTangents), qr);

  table.add("_linalg_eigh(self, UPLO, compute_v)", with(), eigh);
  table.add("_linalg_svd(self, full_matrices, compute_uv, driver)", with(), svd);
  table.add("linalg_pinv.atol_rtol_tensor(self, atol, rtol, hermitian)", with(Contiguous, pseudoinverse_rule),
            pseudoinverse);
  table.add("linalg_polar(self)", with(Contiguous, polar_rule, TakesAllTangents), polar_decomposition);
  table.add("linalg_matrix_sqrth(self)", with(Contiguous, square_root_rule), [](const Call& c) {
    const Spectral s = Spectral::eigh(squares(c));
    return symmetric_part(s.rebuilt(root_of(s.values)));
  });
}

}  // namespace weft::ops
