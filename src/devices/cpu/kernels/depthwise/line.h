// The inner loops of depthwise convolution, on one line of evenly spaced target pixels. Each loop holds a block of
// pixels in registers and runs through the channels, so memory is read nearly in order, and each source vector is
// loaded once for all the taps of a filter row. A group of several channels is one depthwise pass for each rotation
// (see depthwise_filter.h), between which the block's registers are rotated: far fewer permutes than the source would
// need.
#pragma once

#include <algorithm>
#include <span>

#include "devices/cpu/epilogue/post_ops.h"
#include "devices/cpu/kernels/patch.h"
#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/kernels/simd/vector_math.h"
#include "devices/cpu/prefetch.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

inline constexpr int kBlockPixels = 8;

// kTaps neighbouring taps of one filter row. Pixel p and tap t meet in column p * kAdvance + t.
struct TapGroup {
  int64_t source;  // the offset of column 0
  int64_t filter;  // the offset of tap 0
  Range inside;    // the columns that are not padding
  int64_t copy;    // the offset of column 0 in the line's staging memory
  uint32_t used;   // a bit for each column of the current block
};

template <class T>
struct DepthwiseLine {
  const T* source;
  int64_t column_step;
  T* target;  // read, not written, for the weight gradient
  int64_t pixel_step;
  int64_t pixels;
  int64_t channels;
  T* filter;  // [channel vector][rotation][tap][lane]; the sums, for the weight gradient
  int64_t tap_step;
  int64_t rotation_size;
  int64_t rotations;
  std::span<TapGroup> groups;
  T* staging;  // if not null, each block's source is copied here, as [group][column][lane], for the rotations to read
  Prefetcher* prefetcher;   // stepped once for each block, vector and rotation
  const PostOps* post_ops;  // may be null; it has no addend
};

// GCC would otherwise fold the load into each of the multiply-adds that use it, and loads would be the limit.
template <class T>
HWY_INLINE Vec<T> load_once(const T* from) {
  Vec<T> value = load(from);
#if HWY_ARCH_X86 && HWY_COMPILER_GCC_ACTUAL
  asm("" : "+v"(value.raw));
#endif
  return value;
}

// The indices with which lane l takes lane l + `by`, counted round its group of `width`, a power of two.
template <class T>
HWY_INLINE auto group_rotation(int64_t width, int by) {
  using Index = hwy::MakeSigned<T>;
  const auto lanes = hn::Iota(Tag<Index>(), 0);
  const auto last = splat(static_cast<Index>(width - 1));
  const auto moved = hn::Add(lanes, splat(static_cast<Index>(by)));
  return hn::IndicesFromVec(Tag<T>(), hn::Or(hn::AndNot(last, lanes), hn::And(last, moved)));
}

template <class T, int kTaps, int kAdvance, bool kGrouped>
struct DepthwiseLoops {
  static constexpr int kColumns = (kBlockPixels - 1) * kAdvance + kTaps;

  // Padding and short blocks cost only a well-predicted branch for each column, so edges need no code of their own.
  static HWY_INLINE void mark_used_columns(std::span<TapGroup> groups, int64_t first_pixel, int64_t pixels) {
    const int64_t needed = (pixels - 1) * kAdvance + kTaps;
    const auto bits_below = [&](int64_t column) {
      return (1U << std::clamp<int64_t>(column - first_pixel * kAdvance, 0, needed)) - 1;
    };
    for (TapGroup& group : groups) group.used = bits_below(group.inside.end) & ~bits_below(group.inside.begin);
  }

  // Calls meet(source vector, pixel, tap) for each product of a block.
  template <class Meet>
  static HWY_INLINE void sweep(const T* source, int64_t step, uint32_t used, const Meet& meet) {
    // The columns that are used even with the usual padding and a block one pixel short.
    constexpr uint32_t kInner = (1U << (kColumns - kTaps / 2 - kAdvance)) - (1U << kTaps / 2);
    if (HWY_LIKELY((used & kInner) == kInner)) return sweep_columns<kInner>(source, step, used, meet);
    sweep_columns<0>(source, step, used, meet);
  }

  template <uint32_t kKnownUsed, class Meet>
  static HWY_INLINE void sweep_columns(const T* source, int64_t step, uint32_t used, const Meet& meet) {
#pragma GCC unroll 32
    for (int column = 0; column < kColumns; ++column, source += step) {
      if (HWY_UNLIKELY(((used | kKnownUsed) >> column & 1U) == 0)) continue;
      const Vec<T> value = load_once(source);
#pragma GCC unroll 8
      for (int tap = 0; tap < kTaps; ++tap) {
        const int start = column - tap;
        if (start >= 0 && start % kAdvance == 0 && start / kAdvance < kBlockPixels) meet(value, start / kAdvance, tap);
      }
    }
  }

  // One block's source for one vector of channels.
  struct Source {
    const T* data;
    int64_t column_step;
    bool in_room;

    HWY_INLINE const T* of(const TapGroup& group) const { return data + (in_room ? group.copy : group.source); }
  };

