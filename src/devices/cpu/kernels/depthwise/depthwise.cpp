// Convolution whose groups have one channel, or a few that fit in a vector, in all three directions, vectorised over
// channels.
#include <algorithm>
#include <atomic>
#include <numeric>
#include <vector>

#include "devices/cpu/kernels/depthwise/filter.h"
#include "devices/cpu/kernels/depthwise/line.h"
#include "devices/cpu/kernels/factories.h"
#include "devices/cpu/kernels/patch.h"
#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

// Packing or unpacking one weight, in multiply-adds of one element.
constexpr double kFilterMoveCost = 32;

template <class T>
struct LineLoops {
  int64_t taps;
  int64_t advance;
  int64_t columns;
  void (*convolve)(const DepthwiseLine<T>&);
  void (*correlate)(const DepthwiseLine<T>&);

  template <int kTaps, int kAdvance, bool kGrouped>
  static constexpr LineLoops of() {
    using Loops = DepthwiseLoops<T, kTaps, kAdvance, kGrouped>;
    return {kTaps, kAdvance, Loops::kColumns, Loops::convolve, Loops::correlate};
  }
};

// The widest loops that fit a filter row whose pixels are `advance` apart. Single taps fit any.
template <class T>
LineLoops<T> choose_loops(const Taps& taps, int64_t advance, bool grouped, bool single_taps) {
  using L = LineLoops<T>;
  const auto fits = [&](const L& loops) {
    return !single_taps && taps.source_step == 1 && loops.advance == advance && taps.count % loops.taps == 0;
  };
  if constexpr (std::is_same_v<T, float>) {
    static constexpr std::array kSingle{L::template of<7, 1, false>(), L::template of<5, 1, false>(),
                                        L::template of<4, 1, false>(), L::template of<3, 1, false>(),
                                        L::template of<2, 1, false>(), L::template of<7, 2, false>(),
                                        L::template of<5, 2, false>(), L::template of<3, 2, false>()};
    static constexpr std::array kGrouped{L::template of<7, 1, true>(), L::template of<5, 1, true>(),
                                         L::template of<3, 1, true>(), L::template of<2, 1, true>(),
                                         L::template of<3, 2, true>()};
    for (const L& loops : grouped ? std::span<const L>(kGrouped) : kSingle) {
      if (fits(loops)) return loops;
    }
    if (!grouped) return L::template of<1, 1, false>();
  }
  return L::template of<1, 1, true>();
}

// Breaks one thread's tiles into lines. In the gradient of a strided convolution, pixels a stride apart use the same
// taps, so each row is that many interleaved lines, and no product with a zero is formed.
template <class T>
class LineWalker {
 public:
  LineWalker(const SlidingPlan& plan, const PackedFilter<T>& filter, bool single_taps = false)
      : plan_(plan),
        rotation_size_(filter.rotation_size()),
        rotations_(filter.group_width()),
        single_taps_(single_taps) {}

  // What is added to this is fetched during the next walk.
  Prefetcher& prefetcher() { return prefetcher_; }

  // Calls run(loops, line) for each line.
  template <class Run>
  void walk(const ImageTile& tile, const Patch<T>& source, const Patch<T>& target, T* filter, const PostOps* post_ops,
            const Run& run) {
    const SlidingAxis& across = plan_.axis(2);
    const int64_t period = across.backward ? across.stride : 1;
    const int64_t advance = across.backward ? 1 : across.stride;
    const int64_t d = tile.box[0].begin;
    const Taps depths = plan_.axis(0).taps(d);
    const Range columns = tile.box[2];
    const int64_t blocks = period * ceil_div(ceil_div(columns.size(), period), kBlockPixels);
    prefetcher_.spread_over(tile.box[1].size() * blocks * ceil_div(tile.channels.size(), kLanes<T>) * rotations_);
    filter += tile.channels.begin / kLanes<T> * rotations_ * rotation_size_;
    for (int64_t w = columns.begin; w < std::min(columns.end, columns.begin + period); ++w) {
      const Taps taps = across.all_taps(w);
      const LineLoops<T> loops = choose_loops<T>(taps, advance, rotations_ > 1, single_taps_);
      const int64_t column_spacing = loops.taps == 1 ? advance : 1;
      row_groups_.clear();
      for (int64_t t = 0; t < taps.count; t += loops.taps) {
        const int64_t first = taps.source + t * taps.source_step;
        row_groups_.push_back({first * source.steps[2], (taps.tap + t * taps.tap_step) * kLanes<T>,
                               steps_inside(first, column_spacing, across.sources), 0, 0});
      }
      for (int64_t h = tile.box[1].begin; h < tile.box[1].end; ++h) {
        list_groups(depths, plan_.axis(1).taps(h), source, loops.columns);
        T* const staging = staging_for(std::ssize(groups_) * loops.columns, column_spacing * source.steps[2]);
        run(loops, DepthwiseLine<T>{source.data, column_spacing * source.steps[2], target.data + target.offset(d, h, w),
                                    period * target.steps[2], ceil_div(columns.end - w, period), tile.channels.size(),
                                    filter, taps.tap_step * kLanes<T>, rotation_size_, rotations_, groups_, staging,
                                    &prefetcher_, post_ops});
      }
    }
    prefetcher_.clear();
  }

