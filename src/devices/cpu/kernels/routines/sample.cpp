// Reading images at points, and adding to them there. Vectors run over channels. Each point's taps are listed once for
// a block of channels, as offsets and weights. With few channels, vectors run over points.
#include <array>
#include <cmath>

#include "devices/cpu/kernels/routines/routines.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kPointsAtOnce = 64;
constexpr int64_t kMostGatheredChannels = 4;
constexpr int64_t kMostTaps = 4;  // along one axis, for gathers

// Along one axis a tap has a place, and along all an offset. Below 0 it is outside.
template <class T>
struct PointTap {
  int64_t place;
  T weight;
};

template <class T>
using AxisTapList = std::vector<PointTap<T>>;

// The taps of kSample and kSpread.
template <class T>
class ListedPoints {
 public:
  explicit ListedPoints(const RoutineCall& call) : in_(call.in) {}

  void list(int64_t image, int64_t point, size_t axis, AxisTapList<T>& taps) const {
    const Tensor& places = in_[1 + 2 * axis];
    taps.resize(places.sizes()[1]);
    for (size_t t = 0; t < taps.size(); ++t)
      taps[t] = {element_of<int32_t>(places, image, t, point), element_of<T>(in_[2 + 2 * axis], image, t, point)};
  }

 private:
  const std::vector<Tensor>& in_;
};

// The taps of kAlignBoxes and kSpreadBoxes: the mean of a grid of bilinear samples in each bin.
template <class T>
class BoxPoints {
 public:
  BoxPoints(const RoutineCall& call, const Dims& volume)
      : boxes_(call.in[1]), volume_(volume), ratio_(call.option(0)), bins_{call.option(1), call.option(2)} {}

  void list(int64_t /*image*/, int64_t point, size_t axis, AxisTapList<T>& taps) const {
    const int64_t box = point / (bins_[0] * bins_[1]);
    const auto size = static_cast<T>(volume_[2 + axis]);
    const T corner = element_of<T>(boxes_, box, axis);
    taps.clear();
    if (axis == 0) return taps.push_back({corner >= 0 && corner < size ? static_cast<int64_t>(corner) : -1, T{1}});
    const T bin = element_of<T>(boxes_, box, axis + 2) / static_cast<T>(bins_[axis - 1]);
    const T start = corner + static_cast<T>(axis == 1 ? point / bins_[1] % bins_[0] : point % bins_[1]) * bin;
    const T count = ratio_ > 0 ? static_cast<T>(ratio_) : std::ceil(bin);
    // A grid that adapts has steps of a half to one, so few of a huge box's samples are near the image.
    const T skipped = ratio_ > 0 ? 0 : std::max<T>(std::floor((-2 - start) * count / bin), 0);
    const int64_t most = ratio_ > 0 ? ratio_ : 2 * volume_[2 + axis] + 8;
    for (int64_t i = 0; i < most && skipped + static_cast<T>(i) < count; ++i) {
      const T at = start + (skipped + static_cast<T>(i) + T{0.5}) * bin / count;
      if (!(at >= -1 && at <= size)) continue;
      const T inside = std::clamp<T>(at, 0, size - 1);
      const auto below = static_cast<int64_t>(inside);
      const T fraction = inside - static_cast<T>(below);
      add(taps, std::min(below, volume_[2 + axis] - 1), (1 - fraction) / count);
      add(taps, std::min(below + 1, volume_[2 + axis] - 1), fraction / count);
    }
  }

 private:
  // Neighbouring samples share pixels.
  static void add(AxisTapList<T>& taps, int64_t place, T weight) {
    for (size_t i = taps.size() - std::min<size_t>(taps.size(), 2); i < taps.size(); ++i) {
      if (taps[i].place != place) continue;
      taps[i].weight += weight;
      return;
    }
    taps.push_back({place, weight});
  }

  const Tensor& boxes_;
  const Dims& volume_;
  int64_t ratio_;
  std::array<int64_t, 2> bins_;
};

