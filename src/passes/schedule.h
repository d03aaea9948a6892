#pragma once

#include <vector>

#include "passes/pipelines.h"
#include "passes/step.h"

namespace weft {

struct Schedule {
  Buffers buffers;
  std::vector<Step> steps{};  // the constant ones first
  std::vector<Pipeline> pipelines{};
};

// Runs the passes after decompose. The buffers name values of `problem` as this leaves it. Raises InvalidPlan
// if the result fails the verifier.
Schedule make_schedule(Problem& problem, Caches caches);

std::string to_text(const Schedule& schedule);

}  // namespace weft
