#include <algorithm>
#include <bit>
#include <cstdlib>

#include "core/error.h"
#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/kernels/gemm/blocked_product.h"
#include "devices/cpu/kernels/gemm/matrix_operand.h"
#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/machine.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

using Operands = std::pair<MatrixOperand, MatrixOperand>;

template <class T>
class MatMul final : public BlockedProduct<T> {
 public:
  explicit MatMul(const KernelRequest& request)
      : MatMul(request,
               MatrixOperand::of(request.inputs[0].dtype, request.inputs[0].access, request.inputs[1].access)) {}

  MatMul(const KernelRequest& request, Operands operands)
      : BlockedProduct<T>(request, operands.first.can_pair() && operands.second.can_pair()),
        dtype_(request.inputs[0].dtype),
        a_(std::move(operands.first)),
        b_(std::move(operands.second)) {
    if (this->pairs()) a_.pair();
    if (this->pairs()) b_.pair();
    const int64_t rows = axis_size(a_.outer);
    const int64_t columns = axis_size(b_.outer);
    depth_ = axis_size(a_.depth);
    // Threads may share out many slices, so their number is made round.
    const int64_t slices = ceil_div(depth_, choose_method(rows, columns, request.weight_is_constant));
    const int64_t round = std::clamp<int64_t>(std::bit_floor<uint64_t>(slices / 4), 1, request.threads);
    const int64_t kc = even_piece(depth_, ceil_div(depth_, round_up(slices, round)), kLanes<T>);
    const bool packs_ahead = request.weight_is_constant && method_ == Method::Packed;
    this->plan({axis_size(a_.batch), rows, columns, ceil_div(depth_, kc), kc, false, this->mr(), packs_ahead},
               request.threads);
    block_rows_ = std::min(rows, this->block_rows());
    if (method_ == Method::Dots && !reads_a_in_place_) block_rows_ = std::min(block_rows_, 8 * this->mr());
    this->reserve(reads_a_in_place_ ? 0 : block_rows_ * odd_pitch<T>(kc), block_rows_ + kc);
  }

  std::string name() const override {
    return text(method_ == Method::Dots ? "matmul (dots)" : "matmul", this->pairs() ? " in bfloat16" : "");
  }

  std::string packed_format() const override {
    return text("panels of ", this->nr(), " by ", this->shape().kc, this->pairs() ? " pairs" : "");
  }

 private:
  enum class Method : uint8_t {
    Packed,
    Unpacked,  // B's rows serve as panels
    Dots,
  };

  // Gives the deepest slice for the method.
  int64_t choose_method(int64_t rows, int64_t columns, bool is_constant) {
    const auto row_bytes = [](const MatrixOperand& operand) {
      return std::abs(inner_stride(operand.depth)) * size_of(operand.dtype);
    };
    const bool has_plain_columns = b_.is_native() && b_.has_dense_depth() && b_.outer.size() <= 1;
    const bool has_plain_rows = b_.is_native() && !b_.pairing && b_.has_dense_outer() && b_.depth.size() <= 1;
    const int64_t l1 = cache_sizes().l1;
    const int64_t most_dot_rows = is_constant ? 3 : 3 * this->mr();
    if (depth_ >= 8 * kLanes<T> && (columns <= kLanes<T> / 2 || (has_plain_columns && rows <= most_dot_rows))) {
      method_ = Method::Dots;
      reads_a_in_place_ = a_.is_native() && a_.has_dense_depth();
      reads_columns_in_place_ = has_plain_columns;
      return l1 / (reads_a_in_place_ ? 8 : 32) / int64_t{sizeof(T)};
    }
    reads_a_in_place_ = a_.is_native() && row_bytes(a_) <= int64_t{sizeof(T)};
    constexpr int64_t kShallowest = 32;
    if (has_plain_rows && !is_constant) {
      // Two narrow matrices stacked along the depth, as in a weight gradient: a slice of both fits in L1 as it lies.
      if (const int64_t fitting = l1 / std::max<int64_t>(1, row_bytes(a_) + row_bytes(b_));
          !reads_a_in_place_ && fitting >= kShallowest) {
        method_ = Method::Unpacked;
        reads_a_in_place_ = true;
        return std::min(fitting, this->best_kc(columns));
      }
      if (rows <= 2 * this->mr() && columns >= 8 * this->nr()) {
        method_ = Method::Unpacked;
        return kShallowest / 2;  // as many rows as the hardware prefetcher can follow
      }
    }
    return this->best_kc(columns);
  }

  Range depths_of(const BlockOfB& block) const {
    const int64_t step = this->shape().kc;
    return {block.slice * step, std::min(depth_, (block.slice + 1) * step)};
  }

