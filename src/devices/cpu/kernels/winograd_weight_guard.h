// Holds each element of Winograd's ConvWeightGrad to its own terms. See winograd_bounds.h.
#pragma once

#include <vector>

#include "devices/cpu/kernels/patch.h"
#include "devices/cpu/kernels/winograd_bounds.h"
#include "devices/cpu/kernels/winograd_filter.h"
#include "devices/cpu/kernels/winograd_tiles.h"

namespace weft::cpu::HWY_NAMESPACE::winograd {

// The norms of each channel of x, over the tiles that it has watched.
class SourceNorms final : public BandWatcher {
 public:
  struct Channel {
    float norm;  // the 2-norm of all pixels, or kUnbounded
    // Of the pixels that every tap reads.
    float inner_sum;
    float inner_norm;
    bool has_few_bits;
    bool may_overflow;  // or is not finite
  };

  SourceNorms(const Image& x, const TileGrid& grid);

  void watch(const BandPixels& pixels) override;
  void merge(const SourceNorms& other);
  Channel of(int64_t channel) const;

 private:
  struct Totals {
    std::vector<float> sums;
    std::vector<float> squares;
    std::vector<uint32_t> bits;

    void add(std::span<const float* const> pixels, Range channels);
  };

  DType dtype_;
  int64_t height_;  // of dy
  int64_t width_;
  Totals inner_;
  Totals border_;
};

// The totals of some blocks of dy's channels, over the tiles that it has watched.
class GradientNorms final : public BandWatcher {
 public:
  GradientNorms(const Image& dy, const void* data, Range columns);

  void watch(const BandPixels& pixels) override;
  void merge(const GradientNorms& other);
  FilterBounds of(Range columns) const;

 private:
  DType dtype_;
  std::vector<FilterTotals> blocks_;
};

// One thread's guard.
class WeightGuard {
 public:
  WeightGuard(const TileReader<kPatchSide>& x, const Image& dy, std::span<void* const> inputs);

  // Looks at a finished block of FilterMatrix, of at most kChunkRows, and computes again what it cannot vouch for.
  // False if the operands are not finite or may overflow, so that the direct kernel must take over.
  bool review(const SourceNorms& norms, const FilterBounds& filters, Range rows, Range columns, float* block);

 private:
  // For each row, one bit for each vector of columns.
  using Vectors = std::array<uint32_t, kChunkRows>;

  // An element of x that is not zero, and where its taps begin in a window of dy.
  struct Term {
    float value;
    int64_t offset;
  };

  template <class Visit>
  void for_each_box(int64_t box_size, Range rows, Range columns, const Vectors& wanted, const Visit& visit);
  // Gives the vectors whose |terms| were not seen to make up what they `lack`.
  Vectors search(Vectors doubtful, Range rows, Range columns, float* lack);
  void compute_directly(const Vectors& wanted, Range rows, Range columns, float* block);

  const Image& x_;
  const Image& dy_;
  std::span<void* const> inputs_;
  Sweep sweep_;  // over dy, for a pixel of x, with the taps in reverse order
  GrowingBuffer<float> lack_;
  GrowingBuffer<float> x_room_;
  GrowingBuffer<float> dy_room_;
};

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