// Some channels of one image. They are copied to lie side by side, unless they do or the points are too few to repay
// it.
template <class T>
class ChannelBlock {
 public:
  ChannelBlock(const Tensor& images, int64_t image, Range channels, bool is_dense)
      : images_(images),
        rank_(images.sizes().size() - 2),
        width_(channels.size()),
        source_(address_of(images, image * images.strides()[0] + channels.begin * images.strides()[1])),
        is_staged_(images.dtype != compute_type(images.dtype) || (is_dense && width_ > 1 && images.strides()[1] != 1)),
        staged_(is_staged_ ? pixels() * width_ : 0),
        data_(is_staged_ ? staged_.get() : static_cast<T*>(source_)),
        channel_stride_(is_staged_ || width_ == 1 ? 1 : images.strides()[1]) {
    for (int64_t d = static_cast<int64_t>(rank_) - 1, dense = width_; d >= 0; dense *= images.sizes()[2 + d--]) {
      strides_[3 - rank_ + d] = is_staged_ ? dense : images.strides()[2 + d];
    }
  }

  void read() const {
    for_each_row([&](void* row, T* staged, BlockStrides strides, int64_t length) {
      if (is_staged_) read_block(row, images_.dtype, strides, staged, width_, length, width_);
    });
  }
  void clear() const {
    const std::vector<T> zeros(width_);
    for_each_row([&](void* row, T* staged, BlockStrides strides, int64_t length) {
      is_staged_ ? void(std::fill_n(staged, length * width_, T{}))
                 : write_block(zeros.data(), 0, row, images_.dtype, strides, length, width_);
    });
  }
  void write() const {
    for_each_row([&](void* row, T* staged, BlockStrides strides, int64_t length) {
      if (is_staged_) write_block(staged, width_, row, images_.dtype, strides, length, width_);
    });
  }

  // Calls visit(the pixel or null, its weight) for each combination of taps.
  HWY_INLINE void for_each_tap(const std::array<AxisTapList<T>, 3>& axes, const auto& visit) const {
    for (const auto& [z, depth_weight] : axes[0]) {
      for (const auto& [y, row_weight] : axes[1]) {
        const int64_t row = z * strides_[0] + y * strides_[1];
        for (const auto& [x, weight] : axes[2])
          visit((x | y | z) < 0 ? nullptr : data_ + row + x * strides_[2], depth_weight * row_weight * weight);
      }
    }
  }

  void sample(const std::array<AxisTapList<T>, 3>& axes, T* sums) const {
    if (channel_stride_ != 1) {
      std::fill_n(sums, width_, T{});
      return for_each_tap(axes, [&](const T* pixel, T weight) HWY_ATTR {
        for (int64_t c = 0; c < width_; ++c) sums[c] += weight * (pixel != nullptr ? pixel[c * channel_stride_] : 0);
      });
    }
    for_each_stretch<T>(width_, [&](auto s) HWY_ATTR {
      auto sum = splat(T{});
      for_each_tap(axes, [&](const T* pixel, T weight) HWY_ATTR {
        sum = hn::MulAdd(pixel != nullptr ? s.of(pixel) : splat(T{}), splat(weight), sum);
      });
      store(sum, sums + s.first);
    });
  }

  void spread(const std::array<AxisTapList<T>, 3>& axes, const T* g) const {
    for_each_tap(axes, [&](T* pixel, T weight) HWY_ATTR {
      if (pixel == nullptr) return;
      if (channel_stride_ == 1 && width_ >= kLanes<T> / 2) return add_scaled(g, weight, pixel, width_);
      for (int64_t c = 0; c < width_; ++c) pixel[c * channel_stride_] += weight * g[c];
    });
  }

 private:
  int64_t pixels() const { return element_count(images_.sizes()) / images_.sizes()[0] / images_.sizes()[1]; }

  void for_each_row(const auto& visit) const {
    Axis outer = Access::of(images_.layout).joined(2, rank_ + 2);
    const Run inner = outer.empty() ? Run{1, 1} : outer.back();
    if (!outer.empty()) outer.pop_back();
    for (int64_t i = 0, count = axis_size(outer); i < count; ++i) {
      visit(static_cast<char*>(source_) + axis_offset(outer, i) * size_of(images_.dtype),
            is_staged_ ? data_ + i * inner.size * width_ : nullptr, BlockStrides{inner.stride, images_.strides()[1]},
            inner.size);
    }
  }

