// Conv by F(4x4, 3x3). ConvInputGrad is the same with the filter turned around.
#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/memory.h"
#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/kernels/winograd/blocking.h"
#include "devices/cpu/kernels/winograd/filter.h"
#include "devices/cpu/kernels/winograd/guard.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {
namespace {

TileReader<kPatchSide> reader_of(const KernelRequest& request) {
  const Image source(request.inputs[0]);
  if (const auto* const gradient = std::get_if<prim::ConvInputGrad>(&request.primitive)) {
    const Spatial& padding = gradient->geometry.padding;
    return {source, padding[1] - (kFilterSide - 1), padding[2] - (kFilterSide - 1)};
  }
  const Spatial& padding = std::get<prim::Conv>(request.primitive).geometry.padding;
  return {source, -padding[1], -padding[2]};
}

class Convolution final : public Kernel {
 public:
  Convolution(const KernelRequest& request, const Blocking& blocking)
      : is_gradient_(std::holds_alternative<prim::ConvInputGrad>(request.primitive)),
        filter_(request.inputs[1], !is_gradient_),
        grid_(Image(request.outputs[0])),
        reader_(reader_of(request)),
        blocking_(blocking),
        channels_{0, filter_.rows()},
        packing_(!request.weight_is_constant          ? Packing::None
                 : blocking.weights == Weights::Whole ? Packing::Points
                                                      : Packing::Taps),
        scratch_(plan_scratch()) {}

  std::string name() const override { return name_of(blocking_.weights); }

  std::string packed_format() const override {
    return text("winograd ", is_gradient_ ? "gradient " : "filter ", packing_ == Packing::Points ? "points" : "taps",
                " by ", blocking_.slice);
  }

  int64_t packed_bytes() const override {
    if (packing_ == Packing::None) return 0;
    return bounds_offset() * kFloatBytes + column_blocks() * int64_t{sizeof(FilterBounds)};
  }

  void pack(const void* weight, void* packed, const Threads& threads) const override {
    auto* const floats = static_cast<float*>(packed);
    const int64_t total = column_blocks() * slices();
    const auto parts = static_cast<int>(std::min<int64_t>(threads.count(), total));
    threads.run(parts, [&](int part) HWY_ATTR {
      const Range mine = share(total, parts, part);
      for (int64_t i = mine.begin; i < mine.end; ++i) {
        const Range columns = piece_of({0, filter_.columns()}, i / slices() * kBlockColumns, kBlockColumns);
        const Range channels = piece_of(channels_, i % slices() * blocking_.slice, blocking_.slice);
        float* const taps = floats + taps_offset(channels.begin, columns);
        filter_.read(weight, channels, columns, taps);
        if (packing_ == Packing::Points) {
          transform_taps(taps, channels.size(),
                         weight_planes(floats + points_offset(channels.begin, columns), columns));
        }
      }
    });
    const auto bounding_parts = static_cast<int>(std::min<int64_t>(parts, column_blocks()));
    threads.run(bounding_parts, [&](int part) HWY_ATTR {
      const Range mine = share(column_blocks(), bounding_parts, part);
      for (int64_t i = mine.begin; i < mine.end; ++i) {
        const Range columns = piece_of({0, filter_.columns()}, i * kBlockColumns, kBlockColumns);
        FilterSums filter_sums;
        add_taps(floats + taps_offset(0, columns), channels_, columns, filter_sums);
        reinterpret_cast<FilterBounds*>(floats + bounds_offset())[i] = bounds_of_weights(filter_sums, dtype());
      }
    });
  }

  void run(const Launch& launch) const override {
    launch.run_parts(blocking_.parts(), [&](int part) HWY_ATTR {
      const Storage scratch = allocate_scratch(scratch_.size * kFloatBytes);
      Part(*this, launch, part, static_cast<float*>(scratch.get())).run();
    });
  }

 private:
  // Packed weights are a block of FilterMatrix for each block of columns. With Points, the Planes of each
  // [block of columns][slice] follow. The FilterBounds of each block of columns come last.
  enum class Packing : uint8_t { None, Taps, Points };

  // Where things lie in a thread's scratch memory, after the transformed patches.
  struct Scratch {
    int64_t sums;
    int64_t weights;
    int64_t staging;
    int64_t size;
  };

