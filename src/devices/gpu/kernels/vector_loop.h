// Loops in which a thread takes several neighbouring positions, and moves each operand's share in one wide access.
#pragma once

#include "devices/gpu/codegen/writer.h"

namespace weft::gpu {

// How many positions a thread takes, or 1 if the loop's operands do not lie so.
int64_t vector_width(const Writer& w, const Loop& loop);

// Addresses are not known until the run, so the kernel tests each operand's itself. One that is not aligned, and the
// end of the loop, are moved element by element.
void write_vector_loop(Writer& w, const Loop& loop, int64_t width);

}  // namespace weft::gpu
