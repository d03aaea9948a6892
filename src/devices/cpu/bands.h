// A depthwise convolution takes turns with the convolutions before and after it, on bands of a few image rows. Each
// thread keeps what passes between them in its own cache, and waits for no other. It computes the rows at the edge of
// its share again.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "devices/cpu/bound_steps.h"
#include "devices/cpu/regions/conv_rows.h"

namespace weft::cpu {

// What one launch of a stage's kernel does.
struct BandPiece {
  int64_t image;
  Range rows;
  Range source;     // the rows of its input that those read
  int64_t padding;  // above them
  Range kept;       // the rows just before `rows` that the next stage reads again
  int64_t kept_at;  // where the last band left them

  ConvRows conv_rows() const { return {source, rows, padding}; }
};

// How the rows of a chain of convolutions are cut into bands and shared out.
class BandPlan {
 public:
  static constexpr size_t kMostStages = 3;

  BandPlan(std::span<const KernelCall* const> calls, int threads);

  int parts() const { return parts_; }
  // Whether the bands are large enough for the kernels, and the threads' shares even and mostly apart.
  bool pays() const { return pays_; }

  // Calls visit(stage, piece) for each piece of one part, in order. A piece may have no rows.
  template <class Visit>
  void for_each_piece(int part, const Visit& visit) const {
    std::array<BandPiece, kMostStages> pieces{};
    for (Range lines = share(images_ * axes_.back().targets, parts_, part); lines.size() > 0;) {
      lines.begin += next_band(lines, pieces);
      for (size_t stage = 0; stage < axes_.size(); ++stage) visit(stage, pieces[stage]);
    }
  }

 private:
  // Moves the pieces on to the first band of `lines`, and gives its height.
  int64_t next_band(Range lines, std::array<BandPiece, kMostStages>& pieces) const;

  std::vector<SlidingAxis> axes_;  // each stage's height
  int64_t images_;
  int64_t band_rows_ = 1;
  int parts_ = 1;
  bool pays_ = false;
};

struct BoundBands {
  struct Stage {
    KernelCall call;
    std::shared_ptr<const Epilogue> epilogue;
    KernelsByRows kernels;
    int64_t most_rows = 0;  // that it hands to the next stage at once
  };

  BandPlan plan;
  std::vector<Stage> stages;

  void run(const Frame& frame) const;
};

}  // namespace weft::cpu
