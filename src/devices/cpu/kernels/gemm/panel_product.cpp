// Products by a weight in panels: QuantizedMatMul, and MatMul by a constant of 16 bits, which gets no wider.
#include <cstring>

#include "core/error.h"
#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/kernels/gemm/blocked_product.h"
#include "devices/cpu/kernels/gemm/compression.h"
#include "devices/cpu/kernels/gemm/matrix_operand.h"
#include "devices/cpu/kernels/simd/short_floats.h"
#include "passes/coverage.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

using prim::Activations;

const PanelKernel* find_panel_kernel(PanelFormat format, bool may_round) {
  const auto found = std::ranges::find_if(panel_kernels(), [&](const PanelKernel& kernel) {
    return kernel.b == format && (may_round || kernel.a != DType::I8);
  });
  return found != panel_kernels().end() ? &*found : nullptr;
}

// Scales or offsets, which the kernels want as dense floats.
struct GroupTable {
  DType dtype;
  Layout layout;

  void read(const void* data, Range panels, float* to) const {
    const int64_t groups = layout.sizes[1];
    const Dims& strides = layout.strides;
    // Panels that follow each other are one matrix.
    const int64_t together = strides[0] == groups * strides[1] ? panels.size() : 1;
    for (int64_t p = panels.begin; p < panels.end; p += together, to += groups * kPanelColumns) {
      read_block(element_at(data, dtype, p * strides[0]), dtype, {strides[1], strides[2]}, to, kPanelColumns,
                 together * groups, kPanelColumns);
    }
  }

  bool can_stream() const { return dtype == DType::BF16 && layout.strides == Layout::contiguous(layout.sizes).strides; }

  void prefetch(const void* data, Range panels) const {
    const auto first = reinterpret_cast<uintptr_t>(element_at(data, dtype, panels.begin * layout.strides[0]));
    const int64_t bytes = panels.size() * layout.sizes[1] * kPanelColumns * size_of(dtype);
    for (int64_t i = 0; i < bytes && layout.strides[2] == 1; i += kCacheLine) prefetch_to_read(first + i);
  }
};

class PanelProduct : public Kernel {
 public:
  PanelProduct(const KernelRequest& request, MatrixOperand a, PanelFormat format, Activations activations)
      : a_(std::move(a)),
        activations_(activations),
        kernel_(*find_panel_kernel(format, activations != Activations::Exact)),
        exact_kernel_(*find_panel_kernel(format, false)),
        threads_(request.threads),
        rows_(axis_size(a_.outer)),
        columns_(request.outputs[0].access.sizes().back()),
        depth_(axis_size(a_.depth)),
        blocks_(ceil_div(depth_, kBlockDepth)),
        panels_(ceil_div(columns_, kPanelColumns)),
        is_compressed_(format == PanelFormat::BFloat16 && request.allows_compression &&
                       blocks_ <= compression::kMostBlocks) {
    if (is_compressed_) cover(Optimisation::Compression);
    for (size_t i = 2; i < request.inputs.size() && !request.inputs[i].access.axes.empty(); ++i)
      tables_.push_back({request.inputs[i].dtype, request.inputs[i].access.layout()});
    groups_ = tables_.empty() ? 0 : tables_[0].layout.sizes[1];
    can_stream_scales_ = tables_.size() == 1 && tables_[0].can_stream();
  }

  std::string name() const override { return text("panels of ", kernel_.name); }

  void run(const Launch& launch) const override {
    const int64_t rows = launch.live_rows(rows_);
    const auto [row_parts, column_parts] = split(rows);
    launch.run_parts(rows > 0 ? row_parts * column_parts : 0,
                     [&, down = row_parts, across = column_parts](int part) HWY_ATTR {
                       run_part(launch, part, share(rows, down, part / across, kernel_.mr),
                                share(panels_, across, part % across, kernel_.nr / kPanelColumns));
                     });
    if (rows < rows_) hand_over_zeros<float>(launch, {rows, rows_}, columns_, threads_);
  }