  // One thread's share of one run.
  class Part {
   public:
    Part(const Convolution& kernel, const Launch& launch, int index, float* scratch)
        : kernel_(kernel),
          launch_(launch),
          index_(index),
          tiles_(kernel.blocking_.tiles_of(index, kernel.grid_.count())),
          columns_(kernel.blocking_.columns_of(index, kernel.filter_.columns())),
          patches_{scratch, kernel.blocking_.block_tiles, kernel.blocking_.slice},
          sums_(scratch + kernel.scratch_.sums),
          weights_(scratch + kernel.scratch_.weights),
          staging_(scratch + kernel.scratch_.staging),
          guard_(kernel.reader_, launch.inputs[0], kernel.is_gradient_) {
      // The points that small tiles leave out still pass through the transform, and stray denormals would slow it.
      if (kernel.grid_.has_small_tiles()) std::fill(sums_, weights_, 0.0F);
    }

    void run() {
      next_.assign(kernel_.grid_, piece_of(tiles_, tiles_.begin, patches_.tiles));
      for (int64_t tile = tiles_.begin; tile < tiles_.end; tile += patches_.tiles) {
        std::swap(block_, next_);
        has_weights_ = tile > tiles_.begin && kernel_.blocking_.weights == Weights::Whole;
        next_.assign(kernel_.grid_, piece_of(tiles_, tile + block_.size(), patches_.tiles));
        guard_.start(block_);
        const bool needs_points = !is_all_direct();
        for (int64_t column = columns_.begin; column < columns_.end; column += kBlockColumns) {
          const Range columns = piece_of(columns_, column, kBlockColumns);
          const Planes sums = Planes::of(sums_, block_.size(), columns.size());
          for (int64_t c = 0; needs_points && c < kernel_.channels_.end; c += patches_.width) {
            multiply(slice_from(c), columns, sums);
          }
          if (!has_bounds(column)) bounds_.push_back(bounds_of_weights(filter_sums_, kernel_.dtype()));
          finish(columns, sums, needs_points);
        }
      }
    }

   private:
    float* packed(int64_t offset) const {
      return const_cast<float*>(static_cast<const float*>(launch_.packed)) + offset;
    }
    float* packed_taps(int64_t channel, Range columns) const { return packed(kernel_.taps_offset(channel, columns)); }

    // Weights that are not packed get their bounds during the first block of tiles.
    bool has_bounds(int64_t column) const {
      return kernel_.packing_ != Packing::None || column < columns_.begin + std::ssize(bounds_) * kBlockColumns;
    }

    const FilterBounds& bounds_of(int64_t column) const {
      if (kernel_.packing_ == Packing::None) return bounds_[(column - columns_.begin) / kBlockColumns];
      return reinterpret_cast<const FilterBounds*>(packed(kernel_.bounds_offset()))[column / kBlockColumns];
    }

    bool is_all_direct() const {
      for (int64_t column = columns_.begin; column < columns_.end; column += kBlockColumns) {
        const int64_t count = piece_of(columns_, column, kBlockColumns).size();
        if (!has_bounds(column) || !is_always_direct(bounds_of(column), count)) return false;
      }
      return true;
    }

    // The block of FilterMatrix with all rows of these columns.
    const float* all_taps(Range columns) {
      if (kernel_.packing_ != Packing::None) return packed_taps(0, columns);
      float* const taps = taps_.reserve(kernel_.channels_.size() * kTaps * round_up(columns.size(), kLanes<float>));
      if (std::exchange(taps_column_, columns.begin) != columns.begin) {
        kernel_.filter_.read(launch_.inputs[1], kernel_.channels_, columns, taps);
      }
      return taps;
    }

    void read_taps(Range channels, Range columns, float* to) {
      kernel_.filter_.read(launch_.inputs[1], channels, columns, to);
      if (!has_bounds(columns.begin)) add_taps(to, channels, columns, filter_sums_);
    }

    void transform_weights(Range channels, Range columns, const Planes& to) {
      for (int64_t c = channels.begin; c < channels.end; c += kChunkRows) {
        const Range rows = piece_of(channels, c, kChunkRows);
        read_taps(rows, columns, staging_);
        kernel_.transform_taps(staging_, rows.size(), {to.row(c - channels.begin), to.pitch, to.stride});
      }
    }

    Range slice_from(int64_t channel) const { return piece_of(kernel_.channels_, channel, patches_.width); }

