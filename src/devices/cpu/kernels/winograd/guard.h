// Holds each output of Winograd's Conv and ConvInputGrad to the terms of its own window. See winograd_bounds.h.
#pragma once

#include <vector>

#include "devices/cpu/kernels/patch.h"
#include "devices/cpu/kernels/winograd/bounds.h"
#include "devices/cpu/kernels/winograd/tiles.h"

namespace weft::cpu::HWY_NAMESPACE::winograd {

// Columns of small integers are unbounded, since only a direct sum keeps them exact.
FilterBounds bounds_of_weights(const FilterSums& filter_sums, DType dtype);

// Whether these columns will be computed directly, whatever the image holds.
bool is_always_direct(const FilterBounds& bounds, int64_t columns);

// The outputs of a band, for one block of columns, in whole vectors.
struct BandResult {
  float* first;
  int64_t line_stride;
  int64_t pixel_stride;
  int64_t columns;
};

// One thread's guard. It watches a block of tiles being read, and then reviews the result of each band.
class ConvolutionGuard final : public BandWatcher {
 public:
  // `turned` if the taps meet a window in reverse order.
  ConvolutionGuard(const TileReader<kPatchSide>& reader, const void* source, bool turned);

  void start(const TileBlock& block);
  void watch(const BandPixels& pixels) override;

  // Whether the norms alone vouch for all of the band's outputs.
  bool clears(const TileBlock::Band& band, const FilterBounds& filters, int64_t columns) const;
  // Looks at each output that they do not vouch for, and if need be computes it again. `taps` is the block of
  // FilterMatrix with all rows of these columns.
  void repair(const TileBlock::Band& band, const FilterBounds& filters, const float* taps, const BandResult& result);

 private:
  static constexpr int64_t kHalo = kPatchSide - kTileSide;
  static constexpr int64_t kPanels = kBlockColumns / kNr<float>;

  // Norms are taken over all channels.
  struct TileBounds {
    float norm = kUnbounded;  // the largest 2-norm of a pixel of the patch
    float least_sum = 0;      // the smallest 1-norm of a window
    float spread = 0;         // the largest ratio of a window's 2-norm to its 1-norm
  };

  // The outputs to compute directly, as offsets in the window and in the result.
  struct Redo {
    std::vector<int64_t> windows;
    std::vector<int64_t> results;
  };

  class Review;

  void bound_tiles(const TileBlock::Band& band, const float* sums, const float* squares);
  // As if the window with this corner were all of a tile whose norm is given.
  TileBounds window_bounds(int64_t band_index, int64_t row, int64_t column, float norm) const;
  void compute_directly(const Window<float>& window, const std::array<int64_t, kTaps>& offsets, const float* taps,
                        const BandResult& result) const;

  void compute_by_taps(const TileBlock::Band& band, const Window<float>& window, const float* taps,
                       const BandResult& result) const;

  const Image& image_;
  const void* source_;
  Stencil stencil_;
  bool turned_;
  const TileBlock::Band* bands_ = nullptr;
  int64_t pitch_ = 0;
  std::vector<float> norms_;       // [band][sums of |x|, of squares][row of the patch][pitch_]
  std::vector<TileBounds> tiles_;  // by plane row
  std::array<Redo, kPanels> redo_;
  GrowingBuffer<float> staging_;
};

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