  PanelsB open_b(const void* b, const BlockOfB& block, T* staging, ProductScratch<T>& /*scratch*/) const override {
    const void* const matrix = element_at(b, dtype_, axis_offset(b_.batch, block.group));
    const Range depths = depths_of(block);
    const BlockStrides strides{inner_stride(b_.depth), inner_stride(b_.outer)};
    const auto in_place = [&] {
      return element_at(matrix, dtype_, depths.begin * strides.row + block.columns.begin * strides.column);
    };
    if (method_ == Method::Dots) {  // each column is a panel
      if (reads_columns_in_place_) return {in_place(), 1, strides.column / b_.elements_in_word()};
      b_.read(matrix, block.columns, depths, staging, depths.size());
      return {staging, 1, depths.size()};
    }
    if (method_ == Method::Unpacked && block.columns.size() % kLanes<T> == 0) {
      return {in_place(), strides.row, this->nr()};
    }
    b_.for_each_depth(depths, [&](Range d, int64_t offset, Pairing pairing) {
      pack_rows(element_at(matrix, dtype_, offset), pairing, d.size(), block.columns,
                staging + (d.begin - depths.begin) * this->nr());
    });
    return {staging, this->nr(), this->panel_stride()};
  }

  void pack_rows(const void* first_row, Pairing pairing, int64_t depth, Range columns, T* staging) const {
    const BlockStrides strides{inner_stride(b_.depth), inner_stride(b_.outer)};
    for_each_run(b_.outer, columns, [&](Range run, int64_t offset) {
      int64_t column = run.begin - columns.begin;
      // The start of a run fills up the panel that the run before it began.
      const int64_t head = std::min(run.size(), round_up(column, this->nr()) - column);
      if (head > 0) {
        T* const target = staging + column / this->nr() * this->panel_stride() + column % this->nr();
        if (const int64_t spare = round_up(column + head, kLanes<T>) - column - head; spare > 0) {
          for (int64_t k = 0; k < depth; ++k) std::fill_n(target + k * this->nr() + head, spare, T{0});
        }
        read_block(element_at(first_row, dtype_, offset), dtype_, pairing, strides, target, this->nr(), depth, head);
        column += head;
      }
      if (head == run.size()) return;
      this->micro_kernel().pack(element_at(first_row, dtype_, offset + head * strides.column), strides.row,
                                strides.column, pairing, staging + column / this->nr() * this->panel_stride(),
                                this->panel_stride(), depth, run.size() - head);
    });
  }

  int64_t end_of_block(Range rows) const override {
    const bool leaves_thin_block = rows.size() > block_rows_ && rows.size() < block_rows_ + this->mr();
    return std::min(rows.end, rows.begin + block_rows_ - (leaves_thin_block ? this->mr() : 0));
  }

  void multiply_block(const void* a, Range rows, const BlockOfB& block, const PanelsB& panels, const MatrixC& sums,
                      ProductScratch<T>& scratch) const override {
    const void* const matrix = element_at(a, dtype_, axis_offset(a_.batch, block.group));
    const Range depths = depths_of(block);
    int64_t* const steps = scratch.offsets + block_rows_;
    const T* data = scratch.values;
    if (reads_a_in_place_) {
      data = static_cast<const T*>(matrix);
      a_.list_offsets(a_.outer, rows, scratch.offsets);
    } else {
      const int64_t pitch = odd_pitch<T>(depths.size());
      a_.read(matrix, rows, depths, scratch.values, pitch);
      fill_offsets(scratch.offsets, rows.size(), pitch);
    }
    const Gemm gemm{{data + (method_ == Method::Dots && reads_a_in_place_ ? depths.begin : 0), scratch.offsets, steps},
                    panels,
                    sums,
                    rows.size(),
                    block.columns.size(),
                    depths.size(),
                    scratch.prefetchers};
    if (method_ == Method::Dots) return this->micro_kernel().run_dots(gemm);
    if (reads_a_in_place_) {
      a_.list_offsets(a_.depth, depths, steps);
    } else {
      fill_offsets(steps, depths.size(), 1);
    }
    this->micro_kernel().run(gemm);
  }

  bool applies_post_ops() const override { return method_ != Method::Dots; }

  void prefetch_a(const void* a, Range rows, const BlockOfB& block, Prefetcher& prefetcher) const override {
    a_.prefetch(a, block.group, rows, depths_of(block), prefetcher);
  }

  void prefetch_b(const void* b, const BlockOfB& block, Prefetcher& prefetcher) const override {
    b_.prefetch(b, block.group, block.columns, depths_of(block), prefetcher);
  }

  DType dtype_;
  MatrixOperand a_;
  MatrixOperand b_;
  int64_t depth_;
  Method method_ = Method::Packed;
  bool reads_a_in_place_ = false;
  bool reads_columns_in_place_ = false;
  int64_t block_rows_;
};

}  // namespace

std::unique_ptr<Kernel> make_matmul(const KernelRequest& request) { return make_for_compute_type<MatMul>(request); }

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
