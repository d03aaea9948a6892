// Gives each step to a library, to kernels of its own, or to the kernel of a reduction whose results it reads.
#pragma once

#include "devices/gpu/codegen/pending_task.h"

namespace weft::gpu {

struct TaskSettings {
  const Target& target;
  const HostValues& host;
  const Libraries* libraries;
  Tf32 tf32;
  bool joins_rows;
};

// Every kernel of these is written. It adds their scratch buffers and their layout copies to `lowering`.
std::vector<PendingTask> make_tasks(std::span<Step> steps, const TaskSettings& settings, Lowering& lowering);

}  // namespace weft::gpu
