// Eigenvalues and singular values, by Eigen.
#include <bit>
#include <optional>
#include <stdexcept>

// On some rank-deficient matrices Eigen 3.4.0's divide and conquer reads before the start of an array.
#define eigen_assert(holds) ((holds) ? void() : throw std::out_of_range("Eigen: " #holds))

#include <Eigen/Eigenvalues>
#include <Eigen/SVD>

#include "devices/cpu/linear_algebra/routines.h"
#include "devices/cpu/linear_algebra/workspace.h"
#include "ops/rules.h"

namespace weft::cpu {
namespace {

void expect_solved(bool is_solved) {
  if (!is_solved) fail_rule(static_cast<int64_t>(Rule::Factorised));
}

template <class T>
Dense<T> dense_copy(const MatrixView& from) {
  Dense<T> a(from.rows, from.columns);
  copy_matrix<T>(from, view_of(a));
  return a;
}

template <class T>
void give(Dense<T> result, const MatrixView& to) {
  copy_matrix<T>(view_of(result), to);
}

// Eigen does not notice when its divide and conquer fails. So the values' squares must sum to the matrix's, and on a
// vector of mixed signs the bases must be orthogonal and rebuild the matrix.
template <class T>
bool is_sound(const Eigen::BDCSVD<Dense<T>>& solver, const Dense<T>& a) {
  using Vector = Eigen::Matrix<T, Eigen::Dynamic, 1>;
  const Vector& values = solver.singularValues();
  const T size = a.reshaped().stableNorm();
  const T allowed = 16 * std::sqrt(static_cast<T>(a.rows() + a.cols())) * std::numeric_limits<T>::epsilon();
  if (!(std::abs(values.stableNorm() - size) <= allowed * size)) return false;
  if (!solver.computeU()) return true;
  const auto u = solver.matrixU().leftCols(values.size());
  const auto v = solver.matrixV().leftCols(values.size());
  const Vector probe = Vector::NullaryExpr(values.size(), [](Eigen::Index i) {
    return std::popcount(static_cast<uint64_t>(i) * 0x9e3779b97f4a7c15) % 2 == 0 ? T{1} : T{-1};
  });
  const auto is_within = [](const Vector& error, T bound) { return (error.array().abs() <= bound).all(); };
  return is_within(u.transpose() * (u * probe) - probe, allowed) &&
         is_within(v.transpose() * (v * probe) - probe, allowed) &&
         is_within(a * (v * probe) - u * values.cwiseProduct(probe), allowed * size);
}

template <class T>
std::optional<Eigen::BDCSVD<Dense<T>>> divide_and_conquer(const Dense<T>& a, int options) {
  try {
    Eigen::BDCSVD<Dense<T>> solver(a, options);
    return is_sound(solver, a) ? std::optional(std::move(solver)) : std::nullopt;
  } catch (const std::out_of_range&) {
    return std::nullopt;
  }
}

}  // namespace

void run_eigh(const RoutineCall& call) {
  for_each_matrix(call, [&]<class T>(T, int64_t entry, const Threads& /*threads*/) {
    const bool wants_vectors = call.out[1].data != nullptr;
    const Dense<T> a = dense_copy<T>(MatrixView::of(call.in[0], entry)).template triangularView<Eigen::Lower>();
    expect_solved(a.allFinite());
    const Eigen::SelfAdjointEigenSolver<Dense<T>> solver(
        a, wants_vectors ? Eigen::ComputeEigenvectors : Eigen::EigenvaluesOnly);
    expect_solved(solver.info() == Eigen::Success);
    give<T>(solver.eigenvalues(), column_of(call.out[0], entry));
    if (wants_vectors) give<T>(solver.eigenvectors(), MatrixView::of(call.out[1], entry));
  });
}

void run_svd(const RoutineCall& call) {
  for_each_matrix(call, [&]<class T>(T, int64_t entry, const Threads& /*threads*/) {
    const Dense<T> a = dense_copy<T>(MatrixView::of(call.in[0], entry));
    expect_solved(a.allFinite());
    const MatrixView u = MatrixView::of(call.out[1], entry);
    const MatrixView v = MatrixView::of(call.out[2], entry);
    const bool wants_vectors = call.out[1].data != nullptr || call.out[2].data != nullptr;
    const int vectors =
        u.columns != v.columns ? Eigen::ComputeFullU | Eigen::ComputeFullV : Eigen::ComputeThinU | Eigen::ComputeThinV;
    const int options = wants_vectors ? vectors : 0;
    const auto give_all = [&](const auto& solver) {
      give<T>(solver.singularValues().template cast<T>(), column_of(call.out[0], entry));
      if (call.out[1].data != nullptr) give<T>(solver.matrixU().template cast<T>(), u);
      if (call.out[2].data != nullptr) give<T>(solver.matrixV().template cast<T>(), v);
    };
    if (const auto quick = divide_and_conquer(a, options)) return give_all(*quick);
    // Jacobi's method is sure, but tens of times slower.
    const Dense<double>& wide = a.template cast<double>();
    const auto again = std::is_same_v<T, double> ? std::nullopt : divide_and_conquer(wide, options);
    again ? give_all(*again) : give_all(Eigen::JacobiSVD<Dense<double>>(wide, options));
  });
}

}  // namespace weft::cpu