  const Tensor& images_;
  size_t rank_;
  int64_t width_;
  void* source_;
  bool is_staged_;
  Scratch<T> staged_;
  T* data_;
  int64_t channel_stride_;
  std::array<int64_t, 3> strides_{};
};

// `values` is [N, C, points]. One part owns a block of channels that it adds to, while readers also share the points.
template <class T, class Points>
void visit_points(const RoutineCall& call, const Points& points, const Tensor& images, const Tensor& values,
                  bool spreads) {
  const int64_t batch = values.sizes()[0];
  const int64_t channels = values.sizes()[1];
  const int64_t count = values.sizes()[2];
  const size_t rank = images.sizes().size() - 2;
  const int threads = call.threads.count();
  const int64_t width = std::clamp(round_up(ceil_div(batch * channels, threads), kLanes<T>), kLanes<T>, 4 * kLanes<T>);
  const int64_t blocks = ceil_div(channels, width);
  const int64_t shares =
      spreads ? 1 : std::clamp<int64_t>(threads / (batch * blocks), 1, ceil_div(count, kPointsAtOnce));
  const double work = std::get<prim::Routine>(call.primitive).work;
  const bool is_dense = spreads || 4 * work >= static_cast<double>(element_count(images.sizes()));
  call.share_out(
      batch * blocks * shares, 8 * work / static_cast<double>(batch * blocks * shares), [&](Range tasks) HWY_ATTR {
        const Scratch<T> rows(kPointsAtOnce * width);
        std::array<AxisTapList<T>, 3> axes;
        axes.fill({{0, T{1}}});
        for (int64_t task = tasks.begin; task < tasks.end; ++task) {
          const int64_t image = task / shares / blocks;
          const int64_t first_channel = task / shares % blocks * width;
          const Range own{first_channel, std::min(channels, first_channel + width)};
          const ChannelBlock<T> block(images, image, own, is_dense);
          spreads ? block.clear() : block.read();
          const Range mine = share(count, shares, task % shares);
          for (int64_t first = mine.begin; first < mine.end; first += kPointsAtOnce) {
            const int64_t length = std::min(kPointsAtOnce, mine.end - first);
            const BlockStrides strides{values.strides()[2], values.strides()[1]};
            void* const lying =
                address_of(values, image * values.strides()[0] + own.begin * strides.column + first * strides.row);
            if (spreads) read_block(lying, values.dtype, strides, rows.get(), width, length, own.size());
            for (int64_t p = 0; p < length; ++p) {
              for (size_t d = 0; d < rank; ++d) points.list(image, first + p, d, axes[3 - rank + d]);
              spreads ? block.spread(axes, &rows[p * width]) : block.sample(axes, &rows[p * width]);
            }
            if (!spreads) write_block(rows.get(), width, lying, values.dtype, strides, length, own.size());
          }
          if (spreads) block.write();
        }
      });
}

bool suits_gathers(const RoutineCall& call) {
  const Tensor& images = call.in[0];
  const auto are_few = [](const Tensor& taps) { return taps.sizes()[1] <= kMostTaps; };
  int64_t reach = 0;
  for (size_t d = 2; d < images.sizes().size(); ++d) reach += images.sizes()[d] * std::abs(images.strides()[d]);
  return images.dtype == DType::F32 && images.sizes()[1] <= kMostGatheredChannels && reach < INT32_MAX &&
         std::all_of(call.in.begin() + 1, call.in.end(), are_few);
}

