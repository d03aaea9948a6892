// Conv by F(4x4, 3x3). ConvInputGrad is the same with the filter turned around.
#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/memory.h"
#include "devices/cpu/kernels/simd.h"
#include "devices/cpu/kernels/winograd.h"
#include "devices/cpu/kernels/winograd_filter.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {
namespace {

constexpr int64_t kChunkSize = kChunkRows * kTaps * kBlockColumns;
constexpr int64_t kFloatBytes = sizeof(float);

TileGrid grid_of(const OperandSpec& result) {
  const Dims sizes = result.access.sizes();
  return {sizes[0], sizes[3], sizes[4]};
}

TileReader reader_of(const KernelRequest& request) {
  const Image source(request.inputs[0]);
  const TileGrid grid = grid_of(request.outputs[0]);
  if (const auto* const gradient = std::get_if<prim::ConvInputGrad>(&request.primitive)) {
    const Spatial& padding = gradient->geometry.padding;
    return {source, grid, kPatchSide, padding[1] - (kFilterSide - 1), padding[2] - (kFilterSide - 1)};
  }
  const Spatial& padding = std::get<prim::Conv>(request.primitive).geometry.padding;
  return {source, grid, kPatchSide, -padding[1], -padding[2]};
}

class Convolution final : public Kernel {
 public:
  Convolution(const KernelRequest& request, const Blocking& blocking)
      : is_gradient_(std::holds_alternative<prim::ConvInputGrad>(request.primitive)),
        filter_(request.inputs[1], !is_gradient_),
        grid_(grid_of(request.outputs[0])),
        reader_(reader_of(request)),
        blocking_(blocking),
        channels_{0, filter_.rows()},
        packing_(blocking.keeps_points        ? Packing::Points
                 : request.weight_is_constant ? Packing::Taps
                                              : Packing::None) {}

  std::string name() const override {
    return packing_ == Packing::Points ? "winograd, weights transformed ahead"
                                       : "winograd, weights transformed in cache";
  }

  std::string packed_format() const override {
    return text("winograd ", is_gradient_ ? "gradient " : "filter ", packing_ == Packing::Points ? "points" : "taps",
                " by ", blocking_.slice);
  }

  int64_t packed_bytes() const override {
    if (packing_ == Packing::None) return 0;
    const Range last = piece_of({0, filter_.columns()}, (column_blocks() - 1) * kBlockColumns, kBlockColumns);
    return (packed_offset(0, last) + slices() * packed_slice_size(last.size())) * kFloatBytes;
  }

  void pack(const void* weight, void* packed, const Threads& threads) const override {
    const int64_t total = column_blocks() * slices();
    const auto parts = static_cast<int>(std::min<int64_t>(threads.count(), total));
    threads.run(parts, [&](int part) HWY_ATTR {
      const Storage chunk = allocate(kChunkSize * kFloatBytes);
      const Range mine = share(total, parts, part);
      for (int64_t i = mine.begin; i < mine.end; ++i) {
        const Range columns = piece_of({0, filter_.columns()}, i / slices() * kBlockColumns, kBlockColumns);
        const Range channels = piece_of(channels_, i % slices() * blocking_.slice, blocking_.slice);
        float* const to = static_cast<float*>(packed) + packed_offset(channels.begin, columns);
        if (packing_ == Packing::Taps) {
          filter_.read(weight, channels, columns, to);
        } else {
          transform_weights(weight, channels, columns, weight_planes(to, columns), static_cast<float*>(chunk.get()));
        }
      }
    });
  }

  void run(const Launch& launch) const override {
    launch.threads.run(blocking_.parts(), [&](int part) HWY_ATTR { Part(*this, launch, part).run(); });
  }

 private:
  // Packed weights are [block of columns][slice], and each slice is a block of taps or its Planes.
  enum class Packing : uint8_t { None, Taps, Points };