 private:
  // Columns a large power of two apart share a few sets of L1, and would evict each other from one rotation to the
  // next.
  T* staging_for(int64_t vectors, int64_t column_step) {
    constexpr int64_t kWayBytes = 4096;
    constexpr int64_t kWays = 8;
    if (rotations_ < 4) return nullptr;
    const int64_t sets = kWayBytes / std::gcd(column_step * int64_t{sizeof(T)}, kWayBytes);
    return vectors > sets * kWays ? staging_.reserve(vectors * kLanes<T>) : nullptr;
  }

  void list_groups(const Taps& depths, const Taps& rows, const Patch<T>& source, int64_t columns) {
    groups_.clear();
    for (int64_t i = 0; i < depths.count; ++i) {
      for (int64_t j = 0; j < rows.count; ++j) {
        const int64_t offset =
            source.offset(depths.source + i * depths.source_step, rows.source + j * rows.source_step, 0);
        const int64_t row = (depths.tap + i * depths.tap_step) * plan_.axis(1).kernel + rows.tap + j * rows.tap_step;
        for (const TapGroup& group : row_groups_) {
          groups_.push_back({offset + group.source, row * plan_.axis(2).kernel * kLanes<T> + group.filter, group.inside,
                             std::ssize(groups_) * columns * kLanes<T>, 0});
        }
      }
    }
  }

  const SlidingPlan& plan_;
  int64_t rotation_size_;
  int64_t rotations_;
  bool single_taps_;
  std::vector<TapGroup> row_groups_;
  std::vector<TapGroup> groups_;
  GrowingBuffer<T> staging_;
  Prefetcher prefetcher_;
};

prim::PoolWindow window_of(const prim::ConvGeometry& geometry, const Spatial& kernel) {
  return {kernel, geometry.stride, geometry.padding, geometry.dilation, false};
}

std::string name_of(int64_t group_width) { return group_width == 1 ? "depthwise" : "narrow groups"; }

// Conv and ConvInputGrad.
template <class T>
class Depthwise final : public Kernel {
 public:
  Depthwise(const KernelRequest& request, const prim::ConvGeometry& geometry, bool backward)
      : source_(PatchImage::of(request.inputs[0])),
        filter_(request.inputs[1], backward),
        plan_(window_of(geometry, filter_.kernel()), backward, source_.layout.sizes, request.outputs[0].access.sizes(),
              {kLanes<T>, sizeof(T), !source_.is_direct(kLanes<T>), filter_.group_width()}, request.threads) {}

  std::string name() const override { return name_of(filter_.group_width()); }
  PostOpSupport post_op_support() const override {
    return std::is_same_v<T, float> && source_.layout.sizes[1] >= kLanes<T> ? PostOpSupport::WithoutAddend
                                                                            : PostOpSupport::None;
  }
  int64_t packed_bytes() const override { return filter_.size() * int64_t{sizeof(T)}; }
  std::string packed_format() const override { return filter_.format(); }
  void pack(const void* weight, void* packed, const Threads& threads) const override {
    const int parts = parts_for(kFilterMoveCost * static_cast<double>(filter_.size()), threads.count());
    threads.run(
        parts, [&](int part) { filter_.pack(weight, share(filter_.vectors(), parts, part), static_cast<T*>(packed)); });
  }

  void run(const Launch& launch) const override {
    launch.run_parts(plan_.parts(), [&](int part) { run_part(launch, part); });
  }

