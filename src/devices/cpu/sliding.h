// The geometry behind depthwise convolution and pooling: which positions feed which, and how the work is cut into
// tiles. A kernel computes its "target" from its "source". In a gradient the source is dy and the target dx.
#pragma once

#include <array>

#include "devices/cpu/kernel.h"

namespace weft::cpu {

// Along one axis, source position `source + i * source_step` is read through tap `tap + i * tap_step`, for each i below
// `count`. Sources ascend.
struct Taps {
  int64_t count;
  int64_t source;
  int64_t source_step;
  int64_t tap;
  int64_t tap_step;
};

// The values of i >= 0 for which first + i * step lies in [0, size).
Range steps_inside(int64_t first, int64_t step, int64_t size);

struct SlidingAxis {
  int64_t sources;
  int64_t targets;
  int64_t kernel;
  int64_t stride;
  int64_t padding;
  int64_t dilation;
  bool adaptive;
  bool backward;

  // With and without those that fall outside the source.
  Taps all_taps(int64_t target) const;
  Taps taps(int64_t target) const;
  // A range of the source that holds all that these targets read.
  Range reach(Range range) const;
};

// Part of one image of an [N, C, D, H, W] tensor.
struct ImageTile {
  int64_t image;
  Range channels;
  std::array<Range, 3> box;

  int64_t pixels() const { return box[0].size() * box[1].size() * box[2].size(); }
};

// Whether no tensor is empty, and the window's numbers are small enough to multiply by any stride.
bool is_ordinary(const prim::PoolWindow& window, const KernelRequest& request);

// Cuts the target into cache-sized tiles whose pixels are consecutive, and gives each part an even run of them.
class SlidingPlan {
 public:
  struct Vectors {
    int64_t lanes;
    int64_t element_bytes;
    bool staged;              // whether some operand is copied tile by tile
    int64_t group_width = 1;  // how many source channels feed each target channel
  };

  SlidingPlan(const prim::PoolWindow& window, bool backward, const Dims& source, const Dims& target, Vectors vectors,
              int threads);

  const SlidingAxis& axis(size_t index) const { return axes_[index]; }
  int parts() const { return parts_; }
  ImageTile source_of(const ImageTile& tile) const;
  // Without the rows that the row above the tile reads too.
  ImageTile fresh_source_of(const ImageTile& tile) const;

  // Calls visit(tile, next tile or null). A tile's channels start at a multiple of the lanes, and fill at least one
  // vector if the tensor's do.
  template <class Visit>
  void for_each_tile(int part, const Visit& visit) const {
    Range left = share(lines(), parts_, part);
    for (ImageTile next = first_tile(left); left.size() > 0;) {
      const ImageTile tile = next;
      left.begin += tile.box[1].size();
      if (left.size() > 0) next = first_tile(left);
      visit(tile, left.size() > 0 ? &next : nullptr);
    }
  }

 private:
  // A line is one row of one tile.
  int64_t lines() const;
  ImageTile first_tile(Range lines) const;

  std::array<SlidingAxis, 3> axes_{};
  int64_t images_;
  int64_t channels_;
  int64_t lanes_;
  int64_t channel_blocks_ = 1;
  int64_t column_blocks_ = 1;
  int64_t tile_rows_ = 1;
  int parts_ = 1;
};

}  // namespace weft::cpu
