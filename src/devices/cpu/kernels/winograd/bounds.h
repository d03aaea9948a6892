// What the guards of Winograd's algorithm know about its filters: the weights, or in their gradient the tiles of dy.
//
// Rounding at the points mixes a whole patch with a whole filter, so an output's error is in proportion to the norms of
// both, and not to its own terms. A guard sets a threshold from those norms, and keeps an output only if it can show
// that the sum of its |terms| reaches the threshold. It computes the others directly. docs/performance.md has the
// argument.
#pragma once

#include <array>
#include <limits>
#include <span>

#include "core/dtype.h"
#include "devices/cpu/kernels/winograd/product.h"

namespace weft::cpu::HWY_NAMESPACE::winograd {

// As a norm or a threshold, this lets no output pass.
inline constexpr float kUnbounded = std::numeric_limits<float>::infinity();

// Between these, the squares that make up an image's norm neither overflow nor vanish, and nor do the transforms.
inline constexpr float kLeastNorm = 0x1p-45F;
inline constexpr float kGreatestNorm = 0x1p45F;

// Where all terms have one sign the error grows with the outputs, so a threshold is at least this share of the largest
// output that came from the same points.
inline constexpr float kNeighbourShare = 1.0F / 8;

// Showing that an output's terms reach the threshold takes too long for trained networks. Where the norms say that they
// very likely reach the first of these shares of it, it is enough to show the second.
inline constexpr float kExpectedShare = 1.0F / 4;
inline constexpr float kLikelyShare = 1.0F / 128;

// Whether sums with these bits, joined by OR, may all be sums of small integers times a power of two.
inline bool has_few_bits(uint32_t bits, DType dtype) { return (bits & (dtype == DType::BF16 ? 0x3ffU : 0xffU)) == 0; }

using PerColumn = std::array<float, kBlockColumns>;

// For one block of columns. Spare columns count as zeros.
struct FilterBounds {
  // The threshold is the image's norm times `scale`, plus `floor`, which keeps clear of underflow.
  PerColumn scale;
  PerColumn floor;
  // For any x, the sum of |x| |w| is at least level * (the 1-norm of x - shortfall * its 2-norm). That is
  // Cauchy-Schwarz for the amounts by which weights fall short of the level.
  PerColumn level;
  PerColumn shortfall;
  // If x is independent of the weights, that sum is very likely above mean * (the 1-norm - deviation * the 2-norm).
  PerColumn mean;  // of the weakest tap, or of the inner pixels of dy
  PerColumn deviation;
  PerColumn typical;  // the mean of all taps
  PerColumn density;  // about the share of the weights that are not zero
  // One bit for each column.
  uint64_t few_bits;
  uint64_t may_overflow;  // or is not finite
};

// Gathers FilterBounds from one square of taps after another.
class FilterSums {
 public:
  // Starts again. The `count` rows at `samples` show the usual size and sign of a weight.
  void start(const float* samples, int64_t count, int64_t pitch, int64_t columns);
  // For `rows` of a block of FilterMatrix.
  void add_block(const float* block, int64_t rows, int64_t columns);
  // For the pixels of a tile of dy. The first `inner` of them meet no padding.
  void add_tile(std::span<const float* const> pixels, int64_t inner, int64_t columns);
  // The other must have the same level, or none.
  void merge(const FilterSums& other);
  // The scale is a share of the largest square's 1-norm, or `norm_share` of the 2-norm of all those, if that is more.
  // That share is raised for a column whose samples have one sign.
  FilterBounds bounds(DType dtype, float norm_share) const;

 private:
  struct Running;

  Running resume(int64_t column) const;
  void keep(const Running& running, int64_t column);

  int64_t squares_ = 0;
  int64_t taps_ = 0;
  // The mean is the least of these groups': the nine taps, or the inner pixels.
  int64_t groups_ = 0;
  int64_t group_size_ = 0;
  std::array<PerColumn, kTaps> group_sums_{};
  PerColumn level_{};
  PerColumn inverse_level_{};
  PerColumn growth_{};
  PerColumn shortfall_{};
  // Of the squares' 1-norms.
  PerColumn sum_{};
  PerColumn sum_of_squares_{};
  PerColumn largest_{};
  std::array<uint32_t, kBlockColumns> bits_{};
};

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
