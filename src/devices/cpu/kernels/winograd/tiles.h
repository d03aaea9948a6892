// Images as Winograd's algorithm sees them: tiles of up to 4x4 pixels, numbered in row-major order across the batch.
#pragma once

#include <vector>

#include "devices/cpu/kernels/conv/window.h"
#include "devices/cpu/kernels/winograd/product.h"

namespace weft::cpu::HWY_NAMESPACE::winograd {

// An axis cut into pieces of four pixels, and then of three, such as 14 into 4 + 4 + 3 + 3. A piece of three has no use
// for the last of the six points, which saves most of what padding to whole tiles would waste.
struct Cuts {
  explicit Cuts(int64_t pixels)
      : size(pixels), count(ceil_div(size, kTileSide)), whole(std::max<int64_t>(0, size - (kTileSide - 1) * count)) {}

  int64_t start(int64_t piece) const { return std::min(size, piece * (kTileSide - 1) + std::min(piece, whole)); }
  int64_t points() const { return count * (kPatchSide - 1) + whole; }

  int64_t size;
  int64_t count;
  int64_t whole;
};

struct TileGrid {
  explicit TileGrid(const Image& image) : images(image.sizes[0]), down(image.sizes[2]), across(image.sizes[3]) {}

  int64_t count() const { return images * down.count * across.count; }
  bool has_small_tiles() const { return down.whole < down.count || across.whole < across.count; }

  int64_t images;
  Cuts down;
  Cuts across;
};

// A run of tiles that are multiplied together.
class TileBlock {
 public:
  static constexpr int64_t kLongestBand = 32;

  struct Tile {
    Range columns;
    int64_t plane_row;
  };

  // Tiles that lie side by side, and the pixels that they cover.
  struct Band {
    std::span<const Tile> tiles;
    int64_t image;
    Range rows;
    Range columns;
  };

  void assign(const TileGrid& grid, Range tiles);

  int64_t size() const { return std::ssize(tiles_); }
  const std::vector<Band>& bands() const { return bands_; }
  const PointUsers& users() const { return users_; }

 private:
  std::vector<Tile> tiles_;
  std::vector<Band> bands_;
  PointUsers users_{};
};

// Transformed tiles are the rows of Planes, with one Planes for each slice of `width` channels.
struct Slices {
  float* data;
  int64_t tiles;
  int64_t width;

  int64_t size(int64_t channels) const { return ceil_div(channels, width) * Planes::size(tiles, width); }
  Planes of(Range channels) const { return Planes::of(data + size(channels.begin), tiles, width); }
};

// The pixels of the image that a band reads, as floats. Rows and columns count from the first tile's square.
struct BandPixels {
  const TileBlock::Band& band;
  int64_t band_index;
  Range rows;
  Range columns;
  Range channels;
  const float* first;
  int64_t row_stride;
  int64_t pixel_stride;

  const float* at(int64_t row, int64_t column) const {
    return first + (row - rows.begin) * row_stride + (column - columns.begin) * pixel_stride;
  }
};

// Is shown each band that is read, while it is in cache.
class BandWatcher {
 public:
  virtual ~BandWatcher() = default;
  virtual void watch(const BandPixels& pixels) = 0;
};

// Transforms the square of an image that belongs to each tile: a patch is expanded, and a bare tile is evaluated.
template <int kSide>
class TileReader {
 public:
  // The first tile's square starts at pixel (top, left). Pixels outside the image are zero.
  TileReader(const Image& image, int64_t top, int64_t left);

  const Image& image() const { return image_; }
  Position origin() const { return {0, 0, top_, left_}; }

  int64_t staging_size(int64_t channels) const;
  void read(const void* data, const TileBlock& block, Range channels, const Planes& to, float* staging,
            BandWatcher& watcher) const;
  // Adds what read() will need, if the channels or the lines are dense.
  void prefetch(const void* data, const TileBlock& block, Range channels, Prefetcher& prefetcher) const;

 private:
  static constexpr int kHalo = kSide - kTileSide;

  // The pixels of the image that a band reads.
  struct Patch {
    Range rows;
    Range columns;
    const void* first;
  };

  Patch patch_of(const void* data, const TileBlock::Band& band, Range channels) const;

  Image image_;
  int64_t top_;
  int64_t left_;
  bool reads_in_place_;
};

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
