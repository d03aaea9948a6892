// Eigenvalues and singular values, by Eigen.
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
    const bool is_full = u.columns != v.columns;
    const Eigen::BDCSVD<Dense<T>> solver(
        a, is_full ? Eigen::ComputeFullU | Eigen::ComputeFullV : Eigen::ComputeThinU | Eigen::ComputeThinV);
    give<T>(solver.singularValues(), column_of(call.out[0], entry));
    give<T>(solver.matrixU(), u);
    give<T>(solver.matrixV(), v);
  });
}

}  // namespace weft::cpu
