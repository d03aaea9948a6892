// A loop whose result only convolutions and pools read, such as a batch norm with its activation, need not write it to
// main memory. The loop and its readers take turns on a few images, and the result passes between them in cache.
#pragma once

#include <vector>

#include "passes/step.h"

namespace weft {

// Consecutive steps, the loops first, that run in `turns` turns on equal shares of the batch.
struct Pipeline {
  size_t first_step;
  size_t steps;
  int64_t turns;
  std::vector<BufferId> buffers;  // that the loops write, each shrunk to one turn's share
};

// Whether this input of a kernel has the batch as its first axis.
bool has_batch_axis(const Primitive& primitive, size_t input);

// For each buffer, whether a pipeline could carry it. A turn aims at `turn_bytes` in all of a pipeline's buffers.
std::vector<bool> find_pipeline_buffers(const std::vector<Step>& steps, const Buffers& buffers, int64_t turn_bytes);

// Brings the steps of each pipeline together.
std::vector<Pipeline> form_pipelines(std::vector<Step>& steps, Buffers& buffers, int64_t turn_bytes);

}  // namespace weft
