#include "devices/cpu/kernels/winograd/guard.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {
namespace {

using Floats = Vec<float>;
using Four = hn::FixedTag<float, 4>;

constexpr float kWeightNormShare = 1.0F / 64;

template <class D>
HWY_INLINE hn::Vec<Four> add_blocks(D /*tag*/, hn::Vec<D> vector) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return vector;
  } else {
    const hn::Half<D> half;
    return add_blocks(half, hn::Add(hn::LowerHalf(half, vector), hn::UpperHalf(half, vector)));
  }
}

// Adds the sum of the lanes of vectors[i] to to[i], for i below `count`.
HWY_INLINE void add_lane_sums(const Floats (&vectors)[4], float* to, int64_t count) {
  const Tag<float> d;
  const auto pair = [&](Floats a, Floats b)
                        HWY_ATTR { return hn::Add(hn::InterleaveLower(d, a, b), hn::InterleaveUpper(d, a, b)); };
  const auto sums = add_blocks(d, pair(pair(vectors[0], vectors[2]), pair(vectors[1], vectors[3])));
  hn::StoreU(hn::Add(hn::LoadU(Four(), to), hn::IfThenElseZero(hn::FirstN(Four(), count), sums)), Four(), to);
}

// For up to four pixels.
HWY_INLINE void add_pixel_norms(const float* first, int64_t stride, int64_t count, int64_t channels, float* sums,
                                float* squares) {
  const float* pixels[4];
  Floats sum[4];
  Floats square[4];
  WEFT_UNROLLED for (int i = 0; i < 4; ++i) {
    pixels[i] = first + std::min<int64_t>(i, count - 1) * stride;
    sum[i] = square[i] = splat(0.0F);
  }
  const auto add = [&](int i, Floats x) HWY_ATTR {
    sum[i] = hn::Add(sum[i], hn::Abs(x));
    square[i] = hn::MulAdd(x, x, square[i]);
  };
  int64_t c = 0;
  for (; c + kLanes<float> <= channels; c += kLanes<float>) {
    WEFT_UNROLLED for (int i = 0; i < 4; ++i) add(i, load(pixels[i] + c));
  }
  if (c < channels) {
    WEFT_UNROLLED for (int i = 0; i < 4; ++i) add(i, load_first(pixels[i] + c, channels - c));
  }
  add_lane_sums(sum, sums, count);
  add_lane_sums(square, squares, count);
}

// Whether `from` plus the |terms| of one pixel reach the threshold in every lane. `from` gets the terms that were read.
HWY_INLINE bool terms_reach(Floats threshold, const float* pixel, const float* weights, int64_t step, int64_t channels,
                            Floats& from) {
  constexpr int64_t kRun = 16;
  const auto term = [&](int64_t c) HWY_ATTR { return hn::Abs(hn::Mul(splat(pixel[c]), load(weights + c * step))); };
  for (int64_t c = 0; c + kRun <= channels; c += kRun) {
    Floats sums[4] = {term(c), term(c + 1), term(c + 2), term(c + 3)};
#pragma GCC unroll 12
    for (int i = 4; i < kRun; ++i) sums[i % 4] = hn::Add(sums[i % 4], term(c + i));
    from = hn::Add(from, hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3])));
    if (hn::AllTrue(Tag<float>(), hn::Ge(from, threshold))) return true;
  }
  return false;
}

}  // namespace

FilterBounds bounds_of_weights(const FilterSums& filter_sums, DType dtype) {
  FilterBounds bounds = filter_sums.bounds(dtype, kWeightNormShare);
  for (uint64_t rest = bounds.few_bits; rest != 0; rest &= rest - 1) bounds.scale[std::countr_zero(rest)] = kUnbounded;
  return bounds;
}

bool is_always_direct(const FilterBounds& bounds, int64_t columns) {
  for (int64_t first = 0; first < columns; first += kNr<float>) {
    const float* const panel = &bounds.scale[first];
    if (std::count(panel, panel + kNr<float>, kUnbounded) == 0) return false;
  }
  return true;
}

