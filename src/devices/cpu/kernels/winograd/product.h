// The 36 small matrix products between Winograd's transforms. The transforms are too short to hide a cache miss, so
// whatever they will touch is fetched from inside these products.
#pragma once

#include <vector>

#include "core/layout.h"
#include "core/threads.h"
#include "devices/cpu/kernels/gemm/micro_kernels.h"
#include "devices/cpu/kernels/winograd/transforms.h"

namespace weft::cpu::HWY_NAMESPACE::winograd {

// The result's channels are taken so many at a time.
inline constexpr int64_t kBlockColumns = 64;
inline constexpr int64_t kFloatBytes = sizeof(float);

// One matrix for each point: element (r, c) of point p is data[p * stride + r * pitch + c].
struct Planes {
  float* data;
  int64_t pitch;
  int64_t stride;

  // Rows hold whole vectors, and a transform's 36 stores fall in different sets of the cache.
  static constexpr Planes of(float* data, int64_t rows, int64_t columns) {
    const int64_t pitch = round_up(columns, kLanes<float>);
    return {data, pitch, odd_pitch<float>(rows * pitch)};
  }
  static int64_t size(int64_t rows, int64_t columns) { return kPoints * of(nullptr, rows, columns).stride; }

  float* row(int64_t r) const { return data + r * pitch; }
};

// Walks through a Wishlist at an even pace.
struct WishCursor {
  static constexpr int kFractionBits = 16;

  const uintptr_t* lines;
  int64_t place;  // in fixed point, as is the pace
  int64_t pace;

  template <int kLines>
  [[gnu::always_inline]] void fetch() {
    for (int line = 0; line < kLines; ++line) fetch_to_read(lines[(place >> kFractionBits) + line]);
    place += pace;
  }
};

// Cache lines to fetch during the next product. The memory need not exist.
class Wishlist {
 public:
  // `rows` runs of `bytes`, `stride` bytes apart.
  void add(const void* first, int64_t rows, int64_t bytes, int64_t stride);
  // Empties the list into a cursor for at most `steps` calls of fetch<lines>(), which is valid until the next add().
  WishCursor spread(int64_t steps, int64_t lines);

 private:
  std::vector<uintptr_t> lines_;
  int64_t count_ = 0;
};

// The tiles, as rows of Planes, that each point matters to. The last row of points matters only to tiles that are four
// pixels tall, and the last column to those that are four wide.
struct PointUsers {
  Range all;
  Range tall;
  Range wide;

  Range of(int64_t point) const {
    const Range rows = point / kPatchSide == kPatchSide - 1 ? tall : all;
    if (point % kPatchSide < kPatchSide - 1) return rows;
    return {wide.begin, std::min(rows.end, wide.end)};
  }
};

// Each product sums from zero and only then adds what is there.
struct Product {
  Planes left;  // [tiles, channels]
  Planes sums;
  PointUsers users;
  int64_t channels;
  bool accumulate;
  // The planes that follow `left` are about to be written, and `left` itself just was.
  bool precedes_transform;
};

// sums [tiles, columns] = left * weights [channels, columns]. Rows that do not use a point are left as they are.
void multiply_weights(const Product& product, const Planes& weights, Wishlist& wishes);

// sums [channels, columns] = transposed left * right [tiles, columns]
void multiply_over_tiles(const Product& product, const Planes& right, Wishlist& wishes);

// multiply_weights() for a block of FilterMatrix that is not transformed yet, and whose taps may be `turned` around.
// `left` must be Planes::of(data, kFewTiles, kFewTilesSlice).
inline constexpr int64_t kFewTiles = 4;
inline constexpr int64_t kFewTilesSlice = 32;
void multiply_few_tiles(const Product& product, const float* taps, bool turned, Wishlist& wishes);

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
