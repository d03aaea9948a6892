// From a problem to kernels' text. It needs no device, only a description of one.
#pragma once

#include "devices/gpu/codegen/target.h"
#include "devices/gpu/launch.h"
#include "devices/gpu/library_step.h"
#include "runtime/lowering.h"

namespace weft::gpu {

// A task as a library does it.
struct LibraryRoute {
  std::shared_ptr<const LibraryCall> call;
  std::vector<Operand> operands;
  std::vector<Launch> after;
  // The buffers, with their bytes, that only the task's own launches need. The plan does not allocate them.
  std::vector<std::pair<BufferId, int64_t>> spare_buffers;
};

struct Generated {
  Lowering lowering;                                // whose tasks cannot run yet
  std::vector<std::vector<Launch>> launches;        // for each task
  std::vector<std::optional<LibraryRoute>> routes;  // for each task, what to run in their place if it can be
};

// Raises Unsupported for what the target cannot do.
Generated generate(Problem& problem, const Target& target, const Libraries* libraries = nullptr, Tf32 tf32 = {});

}  // namespace weft::gpu
