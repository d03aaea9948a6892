#include "devices/cpu/kernels/winograd/weight_guard.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {
namespace {

using Floats = Vec<float>;

// One place of the patches holds a part of the norm of x.
constexpr float kPlaceShare = 1.0F / 6;
// Less than for the weights, since the sum over the tiles is long and its errors largely cancel.
constexpr float kGradientNormShare = 1.0F / 256;

constexpr int64_t kSearchedBox = 64;
constexpr float kSparse = 0.25F;

HWY_INLINE uint16_t lanes_of(hn::Mask<Tag<float>> mask) {
  std::array<uint8_t, 8> bytes{};
  hn::StoreMaskBits(Tag<float>(), mask, bytes.data());
  return bytes[0] | bytes[1] << 8;
}

Range inner_range(const Pairing& pairing, int axis) {
  const int64_t origin = pairing.stencil.origin[axis];
  return {-origin, pairing.dense.sizes[axis] - origin - (kFilterSide - 1)};
}

}  // namespace

SourceNorms::SourceNorms(const Image& x, const TileGrid& grid)
    : dtype_(x.dtype), pixels_(static_cast<float>(volume(x.sizes))), height_(grid.down.size), width_(grid.across.size) {
  const size_t size = round_up(x.channels, kLanes<float>);
  inner_ = border_ = {std::vector<float>(size), std::vector<float>(size), std::vector<uint32_t>(size)};
}

void SourceNorms::Accumulators::add(std::span<const float* const> pixels, Range channels) {
  if (pixels.empty()) return;
  const auto add_vector = [&](int64_t c, const auto& read) HWY_ATTR {
    Floats sum = splat(0.0F);
    Floats square = sum;
#pragma GCC unroll 4
    for (const float* const pixel : pixels) {
      const Floats x = read(pixel + c);
      sum = hn::Add(sum, hn::Abs(x));
      square = hn::MulAdd(x, x, square);
    }
    const int64_t at = channels.begin + c;
    store(hn::Add(load(&sums[at]), sum), &sums[at]);
    store(hn::Add(load(&squares[at]), square), &squares[at]);
    store(hn::Or(load(&bits[at]), hn::BitCast(Tag<uint32_t>(), sum)), &bits[at]);
  };
  int64_t c = 0;
  for (; c + kLanes<float> <= channels.size(); c += kLanes<float>) {
    add_vector(c, [](const float* from) HWY_ATTR { return load(from); });
  }
  if (c < channels.size())
    add_vector(c, [&](const float* from) HWY_ATTR { return load_first(from, channels.size() - c); });
}

// A pixel belongs to the tile whose patch begins with it, and the last tiles have the rest of their patches too.
void SourceNorms::watch(const BandPixels& pixels) {
  constexpr int64_t kMargin = kFilterSide - 1;
  const Range own_rows = pixels.band.rows;
  const Range rows{pixels.rows.begin,
                   own_rows.end == height_ ? pixels.rows.end : std::min(own_rows.end, pixels.rows.end)};
  for (const TileBlock::Tile& tile : pixels.band.tiles) {
    const Range columns{
        std::max(tile.columns.begin, pixels.columns.begin),
        tile.columns.end == width_ ? pixels.columns.end : std::min(tile.columns.end, pixels.columns.end)};
    std::array<const float*, kPoints> inner;
    std::array<const float*, kPoints> border;
    size_t inner_count = 0;
    size_t border_count = 0;
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      for (int64_t c = columns.begin; c < columns.end; ++c) {
        const bool is_inner = r >= kMargin && r < height_ && c >= kMargin && c < width_;
        (is_inner ? inner[inner_count++] : border[border_count++]) = pixels.at(r, c);
      }
    }
    inner_.add({inner.data(), inner_count}, pixels.channels);
    border_.add({border.data(), border_count}, pixels.channels);
  }
}

void SourceNorms::merge(const SourceNorms& other) {
  for (const auto& [mine, theirs] : {std::pair{&inner_, &other.inner_}, {&border_, &other.border_}}) {
    for (size_t c = 0; c < mine->sums.size(); ++c) {
      mine->sums[c] += theirs->sums[c];
      mine->squares[c] += theirs->squares[c];
      mine->bits[c] |= theirs->bits[c];
    }
  }
}

SourceNorms::Channel SourceNorms::of(int64_t channel) const {
  const float norm = std::sqrt(inner_.squares[channel] + border_.squares[channel]);
  const float sum = inner_.sums[channel] + border_.sums[channel];
  const bool has_norm = norm >= kLeastNorm;
  // Squares that vanished must not sharpen the bounds.
  const float inner_norm = std::max(std::sqrt(inner_.squares[channel]), kLeastNorm);
  return {has_norm || sum == 0 ? norm : kUnbounded,
          inner_.sums[channel],
          inner_norm,
          has_norm ? std::min(1.0F, 2 * (sum / norm) * (sum / norm) / pixels_) : 1,
          has_few_bits(inner_.bits[channel] | border_.bits[channel], dtype_),
          !(norm <= kGreatestNorm)};
}

