#include "devices/cpu/kernels/winograd/transforms.h"

#include "devices/cpu/kernels/gemm/micro_kernels.h"

#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {
namespace {

using Floats = Vec<float>;

constexpr double kNear2 = kNear * kNear;
constexpr double kFar2 = kFar * kFar;

HWY_INLINE Floats times(double factor, Floats x) { return hn::Mul(splat(static_cast<float>(factor)), x); }

HWY_INLINE Floats plus(Floats sum, double factor, Floats x) {
  return hn::MulAdd(splat(static_cast<float>(factor)), x, sum);
}

HWY_INLINE Floats minus(Floats sum, double factor, Floats x) {
  return hn::NegMulAdd(splat(static_cast<float>(factor)), x, sum);
}

// Each transform along one axis takes kFrom vectors to kTo.

struct Expansion {
  static constexpr int kFrom = kPatchSide;
  static constexpr int kTo = kPatchSide;

  static HWY_INLINE void apply(const Floats* x, Floats* y) {
    const Floats near_even = minus(x[4], kFar2, x[2]);
    const Floats near_odd = minus(x[3], kFar2, x[1]);
    const Floats far_even = minus(x[4], kNear2, x[2]);
    const Floats far_odd = minus(x[3], kNear2, x[1]);
    y[0] = plus(minus(x[4], kNear2 + kFar2, x[2]), kNear2 * kFar2, x[0]);
    y[1] = plus(near_even, kNear, near_odd);
    y[2] = minus(near_even, kNear, near_odd);
    y[3] = plus(far_even, kFar, far_odd);
    y[4] = minus(far_even, kFar, far_odd);
    y[5] = plus(minus(x[5], kNear2 + kFar2, x[3]), kNear2 * kFar2, x[1]);
  }
};

// The values of the polynomial whose coefficients are x.
template <int kSide>
struct Evaluation {
  static constexpr int kFrom = kSide;
  static constexpr int kTo = kPatchSide;

  static HWY_INLINE void at_pair(double point, const Floats* x, Floats* y) {
    const Floats even = plus(x[0], point * point, x[2]);
    Floats odd = x[1];
    if constexpr (kSide == 4) odd = plus(odd, point * point, x[3]);
    y[0] = plus(even, point, odd);
    y[1] = minus(even, point, odd);
  }

  static HWY_INLINE void apply(const Floats* x, Floats* y) {
    y[0] = x[0];
    at_pair(kNear, x, y + 1);
    at_pair(kFar, x, y + 3);
    y[5] = x[kSide - 1];
  }
};

// The transpose of Evaluation. It also divides by Lagrange's denominators, which costs least here.
template <int kSide>
struct Interpolation {
  static constexpr int kFrom = kPatchSide;
  static constexpr int kTo = kSide;

  static HWY_INLINE void apply(const Floats* x, Floats* y) {
    constexpr double kNearScale = 1 / (2 * kNear2 * (kNear2 - kFar2));
    constexpr double kFarScale = 1 / (2 * kFar2 * (kFar2 - kNear2));
    const Floats near_even = times(kNearScale, hn::Add(x[1], x[2]));
    const Floats near_odd = hn::Sub(x[1], x[2]);
    const Floats far_even = hn::Add(x[3], x[4]);
    const Floats far_odd = hn::Sub(x[3], x[4]);
    y[0] = plus(plus(near_even, kFarScale, far_even), 1 / (kNear2 * kFar2), x[0]);
    y[1] = plus(times(kNearScale * kNear, near_odd), kFarScale * kFar, far_odd);
    if constexpr (kSide == 3) {
      y[2] = plus(plus(x[5], kNear2, near_even), kFarScale * kFar2, far_even);
    } else {
      y[2] = plus(times(kNear2, near_even), kFarScale * kFar2, far_even);
      y[3] = plus(plus(x[5], kNearScale * kNear * kNear2, near_odd), kFarScale * kFar * kFar2, far_odd);
    }
  }
};

// Down the columns and then along the rows. `read` and `write` take row-major indices.
template <class Transform, class Read, class Write>
HWY_INLINE void transform_square(const Read& read, const Write& write) {
  constexpr int kFrom = Transform::kFrom;
  constexpr int kTo = Transform::kTo;
  Floats halfway[kTo][kFrom];
  WEFT_UNROLLED for (int column = 0; column < kFrom; ++column) {
    Floats x[kFrom];
    Floats y[kTo];
    WEFT_UNROLLED for (int row = 0; row < kFrom; ++row) x[row] = read(row * kFrom + column);
    Transform::apply(x, y);
    WEFT_UNROLLED for (int row = 0; row < kTo; ++row) halfway[row][column] = y[row];
  }
  WEFT_UNROLLED for (int row = 0; row < kTo; ++row) {
    Floats y[kTo];
    Transform::apply(halfway[row], y);
    WEFT_UNROLLED for (int column = 0; column < kTo; ++column) write(row * kTo + column, y[column]);
  }
}

template <class Transform, bool kIsWhole>
HWY_NOINLINE void vector_to_points(const float* const* pixels, int64_t offset, int64_t lanes, float* points,
                                   int64_t stride) {
  transform_square<Transform>(
      [&](int i) HWY_ATTR { return kIsWhole ? load(pixels[i] + offset) : load_first(pixels[i] + offset, lanes); },
      [&](int /*point*/, Floats value) HWY_ATTR {
        store(value, points);
        points += stride;
      });
}

template <class Transform>
void to_points(const float* const* pixels, int64_t offset, int64_t channels, float* points, int64_t stride) {
  int64_t c = 0;
  for (; c + kLanes<float> <= channels; c += kLanes<float>) {
    vector_to_points<Transform, true>(pixels, offset + c, kLanes<float>, points + c, stride);
  }
  if (c < channels) vector_to_points<Transform, false>(pixels, offset + c, channels - c, points + c, stride);
}

template <int kSide>
HWY_NOINLINE void vector_to_pixels(const float* points, int64_t stride, float* const* pixels, int64_t offset) {
  transform_square<Interpolation<kSide>>([&](int point) HWY_ATTR { return load(points + point * stride); },
                                         [&](int i, Floats value) HWY_ATTR { store(value, pixels[i] + offset); });
}

}  // namespace

void expand(const float* const* pixels, int64_t offset, int64_t channels, float* points, int64_t stride) {
  to_points<Expansion>(pixels, offset, channels, points, stride);
}

template <int kSide>
void evaluate(const float* const* pixels, int64_t offset, int64_t channels, float* points, int64_t stride) {
  to_points<Evaluation<kSide>>(pixels, offset, channels, points, stride);
}

template <int kSide>
void interpolate(const float* points, int64_t stride, int64_t channels, float* const* pixels, int64_t offset) {
  for (int64_t c = 0; c < channels; c += kLanes<float>) vector_to_pixels<kSide>(points + c, stride, pixels, offset + c);
}

template void evaluate<kFilterSide>(const float* const*, int64_t, int64_t, float*, int64_t);
template void evaluate<kTileSide>(const float* const*, int64_t, int64_t, float*, int64_t);
template void interpolate<kFilterSide>(const float*, int64_t, int64_t, float* const*, int64_t);
template void interpolate<kTileSide>(const float*, int64_t, int64_t, float* const*, int64_t);

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
