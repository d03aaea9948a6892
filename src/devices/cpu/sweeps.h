// A softmax, a norm or their gradients are several loops over one tensor, each waiting for the last one's accumulators.
// A row needs only its own, so a thread takes a few rows through all the loops while they are in its cache. Main memory
// is then passed once, and no thread waits for another.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "devices/cpu/loops/program.h"
#include "passes/pipelines.h"
#include "runtime/lowering.h"

namespace weft::cpu {

// Consecutive loops. Each is cut into `rows` equal shares, and one needs only the same share of the others.
struct RowSweep {
  // A buffer that only these loops use, of which each thread has a block's worth.
  struct Carried {
    BufferId buffer;
    int64_t row_bytes;
  };

  size_t first_step;
  size_t steps;
  int64_t rows;
  int64_t block_rows = 1;
  std::vector<bool> totals_by_row{};  // for each loop; its accumulators are otherwise written at the end
  std::vector<Carried> carried{};
  std::optional<Donation> donation{};
};

std::vector<RowSweep> find_sweeps(std::span<const Step> steps, const Buffers& buffers,
                                  std::span<const Pipeline> pipelines, int threads);

struct BoundSweep {
  RowSweep sweep;
  std::vector<std::shared_ptr<const LoopProgram>> loops;

  void run(const Frame& frame) const;
};

}  // namespace weft::cpu
