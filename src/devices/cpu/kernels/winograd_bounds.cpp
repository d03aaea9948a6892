#include "devices/cpu/kernels/winograd_bounds.h"

#include <algorithm>
#include <cmath>

#include "devices/cpu/kernels/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {
namespace {

// Of the mean magnitude. Few ordinary weights lie below it.
constexpr float kLevelShare = 1.0F / 64;
constexpr float kLargestSquareShare = 1.0F / 32;
// Standard deviations below its mean that a sum of magnitudes is unlikely to fall.
constexpr float kDeviations = 3;
// The squared mean of a normal variable's magnitude, over its mean square.
constexpr float kNormalEvenness = 0.64F;
// Underflow costs a sum of this size nothing, even where subnormals are flushed to zero.
constexpr float kLeastSum = 0x1p-100F;

}  // namespace

void FilterTotals::start(const float* samples, int64_t count, int64_t pitch, int64_t columns) {
  *this = {};
  for (int64_t column = 0; column < columns; column += kLanes<float>) {
    Vec<float> sum = splat(0.0F);
    for (int64_t i = 0; i < count; ++i) sum = hn::Add(sum, hn::Abs(load(samples + i * pitch + column)));
    const Vec<float> level = hn::MulAdd(sum, splat(kLevelShare / static_cast<float>(count)), splat(0x1p-120F));
    store(level, &level_[column]);
    store(hn::Div(splat(1.0F), level), &inverse_level_[column]);
  }
}

template <bool kByTap, class Read>
HWY_INLINE void FilterTotals::add(int64_t column, int64_t squares, int64_t taps, const Read& read) {
  const Vec<float> inverse_level = load(&inverse_level_[column]);
  const Vec<float> zero = splat(0.0F);
  Vec<float> shortfall = load(&shortfall_[column]);
  Vec<float> sum = load(&sum_[column]);
  Vec<float> sum_of_squares = load(&sum_of_squares_[column]);
  Vec<float> largest = load(&largest_[column]);
  Vec<uint32_t> bits = load(&bits_[column]);
  for (int64_t square = 0; square < squares; ++square) {
    Vec<float> norm = zero;
    Vec<float> gaps = zero;
#pragma GCC unroll 9
    for (int64_t tap = 0; tap < taps; ++tap) {
      const Vec<float> size = hn::Abs(read(square, tap));
      const Vec<float> gap = hn::Max(hn::NegMulAdd(size, inverse_level, splat(1.0F)), zero);
      norm = hn::Add(norm, size);
      if constexpr (kByTap) store(hn::Add(load(&tap_sums_[tap][column]), size), &tap_sums_[tap][column]);
      gaps = hn::MulAdd(gap, gap, gaps);
    }
    shortfall = hn::Add(shortfall, gaps);
    sum = hn::Add(sum, norm);
    sum_of_squares = hn::MulAdd(norm, norm, sum_of_squares);
    largest = hn::Max(largest, norm);
    bits = hn::Or(bits, hn::BitCast(Tag<uint32_t>(), norm));
  }
  store(shortfall, &shortfall_[column]);
  store(sum, &sum_[column]);
  store(sum_of_squares, &sum_of_squares_[column]);
  store(largest, &largest_[column]);
  store(bits, &bits_[column]);
}

void FilterTotals::add_block(const float* block, int64_t rows, int64_t columns) {
  const int64_t pitch = round_up(columns, kLanes<float>);
  has_blocks_ = true;
  squares_ += rows;
  taps_ += rows * kTaps;
  for (int64_t column = 0; column < columns; column += kLanes<float>) {
    add<true>(column, rows, kTaps,
              [&](int64_t row, int64_t tap) HWY_ATTR { return load(block + (row * kTaps + tap) * pitch + column); });
  }
}

void FilterTotals::add_square(std::span<const float* const> taps, int64_t columns) {
  ++squares_;
  taps_ += std::ssize(taps);
  int64_t column = 0;
  for (; column + kLanes<float> <= columns; column += kLanes<float>) {
    add<false>(column, 1, std::ssize(taps),
               [&](int64_t /*square*/, int64_t tap) HWY_ATTR { return load(taps[tap] + column); });
  }
  if (column == columns) return;
  add<false>(column, 1, std::ssize(taps), [&](int64_t /*square*/, int64_t tap) HWY_ATTR {
    return load_first(taps[tap] + column, columns - column);
  });
}

void FilterTotals::merge(const FilterTotals& other) {
  squares_ += other.squares_;
  taps_ += other.taps_;
  for (int64_t k = 0; k < kBlockColumns; ++k) {
    level_[k] = std::max(level_[k], other.level_[k]);
    shortfall_[k] += other.shortfall_[k];
    sum_[k] += other.sum_[k];
    sum_of_squares_[k] += other.sum_of_squares_[k];
    largest_[k] = std::max(largest_[k], other.largest_[k]);
    bits_[k] |= other.bits_[k];
  }
}

FilterBounds FilterTotals::bounds(DType dtype, float norm_share) const {
  FilterBounds bounds{};
  for (int64_t k = 0; k < kBlockColumns; ++k) {
    if (sum_[k] == 0) continue;
    const float largest = largest_[k];
    const bool may_overflow = !std::isfinite(sum_[k]) || largest > kGreatestNorm;
    const float norm = largest >= kLeastNorm ? std::sqrt(sum_of_squares_[k]) : std::sqrt(largest) * std::sqrt(sum_[k]);
    bounds.scale[k] =
        may_overflow || largest < kLeastSum ? kUnbounded : std::max(largest * kLargestSquareShare, norm * norm_share);
    bounds.floor[k] = kLeastSum;
    bounds.level[k] = level_[k];
    bounds.shortfall[k] = std::sqrt(shortfall_[k]);
    const auto squares = static_cast<float>(squares_);
    const auto taps = static_cast<float>(taps_);
    bounds.mean[k] = sum_[k] / taps;
    for (int64_t tap = 0; has_blocks_ && tap < kTaps; ++tap) {
      bounds.mean[k] = std::min(bounds.mean[k], tap_sums_[tap][k] / squares);
    }
    bounds.density[k] = std::max(1.0F, taps - shortfall_[k]) / taps;
    const float evenness = std::min(bounds.density[k], sum_[k] / norm * (sum_[k] / norm) / squares);
    bounds.deviation[k] = kDeviations / std::sqrt(kNormalEvenness * evenness);
    if (has_few_bits(bits_[k], dtype)) bounds.few_bits |= uint64_t{1} << k;
    if (may_overflow) bounds.may_overflow |= uint64_t{1} << k;
  }
  return bounds;
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
