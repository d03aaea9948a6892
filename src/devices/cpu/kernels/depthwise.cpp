// Convolution with one channel to a group, in all three directions, vectorised over channels.
#include <algorithm>
#include <vector>

#include "devices/cpu/kernels/depthwise_line.h"
#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/kernels/patch.h"
#include "devices/cpu/kernels/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

template <class T>
struct LineLoops {
  int64_t taps;
  int64_t advance;
  void (*convolve)(const DepthwiseLine<T>&);
  void (*correlate)(const DepthwiseLine<T>&);

  template <int kTaps, int kAdvance>
  static constexpr LineLoops of() {
    using Loops = DepthwiseLoops<T, kTaps, kAdvance>;
    return {kTaps, kAdvance, Loops::convolve, Loops::correlate};
  }
};

// The widest loops that fit a filter row whose pixels are `advance` apart. Single taps fit any.
template <class T>
LineLoops<T> choose_loops(const Taps& taps, int64_t advance) {
  using L = LineLoops<T>;
  if constexpr (std::is_same_v<T, float>) {
    static constexpr std::array kWide{L::template of<7, 1>(), L::template of<5, 1>(), L::template of<4, 1>(),
                                      L::template of<3, 1>(), L::template of<2, 1>(), L::template of<7, 2>(),
                                      L::template of<5, 2>(), L::template of<3, 2>()};
    for (const L& loops : kWide) {
      if (taps.source_step == 1 && loops.advance == advance && taps.count % loops.taps == 0) return loops;
    }
  }
  return L::template of<1, 1>();
}

// The weight, or its gradient, as [channel vector][tap][lane].
template <class T>
class PackedFilter {
 public:
  explicit PackedFilter(const OperandSpec& weight) : image_(PatchImage::of(weight)) {
    std::swap(image_.layout.sizes[0], image_.layout.sizes[1]);
    std::swap(image_.layout.strides[0], image_.layout.strides[1]);
  }

  Spatial kernel() const { return {image_.layout.sizes[2], image_.layout.sizes[3], image_.layout.sizes[4]}; }
  int64_t vectors() const { return ceil_div(image_.layout.sizes[1], kLanes<T>); }
  int64_t vector_size() const { return kernel()[0] * kernel()[1] * kernel()[2] * kLanes<T>; }
  int64_t size() const { return vectors() * vector_size(); }

  void pack(const void* weight, T* packed) const {
    std::fill_n(packed, vector_size(), T{});  // for fewer channels than lanes
    for (int64_t v = 0; v < vectors(); ++v) read_tile(image_, weight, tile(v), packed + v * vector_size(), kLanes<T>);
  }

  // Leaves out the lanes that overlap the vector before, which another thread may be writing.
  void unpack(int64_t vector, const T* packed, void* weight) const {
    ImageTile part = tile(vector);
    const int64_t overlap = vector * kLanes<T> - part.channels.begin;
    part.channels.begin += overlap;
    write_tile(packed + overlap, kLanes<T>, image_, weight, part);
  }

 private:
  ImageTile tile(int64_t vector) const {
    const Dims& sizes = image_.layout.sizes;
    const int64_t first = vector_start<T>(vector, sizes[1]);
    return {0, {first, std::min(first + kLanes<T>, sizes[1])}, {Range{0, sizes[2]}, {0, sizes[3]}, {0, sizes[4]}}};
  }

  PatchImage image_;
};

// Breaks one thread's tiles into lines. In the gradient of a strided convolution, pixels a stride apart use the same
// taps, so each row is that many interleaved lines, and no product with a zero is formed.
template <class T>
class LineWalker {
 public:
  LineWalker(const SlidingPlan& plan, const PackedFilter<T>& filter)
      : plan_(plan), filter_size_(filter.vector_size()) {}

  // Calls run(loops, line) for each line.
  template <class Run>
  void walk(const ImageTile& tile, const Patch<T>& source, const Patch<T>& target, T* filter, const Run& run) {
    const SlidingAxis& across = plan_.axis(2);
    const int64_t period = across.backward ? across.stride : 1;
    const int64_t advance = across.backward ? 1 : across.stride;
    const int64_t d = tile.box[0].begin;
    const Taps depths = plan_.axis(0).taps(d);
    const Range columns = tile.box[2];
    const std::span prefetchers(prefetchers_.data(), plan_.outgrows_cache() ? prefetchers_.size() : 0);
    if (!prefetchers.empty()) aim_past(tile, source, target);
    filter += tile.channels.begin / kLanes<T> * filter_size_;
    for (int64_t w = columns.begin; w < std::min(columns.end, columns.begin + period); ++w) {
      const Taps taps = across.all_taps(w);
      const LineLoops<T> loops = choose_loops<T>(taps, advance);
      const int64_t column_spacing = loops.taps == 1 ? advance : 1;
      row_groups_.clear();
      for (int64_t t = 0; t < taps.count; t += loops.taps) {
        const int64_t first = taps.source + t * taps.source_step;
        row_groups_.push_back({first * source.steps[2], (taps.tap + t * taps.tap_step) * kLanes<T>,
                               steps_inside(first, column_spacing, across.sources), 0});
      }
      for (int64_t h = tile.box[1].begin; h < tile.box[1].end; ++h) {
        list_groups(depths, plan_.axis(1).taps(h), source);
        run(loops, DepthwiseLine<T>{source.data, column_spacing * source.steps[2], target.data + target.offset(d, h, w),
                                    period * target.steps[2], ceil_div(columns.end - w, period), tile.channels.size(),
                                    filter, taps.tap_step * kLanes<T>, filter_size_, groups_, prefetchers});
      }
    }
  }