 protected:
  bool is_compressed() const { return is_compressed_; }
  int64_t plain_bytes() const { return blocks_ * block_bytes(kernel_.b); }  // of a panel
  int64_t total_bytes() const { return overflow_offset(panels_); }

  // Calls pack_one(panel, where it goes), on all threads.
  template <class Pack>
  void pack_each(void* packed, const Threads& threads, const Pack& pack_one) const {
    const int parts = parts_for(static_cast<double>(panels_ * panel_bytes()), threads.count());
    threads.run(parts, [&](int part) HWY_ATTR {
      const Range mine = share(panels_, parts, part);
      const Storage storage = is_compressed_ ? allocate_scratch(plain_bytes()) : nullptr;
      char* const plain = static_cast<char*>(storage.get());
      for (int64_t p = mine.begin; p < mine.end; ++p) {
        char* const to = static_cast<char*>(packed) + p * panel_bytes();
        pack_one(p, is_compressed_ ? plain : to);
        if (is_compressed_)
          compression::compress_panel(plain, blocks_, to, static_cast<char*>(packed) + overflow_offset(p));
      }
    });
  }

 private:
  int64_t panel_bytes() const { return is_compressed_ ? compression::panel_bytes(blocks_) : plain_bytes(); }
  int64_t overflow_offset(int64_t panel) const {
    return panels_ * panel_bytes() + (is_compressed_ ? panel * blocks_ * compression::kOverflowBytes : 0);
  }

  // Each part stages its own rows and reads its own panels. The first costs as much as so many columns of the product,
  // and the second as so many rows.
  std::pair<int, int> split(int64_t rows) const {
    constexpr int64_t kStaging = 48;
    constexpr int64_t kReading = 12;
    const int parts =
        parts_for(static_cast<double>((rows + kReading) * columns_) * static_cast<double>(depth_) / 8, threads_);
    std::pair best{1, 1};
    int64_t least = INT64_MAX;
    for (int down = 1; down <= parts && down <= ceil_div(rows, kernel_.mr); ++down) {
      const auto across = static_cast<int>(std::min<int64_t>(parts / down, ceil_div(columns_, kernel_.nr)));
      const int64_t height = share(rows, down, 0, kernel_.mr).size();
      const int64_t width = share(columns_, across, 0, kernel_.nr).size();
      // Whole rows are found in the same core's cache by the next step.
      const int64_t cost = (height + kReading) * (width + kStaging) * (across > 1 ? 17 : 16);
      if (cost < least) best = {down, across};
      least = std::min(least, cost);
    }
    return best;
  }

  // False if the kernel cannot take these rows.
  bool stage(const PanelKernel& kernel, const void* a, Range rows, float* row, char* staged) const {
    const bool is_plain = a_.is_native() && a_.has_dense_depth() && depth_ % kBlockDepth == 0;
    std::fill(row + depth_, row + blocks_ * kBlockDepth, 0.0F);
    for (int64_t r = 0; r < rows.size(); ++r) {
      const int64_t strip = r / kernel.mr * kernel.mr;
      const float* from = row;
      if (is_plain) {
        from = static_cast<const float*>(a) + axis_offset(a_.outer, rows.begin + r);
      } else {
        a_.read(a, {rows.begin + r, rows.begin + r + 1}, {0, depth_}, row, depth_);
      }
      if (!kernel.stage(from, blocks_, activations_, staged + (strip * blocks_ + r - strip) * kernel.staged_bytes,
                        std::min(kernel.mr, rows.size() - strip) * kernel.staged_bytes)) {
        return false;
      }
    }
    return true;
  }

