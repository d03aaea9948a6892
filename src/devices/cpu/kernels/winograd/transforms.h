// The transforms of Winograd's F(4x4, 3x3), with vectors along the channels.
//
// A correlation of a 6x6 patch with an NxN filter is interpolate<7 - N>(expand(patch) * evaluate<N>(filter)), where the
// product is taken at each of 36 points. N is 3 for a convolution, and 4 for the weight gradient, whose filter is dy.
#pragma once

#include <cstdint>

#include "devices/cpu/kernels/simd/simd.h"

// Unrolled, so that an array of nine vectors stays in registers.
#define WEFT_EACH_TAP _Pragma("GCC unroll 9") for (int tap = 0; tap < kTaps; ++tap)

namespace weft::cpu::HWY_NAMESPACE::winograd {

inline constexpr int kFilterSide = 3;
inline constexpr int kTileSide = 4;
inline constexpr int kPatchSide = 6;
inline constexpr int64_t kTaps = kFilterSide * kFilterSide;
inline constexpr int64_t kPoints = kPatchSide * kPatchSide;

// Along each axis the points are 0, ±kNear, ±kFar and infinity. Their powers are exact in float32, and their sizes are
// balanced around 1, which keeps the rounding error small.
inline constexpr double kNear = 0.625;
inline constexpr double kFar = 1.5;

// Pixel i of a square, in row-major order, has its channels at pixels[i] + offset. Point p has them at
// points + p * stride, in whole vectors.

// These two read exactly `channels` of each pixel, and fill the last vector with zeros.
void expand(const float* const* pixels, int64_t offset, int64_t channels, float* points, int64_t stride);
template <int kSide>
void evaluate(const float* const* pixels, int64_t offset, int64_t channels, float* points, int64_t stride);

// Writes whole vectors.
template <int kSide>
void interpolate(const float* points, int64_t stride, int64_t channels, float* const* pixels, int64_t offset);

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
