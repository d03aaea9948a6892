#pragma once

#include <span>
#include <vector>

#include "passes/step.h"

namespace weft {

// Lets a loop write over a temporary that it is the last to read, which is still in cache.
void choose_donations(std::vector<Step>& steps, const Buffers& buffers);

// What to take from the heap before a step, and what to let go after it.
struct Lifetimes {
  std::vector<BufferId> begin;
  std::vector<BufferId> end;
};

// One for each step. Inputs end too, so that a saved tensor goes as soon as the backward pass is done with it.
std::vector<Lifetimes> plan_lifetimes(std::span<const BufferUse> steps, const Buffers& buffers);

// Small temporaries lie in one block, at offsets that are chosen with the plan.
struct Workspace {
  int64_t bytes = 0;
  std::vector<std::pair<BufferId, int64_t>> offsets;
  std::vector<Lifetimes> others;  // for each task, of the buffers that are not in it
};

Workspace plan_workspace(const std::vector<Lifetimes>& lifetimes, const Buffers& buffers, int64_t largest);

}  // namespace weft
