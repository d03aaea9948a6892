// How to draw the arguments of linear algebra, of Fourier transforms and of the ops on the parts of complex numbers.
// Matrices are well conditioned, and their eigenvalues lie apart.
#include "ops/builder/views.h"
#include "ops/op_sample.h"

namespace weft::test::op_matrix_signatures {
namespace {

using ops::joined;

class Matrices {
 public:
  explicit Matrices(Sample& sample)
      : s(sample),
        side(s.rng.pick({1, 2, 3, 5, 19, 37})),
        batch(s.integers(s.rng.integer(0, side < 9 ? 2 : 0), 1, 3)) {}

  NodeRef any(int64_t rows, int64_t columns) const { return s.tensor(joined(batch, {rows, columns})); }
  NodeRef near_diagonal(int64_t rows, int64_t columns) const {
    const NodeRef steps = s.graph.op("linspace", {1, 3, columns, s.dtype});
    const NodeRef diagonal = s.graph.op("mul.Tensor", {s.graph.op("eye.m", {rows, columns, s.dtype}), steps});
    return s.graph.op("add.Tensor", {diagonal, any(rows, columns), 0.3 / static_cast<double>(rows + columns)});
  }
  NodeRef square() const { return near_diagonal(side, side); }
  NodeRef tall() const { return near_diagonal(side + s.rng.integer(0, 3), side); }
  NodeRef oblong() const { return s.flag() ? tall() : near_diagonal(side, side + 2); }
  // Rows in the wrong order, so that pivoting has work to do.
  NodeRef flipped(NodeRef a) const { return s.graph.op("flip", {a, Dims{-2}}); }
  NodeRef symmetric() const {
    const NodeRef a = square();
    return s.graph.op("add.Tensor", {a, s.graph.op("transpose.int", {a, -1, -2}), 1});
  }
  NodeRef other_side(bool is_left) const { return is_left ? any(side, 2) : any(2, side); }
  Arguments factors(const std::string& op, NodeRef a) const {
    const NodeRef results = op == "geqrf" ? s.graph.op(op, {a}) : s.graph.op(op, {a, true, false});
    return {s.item(results, 0), s.item(results, 1)};
  }

  Sample& s;
  int64_t side;
  Dims batch;
};

Signature on_matrices(std::string_view names, Arguments (*draw)(const Matrices&, bool flag)) {
  return {names, [draw](Sample& s) { return draw(Matrices(s), s.flag()); }};
}

NodeRef complex_tensor(Sample& s, const Dims& sizes) {
  return s.graph.op("complex", {s.tensor(sizes, real_type(s.dtype)), s.tensor(sizes, real_type(s.dtype))});
}

Arguments transform(Sample& s) {
  Dims sizes = s.integers(s.rng.integer(1, 3), 1, 5);
  const Dims axes = ops::part(s.rng.permutation(sizes.size()), 0, s.rng.integer(1, std::ssize(sizes)));
  const auto length = s.rng.pick<int64_t>({1, 2, 6, 7, 16, 30, 45, 67, 98, 134, 256});
  sizes[axes.back()] = s.name_has("c2r") ? length / 2 + 1 : length;
  // The results of the other normalizations grow with the length, and so do their errors.
  const int64_t normalization = length > 16 ? s.rng.integer(1, 2) : s.rng.integer(0, 2);
  return {s.name_has("r2c") ? s.tensor(sizes) : complex_tensor(s, sizes), axes, normalization,
          s.name_has("c2r") ? Argument(length) : Argument(s.flag())};
}

}  // namespace

std::vector<Signature> all() {
  using M = const Matrices&;
  return {
      {"_fft_*", transform},
      {"complex polar",
       [](Sample& s) {
         return Arguments{s.tensor(s.sizes), s.tensor(s.sizes)};
       }},
      {"_conj *conj_physical _neg_view view_as_real", [](Sample& s) { return Arguments{complex_tensor(s, s.sizes)}; }},
      {"view_as_complex", [](Sample& s) { return Arguments{s.tensor(joined(s.sizes, {2}))}; }},
      {"weft.complex_number",
       [](Sample& s) {
         return Arguments{s.number(), s.number()};
       }},
      on_matrices("linalg_lu linalg_lu_factor_ex",
                  [](M m, bool) {
                    return Arguments{m.flipped(m.oblong()), true};
                  }),
      on_matrices("lu_unpack",
                  [](M m, bool flag) {
                    return m.factors("linalg_lu_factor_ex", m.flipped(m.oblong())) + Arguments{true, flag};
                  }),
      on_matrices("linalg_lu_solve",
                  [](M m, bool flag) {
                    return m.factors("linalg_lu_factor_ex", m.flipped(m.square())) +
                           Arguments{m.other_side(flag), flag, m.s.flag()};
                  }),
      on_matrices("_linalg_solve_ex",
                  [](M m, bool flag) {
                    return Arguments{m.flipped(m.square()),
                                     flag && m.s.flag() ? m.s.tensor({m.side}) : m.other_side(flag), flag};
                  }),
      on_matrices("linalg_inv_ex _linalg_det _linalg_slogdet",
                  [](M m, bool flag) {
                    return Arguments{m.flipped(m.square()), flag};
                  }),
      on_matrices("linalg_cholesky_ex linalg_matrix_sqrth",
                  [](M m, bool flag) {
                    return Arguments{m.symmetric(), flag};
                  }),
      on_matrices("*cholesky_solve*",
                  [](M m, bool flag) {
                    return Arguments{m.other_side(true), m.square(), flag};
                  }),
      on_matrices("cholesky_inverse geqrf",
                  [](M m, bool flag) {
                    return Arguments{m.square(), flag};
                  }),
      on_matrices("linalg_solve_triangular",
                  [](M m, bool flag) {
                    return Arguments{m.square(), m.other_side(flag), m.s.flag(), flag, m.s.flag()};
                  }),
      on_matrices("triangular_solve",
                  [](M m, bool flag) {
                    return Arguments{m.other_side(true), m.square(), flag, m.s.flag(), m.s.flag()};
                  }),
      on_matrices("linalg_householder_product ormqr",
                  [](M m, bool flag) {
                    return Arguments{m.square(), m.s.tensor(joined(m.batch, {m.s.rng.integer(1, m.side)})),
                                     m.other_side(flag), flag, m.s.flag()};
                  }),
      on_matrices("linalg_qr",
                  [](M m, bool) {
                    return Arguments{m.oblong(), "reduced"};
                  }),
      on_matrices("_linalg_eigh",
                  [](M m, bool flag) {
                    return Arguments{m.symmetric(), flag ? "L" : "U", m.s.flag()};
                  }),
      on_matrices("_linalg_svd",
                  [](M m, bool flag) {
                    return Arguments{m.oblong(), false, flag};
                  }),
      on_matrices("linalg_pinv*",
                  [](M m, bool flag) {
                    return Arguments{flag ? m.symmetric() : m.oblong(), {}, {}, flag};
                  }),
      on_matrices("linalg_polar", [](M m, bool) { return Arguments{m.tall()}; }),
  };
}

}  // namespace weft::test::op_matrix_signatures
