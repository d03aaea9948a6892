// A loop whose result only convolutions and pools read, such as a batch norm with its activation, need not write it to
// main memory. The loop and its readers take turns on a few images, and the result passes between them in cache.
#pragma once

#include <vector>

#include "passes/step.h"

namespace weft {

struct Caches {
  int64_t bytes_each = 0;  // how much may wait in one thread's cache between two steps; with 0 there are no pipelines
  int threads = 1;
};

// Consecutive steps, the loops first, that run in `turns` turns on equal shares of the batch.
struct Pipeline {
  size_t first_step;
  size_t steps;
  int64_t turns;
  // A lane is a run of turns. A thread takes one at a time and runs it alone, so it waits for no other, and a slow core
  // takes fewer. With too few images for that there is one lane, and the threads share each of its steps.
  int lanes;
  std::vector<BufferId> buffers;  // that the loops write, each shrunk to one turn's share
};

// Whether this input of a kernel has the batch as its first axis.
bool has_batch_axis(const Primitive& primitive, size_t input);

// For each buffer, whether a pipeline could carry it: one step writes it, and only kernels read it, image by image.
std::vector<bool> find_pipeline_buffers(const std::vector<Step>& steps, const Buffers& buffers, Caches caches);

// Brings the steps of each pipeline together.
std::vector<Pipeline> form_pipelines(std::vector<Step>& steps, Buffers& buffers, Caches caches);

}  // namespace weft
