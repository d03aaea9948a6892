// Conv and ConvInputGrad as products of [positions, taps * channels] and [taps * channels, result channels].
#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <vector>

#include "core/error.h"
#include "devices/cpu/kernels/conv/window.h"
#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/kernels/gemm/blocked_product.h"
#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

// The result positions that are `first` modulo the period, and the taps that reach them. A convolution has one phase.
// The gradient of a strided one has several, each a convolution of stride 1, so that no zeros are multiplied.
struct Phase {
  Position first;
  Stencil stencil;
  Position first_tap;  // the stencil's tap t is the filter's first_tap + t * tap_step
  Position tap_step;
};

int64_t modulo(int64_t a, int64_t b) { return (a % b + b) % b; }

constexpr Box kOnePosition{{}, {1, 1, 1, 1}};

// The stencil whose taps, at one position, are the inputs of this box.
Stencil covering(const Box& inputs) { return {inputs.first, {1, 1, 1, 1}, {1, 1, 1, 1}, inputs.sizes}; }

std::vector<Phase> gradient_phases(const Stencil& forward) {
  std::vector<Phase> phases{{{}, {{}, {1, 1, 1, 1}, {1, 1, 1, 1}, {1, 1, 1, 1}}, {}, {}}};
  for (int axis = 1; axis < kImageAxes; ++axis) {
    const int64_t stride = forward.stride[axis];
    const int64_t common = std::gcd(stride, forward.dilation[axis]);
    const int64_t apart = stride / common;  // taps this far apart reach the same positions
    std::vector<Phase> split;
    for (Phase phase : phases) {
      for (int64_t tap = 0; tap < std::min(apart, forward.taps[axis]); ++tap) {
        phase.stencil.taps[axis] = ceil_div(forward.taps[axis] - tap, apart);
        phase.first_tap[axis] = tap + (phase.stencil.taps[axis] - 1) * apart;
        phase.tap_step[axis] = -apart;
        const int64_t reach = forward.origin[axis] + phase.first_tap[axis] * forward.dilation[axis];
        phase.first[axis] = modulo(reach, stride);
        phase.stencil.origin[axis] = (phase.first[axis] - reach) / stride;
        phase.stencil.dilation[axis] = forward.dilation[axis] / common;
        split.push_back(phase);
      }
    }
    phases = std::move(split);
  }
  return phases;
}

bool can_pair_channels(const KernelRequest& request) {
  const int64_t groups = conv_geometry(request.primitive)->groups;
  const int64_t channels = Image(request.inputs[0]).channels / groups;
  return channels % 2 == 0 || (groups == 1 && channels > 1);
}

template <class T>
class Conv final : public BlockedProduct<T> {
 public:
  explicit Conv(const KernelRequest& request)
      : BlockedProduct<T>(request, can_pair_channels(request)), source_(request.inputs[0]), filter_(request.inputs[1]) {
    const auto* const gradient = std::get_if<prim::ConvInputGrad>(&request.primitive);
    is_gradient_ = gradient != nullptr;
    const prim::ConvGeometry& geometry =
        is_gradient_ ? gradient->geometry : std::get<prim::Conv>(request.primitive).geometry;
    const Dims result = request.outputs[0].access.sizes();
    sizes_ = {result[0], result[2], result[3], result[4]};
    const Stencil forward = Stencil::of(geometry, filter_.taps);
    phases_ = is_gradient_ ? gradient_phases(forward) : std::vector<Phase>{{{}, forward, {}, {1, 1, 1, 1}}};
    period_ = is_gradient_ ? forward.stride : Position{1, 1, 1, 1};
    has_gaps_ = !covers_all_positions();
    shares_window_ = phases_.size() > 1 && forward.dilation == Position{1, 1, 1, 1};

    reads_beyond_edges_ =
        is_gradient_ && std::ranges::any_of(phases_, [&](const Phase& phase) { return leaves_source(phase); });
    taps_ = volume(filter_.taps);
    if (this->pairs()) source_.pair_channels();
    channels_ = source_.channels / geometry.groups;
    const int64_t columns = result[1] / geometry.groups;
    group_stride_ = filter_.outputs / geometry.groups * filter_.output_stride;
    weight_strides_ = is_gradient_ ? BlockStrides{filter_.output_stride, filter_.input_stride}
                                   : BlockStrides{filter_.input_stride, filter_.output_stride};
    if (this->pairs())
      weight_pairing_ = {Pairing::Kind::Both, std::exchange(weight_strides_.row, 2 * weight_strides_.row)};
    taps_are_inner_ = !is_gradient_ && !this->pairs() && taps_ > 1 && filter_.has_dense_taps() &&
                      (channels_ == 1 || filter_.input_stride == taps_);
    const bool has_planes = !source_.has_dense_channels() && source_.strides[3] == 1;
    order_ =
        has_planes && (taps_ > 1 || channels_ < kLanes<T>) ? WindowOrder::ChannelsFirst : WindowOrder::ChannelsLast;

    // Slices hold whole cache lines of a pixel where they can.
    constexpr int64_t kLine = kCacheLine / sizeof(T);
    const int64_t fitting = this->best_kc(columns) * static_cast<int64_t>(phases_.size() > 1 ? 2 : 1) / taps_;
    slice_channels_ =
        even_piece(channels_, fitting >= kLine ? fitting / kLine * kLine : fitting, fitting >= kLine ? kLine : 1);
    const int64_t row_quantum = sizes_[3] <= kWidestLine ? sizes_[3] : this->mr();
    this->plan({geometry.groups, volume(sizes_), columns, ceil_div(channels_, slice_channels_), slice_channels_ * taps_,
                true, row_quantum, request.weight_is_constant, volume(period_)},
               request.threads);
    plan_blocks();
  }