 private:
  // Tiles of a dense tensor follow each other in memory, so what the next one needs lies just past this one's.
  void aim_past(const ImageTile& tile, const Patch<T>& source, const Patch<T>& target) {
    const auto& [depths, rows, columns] = tile.box;
    const int64_t channels = tile.channels.size();
    const int64_t steps = tile.pixels() * channels / (kBlockPixels * kLanes<T>);
    const auto aim = [&](Prefetcher& prefetcher, const Patch<T>& patch, int64_t offset, int64_t pixels) {
      if (!patch.in_place || patch.steps[2] != channels) return;
      prefetcher.aim(reinterpret_cast<uintptr_t>(patch.data) + offset * sizeof(T), pixels * channels * sizeof(T),
                     steps);
    };
    const auto in_source = [&](int64_t pixels) {
      return pixels * plan_.axis(1).sources * plan_.axis(2).sources / (plan_.axis(1).targets * plan_.axis(2).targets);
    };
    const ImageTile reached = plan_.source_of(tile);
    aim(prefetchers_[0], source, source.offset(reached.box[0].end - 1, reached.box[1].end, in_source(columns.begin)),
        in_source(tile.pixels()));
    aim(prefetchers_[1], target, target.offset(depths.begin, rows.end - 1, columns.end), tile.pixels());
  }

  void list_groups(const Taps& depths, const Taps& rows, const Patch<T>& source) {
    groups_.clear();
    for (int64_t i = 0; i < depths.count; ++i) {
      for (int64_t j = 0; j < rows.count; ++j) {
        const int64_t offset =
            source.offset(depths.source + i * depths.source_step, rows.source + j * rows.source_step, 0);
        const int64_t row = (depths.tap + i * depths.tap_step) * plan_.axis(1).kernel + rows.tap + j * rows.tap_step;
        for (const TapGroup& group : row_groups_) {
          groups_.push_back(
              {offset + group.source, row * plan_.axis(2).kernel * kLanes<T> + group.filter, group.inside, 0});
        }
      }
    }
  }

  const SlidingPlan& plan_;
  int64_t filter_size_;
  std::vector<TapGroup> row_groups_;
  std::vector<TapGroup> groups_;
  std::array<Prefetcher, 2> prefetchers_;
};

prim::PoolWindow window_of(const prim::ConvGeometry& geometry, const Spatial& kernel) {
  return {kernel, geometry.stride, geometry.padding, geometry.dilation, false};
}

// Conv and ConvInputGrad.
template <class T>
class Depthwise final : public Kernel {
 public:
  Depthwise(const KernelRequest& request, const prim::ConvGeometry& geometry, bool backward)
      : source_(PatchImage::of(request.inputs[0])),
        filter_(request.inputs[1]),
        plan_(window_of(geometry, filter_.kernel()), backward, source_.layout.sizes, request.outputs[0].access.sizes(),
              {kLanes<T>, sizeof(T), !source_.is_direct(kLanes<T>)}, request.threads) {}

  std::string name() const override { return "depthwise"; }
  int64_t packed_bytes() const override { return filter_.size() * int64_t{sizeof(T)}; }
  std::string packed_format() const override { return "depthwise " + std::to_string(kLanes<T>); }
  void pack(const void* weight, void* packed, const Threads& /*threads*/) const override {
    filter_.pack(weight, static_cast<T*>(packed));
  }

  void run(const Launch& launch) const override {
    launch.threads.run(plan_.parts(), [&](int part) { run_part(launch, part); });
  }

 private:
  void run_part(const Launch& launch, int part) const {
    Sink& sink = *launch.sink;
    T* const filter = static_cast<T*>(const_cast<void*>(launch.packed));
    const bool at_home = sink.home != nullptr && source_.layout.sizes[1] >= kLanes<T>;
    TileStage<T> source(source_, launch.inputs[0]);
    GrowingBuffer<T> buffer;
    LineWalker<T> walker(plan_, filter_);
    plan_.for_each_tile(part, [&](const ImageTile& tile) {
      int64_t row = tile.image;
      for (size_t a = 0; a < 3; ++a) row = row * plan_.axis(a).targets + tile.box[a].begin;
      const int64_t stride = at_home ? sink.home_stride : std::max(tile.channels.size(), kLanes<T>);
      T* const block = at_home ? static_cast<T*>(sink.home) + row * stride + tile.channels.begin
                               : buffer.reserve(tile.pixels() * stride);
      Patch<T> target = Patch<T>::dense(block, tile, stride);
      target.in_place = at_home;
      walker.walk(tile, source.read(plan_.source_of(tile)), target, filter,
                  [](const LineLoops<T>& loops, const DepthwiseLine<T>& line) { loops.convolve(line); });
      sink.accept(part, block, stride, {row, row + tile.pixels()}, tile.channels);
    });
  }

