// ConvWeightGrad by F(3x3, 4x4): each tile of dy is a filter that runs over its patch of x. The sum over the tiles is
// taken at the points, before interpolating.
#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "core/memory.h"
#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/kernels/winograd/blocking.h"
#include "devices/cpu/kernels/winograd/filter.h"
#include "devices/cpu/kernels/winograd/weight_guard.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {
namespace {

// Beyond this share of its work, the direct kernel is quicker than compute_pairs().
constexpr double kMostSparseWork = 0.5;

void add_to(float* sums, const float* terms, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<float>) store(hn::Add(load(sums + i), load(terms + i)), sums + i);
}

class WeightGradient final : public Kernel {
 public:
  WeightGradient(const KernelRequest& request, const Image& dy, const Spatial& padding, const Blocking& blocking)
      : filter_(request.outputs[0], true),
        grid_(dy),
        x_(Image(request.inputs[0]), -padding[1], -padding[2]),
        dy_(dy, 0, 0),
        blocking_(blocking),
        channels_{0, filter_.rows()},
        scratch_(plan_scratch()),
        direct_(make_conv_weight_grad(request)) {}

  std::string name() const override { return name_of(blocking_.weights); }

  void run(const Launch& launch) const override {
    const bool has_partials =
        blocking_.tile_parts > 1 || (blocking_.weights != Weights::Whole && blocking_.block_tiles < grid_.count());
    const Storage storage = has_partials ? allocate(blocking_.tile_parts * partial_size() * kFloatBytes) : nullptr;
    auto* const partials = static_cast<float*>(storage.get());
    std::vector<std::unique_ptr<Norms>> norms(blocking_.parts());
    Findings findings{{filter_.rows(), filter_.columns()}};
    launch.threads.run(blocking_.parts(), [&](int part) HWY_ATTR {
      const Storage scratch = allocate_scratch(scratch_.size * kFloatBytes);
      float* const partial = has_partials ? partials + part / blocking_.column_parts * partial_size() : nullptr;
      norms[part] = std::make_unique<Norms>(
          Norms{{x_.image(), grid_}, {pairing(launch, false), blocking_.columns_of(part, filter_.columns())}});
      Part(*this, launch, part, static_cast<float*>(scratch.get()), partial, *norms[part], findings).run();
    });
    const Norms& all = merge(norms, launch.threads);
    if (blocking_.tile_parts > 1) add_partials(launch, partials, all, findings);
    if (findings.needs_direct) return direct_->run(launch);
    if (findings.failed.is_empty()) return;
    const SortedPairs pairs = sort_pairs(std::move(findings.failed), all.x, all.dy, filter_.columns());
    if (pairs.work > kMostSparseWork) return direct_->run(launch);
    auto* const gradient = static_cast<float*>(launch.outputs[0]);
    compute_pairs(pairing(launch, true), pairs.by_x, filter_.layout(), gradient, launch.threads);
    compute_pairs(pairing(launch, false), pairs.by_dy, filter_.layout(), gradient, launch.threads);
  }

 private:
  // Where things lie in a thread's scratch memory, after the transformed patches.
  struct Scratch {
    int64_t filters;
    int64_t sums;
    int64_t staging;
    int64_t size;
  };

  struct Norms {
    SourceNorms x;
    GradientNorms dy;
  };

  // One thread's share of one run.
  class Part {
   public:
    Part(const WeightGradient& kernel, const Launch& launch, int index, float* scratch, float* partial, Norms& norms,
         Findings& findings)
        : kernel_(kernel),
          launch_(launch),
          keeps_points_(kernel.blocking_.weights == Weights::Whole),
          tiles_(kernel.blocking_.tiles_of(index, kernel.grid_.count())),
          columns_(kernel.blocking_.columns_of(index, kernel.filter_.columns())),
          patches_{scratch, kernel.blocking_.block_tiles, kernel.blocking_.slice},
          partial_(partial),
          filters_(scratch + kernel.scratch_.filters),
          sums_(scratch + kernel.scratch_.sums),
          staging_(scratch + kernel.scratch_.staging),
          norms_(norms),
          guard_(kernel.pairing(launch, true), findings) {}