  void run_part(const Launch& launch, int part, Range rows, Range panels) const {
    if (rows.size() == 0 || panels.size() == 0) return;
    // A band of rows stays in L2 while the panels pass, and a block of the result is small enough for L1.
    const int64_t row_bytes = blocks_ * (activations_ == Activations::Int8 ? exact_kernel_ : kernel_).staged_bytes;
    const int64_t band =
        even_piece(rows.size(), std::clamp<int64_t>(cache_sizes().l2 / 3 / row_bytes, 48, 192), kernel_.mr);
    const int64_t tile_panels = kernel_.nr / kPanelColumns;
    const int64_t width = even_piece(panels.size(), std::clamp<int64_t>(2048 / band, 8, 32), tile_panels);
    const int64_t table_size = width * groups_ * kPanelColumns;
    const int64_t floats = band * width * kPanelColumns + 2 * table_size + blocks_ * kBlockDepth;
    const int64_t expanded = is_compressed_ ? tile_panels * plain_bytes() : 0;
    const Storage storage = allocate_scratch(expanded + floats * int64_t{sizeof(float)} + band * row_bytes);
    char* const plain = static_cast<char*>(storage.get());
    auto* const sums = reinterpret_cast<float*>(plain + expanded);
    float* const scales = sums + band * width * kPanelColumns;
    float* const offsets = scales + table_size;
    char* const staged = reinterpret_cast<char*>(sums + floats);
    const char* const b = static_cast<const char*>(launch.packed != nullptr ? launch.packed : launch.inputs[1]);

    for (int64_t row = rows.begin; row < rows.end; row += band) {
      const Range own{row, std::min(rows.end, row + band)};
      const bool streams = can_stream_scales_ && own.size() <= kMostRowsToStream;
      const Range first{panels.begin, std::min(panels.end, panels.begin + (streams ? 1 : width))};
      if (!tables_.empty()) tables_[0].prefetch(launch.inputs[2], first);
      for (int64_t i = 0; i < 1024; i += kCacheLine)
        prefetch_to_read(reinterpret_cast<uintptr_t>(b + panels.begin * panel_bytes() + i));
      const PanelKernel* kernel = &kernel_;
      while (!stage(*kernel, launch.inputs[0], own, offsets + table_size, staged)) kernel = &exact_kernel_;
      if (kernel->a == DType::F32 && tables_.size() == 1) std::fill_n(offsets, table_size, 0.0F);
      for (int64_t panel = panels.begin; panel < panels.end; panel += width) {
        const Range block{panel, std::min(panels.end, panel + width)};
        for (size_t i = 0; i < tables_.size() && !streams; ++i) {
          tables_[i].read(launch.inputs[2 + i], block, scales + i * table_size);
          tables_[i].prefetch(launch.inputs[2 + i], {block.end, std::min(panels.end, block.end + width)});
        }
        const int64_t stride = block.size() * kPanelColumns;
        const BFloat16* const narrow =
            streams ? static_cast<const BFloat16*>(launch.inputs[2]) + panel * groups_ * kPanelColumns : nullptr;
        kernel->run({staged, b + panel * panel_bytes(), scales, offsets, sums, stride, own.size(), block.size(),
                     blocks_, groups_, narrow, b + overflow_offset(panel), is_compressed_ ? plain : nullptr});
        launch.sink->accept(part, sums, stride, own,
                            {panel * kPanelColumns, std::min(columns_, block.end * kPanelColumns)});
      }
    }
  }

  MatrixOperand a_;
  Activations activations_;
  const PanelKernel& kernel_;
  const PanelKernel& exact_kernel_;
  int threads_;
  int64_t rows_;
  int64_t columns_;
  int64_t depth_;
  int64_t blocks_;
  int64_t panels_;
  bool is_compressed_;
  int64_t groups_;
  bool can_stream_scales_;
  std::vector<GroupTable> tables_;
};

// Codes that are a view of a plain matrix, as other libraries store them, are copied into their order.
class QuantizedProduct final : public PanelProduct {
 public:
  explicit QuantizedProduct(const KernelRequest& request)
      : PanelProduct(request,
                     {request.inputs[0].dtype, {}, request.inputs[0].access.axes[0], request.inputs[0].access.axes[1]},
                     request.inputs[1].dtype == DType::I8 ? PanelFormat::Int8 : PanelFormat::Int4,
                     std::get<prim::QuantizedMatMul>(request.primitive).activations),
        codes_(request.inputs[1].access.layout()),
        is_dense_(request.inputs[1].access == Access::of(Layout::contiguous(codes_.sizes))) {}

  int64_t packed_bytes() const override { return is_dense_ ? 0 : total_bytes(); }
  std::string packed_format() const override { return "dense codes"; }

