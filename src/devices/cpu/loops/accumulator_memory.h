// The memory in which a tile program's reductions add up: each one's accumulators in turn.
#pragma once

#include <span>

#include "devices/cpu/loops/program.h"
#include "runtime/lowering.h"

namespace weft::cpu {

inline int64_t accumulator_bytes(const LoopProgram& program, const TileReduction& reduction) {
  return program.accumulator_count * (reduction.kind == prim::Reduction::Moments ? 32 : 8);
}
int64_t accumulator_bytes(const LoopProgram& program);

void clear_accumulators(const LoopProgram& program, char* accumulators);

// Merges several threads' accumulators, in order, and stores the results.
void store_accumulators(const LoopProgram& program, std::span<char* const> accumulators, Range range,
                        const Frame& frame);

}  // namespace weft::cpu
