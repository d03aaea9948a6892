// The products that the micro-kernels do not suit: those of integers, and large batches of tiny matrices.
#include <array>

#include "core/element.h"
#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/kernels/gemm/matrix_operand.h"
#include "devices/cpu/kernels/simd/blocks.h"
#include "devices/cpu/routine.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

class IntegerProduct final : public Kernel {
 public:
  explicit IntegerProduct(const KernelRequest& request) : result_(request.outputs[0].access) {
    std::tie(a_, b_) = MatrixOperand::of(request.inputs[0].dtype, request.inputs[0].access, request.inputs[1].access);
    down_ = ceil_div(axis_size(a_.outer), kRows);
    across_ = ceil_div(axis_size(b_.outer), kColumns);
    tiles_ = axis_size(a_.batch) * down_ * across_;
    const double work = static_cast<double>(element_count(result_.sizes())) * static_cast<double>(axis_size(a_.depth));
    parts_ = static_cast<int>(std::min<int64_t>(tiles_, parts_for(work, request.threads, kMostPartsPerThread)));
  }

  std::string name() const override { return "matmul of integers"; }

  void run(const Launch& launch) const override {
    launch.threads.run(parts_, [&](int part) {
      const Scratch<int64_t> a(kRows * kDepth), b(kDepth * kColumns), sums(kRows * kColumns);
      std::fill_n(a.get(), kRows * kDepth, 0);
      std::fill_n(b.get(), kDepth * kColumns, 0);
      const Range own = share(tiles_, parts_, part);
      for (int64_t tile = own.begin; tile < own.end; ++tile) run_tile(launch, tile, a.get(), b.get(), sums.get());
    });
  }

 private:
  static constexpr int64_t kRows = 64;
  static constexpr int64_t kColumns = 4 * kLanes<int64_t>;
  static constexpr int64_t kDepth = 128;
  static constexpr int64_t kRowsInRegisters = kVectorRegisters / 8;

  static Range piece(int64_t index, int64_t length, const Axis& axis) {
    return {index * length, std::min(axis_size(axis), (index + 1) * length)};
  }

  static void read(const void* matrix, DType dtype, const Axis& down, Range rows, const Axis& across, Range columns,
                   int64_t* to, int64_t pitch) {
    for_each_run(down, rows, [&](Range r, int64_t row_offset) {
      for_each_run(across, columns, [&](Range c, int64_t offset) {
        read_block(element_at(matrix, dtype, row_offset + offset), dtype, {inner_stride(down), inner_stride(across)},
                   to + (r.begin - rows.begin) * pitch + c.begin - columns.begin, pitch, r.size(), c.size());
      });
    });
  }

  static void add_products(const int64_t* a, const int64_t* b, int64_t depth, int64_t* sums) {
    // GCC's and Clang's own vectors, since Highway 1.0.3 multiplies 64-bit lanes in halves.
    using Words = uint64_t __attribute__((vector_size(HWY_MAX_BYTES), may_alias));
    constexpr int64_t kVectors = kColumns / kLanes<int64_t>;
    Words totals[kRowsInRegisters * kVectors] = {};
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t i = 0; i < std::ssize(totals); ++i) {
        totals[i] += reinterpret_cast<const Words*>(b)[k * kVectors + i % kVectors] *
                     static_cast<uint64_t>(a[i / kVectors * kDepth + k]);
      }
    }
    for (int64_t i = 0; i < std::ssize(totals); ++i) reinterpret_cast<Words*>(sums)[i] += totals[i];
  }

  void run_tile(const Launch& launch, int64_t tile, int64_t* a, int64_t* b, int64_t* sums) const {
    const int64_t entry = tile / across_ / down_;
    const Range rows = piece(tile / across_ % down_, kRows, a_.outer);
    const Range columns = piece(tile % across_, kColumns, b_.outer);
    std::fill_n(sums, round_up(rows.size(), kRowsInRegisters) * kColumns, 0);
    for (int64_t slice = 0; slice * kDepth < axis_size(a_.depth); ++slice) {
      const Range depths = piece(slice, kDepth, a_.depth);
      read(element_at(launch.inputs[0], a_.dtype, axis_offset(a_.batch, entry)), a_.dtype, a_.outer, rows, a_.depth,
           depths, a, kDepth);
      read(element_at(launch.inputs[1], b_.dtype, axis_offset(b_.batch, entry)), b_.dtype, b_.depth, depths, b_.outer,
           columns, b, kColumns);
      for (int64_t r = 0; r < rows.size(); r += kRowsInRegisters)
        add_products(a + r * kDepth, b, depths.size(), sums + r * kColumns);
    }
    const Axis all_rows = result_.joined(0, result_.axes.size() - 1);
    for (int64_t r = 0; r < rows.size(); ++r) {
      int64_t* const row = static_cast<int64_t*>(launch.outputs[0]) +
                           axis_offset(all_rows, entry * axis_size(a_.outer) + rows.begin + r);
      for_each_run(result_.axes.back(), columns, [&](Range c, int64_t offset) {
        write_block(sums + r * kColumns + c.begin - columns.begin, 0, row + offset, DType::I64,
                    {0, inner_stride(result_.axes.back())}, 1, c.size());
      });
    }
  }

  MatrixOperand a_{}, b_{};
  Access result_;
  int64_t down_, across_, tiles_;
  int parts_;
};

