// Triangular solves, Cholesky, LU and QR. Each halves its matrix until the pieces are small, which leaves nearly all of
// the arithmetic to matrix products (Gustavson, 1997).
#include <Eigen/QR>
#include <cmath>

#include "core/error.h"
#include "devices/cpu/linear_algebra/routines.h"
#include "devices/cpu/linear_algebra/workspace.h"

namespace weft::cpu {
namespace {

template <class T>
struct Factoriser {
  static constexpr int64_t kLeaf = 16;

  KernelFactory make_kernel;
  const Threads& threads;

  static int64_t middle(int64_t size) { return round_up(size / 2, kLeaf); }

  void subtract_product(const MatrixView& a, const MatrixView& b, const MatrixView& c) const {
    multiply(make_kernel, a, b, c, Into::Subtract, threads);
  }

  // b = b / l', where both lie by columns. So each step is a long vector operation.
  void divide(const MatrixView& b, const MatrixView& l, bool is_unit) const {
    const int64_t size = l.rows;
    if (size <= kLeaf) {
      const int parts = parts_for(static_cast<double>(b.rows * size * size), threads.count());
      return threads.run(parts, [&](int part) {
        DenseMap<T> x = mapped<T>(b.row_block(share(b.rows, parts, part, kLeaf)));
        for (int64_t j = 0; j < size; ++j) {
          std::array<T, kLeaf> row{};
          for (int64_t k = 0; k <= j; ++k) row[k] = *static_cast<const T*>(l.at(j, k));
          x.col(j).noalias() -= x.leftCols(j) * Eigen::Map<Eigen::Vector<T, Eigen::Dynamic>>(row.data(), j);
          if (!is_unit) x.col(j) /= row[j];
        }
      });
    }
    const Range first{0, middle(size)};
    const Range rest{first.end, size};
    divide(b.column_block(first), l.block(first, first), is_unit);
    subtract_product(b.column_block(first), l.block(rest, first).transposed(), b.column_block(rest));
    divide(b.column_block(rest), l.block(rest, rest), is_unit);
  }

  // x, where l x = b.
  void solve(const MatrixView& l, const MatrixView& b, const MatrixView& x, bool is_unit) const {
    const Workspace<T> turned(b.transposed());
    divide(turned.view, l, is_unit);
    copy_matrix<T>(turned.view, x.transposed());
  }

  // Takes a a' from the lower half of c, and leaves what it likes above.
  void subtract_square(const MatrixView& a, const MatrixView& c) const {
    if (c.rows <= 8 * kLeaf) return subtract_product(a, a.transposed(), c);
    const Range first{0, middle(c.rows)};
    const Range rest{first.end, c.rows};
    subtract_square(a.row_block(first), c.block(first, first));
    subtract_product(a.row_block(rest), a.row_block(first).transposed(), c.block(rest, first));
    subtract_square(a.row_block(rest), c.block(rest, rest));
  }

  int64_t cholesky(const MatrixView& a) const {
    const int64_t size = a.rows;
    if (size <= 2 * kLeaf) {
      DenseMap<T> m = mapped<T>(a);
      for (int64_t j = 0; j < size; ++j) {
        auto column = m.col(j).tail(size - j);
        column.noalias() -= m.bottomLeftCorner(size - j, j) * m.row(j).head(j).transpose();
        if (!(m(j, j) > 0)) return j + 1;
        m(j, j) = std::sqrt(m(j, j));
        column.tail(size - j - 1) /= m(j, j);
      }
      return 0;
    }
    const Range first{0, middle(size)};
    const Range rest{first.end, size};
    if (const int64_t failed = cholesky(a.block(first, first))) return failed;
    divide(a.block(rest, first), a.block(first, first), false);
    subtract_square(a.block(rest, first), a.block(rest, rest));
    const int64_t failed = cholesky(a.block(rest, rest));
    return failed != 0 ? first.end + failed : 0;
  }

  static void swap_rows(const MatrixView& a, const int64_t* swaps, Range steps) {
    for (int64_t c = 0; c < a.columns; ++c) {
      T* const column = static_cast<T*>(a.at(0, c));
      for (int64_t i = steps.begin; i < steps.end; ++i) std::swap(column[i], column[swaps[i]]);
    }
  }

  // Factorises these columns, from their diagonal down.
  void lu(const MatrixView& a, Range columns, int64_t* swaps) const {
    const int64_t steps = std::min(columns.end, a.rows) - columns.begin;
    if (columns.size() <= kLeaf) {
      DenseMap<T> m = mapped<T>(a);
      for (int64_t j = columns.begin; j < columns.begin + steps; ++j) {
        const T* const column = &m(0, j);
        swaps[j] =
            std::max_element(column + j, column + a.rows, [](T x, T y) { return std::abs(x) < std::abs(y); }) - column;
        swap_rows(a.column_block(columns), swaps, {j, j + 1});
        const int64_t below = a.rows - j - 1;
        const int64_t beside = columns.end - j - 1;
        if (m(j, j) != 0) m.col(j).tail(below) /= m(j, j);
        m.block(j + 1, j + 1, below, beside).noalias() -= m.col(j).tail(below) * m.row(j).segment(j + 1, beside);
      }
      return;
    }
    const Range first{columns.begin, columns.begin + (steps < columns.size() ? steps : middle(steps))};
    const Range rest{first.end, columns.end};
    const Range below{first.end, a.rows};
    lu(a, first, swaps);
    swap_rows(a.column_block(rest), swaps, first);
    solve(a.block(first, first), a.block(first, rest), a.block(first, rest), true);
    if (below.size() == 0) return;
    subtract_product(a.block(below, first), a.block(first, rest), a.block(below, rest));
    lu(a, rest, swaps);
    swap_rows(a.column_block(first), swaps, {rest.begin, std::min(rest.end, a.rows)});
  }

