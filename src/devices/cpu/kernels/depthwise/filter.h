// The weight of a convolution whose groups fit in a vector, or its gradient, as [channel vector][rotation][tap][lane].
// A group of G channels takes G rotations. In rotation t the source's lane l feeds the target's lane l + t, counted
// round the group, so every lane does useful work and none meets another group's values.
#pragma once

#include <algorithm>
#include <string>

#include "devices/cpu/kernels/patch.h"
#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

template <class T>
class PackedFilter {
 public:
  // `backward` if the source is dy.
  PackedFilter(const OperandSpec& weight, bool backward) : image_(PatchImage::of(weight)), backward_(backward) {
    std::swap(image_.layout.sizes[0], image_.layout.sizes[1]);
    std::swap(image_.layout.strides[0], image_.layout.strides[1]);
  }

  Spatial kernel() const { return {image_.layout.sizes[2], image_.layout.sizes[3], image_.layout.sizes[4]}; }
  int64_t group_width() const { return image_.layout.sizes[0]; }
  int64_t vectors() const { return ceil_div(image_.layout.sizes[1], kLanes<T>); }
  int64_t rotation_size() const { return kernel()[0] * kernel()[1] * kernel()[2] * kLanes<T>; }
  int64_t vector_size() const { return group_width() * rotation_size(); }
  int64_t size() const { return vectors() * vector_size(); }

  std::string format() const {
    return "depthwise " + std::to_string(kLanes<T>) + (backward_ && group_width() > 1 ? " backward" : "");
  }

  void pack(const void* weight, Range vectors, T* packed) const {
    GrowingBuffer<T> buffer;
    for (int64_t v = vectors.begin; v < vectors.end; ++v) {
      T* const rotations = packed + v * vector_size();
      T* const plain = group_width() == 1 ? rotations : buffer.reserve(vector_size());
      if (image_.layout.sizes[1] < kLanes<T>) std::fill_n(plain, vector_size(), T{});
      for (int64_t input = 0; input < group_width(); ++input) {
        read_tile(image_, weight, tile(v, input), plain + input * rotation_size(), kLanes<T>);
      }
      if (plain != rotations)
        for_each_pair([&](int64_t in_turns, int64_t in_plain) { rotations[in_turns] = plain[in_plain]; });
    }
  }

  // Leaves out the lanes that overlap the vector before, which another thread may be writing.
  void unpack(int64_t vector, const T* rotations, void* weight, GrowingBuffer<T>& buffer) const {
    const T* plain = rotations;
    if (group_width() > 1) {
      T* const staging = buffer.reserve(vector_size());
      for_each_pair([&](int64_t in_turns, int64_t in_plain) { staging[in_plain] = rotations[in_turns]; });
      plain = staging;
    }
    for (int64_t input = 0; input < group_width(); ++input) {
      ImageTile part = tile(vector, input);
      const int64_t overlap = vector * kLanes<T> - part.channels.begin;
      part.channels.begin += overlap;
      write_tile(plain + input * rotation_size() + overlap, kLanes<T>, image_, weight, part);
    }
  }

 private:
  ImageTile tile(int64_t vector, int64_t input) const {
    const Dims& sizes = image_.layout.sizes;
    const int64_t first = vector_start<T>(vector, sizes[1]);
    return {input, {first, std::min(first + kLanes<T>, sizes[1])}, {Range{0, sizes[2]}, {0, sizes[3]}, {0, sizes[4]}}};
  }

  // Gives each weight of one vector its offsets in [rotation][tap][lane] and in the plain [input][tap][output].
  template <class Visit>
  void for_each_pair(const Visit& visit) const {
    const int64_t last = group_width() - 1;
    const int64_t size = rotation_size();
    for (int64_t rotation = 0; rotation <= last; ++rotation) {
      for (int64_t source = 0; source < kLanes<T>; ++source) {
        const int64_t target = (source & ~last) | ((source + rotation) & last);
        const int64_t plain = backward_ ? (target & last) * size + source : (source & last) * size + target;
        for (int64_t tap = 0; tap < size; tap += kLanes<T>) visit(rotation * size + tap + source, plain + tap);
      }
    }
  }

  PatchImage image_;  // [input of the group, output, taps...]
  bool backward_;
};

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
