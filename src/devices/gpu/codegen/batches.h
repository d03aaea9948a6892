// Small launches that have the same kernel and do not depend on each other become one.
#pragma once

#include "devices/gpu/codegen/pending_task.h"

namespace weft::gpu {

// No task may have rows that are not written.
std::vector<PendingTask> batch_launches(std::vector<PendingTask> tasks, const Buffers& buffers, const Target& target);

}  // namespace weft::gpu