  std::string name() const override { return this->pairs() ? "direct convolution in bfloat16" : "direct convolution"; }

  std::string packed_format() const override {
    std::string format = text(is_gradient_ ? "gradient" : "filter", " panels of ", this->nr(), " by ", slice_channels_,
                              this->pairs() ? " pairs in " : " in ", this->shape().groups, " groups");
    for (const Phase& phase : phases_) format += text(", from ", Dims(phase.first_tap.begin(), phase.first_tap.end()));
    return format;
  }

 private:
  static constexpr int64_t kWidestLine = 256;

  bool covers_all_positions() const {
    auto phases = static_cast<int64_t>(phases_.size());
    for (const int64_t period : period_) phases /= period;
    return phases == 1;
  }

  // For a phase of the gradient.
  bool leaves_source(const Phase& phase) const {
    const Stencil& stencil = phase.stencil;
    const Box all = part_of({{}, sizes_}, phase);
    for (int axis = 1; axis < kImageAxes; ++axis) {
      const int64_t first = stencil.origin[axis] + all.first[axis];
      const int64_t span = all.sizes[axis] + (stencil.taps[axis] - 1) * stencil.dilation[axis];
      if (first < 0 || first + span > source_.sizes[axis]) return true;
    }
    return false;
  }

  void plan_blocks() {
    // With several taps, neighbouring lines share most of their window. Each phase needs its own rows.
    int64_t rows = this->block_rows() * (taps_ > 1 ? 2 : 1);
    if (taps_ > 1 && sizes_[3] <= kWidestLine) rows = std::max(rows, std::min(4 * sizes_[3], 2 * kWidestLine));
    for (const int64_t period : period_) rows = std::min(rows * std::min<int64_t>(period, 2), 3 * kWidestLine);
    largest_box_ = box_sizes(sizes_, std::max(rows, std::min(sizes_[3], kWidestLine)));
    Position box{};
    for (int axis = 0; axis < kImageAxes; ++axis) box[axis] = ceil_div(largest_box_[axis], period_[axis]);
    int64_t values = taps_ * this->block_columns();
    for (const Phase& phase : phases_) values = std::max(values, window_size(phase.stencil, box, slice_channels_));
    if (shares_window_) {
      Position span{};
      for (int axis = 0; axis < kImageAxes; ++axis) {
        span[axis] = (largest_box_[axis] + filter_.taps[axis] - 2) / period_[axis] + 1;
      }
      values = std::max(values, window_size(covering({{}, span}), kOnePosition.sizes, slice_channels_));
    }
    this->reserve(values, 2 * volume(largest_box_) + this->shape().kc + taps_);
  }

  Range channels_of(const BlockOfB& block) const {
    return {block.slice * slice_channels_, std::min(channels_, (block.slice + 1) * slice_channels_)};
  }

  Range source_channels(const BlockOfB& block) const {
    const Range channels = channels_of(block);
    return {block.group * channels_ + channels.begin, block.group * channels_ + channels.end};
  }

  const void* first_weight(const void* weight, const BlockOfB& block) const {
    return element_at(weight, source_.dtype,
                      block.group * group_stride_ + channels_of(block).begin * weight_strides_.row +
                          block.columns.begin * weight_strides_.column);
  }