// The tests of one tile, for the vector of columns at `column`.
class ConvolutionGuard::Review {
 public:
  Review(const TileBounds& tile, const FilterBounds& filters) : tile_(tile), filters_(filters) {}

  HWY_INLINE Floats threshold(int64_t column) const {
    const Floats floor = tile_.norm > 0 ? load(&filters_.floor[column]) : splat(0.0F);
    return hn::MulAdd(splat(tile_.norm), load(&filters_.scale[column]), floor);
  }

  HWY_INLINE bool is_bounded(int64_t column) const {
    return hn::AllTrue(Tag<float>(), hn::Lt(threshold(column), splat(kUnbounded)));
  }

  // The share of the threshold that an output must be shown to reach.
  HWY_INLINE Floats share(int64_t column) const {
    const auto is_likely =
        hn::Ge(least_sum(filters_.mean, filters_.deviation, column), hn::Mul(threshold(column), splat(kExpectedShare)));
    return hn::IfThenElse(is_likely, splat(kLikelyShare), splat(1.0F));
  }

  // A NaN fails, and so does an unbounded threshold.
  HWY_INLINE bool is_cleared(int64_t column) const {
    const Floats spare =
        hn::NegMulAdd(share(column), threshold(column), least_sum(filters_.level, filters_.shortfall, column));
    return hn::AllTrue(Tag<float>(), hn::Ge(spare, splat(0.0F)));
  }

 private:
  // At most size * (the 1-norm - loss * the 2-norm) for each of the tile's windows, or else negative.
  HWY_INLINE Floats least_sum(const PerColumn& size, const PerColumn& loss, int64_t column) const {
    const Floats kept = hn::NegMulAdd(splat(tile_.spread), load(&loss[column]), splat(1.0F));
    return hn::Mul(hn::Mul(splat(tile_.least_sum), load(&size[column])), kept);
  }

  const TileBounds& tile_;
  const FilterBounds& filters_;
};

ConvolutionGuard::ConvolutionGuard(const TileReader<kPatchSide>& reader, const void* source, bool turned)
    : image_(reader.image()),
      source_(source),
      stencil_{reader.origin(), {1, 1, 1, 1}, {1, 1, 1, 1}, {1, 1, kFilterSide, kFilterSide}},
      turned_(turned) {}

void ConvolutionGuard::start(const TileBlock& block) {
  bands_ = block.bands().data();
  int64_t widest = 0;
  for (const TileBlock::Band& band : block.bands()) widest = std::max(widest, band.columns.size());
  pitch_ = round_up(widest + kHalo, kLanes<float>) + 4;
  norms_.assign(block.bands().size() * 2 * kPatchSide * pitch_, 0.0F);
  tiles_.assign(block.size(), {});
}

void ConvolutionGuard::watch(const BandPixels& pixels) {
  const TileBlock::Band& band = pixels.band;
  float* const sums = norms_.data() + pixels.band_index * 2 * kPatchSide * pitch_;
  float* const squares = sums + kPatchSide * pitch_;
  for (int64_t r = pixels.rows.begin; r < pixels.rows.end; ++r) {
    for (int64_t c = pixels.columns.begin; c < pixels.columns.end; c += 4) {
      const int64_t place = (r - band.rows.begin) * pitch_ + c - band.columns.begin;
      add_pixel_norms(pixels.at(r, c), pixels.pixel_stride, std::min<int64_t>(4, pixels.columns.end - c),
                      pixels.channels.size(), sums + place, squares + place);
    }
  }
  if (pixels.channels.end == image_.channels) bound_tiles(band, sums, squares);
}

