// Terms of the weight gradient, taken from the elements of one operand that are not zero. Where Winograd's sums cannot
// be kept, a channel of x or of dy is usually sparse, and this is then far quicker than the direct kernel. Both
// operands must be finite.
#pragma once

#include <vector>

#include "devices/cpu/kernels/conv/window.h"
#include "devices/cpu/kernels/patch.h"
#include "devices/cpu/kernels/winograd/product.h"

namespace weft::cpu::HWY_NAMESPACE::winograd {

// Steps of this length visit all of `count` places, and spread any few of them evenly.
int64_t scattering_step(int64_t count);

// One operand is listed a channel at a time, and meets whole vectors of the other's channels.
struct Pairing {
  // Pixel (0, 0) of dy meets the pixel of x at `origin` through the first tap.
  static Pairing of(const Image& x, const Image& dy, const Position& origin, std::span<void* const> inputs,
                    bool lists_x);

  const Image& listed;
  const void* listed_data;
  const Image& dense;
  const void* dense_data;
  Stencil stencil;  // over the dense operand
  bool lists_x;
};

// Goes through the listed operand a box at a time, in a scattered order.
class TermWalk {
 public:
  TermWalk(const Pairing& pairing, int64_t box_size);

  int64_t boxes() const { return volume(boxes_); }
  // Lists the terms of these channels, which ascend. Each is then known by its place among them.
  void open(int64_t box, std::span<const int64_t> channels);
  int64_t count(int64_t place) const { return counts_[place]; }
  // Chooses at most kBlockColumns of the dense operand's channels for the open box.
  void meet(Range columns);

  // These work on one vector of those columns. Tap t has its vector at taps + t * pitch.
  void add_terms(int64_t place, int64_t column, float* taps, int64_t pitch) const;
  // Takes |terms| from what the taps lack. True as soon as they lack nothing.
  bool make_up(int64_t place, int64_t column, float* taps, int64_t pitch) const;

 private:
  struct Term {
    float value;
    int32_t pixel;
  };

  template <bool kIsWhole>
  void add_terms_of(int64_t place, int64_t column, float* taps, int64_t pitch) const;
  template <bool kIsWhole>
  bool make_up_from(int64_t place, int64_t column, float* taps, int64_t pitch) const;

  Pairing pairing_;
  Position largest_;
  Position boxes_{};
  int64_t step_;
  int64_t list_pitch_;
  Box box_{};
  std::vector<Term> terms_;
  std::vector<int64_t> counts_;
  std::vector<int64_t> offsets_;  // of the box's pixels, in the window that was opened last
  const float* first_tap_ = nullptr;
  int64_t line_step_ = 0;  // between taps
  int64_t pixel_step_ = 0;
  int64_t columns_ = 0;
  GrowingBuffer<float> listed_room_;
  GrowingBuffer<float> dense_room_;
};

// Sets of lanes, for each channel of one operand and each vector of the other's channels.
class PairSet {
 public:
  PairSet(int64_t channels, int64_t others)
      : channels_(channels), vectors_(ceil_div(others, kLanes<float>)), lanes_(channels * vectors_) {}

  int64_t channels() const { return channels_; }
  int64_t vectors() const { return vectors_; }
  uint16_t& at(int64_t channel, int64_t vector) { return lanes_[channel * vectors_ + vector]; }
  uint16_t at(int64_t channel, int64_t vector) const { return lanes_[channel * vectors_ + vector]; }
  bool is_empty() const {
    return std::ranges::all_of(lanes_, [](uint16_t lanes) { return lanes == 0; });
  }

 private:
  int64_t channels_;
  int64_t vectors_;
  std::vector<uint16_t> lanes_;
};

// Writes the nine taps of each pair, whose first channel is the listed operand's, into the float32 gradient.
void compute_pairs(const Pairing& pairing, const PairSet& pairs, const Filter& filter, float* gradient,
                   const Threads& threads);

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