  // b = Q' b, as in ops/builder/matrices.cpp.
  void reflect(const MatrixView& vectors, const T* factors, const MatrixView& b) const {
    const int64_t count = vectors.columns;
    const Workspace<T> v(vectors), overlaps(b.dtype, count, count), pulls(b.dtype, b.columns, count);
    mapped<T>(v.view).topRows(count).template triangularView<Eigen::Upper>() = Dense<T>::Identity(count, count);
    multiply(make_kernel, v.view.transposed(), v.view, overlaps.view, Into::Set, threads);
    multiply(make_kernel, b.transposed(), v.view, pulls.view, Into::Set, threads);
    const Eigen::Map<const Eigen::Array<T, Eigen::Dynamic, 1>> scales(factors, count);
    mapped<T>(overlaps.view).array().colwise() *= scales;
    mapped<T>(pulls.view).array().rowwise() *= scales.transpose();
    divide(pulls.view, overlaps.view, true);
    subtract_product(v.view, pulls.view.transposed(), b);
  }

  void qr(const MatrixView& a, T* factors) const {
    constexpr int64_t kWidestPanel = 128;
    const int64_t steps = std::min(a.rows, a.columns);
    if (a.columns <= kLeaf || a.rows <= kLeaf) {
      DenseMap<T> m = mapped<T>(a);
      const Eigen::HouseholderQR<Eigen::Ref<Dense<T>>> in_place(m);
      std::copy_n(in_place.hCoeffs().data(), steps, factors);
      return;
    }
    const Range first{0, std::min(middle(steps), kWidestPanel)};
    const Range rest{first.end, a.columns};
    qr(a.column_block(first), factors);
    reflect(a.column_block(first), factors, a.column_block(rest));
    qr(a.block({first.end, a.rows}, rest), factors + first.end);
  }
};

}  // namespace

void run_solve_lower(const RoutineCall& call) {
  for_each_matrix(call, [&]<class T>(T, int64_t entry, const Threads& threads) {
    Factoriser<T>{call.make_kernel, threads}.solve(MatrixView::of(call.in[0], entry), MatrixView::of(call.in[1], entry),
                                                   MatrixView::of(call.out[0], entry), call.option(0) != 0);
  });
}

void run_cholesky(const RoutineCall& call) {
  for_each_matrix(call, [&]<class T>(T, int64_t entry, const Threads& threads) {
    const Workspace<T> a(MatrixView::of(call.in[0], entry));
    const int64_t failed = Factoriser<T>{call.make_kernel, threads}.cholesky(a.view);
    mapped<T>(a.view).template triangularView<Eigen::StrictlyUpper>().setZero();
    copy_matrix<T>(a.view, MatrixView::of(call.out[0], entry));
    if (void* const info = batch_entry(call.out[1], call.out[1].sizes().size(), entry))
      *static_cast<int32_t*>(info) = static_cast<int32_t>(failed);
  });
}

void run_lu(const RoutineCall& call) {
  for_each_matrix(call, [&]<class T>(T, int64_t entry, const Threads& threads) {
    const Workspace<T> a(MatrixView::of(call.in[0], entry));
    const Workspace<int64_t> swaps(DType::I64, call.out[1].sizes().back(), 1);
    Factoriser<T>{call.make_kernel, threads}.lu(a.view, {0, a.view.columns}, static_cast<int64_t*>(swaps.view.data));
    copy_matrix<T>(a.view, MatrixView::of(call.out[0], entry));
    copy_matrix<int64_t>(swaps.view, column_of(call.out[1], entry));
  });
}

void run_swaps_to_order(const RoutineCall& call) {
  for (int64_t entry = 0, count = element_count(call.in[0].sizes()) / call.in[0].sizes().back(); entry < count;
       ++entry) {
    const MatrixView swaps = column_of(call.in[0], entry);
    const MatrixView order = column_of(call.out[0], entry);
    const auto at = [](const MatrixView& column, int64_t row) -> int64_t& {
      return *static_cast<int64_t*>(column.at(row, 0));
    };
    for (int64_t i = 0; i < order.rows; ++i) at(order, i) = i;
    for (int64_t i = 0; i < swaps.rows; ++i) {
      check(at(swaps, i) >= 0 && at(swaps, i) < order.rows, "got the pivot ", at(swaps, i) + 1, ", expected 1 to ",
            order.rows);
      std::swap(at(order, i), at(order, at(swaps, i)));
    }
  }
}

void run_reflect(const RoutineCall& call) {
  for_each_matrix(call, [&]<class T>(T, int64_t entry, const Threads& threads) {
    const Workspace<T> a(MatrixView::of(call.in[0], entry));
    const Workspace<T> factors(a.view.dtype, call.out[1].sizes().back(), 1);
    // Eigen squares the elements as they are, so each column is brought near 1 by a power of two. Only R has its scale.
    DenseMap<T> m = mapped<T>(a.view);
    const Scratch<T> scales(m.cols());
    for (int64_t c = 0; c < m.cols(); ++c) {
      const T largest = m.col(c).cwiseAbs().maxCoeff();
      scales[c] = std::isnormal(largest) ? std::ldexp(T{1}, std::ilogb(largest)) : 1;
      m.col(c) /= scales[c];
    }
    Factoriser<T>{call.make_kernel, threads}.qr(a.view, static_cast<T*>(factors.view.data));
    for (int64_t c = 0; c < m.cols(); ++c) m.col(c).head(std::min<int64_t>(c + 1, m.rows())) *= scales[c];
    copy_matrix<T>(a.view, MatrixView::of(call.out[0], entry));
    copy_matrix<T>(factors.view, column_of(call.out[1], entry));
  });
}

}  // namespace weft::cpu