void sample_by_gathers(const RoutineCall& call) {
  const Tensor& images = call.in[0];
  const Tensor& values = call.out[0];
  const int64_t channels = values.sizes()[1];
  const int64_t count = values.sizes()[2];
  const size_t rank = images.sizes().size() - 2;
  const int64_t blocks = ceil_div(count, kPointsAtOnce);
  const double work = std::get<prim::Routine>(call.primitive).work;
  const int64_t total = values.sizes()[0] * blocks;
  call.share_out(total, 2 * work / static_cast<double>(total), [&](Range tasks) HWY_ATTR {
    const hn::DFromV<Vec<float>> d;
    const hn::RebindToSigned<decltype(d)> di;
    // Every combination of taps, for a block of points. An offset that is outside has the place -1.
    struct Taps {
      std::array<int32_t, kPointsAtOnce> offsets, places;
      std::array<float, kPointsAtOnce> weights;
    };
    std::array<int32_t, kPointsAtOnce> places{};
    std::array<float, kPointsAtOnce> weights{};
    std::vector<Taps> combined(kMostTaps * kMostTaps * kMostTaps);
    std::array<float, kMostGatheredChannels * kPointsAtOnce> sums{};
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t image = task / blocks;
      const int64_t first = task % blocks * kPointsAtOnce;
      const int64_t length = std::min(kPointsAtOnce, count - first);
      combined[0].offsets.fill(0);
      combined[0].places.fill(0);
      combined[0].weights.fill(1);
      int64_t made = 1;
      for (size_t axis = 0; axis < rank; ++axis) {
        const int64_t taps = call.in[1 + 2 * axis].sizes()[1];
        const auto stride = static_cast<int32_t>(images.strides()[2 + axis]);
        // Downwards, so that the first tap, which overwrites what all of them extend, comes last.
        for (int64_t t = taps - 1; t >= 0; --t) {
          const auto read = [&]<class T>(const Tensor& from, std::array<T, kPointsAtOnce>& to) {
            copy_block(&element_of<T>(from, image, t, first), {0, from.strides()[2]}, to.data(), {0, 1}, sizeof(T), 1,
                       length);
          };
          read(call.in[1 + 2 * axis], places);
          read(call.in[2 + 2 * axis], weights);
          for (int64_t k = 0; k < made; ++k) {
            const Taps& from = combined[k];
            Taps& to = combined[t * made + k];
            WEFT_INDEPENDENT
            for (int64_t p = 0; p < length; ++p) {
              to.offsets[p] = from.offsets[p] + std::max(places[p], 0) * stride;
              to.places[p] = from.places[p] | places[p];
              to.weights[p] = from.weights[p] * weights[p];
            }
          }
        }
        made *= taps;
      }
      for (int64_t c = 0; c < channels; ++c) {
        const float* const plane = &element_of<float>(images, image, c);
        for (int64_t p = 0; p < length; p += kLanes<float>) {
          auto sum = hn::Zero(d);
          for (const Taps& tap : std::span(combined).first(made)) {
            const auto is_outside = hn::RebindMask(d, hn::Lt(hn::LoadU(di, &tap.places[p]), hn::Zero(di)));
            const auto pixels = hn::GatherIndex(d, plane, hn::LoadU(di, &tap.offsets[p]));
            sum = hn::MulAdd(hn::IfThenZeroElse(is_outside, pixels), load(&tap.weights[p]), sum);
          }
          store(sum, &sums[c * kPointsAtOnce + p]);
        }
      }
      write_block(sums.data(), kPointsAtOnce, &element_of<float>(values, image, 0, first), values.dtype,
                  {values.strides()[1], values.strides()[2]}, channels, length);
    }
  });
}

}  // namespace

void run_sample(const RoutineCall& call) {
  if (suits_gathers(call)) return sample_by_gathers(call);
  visit_float_type(call.in[0].dtype,
                   [&]<class T>(T) { visit_points<T>(call, ListedPoints<T>(call), call.in[0], call.out[0], false); });
}

void run_spread(const RoutineCall& call) {
  visit_float_type(call.in[0].dtype,
                   [&]<class T>(T) { visit_points<T>(call, ListedPoints<T>(call), call.out[0], call.in[0], true); });
}

void run_align_boxes(const RoutineCall& call) {
  visit_float_type(call.in[0].dtype, [&]<class T>(T) {
    visit_points<T>(call, BoxPoints<T>(call, call.in[0].sizes()), call.in[0], call.out[0], false);
  });
}

void run_spread_boxes(const RoutineCall& call) {
  visit_float_type(call.in[0].dtype, [&]<class T>(T) {
    visit_points<T>(call, BoxPoints<T>(call, call.out[0].sizes()), call.out[0], call.in[0], true);
  });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