  PatchImage source_;
  PackedFilter<T> filter_;
  SlidingPlan plan_;
};

// Each part sums over its own tiles, and the parts' sums are then added in order.
template <class T>
class DepthwiseWeightGrad final : public Kernel {
 public:
  DepthwiseWeightGrad(const KernelRequest& request, const prim::ConvGeometry& geometry)
      : x_(PatchImage::of(request.inputs[0])),
        dy_(PatchImage::of(request.inputs[1])),
        filter_(request.outputs[0]),
        plan_(window_of(geometry, filter_.kernel()), false, x_.layout.sizes, dy_.layout.sizes,
              {kLanes<T>, sizeof(T), !x_.is_direct(kLanes<T>) || !dy_.is_direct(kLanes<T>)}, request.threads) {}

  std::string name() const override { return "depthwise weight gradient"; }

  void run(const Launch& launch) const override {
    const int parts = plan_.parts();
    const int64_t part_size = round_up(2 * filter_.size(), kAlignment);
    GrowingBuffer<T> buffer;
    T* const sums = buffer.reserve(parts * part_size);
    launch.threads.run(parts, [&](int part) { sum_part(launch, part, sums + part * part_size); });

    const int adders = parts_for(static_cast<double>(parts * filter_.size()), parts);
    launch.threads.run(adders, [&](int adder) {
      const Range vectors = share(filter_.vectors(), adders, adder);
      for (int64_t v = vectors.begin; v < vectors.end; ++v) {
        T* const total = sums + v * filter_.vector_size();
        for (int part = 1; part < parts; ++part) drain(total + part * part_size, total, filter_.vector_size());
        filter_.unpack(v, total, launch.outputs[0]);
      }
    });
  }

 private:
  static void drain(T* from, T* to, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes<T>) {
      store(hn::Add(load(to + i), load(from + i)), to + i);
      store(splat(T{}), from + i);
    }
  }

  // Sums in two levels, so that the rounding error stays small over millions of pixels.
  void sum_part(const Launch& launch, int part, T* total) const {
    constexpr int64_t kPixelsPerLevel = 2048;
    T* const recent = total + filter_.size();
    std::fill_n(total, 2 * filter_.size(), T{});
    TileStage<T> x(x_, launch.inputs[0]);
    TileStage<T> dy(dy_, launch.inputs[1]);
    LineWalker<T> walker(plan_, filter_);
    int64_t elements = 0;
    plan_.for_each_tile(part, [&](const ImageTile& tile) {
      walker.walk(tile, x.read(plan_.source_of(tile)), dy.read(tile), recent,
                  [](const LineLoops<T>& loops, const DepthwiseLine<T>& line) { loops.correlate(line); });
      elements += tile.pixels() * tile.channels.size();
      if (elements < kPixelsPerLevel * x_.layout.sizes[1]) return;
      drain(recent, total, filter_.size());
      elements = 0;
    });
    drain(recent, total, filter_.size());
  }

  PatchImage x_;
  PatchImage dy_;
  PackedFilter<T> filter_;
  SlidingPlan plan_;
};

template <class T>
std::unique_ptr<Kernel> make_typed(const KernelRequest& request) {
  const auto takes = [&](const prim::ConvGeometry& geometry, const OperandSpec& weight) {
    const Dims sizes = weight.access.sizes();
    return sizes[0] == geometry.groups && sizes[1] == 1 &&
           is_ordinary(window_of(geometry, {sizes[2], sizes[3], sizes[4]}), request);
  };
  if (const auto* conv = std::get_if<prim::Conv>(&request.primitive)) {
    if (takes(conv->geometry, request.inputs[1])) return std::make_unique<Depthwise<T>>(request, conv->geometry, false);
  } else if (const auto* input = std::get_if<prim::ConvInputGrad>(&request.primitive)) {
    if (takes(input->geometry, request.inputs[1]))
      return std::make_unique<Depthwise<T>>(request, input->geometry, true);
  } else if (const auto* weight = std::get_if<prim::ConvWeightGrad>(&request.primitive)) {
    if (takes(weight->geometry, request.outputs[0])) {
      return std::make_unique<DepthwiseWeightGrad<T>>(request, weight->geometry);
    }
  }
  return nullptr;
}

}  // namespace

std::unique_ptr<Kernel> make_depthwise(const KernelRequest& request) {
  const DType dtype = request.inputs[0].dtype;
  if (!is_float(dtype)) return nullptr;
  return dtype == DType::F64 ? make_typed<double>(request) : make_typed<float>(request);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
