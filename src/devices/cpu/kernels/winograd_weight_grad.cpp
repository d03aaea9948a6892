// ConvWeightGrad by F(3x3, 4x4): each tile of dy is a filter that runs over its patch of x. The sum over the tiles is
// taken at the points, before interpolating.
#include <algorithm>
#include <array>

#include "core/memory.h"
#include "devices/cpu/kernels/simd.h"
#include "devices/cpu/kernels/winograd.h"
#include "devices/cpu/kernels/winograd_filter.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

void add_to(float* sums, const float* terms, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<float>) store(hn::Add(load(sums + i), load(terms + i)), sums + i);
}

class WeightGradient final : public Kernel {
 public:
  WeightGradient(const KernelRequest& request, const Image& dy, const Spatial& padding, const Blocking& blocking)
      : filter_(request.outputs[0], true),
        grid_{dy.sizes[0], dy.sizes[2], dy.sizes[3]},
        x_(Image(request.inputs[0]), grid_, kPatchSide, -padding[1], -padding[2]),
        dy_(dy, grid_, kTileSide, 0, 0),
        blocking_(blocking),
        channels_{0, filter_.rows()} {}

  std::string name() const override {
    return blocking_.keeps_points ? "winograd, interpolated at the end" : "winograd, interpolated in cache";
  }

  void run(const Launch& launch) const override {
    const bool has_partials =
        blocking_.tile_parts > 1 || (!blocking_.keeps_points && blocking_.block_tiles < grid_.count());
    const Storage storage = has_partials ? allocate(blocking_.tile_parts * partial_size() * kFloatBytes) : nullptr;
    auto* const partials = static_cast<float*>(storage.get());
    launch.threads.run(blocking_.parts(), [&](int part) HWY_ATTR { Part(*this, launch, part, partials).run(); });
    if (blocking_.tile_parts > 1) add_partials(launch, partials);
  }

 private:
  // One thread's share of one run.
  class Part {
   public:
    Part(const WeightGradient& kernel, const Launch& launch, int index, float* partials)
        : kernel_(kernel),
          launch_(launch),
          keeps_points_(kernel.blocking_.keeps_points),
          tiles_(kernel.blocking_.tiles_of(index, kernel.grid_.count())),
          columns_(kernel.blocking_.columns_of(index, kernel.filter_.columns())),
          patches_{nullptr, kernel.blocking_.block_tiles, kernel.blocking_.slice},
          partial_(partials + index / kernel.blocking_.column_parts * kernel.partial_size()) {
      const int64_t width = std::min(kBlockColumns, columns_.size());
      const int64_t channels = kernel.channels_.size();
      const int64_t patches = patches_.size(channels);
      const int64_t filters = Planes::size(patches_.tiles, width);
      sums_size_ = Planes::size(patches_.width, width);
      const int64_t blocks = ceil_div(channels, patches_.width) * ceil_div(columns_.size(), kBlockColumns);
      const int64_t sums = sums_size_ * (keeps_points_ ? blocks : 1);
      const int64_t room =
          std::max({kernel.x_.room_size(channels), kernel.dy_.room_size(width), kChunkRows * kTaps * kBlockColumns});
      storage_ = allocate((patches + filters + sums + room) * kFloatBytes);
      patches_.data = static_cast<float*>(storage_.get());
      filters_ = patches_.data + patches;
      sums_ = filters_ + filters;
      room_ = sums_ + sums;
    }

    void run() {
      for (int64_t tile = tiles_.begin; tile < tiles_.end; tile += patches_.tiles) {
        const Range tiles = piece_of(tiles_, tile, patches_.tiles);
        kernel_.x_.read(launch_.inputs[0], tiles, kernel_.channels_, patches_, room_);
        float* next_sums = sums_;
        for (int64_t column = columns_.begin; column < columns_.end; column += kBlockColumns) {
          const Range columns = piece_of(columns_, column, kBlockColumns);
          const Slices filters{filters_, tiles.size(), columns.size()};
          kernel_.dy_.read(launch_.inputs[1], tiles, columns, filters, room_);
          for (int64_t slice = 0; slice * patches_.width < kernel_.channels_.end; ++slice) {
            const Range channels = piece_of(kernel_.channels_, slice * patches_.width, patches_.width);
            const Planes sums = Planes::of(next_sums, channels.size(), columns.size());
            if (keeps_points_) next_sums += sums_size_;
            wish_next(tiles, channels, columns);
            multiply_planes({patches_[slice], true, filters[0], sums, keeps_points_ && tile > tiles_.begin,
                             Extent{channels.size(), columns.size(), tiles.size()}},
                            wishes_);
            if (interpolates_after(tiles)) finish(tiles, channels, columns, sums);
          }
        }
      }
    }