void ConvolutionGuard::bound_tiles(const TileBlock::Band& band, const float* sums, const float* squares) {
  // First down each column of the band, with the norms and the spread squared.
  constexpr int64_t kWidest = TileBlock::kLongestBand * kTileSide + kLanes<float>;
  std::array<float, kWidest> norms;
  std::array<float, kWidest> least_sums;
  std::array<float, kWidest> spreads;
  const Floats tiny = splat(std::numeric_limits<float>::min());
  const auto across = [](const float* at) HWY_ATTR { return hn::Add(hn::Add(load(at), load(at + 1)), load(at + 2)); };
  for (int64_t c = 0; c < band.columns.size() + kHalo; c += kLanes<float>) {
    Floats norm = splat(0.0F);
    Floats least_sum = splat(kUnbounded);
    Floats spread = norm;
    Floats sum[kFilterSide] = {norm, norm, norm};
    Floats square[kFilterSide] = {norm, norm, norm};
    for (int64_t r = 0; r < band.rows.size() + kHalo; ++r) {
      const int64_t place = r * pitch_ + c;
      // A NaN must not be lost in the maximum, nor a pixel whose squares vanish be taken for zero.
      const Floats own = load(squares + place);
      const Floats kept = hn::IfThenElse(hn::Lt(own, splat(kUnbounded)), own, splat(kUnbounded));
      norm = hn::Max(norm, hn::Add(kept, hn::IfThenElseZero(hn::Gt(load(sums + place), splat(0.0F)), tiny)));
      sum[0] = std::exchange(sum[1], std::exchange(sum[2], across(sums + place)));
      square[0] = std::exchange(square[1], std::exchange(square[2], across(squares + place)));
      if (r < kHalo) continue;
      const Floats window = hn::Add(hn::Add(sum[0], sum[1]), sum[2]);
      least_sum = hn::Min(least_sum, window);
      spread =
          hn::Max(spread, hn::Div(hn::Add(hn::Add(square[0], square[1]), square[2]), hn::MulAdd(window, window, tiny)));
    }
    store(norm, &norms[c]);
    store(least_sum, &least_sums[c]);
    store(spread, &spreads[c]);
  }
  for (const TileBlock::Tile& tile : band.tiles) {
    const int64_t first = tile.columns.begin - band.columns.begin;
    float norm = std::max(norms[first], norms[first + 1]);
    float least_sum = kUnbounded;
    float spread = 0;
    for (int64_t c = first; c < first + tile.columns.size(); ++c) {
      norm = std::max(norm, norms[c + kHalo]);
      least_sum = std::min(least_sum, least_sums[c]);
      spread = std::max(spread, spreads[c]);
    }
    norm = std::sqrt(norm);
    if (norm == 0 || (norm >= kLeastNorm && norm <= kGreatestNorm)) {
      tiles_[tile.plane_row] = {norm, least_sum, std::sqrt(spread)};
    }
  }
}

auto ConvolutionGuard::window_bounds(int64_t band_index, int64_t row, int64_t column, float norm) const -> TileBounds {
  const auto total = [&](int64_t first_row) {
    const float* const first = &norms_[(band_index * 2 * kPatchSide + first_row) * pitch_ + column];
    const auto line = [&](int64_t r) { return first[r * pitch_] + first[r * pitch_ + 1] + first[r * pitch_ + 2]; };
    return line(0) + line(1) + line(2);
  };
  const float sum = total(row);
  return {norm, sum, std::sqrt(total(kPatchSide + row)) / sum};
}

bool ConvolutionGuard::clears(const TileBlock::Band& band, const FilterBounds& filters, int64_t columns) const {
  bool is_cleared = true;
  for (const TileBlock::Tile& tile : band.tiles) {
    const Review review(tiles_[tile.plane_row], filters);
    for (int64_t column = 0; column < columns; column += kLanes<float>) is_cleared &= review.is_cleared(column);
  }
  return is_cleared;
}