    void multiply(Range channels, Range columns, const Planes& sums) {
      const bool is_first_use = columns.begin == columns_.begin;
      const Product product{patches_.of(channels), sums,
                            block_.users(),        channels.size(),
                            channels.begin > 0,    is_first_use && channels.end < kernel_.channels_.end};
      if (is_first_use) kernel_.reader_.read(launch_.inputs[0], block_, channels, product.left, staging_, guard_);
      prefetch_next(channels, columns);
      const Packing packing = kernel_.packing_;
      if (packing == Packing::Points) {
        float* const points = packed(kernel_.points_offset(channels.begin, columns));
        return multiplier_.multiply_weights(product, kernel_.weight_planes(points, columns));
      }
      if (kernel_.blocking_.weights == Weights::InRegisters) {
        if (packing == Packing::None) read_taps(channels, columns, weights_);
        return multiplier_.multiply_few_tiles(
            product, packing == Packing::None ? weights_ : packed_taps(channels.begin, columns), kernel_.is_gradient_);
      }
      const int64_t block =
          (columns.begin - columns_.begin) / kBlockColumns * kernel_.slices() + channels.begin / patches_.width;
      const int64_t place = kernel_.blocking_.weights == Weights::Whole ? block * kernel_.weight_planes_size() : 0;
      const Planes weights = kernel_.weight_planes(weights_ + place, columns);
      if (packing == Packing::Taps) {
        kernel_.transform_taps(packed_taps(channels.begin, columns), channels.size(), weights);
      } else if (!has_weights_) {
        transform_weights(channels, columns, weights);
      }
      multiplier_.multiply_weights(product, weights);
    }

    // Where the result of a band is built, or null if the transform's whole vectors do not fit there.
    float* destination_of(const TileBlock::Band& band, Range columns) const {
      if (launch_.sink->destination == nullptr || columns.size() % kLanes<float> != 0) return nullptr;
      return static_cast<float*>(launch_.sink->destination) + first_row(band) * launch_.sink->destination_stride +
             columns.begin;
    }

    int64_t first_row(const TileBlock::Band& band) const {
      return (band.image * kernel_.grid_.down.size + band.rows.begin) * kernel_.grid_.across.size + band.columns.begin;
    }

    // Lists what the transforms after this slice's products will touch.
    void prefetch_next(Range channels, Range columns) {
      if (channels.end < kernel_.channels_.end) {
        if (columns.begin == columns_.begin) {
          kernel_.reader_.prefetch(launch_.inputs[0], block_, slice_from(channels.end), multiplier_.prefetcher());
        }
        return prefetch_weights(channels.end, columns.begin);
      }
      const int64_t stride = launch_.sink->destination_stride;
      for (const TileBlock::Band& band : block_.bands()) {
        const float* const destination = destination_of(band, columns);
        for (int64_t r = 0; destination != nullptr && r < band.rows.size(); ++r) {
          multiplier_.prefetcher().add({destination + r * kernel_.grid_.across.size * stride, band.columns.size(),
                                        columns.size() * kFloatBytes, stride * kFloatBytes});
        }
      }
      if (columns.end < columns_.end) return prefetch_weights(0, columns.end);
      kernel_.reader_.prefetch(launch_.inputs[0], next_, slice_from(0), multiplier_.prefetcher());
    }

    void prefetch_weights(int64_t channel, int64_t column) {
      const Range columns = piece_of(columns_, column, kBlockColumns);
      if (kernel_.packing_ == Packing::Taps) {
        multiplier_.prefetcher().add({packed_taps(channel, columns), 1,
                                      patches_.width * kTaps * round_up(columns.size(), kLanes<float>) * kFloatBytes,
                                      0});
      } else if (kernel_.packing_ == Packing::None && !has_weights_) {
        kernel_.filter_.prefetch(launch_.inputs[1], slice_from(channel), columns, multiplier_.prefetcher());
      }
    }

    void interpolate_band(const TileBlock::Band& band, const Planes& sums, const BandResult& result) const {
      float* const nowhere = staging_;  // takes the pixels that a small tile lacks, and with them the unused points
      for (const TileBlock::Tile& tile : band.tiles) {
        float* const corner = result.first + (tile.columns.begin - band.columns.begin) * result.pixel_stride;
        std::array<float*, kTileSide * kTileSide> pixels;
        for (int64_t r = 0; r < kTileSide; ++r) {
          for (int64_t c = 0; c < kTileSide; ++c) {
            const bool is_inside = r < band.rows.size() && c < tile.columns.size();
            pixels[r * kTileSide + c] = is_inside ? corner + r * result.line_stride + c * result.pixel_stride : nowhere;
          }
        }
        interpolate<kTileSide>(sums.row(tile.plane_row), sums.stride, result.columns, pixels.data(), 0);
      }
    }

    void finish(Range columns, const Planes& sums, bool has_points) {
      const int64_t full_width = kernel_.grid_.across.size;
      const FilterBounds& bounds = bounds_of(columns.begin);
      for (const TileBlock::Band& band : block_.bands()) {
        float* const destination = destination_of(band, columns);
        float* const first = destination != nullptr ? destination : staging_ + kBlockColumns;
        const int64_t width = band.columns.size();
        const int64_t pixel_stride = destination != nullptr ? launch_.sink->destination_stride : sums.pitch;
        const int64_t line_stride = (destination != nullptr ? full_width : width) * pixel_stride;
        const BandResult result{first, line_stride, pixel_stride, columns.size()};
        if (has_points) interpolate_band(band, sums, result);
        if (!guard_.clears(band, bounds, columns.size())) guard_.repair(band, bounds, all_taps(columns), result);
        const int64_t lines_at_once = width == full_width ? band.rows.size() : 1;
        for (int64_t r = 0; r < band.rows.size(); r += lines_at_once) {
          const int64_t row = first_row(band) + r * full_width;
          launch_.sink->accept(index_, first + r * line_stride, pixel_stride, {row, row + lines_at_once * width},
                               columns);
        }
      }
    }

