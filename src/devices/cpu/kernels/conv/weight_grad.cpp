// ConvWeightGrad as a product whose depth is the positions of dy.
#include <algorithm>
#include <optional>
#include <utility>

#include "devices/cpu/kernels/conv/window.h"
#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/kernels/gemm/blocked_product.h"
#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

// Takes blocks of the [C / groups * taps, K] matrix, or of its transpose, and writes them as a filter.
template <class T>
class FilterSink final : public Sink {
 public:
  FilterSink(const Filter& filter, void* data, bool outputs_are_rows)
      : filter_(filter), data_(static_cast<T*>(data)), outputs_are_rows_(outputs_are_rows) {
    if (outputs_are_rows && filter.input_stride == 1) {
      destination = data;
      destination_stride = filter.output_stride;
    }
  }

  void accept(int /*part*/, void* block, int64_t row_stride, Range rows, Range columns) override {
    const T* const from = static_cast<const T*>(block);
    constexpr DType kDType = sizeof(T) == sizeof(double) ? DType::F64 : DType::F32;
    if (outputs_are_rows_) {  // which is only so with one tap
      T* const to = data_ + rows.begin * filter_.output_stride + columns.begin * filter_.input_stride;
      if (to == from) return;
      return write_block(from, row_stride, to, kDType, {filter_.output_stride, filter_.input_stride}, rows.size(),
                         columns.size());
    }
    T* const to = data_ + columns.begin * filter_.output_stride;
    const int64_t taps = volume(filter_.taps);
    if (filter_.has_dense_taps() && (filter_.inputs == 1 || filter_.input_stride == taps)) {
      return write_block(from, row_stride, to + rows.begin, kDType, {1, filter_.output_stride}, rows.size(),
                         columns.size());
    }
    for (int64_t row = rows.begin; row < std::min(rows.end, rows.begin + taps); ++row) {  // each tap's first row
      const int64_t offset =
          row / taps * filter_.input_stride + dot(position_of(row % taps, filter_.taps), filter_.tap_strides);
      write_block(from + (row - rows.begin) * row_stride, taps * row_stride, to + offset, kDType,
                  {filter_.input_stride, filter_.output_stride}, ceil_div(rows.end - row, taps), columns.size());
    }
  }

 private:
  const Filter& filter_;
  T* data_;
  bool outputs_are_rows_;
};

// The innermost axis of even size, whose positions go in pairs, or -1.
int even_axis(const Position& sizes) {
  int axis = kImageAxes - 1;
  while (axis >= 0 && sizes[axis] % 2 != 0) --axis;
  return axis;
}

// Each of a window's floats, which came from bfloat16, becomes the pair of itself and the one `apart` further on.
void pair_in_place(float* window, int64_t count, int64_t apart) {
  for (int64_t i = 0; i < count; i += kLanes<float>) {
    const auto first = hn::ShiftRight<16>(hn::BitCast(Tag<uint32_t>(), load(window + i)));
    store(hn::Or(hn::BitCast(Tag<float>(), first), load(window + i + apart)), window + i);
  }
}

// The rows of A are channels and taps, read from a window of x. B is dy, and a slice is a box of it.
template <class T>
class PatchProduct final : public BlockedProduct<T> {
 public:
  explicit PatchProduct(const KernelRequest& request)
      : BlockedProduct<T>(request, even_axis(Image(request.inputs[1]).sizes) >= 0),
        x_(request.inputs[0]),
        dy_(request.inputs[1]),
        whole_dy_(dy_) {
    const prim::ConvGeometry& geometry = std::get<prim::ConvWeightGrad>(request.primitive).geometry;
    const Filter filter(request.outputs[0]);
    stencil_ = Stencil::of(geometry, filter.taps);
    taps_ = volume(filter.taps);
    channels_ = filter.inputs;
    const int64_t columns = filter.outputs / geometry.groups;
    if (this->pairs()) {
      paired_axis_ = even_axis(dy_.sizes);
      dy_.pairing = {Pairing::Kind::Both, dy_.strides[paired_axis_]};
      dy_.sizes[paired_axis_] /= 2;
      dy_.strides[paired_axis_] *= 2;
    }
    box_ = box_sizes(dy_.sizes, this->best_kc(columns));
    for (int axis = 0; axis < kImageAxes; ++axis) boxes_[axis] = ceil_div(dy_.sizes[axis], box_[axis]);
    this->plan({geometry.groups, channels_ * taps_, columns, volume(boxes_), volume(box_), true,
                taps_ * std::min(channels_, taps_ > kLine * kLine ? 1 : kLine), false},
               request.threads);
    // Whole cache lines of each pixel, unless so many taps would make the block too tall.
    block_channels_ = taps_ > kLine * kLine ? 1 : round_up(ceil_div(this->block_rows(), taps_), kLine);
    block_channels_ = std::min(block_channels_, channels_);
    this->reserve(window_size(stencil_, unpaired({{}, box_}).sizes, block_channels_) + kLanes<T>,
                  block_channels_ * taps_ + volume(box_));
  }