   private:
    bool interpolates_after(Range tiles) const { return !keeps_points_ || tiles.end == tiles_.end; }
    bool has_partial_before(Range tiles) const { return !keeps_points_ && tiles.begin > tiles_.begin; }
    bool is_final_after(Range tiles) const { return kernel_.blocking_.tile_parts == 1 && tiles.end == tiles_.end; }

    // Lists what the transforms after this slice's products will touch.
    void wish_next(Range tiles, Range channels, Range columns) {
      if (is_final_after(tiles)) kernel_.filter_.wish(launch_.outputs[0], channels, columns, wishes_);
      if (has_partial_before(tiles) || (interpolates_after(tiles) && !is_final_after(tiles))) {
        wishes_.add(partial_ + kernel_.partial_offset(channels.begin, columns), 1,
                    channels.size() * kTaps * round_up(columns.size(), kLanes<float>) * kFloatBytes, 0);
      }
      const bool ends_block = columns.end == columns_.end;
      const Range next = ends_block ? piece_of(tiles_, tiles.end, patches_.tiles) : tiles;
      // Each slice fetches its share of the next tiles.
      const int64_t total = kernel_.channels_.end;
      const Range mine{next.begin + next.size() * channels.begin / total,
                       next.begin + next.size() * channels.end / total};
      if (ends_block) kernel_.x_.wish(launch_.inputs[0], mine, kernel_.channels_, wishes_);
      kernel_.dy_.wish(launch_.inputs[1], mine,
                       piece_of(columns_, ends_block ? columns_.begin : columns.end, kBlockColumns), wishes_);
    }

    void finish(Range tiles, Range channels, Range columns, const Planes& sums) const {
      std::array<float*, kTaps> taps;
      for (int64_t tap = 0; tap < kTaps; ++tap) taps[tap] = room_ + tap * sums.pitch;
      for (int64_t first = channels.begin; first < channels.end; first += kChunkRows) {
        const Range rows = piece_of(channels, first, kChunkRows);
        for (int64_t c = rows.begin; c < rows.end; ++c) {
          interpolate<kFilterSide>(sums.row(c - channels.begin), sums.stride, columns.size(), taps.data(),
                                   (c - first) * kTaps * sums.pitch);
        }
        const int64_t size = rows.size() * kTaps * sums.pitch;
        const int64_t offset = kernel_.partial_offset(first, columns);
        if (has_partial_before(tiles)) add_to(room_, partial_ + offset, size);
        if (is_final_after(tiles)) {
          kernel_.filter_.write(room_, launch_.outputs[0], rows, columns);
        } else {
          std::copy_n(room_, size, partial_ + offset);
        }
      }
    }

    const WeightGradient& kernel_;
    const Launch& launch_;
    bool keeps_points_;
    Range tiles_;
    Range columns_;
    Storage storage_;
    Slices patches_;
    float* partial_;
    float* filters_;  // the transformed tiles of dy
    float* sums_;
    int64_t sums_size_;  // for one slice and one block of columns
    float* room_;        // for one transform at a time
    Wishlist wishes_;
  };

  // The gradient from some of the tiles is held as one block of FilterMatrix for each block of columns.
  int64_t partial_size() const { return channels_.size() * kTaps * round_up(filter_.columns(), kLanes<float>); }

  int64_t partial_offset(int64_t channel, Range columns) const {
    return (columns.begin * channels_.size() + channel * round_up(columns.size(), kLanes<float>)) * kTaps;
  }

  void add_partials(const Launch& launch, float* partials) const {
    const int64_t chunks = ceil_div(channels_.size(), kChunkRows);
    const int64_t total = chunks * ceil_div(filter_.columns(), kBlockColumns);
    launch.threads.run(blocking_.parts(), [&](int part) HWY_ATTR {
      const Range mine = share(total, blocking_.parts(), part);
      for (int64_t i = mine.begin; i < mine.end; ++i) {
        const Range columns = piece_of({0, filter_.columns()}, i / chunks * kBlockColumns, kBlockColumns);
        const Range rows = piece_of(channels_, i % chunks * kChunkRows, kChunkRows);
        float* const sums = partials + partial_offset(rows.begin, columns);
        for (int other = 1; other < blocking_.tile_parts; ++other) {
          add_to(sums, sums + other * partial_size(), rows.size() * kTaps * round_up(columns.size(), kLanes<float>));
        }
        filter_.write(sums, launch.outputs[0], rows, columns);
      }
    });
  }

  FilterMatrix filter_;
  TileGrid grid_;
  TileReader x_;
  TileReader dy_;
  Blocking blocking_;
  Range channels_;  // of x
};

}  // namespace

std::unique_ptr<Kernel> make_weight_gradient(const KernelRequest& request, const Blocking& blocking) {
  return std::make_unique<WeightGradient>(request, Image(request.inputs[1]),
                                          std::get<prim::ConvWeightGrad>(request.primitive).geometry.padding, blocking);
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
