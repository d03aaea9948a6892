#include "devices/cpu/kernels/winograd_weight_guard.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "devices/cpu/kernels/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {
namespace {

using Floats = Vec<float>;

// One place of the patches holds a part of the norm of x.
constexpr float kPlaceShare = 1.0F / 3;
// Less than for the weights, since the sum over the tiles is long and its errors largely cancel.
constexpr float kGradientNormShare = 1.0F / 1024;

// In pixels of x.
constexpr int64_t kSearchedBox = 64;
constexpr int64_t kComputedBox = 256;

// Steps of this length visit all of `count` places, and spread any few of them evenly.
int64_t scattering_step(int64_t count) {
  int64_t step = count * 3 / 8 + 1;
  while (std::gcd(step, count) != 1) ++step;
  return step;
}

template <bool kIsWhole>
HWY_INLINE Floats load_columns(const float* from, int64_t lanes) {
  return kIsWhole ? load(from) : load_first(from, lanes);
}

// The taps of one channel of x and one vector of columns.
struct TapVectors {
  float* first;
  int64_t pitch;
  const float* dy;
  int64_t line_stride;  // of dy
  int64_t pixel_stride;
  int64_t lanes;

  // The window of dy has the taps in reverse order.
  int64_t offset(int tap) const {
    return (kFilterSide - 1 - tap / kFilterSide) * line_stride + (kFilterSide - 1 - tap % kFilterSide) * pixel_stride;
  }
};

#define WEFT_EACH_TAP _Pragma("GCC unroll 9") for (int tap = 0; tap < kTaps; ++tap)

// Takes |terms| from what the taps lack. True as soon as they lack nothing.
template <bool kIsWhole, class Term>
bool make_up(const TapVectors& taps, std::span<const Term> terms) {
  constexpr size_t kRun = 4;
  Floats lack[kTaps];
  WEFT_EACH_TAP lack[tap] = load(taps.first + tap * taps.pitch);
  for (size_t first = 0; first < terms.size(); first += kRun) {
    for (const Term& term : terms.subspan(first, std::min(kRun, terms.size() - first))) {
      const Floats size = splat(std::abs(term.value));
      WEFT_EACH_TAP {
        const Floats other = load_columns<kIsWhole>(taps.dy + term.offset + taps.offset(tap), taps.lanes);
        lack[tap] = hn::NegMulAdd(size, hn::Abs(other), lack[tap]);
      }
    }
    Floats most = splat(0.0F);
    WEFT_EACH_TAP most = hn::Max(most, lack[tap]);
    if (hn::AllTrue(Tag<float>(), hn::Le(most, splat(0.0F)))) return true;
  }
  WEFT_EACH_TAP store(lack[tap], taps.first + tap * taps.pitch);
  return false;
}

template <bool kIsWhole, class Term>
void add_terms(const TapVectors& taps, std::span<const Term> terms) {
  Floats sums[kTaps];
  WEFT_EACH_TAP sums[tap] = splat(0.0F);
  for (const Term& term : terms) {
    const Floats value = splat(term.value);
    WEFT_EACH_TAP {
      sums[tap] =
          hn::MulAdd(value, load_columns<kIsWhole>(taps.dy + term.offset + taps.offset(tap), taps.lanes), sums[tap]);
    }
  }
  WEFT_EACH_TAP store(hn::Add(sums[tap], load(taps.first + tap * taps.pitch)), taps.first + tap * taps.pitch);
}

#undef WEFT_EACH_TAP

TapVectors taps_at(float* block, int64_t row, int64_t column, int64_t columns, const Window<float>& dy) {
  const int64_t pitch = round_up(columns, kLanes<float>);
  return {block + row * kTaps * pitch + column,     pitch, dy.data + column, dy.tap_strides[2], dy.tap_strides[3],
          std::min(kLanes<float>, columns - column)};
}

}  // namespace

SourceNorms::SourceNorms(const Image& x, const TileGrid& grid)
    : dtype_(x.dtype), height_(grid.down.size), width_(grid.across.size) {
  const size_t size = round_up(x.channels, kLanes<float>);
  inner_ = border_ = {std::vector<float>(size), std::vector<float>(size), std::vector<uint32_t>(size)};
}

void SourceNorms::Totals::add(std::span<const float* const> pixels, Range channels) {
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
  const bool is_zero = inner_.sums[channel] + border_.sums[channel] == 0;
  // Squares that vanished must not sharpen the bound.
  const float inner_norm = std::max(std::sqrt(inner_.squares[channel]), kLeastNorm);
  return {is_zero || norm >= kLeastNorm ? norm : kUnbounded, inner_.sums[channel], inner_norm,
          has_few_bits(inner_.bits[channel] | border_.bits[channel], dtype_), !(norm <= kGreatestNorm)};
}

