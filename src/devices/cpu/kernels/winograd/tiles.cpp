#include "devices/cpu/kernels/winograd/tiles.h"

#include <algorithm>
#include <array>

#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {

void TileBlock::assign(const TileGrid& grid, Range tiles) {
  tiles_.resize(tiles.size());
  bands_.clear();
  for (int64_t first = tiles.begin, length = 0; first < tiles.end; first += length) {
    const int64_t line = first / grid.across.count;
    const int64_t place = first % grid.across.count;
    length = std::min({tiles.end - first, grid.across.count - place, kLongestBand});
    const std::span<Tile> band(tiles_.data() + (first - tiles.begin), length);
    for (int64_t i = 0; i < length; ++i)
      band[i].columns = {grid.across.start(place + i), grid.across.start(place + i + 1)};
    bands_.push_back({band, line / grid.down.count,
                      Range{grid.down.start(line % grid.down.count), grid.down.start(line % grid.down.count + 1)},
                      Range{band.front().columns.begin, band.back().columns.end}});
  }

  // In this order, the tiles that use any one point are a run of rows.
  int64_t row = 0;
  const auto number = [&](bool tall, bool wide) {
    auto tile = tiles_.begin();
    for (const Band& band : bands_) {
      for (const auto end = tile + std::ssize(band.tiles); tile != end; ++tile) {
        if ((band.rows.size() == kTileSide) == tall && (tile->columns.size() == kTileSide) == wide)
          tile->plane_row = row++;
      }
    }
    return row;
  };
  users_.wide.begin = number(true, false);
  users_.tall = {0, number(true, true)};
  users_.wide.end = number(false, true);
  users_.all = {0, number(false, false)};
}

template <int kSide>
TileReader<kSide>::TileReader(const Image& image, int64_t top, int64_t left)
    : image_(image), top_(top), left_(left), reads_in_place_(image.dtype == DType::F32 && image.channel_stride == 1) {}

// A pixel of zeros, and then a band's patch.
template <int kSide>
int64_t TileReader<kSide>::staging_size(int64_t channels) const {
  const int64_t columns = std::min(image_.sizes[3], TileBlock::kLongestBand * kTileSide + kHalo);
  return odd_pitch<float>(channels) * (1 + (reads_in_place_ ? 0 : kSide * columns));
}

template <int kSide>
auto TileReader<kSide>::patch_of(const void* data, const TileBlock::Band& band, Range channels) const -> Patch {
  const auto reach = [](Range outputs, int64_t origin, int64_t size) {
    return Range{std::clamp<int64_t>(origin + outputs.begin, 0, size),
                 std::clamp<int64_t>(origin + outputs.end + kHalo, 0, size)};
  };
  const Range rows = reach(band.rows, top_, image_.sizes[2]);
  const Range columns = reach(band.columns, left_, image_.sizes[3]);
  if (rows.size() == 0 || columns.size() == 0) return {{0, 0}, {0, 0}, data};
  const int64_t offset =
      dot({band.image, 0, rows.begin, columns.begin}, image_.strides) + channels.begin * image_.channel_stride;
  return {rows, columns, element_at(data, image_.dtype, offset)};
}

template <int kSide>
void TileReader<kSide>::read(const void* data, const TileBlock& block, Range channels, const Planes& to, float* staging,
                             BandWatcher& watcher) const {
  const float* const zeros = staging;
  std::fill_n(staging, channels.size(), 0.0F);
  const int64_t pixel_stride = reads_in_place_ ? image_.strides[3] : odd_pitch<float>(channels.size());
  for (const TileBlock::Band& band : block.bands()) {
    const Patch patch = patch_of(data, band, channels);
    const int64_t row_stride = reads_in_place_ ? image_.strides[2] : patch.columns.size() * pixel_stride;
    const float* const first = reads_in_place_ ? static_cast<const float*>(patch.first) : staging + pixel_stride;
    const bool lines_touch = image_.strides[2] == patch.columns.size() * image_.strides[3];
    const int64_t lines_at_once = lines_touch ? patch.rows.size() : 1;
    for (int64_t r = 0; !reads_in_place_ && r < patch.rows.size(); r += lines_at_once) {
      read_block(element_at(patch.first, image_.dtype, r * image_.strides[2]), image_.dtype,
                 {image_.strides[3], image_.channel_stride}, staging + pixel_stride + r * row_stride, pixel_stride,
                 lines_at_once * patch.columns.size(), channels.size());
    }
    const int64_t top = top_ + band.rows.begin - patch.rows.begin;
    for (const TileBlock::Tile& tile : band.tiles) {
      const int64_t left = left_ + tile.columns.begin - patch.columns.begin;
      const int64_t right = std::min(patch.columns.size(), left + tile.columns.size() + kHalo);
      std::array<const float*, kSide * kSide> pixels;
      for (int64_t r = 0; r < kSide; ++r) {
        const int64_t end = top + r >= 0 && top + r < patch.rows.size() ? right : 0;
        for (int64_t c = 0; c < kSide; ++c) {
          const bool is_inside = left + c >= 0 && left + c < end;
          pixels[r * kSide + c] = is_inside ? first + (top + r) * row_stride + (left + c) * pixel_stride : zeros;
        }
      }
      constexpr auto kTransform = kSide == kPatchSide ? expand : evaluate<kTileSide>;
      kTransform(pixels.data(), 0, channels.size(), to.row(tile.plane_row), to.stride);
    }
    watcher.watch({band,
                   &band - block.bands().data(),
                   {patch.rows.begin - top_, patch.rows.end - top_},
                   {patch.columns.begin - left_, patch.columns.end - left_},
                   channels,
                   first,
                   row_stride,
                   pixel_stride});
  }
}

template <int kSide>
void TileReader<kSide>::prefetch(const void* data, const TileBlock& block, Range channels,
                                 Prefetcher& prefetcher) const {
  const int64_t size = size_of(image_.dtype);
  const TileBlock::Band* above = nullptr;
  for (const TileBlock::Band& band : block.bands()) {
    const Patch patch = patch_of(data, band, channels);
    const bool overlaps = above != nullptr && above->image == band.image &&
                          above->columns.begin <= band.columns.begin && above->columns.end >= band.columns.end;
    above = &band;
    for (int64_t r = overlaps ? kHalo : 0; r < patch.rows.size(); ++r) {
      const void* const line = element_at(patch.first, image_.dtype, r * image_.strides[2]);
      if (image_.channel_stride == 1) {
        prefetcher.add({line, patch.columns.size(), channels.size() * size, image_.strides[3] * size});
      } else if (image_.strides[3] == 1) {
        prefetcher.add({line, channels.size(), patch.columns.size() * size, image_.channel_stride * size});
      }
    }
  }
}

template class TileReader<kTileSide>;
template class TileReader<kPatchSide>;

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
