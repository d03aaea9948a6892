// In bfloat16 each op rounds its result, which as a call of its own costs more than the op.
#pragma once

#include "passes/loop.h"

namespace weft::cpu {

// Makes each cast to bfloat16 and back a map named "bfloat16", which can join a chain. One that a clamp and another
// rounding follow changes nothing, and is dropped.
void turn_roundings_into_maps(Loop& loop);

}  // namespace weft::cpu