  // Calls visit(a tap's offset in the filter), phase by phase.
  template <class Visit>
  void for_each_tap(const Visit& visit) const {
    for (const Phase& phase : phases_) {
      const auto offset = [&](int axis, int64_t tap) {
        return (phase.first_tap[axis] + tap * phase.tap_step[axis]) * filter_.tap_strides[axis];
      };
      for (int64_t d = 0; d < phase.stencil.taps[1]; ++d) {
        for (int64_t h = 0; h < phase.stencil.taps[2]; ++h) {
          for (int64_t w = 0; w < phase.stencil.taps[3]; ++w) visit(offset(1, d) + offset(2, h) + offset(3, w));
        }
      }
    }
  }

  // The depth runs over [channel][tap] if the filter lies that way, or else over [phase][tap][channel].
  PanelsB open_b(const void* weight, const BlockOfB& block, T* staging, ProductScratch<T>& scratch) const override {
    const DType dtype = source_.dtype;
    const void* const first = first_weight(weight, block);
    const int64_t channels = channels_of(block).size();
    const int64_t columns = block.columns.size();
    const int64_t stride = this->panel_stride();
    const int64_t whole = channels - (source_.ends_alone_in(channels_of(block)) ? 1 : 0);
    constexpr Pairing kAlone{Pairing::Kind::FirstOnly};
    if (taps_are_inner_) {
      this->micro_kernel().pack(first, 1, weight_strides_.column, {}, staging, stride, channels * taps_, columns);
    } else if (taps_ > 1 && filter_.has_dense_taps()) {
      for (int64_t c = 0; c < channels; ++c) {  // transposes a channel's [column][tap], and deals out the taps
        read_block(element_at(first, dtype, c * weight_strides_.row), dtype, c < whole ? weight_pairing_ : kAlone,
                   {1, weight_strides_.column}, scratch.values, columns, taps_, columns);
        int64_t row = c;
        for_each_tap([&](int64_t tap) {
          micro_kernel_for(compute_type(dtype))
              .pack(scratch.values + tap * columns, 0, 1, {}, staging + row * this->nr(), stride, 1, columns);
          row += channels;
        });
      }
    } else {
      int64_t row = 0;
      for_each_tap([&](int64_t tap) {
        const auto pack = [&](Range some, Pairing pairing) {
          this->micro_kernel().pack(element_at(first, dtype, tap + some.begin * weight_strides_.row),
                                    weight_strides_.row, weight_strides_.column, pairing,
                                    staging + (row + some.begin) * this->nr(), stride, some.size(), columns);
        };
        if (whole > 0) pack({0, whole}, weight_pairing_);
        if (whole < channels) pack({whole, channels}, kAlone);
        row += channels;
      });
    }
    return {staging, this->nr(), stride};
  }

  // The largest box that starts at rows.begin and lies within them.
  Box box_at(Range rows) const {
    Box box{position_of(rows.begin, sizes_), {1, 1, 1, 1}};
    int64_t count = rows.size();
    for (int axis = kImageAxes - 1; axis >= 0; --axis) {
      box.sizes[axis] = std::min({largest_box_[axis], sizes_[axis] - box.first[axis], count});
      if (box.sizes[axis] < sizes_[axis]) break;
      count /= sizes_[axis];
    }
    return box;
  }

  int64_t end_of_block(Range rows) const override { return rows.begin + volume(box_at(rows).sizes); }

  // The phase's positions within a box, counted in periods.
  Box part_of(const Box& box, const Phase& phase) const {
    if (!is_gradient_) return box;
    Box part{};
    for (int axis = 0; axis < kImageAxes; ++axis) {
      const auto before = [&](int64_t position) { return ceil_div(position - phase.first[axis], period_[axis]); };
      part.first[axis] = before(box.first[axis]);
      part.sizes[axis] = before(box.first[axis] + box.sizes[axis]) - part.first[axis];
    }
    return part;
  }

  // The part of the source that a box's phases read together, where their taps are not dilated.
  Box inputs_of(const Box& box) const {
    Position first{};
    Position end{};
    bool is_empty = true;
    for (const Phase& phase : phases_) {
      const Box part = part_of(box, phase);
      if (volume(part.sizes) == 0) continue;
      for (int axis = 0; axis < kImageAxes; ++axis) {
        const int64_t from = phase.stencil.origin[axis] + part.first[axis];
        const int64_t to = from + part.sizes[axis] + phase.stencil.taps[axis] - 1;
        first[axis] = is_empty ? from : std::min(first[axis], from);
        end[axis] = is_empty ? to : std::max(end[axis], to);
      }
      is_empty = false;
    }
    for (int axis = 0; axis < kImageAxes; ++axis) end[axis] -= first[axis];
    return {first, end};
  }

