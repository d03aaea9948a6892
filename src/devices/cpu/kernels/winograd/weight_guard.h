// Holds each element of Winograd's ConvWeightGrad to its own terms. See winograd_bounds.h.
#pragma once

#include <atomic>
#include <vector>

#include "devices/cpu/kernels/winograd/bounds.h"
#include "devices/cpu/kernels/winograd/filter.h"
#include "devices/cpu/kernels/winograd/sparse.h"
#include "devices/cpu/kernels/winograd/tiles.h"

namespace weft::cpu::HWY_NAMESPACE::winograd {

// The norms of each channel of x, over the tiles that it has watched.
class SourceNorms final : public BandWatcher {
 public:
  struct Channel {
    float norm;  // the 2-norm of all pixels, or kUnbounded
    // Of the pixels that every tap reads.
    float inner_sum;
    float inner_norm;
    float density;  // about the share of the pixels that are not zero
    bool has_few_bits;
    bool may_overflow;  // or is not finite
  };

  SourceNorms(const Image& x, const TileGrid& grid);

  void watch(const BandPixels& pixels) override;
  void merge(const SourceNorms& other);
  Channel of(int64_t channel) const;

 private:
  struct Accumulators {
    std::vector<float> sums;
    std::vector<float> squares;
    std::vector<uint32_t> bits;

    void add(std::span<const float* const> pixels, Range channels);
  };

  DType dtype_;
  float pixels_;
  int64_t height_;  // of dy
  int64_t width_;
  Accumulators inner_;
  Accumulators border_;
};

// The accumulators of some blocks of dy's channels, over the tiles that it has watched.
class GradientNorms final : public BandWatcher {
 public:
  // The pairing lists dy.
  GradientNorms(const Pairing& pairing, Range columns);

  void watch(const BandPixels& pixels) override;
  void merge(const GradientNorms& other);
  FilterBounds of(Range columns) const;

 private:
  DType dtype_;
  // Of the pixels that meet no padding.
  Range inner_rows_;
  Range inner_columns_;
  std::vector<FilterSums> blocks_;
};

// What the guards of one run have found.
struct Findings {
  PairSet failed;  // by channel of x
  // An operand is not finite or may overflow, so the direct kernel must take over.
  std::atomic<bool> needs_direct = false;
};

// One thread's guard.
class WeightGuard {
 public:
  // The pairing lists x.
  WeightGuard(const Pairing& pairing, Findings& findings);

  // Looks at a finished block of FilterMatrix, of at most kChunkRows.
  void review(const SourceNorms& norms, const FilterBounds& filters, Range rows, Range columns, const float* block);

 private:
  // For each row, one bit for each vector of columns.
  using Vectors = std::array<uint32_t, kChunkRows>;

  // Looks for the |terms| that these vectors `lack`.
  void search(Vectors doubtful, Range rows, Range columns, float* lack);

  Findings& findings_;
  int64_t most_terms_;
  TermWalk walk_;
  GrowingBuffer<float> lack_;
};

// The failed pairs, each under its sparser channel.
struct SortedPairs {
  PairSet by_x;
  PairSet by_dy;
  double work = 0;  // of computing them, as a share of the direct kernel's multiply-adds
};

SortedPairs sort_pairs(PairSet failed, const SourceNorms& x, const GradientNorms& dy, int64_t columns);

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