    void run() {
      next_.assign(kernel_.grid_, piece_of(tiles_, tiles_.begin, patches_.tiles));
      for (int64_t tile = tiles_.begin; tile < tiles_.end; tile += patches_.tiles) {
        const Range tiles = piece_of(tiles_, tile, patches_.tiles);
        std::swap(block_, next_);
        next_.assign(kernel_.grid_, piece_of(tiles_, tiles.end, patches_.tiles));
        float* next_sums = sums_;
        for (int64_t column = columns_.begin; column < columns_.end; column += kBlockColumns) {
          const Range columns = piece_of(columns_, column, kBlockColumns);
          const Planes filters = Planes::of(filters_, tiles.size(), columns.size());
          kernel_.dy_.read(launch_.inputs[1], block_, columns, filters, staging_, norms_.dy);
          if (is_final_after(tiles)) bounds_ = norms_.dy.of(columns);
          for (Range channels = slice_from(0); channels.size() > 0; channels = slice_from(channels.end)) {
            const bool is_first_use = column == columns_.begin;
            const Product product{patches_.of(channels),
                                  Planes::of(next_sums, channels.size(), columns.size()),
                                  block_.users(),
                                  channels.size(),
                                  keeps_points_ && tile > tiles_.begin,
                                  is_first_use && channels.end < kernel_.channels_.end};
            if (keeps_points_) next_sums += kernel_.sums_size();
            if (is_first_use) kernel_.x_.read(launch_.inputs[0], block_, channels, product.left, staging_, norms_.x);
            prefetch_next(tiles, channels, columns);
            multiplier_.multiply_over_tiles(product, filters);
            if (interpolates_after(tiles)) finish(tiles, channels, columns, product.sums);
          }
        }
      }
    }

   private:
    Range slice_from(int64_t channel) const { return piece_of(kernel_.channels_, channel, patches_.width); }
    bool interpolates_after(Range tiles) const { return !keeps_points_ || tiles.end == tiles_.end; }
    bool has_partial_before(Range tiles) const { return !keeps_points_ && tiles.begin > tiles_.begin; }
    bool is_final_after(Range tiles) const { return kernel_.blocking_.tile_parts == 1 && tiles.end == tiles_.end; }

    // Lists what the transforms after this slice's products will touch.
    void prefetch_next(Range tiles, Range channels, Range columns) {
      if (is_final_after(tiles))
        kernel_.filter_.prefetch(launch_.outputs[0], channels, columns, multiplier_.prefetcher());
      if (has_partial_before(tiles) || (interpolates_after(tiles) && !is_final_after(tiles))) {
        multiplier_.prefetcher().add({partial_ + kernel_.partial_offset(channels.begin, columns), 1,
                                      channels.size() * kTaps * round_up(columns.size(), kLanes<float>) * kFloatBytes,
                                      0});
      }
      if (channels.end < kernel_.channels_.end) {
        if (columns.begin == columns_.begin)
          kernel_.x_.prefetch(launch_.inputs[0], block_, slice_from(channels.end), multiplier_.prefetcher());
      } else if (columns.end < columns_.end) {
        kernel_.dy_.prefetch(launch_.inputs[1], block_, piece_of(columns_, columns.end, kBlockColumns),
                             multiplier_.prefetcher());
      } else {
        kernel_.dy_.prefetch(launch_.inputs[1], next_, piece_of(columns_, columns_.begin, kBlockColumns),
                             multiplier_.prefetcher());
        kernel_.x_.prefetch(launch_.inputs[0], next_, slice_from(0), multiplier_.prefetcher());
      }
    }

    void finish(Range tiles, Range channels, Range columns, const Planes& sums) {
      std::array<float*, kTaps> taps;
      for (int64_t tap = 0; tap < kTaps; ++tap) taps[tap] = staging_ + tap * sums.pitch;
      for (int64_t first = channels.begin; first < channels.end; first += kChunkRows) {
        const Range rows = piece_of(channels, first, kChunkRows);
        for (int64_t c = rows.begin; c < rows.end; ++c) {
          interpolate<kFilterSide>(sums.row(c - channels.begin), sums.stride, columns.size(), taps.data(),
                                   (c - first) * kTaps * sums.pitch);
        }
        const int64_t size = rows.size() * kTaps * sums.pitch;
        const int64_t offset = kernel_.partial_offset(first, columns);
        if (has_partial_before(tiles)) add_to(staging_, partial_ + offset, size);
        if (is_final_after(tiles)) {
          guard_.review(norms_.x, bounds_, rows, columns, staging_);
          kernel_.filter_.write(staging_, launch_.outputs[0], rows, columns);
        } else {
          std::copy_n(staging_, size, partial_ + offset);
        }
      }
    }

    const WeightGradient& kernel_;
    const Launch& launch_;
    bool keeps_points_;
    Range tiles_;
    Range columns_;
    TileBlock block_;
    TileBlock next_;
    Slices patches_;
    float* partial_;
    float* filters_;  // the transformed tiles of dy
    float* sums_;
    float* staging_;  // for one transform at a time
    PlaneMultiplier multiplier_;
    Norms& norms_;
    WeightGuard guard_;
    FilterBounds bounds_{};  // of the columns in hand, once all their tiles are read
  };

