// Loops in which a thread takes several neighbouring positions, and moves each operand's share in one wide access.
#pragma once

#include "devices/gpu/codegen/writer.h"

namespace weft::gpu {

// How many positions along `axis` a thread takes, or 1 if the loop's operands do not lie so.
int64_t vector_width(const StepCode& step, const Loop& loop, int64_t axis);

// The positions from `at` along `axis`, which ends after the variable `left` of them. It writes the stores, but leaves
// the terms of reductions in held_values(). `given` is as for LoopBody.
void write_vectors(Writer& w, const Loop& loop, Names at, int64_t axis, int64_t width, Names given = {});

// Addresses are not known until the run, so the kernel tests each operand's itself. One that is not aligned, and the
// end of the loop, are moved element by element.
void write_vector_loop(Writer& w, const Loop& loop, int64_t width);

}  // namespace weft::gpu