GradientNorms::GradientNorms(const Pairing& pairing, Range columns)
    : dtype_(pairing.listed.dtype),
      inner_rows_(inner_range(pairing, 2)),
      inner_columns_(inner_range(pairing, 3)),
      blocks_(ceil_div(pairing.listed.channels, kBlockColumns)) {
  const Image& dy = pairing.listed;
  constexpr int64_t kSamples = 32;
  const int64_t pixels = volume(dy.sizes);
  const int64_t step = scattering_step(pixels);
  for (int64_t first = columns.begin; first < columns.end; first += kBlockColumns) {
    const int64_t count = std::min(kBlockColumns, columns.end - first);
    std::array<float, kSamples * kBlockColumns> samples{};
    for (int64_t i = 0; i < kSamples; ++i) {
      const int64_t offset = dot(position_of(i * step % pixels, dy.sizes), dy.strides) + first * dy.channel_stride;
      read_block(element_at(pairing.listed_data, dy.dtype, offset), dy.dtype, {0, dy.channel_stride},
                 &samples[i * kBlockColumns], kBlockColumns, 1, count);
    }
    blocks_[first / kBlockColumns].start(samples.data(), kSamples, kBlockColumns, count);
  }
}

void GradientNorms::watch(const BandPixels& pixels) {
  for (const TileBlock::Tile& tile : pixels.band.tiles) {
    std::array<const float*, kTileSide * kTileSide> sorted;
    const int64_t count = pixels.rows.size() * tile.columns.size();
    int64_t inner = 0;
    int64_t outer = count;
    for (int64_t r = pixels.rows.begin; r < pixels.rows.end; ++r) {
      const int64_t end = r >= inner_rows_.begin && r < inner_rows_.end ? inner_columns_.end : 0;
      for (int64_t c = tile.columns.begin; c < tile.columns.end; ++c) {
        sorted[c >= inner_columns_.begin && c < end ? inner++ : --outer] = pixels.at(r, c);
      }
    }
    blocks_[pixels.channels.begin / kBlockColumns].add_tile(std::span(sorted).first(count), inner,
                                                            pixels.channels.size());
  }
}

void GradientNorms::merge(const GradientNorms& other) {
  for (size_t i = 0; i < blocks_.size(); ++i) blocks_[i].merge(other.blocks_[i]);
}

FilterBounds GradientNorms::of(Range columns) const {
  return blocks_[columns.begin / kBlockColumns].bounds(dtype_, kGradientNormShare);
}

WeightGuard::WeightGuard(const Pairing& pairing, Findings& findings)
    : findings_(findings),
      // Beyond this, computing the sums is the quicker way.
      most_terms_(std::max(kSearchedBox / 2, volume(pairing.listed.sizes) / 32)),
      walk_(pairing, kSearchedBox) {}

void WeightGuard::review(const SourceNorms& norms, const FilterBounds& filters, Range rows, Range columns,
                         const float* block) {
  if (filters.may_overflow != 0) findings_.needs_direct = true;
  const Tag<float> d;
  const int64_t pitch = round_up(columns.size(), kLanes<float>);
  float* const lack = lack_.reserve(kChunkSize);
  Vectors doubtful{};
  for (int64_t row = 0; row < rows.size(); ++row) {
    const SourceNorms::Channel x = norms.of(rows.begin + row);
    if (x.may_overflow) findings_.needs_direct = true;
    if (findings_.needs_direct) return;
    for (int64_t column = 0; x.norm > 0 && column < pitch; column += kLanes<float>) {
      const auto least_sum = [&](const PerColumn& size, const PerColumn& loss) HWY_ATTR {
        return hn::Mul(load(&size[column]),
                       hn::NegMulAdd(splat(x.inner_norm), load(&loss[column]), splat(x.inner_sum)));
      };
      const Floats scale = load(&filters.scale[column]);
      const Floats by_norms = hn::IfThenElseZero(
          hn::Gt(scale, splat(0.0F)), hn::MulAdd(splat(x.norm * kPlaceShare), scale, load(&filters.floor[column])));
      const auto is_likely =
          hn::Ge(least_sum(filters.mean, filters.deviation), hn::Mul(by_norms, splat(kExpectedShare)));
      const Floats share = hn::IfThenElse(is_likely, splat(kLikelyShare), splat(1.0F));
      const auto is_cleared = hn::Ge(least_sum(filters.level, filters.shortfall), hn::Mul(share, by_norms));
      // Only a direct sum keeps small integers exact.
      uint16_t failed = x.has_few_bits ? filters.few_bits >> column & ((1U << kLanes<float>)-1) : 0;
      if (!hn::AllTrue(d, is_cleared)) {
        const int64_t first = row * kTaps * pitch + column;
        Floats largest = splat(0.0F);
        Floats least = splat(kUnbounded);
        for (int64_t tap = 0; tap < kTaps; ++tap) {
          largest = hn::Max(largest, hn::Abs(load(block + first + tap * pitch)));
          least = hn::Min(least, hn::Abs(load(block + first + tap * pitch)));
        }
        // Where little cancels, a tap is not small by chance.
        const auto cancels =
            hn::Lt(hn::Add(largest, largest), hn::Mul(splat(x.inner_sum), load(&filters.mean[column])));
        const Floats by_taps =
            hn::Mul(hn::IfThenElse(cancels, hn::Mul(share, largest), largest), splat(kNeighbourShare));
        const Floats threshold = hn::Max(hn::Mul(share, by_norms), by_taps);
        const auto is_small = hn::AndNot(is_cleared, hn::Lt(least, threshold));
        failed |= lanes_of(hn::AndNot(is_likely, is_small));
        if (const auto is_sought = hn::And(is_small, is_likely); !hn::AllFalse(d, is_sought)) {
          doubtful[row] |= 1U << (column / kLanes<float>);
          for (int64_t at = first; at < first + kTaps * pitch; at += pitch) {
            store(hn::IfThenElseZero(hn::And(is_sought, hn::Lt(hn::Abs(load(block + at)), threshold)), threshold),
                  lack + at);
          }
        }
      }
      findings_.failed.at(rows.begin + row, (columns.begin + column) / kLanes<float>) = failed;
    }
  }
  search(doubtful, rows, columns, lack);
}

