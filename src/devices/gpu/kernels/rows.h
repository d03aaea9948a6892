// A loop with reductions, and the loops after it that one kernel can run with it, line by line. A line is the positions
// that reduce to one element.
#pragma once

#include "devices/gpu/kernels/kernels.h"
#include "devices/gpu/kernels/lines.h"
#include "devices/gpu/kernels/loop_axes.h"

namespace weft::gpu {

class Rows {
 public:
  // It goes over the positions of each line, or has one position for each.
  struct Stage {
    Loop loop;  // with the axes that tell the lines apart first
    int64_t kept_rank = 0;

    Dims kept() const { return {loop.sizes.begin(), loop.sizes.begin() + kept_rank}; }
    Dims reduced() const { return {loop.sizes.begin() + kept_rank, loop.sizes.end()}; }
    bool is_per_line() const { return kept_rank == std::ssize(loop.sizes) && find_reduction(loop) == nullptr; }
  };

  // A thread moves vectors of `along` positions of one line, or of one position of `across` lines. The split counts
  // in those.
  struct Sharing {
    LineSplit split;
    int64_t along;
    int64_t across;
  };

  explicit Rows(Loop first);

  // Takes the loop if it reads a line's value from these, and no thread would then need what another stores. A line's
  // values stay in registers. Any other is read back by the thread that stored it.
  bool add(const StepCode& step, Loop next);
  // Whether `to` can have the memory of `from`.
  bool can_donate(const Donation& donation) const;

  const std::vector<Stage>& stages() const { return stages_; }
  int64_t lines() const { return element_count(stages_[0].kept()); }
  int64_t length() const { return element_count(stages_[0].reduced()); }
  Sharing share(const StepCode& step) const;

 private:
  std::optional<Stage> lined_up(Loop loop) const;
  bool fits_after_the_others(const Stage& next) const;
  bool fits_arguments(const Target& target) const;

  std::vector<Stage> stages_;
  bool runs_inward_ = false;
};

// `result` is for the first loop.
void add_rows(StepCode& step, const Rows& rows, const PartialSums& result);

}  // namespace weft::gpu