void ConvolutionGuard::repair(const TileBlock::Band& band, const FilterBounds& filters, const float* taps,
                              const BandResult& result) {
  const int64_t channels = image_.channels;
  const int64_t band_index = &band - bands_;
  const int64_t pitch = round_up(result.columns, kLanes<float>);
  const Box box{{band.image, 0, band.rows.begin, band.columns.begin}, {1, 1, band.rows.size(), band.columns.size()}};
  const Window<float> window = open_window(image_, source_, stencil_, box, {0, channels}, WindowOrder::ChannelsLast,
                                           staging_.reserve(window_size(stencil_, box.sizes, channels)));
  std::array<int64_t, kTaps> offsets;
  list_offsets(stencil_.taps, window.tap_strides, 0, offsets.data());
  if (turned_) std::ranges::reverse(offsets);

  // Reading more than a few of a window's pixels would take longer than computing its outputs.
  constexpr std::array<int64_t, kTaps> kCentreFirst{4, 3, 5, 1, 7, 0, 2, 6, 8};
  const auto tried = std::span(kCentreFirst).first(std::clamp<int64_t>(192 / channels, 3, kTaps));
  const float tried_share = static_cast<float>(tried.size()) / kTaps;
  const auto is_sound = [&](int64_t from, int64_t to, int64_t column, Floats threshold, float window_sum) HWY_ATTR {
    const auto is_large = hn::Ge(hn::Abs(load(result.first + to + column)), threshold);
    if (hn::AllTrue(Tag<float>(), is_large)) return true;
    Floats sum = hn::IfThenElseZero(is_large, threshold);
    const Floats expected = hn::Mul(splat(window_sum * tried_share), load(&filters.typical[column]));
    if (!hn::AllTrue(Tag<float>(), hn::Ge(hn::Add(sum, expected), threshold))) return false;
    for (const int64_t tap : tried) {
      const float* const pixel = window.data + from + offsets[tap];
      if (terms_reach(threshold, pixel, taps + tap * pitch + column, kTaps * pitch, channels, sum)) return true;
    }
    return false;
  };

  for (Redo& redo : redo_) {
    redo.windows.clear();
    redo.results.clear();
  }
  for (const TileBlock::Tile& tile : band.tiles) {
    const TileBounds& bounds = tiles_[tile.plane_row];
    const Review review(bounds, filters);
    const Position sizes{1, 1, band.rows.size(), tile.columns.size()};
    const int64_t count = volume(sizes);
    const int64_t left = tile.columns.begin - band.columns.begin;
    std::array<int64_t, kTileSide * kTileSide> from;
    std::array<int64_t, kTileSide * kTileSide> to;
    list_offsets(sizes, window.strides, left * window.strides[3], from.data());
    list_offsets(sizes, {0, 0, result.line_stride, result.pixel_stride}, left * result.pixel_stride, to.data());
    for (int64_t first = 0; first < pitch; first += kNr<float>) {
      const int64_t end = std::min(pitch, first + kNr<float>);
      const uint32_t all = (1U << count) - 1;
      uint32_t failed = 0;  // one bit for each pixel
      for (int64_t column = first; column < end; column += kLanes<float>) {
        if (!review.is_bounded(column)) failed = all;
      }
      for (int64_t column = first; column < end && failed != all; column += kLanes<float>) {
        if (review.is_cleared(column)) continue;
        const float* const outputs = result.first + column;
        Floats largest = splat(0.0F);
        for (int64_t i = 0; i < count; ++i) largest = hn::Max(largest, hn::Abs(load(outputs + to[i])));
        const Floats whole = hn::Max(review.threshold(column), hn::Mul(largest, splat(kNeighbourShare)));
        const Floats threshold = hn::Mul(review.share(column), whole);
        uint32_t small = 0;
        for (int64_t i = 0; i < count; ++i) {
          small |= (hn::AllTrue(Tag<float>(), hn::Ge(hn::Abs(load(outputs + to[i])), threshold)) ? 0U : 1U) << i;
        }
        for (small &= ~failed; small != 0; small &= small - 1) {
          const int i = std::countr_zero(small);
          // One faint window need not raise the share of the others.
          const TileBounds own = window_bounds(band_index, i / sizes[3], left + i % sizes[3], bounds.norm);
          if (!is_sound(from[i], to[i], column, hn::Mul(Review(own, filters).share(column), whole), own.least_sum))
            failed |= 1U << i;
        }
      }
      Redo& redo = redo_[first / kNr<float>];
      for (; failed != 0; failed &= failed - 1) {
        redo.windows.push_back(from[std::countr_zero(failed)]);
        redo.results.push_back(to[std::countr_zero(failed)]);
      }
    }
  }
  if (turned_ && filters.may_overflow != 0) return compute_by_taps(band, window, taps, result);
  compute_directly(window, offsets, taps, result);
}

