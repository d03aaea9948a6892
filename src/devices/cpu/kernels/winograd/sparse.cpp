#include "devices/cpu/kernels/winograd/sparse.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {
namespace {

using Floats = Vec<float>;

constexpr Position kUnitSteps{1, 1, 1, 1};
constexpr Stencil kEachPixel{{}, kUnitSteps, kUnitSteps, kUnitSteps};

template <bool kIsWhole>
HWY_INLINE Floats load_columns(const float* from, int64_t lanes) {
  return kIsWhole ? load(from) : load_first(from, lanes);
}

// Some channels of the listed operand, each with all its pairs.
class PairBatch {
 public:
  PairBatch(const PairSet& pairs, std::span<const int64_t> channels) {
    for (int64_t first = 0; first < pairs.vectors(); first += kBlockVectors) {
      for (int64_t place = 0; place < std::ssize(channels); ++place) {
        for (int64_t v = first; v < std::min(pairs.vectors(), first + kBlockVectors); ++v) {
          if (const uint16_t lanes = pairs.at(channels[place], v))
            entries_.push_back({place, v * kLanes<float>, lanes});
        }
      }
    }
    sums_.resize(entries_.size() * kEntrySize);
  }

  void add_box(TermWalk& walk, int64_t columns) {
    Range met{0, 0};
    for (size_t i = 0; i < entries_.size(); ++i) {
      const Entry& entry = entries_[i];
      if (walk.count(entry.place) == 0) continue;
      if (entry.column >= met.end) {
        const int64_t first = entry.column / kBlockColumns * kBlockColumns;
        met = {first, std::min(columns, first + kBlockColumns)};
        walk.meet(met);
      }
      walk.add_terms(entry.place, entry.column - met.begin, &sums_[i * kEntrySize], kLanes<float>);
    }
  }

  void write(std::span<const int64_t> channels, BlockStrides strides, const Filter& filter, float* gradient) const {
    std::array<int64_t, kTaps> offsets;
    list_offsets(filter.taps, filter.tap_strides, 0, offsets.data());
    for (size_t i = 0; i < entries_.size(); ++i) {
      const Entry& entry = entries_[i];
      for (uint32_t rest = entry.lanes; rest != 0; rest &= rest - 1) {
        const int lane = std::countr_zero(rest);
        float* const to = gradient + channels[entry.place] * strides.row + (entry.column + lane) * strides.column;
        WEFT_EACH_TAP to[offsets[tap]] = sums_[i * kEntrySize + tap * kLanes<float> + lane];
      }
    }
  }

 private:
  static constexpr int64_t kBlockVectors = kBlockColumns / kLanes<float>;
  static constexpr int64_t kEntrySize = kTaps * kLanes<float>;

  struct Entry {
    int64_t place;
    int64_t column;
    uint16_t lanes;
  };

  std::vector<Entry> entries_;  // by block of columns
  std::vector<float> sums_;
};

}  // namespace

int64_t scattering_step(int64_t count) {
  int64_t step = count * 382 / 1000 + 1;  // by the golden section
  while (std::gcd(step, count) != 1) ++step;
  return step;
}

Pairing Pairing::of(const Image& x, const Image& dy, const Position& origin, std::span<void* const> inputs,
                    bool lists_x) {
  Stencil stencil{origin, kUnitSteps, kUnitSteps, {1, 1, kFilterSide, kFilterSide}};
  if (!lists_x) return {dy, inputs[1], x, inputs[0], stencil, false};
  stencil.origin = {0, 0, 1 - kFilterSide - origin[2], 1 - kFilterSide - origin[3]};
  return {x, inputs[0], dy, inputs[1], stencil, true};
}

TermWalk::TermWalk(const Pairing& pairing, int64_t box_size)
    : pairing_(pairing),
      largest_(box_sizes(pairing.listed.sizes, box_size)),
      list_pitch_(odd_pitch<Term>(volume(largest_))),
      offsets_(volume(largest_)) {
  for (int axis = 0; axis < kImageAxes; ++axis) boxes_[axis] = ceil_div(pairing.listed.sizes[axis], largest_[axis]);
  step_ = scattering_step(boxes());
}

void TermWalk::open(int64_t box, std::span<const int64_t> channels) {
  box_.first = position_of(box * step_ % boxes(), boxes_);
  for (int axis = 0; axis < kImageAxes; ++axis) {
    box_.first[axis] *= largest_[axis];
    box_.sizes[axis] = std::min(largest_[axis], pairing_.listed.sizes[axis] - box_.first[axis]);
  }
  const Range span{channels.front(), channels.back() + 1};
  const Window<float> window =
      open_window(pairing_.listed, pairing_.listed_data, kEachPixel, box_, span, WindowOrder::ChannelsLast,
                  listed_room_.reserve(window_size(kEachPixel, largest_, span.size())));
  list_offsets(box_.sizes, window.strides, -span.begin, offsets_.data());
  terms_.resize(std::max<size_t>(terms_.size(), channels.size() * list_pitch_));
  counts_.assign(channels.size(), 0);
  // A few pixels at a time, since they may all fall in one set of the cache.
  constexpr int32_t kRun = 8;
  const auto pixels = static_cast<int32_t>(volume(box_.sizes));
  for (int32_t first = 0; first < pixels; first += kRun) {
    const int32_t end = std::min(pixels, first + kRun);
    for (size_t place = 0; place < channels.size(); ++place) {
      const int64_t channel = channels[place];
      Term* const list = &terms_[place * list_pitch_];
      int64_t count = counts_[place];
      for (int32_t pixel = first; pixel < end; ++pixel) {
        const auto bits = std::bit_cast<uint32_t>(window.data[offsets_[pixel] + channel]);
        list[count] = {std::bit_cast<float>(bits), pixel};
        count += bits << 1 != 0 ? 1 : 0;
      }
      counts_[place] = count;
    }
  }
}

