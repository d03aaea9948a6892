#pragma once

#include "devices/cpu/regions/region.h"
#include "devices/cpu/step_compiler.h"

namespace weft::cpu {

// The task that runs a region. Its tiles are cut by shapes alone and each of its tasks has accumulators of its own, so
// it does not matter which thread takes which.
Task compile_region(const Schedule& schedule, const Region& region, StepCompiler& compiler);

}  // namespace weft::cpu
