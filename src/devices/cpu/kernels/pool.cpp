// Max and sum pooling and their gradients, vectorised over channels.
#include <algorithm>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "core/error.h"
#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/kernels/patch.h"
#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

int64_t plane_size(const PatchImage& image) {
  return image.layout.sizes[2] * image.layout.sizes[3] * image.layout.sizes[4];
}

// A source pixel, or the start of a row of them.
struct Place {
  int64_t offset;
  int64_t position;  // row-major in D x H x W
};

// One target pixel's window: the same columns of each row.
template <class T>
struct PoolTaps {
  const T* source;
  std::span<const Place> rows;
  Place first_column;
  Place column_step;
  int64_t columns;
};

// Folds a window for kCount vectors of channels at once, whose chains of dependent operations then overlap.
template <class T>
struct SumFold {
  template <int kCount>
  static HWY_INLINE void run(const PoolTaps<T>& window, int64_t channel, T* target, int64_t* /*positions*/) {
    Vec<T> accumulators[kCount];
    for (auto& total : accumulators) total = splat(T{});
    for (const Place& row : window.rows) {
      Vec<T> sums[kCount];  // row by row, which keeps the rounding error of large windows small
      for (auto& sum : sums) sum = splat(T{});
      const T* from = window.source + row.offset + window.first_column.offset + channel;
      for (int64_t column = 0; column < window.columns; ++column, from += window.column_step.offset) {
        for (int i = 0; i < kCount; ++i) sums[i] = hn::Add(sums[i], load(from + i * kLanes<T>));
      }
      for (int i = 0; i < kCount; ++i) accumulators[i] = hn::Add(accumulators[i], sums[i]);
    }
    for (int i = 0; i < kCount; ++i) store(accumulators[i], target + channel + i * kLanes<T>);
  }
};

template <class T, bool kWithPositions>
struct MaxFold {
  using Position = hwy::MakeSigned<T>;

  // In the lanes of T, so that one mask selects both.
  static HWY_INLINE Vec<T> splat_position(int64_t position) {
    return hn::BitCast(Tag<T>(), splat(static_cast<Position>(position)));
  }

  template <int kCount>
  static HWY_INLINE void run(const PoolTaps<T>& window, int64_t channel, T* target, int64_t* positions) {
    Vec<T> best[kCount];
    Vec<T> where[kCount];
    for (int i = 0; i < kCount; ++i) {
      best[i] = splat(-std::numeric_limits<T>::infinity());
      where[i] = splat_position(window.rows[0].position + window.first_column.position);
    }
    for (const Place& row : window.rows) {
      const T* from = window.source + row.offset + window.first_column.offset + channel;
      int64_t position = row.position + window.first_column.position;
      for (int64_t column = 0; column < window.columns; ++column) {
        for (int i = 0; i < kCount; ++i) {
          const Vec<T> value = load(from + i * kLanes<T>);
          const auto wins = hn::Or(hn::Gt(value, best[i]), hn::IsNaN(value));
          best[i] = hn::IfThenElse(wins, value, best[i]);
          if constexpr (kWithPositions) where[i] = hn::IfThenElse(wins, splat_position(position), where[i]);
        }
        from += window.column_step.offset;
        position += window.column_step.position;
      }
    }
    for (int i = 0; i < kCount; ++i) store(best[i], target + channel + i * kLanes<T>);
    if constexpr (kWithPositions) {
      Position narrow[kCount * kLanes<T>];
      for (int i = 0; i < kCount; ++i) store(hn::BitCast(Tag<Position>(), where[i]), narrow + i * kLanes<T>);
      for (int64_t i = 0; i < kCount * kLanes<T>; ++i) positions[channel + i] = narrow[i];
    }
  }
};