void WeightGuard::search(Vectors doubtful, Range rows, Range columns, float* lack) {
  const int64_t pitch = round_up(columns.size(), kLanes<float>);
  std::array<int64_t, kChunkRows> read{};
  for (int64_t box = 0; box < walk_.boxes(); ++box) {
    std::array<int64_t, kChunkRows> channels;
    int64_t count = 0;
    for (int64_t row = 0; row < rows.size(); ++row) {
      if (doubtful[row] != 0 && read[row] < most_terms_) channels[count++] = rows.begin + row;
    }
    if (count == 0) break;
    walk_.open(box, std::span(channels).first(count));
    bool has_met = false;
    for (int64_t place = 0; place < count; ++place) {
      if (walk_.count(place) == 0) continue;
      if (!std::exchange(has_met, true)) walk_.meet(columns);
      const int64_t row = channels[place] - rows.begin;
      read[row] += walk_.count(place);
      for (uint32_t rest = doubtful[row]; rest != 0; rest &= rest - 1) {
        const int vector = std::countr_zero(rest);
        const int64_t column = vector * kLanes<float>;
        if (walk_.make_up(place, column, lack + row * kTaps * pitch + column, pitch)) doubtful[row] &= ~(1U << vector);
      }
    }
  }
  for (int64_t row = 0; row < rows.size(); ++row) {
    for (uint32_t rest = doubtful[row]; rest != 0; rest &= rest - 1) {
      const int64_t column = std::countr_zero(rest) * kLanes<float>;
      Floats most = splat(0.0F);
      for (int64_t tap = 0; tap < kTaps; ++tap) most = hn::Max(most, load(lack + (row * kTaps + tap) * pitch + column));
      findings_.failed.at(rows.begin + row, (columns.begin + column) / kLanes<float>) |=
          lanes_of(hn::Gt(most, splat(0.0F)));
    }
  }
}

SortedPairs sort_pairs(PairSet failed, const SourceNorms& x, const GradientNorms& dy, int64_t columns) {
  PairSet by_dy(columns, failed.channels());
  PairSet by_x = std::move(failed);
  double work = 0;
  std::vector<float> densities(by_x.channels());
  for (int64_t c = 0; c < by_x.channels(); ++c) densities[c] = x.of(c).density;
  for (int64_t first = 0; first < columns; first += kBlockColumns) {
    const Range block{first, std::min(columns, first + kBlockColumns)};
    const FilterBounds filters = dy.of(block);
    for (int64_t c = 0; c < by_x.channels(); ++c) {
      for (int64_t column = first; column < block.end; column += kLanes<float>) {
        uint16_t& lanes = by_x.at(c, column / kLanes<float>);
        if (lanes == 0) continue;
        const float* const others = &filters.density[column - first];
        // One vector serves all its pairs, and a sparse one costs little.
        if ((lanes & ~lanes_of(hn::Lt(load(others), splat(densities[c])))) != 0 && densities[c] < kSparse) {
          work += densities[c];
          continue;
        }
        for (uint32_t rest = lanes; rest != 0; rest &= rest - 1) {
          const int lane = std::countr_zero(rest);
          if (others[lane] >= densities[c]) continue;
          lanes &= ~(1U << lane);
          uint16_t& moved = by_dy.at(column + lane, c / kLanes<float>);
          if (moved == 0) work += others[lane];
          moved |= 1U << (c % kLanes<float>);
        }
        if (lanes != 0) work += densities[c];
      }
    }
  }
  work /= static_cast<double>(by_x.channels() * by_x.vectors());
  return {std::move(by_x), std::move(by_dy), work};
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
