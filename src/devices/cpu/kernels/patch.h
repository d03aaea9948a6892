// Tiles of [N, C, D, H, W] tensors in the form that depthwise and pooling kernels work on: channels innermost, in the
// compute type, and at least one vector wide.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/memory.h"
#include "devices/cpu/kernels/simd/blocks.h"
#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/sliding.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

struct PatchImage {
  DType dtype;
  Layout layout;

  static PatchImage of(const OperandSpec& operand) { return {operand.dtype, operand.access.layout()}; }

  // Whether vectors of `lanes` channels can be used where they lie.
  bool is_direct(int64_t lanes) const {
    return dtype == compute_type(dtype) && layout.strides[1] == 1 && layout.sizes[1] >= lanes;
  }
};

// The tile's first channel at (d, h, w), in the whole image's coordinates, is data[offset(d, h, w)].
template <class T>
struct Patch {
  T* data;
  int64_t origin;
  Spatial steps;

  static Patch dense(T* data, const ImageTile& tile, int64_t pixel_stride) {
    const int64_t row = tile.box[2].size() * pixel_stride;
    Patch patch{data, 0, {tile.box[1].size() * row, row, pixel_stride}};
    patch.origin = -patch.offset(tile.box[0].begin, tile.box[1].begin, tile.box[2].begin);
    return patch;
  }

  int64_t offset(int64_t d, int64_t h, int64_t w) const { return origin + d * steps[0] + h * steps[1] + w * steps[2]; }
};

// Vector number `index` of `channels` starts here. The last overlaps the one before it, so that none is partial.
template <class T>
HWY_INLINE int64_t vector_start(int64_t index, int64_t channels) {
  return std::min(index * kLanes<T>, std::max<int64_t>(channels - kLanes<T>, 0));
}

// Calls move(address, strides, first pixel, pixels) for each run of the tile's pixels that has one stride.
template <class Move>
void for_each_pixel_run(const PatchImage& image, void* data, const ImageTile& tile, const Move& move) {
  const Dims& strides = image.layout.strides;
  const auto& [depths, rows, columns] = tile.box;
  if (tile.pixels() == 0) return;
  const int64_t step = columns.size() == 1 ? strides[3] : strides[4];
  const int64_t joined_rows = strides[3] == columns.size() * step ? rows.size() : 1;
  const int64_t start = tile.image * strides[0] + tile.channels.begin * strides[1] + columns.begin * strides[4];
  int64_t pixel = 0;
  for (int64_t d = depths.begin; d < depths.end; ++d) {
    for (int64_t h = rows.begin; h < rows.end; h += joined_rows, pixel += joined_rows * columns.size()) {
      move(static_cast<char*>(data) + (start + d * strides[2] + h * strides[3]) * size_of(image.dtype),
           BlockStrides{step, strides[1]}, pixel, joined_rows * columns.size());
    }
  }
}

// Copy between a tile and a matrix of [pixels, channels].
template <class T>
void read_tile(const PatchImage& image, const void* data, const ImageTile& tile, T* to, int64_t pixel_stride) {
  for_each_pixel_run(
      image, const_cast<void*>(data), tile, [&](void* from, BlockStrides strides, int64_t first, int64_t pixels) {
        read_block(from, image.dtype, strides, to + first * pixel_stride, pixel_stride, pixels, tile.channels.size());
      });
}

template <class T>
void write_tile(const T* from, int64_t pixel_stride, const PatchImage& image, void* data, const ImageTile& tile) {
  for_each_pixel_run(image, data, tile, [&](void* to, BlockStrides strides, int64_t first, int64_t pixels) {
    write_block(from + first * pixel_stride, pixel_stride, to, image.dtype, strides, pixels, tile.channels.size());
  });
}

// Scratch memory that grows to the largest size asked for.
template <class T>
class GrowingBuffer {
 public:
  T* reserve(int64_t count) {
    if (count > capacity_) {
      storage_ = allocate_scratch(count * int64_t{sizeof(T)});
      capacity_ = count;
    }
    return static_cast<T*>(storage_.get());
  }

 private:
  Storage storage_;
  int64_t capacity_ = -1;
};

// One thread's way to a tensor's tiles: in place where the layout allows, and otherwise through a buffer.
template <class T>
class TileStage {
 public:
  TileStage(const PatchImage& image, void* data, int64_t lanes = kLanes<T>)
      : image_(image), data_(data), lanes_(lanes), direct_(image.is_direct(lanes)) {}

  Patch<T> read(const ImageTile& tile) {
    const Patch<T> patch = open(tile);
    if (direct_) return patch;
    // Spare lanes are computed on, and stale subnormals in them would be slow.
    if (tile.channels.size() < lanes_) std::fill_n(patch.data, tile.pixels() * lanes_, T{});
    read_tile(image_, data_, tile, patch.data, patch.steps[2]);
    return patch;
  }

  // The memory of the tile's last depth, if its channels are innermost and it has a simple shape.
  PrefetchRange range(const ImageTile& tile) const {
    const Dims& strides = image_.layout.strides;
    const auto& [depths, rows, columns] = tile.box;
    if (strides[1] != 1 || tile.pixels() == 0) return {};
    const int64_t size = size_of(image_.dtype);
    const int64_t channels = tile.channels.size();
    const char* const first = static_cast<const char*>(data_) +
                              (tile.image * strides[0] + tile.channels.begin + (depths.end - 1) * strides[2] +
                               rows.begin * strides[3] + columns.begin * strides[4]) *
                                  size;
    if (strides[4] == channels) return {first, rows.size(), columns.size() * channels * size, strides[3] * size};
    const int64_t joined_rows = strides[3] == columns.size() * strides[4] ? rows.size() : 1;
    return {first, joined_rows * columns.size(), channels * size, strides[4] * size};
  }

  // Where to build a tile, which commit() then puts in its place.
  Patch<T> open(const ImageTile& tile) {
    const Dims& strides = image_.layout.strides;
    if (direct_) {
      return {
          static_cast<T*>(data_), tile.image * strides[0] + tile.channels.begin, {strides[2], strides[3], strides[4]}};
    }
    const int64_t pixel_stride = round_up(tile.channels.size(), lanes_);
    return Patch<T>::dense(buffer_.reserve(tile.pixels() * pixel_stride), tile, pixel_stride);
  }

  void commit(const ImageTile& tile, const Patch<T>& patch) const {
    if (!direct_) write_tile(patch.data, patch.steps[2], image_, data_, tile);
  }

 private:
  const PatchImage& image_;
  void* data_;
  int64_t lanes_;
  bool direct_;
  GrowingBuffer<T> buffer_;
};

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
