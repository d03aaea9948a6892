#pragma once

#include "core/memory.h"
#include "devices/cpu/loops/program.h"
#include "devices/cpu/prefetch.h"
#include "runtime/lowering.h"

namespace weft::cpu {

// One run of a tile program, whose blocks several threads share out.
class LoopRun {
 public:
  // With `shares_accumulators`, no two parts may add to the same output of a reduction.
  LoopRun(const LoopProgram& program, const Frame& frame, int parts, bool shares_accumulators);

  // `result` is the block's first element, for an epilogue.
  void run_block(int part, Range rows, Range columns, const void* result = nullptr, int64_t result_stride = 0);
  void run_elements(int part, Range elements);
  // From now on this part finds its buffers there, and their contents may be new.
  void move_to(int part, const Frame& frame);
  // Writes the shared accumulators in this range, once the part has run all their elements and no other part any.
  void finish_accumulators(int part, Range accumulators, const Frame& frame);
  // The rows of operands that run_block will stream through, leaving out one buffer's.
  PrefetchRanges foresee(Range rows, Range columns, BufferId known) const;
  // Writes the reductions, once every block is done.
  void finish();

 private:
  class Worker;

  Worker worker_of(int part);
  char* memory_of(int part) const { return static_cast<char*>(parts_[part].get()); }
  char* accumulators_of(int part) const {
    return shared_accumulators_ ? static_cast<char*>(shared_accumulators_.get()) : memory_of(part) + part_bytes_;
  }

  const LoopProgram& program_;
  const Frame& frame_;
  int64_t part_bytes_;
  Storage shared_accumulators_;
  std::vector<Storage> parts_;  // each taken by its thread, with its first block
};

// Runs a whole loop that is no epilogue.
void run_loop(const LoopProgram& program, const Frame& frame);
// Runs a loop without reductions on some of its elements, which are counted row by row.
void run_loop_piece(const LoopProgram& program, const Frame& frame, Range elements);

}  // namespace weft::cpu