// MaxPool, SumPool and SumPoolBackward: each target pixel is a fold over the source pixels that it is linked to.
template <class T>
class Pool final : public Kernel {
 public:
  Pool(const KernelRequest& request, const prim::PoolWindow& window)
      : is_max_(std::holds_alternative<prim::MaxPool>(request.primitive)),
        source_(PatchImage::of(request.inputs[0])),
        target_(PatchImage::of(request.outputs[0])),
        positions_(PatchImage::of(request.outputs.back())),
        plan_(window, std::holds_alternative<prim::SumPoolBackward>(request.primitive), source_.layout.sizes,
              target_.layout.sizes,
              {kLanes<T>, sizeof(T), !source_.is_direct(kLanes<T>) || !target_.is_direct(kLanes<T>)}, request.threads) {
  }

  // A dilated window may hold nothing but padding, and then has no maximum.
  bool is_defined() const {
    if (!is_max_) return true;
    for (size_t a = 0; a < 3; ++a) {
      for (int64_t target = 0; target < plan_.axis(a).targets; ++target) {
        if (plan_.axis(a).taps(target).count == 0) return false;
      }
    }
    return plane_size(source_) <= std::numeric_limits<int32_t>::max();
  }

  std::string name() const override { return is_max_ ? "max pool" : "sum pool"; }

  void run(const Launch& launch) const override {
    launch.threads.run(plan_.parts(), [&](int part) {
      if (!is_max_) return run_part<SumFold<T>>(launch, part, nullptr);
      void* const positions = launch.outputs.size() > 1 ? launch.outputs[1] : nullptr;
      positions ? run_part<MaxFold<T, true>>(launch, part, positions)
                : run_part<MaxFold<T, false>>(launch, part, nullptr);
    });
  }

 private:
  template <class Fold>
  static HWY_INLINE void fold_pixel(const PoolTaps<T>& window, int64_t channels, T* target, int64_t* positions) {
    constexpr int kTogether = 4;
    int64_t v = 0;
    for (; (v + kTogether) * kLanes<T> <= channels; v += kTogether) {
      Fold::template run<kTogether>(window, v * kLanes<T>, target, positions);
    }
    for (; v * kLanes<T> < channels; ++v)
      Fold::template run<1>(window, vector_start<T>(v, channels), target, positions);
  }

  void list_rows(int64_t d, int64_t h, const Patch<T>& source, std::vector<Place>& rows) const {
    const Taps depths = plan_.axis(0).taps(d);
    const Taps heights = plan_.axis(1).taps(h);
    rows.clear();
    for (int64_t i = 0, depth = depths.source; i < depths.count; ++i, depth += depths.source_step) {
      for (int64_t j = 0, height = heights.source; j < heights.count; ++j, height += heights.source_step) {
        rows.push_back(
            {source.offset(depth, height, 0), (depth * plan_.axis(1).sources + height) * plan_.axis(2).sources});
      }
    }
  }

  template <class Fold>
  void run_part(const Launch& launch, int part, void* positions_data) const {
    TileStage<T> source_stage(source_, launch.inputs[0]);
    TileStage<T> target_stage(target_, launch.outputs[0]);
    TileStage<int64_t> positions_stage(positions_, positions_data, kLanes<T>);
    GrowingBuffer<T> unwanted;
    std::vector<Place> rows;
    std::vector<Taps> columns;
    int64_t listed_from = -1;
    plan_.for_each_tile(part, [&](const ImageTile& tile, const ImageTile* /*next*/) HWY_ATTR {
      const Patch<T> source = source_stage.read(plan_.source_of(tile));
      const int64_t channels = tile.channels.size();
      const Patch<T> target =
          launch.outputs[0] ? target_stage.open(tile) : Patch<T>{unwanted.reserve(channels + kLanes<T>), 0, {}};
      const Patch<int64_t> positions = positions_data ? positions_stage.open(tile) : Patch<int64_t>{};
      if (listed_from != tile.box[2].begin) {
        listed_from = tile.box[2].begin;
        columns.clear();
        for (int64_t w = listed_from; w < tile.box[2].end; ++w) columns.push_back(plan_.axis(2).taps(w));
      }
      const int64_t d = tile.box[0].begin;
      for (int64_t h = tile.box[1].begin; h < tile.box[1].end; ++h) {
        list_rows(d, h, source, rows);
        int64_t w = listed_from;
        for (const Taps& taps : columns) {
          const PoolTaps<T> window{source.data,
                                   rows,
                                   {taps.source * source.steps[2], taps.source},
                                   {taps.source_step * source.steps[2], taps.source_step},
                                   taps.count};
          fold_pixel<Fold>(window, channels, target.data + target.offset(d, h, w),
                           positions.data + positions.offset(d, h, w));
          ++w;
        }
      }
      if (launch.outputs[0]) target_stage.commit(tile, target);
      if (positions_data) positions_stage.commit(tile, positions);
    });
  }