  // One thread's share of one run.
  class Part {
   public:
    Part(const Convolution& kernel, const Launch& launch, int index)
        : kernel_(kernel),
          launch_(launch),
          index_(index),
          tiles_(kernel.blocking_.tiles_of(index, kernel.grid_.count())),
          columns_(kernel.blocking_.columns_of(index, kernel.filter_.columns())),
          patches_{nullptr, kernel.blocking_.block_tiles, kernel.blocking_.slice} {
      const int64_t width = std::min(kBlockColumns, columns_.size());
      const int64_t patches = patches_.size(kernel.channels_.size());
      const int64_t sums = Planes::size(patches_.tiles, width);
      const int64_t weights = kernel.packing_ == Packing::Points ? 0 : Planes::size(patches_.width, width);
      const int64_t band = (TileGrid::kLongestBand * kTileSide * kTileSide + 1) * kBlockColumns;
      const int64_t room = std::max({kernel.reader_.room_size(kernel.channels_.size()), kChunkSize, band});
      storage_ = allocate((patches + sums + weights + room) * kFloatBytes);
      patches_.data = static_cast<float*>(storage_.get());
      sums_ = patches_.data + patches;
      weights_ = sums_ + sums;
      room_ = weights_ + weights;
    }

    void run() {
      for (int64_t tile = tiles_.begin; tile < tiles_.end; tile += patches_.tiles) {
        const Range tiles = piece_of(tiles_, tile, patches_.tiles);
        kernel_.reader_.read(launch_.inputs[0], tiles, kernel_.channels_, patches_, room_);
        for (int64_t column = columns_.begin; column < columns_.end; column += kBlockColumns) {
          const Range columns = piece_of(columns_, column, kBlockColumns);
          const Planes sums = Planes::of(sums_, tiles.size(), columns.size());
          for (int64_t slice = 0; slice < kernel_.slices(); ++slice) {
            const Range channels = piece_of(kernel_.channels_, slice * patches_.width, patches_.width);
            const Planes weights = open_weights(channels, columns);
            wish_next(tiles, channels, columns);
            multiply_planes(
                {patches_[slice], false, weights, sums, slice > 0, {tiles.size(), columns.size(), channels.size()}},
                wishes_);
          }
          finish(tiles, columns, sums);
        }
      }
    }

   private:
    float* packed(int64_t channel, Range columns) const {
      return const_cast<float*>(static_cast<const float*>(launch_.packed)) + kernel_.packed_offset(channel, columns);
    }

    Planes open_weights(Range channels, Range columns) const {
      if (kernel_.packing_ == Packing::Points) return kernel_.weight_planes(packed(channels.begin, columns), columns);
      const Planes planes = kernel_.weight_planes(weights_, columns);
      if (kernel_.packing_ == Packing::Taps) {
        kernel_.transform_taps(packed(channels.begin, columns), channels.size(), planes);
      } else {
        kernel_.transform_weights(launch_.inputs[1], channels, columns, planes, room_);
      }
      return planes;
    }

    // Where the result of a band is built, or null if the transform's whole vectors do not fit there.
    float* home_of(const Band& band, Range columns) const {
      if (launch_.sink->home == nullptr || columns.size() % kLanes<float> != 0) return nullptr;
      return static_cast<float*>(launch_.sink->home) + first_row(band) * launch_.sink->home_stride + columns.begin;
    }

    int64_t first_row(const Band& band) const {
      return (band.image * kernel_.grid_.height + band.rows.begin) * kernel_.grid_.width + band.columns.begin;
    }

    // Lists what the transforms after this slice's products will touch.
    void wish_next(Range tiles, Range channels, Range columns) {
      if (channels.end < kernel_.channels_.end) return wish_weights(channels.end, columns.begin);
      const TileGrid& grid = kernel_.grid_;
      const int64_t stride = launch_.sink->home_stride;
      for (Band band = grid.first_band(tiles); band.tiles.size() > 0; band = grid.next_band(band, tiles)) {
        const float* const home = home_of(band, columns);
        for (int64_t r = 0; home != nullptr && r < band.rows.size(); ++r) {
          wishes_.add(home + r * grid.width * stride, band.columns.size(), columns.size() * kFloatBytes,
                      stride * kFloatBytes);
        }
      }
      if (columns.end < columns_.end) return wish_weights(0, columns.end);
      kernel_.reader_.wish(launch_.inputs[0], piece_of(tiles_, tiles.end, patches_.tiles), kernel_.channels_, wishes_);
    }

