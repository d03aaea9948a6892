#include "devices/cpu/kernels/winograd/bounds.h"

#include <algorithm>
#include <cmath>

#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {
namespace {

// Of the mean magnitude. Few ordinary weights lie below it.
constexpr float kLevelShare = 1.0F / 64;
constexpr float kLargestSquareShare = 1.0F / 8;
// Where weights have one sign, the sums at the points do not cancel, and nor do their errors.
constexpr float kOneSignGrowth = 8;
// Standard deviations below its mean that a sum of magnitudes is unlikely to fall.
constexpr float kDeviations = 2.5F;
// The squared mean of a normal variable's magnitude, over its mean square.
constexpr float kNormalEvenness = 0.64F;
// Underflow costs a sum of this size nothing, even where subnormals are flushed to zero.
constexpr float kLeastSum = 0x1p-100F;

}  // namespace

void FilterSums::start(const float* samples, int64_t count, int64_t pitch, int64_t columns) {
  *this = {};
  for (int64_t column = 0; column < columns; column += kLanes<float>) {
    Vec<float> sum = splat(0.0F);
    Vec<float> signed_sum = sum;
    for (int64_t i = 0; i < count; ++i) {
      const Vec<float> sample = load(samples + i * pitch + column);
      sum = hn::Add(sum, hn::Abs(sample));
      signed_sum = hn::Add(signed_sum, sample);
    }
    const auto has_one_sign = hn::Gt(hn::Abs(signed_sum), hn::Mul(sum, splat(0.9F)));
    store(hn::IfThenElse(has_one_sign, splat(kOneSignGrowth), splat(1.0F)), &growth_[column]);
    const Vec<float> level = hn::MulAdd(sum, splat(kLevelShare / static_cast<float>(count)), splat(0x1p-120F));
    store(level, &level_[column]);
    store(hn::Div(splat(1.0F), level), &inverse_level_[column]);
  }
}

// The accumulators of one vector of columns, in registers.
struct FilterSums::Running {
  HWY_INLINE Vec<float> add_tap(Vec<float> tap) {
    const Vec<float> size = hn::Abs(tap);
    const Vec<float> gap = hn::Max(hn::NegMulAdd(size, inverse_level, splat(1.0F)), splat(0.0F));
    norm = hn::Add(norm, size);
    gaps = hn::MulAdd(gap, gap, gaps);
    return size;
  }

  HWY_INLINE void end_square() {
    shortfall = hn::Add(shortfall, gaps);
    sum = hn::Add(sum, norm);
    sum_of_squares = hn::MulAdd(norm, norm, sum_of_squares);
    largest = hn::Max(largest, norm);
    bits = hn::Or(bits, hn::BitCast(Tag<uint32_t>(), norm));
    norm = gaps = splat(0.0F);
  }

  Vec<float> inverse_level;
  Vec<float> shortfall;
  Vec<float> sum;
  Vec<float> sum_of_squares;
  Vec<float> largest;
  Vec<uint32_t> bits;
  // Of the square in hand.
  Vec<float> norm;
  Vec<float> gaps;
};

HWY_INLINE FilterSums::Running FilterSums::resume(int64_t column) const {
  return {load(&inverse_level_[column]), load(&shortfall_[column]), load(&sum_[column]), load(&sum_of_squares_[column]),
          load(&largest_[column]),       load(&bits_[column]),      splat(0.0F),         splat(0.0F)};
}

HWY_INLINE void FilterSums::keep(const Running& running, int64_t column) {
  store(running.shortfall, &shortfall_[column]);
  store(running.sum, &sum_[column]);
  store(running.sum_of_squares, &sum_of_squares_[column]);
  store(running.largest, &largest_[column]);
  store(running.bits, &bits_[column]);
}

