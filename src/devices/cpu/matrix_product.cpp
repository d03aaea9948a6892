#include "devices/cpu/matrix_product.h"

#include <Eigen/Core>

namespace weft::cpu {
namespace {

class MatrixSink final : public Sink {
 public:
  MatrixSink(const MatrixView& c, Into how) : c_(c), how_(how) {
    if (how == Into::Set && c.column_stride == 1) {
      destination = c.data;
      destination_stride = c.row_stride;
    }
  }

  void accept(int /*part*/, void* block, int64_t row_stride, Range rows, Range columns) override {
    const MatrixView to = c_.block(rows, columns);
    if (block == to.data) return;
    c_.dtype == DType::F32 ? store<float>(block, row_stride, to) : store<double>(block, row_stride, to);
  }

 private:
  template <class T>
  void store(const void* block, int64_t row_stride, const MatrixView& to) const {
    using Row = Eigen::Matrix<T, 1, Eigen::Dynamic>;
    for (int64_t r = 0; r < to.rows; ++r) {
      const Eigen::Map<const Row> from(static_cast<const T*>(block) + r * row_stride, to.columns);
      const auto write = [&](auto row) { how_ == Into::Set ? row = from : row -= from; };
      T* const first = static_cast<T*>(to.at(r, 0));
      to.column_stride == 1
          ? write(Eigen::Map<Row>(first, to.columns))
          : write(Eigen::Map<Row, 0, Eigen::InnerStride<>>(first, to.columns, Eigen::InnerStride<>(to.column_stride)));
    }
  }

  MatrixView c_;
  Into how_;
};

OperandSpec spec_of(const MatrixView& m) {
  return {m.dtype, Access::of({{m.rows, m.columns}, {m.row_stride, m.column_stride}})};
}

KernelRequest product_request(const MatrixView& a, const MatrixView& b, int threads) {
  return {prim::MatMul{},
          {spec_of(a), spec_of(b)},
          {{compute_type(a.dtype), Access::of(Layout::contiguous({a.rows, b.columns}))}},
          false,
          threads,
          false,
          false};
}

Storage packing_of(const Kernel& kernel, const void* b, const Threads& threads) {
  if (kernel.packed_bytes() == 0) return nullptr;
  Storage packed = allocate(kernel.packed_bytes());
  kernel.pack(b, packed.get(), threads);
  return packed;
}

void launch_product(const Kernel& kernel, const std::array<void*, 2>& inputs, const Storage& packed, MatrixSink sink,
                    const Threads& threads, const int64_t* rows = nullptr) {
  const std::array<void*, 1> outputs{};
  kernel.run({inputs, outputs, packed.get(), &sink, threads, {}, rows});
}

}  // namespace

MatrixView MatrixView::of(const Tensor& tensor, int64_t index) {
  const size_t d = tensor.sizes().size() - 2;
  return {batch_entry(tensor, d, index), tensor.dtype,        tensor.sizes()[d],
          tensor.sizes()[d + 1],         tensor.strides()[d], tensor.strides()[d + 1]};
}

void multiply(KernelFactory make_kernel, MatrixView a, MatrixView b, MatrixView c, Into how, const Threads& threads) {
  if (c.rows == 0 || c.columns == 0) return;
  if (c.column_stride != 1 && c.row_stride == 1)
    std::tie(a, b, c) = std::tuple{b.transposed(), a.transposed(), c.transposed()};
  if (a.columns == 0) {
    std::vector<double> zeros(c.columns);
    return MatrixSink(c, how).accept(0, zeros.data(), 0, {0, c.rows}, {0, c.columns});
  }
  const std::unique_ptr<Kernel> kernel = make_kernel(product_request(a, b, threads.count()));
  launch_product(*kernel, {a.data, b.data}, packing_of(*kernel, b.data, threads), {c, how}, threads);
}

RepeatedProduct::RepeatedProduct(KernelFactory make_kernel, const MatrixView& a, const MatrixView& b, int threads_each,
                                 const Threads& packers)
    : b_(b.data) {
  KernelRequest request = product_request(a, b, threads_each);
  request.inputs.push_back({DType::I64, {}});
  request.weight_is_constant = true;
  kernel_ = make_kernel(request);
  packed_ = packing_of(*kernel_, b_, packers);
}

void RepeatedProduct::run(void* a, int64_t rows, const MatrixView& c, const Threads& threads) const {
  launch_product(*kernel_, {a, b_}, packed_, {c, Into::Set}, threads, &rows);
}

}  // namespace weft::cpu
