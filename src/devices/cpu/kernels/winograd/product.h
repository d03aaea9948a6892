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

// The tiles, as rows of Planes, that each point matters to. The last row of points matters only to tiles that are four
// pixels tall, and the last column to those that are four wide.
struct PointUsers {
  Range all;
  Range tall;
  Range wide;

  Range of(int64_t point) const {
    const Range rows = point / kPatchSide == kPatchSide - 1 ? tall : all;
    if (point % kPatchSide < kPatchSide - 1) return rows;
    return {wide.begin, std::clamp(rows.end, wide.begin, wide.end)};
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

inline constexpr int64_t kFewTiles = 4;
inline constexpr int64_t kFewTilesSlice = 32;

// One thread's products.
class PlaneMultiplier {
 public:
  // What is added to this is fetched during the next product.
  Prefetcher& prefetcher() { return prefetchers_[0]; }

  // sums [tiles, columns] = left * weights [channels, columns]. Rows that do not use a point are left as they are.
  void multiply_weights(const Product& product, const Planes& weights) { multiply(product, weights, false); }
  // sums [channels, columns] = transposed left * right [tiles, columns]
  void multiply_over_tiles(const Product& product, const Planes& right) { multiply(product, right, true); }
  // multiply_weights() for a block of FilterMatrix that is not transformed yet, and whose taps may be `turned` around.
  // `left` must be Planes::of(data, kFewTiles, kFewTilesSlice).
  void multiply_few_tiles(const Product& product, const float* taps, bool turned);

 private:
  void multiply(const Product& product, const Planes& b, bool is_over_tiles);

  std::array<Prefetcher, 2> prefetchers_;  // the second is for the next point's planes
  Dims by_one_;
  Dims by_pitch_;
  int64_t pitch_ = 0;
};

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