// Vectors run over the batch.
template <class T>
class TinyProducts final : public Kernel {
 public:
  TinyProducts(const std::pair<MatrixOperand, MatrixOperand>& operands, int threads)
      : a_(operands.first),
        b_(operands.second),
        rows_(axis_size(a_.outer)),
        columns_(axis_size(b_.outer)),
        depth_(axis_size(a_.depth)),
        parts_(parts_for(static_cast<double>(axis_size(a_.batch) * rows_ * columns_ * (depth_ + 4)), threads)) {}

  std::string name() const override { return "matmul (tiny)"; }

  void run(const Launch& launch) const override {
    launch.run_parts(parts_, [&](int part) {
      const Scratch<T> a(rows_ * depth_ * kEntries), b(depth_ * columns_ * kEntries), sums(rows_ * columns_ * kEntries),
          block(rows_ * columns_ * kEntries);
      std::fill_n(a.get(), rows_ * depth_ * kEntries, T{});
      std::fill_n(b.get(), depth_ * columns_ * kEntries, T{});
      const Range own = share(axis_size(a_.batch), parts_, part, kEntries);
      for (int64_t first = own.begin; first < own.end; first += kEntries) {
        const Range entries{first, std::min(own.end, first + kEntries)};
        read(launch.inputs[0], a_.batch, a_.outer, a_.depth, entries, a.get());
        read(launch.inputs[1], b_.batch, b_.depth, b_.outer, entries, b.get());
        multiply_entries(a.get(), b.get(), sums.get());
        write_block(sums.get(), kEntries, block.get(), compute_type(a_.dtype), {1, rows_ * columns_}, rows_ * columns_,
                    entries.size());
        launch.sink->accept(part, block.get(), columns_, {entries.begin * rows_, entries.end * rows_}, {0, columns_});
      }
    });
  }

 private:
  static constexpr int64_t kEntries = 128;

  // To [rows, columns, kEntries].
  void read(const void* from, const Axis& batch, const Axis& down, const Axis& across, Range entries, T* to) const {
    Axis both = down;
    for (const Run& run : across) append_run(both, run);
    for_each_run(batch, entries, [&](Range e, int64_t entry_offset) {
      for_each_run(both, {0, axis_size(both)}, [&](Range r, int64_t offset) {
        read_block(element_at(from, a_.dtype, entry_offset + offset), a_.dtype,
                   {inner_stride(both), inner_stride(batch)}, to + r.begin * kEntries + e.begin - entries.begin,
                   kEntries, r.size(), e.size());
      });
    });
  }

  void multiply_entries(const T* a, const T* b, T* sums) const {
    for (int64_t r = 0; r < rows_; ++r) {
      for (int64_t c = 0; c < columns_; ++c) {
        for (int64_t e = 0; e < kEntries; e += kLanes<T>) {
          auto sum = splat(T{});
          for (int64_t k = 0; k < depth_; ++k)
            sum =
                hn::MulAdd(load(a + (r * depth_ + k) * kEntries + e), load(b + (k * columns_ + c) * kEntries + e), sum);
          store(sum, sums + (r * columns_ + c) * kEntries + e);
        }
      }
    }
  }

  MatrixOperand a_, b_;
  int64_t rows_, columns_, depth_;
  int parts_;
};

}  // namespace

std::unique_ptr<Kernel> make_plain_product(const KernelRequest& request) {
  constexpr int64_t kFewestEntries = 64;
  constexpr int64_t kLargestTiny = 64;
  const DType dtype = request.inputs[0].dtype;
  if (!is_any_of<prim::MatMul>(request.primitive)) return nullptr;
  if (!is_float(dtype)) return std::make_unique<IntegerProduct>(request);
  const auto operands = MatrixOperand::of(dtype, request.inputs[0].access, request.inputs[1].access);
  const auto [rows, columns, depth] =
      std::array{axis_size(operands.first.outer), axis_size(operands.second.outer), axis_size(operands.first.depth)};
  if (axis_size(operands.first.batch) < kFewestEntries ||
      std::max({rows * columns, rows * depth, depth * columns}) > kLargestTiny)
    return nullptr;
  if (dtype == DType::F64) return std::make_unique<TinyProducts<double>>(operands, request.threads);
  return std::make_unique<TinyProducts<float>>(operands, request.threads);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
