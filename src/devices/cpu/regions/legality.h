// The one rule for which steps may run as a region, and how they may be tiled:
//
//  1. Each is a loop, a convolution or a pool that cannot fail on its data and writes no input. No step between them
//     depends on an earlier one of them, so that all can run in the place of the last.
//  2. Where a stage writes a buffer that another uses, slice k of each touches only slice k of the buffer.
//  3. Such a buffer is local if it is a temporary that no other step uses.
//  4. With halos, all such buffers are local channels-last images, which only flat convolutions read. Each has one
//     writer, and that writes nothing that leaves the region, since its rows may be made twice.
#pragma once

#include <optional>
#include <span>

#include "devices/cpu/regions/region.h"

namespace weft::cpu {

struct Limits {
  int64_t slices = 0;  // a tiling's must divide this
  bool allows_halos = false;
  std::vector<BufferId> local_buffers{};
};

class Legality {
 public:
  explicit Legality(const Schedule& schedule);

  const BufferUse& use_of(size_t step) const { return uses_[step]; }
  // The steps that read or write it, in order.
  const std::vector<size_t>& users_of(BufferId buffer) const { return users_[buffer]; }

  // Nothing if they break rule 1.
  std::optional<Limits> limits(std::span<const size_t> steps) const;
  // Whether a stage may still write over what it reads: no other tile may touch the same memory.
  bool allows(const Region& region, const Donation& donation) const;
  // Raises InvalidPlan unless the region keeps within its limits.
  void verify(const Region& region) const;

 private:
  struct Touch {
    BufferId buffer;
    bool writes;
    int64_t slices;  // the most at which it meets rule 2
    bool by_rows;    // it meets rule 4
  };
  struct Stage {
    int64_t slices = 0;  // 0 if it cannot be a stage
    std::vector<Touch> touches{};
  };

  const Stage& stage(size_t step) const;
  Stage examine(size_t step) const;
  bool can_run_last(std::span<const size_t> steps) const;

  const Schedule& schedule_;
  std::vector<BufferUse> uses_;
  std::vector<std::vector<size_t>> users_;
  mutable std::vector<std::optional<Stage>> stages_;
};

// Drops the donations that the regions cannot honour, and then verifies the regions.
void settle_regions(Schedule& schedule, std::span<const Region> regions);

}  // namespace weft::cpu