  bool is_max_;
  PatchImage source_;
  PatchImage target_;
  PatchImage positions_;
  SlidingPlan plan_;
};

// The one stride that steps through D x H x W in row-major order, if there is one.
std::optional<int64_t> plane_stride(const OperandSpec& operand) {
  const Axis plane = operand.access.joined(2, 5);
  if (plane.size() > 1) return std::nullopt;
  return plane.empty() ? 0 : plane[0].stride;
}

// Adds each tangent at its position. Positions need not lie in their windows, so a plane belongs to one thread. It is
// zeroed just ahead of the highest position so far, which makes one pass over memory do for both.
template <class T>
class MaxPoolGrad final : public Kernel {
 public:
  explicit MaxPoolGrad(const KernelRequest& request)
      : dy_(PatchImage::of(request.inputs[0])),
        positions_(PatchImage::of(request.inputs[1])),
        dx_(PatchImage::of(request.outputs[0])),
        pixel_stride_(plane_stride(request.outputs[0])) {
    const Dims& sizes = dx_.layout.sizes;
    if (dx_.dtype != compute_type(dx_.dtype)) pixel_stride_.reset();
    parts_ = parts_for(4 * static_cast<double>(element_count(sizes)), request.threads);
    constexpr int64_t kLine = kAlignment / sizeof(T);
    const bool whole_pixels = pixel_stride_ && dx_.layout.strides[1] == 1;
    const int64_t blocks = sizes[0] % parts_ == 0 ? 1 : ceil_div(4 * int64_t{parts_}, sizes[0]);
    block_channels_ = whole_pixels ? round_up(ceil_div(sizes[1], blocks), kLine) : kLine;
  }

  std::string name() const override { return "max pool gradient"; }

  void run(const Launch& launch) const override {
    const Dims& sizes = dx_.layout.sizes;
    const int64_t blocks = ceil_div(sizes[1], block_channels_);
    launch.threads.run(parts_, [&](int part) {
      GrowingBuffer<T> buffer;
      TileStage<T> dy(dy_, launch.inputs[0], 1);
      TileStage<int64_t> positions(positions_, launch.inputs[1], 1);
      const Range units = share(sizes[0] * blocks, parts_, part);
      for (int64_t unit = units.begin; unit < units.end; ++unit) {
        const int64_t first = unit % blocks * block_channels_;
        const ImageTile tile{unit / blocks,
                             {first, std::min(first + block_channels_, sizes[1])},
                             {Range{0, sizes[2]}, {0, sizes[3]}, {0, sizes[4]}}};
        const int64_t channels = tile.channels.size();
        if (pixel_stride_) {
          T* const dx =
              static_cast<T*>(launch.outputs[0]) + tile.image * dx_.layout.strides[0] + first * dx_.layout.strides[1];
          scatter(tile, dy, positions, dx, {*pixel_stride_, dx_.layout.strides[1]});
        } else {
          T* const dx = buffer.reserve(tile.pixels() * channels);
          scatter(tile, dy, positions, dx, {channels, 1});
          write_tile(dx, channels, dx_, launch.outputs[0], tile);
        }
      }
    });
  }