GradientNorms::GradientNorms(const Image& dy, const void* data, Range columns)
    : dtype_(dy.dtype), blocks_(ceil_div(dy.channels, kBlockColumns)) {
  constexpr int64_t kSamples = 32;
  const int64_t pixels = volume(dy.sizes);
  const int64_t step = scattering_step(pixels) + pixels / (8 * kSamples);
  for (int64_t first = columns.begin; first < columns.end; first += kBlockColumns) {
    const int64_t count = std::min(kBlockColumns, columns.end - first);
    std::array<float, kSamples * kBlockColumns> samples{};
    for (int64_t i = 0; i < kSamples; ++i) {
      const int64_t offset = dot(position_of(i * step % pixels, dy.sizes), dy.strides) + first * dy.channel_stride;
      read_block(element_at(data, dy.dtype, offset), dy.dtype, {0, dy.channel_stride}, &samples[i * kBlockColumns],
                 kBlockColumns, 1, count);
    }
    blocks_[first / kBlockColumns].start(samples.data(), kSamples, kBlockColumns, count);
  }
}

void GradientNorms::watch(const BandPixels& pixels) {
  for (const TileBlock::Tile& tile : pixels.band.tiles) {
    std::array<const float*, kTileSide * kTileSide> taps;
    size_t count = 0;
    for (int64_t r = pixels.rows.begin; r < pixels.rows.end; ++r) {
      for (int64_t c = tile.columns.begin; c < tile.columns.end; ++c) taps[count++] = pixels.at(r, c);
    }
    blocks_[pixels.channels.begin / kBlockColumns].add_square({taps.data(), count}, pixels.channels.size());
  }
}

void GradientNorms::merge(const GradientNorms& other) {
  for (size_t i = 0; i < blocks_.size(); ++i) blocks_[i].merge(other.blocks_[i]);
}

FilterBounds GradientNorms::of(Range columns) const {
  return blocks_[columns.begin / kBlockColumns].bounds(dtype_, kGradientNormShare);
}

WeightGuard::WeightGuard(const TileReader<kPatchSide>& x, const Image& dy, std::span<void* const> inputs)
    : x_(x.image()),
      dy_(dy),
      inputs_(inputs),
      sweep_{{0, 0, 1 - kFilterSide - x.origin()[2], 1 - kFilterSide - x.origin()[3]},
             {1, 1, 1, 1},
             {1, 1, 1, 1},
             {1, 1, kFilterSide, kFilterSide}} {}

bool WeightGuard::review(const SourceNorms& norms, const FilterBounds& filters, Range rows, Range columns,
                         float* block) {
  if (filters.may_overflow != 0) return false;
  const Tag<float> d;
  const int64_t pitch = round_up(columns.size(), kLanes<float>);
  float* const lack = lack_.reserve(kChunkSize);
  Vectors doubtful{};
  Vectors failed{};
  for (int64_t row = 0; row < rows.size(); ++row) {
    const SourceNorms::Channel x = norms.of(rows.begin + row);
    if (x.may_overflow) return false;
    if (x.norm == 0) continue;
    for (int64_t column = 0; column < pitch; column += kLanes<float>) {
      const uint32_t bit = 1U << (column / kLanes<float>);
      Floats threshold =
          hn::MulAdd(splat(x.norm * kPlaceShare), load(&filters.scale[column]), load(&filters.floor[column]));
      const bool must_be_exact = x.has_few_bits && (filters.few_bits >> column & ((1U << kLanes<float>)-1)) != 0;
      if (must_be_exact || !hn::AllTrue(d, hn::Lt(threshold, splat(kUnbounded)))) {
        failed[row] |= bit;
        continue;
      }
      const Floats sum = hn::NegMulAdd(splat(x.inner_norm), load(&filters.shortfall[column]), splat(x.inner_sum));
      if (hn::AllTrue(d, hn::Ge(hn::Mul(sum, load(&filters.level[column])), threshold))) continue;

      const int64_t first = row * kTaps * pitch + column;
      for (int64_t tap = 0; tap < kTaps; ++tap) {
        threshold = hn::Max(threshold, hn::Mul(hn::Abs(load(block + first + tap * pitch)), splat(kNeighbourShare)));
      }
      for (int64_t tap = 0; tap < kTaps; ++tap) {
        const auto is_small = hn::Lt(hn::Abs(load(block + first + tap * pitch)), threshold);
        store(hn::IfThenElseZero(is_small, threshold), lack + first + tap * pitch);
        doubtful[row] |= hn::AllFalse(d, is_small) ? 0 : bit;
      }
    }
  }
  const Vectors unproved = search(doubtful, rows, columns, lack);
  for (int64_t row = 0; row < rows.size(); ++row) failed[row] |= unproved[row];
  compute_directly(failed, rows, columns, block);
  return true;
}