 private:
  void run_part(const Launch& launch, int part) const {
    Sink& sink = *launch.sink;
    T* const filter = static_cast<T*>(const_cast<void*>(launch.packed));
    const bool in_destination = sink.destination != nullptr && source_.layout.sizes[1] >= kLanes<T>;
    TileStage<T> source(source_, launch.inputs[0]);
    GrowingBuffer<T> buffer;
    LineWalker<T> walker(plan_, filter_);
    const auto rows_of = [&](const ImageTile& tile) {
      int64_t row = tile.image;
      for (size_t a = 0; a < 3; ++a) row = row * plan_.axis(a).targets + tile.box[a].begin;
      return Range{row, row + tile.pixels()};
    };
    const auto destination_of = [&](const ImageTile& tile) {
      return static_cast<T*>(sink.destination) + rows_of(tile).begin * sink.destination_stride + tile.channels.begin;
    };
    const auto destination_range = [&](const ImageTile& tile) {
      constexpr int64_t kSize = sizeof(T);
      return PrefetchRange{destination_of(tile), tile.pixels(), tile.channels.size() * kSize,
                           sink.destination_stride * kSize};
    };
    plan_.for_each_tile(part, [&](const ImageTile& tile, const ImageTile* next) {
      const Range rows = rows_of(tile);
      Prefetcher& prefetcher = walker.prefetcher();
      for (const PrefetchRange& range : sink.ranges_to_prefetch(rows, tile.channels)) prefetcher.add(range);
      if (next != nullptr) {
        if (in_destination) prefetcher.add(destination_range(*next));
        prefetcher.add(source.range(plan_.fresh_source_of(*next)));
      }
      const PostOps post_ops = sink.post_ops.value_or(PostOps{}).from(0, tile.channels.begin);
      const int64_t stride = in_destination ? sink.destination_stride : std::max(tile.channels.size(), kLanes<T>);
      T* const block = in_destination ? destination_of(tile) : buffer.reserve(tile.pixels() * stride);
      walker.walk(tile, source.read(plan_.source_of(tile)), Patch<T>::dense(block, tile, stride), filter,
                  sink.post_ops ? &post_ops : nullptr,
                  [](const LineLoops<T>& loops, const DepthwiseLine<T>& line) { loops.convolve(line); });
      sink.accept(part, block, stride, rows, tile.channels);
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
        filter_(request.outputs[0], false),
        plan_(window_of(geometry, filter_.kernel()), false, x_.layout.sizes, dy_.layout.sizes,
              {kLanes<T>, sizeof(T), !x_.is_direct(kLanes<T>) || !dy_.is_direct(kLanes<T>), filter_.group_width()},
              request.threads) {}

  std::string name() const override { return name_of(filter_.group_width()) + " weight gradient"; }

  // Loops over several taps fill up a short block of dy with zeros, which make a NaN of an infinity in x, in a tap that
  // may not even read it. Loops over single taps are slower, but form no such product.
  void run(const Launch& launch) const override {
    if (!sum(launch, false)) sum(launch, true);
  }

 private:
  // Whether the result is free of NaNs.
  bool sum(const Launch& launch, bool single_taps) const {
    const int parts = plan_.parts();
    const int64_t part_size = round_up(2 * filter_.size(), kAlignment);
    GrowingBuffer<T> buffer;
    T* const sums = buffer.reserve(parts * part_size);
    launch.threads.run(parts, [&](int part) { sum_part(launch, part, sums + part * part_size, single_taps); });

    std::atomic<bool> has_nan = false;
    const int adders = parts_for((kFilterMoveCost + parts) * static_cast<double>(filter_.size()), parts);
    launch.threads.run(adders, [&](int adder) {
      GrowingBuffer<T> staging;
      const Range vectors = share(filter_.vectors(), adders, adder);
      for (int64_t v = vectors.begin; v < vectors.end; ++v) {
        T* const total = sums + v * filter_.vector_size();
        for (int part = 1; part < parts; ++part) drain(total + part * part_size, total, filter_.vector_size());
        if (holds_nan(total, filter_.vector_size())) has_nan = true;
        filter_.unpack(v, total, launch.outputs[0], staging);
      }
    });
    return !has_nan;
  }

  static bool holds_nan(const T* values, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes<T>) {
      if (!hn::AllTrue(Tag<T>(), hn::Eq(load(values + i), load(values + i)))) return true;
    }
    return false;
  }

  static void drain(T* from, T* to, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes<T>) {
      store(hn::Add(load(to + i), load(from + i)), to + i);
      store(splat(T{}), from + i);
    }
  }

  // Sums in two levels, so that the rounding error stays small over millions of pixels.
  void sum_part(const Launch& launch, int part, T* total, bool single_taps) const {
    constexpr int64_t kPixelsPerLevel = 2048;
    T* const recent = total + filter_.size();
    std::fill_n(total, 2 * filter_.size(), T{});
    TileStage<T> x(x_, launch.inputs[0]);
    TileStage<T> dy(dy_, launch.inputs[1]);
    LineWalker<T> walker(plan_, filter_, single_taps);
    int64_t elements = 0;
    plan_.for_each_tile(part, [&](const ImageTile& tile, const ImageTile* next) {
      if (next != nullptr) {
        walker.prefetcher().add(x.range(plan_.fresh_source_of(*next)));
        walker.prefetcher().add(dy.range(*next));
      }
      walker.walk(tile, x.read(plan_.source_of(tile)), dy.read(tile), recent, nullptr,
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
    const int64_t width = sizes[1];
    const bool is_narrow = width == 1 || (width > 1 && geometry.groups > 1 && kLanes<T> % width == 0);
    return is_narrow && sizes[0] == geometry.groups * width &&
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