  static Window<T> window_within(const Window<T>& whole, const Box& inputs, const Phase& phase, const Box& part) {
    const Position& strides = whole.tap_strides;
    int64_t offset = 0;
    for (int axis = 0; axis < kImageAxes; ++axis) {
      offset += (phase.stencil.origin[axis] + part.first[axis] - inputs.first[axis]) * strides[axis];
    }
    return {whole.data + offset, strides, strides, whole.channel_stride};
  }

  void list_result_rows(const Box& box, const Box& part, const Phase& phase, int64_t* rows) const {
    Position strides{};
    int64_t first = 0;
    for (int64_t axis = kImageAxes - 1, stride = 1; axis >= 0; stride *= box.sizes[axis--]) {
      if (part.sizes[axis] > 1) strides[axis] = period_[axis] * stride;
      first += (phase.first[axis] + part.first[axis] * period_[axis] - box.first[axis]) * stride;
    }
    list_offsets(part.sizes, strides, first, rows);
  }

  void list_steps(const Window<T>& window, const Position& taps, int64_t channels, int64_t* steps) const {
    int64_t* const tap_offsets = steps + this->shape().kc;
    list_offsets(taps, window.tap_strides, 0, tap_offsets);
    const int64_t count = volume(taps);
    const int64_t stride = window.channel_stride;
    if (taps_are_inner_) {
      for (int64_t c = 0; c < channels; ++c) {
        for (int64_t t = 0; t < count; ++t) steps[c * count + t] = tap_offsets[t] + c * stride;
      }
      return;
    }
    for (int64_t t = 0; t < count; ++t) {
      const int64_t offset = tap_offsets[t];
      for (int64_t c = 0; c < channels; ++c) steps[t * channels + c] = offset + c * stride;
    }
  }

  bool is_finite(const BlockOfB& block, const PanelsB& panels, ProductScratch<T>& scratch) const {
    const std::array key{block.group, block.slice, block.columns.begin};
    if (key == scratch.checked_block) return scratch.is_finite;
    const int64_t depth = taps_ * channels_of(block).size();
    auto bits = splat(T{0});
    for (int64_t column = 0; column < block.columns.size(); column += this->nr()) {
      const int64_t width = std::min(this->nr(), block.columns.size() - column);
      const T* row = static_cast<const T*>(panels.data) + column / this->nr() * panels.panel_stride;
      for (int64_t k = 0; k < depth; ++k, row += panels.step) {
        for (int64_t i = 0; i < width; i += kLanes<T>) {
          bits = hn::Or(bits, hn::Mul(load(row + i), splat(T{0})));
          if (!this->pairs()) continue;
          const auto first = hn::ShiftLeft<16>(hn::BitCast(Tag<uint32_t>(), load(row + i)));
          bits = hn::Or(bits, hn::Mul(hn::BitCast(Tag<T>(), first), splat(T{0})));
        }
      }
    }
    scratch.checked_block = key;
    return scratch.is_finite = hn::AllTrue(Tag<T>(), hn::Eq(bits, bits));
  }

