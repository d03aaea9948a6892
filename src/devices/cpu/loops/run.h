#pragma once

#include "core/memory.h"
#include "devices/cpu/loops/program.h"
#include "devices/cpu/prefetch.h"
#include "runtime/lowering.h"

namespace weft::cpu {

// One run of a loop program, in parts that threads may take at once. Each part has accumulators of its own, which are
// added up in order, so it does not matter which thread takes which.
class LoopRun {
 public:
  // With `shares_accumulators` there is one set, and no two parts may add to the same output of a reduction.
  LoopRun(const LoopProgram& program, int parts, int threads, bool shares_accumulators);

  // `result` is the block's first element, for an epilogue.
  void run_block(int part, const Frame& frame, Range rows, Range columns, const void* result = nullptr,
                 int64_t result_stride = 0);
  // Elements are counted row by row. The frame's threads share them, as the parts from `first_part` on.
  void run_elements(int first_part, const Frame& frame, Range elements);
  // Stores these outputs of the shared accumulators, once the part has run all their elements and no other part any.
  void store_reductions(int part, const Frame& frame, Range outputs);
  // Frees a part's scratch memory for the thread's next part, while that is still in its cache.
  void retire(int part);
  // Stores the reductions, once every block is done.
  void finish(const Frame& frame);

  // The rows of operands that run_block will stream through, leaving out one buffer's.
  PrefetchRanges ranges_to_prefetch(const Frame& frame, Range rows, Range columns, BufferId known) const;

 private:
  class Worker;
  // These are taken by the part's thread, with its first block.
  struct Part {
    Storage scratch;
    char* accumulators = nullptr;
    Storage own_accumulators;
  };

  Worker worker_of(int part, const Frame& frame);

  const LoopProgram& program_;
  bool shares_accumulators_;
  // The first parts' accumulators are one block, since one thread frees them all.
  int parts_in_block_;
  Storage block_;
  std::vector<Part> parts_;
};

// Runs a whole loop that is no epilogue.
void run_loop(const LoopProgram& program, const Frame& frame);

}  // namespace weft::cpu