void FilterSums::add_block(const float* block, int64_t rows, int64_t columns) {
  const int64_t pitch = round_up(columns, kLanes<float>);
  squares_ += rows;
  taps_ += rows * kTaps;
  groups_ = kTaps;
  group_size_ += rows;
  for (int64_t column = 0; column < columns; column += kLanes<float>) {
    Running running = resume(column);
    Vec<float> sums[kTaps];
    WEFT_EACH_TAP sums[tap] = load(&group_sums_[tap][column]);
    for (int64_t row = 0; row < rows; ++row) {
      const float* const square = block + row * kTaps * pitch + column;
      WEFT_EACH_TAP sums[tap] = hn::Add(sums[tap], running.add_tap(load(square + tap * pitch)));
      running.end_square();
    }
    WEFT_EACH_TAP store(sums[tap], &group_sums_[tap][column]);
    keep(running, column);
  }
}

void FilterSums::add_tile(std::span<const float* const> pixels, int64_t inner, int64_t columns) {
  ++squares_;
  taps_ += std::ssize(pixels);
  groups_ = 1;
  group_size_ += inner;
  const auto add = [&](int64_t column, const auto& read) HWY_ATTR {
    Running running = resume(column);
    if (inner == kTileSide * kTileSide) {  // the usual case, unrolled
#pragma GCC unroll 16
      for (int i = 0; i < kTileSide * kTileSide; ++i) running.add_tap(read(pixels[i] + column));
    } else {
      for (const float* const pixel : pixels.first(inner)) running.add_tap(read(pixel + column));
    }
    store(hn::Add(load(&group_sums_[0][column]), running.norm), &group_sums_[0][column]);
    for (const float* const pixel : pixels.subspan(inner)) running.add_tap(read(pixel + column));
    running.end_square();
    keep(running, column);
  };
  int64_t column = 0;
  for (; column + kLanes<float> <= columns; column += kLanes<float>) {
    add(column, [](const float* from) HWY_ATTR { return load(from); });
  }
  if (column < columns) add(column, [&](const float* from) HWY_ATTR { return load_first(from, columns - column); });
}

void FilterSums::merge(const FilterSums& other) {
  squares_ += other.squares_;
  taps_ += other.taps_;
  groups_ = std::max(groups_, other.groups_);
  group_size_ += other.group_size_;
  for (int64_t k = 0; k < kBlockColumns; ++k) {
    for (int64_t group = 0; group < groups_; ++group) group_sums_[group][k] += other.group_sums_[group][k];
    level_[k] = std::max(level_[k], other.level_[k]);
    growth_[k] = std::max(growth_[k], other.growth_[k]);
    shortfall_[k] += other.shortfall_[k];
    sum_[k] += other.sum_[k];
    sum_of_squares_[k] += other.sum_of_squares_[k];
    largest_[k] = std::max(largest_[k], other.largest_[k]);
    bits_[k] |= other.bits_[k];
  }
}

FilterBounds FilterSums::bounds(DType dtype, float norm_share) const {
  FilterBounds bounds{};
  for (int64_t k = 0; k < kBlockColumns; ++k) {
    if (sum_[k] == 0) continue;
    const float largest = largest_[k];
    const bool may_overflow = !std::isfinite(sum_[k]) || largest > kGreatestNorm;
    const float norm = largest >= kLeastNorm ? std::sqrt(sum_of_squares_[k]) : std::sqrt(largest) * std::sqrt(sum_[k]);
    bounds.scale[k] = may_overflow || largest < kLeastSum
                          ? kUnbounded
                          : std::max(largest * kLargestSquareShare, norm * norm_share * growth_[k]);
    bounds.floor[k] = kLeastSum;
    bounds.level[k] = level_[k];
    bounds.shortfall[k] = std::sqrt(shortfall_[k]);
    const auto squares = static_cast<float>(squares_);
    const auto taps = static_cast<float>(taps_);
    bounds.mean[k] = bounds.typical[k] = sum_[k] / taps;
    for (int64_t group = 0; group < groups_; ++group) {
      bounds.mean[k] =
          std::min(bounds.mean[k], group_sums_[group][k] / static_cast<float>(std::max<int64_t>(group_size_, 1)));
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