    const Convolution& kernel_;
    const Launch& launch_;
    int index_;
    Range tiles_;
    Range columns_;
    TileBlock block_;
    TileBlock next_;
    Slices patches_;
    float* sums_;
    float* weights_;
    float* staging_;            // for one transform at a time
    bool has_weights_ = false;  // whole, from the first block of tiles
    PlaneMultiplier multiplier_;
    ConvolutionGuard guard_;
    // These serve weights that are not packed.
    FilterSums filter_sums_;
    std::vector<FilterBounds> bounds_;
    GrowingBuffer<float> taps_;
    int64_t taps_column_ = -1;
  };

  static void add_taps(const float* block, Range channels, Range columns, FilterSums& filter_sums) {
    if (channels.begin == 0) {
      filter_sums.start(block, channels.size() * kTaps, round_up(columns.size(), kLanes<float>), columns.size());
    }
    filter_sums.add_block(block, channels.size(), columns.size());
  }

  DType dtype() const { return reader_.image().dtype; }
  int64_t slices() const { return ceil_div(channels_.size(), blocking_.slice); }
  int64_t column_blocks() const { return ceil_div(filter_.columns(), kBlockColumns); }
  Planes weight_planes(float* data, Range columns) const { return Planes::of(data, blocking_.slice, columns.size()); }

  int64_t weight_planes_size() const {
    return Planes::size(blocking_.slice, std::min(filter_.columns(), kBlockColumns));
  }

  Scratch plan_scratch() const {
    const int64_t blocks = ceil_div(column_blocks(), blocking_.column_parts) * slices();
    const int64_t held = packing_ == Packing::Points ? 0 : blocking_.weights == Weights::Whole ? blocks : 1;
    const int64_t band = (TileBlock::kLongestBand * kTileSide * kTileSide + 1) * kBlockColumns;
    Scratch scratch{};
    scratch.sums = Slices{nullptr, blocking_.block_tiles, blocking_.slice}.size(channels_.size());
    scratch.weights = scratch.sums + Planes::size(blocking_.block_tiles, std::min(filter_.columns(), kBlockColumns));
    scratch.staging = scratch.weights + held * weight_planes_size();
    scratch.size = scratch.staging + std::max({reader_.staging_size(blocking_.slice), kChunkSize, band});
    return scratch;
  }

  // These count floats from the start of the packed weights.
  int64_t taps_offset(int64_t channel, Range columns) const {
    return (columns.begin * channels_.size() + channel * round_up(columns.size(), kLanes<float>)) * kTaps;
  }

  int64_t taps_end() const {
    return round_up(channels_.size() * kTaps * round_up(filter_.columns(), kLanes<float>), kCacheLine / kFloatBytes);
  }

  int64_t points_offset(int64_t channel, Range columns) const {
    return taps_end() + columns.begin / kBlockColumns * slices() * Planes::size(blocking_.slice, kBlockColumns) +
           channel / blocking_.slice * Planes::size(blocking_.slice, columns.size());
  }

  int64_t bounds_offset() const {
    if (packing_ != Packing::Points) return taps_end();
    const Range last = piece_of({0, filter_.columns()}, (column_blocks() - 1) * kBlockColumns, kBlockColumns);
    return points_offset(slices() * blocking_.slice, last);
  }

  void transform_taps(const float* block, int64_t channels, const Planes& to) const {
    std::array<const float*, kTaps> taps;
    for (int64_t tap = 0; tap < kTaps; ++tap) taps[is_gradient_ ? kTaps - 1 - tap : tap] = block + tap * to.pitch;
    for (int64_t c = 0; c < channels; ++c) {
      evaluate<kFilterSide>(taps.data(), c * kTaps * to.pitch, to.pitch, to.row(c), to.stride);
    }
  }

  bool is_gradient_;
  FilterMatrix filter_;
  TileGrid grid_;
  TileReader<kPatchSide> reader_;
  Blocking blocking_;
  Range channels_;  // of the source
  Packing packing_;
  Scratch scratch_;
};

}  // namespace

std::unique_ptr<Kernel> make_convolution(const KernelRequest& request, const Blocking& blocking) {
  return std::make_unique<Convolution>(request, blocking);
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