// Calls visit(row, its terms, the window of dy) for boxes that cover x, for as long as any vector is still `wanted`.
template <class Visit>
void WeightGuard::for_each_box(int64_t box_size, Range rows, Range columns, const Vectors& wanted, const Visit& visit) {
  if (wanted == Vectors{}) return;
  constexpr Position kOnes{1, 1, 1, 1};
  constexpr Sweep kPixels{{}, kOnes, kOnes, kOnes};
  const Position largest = box_sizes(x_.sizes, box_size);
  Position boxes{};
  for (int axis = 0; axis < kImageAxes; ++axis) boxes[axis] = ceil_div(x_.sizes[axis], largest[axis]);
  float* const x_room = x_room_.reserve(window_size(kPixels, largest, rows.size()));
  float* const dy_room = dy_room_.reserve(window_size(sweep_, largest, columns.size()));
  std::array<int64_t, kComputedBox> x_offsets;
  std::array<int64_t, kComputedBox> dy_offsets;
  std::array<Term, kComputedBox> terms;
  const int64_t count = volume(boxes);
  const int64_t step = scattering_step(count);
  for (int64_t done = 0, index = 0; done < count && wanted != Vectors{}; ++done, index = (index + step) % count) {
    Box box{position_of(index, boxes), {}};
    for (int axis = 0; axis < kImageAxes; ++axis) {
      box.first[axis] *= largest[axis];
      box.sizes[axis] = std::min(largest[axis], x_.sizes[axis] - box.first[axis]);
    }
    const Window<float> x = open_window(x_, inputs_[0], kPixels, box, rows, WindowOrder::ChannelsLast, x_room);
    list_offsets(box.sizes, x.strides, 0, x_offsets.data());
    Window<float> dy{};  // opened only if there is a term
    for (int64_t row = 0; row < rows.size(); ++row) {
      if (wanted[row] == 0) continue;
      size_t found = 0;
      for (int64_t i = 0; i < volume(box.sizes); ++i) {
        terms[found] = {x.data[x_offsets[i] + row], i};
        found += terms[found].value != 0 ? 1 : 0;
      }
      if (found == 0) continue;
      if (dy.data == nullptr) {
        dy = open_window(dy_, inputs_[1], sweep_, box, columns, WindowOrder::ChannelsLast, dy_room);
        list_offsets(box.sizes, dy.strides, 0, dy_offsets.data());
      }
      for (size_t i = 0; i < found; ++i) terms[i].offset = dy_offsets[terms[i].offset];
      visit(row, std::span<const Term>(terms.data(), found), dy);
    }
  }
}

WeightGuard::Vectors WeightGuard::search(Vectors doubtful, Range rows, Range columns, float* lack) {
  // Beyond this, computing the sums is the quicker way.
  const int64_t most_terms = std::max(kSearchedBox, volume(x_.sizes) / 8);
  std::array<int64_t, kChunkRows> read{};
  Vectors abandoned{};
  for_each_box(kSearchedBox, rows, columns, doubtful,
               [&](int64_t row, std::span<const Term> terms, const Window<float>& dy) HWY_ATTR {
                 for (uint32_t rest = doubtful[row]; rest != 0; rest &= rest - 1) {
                   const int vector = std::countr_zero(rest);
                   const TapVectors taps = taps_at(lack, row, vector * kLanes<float>, columns.size(), dy);
                   if (taps.lanes == kLanes<float> ? make_up<true>(taps, terms) : make_up<false>(taps, terms)) {
                     doubtful[row] &= ~(1U << vector);
                   }
                 }
                 read[row] += std::ssize(terms);
                 if (read[row] >= most_terms) abandoned[row] = std::exchange(doubtful[row], 0);
               });
  for (int64_t row = 0; row < rows.size(); ++row) abandoned[row] |= doubtful[row];
  return abandoned;
}

// Leaving out the zeros of x, and multiplying by those around dy, is right because both are finite.
void WeightGuard::compute_directly(const Vectors& wanted, Range rows, Range columns, float* block) {
  const int64_t pitch = round_up(columns.size(), kLanes<float>);
  for (int64_t row = 0; row < rows.size(); ++row) {
    for (uint32_t rest = wanted[row]; rest != 0; rest &= rest - 1) {
      float* const first = block + row * kTaps * pitch + std::countr_zero(rest) * kLanes<float>;
      for (int64_t tap = 0; tap < kTaps; ++tap) store(splat(0.0F), first + tap * pitch);
    }
  }
  for_each_box(kComputedBox, rows, columns, wanted,
               [&](int64_t row, std::span<const Term> terms, const Window<float>& dy) HWY_ATTR {
                 for (uint32_t rest = wanted[row]; rest != 0; rest &= rest - 1) {
                   const TapVectors taps =
                       taps_at(block, row, std::countr_zero(rest) * kLanes<float>, columns.size(), dy);
                   taps.lanes == kLanes<float> ? add_terms<true>(taps, terms) : add_terms<false>(taps, terms);
                 }
               });
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