  void pack(const void* weight, void* packed, const Threads& threads) const override {
    pack_each(packed, threads, [&](int64_t p, char* to) HWY_ATTR {
      const auto [quad, column, step] = std::array{codes_.strides[1], codes_.strides[2], codes_.strides[3]};
      const char* const first = static_cast<const char*>(weight) + p * codes_.strides[0];
      if (step == 1 && (quad | column | reinterpret_cast<intptr_t>(first)) % kQuad == 0) {
        return read_block(first, DType::F32, {quad / kQuad, column / kQuad}, reinterpret_cast<float*>(to),
                          kPanelColumns, codes_.sizes[1], kPanelColumns);
      }
      for (int64_t i = 0; i < plain_bytes(); ++i)
        to[i] = first[i / (kQuad * kPanelColumns) * quad + i / kQuad % kPanelColumns * column + i % kQuad * step];
    });
  }

 private:
  Layout codes_;
  bool is_dense_;
};

class ShortFloatProduct final : public PanelProduct {
 public:
  ShortFloatProduct(const KernelRequest& request, MatrixOperand a, MatrixOperand b, PanelFormat format)
      : PanelProduct(request, std::move(a), format, Activations::Exact), b_(std::move(b)) {
    if (format == PanelFormat::BFloat16) b_.pair();
  }

  int64_t packed_bytes() const override { return total_bytes(); }
  std::string packed_format() const override {
    return text(is_compressed() ? "compressed" : "whole", " panels of ", b_.dtype);
  }

  void pack(const void* weight, void* packed, const Threads& threads) const override {
    pack_each(packed, threads, [&](int64_t p, char* to) HWY_ATTR {
      const int64_t width = std::min(kPanelColumns, axis_size(b_.outer) - p * kPanelColumns);
      const int64_t depth = axis_size(b_.depth);
      const BlockStrides strides{inner_stride(b_.depth), inner_stride(b_.outer)};
      const void* const first = element_at(weight, b_.dtype, p * kPanelColumns * strides.column);
      if (width < kPanelColumns || depth * b_.elements_in_word() % kBlockDepth != 0 || b_.ends_alone)
        std::memset(to, 0, plain_bytes());
      if (b_.pairing) {
        return b_.for_each_depth({0, depth}, [&](Range d, int64_t offset, Pairing pairing) {
          read_block(element_at(first, b_.dtype, offset), b_.dtype, pairing, strides,
                     reinterpret_cast<float*>(to) + d.begin * kPanelColumns, kPanelColumns, d.size(), width);
        });
      }
      std::array<float, kBlockDepth * kPanelColumns> block{};
      for (int64_t k = 0; k < depth; k += kBlockDepth) {
        const int64_t count = std::min(kBlockDepth, depth - k);
        read_block(element_at(first, b_.dtype, k * strides.row), b_.dtype, strides, block.data(), kPanelColumns, count,
                   width);
        convert_row(block.data(), reinterpret_cast<Half*>(to) + k * kPanelColumns, count * kPanelColumns);
      }
    });
  }

 private:
  MatrixOperand b_;
};

}  // namespace

std::unique_ptr<Kernel> make_panel_product(const KernelRequest& request) {
  if (is_any_of<prim::QuantizedMatMul>(request.primitive)) return std::make_unique<QuantizedProduct>(request);
  const DType dtype = request.inputs[0].dtype;
  if (!request.weight_is_constant || !is_short_float(dtype)) return nullptr;
  auto [a, b] = MatrixOperand::of(dtype, request.inputs[0].access, request.inputs[1].access);
  const PanelFormat format = dtype == DType::BF16 ? PanelFormat::BFloat16 : PanelFormat::Float16;
  // Rows are staged one by one, which is slow unless they lie along memory.
  const bool suits = b.batch.empty() && b.outer.size() <= 1 && b.depth.size() == 1 && inner_stride(a.depth) == 1;
  if (!suits || find_panel_kernel(format, false) == nullptr) return nullptr;
  return std::make_unique<ShortFloatProduct>(request, std::move(a), std::move(b), format);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