  static HWY_INLINE Source open_source(const DepthwiseLine<T>& line, const T* source) {
    if (!kGrouped || line.staging == nullptr) return {source, line.column_step, false};
    for (const TapGroup& group : line.groups) {
#pragma GCC unroll 32
      for (int column = 0; column < kColumns; ++column) {
        if (HWY_UNLIKELY((group.used >> column & 1U) == 0)) continue;
        store(load(source + group.source + column * line.column_step), line.staging + group.copy + column * kLanes<T>);
      }
    }
    return {line.staging, kLanes<T>, true};
  }

  // Calls block(source, target, filter, pixels, first channel) for each block of pixels and vector of channels.
  template <class Block>
  static HWY_INLINE void for_each_block(const DepthwiseLine<T>& line, const Block& block) {
    const int64_t vectors = ceil_div(line.channels, kLanes<T>);
    const int64_t block_pixels = ceil_div(line.pixels, ceil_div(line.pixels, kBlockPixels));
    for (int64_t first = 0; first < line.pixels; first += block_pixels) {
      const int64_t pixels = std::min(block_pixels, line.pixels - first);
      mark_used_columns(line.groups, first, pixels);
      for (int64_t v = 0; v < vectors; ++v) {
        const int64_t channel = vector_start<T>(v, line.channels);
        block(open_source(line, line.source + first * kAdvance * line.column_step + channel),
              line.target + first * line.pixel_step + channel, line.filter + v * line.rotations * line.rotation_size,
              pixels, channel);
      }
    }
  }

  static HWY_INLINE void apply_post_ops(Vec<T> (&sums)[kBlockPixels], const PostOps& post_ops, int64_t channel) {
    if constexpr (std::is_same_v<T, float>) {
      const Vec<T> bias = post_ops.bias != nullptr ? load(post_ops.bias + channel) : splat(-0.0F);
      for (auto& sum : sums) sum = within_bounds(hn::Add(sum, bias), post_ops.lowest, post_ops.highest);
    }
  }

  static void convolve(const DepthwiseLine<T>& shared) {
    const DepthwiseLine<T> line = shared;  // vector stores may alias anything but a local
    const auto shift = group_rotation<T>(line.rotations, -1);
    for_each_block(line, [&](Source source, T* target, const T* filter, int64_t pixels, int64_t channel) HWY_ATTR {
      Vec<T> sums[kBlockPixels];
      for (auto& sum : sums) sum = splat(T{});
      for (int64_t rotation = kGrouped ? line.rotations - 1 : 0;; --rotation) {
        line.prefetcher->step();
        for (const TapGroup& group : line.groups) {
          const T* const row = filter + rotation * line.rotation_size + group.filter;
          Vec<T> weights[kTaps];
          for (int tap = 0; tap < kTaps; ++tap) weights[tap] = load(row + tap * line.tap_step);
          sweep(source.of(group), source.column_step, group.used, [&](Vec<T> value, int pixel, int tap) HWY_ATTR {
            sums[pixel] = hn::MulAdd(value, weights[tap], sums[pixel]);
          });
        }
        if (rotation == 0) break;
        for (auto& sum : sums) sum = hn::TableLookupLanes(sum, shift);
      }
      if (line.post_ops != nullptr) apply_post_ops(sums, *line.post_ops, channel);
#pragma GCC unroll 8
      for (int pixel = 0; pixel < kBlockPixels; ++pixel, target += line.pixel_step) {
        if (HWY_LIKELY(pixel < pixels)) store(sums[pixel], target);
      }
    });
  }

  static void correlate(const DepthwiseLine<T>& shared) {
    const DepthwiseLine<T> line = shared;
    const auto shift = group_rotation<T>(line.rotations, 1);
    for_each_block(line, [&](Source source, const T* target, T* filter, int64_t pixels, int64_t /*channel*/) HWY_ATTR {
      Vec<T> tangents[kBlockPixels];
#pragma GCC unroll 8
      for (int pixel = 0; pixel < kBlockPixels; ++pixel, target += line.pixel_step) {
        tangents[pixel] = HWY_LIKELY(pixel < pixels) ? load(target) : splat(T{});
      }
      for (int64_t left = kGrouped ? line.rotations - 1 : 0;; --left, filter += line.rotation_size) {
        line.prefetcher->step();
        for (const TapGroup& group : line.groups) {
          Vec<T> sums[kTaps];
          for (auto& sum : sums) sum = splat(T{});
          sweep(source.of(group), source.column_step, group.used, [&](Vec<T> value, int pixel, int tap) HWY_ATTR {
            sums[tap] = hn::MulAdd(value, tangents[pixel], sums[tap]);
          });
          T* total = filter + group.filter;
          for (int tap = 0; tap < kTaps; ++tap, total += line.tap_step) store(hn::Add(load(total), sums[tap]), total);
        }
        if (left == 0) break;
        for (auto& tangent : tangents) tangent = hn::TableLookupLanes(tangent, shift);
      }
    });
  }
};

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
