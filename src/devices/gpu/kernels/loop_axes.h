// How a loop's axes and operands lie, for the kernels that share its positions among threads.
#pragma once

#include "passes/loop.h"

namespace weft::gpu {

// Puts the loop's axes in the order of these groups, joins what it can within each, and gives each group's sizes.
std::vector<Dims> regroup(Loop& loop, const std::vector<Dims>& groups);

// The loop's axes from outermost to innermost, as most of the memory that it goes through lies.
Dims memory_order(const Loop& loop);

// Null if there is none.
const Store* find_reduction(const Loop& loop);

Operand operand_at(const Loop& loop, const Place& place, DType dtype);

}  // namespace weft::gpu
