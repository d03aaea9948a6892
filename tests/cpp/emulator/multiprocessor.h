// Runs a kernel's blocks one at a time, and each block's threads as fibers, all in shuffled order.
#pragma once

#include "emulator/kernel_abi.h"

namespace weft::emulator {

inline constexpr unsigned kMostThreads = 1024;

const Hardware& hardware();

// For one caller at a time. Raises if a thread traps, or if threads wait at different places.
void run_grid(const Entry& kernel, unsigned blocks, unsigned threads, const void* const* parameters);

}  // namespace weft::emulator