  // A gradient has no terms beyond the edges of dy, so the zeros there must not meet a weight that is not finite. They
  // meet zeros instead.
  void multiply_by_taps(const Stencil& stencil, const Box& part, const Gemm& whole) const {
    static constexpr std::array<T, kNr<T>> kZeros{};
    const int64_t taps = volume(stencil.taps);
    const int64_t channels = whole.k / taps;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const Position place = position_of(tap, stencil.taps);
      std::array<std::vector<int64_t>, 2> windows;  // outside and inside
      std::array<std::vector<int64_t>, 2> results;
      for (int64_t row = 0; row < whole.m; ++row) {
        const Position at = position_of(row, part.sizes);
        bool is_inside = true;
        for (int axis = 1; axis < kImageAxes; ++axis) {
          const int64_t input =
              stencil.origin[axis] + part.first[axis] + at[axis] + place[axis] * stencil.dilation[axis];
          is_inside = is_inside && input >= 0 && input < source_.sizes[axis];
        }
        windows[is_inside].push_back(whole.a.rows[row]);
        results[is_inside].push_back(whole.c.rows[row]);
      }
      for (const bool inside : {false, true}) {
        Gemm gemm = whole;
        gemm.a = {whole.a.data, windows[inside].data(), whole.a.steps + tap * channels};
        gemm.b.data = static_cast<const T*>(whole.b.data) + tap * channels * whole.b.step;
        if (!inside) gemm.b = {kZeros.data(), 0, 0};
        gemm.c.accumulate |= tap > 0;
        gemm.c.rows = results[inside].data();
        if (tap + 1 < taps) gemm.c.post_ops = nullptr;
        gemm.m = std::ssize(results[inside]);
        gemm.k = channels;
        this->micro_kernel().run(gemm);
      }
    }
  }

  void multiply_block(const void* source, Range rows, const BlockOfB& block, const PanelsB& panels, const MatrixC& sums,
                      ProductScratch<T>& scratch) const override {
    if (has_gaps_ && !sums.accumulate) {
      for (int64_t r = 0; r < rows.size(); ++r)
        std::fill_n(static_cast<T*>(sums.data) + r * sums.stride, block.columns.size(), T{0});
    }
    const Box box = box_at(rows);
    const Range channels = source_channels(block);
    int64_t* const window_rows = scratch.offsets;
    int64_t* const result_rows = window_rows + rows.size();
    int64_t* const steps = result_rows + rows.size();
    const bool avoids_edges = reads_beyond_edges_ && !is_finite(block, panels, scratch);
    const Box inputs = shares_window_ ? inputs_of(box) : Box{};
    Window<T> shared{};
    if (volume(inputs.sizes) > 0) {
      shared = open_window(source_, source, covering(inputs), kOnePosition, channels, order_, scratch.values);
    }
    Gemm gemm{{nullptr, window_rows, steps}, panels, sums, 0, block.columns.size(), 0, scratch.prefetchers};
    for (const Phase& phase : phases_) {
      const Box part = part_of(box, phase);
      gemm.m = volume(part.sizes);
      gemm.k = volume(phase.stencil.taps) * channels.size();
      if (gemm.m > 0) {
        const Window<T> window =
            shares_window_ ? window_within(shared, inputs, phase, part)
                           : open_window(source_, source, phase.stencil, part, channels, order_, scratch.values);
        gemm.a.data = window.data;
        list_offsets(part.sizes, window.strides, 0, window_rows);
        list_steps(window, phase.stencil.taps, channels.size(), steps);
        gemm.c.rows = gemm.m < rows.size() || avoids_edges ? result_rows : nullptr;
        if (gemm.c.rows != nullptr) list_result_rows(box, part, phase, result_rows);
        avoids_edges ? multiply_by_taps(phase.stencil, part, gemm) : this->micro_kernel().run(gemm);
      }
      gemm.b.data = static_cast<const T*>(gemm.b.data) + gemm.k * this->nr();
    }
  }

  bool applies_post_ops() const override { return !has_gaps_; }

  void prefetch_a(const void* source, Range rows, const BlockOfB& block, Prefetcher& prefetcher) const override {
    const Box part = part_of(box_at(rows), phases_[0]);
    if (volume(part.sizes) == 0) return;
    Range channels = source_channels(block);
    if (this->shape().slices == 1) channels.end += (this->members_from(block.group) - 1) * channels_;
    prefetch_window(source_, source, phases_[0].stencil, part, channels, prefetcher);
  }

  void prefetch_b(const void* weight, const BlockOfB& block, Prefetcher& prefetcher) const override {
    if (!filter_.has_dense_taps() || filter_.input_stride != taps_) return;
    const int64_t size = size_of(source_.dtype);
    const int64_t channels = channels_of(block).size() * this->micro_kernel().k_step;
    const int64_t columns = block.columns.size();
    prefetcher.add({first_weight(weight, block), is_gradient_ ? channels : columns,
                    (is_gradient_ ? columns : channels) * taps_ * size, filter_.output_stride * size});
  }

  Image source_;
  Filter filter_;
  bool is_gradient_;
  Position sizes_{};  // of the result
  Position period_{};
  std::vector<Phase> phases_;
  bool has_gaps_;            // positions that belong to no phase
  bool shares_window_;       // the phases read nearly the same part of dy, so it is gathered once
  bool reads_beyond_edges_;  // of dy, in a gradient
  int64_t taps_;
  int64_t channels_;  // of one group of the source
  int64_t slice_channels_;
  int64_t group_stride_;
  BlockStrides weight_strides_{};  // along the source's channels and the result's
  Pairing weight_pairing_{};
  bool taps_are_inner_;
  WindowOrder order_;
  Position largest_box_{};
};

}  // namespace

std::unique_ptr<Kernel> make_conv(const KernelRequest& request) {
  if (std::holds_alternative<prim::ConvWeightGrad>(request.primitive)) return make_conv_weight_grad(request);
  return make_for_compute_type<Conv>(request);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
