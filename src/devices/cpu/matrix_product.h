// The tuned matrix product, for routines whose matrices are known only as they run.
#pragma once

#include "devices/cpu/routine.h"

namespace weft::cpu {

struct MatrixView {
  void* data;
  DType dtype;
  int64_t rows, columns;
  int64_t row_stride, column_stride;

  // The last two axes of entry `index` of the batch.
  static MatrixView of(const Tensor& tensor, int64_t index = 0);

  void* at(int64_t row, int64_t column) const {
    return static_cast<char*>(data) + (row * row_stride + column * column_stride) * size_of(dtype);
  }
  MatrixView block(Range down, Range across) const {
    return {at(down.begin, across.begin), dtype, down.size(), across.size(), row_stride, column_stride};
  }
  MatrixView row_block(Range down) const { return block(down, {0, columns}); }
  MatrixView column_block(Range across) const { return block({0, rows}, across); }
  MatrixView transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
};

enum class Into : uint8_t { Set, Subtract };

// c = a b, or c -= a b. `c` has the compute type and shares no element with the others. Any of them may be empty.
void multiply(KernelFactory make_kernel, MatrixView a, MatrixView b, MatrixView c, Into how, const Threads& threads);

// Products of many matrices like `a` with one b, which is packed once.
class RepeatedProduct {
 public:
  RepeatedProduct(KernelFactory make_kernel, const MatrixView& a, const MatrixView& b, int threads_each,
                  const Threads& packers);
  // Reads only the first `rows` of a. The rest of c becomes zero.
  void run(void* a, int64_t rows, const MatrixView& c, const Threads& threads) const;

 private:
  std::unique_ptr<Kernel> kernel_;
  void* b_;
  Storage packed_;
};

}  // namespace weft::cpu
