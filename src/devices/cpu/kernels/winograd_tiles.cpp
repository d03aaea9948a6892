#include "devices/cpu/kernels/winograd_tiles.h"

#include <algorithm>
#include <array>

#include "devices/cpu/kernels/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {

Band TileGrid::first_band(Range tiles) const {
  const int64_t across = ceil_div(width, kTileSide);
  const int64_t down = ceil_div(height, kTileSide);
  const int64_t line = tiles.begin / across;
  const int64_t place = tiles.begin % across;
  const int64_t length = std::min({tiles.size(), across - place, kLongestBand});
  const int64_t top = line % down * kTileSide;
  return {{tiles.begin, tiles.begin + length},
          line / down,
          {top, std::min(height, top + kTileSide)},
          {place * kTileSide, std::min(width, (place + length) * kTileSide)}};
}

TileReader::TileReader(const Image& image, const TileGrid& grid, int side, int64_t top, int64_t left)
    : image_(image),
      grid_(grid),
      side_(side),
      top_(top),
      left_(left),
      reads_in_place_(image.dtype == DType::F32 && image.channel_stride == 1) {}

// A pixel of zeros, and then a band's patch.
int64_t TileReader::room_size(int64_t channels) const {
  const int64_t columns = std::min(grid_.width, TileGrid::kLongestBand * kTileSide) + side_ - kTileSide;
  return odd_pitch<float>(channels) * (1 + (reads_in_place_ ? 0 : side_ * columns));
}

TileReader::Patch TileReader::patch_of(const void* data, const Band& band, Range channels) const {
  const auto reach = [&](Range outputs, int64_t origin, int64_t size) {
    return Range{std::clamp<int64_t>(origin + outputs.begin, 0, size),
                 std::clamp<int64_t>(origin + outputs.end + side_ - kTileSide, 0, size)};
  };
  const Range rows = reach(band.rows, top_, image_.sizes[2]);
  const Range columns = reach(band.columns, left_, image_.sizes[3]);
  if (rows.size() == 0 || columns.size() == 0) return {{0, 0}, {0, 0}, data};
  const int64_t offset =
      dot({band.image, 0, rows.begin, columns.begin}, image_.strides) + channels.begin * image_.channel_stride;
  return {rows, columns, element_at(data, image_.dtype, offset)};
}

void TileReader::read(const void* data, Range tiles, Range channels, const Slices& to, float* room) const {
  const float* const zeros = room;
  std::fill_n(room, channels.size(), 0.0F);
  const int64_t pixel_stride = reads_in_place_ ? image_.strides[3] : odd_pitch<float>(channels.size());
  const auto transform = side_ == kPatchSide ? expand : evaluate<kTileSide>;
  const Planes planes = to[0];
  for (Band band = grid_.first_band(tiles); band.tiles.size() > 0; band = grid_.next_band(band, tiles)) {
    const Patch patch = patch_of(data, band, channels);
    const int64_t row_stride = reads_in_place_ ? image_.strides[2] : patch.columns.size() * pixel_stride;
    const float* const first = reads_in_place_ ? static_cast<const float*>(patch.first) : room + pixel_stride;
    for (int64_t r = 0; !reads_in_place_ && r < patch.rows.size(); ++r) {
      read_block(element_at(patch.first, image_.dtype, r * image_.strides[2]), image_.dtype,
                 {image_.strides[3], image_.channel_stride}, room + pixel_stride + r * row_stride, pixel_stride,
                 patch.columns.size(), channels.size());
    }
    const int64_t top = top_ + band.rows.begin - patch.rows.begin;
    int64_t left = left_ + band.columns.begin - patch.columns.begin;
    for (int64_t tile = band.tiles.begin; tile < band.tiles.end; ++tile, left += kTileSide) {
      std::array<const float*, kPoints> pixels;
      for (int64_t r = top, i = 0; r < top + side_; ++r) {
        const int64_t width = r >= 0 && r < patch.rows.size() ? patch.columns.size() : 0;
        for (int64_t c = left; c < left + side_; ++c, ++i) {
          pixels[i] = c >= 0 && c < width ? first + r * row_stride + c * pixel_stride : zeros;
        }
      }
      for (int64_t c = 0, slice = 0; c < channels.size(); c += to.width, ++slice) {
        transform(pixels.data(), c, std::min(to.width, channels.size() - c),
                  planes.row(tile - tiles.begin) + slice * kPoints * planes.stride, planes.stride);
      }
    }
  }
}

void TileReader::wish(const void* data, Range tiles, Range channels, Wishlist& wishes) const {
  if (image_.channel_stride != 1) return;
  const int64_t size = size_of(image_.dtype);
  for (Band band = grid_.first_band(tiles); band.tiles.size() > 0; band = grid_.next_band(band, tiles)) {
    const Patch patch = patch_of(data, band, channels);
    for (int64_t r = 0; r < patch.rows.size(); ++r) {
      wishes.add(element_at(patch.first, image_.dtype, r * image_.strides[2]), patch.columns.size(),
                 channels.size() * size, image_.strides[3] * size);
    }
  }
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
