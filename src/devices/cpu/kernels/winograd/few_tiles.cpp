// With few tiles, storing transformed weights and loading them again takes longer than the products. Here they are
// transformed in registers, one row of points at a time.
#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/kernels/winograd/product.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {
namespace {

using Floats = Vec<float>;

// The weights of one channel and one vector of columns come as nine cache lines at most, and are used in six steps.
constexpr int kLinesPerStep = 2;

constexpr int64_t kPatchStride = Planes::of(nullptr, kFewTiles, kFewTilesSlice).stride;

// One row of points, for a few tiles and one vector of columns.
struct Pass {
  const float* patches;
  const float* taps;
  int64_t tap_stride;
  int64_t channel_stride;
  int64_t channels;
  float point;  // of this row
  float* sums;
  int64_t sums_pitch;
  int64_t sums_stride;
  bool accumulate;
};

// At the points zero and infinity, which are the outer rows, a row of the filter is taken as it is.
template <int kTiles, bool kIsOuter>
HWY_NOINLINE void multiply_row(const Pass& pass, PrefetchList& list) {
  Floats sums[kPatchSide][kTiles];
  WEFT_UNROLLED for (int p = 0; p < kPatchSide; ++p) {
    WEFT_UNROLLED for (int t = 0; t < kTiles; ++t) sums[p][t] = hn::Zero(Tag<float>());
  }
  const Floats point = splat(pass.point);
  const Floats near = splat(static_cast<float>(kNear));
  const Floats far = splat(static_cast<float>(kFar));
  const int64_t tap_stride = pass.tap_stride;
  const float* taps = pass.taps;
  PrefetchList::Cursor lines;
  int64_t prefetches = list.start_tile(lines);
  for (const float *patch = pass.patches, *const end = patch + pass.channels; patch != end; ++patch) {
    for (int i = 0; i < kLinesPerStep && prefetches > 0; ++i, --prefetches) list.step(lines);
    Floats line[kFilterSide];
    WEFT_UNROLLED for (int i = 0; i < kFilterSide; ++i) {
      line[i] = load(taps + i * tap_stride);
      if constexpr (!kIsOuter) {
        const Floats rest = hn::MulAdd(point, load(taps + (i + 6) * tap_stride), load(taps + (i + 3) * tap_stride));
        line[i] = hn::MulAdd(point, rest, line[i]);
      }
    }
    taps += pass.channel_stride;
    const auto add = [&](int p, Floats weight) HWY_ATTR {
      WEFT_UNROLLED for (int t = 0; t < kTiles; ++t) {
        sums[p][t] = hn::MulAdd(splat(patch[p * kPatchStride + t * kFewTilesSlice]), weight, sums[p][t]);
      }
    };
    // Horner's rule needs the fewest registers.
    add(0, line[0]);
    add(1, hn::MulAdd(near, hn::MulAdd(near, line[2], line[1]), line[0]));
    add(2, hn::NegMulAdd(near, hn::NegMulAdd(near, line[2], line[1]), line[0]));
    add(3, hn::MulAdd(far, hn::MulAdd(far, line[2], line[1]), line[0]));
    add(4, hn::NegMulAdd(far, hn::NegMulAdd(far, line[2], line[1]), line[0]));
    add(5, line[2]);
  }
  list.end_tile(lines);
  const Planes out{pass.sums, pass.sums_pitch, pass.sums_stride};
  const bool accumulate = pass.accumulate;
  WEFT_UNROLLED for (int p = 0; p < kPatchSide; ++p) {
    WEFT_UNROLLED for (int t = 0; t < kTiles; ++t) {
      float* const to = out.row(t) + p * out.stride;
      store(accumulate ? hn::Add(sums[p][t], load(to)) : sums[p][t], to);
    }
  }
}

template <bool kIsOuter>
constexpr std::array kRowKernels{multiply_row<1, kIsOuter>, multiply_row<2, kIsOuter>, multiply_row<3, kIsOuter>,
                                 multiply_row<kFewTiles, kIsOuter>};

}  // namespace

void PlaneMultiplier::multiply_few_tiles(const Product& product, const float* taps, bool turned) {
  constexpr std::array<double, kPatchSide> kRowPoints{0, kNear, -kNear, kFar, -kFar, 0};
  const Planes& sums = product.sums;
  const int64_t tap_stride = turned ? -sums.pitch : sums.pitch;
  if (turned) taps += (kTaps - 1) * sums.pitch;
  const int64_t passes = sums.pitch / kLanes<float> * kPatchSide;
  prefetcher().spread_over(passes);
  PrefetchList lines({&prefetcher(), 1}, passes, passes);
  for (int64_t column = 0; column < sums.pitch; column += kLanes<float>) {
    for (int64_t row = 0; row < kPatchSide; ++row) {
      const bool is_last = row == kPatchSide - 1;
      const auto& kernels = row == 0 || is_last ? kRowKernels<true> : kRowKernels<false>;
      const int64_t point = row * kPatchSide;
      const int64_t tiles = product.users.of(point).size();
      if (tiles == 0) continue;
      kernels[tiles - 1](
          {product.left.data + point * kPatchStride, taps + column + (is_last ? (kTaps - kFilterSide) * tap_stride : 0),
           tap_stride, kTaps * sums.pitch, product.channels, static_cast<float>(kRowPoints[row]),
           sums.data + point * sums.stride + column, sums.pitch, sums.stride, product.accumulate},
          lines);
    }
  }
  prefetcher().clear();
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
