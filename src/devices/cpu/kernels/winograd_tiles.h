// Images as Winograd's algorithm sees them: 4x4 tiles, numbered in row-major order across the batch.
#pragma once

#include "devices/cpu/kernels/conv_window.h"
#include "devices/cpu/kernels/winograd_product.h"

namespace weft::cpu::HWY_NAMESPACE::winograd {

// Tiles that lie side by side, and the pixels that they cover.
struct Band {
  Range tiles;
  int64_t image;
  Range rows;
  Range columns;
};

struct TileGrid {
  static constexpr int64_t kLongestBand = 32;

  int64_t images;
  int64_t height;
  int64_t width;

  int64_t count() const { return images * ceil_div(height, kTileSide) * ceil_div(width, kTileSide); }
  // The first band of these tiles, which has none if they are none.
  Band first_band(Range tiles) const;
  Band next_band(const Band& band, Range tiles) const { return first_band({band.tiles.end, tiles.end}); }
};

// Transformed tiles are the rows of Planes, with one Planes for each slice of `width` channels.
struct Slices {
  float* data;
  int64_t tiles;
  int64_t width;

  int64_t size(int64_t channels) const { return ceil_div(channels, width) * Planes::size(tiles, width); }
  Planes operator[](int64_t slice) const { return Planes::of(data + slice * Planes::size(tiles, width), tiles, width); }
};

// Transforms the square of an image that belongs to each tile: a patch is expanded, and a bare tile is evaluated.
class TileReader {
 public:
  // The first tile's square starts at pixel (top, left). Pixels outside the image are zero.
  TileReader(const Image& image, const TileGrid& grid, int side, int64_t top, int64_t left);

  int64_t room_size(int64_t channels) const;
  void read(const void* data, Range tiles, Range channels, const Slices& to, float* room) const;
  // Adds what read() will need, if the channels are dense.
  void wish(const void* data, Range tiles, Range channels, Wishlist& wishes) const;

 private:
  // The pixels of the image that a band reads.
  struct Patch {
    Range rows;
    Range columns;
    const void* first;
  };

  Patch patch_of(const void* data, const Band& band, Range channels) const;

  Image image_;
  TileGrid grid_;
  int side_;
  int64_t top_;
  int64_t left_;
  bool reads_in_place_;
};

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
