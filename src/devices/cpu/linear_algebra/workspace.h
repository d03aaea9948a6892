// One matrix of a batch, copied to lie column by column as Eigen and LAPACK have it.
#pragma once

#include <Eigen/Core>

#include "devices/cpu/matrix_product.h"

namespace weft::cpu {

template <class T>
using Dense = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic>;
template <class T>
using DenseMap = Eigen::Map<Dense<T>, 0, Eigen::OuterStride<>>;

// It must have a row stride of 1.
template <class T>
DenseMap<T> mapped(const MatrixView& m) {
  return {static_cast<T*>(m.data), m.rows, m.columns, Eigen::OuterStride<>(m.column_stride)};
}

template <class T>
MatrixView view_of(Dense<T>& m) {
  return {m.data(), std::is_same_v<T, float> ? DType::F32 : DType::F64, m.rows(), m.cols(), 1, m.rows()};
}

// In tiles, since one side may run across memory. A target without data is not wanted.
template <class T>
void copy_matrix(const MatrixView& from, const MatrixView& to) {
  constexpr int64_t kTile = 16;
  for (int64_t top = 0; top < from.rows && to.data != nullptr; top += kTile) {
    for (int64_t c = 0; c < from.columns; ++c) {
      const T* const source = static_cast<const T*>(from.data) + c * from.column_stride;
      T* const target = static_cast<T*>(to.data) + c * to.column_stride;
      for (int64_t r = top; r < std::min(from.rows, top + kTile); ++r)
        target[r * to.row_stride] = source[r * from.row_stride];
    }
  }
}

// Entry `index` of a batch of vectors, as a column.
inline MatrixView column_of(const Tensor& tensor, int64_t index) {
  return {batch_entry(tensor, tensor.sizes().size() - 1, index),
          tensor.dtype,
          tensor.sizes().back(),
          1,
          tensor.strides().back(),
          0};
}

template <class T>
class Workspace {
 public:
  Workspace(DType dtype, int64_t rows, int64_t columns)
      : memory_(pitch_for(rows) * columns), view{memory_.get(), dtype, rows, columns, 1, pitch_for(rows)} {}
  explicit Workspace(const MatrixView& from) : Workspace(from.dtype, from.rows, from.columns) {
    copy_matrix<T>(from, view);
  }

 private:
  // Columns a power of two apart would share a few sets of the cache.
  static int64_t pitch_for(int64_t rows) { return rows % 128 == 0 ? rows + 16 : rows; }

  Scratch<T> memory_;

 public:
  MatrixView view;
};

// Calls work(T{}, an entry of the batch, the threads that it may use) for each matrix of the first input.
void for_each_matrix(const RoutineCall& call, const auto& work) {
  const Dims& sizes = call.in[0].sizes();
  const int64_t count = element_count(sizes) / sizes.back() / sizes.end()[-2];
  const auto run = [&](Range entries, const Threads& threads) {
    for (int64_t i = entries.begin; i < entries.end; ++i)
      call.in[0].dtype == DType::F32 ? work(float{}, i, threads) : work(double{}, i, threads);
  };
  if (count == 1) return run({0, 1}, call.threads);
  call.share_out(count, 1024 + 4 * std::get<prim::Routine>(call.primitive).work / static_cast<double>(count),
                 [&](Range own) { run(own, calling_thread()); });
}

}  // namespace weft::cpu
