// The conditions under which steps may run as one task, a part at a time.
#pragma once

#include "devices/cpu/band_chains.h"
#include "devices/cpu/sweeps.h"
#include "passes/schedule.h"

namespace weft::cpu {

// Raises InvalidPlan unless the pipelines, bands and sweeps meet them.
void verify_regions(const Schedule& schedule, std::span<const BandChain> chains, std::span<const RowSweep> sweeps);

}  // namespace weft::cpu