  std::string name() const override { return this->pairs() ? "direct convolution in bfloat16" : "direct convolution"; }

 private:
  static constexpr int64_t kLine = kCacheLine / sizeof(float);

  Box box_of(const BlockOfB& block) const {
    Box box{position_of(block.slice, boxes_), {}};
    for (int axis = 0; axis < kImageAxes; ++axis) {
      box.first[axis] *= box_[axis];
      box.sizes[axis] = std::min(box_[axis], dy_.sizes[axis] - box.first[axis]);
    }
    return box;
  }

  Box unpaired(Box box) const {
    if (!this->pairs()) return box;
    box.first[paired_axis_] *= 2;
    box.sizes[paired_axis_] *= 2;
    return box;
  }

  Range channels_of(Range rows, const BlockOfB& block) const {
    return {block.group * channels_ + rows.begin / taps_, block.group * channels_ + rows.end / taps_};
  }

  Range outputs_of(const BlockOfB& block) const {
    const int64_t first = block.group * this->shape().columns;
    return {first + block.columns.begin, first + block.columns.end};
  }

  PanelsB open_b(const void* dy, const BlockOfB& block, T* staging, ProductScratch<T>& /*scratch*/) const override {
    const Box box = box_of(block);
    const int64_t first = dot(box.first, dy_.strides) + outputs_of(block).begin * dy_.channel_stride;
    Position lines = box.sizes;
    int64_t length = std::exchange(lines[3], 1);
    for (int axis = 2; axis >= 0 && (lines[axis] == 1 || dy_.strides[axis] == length * dy_.strides[3]); --axis) {
      length *= std::exchange(lines[axis], 1);
    }
    for (int64_t line = 0; line < volume(lines); ++line) {
      this->micro_kernel().pack(element_at(dy, dy_.dtype, first + dot(position_of(line, lines), dy_.strides)),
                                dy_.strides[3], dy_.channel_stride, dy_.pairing, staging + line * length * this->nr(),
                                this->panel_stride(), length, block.columns.size());
    }
    return {staging, this->nr(), this->panel_stride()};
  }

  int64_t end_of_block(Range rows) const override { return std::min(rows.end, rows.begin + block_channels_ * taps_); }

  void multiply_block(const void* x, Range rows, const BlockOfB& block, const PanelsB& panels, const MatrixC& sums,
                      ProductScratch<T>& scratch) const override {
    const Box box = box_of(block);
    const Range channels = channels_of(rows, block);
    const bool has_few_dense_channels = x_.channel_stride == 1 && x_.strides[3] == channels.size() && channels_ <= 4;
    Window<T> window =
        open_window(x_, x, stencil_, unpaired(box), channels,
                    has_few_dense_channels ? WindowOrder::ChannelsLast : WindowOrder::ChannelsFirst, scratch.values);
    Position sizes = stencil_.taps;
    Position strides = window.tap_strides;
    sizes[0] = channels.size();
    strides[0] = window.channel_stride;
    int64_t* const steps = scratch.offsets + rows.size();
    const int64_t apart = window.strides[paired_axis_];
    window.strides[paired_axis_] *= this->micro_kernel().k_step;
    list_offsets(sizes, strides, 0, scratch.offsets);
    list_offsets(box.sizes, window.strides, 0, steps);
    if constexpr (std::is_same_v<T, float>) {
      if (this->pairs())
        pair_in_place(scratch.values, scratch.offsets[rows.size() - 1] + steps[volume(box.sizes) - 1] + 1, apart);
    }
    this->micro_kernel().run({{window.data, scratch.offsets, steps},
                              panels,
                              sums,
                              rows.size(),
                              block.columns.size(),
                              volume(box.sizes),
                              scratch.prefetchers});
  }