// A gradient has no terms beyond the edges of dy, so the zeros there must not meet a weight that is not finite.
void ConvolutionGuard::compute_by_taps(const TileBlock::Band& band, const Window<float>& window, const float* taps,
                                       const BandResult& result) const {
  const int64_t pitch = round_up(result.columns, kLanes<float>);
  std::vector<int64_t> steps(image_.channels);
  fill_offsets(steps.data(), image_.channels, 1);
  for (int64_t column = 0; column < pitch; column += kNr<float>) {
    const Redo& redo = redo_[column / kNr<float>];
    const int64_t width = std::min(kNr<float>, pitch - column);
    for (const int64_t to : redo.results) std::fill_n(result.first + to + column, width, 0.0F);
    for (int64_t tap = 0; tap < kTaps; ++tap) {
      const Position place = position_of(kTaps - 1 - tap, stencil_.taps);
      Redo inside;
      for (size_t i = 0; i < redo.results.size(); ++i) {
        const int64_t to = redo.results[i];
        const int64_t r = stencil_.origin[2] + place[2] + band.rows.begin + to / result.line_stride;
        const int64_t c =
            stencil_.origin[3] + place[3] + band.columns.begin + to % result.line_stride / result.pixel_stride;
        if (r < 0 || r >= image_.sizes[2] || c < 0 || c >= image_.sizes[3]) continue;
        inside.windows.push_back(redo.windows[i] + dot(place, window.tap_strides));
        inside.results.push_back(to);
      }
      micro_kernel_for(DType::F32)
          .run({{window.data, inside.windows.data(), steps.data()},
                {taps + tap * pitch + column, kTaps * pitch, 0},
                {result.first + column, 1, true, inside.results.data()},
                std::ssize(inside.results),
                width,
                image_.channels});
    }
  }
}

void ConvolutionGuard::compute_directly(const Window<float>& window, const std::array<int64_t, kTaps>& offsets,
                                        const float* taps, const BandResult& result) const {
  if (std::ranges::all_of(redo_, [](const Redo& redo) { return redo.windows.empty(); })) return;
  constexpr int64_t kSlice = 32;
  std::array<int64_t, kSlice * kTaps> steps;
  for (int64_t c = 0; c < kSlice; ++c) {
    for (int64_t tap = 0; tap < kTaps; ++tap) steps[c * kTaps + tap] = offsets[tap] + c;
  }
  const int64_t pitch = round_up(result.columns, kLanes<float>);
  for (int64_t c = 0; c < image_.channels; c += kSlice) {
    for (int64_t column = 0; column < pitch; column += kNr<float>) {
      const Redo& redo = redo_[column / kNr<float>];
      if (redo.windows.empty()) continue;
      micro_kernel_for(DType::F32)
          .run({{window.data + c, redo.windows.data(), steps.data()},
                {taps + c * kTaps * pitch + column, pitch, 0},
                {result.first + column, 1, c > 0, redo.results.data()},
                std::ssize(redo.windows),
                std::min(kNr<float>, pitch - column),
                std::min(kSlice, image_.channels - c) * kTaps});
    }
  }
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