void TermWalk::meet(Range columns) {
  const Window<float> window =
      open_window(pairing_.dense, pairing_.dense_data, pairing_.stencil, box_, columns, WindowOrder::ChannelsLast,
                  dense_room_.reserve(window_size(pairing_.stencil, largest_, columns.size())));
  list_offsets(box_.sizes, window.strides, 0, offsets_.data());
  // A pixel of x meets dy through the taps in reverse order.
  const int64_t direction = pairing_.lists_x ? -1 : 1;
  line_step_ = direction * window.tap_strides[2];
  pixel_step_ = direction * window.tap_strides[3];
  first_tap_ = window.data - (pairing_.lists_x ? (kFilterSide - 1) * (line_step_ + pixel_step_) : 0);
  columns_ = columns.size();
}

template <bool kIsWhole>
HWY_INLINE void TermWalk::add_terms_of(int64_t place, int64_t column, float* taps, int64_t pitch) const {
  Floats sums[kTaps];
  WEFT_EACH_TAP sums[tap] = splat(0.0F);
  for (const Term& term : std::span(&terms_[place * list_pitch_], counts_[place])) {
    const float* const first = first_tap_ + column + offsets_[term.pixel];
    const Floats value = splat(term.value);
    WEFT_EACH_TAP {
      const float* const other = first + tap / kFilterSide * line_step_ + tap % kFilterSide * pixel_step_;
      sums[tap] = hn::MulAdd(value, load_columns<kIsWhole>(other, columns_ - column), sums[tap]);
    }
  }
  WEFT_EACH_TAP store(hn::Add(sums[tap], load(taps + tap * pitch)), taps + tap * pitch);
}

template <bool kIsWhole>
HWY_INLINE bool TermWalk::make_up_from(int64_t place, int64_t column, float* taps, int64_t pitch) const {
  constexpr int64_t kRun = 4;
  Floats lack[kTaps];
  WEFT_EACH_TAP lack[tap] = load(taps + tap * pitch);
  for (int64_t done = 0; done < counts_[place]; done += kRun) {
    for (const Term& term : std::span(&terms_[place * list_pitch_ + done], std::min(kRun, counts_[place] - done))) {
      const float* const first = first_tap_ + column + offsets_[term.pixel];
      const Floats size = hn::Abs(splat(term.value));
      WEFT_EACH_TAP {
        const float* const other = first + tap / kFilterSide * line_step_ + tap % kFilterSide * pixel_step_;
        lack[tap] = hn::NegMulAdd(size, hn::Abs(load_columns<kIsWhole>(other, columns_ - column)), lack[tap]);
      }
    }
    Floats most = splat(0.0F);
    WEFT_EACH_TAP most = hn::Max(most, lack[tap]);
    if (hn::AllTrue(Tag<float>(), hn::Le(most, splat(0.0F)))) return true;
  }
  WEFT_EACH_TAP store(lack[tap], taps + tap * pitch);
  return false;
}

void TermWalk::add_terms(int64_t place, int64_t column, float* taps, int64_t pitch) const {
  if (column + kLanes<float> <= columns_) return add_terms_of<true>(place, column, taps, pitch);
  add_terms_of<false>(place, column, taps, pitch);
}

bool TermWalk::make_up(int64_t place, int64_t column, float* taps, int64_t pitch) const {
  if (column + kLanes<float> <= columns_) return make_up_from<true>(place, column, taps, pitch);
  return make_up_from<false>(place, column, taps, pitch);
}

void compute_pairs(const Pairing& pairing, const PairSet& pairs, const Filter& filter, float* gradient,
                   const Threads& threads) {
  constexpr int64_t kBoxSize = 256;
  constexpr int64_t kBatchVectors = 4096;  // so that their sums stay in cache
  std::vector<int64_t> channels;
  std::vector<int64_t> vectors_before{0};
  for (int64_t c = 0; c < pairs.channels(); ++c) {
    int64_t count = 0;
    for (int64_t v = 0; v < pairs.vectors(); ++v) count += pairs.at(c, v) != 0 ? 1 : 0;
    if (count == 0) continue;
    channels.push_back(c);
    vectors_before.push_back(vectors_before.back() + count);
  }
  const BlockStrides strides = pairing.lists_x ? BlockStrides{filter.input_stride, filter.output_stride}
                                               : BlockStrides{filter.output_stride, filter.input_stride};
  const auto parts = static_cast<int>(std::min<int64_t>(threads.count(), std::ssize(channels)));
  threads.run(parts, [&](int part) HWY_ATTR {
    TermWalk walk(pairing, kBoxSize);
    const Range mine = share(std::ssize(channels), parts, part);
    for (int64_t first = mine.begin, end = first; first < mine.end; first = end) {
      while (end < mine.end && vectors_before[end] - vectors_before[first] < kBatchVectors) ++end;
      const std::span<const int64_t> some(&channels[first], end - first);
      PairBatch batch(pairs, some);
      for (int64_t box = 0; box < walk.boxes(); ++box) {
        walk.open(box, some);
        batch.add_box(walk, pairing.dense.channels);
      }
      batch.write(some, strides, filter, gradient);
    }
  });
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