  void prefetch_a(const void* x, Range rows, const BlockOfB& block, Prefetcher& prefetcher) const override {
    prefetch_window(x_, x, stencil_, unpaired(box_of(block)), channels_of(rows, block), prefetcher);
  }

  void prefetch_b(const void* dy, const BlockOfB& block, Prefetcher& prefetcher) const override {
    constexpr Position kOnes{1, 1, 1, 1};
    prefetch_window(whole_dy_, dy, {{}, kOnes, kOnes, kOnes}, unpaired(box_of(block)), outputs_of(block), prefetcher);
  }

  Image x_;
  Image dy_;  // with pairs, half as long
  Image whole_dy_;
  int paired_axis_ = 0;
  Stencil stencil_{};
  int64_t taps_;
  int64_t channels_;  // of one group of x
  int64_t block_channels_;
  Position box_{};
  Position boxes_{};
};

// With one tap, one group and no padding the gradient is the matrix product of dy, transposed, and x.
std::optional<KernelRequest> as_matmul(const KernelRequest& request) {
  const prim::ConvGeometry& geometry = std::get<prim::ConvWeightGrad>(request.primitive).geometry;
  const Filter filter(request.outputs[0]);
  if (volume(filter.taps) > 1 || geometry.groups > 1 || geometry.padding != Spatial{}) return std::nullopt;
  const Image x(request.inputs[0]);
  const Image dy(request.inputs[1]);
  const Stencil stencil = Stencil::of(geometry, filter.taps);
  Axis x_positions;
  Axis dy_positions;
  for (int axis = 0; axis < kImageAxes; ++axis) {
    if (dy.sizes[axis] == 1) continue;
    if ((dy.sizes[axis] - 1) * stencil.stride[axis] >= x.sizes[axis]) return std::nullopt;
    append_run(x_positions, {dy.sizes[axis], x.strides[axis] * stencil.stride[axis]});
    append_run(dy_positions, {dy.sizes[axis], dy.strides[axis]});
  }
  const OperandSpec left{dy.dtype, {{request.inputs[1].access.axes[1], dy_positions}}};
  const OperandSpec right{x.dtype, {{x_positions, request.inputs[0].access.axes[1]}}};
  const OperandSpec result{compute_type(x.dtype), Access::of(Layout::contiguous({dy.channels, x.channels}))};
  return KernelRequest{prim::MatMul{}, {left, right}, {result}, false, request.threads};
}

template <class T>
class WeightGrad final : public Kernel {
 public:
  explicit WeightGrad(const KernelRequest& request) : filter_(request.outputs[0]) {
    const std::optional<KernelRequest> matmul = as_matmul(request);
    is_matmul_ = matmul.has_value();
    product_ = matmul ? make_matmul(*matmul) : std::make_unique<PatchProduct<T>>(request);
  }

  void run(const Launch& launch) const override {
    FilterSink<T> sink(filter_, launch.outputs[0], is_matmul_);
    const std::array<void*, 2> swapped{launch.inputs[1], launch.inputs[0]};
    product_->run({is_matmul_ ? std::span<void* const>(swapped) : launch.inputs,
                   {},
                   nullptr,
                   &sink,
                   launch.threads,
                   launch.later});
  }

  std::string name() const override { return product_->name(); }

 private:
  Filter filter_;
  bool is_matmul_;
  std::unique_ptr<Kernel> product_;
};

}  // namespace

std::unique_ptr<Kernel> make_conv_weight_grad(const KernelRequest& request) {
  return make_for_compute_type<WeightGrad>(request);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