  Pairing pairing(const Launch& launch, bool lists_x) const {
    return Pairing::of(x_.image(), dy_.image(), x_.origin(), launch.inputs, lists_x);
  }

  int64_t block_columns() const { return std::min(filter_.columns(), kBlockColumns); }
  // For one slice and one block of columns.
  int64_t sums_size() const { return Planes::size(blocking_.slice, block_columns()); }

  Scratch plan_scratch() const {
    const int64_t blocks = ceil_div(blocking_.columns_of(0, filter_.columns()).size(), kBlockColumns) *
                           ceil_div(channels_.size(), blocking_.slice);
    Scratch scratch{};
    scratch.filters = Slices{nullptr, blocking_.block_tiles, blocking_.slice}.size(channels_.size());
    scratch.sums = scratch.filters + Planes::size(blocking_.block_tiles, block_columns());
    scratch.staging = scratch.sums + (blocking_.weights == Weights::Whole ? blocks : 1) * sums_size();
    scratch.size =
        scratch.staging + std::max({x_.staging_size(blocking_.slice), dy_.staging_size(block_columns()), kChunkSize});
    return scratch;
  }

  // The gradient from some of the tiles is held as one block of FilterMatrix for each block of columns.
  int64_t partial_size() const { return channels_.size() * kTaps * round_up(filter_.columns(), kLanes<float>); }

  int64_t partial_offset(int64_t channel, Range columns) const {
    return (columns.begin * channels_.size() + channel * round_up(columns.size(), kLanes<float>)) * kTaps;
  }

  // In a tree of two levels, so that no thread reads and frees all that the others made.
  const Norms& merge(std::vector<std::unique_ptr<Norms>>& parts, const Threads& threads) const {
    const auto absorb = [&](int into, int part) {
      // The parts that share their tiles have all seen the same x.
      if (part % blocking_.column_parts == 0) parts[into]->x.merge(parts[part]->x);
      parts[into]->dy.merge(parts[part]->dy);
      parts[part].reset();
    };
    const int group = static_cast<int>(round_up(8, blocking_.column_parts));
    threads.run(static_cast<int>(ceil_div(blocking_.parts(), group)), [&](int index) {
      const int first = index * group;
      for (int part = first + 1; part < std::min(first + group, blocking_.parts()); ++part) absorb(first, part);
    });
    for (int first = group; first < blocking_.parts(); first += group) absorb(0, first);
    return *parts[0];
  }

  void add_partials(const Launch& launch, float* partials, const Norms& norms, Findings& findings) const {
    const int64_t blocks = ceil_div(filter_.columns(), kBlockColumns);
    const int64_t height = std::clamp<int64_t>(channels_.size() * blocks / blocking_.parts(), 1, kChunkRows);
    const int64_t chunks = ceil_div(channels_.size(), height);
    const int64_t total = chunks * blocks;
    launch.threads.run(blocking_.parts(), [&](int part) HWY_ATTR {
      const Range mine = share(total, blocking_.parts(), part);
      WeightGuard guard(pairing(launch, true), findings);
      FilterBounds bounds{};
      for (int64_t i = mine.begin; i < mine.end; ++i) {
        const Range columns = piece_of({0, filter_.columns()}, i / chunks * kBlockColumns, kBlockColumns);
        const Range rows = piece_of(channels_, i % chunks * height, height);
        float* const sums = partials + partial_offset(rows.begin, columns);
        for (int other = 1; other < blocking_.tile_parts; ++other) {
          add_to(sums, sums + other * partial_size(), rows.size() * kTaps * round_up(columns.size(), kLanes<float>));
        }
        if (i == mine.begin || rows.begin == 0) bounds = norms.dy.of(columns);
        guard.review(norms.x, bounds, rows, columns, sums);
        filter_.write(sums, launch.outputs[0], rows, columns);
      }
    });
  }

  FilterMatrix filter_;
  TileGrid grid_;
  TileReader<kPatchSide> x_;
  TileReader<kTileSide> dy_;
  Blocking blocking_;
  Range channels_;  // of x
  Scratch scratch_;
  std::unique_ptr<Kernel> direct_;  // takes over where few of the sums can be kept
};

}  // namespace

std::unique_ptr<Kernel> make_weight_gradient(const KernelRequest& request, const Blocking& blocking) {
  return std::make_unique<WeightGradient>(request, Image(request.inputs[1]),
                                          std::get<prim::ConvWeightGrad>(request.primitive).geometry.padding, blocking);
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