 private:
  // Zeroes pixels from `zeroed` to somewhat past `position`, and gives the new end.
  HWY_NOINLINE int64_t zero_past(int64_t position, int64_t zeroed, T* dx, BlockStrides strides,
                                 int64_t channels) const {
    constexpr int64_t kPixelsAhead = 32;
    const int64_t plane = plane_size(dx_);
    if (position < 0 || position >= plane) {
      fail(ErrorKind::Index, "index ", position, " is out of range for a plane of size ", plane, ": expected 0 to ",
           plane - 1);
    }
    const int64_t end = std::min(position + kPixelsAhead, plane);
    Run outer{end - zeroed, strides.row};
    Run inner{channels, strides.column};
    if (inner.stride != 1) std::swap(outer, inner);
    if (outer.stride == inner.size * inner.stride) inner.size *= std::exchange(outer.size, 1);
    for (int64_t i = 0; i < outer.size; ++i) {
      T* const line = dx + zeroed * strides.row + i * outer.stride;
      for (int64_t j = 0; j < inner.size; ++j) line[j * inner.stride] = 0;
    }
    return end;
  }

  void scatter(ImageTile tile, TileStage<T>& dy_stage, TileStage<int64_t>& positions_stage, T* dx,
               BlockStrides strides) const {
    constexpr int64_t kColumnsAtOnce = 256;
    const Dims& sizes = dy_.layout.sizes;
    const int64_t channels = tile.channels.size();
    int64_t zeroed = 0;
    for (int64_t row = 0; row < sizes[2] * sizes[3]; ++row) {
      const int64_t d = row / sizes[3];
      const int64_t h = row % sizes[3];
      for (int64_t first = 0; first < sizes[4]; first += kColumnsAtOnce) {
        tile.box = {Range{d, d + 1}, {h, h + 1}, {first, std::min(first + kColumnsAtOnce, sizes[4])}};
        const Patch<T> dy = dy_stage.read(tile);
        const Patch<int64_t> positions = positions_stage.read(tile);
        for (int64_t w = first; w < tile.box[2].end; ++w) {
          const T* const tangents = dy.data + dy.offset(d, h, w);
          const int64_t* const where = positions.data + positions.offset(d, h, w);
          T* to = dx;
#pragma GCC unroll 4
          for (int64_t c = 0; c < channels; ++c, to += strides.column) {
            const int64_t position = where[c];
            if (HWY_UNLIKELY(static_cast<uint64_t>(position) >= static_cast<uint64_t>(zeroed))) {
              zeroed = zero_past(position, zeroed, dx, strides, channels);
            }
            to[position * strides.row] += tangents[c];
          }
        }
      }
    }
    zero_past(plane_size(dx_) - 1, zeroed, dx, strides, channels);
  }

  PatchImage dy_;
  PatchImage positions_;
  PatchImage dx_;
  std::optional<int64_t> pixel_stride_;  // absent when dx is built in a buffer
  int parts_;
  int64_t block_channels_;
};

template <class T>
std::unique_ptr<Kernel> make_typed(const KernelRequest& request, const prim::PoolWindow& window) {
  if (std::holds_alternative<prim::MaxPoolBackward>(request.primitive))
    return std::make_unique<MaxPoolGrad<T>>(request);
  auto pool = std::make_unique<Pool<T>>(request, window);
  return pool->is_defined() ? std::move(pool) : nullptr;
}

}  // namespace

std::unique_ptr<Kernel> make_pool(const KernelRequest& request) {
  const prim::PoolWindow* const window = pool_window(request.primitive);
  const DType dtype = request.inputs[0].dtype;
  const bool needs_window = !std::holds_alternative<prim::MaxPoolBackward>(request.primitive);
  if (!is_float(dtype) || (needs_window && !is_ordinary(*window, request)) || suits_planar_pool(request))
    return nullptr;
  return dtype == DType::F64 ? make_typed<double>(request, *window) : make_typed<float>(request, *window);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