    void wish_weights(int64_t channel, int64_t column) {
      const Range columns = piece_of(columns_, column, kBlockColumns);
      if (kernel_.packing_ == Packing::Taps) {
        wishes_.add(packed(channel, columns), 1, kernel_.packed_slice_size(columns.size()) * kFloatBytes, 0);
      } else if (kernel_.packing_ == Packing::None) {
        kernel_.filter_.wish(launch_.inputs[1], piece_of(kernel_.channels_, channel, patches_.width), columns, wishes_);
      }
    }

    void finish(Range tiles, Range columns, const Planes& sums) const {
      const TileGrid& grid = kernel_.grid_;
      float* const nowhere = room_;  // takes the pixels of a tile that lie outside the result
      for (Band band = grid.first_band(tiles); band.tiles.size() > 0; band = grid.next_band(band, tiles)) {
        float* const home = home_of(band, columns);
        float* const first = home != nullptr ? home : room_ + kBlockColumns;
        const int64_t width = band.columns.size();
        const int64_t pixel_stride = home != nullptr ? launch_.sink->home_stride : sums.pitch;
        const int64_t line_stride = (home != nullptr ? grid.width : width) * pixel_stride;
        for (int64_t tile = band.tiles.begin, left = 0; tile < band.tiles.end; ++tile, left += kTileSide) {
          std::array<float*, kTileSide * kTileSide> pixels;
          for (int64_t r = 0, i = 0; r < kTileSide; ++r) {
            for (int64_t c = left; c < left + kTileSide; ++c, ++i) {
              pixels[i] = r < band.rows.size() && c < width ? first + r * line_stride + c * pixel_stride : nowhere;
            }
          }
          interpolate<kTileSide>(sums.row(tile - tiles.begin), sums.stride, columns.size(), pixels.data(), 0);
        }
        const int64_t lines_at_once = width == grid.width ? band.rows.size() : 1;
        for (int64_t r = 0; r < band.rows.size(); r += lines_at_once) {
          const int64_t row = first_row(band) + r * grid.width;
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
    Storage storage_;
    Slices patches_;
    float* sums_;
    float* weights_;
    float* room_;  // for one transform at a time
    Wishlist wishes_;
  };

  int64_t slices() const { return ceil_div(channels_.size(), blocking_.slice); }
  int64_t column_blocks() const { return ceil_div(filter_.columns(), kBlockColumns); }
  Planes weight_planes(float* data, Range columns) const { return Planes::of(data, blocking_.slice, columns.size()); }

  int64_t packed_slice_size(int64_t columns) const {
    return packing_ == Packing::Points ? Planes::size(blocking_.slice, columns)
                                       : blocking_.slice * kTaps * round_up(columns, kLanes<float>);
  }

  int64_t packed_offset(int64_t channel, Range columns) const {
    return columns.begin / kBlockColumns * slices() * packed_slice_size(kBlockColumns) +
           channel / blocking_.slice * packed_slice_size(columns.size());
  }

  void transform_taps(const float* block, int64_t channels, const Planes& to) const {
    std::array<const float*, kTaps> taps;
    for (int64_t tap = 0; tap < kTaps; ++tap) taps[is_gradient_ ? kTaps - 1 - tap : tap] = block + tap * to.pitch;
    for (int64_t c = 0; c < channels; ++c) {
      evaluate<kFilterSide>(taps.data(), c * kTaps * to.pitch, to.pitch, to.row(c), to.stride);
    }
  }

  void transform_weights(const void* weight, Range channels, Range columns, const Planes& to, float* chunk) const {
    for (int64_t c = channels.begin; c < channels.end; c += kChunkRows) {
      const Range rows = piece_of(channels, c, kChunkRows);
      filter_.read(weight, rows, columns, chunk);
      transform_taps(chunk, rows.size(), {to.row(c - channels.begin), to.pitch, to.stride});
    }
  }

  bool is_gradient_;
  FilterMatrix filter_;
  TileGrid grid_;
  TileReader reader_;
  Blocking blocking_;
  Range channels_;  // of the source
  Packing packing_;
};

}  // namespace

std::unique_ptr<Kernel> make_convolution(const KernelRequest& request, const Blocking& blocking) {
  return std::make_unique<Convolution>(request, blocking);
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
