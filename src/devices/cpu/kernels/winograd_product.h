// The 36 small matrix products between Winograd's transforms. The transforms are too short to hide a cache miss, so
// whatever they will touch is fetched from inside these products.
#pragma once

#include <vector>

#include "core/layout.h"
#include "devices/cpu/kernels/gemm.h"
#include "devices/cpu/kernels/winograd_transforms.h"

namespace weft::cpu::HWY_NAMESPACE::winograd {

// The result's channels are taken so many at a time.
inline constexpr int64_t kBlockColumns = 64;

// One matrix for each point: element (r, c) of point p is data[p * stride + r * pitch + c].
struct Planes {
  float* data;
  int64_t pitch;
  int64_t stride;

  // Rows hold whole vectors, and a transform's 36 stores fall in different sets of the cache.
  static Planes of(float* data, int64_t rows, int64_t columns) {
    const int64_t pitch = round_up(columns, kLanes<float>);
    return {data, pitch, odd_pitch<float>(rows * pitch)};
  }
  static int64_t size(int64_t rows, int64_t columns) { return kPoints * of(nullptr, rows, columns).stride; }

  float* row(int64_t r) const { return data + r * pitch; }
};

// Cache lines to fetch, evenly, during some products. The memory need not exist.
class Wishlist {
 public:
  // `rows` runs of `bytes`, `stride` bytes apart.
  void add(const void* first, int64_t rows, int64_t bytes, int64_t stride);
  void clear() { lines_.clear(); }
  const std::vector<uintptr_t>& lines() const { return lines_; }

 private:
  std::vector<uintptr_t> lines_;
};

struct Product {
  Planes left;
  bool left_is_transposed;
  Planes right;
  Planes sums;
  bool accumulate;
  Extent extent;
};

// Sums from zero and only then adds what is there. Fetches and clears `wishes`.
void multiply_planes(const Product& product, Wishlist& wishes);

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
