#pragma once

#include <functional>
#include <vector>

#include "passes/step.h"

namespace weft {

struct Schedule {
  Buffers buffers;
  std::vector<Step> steps{};  // the constant ones first
};

// For each buffer, whether the loop that writes it should stay apart from other loops (see fuse).
using FusionHint = std::function<std::vector<bool>(const std::vector<Step>&, const Buffers&)>;

// Runs the passes after decompose. The buffers name values of `problem` as this leaves it.
Schedule order_steps(Problem& problem, const FusionHint& hint = nullptr);
// Chooses donations, after which no step may move. Raises InvalidPlan if the schedule fails the verifier.
void finish_schedule(Problem& problem, Schedule& schedule);

std::string to_text(const Schedule& schedule);

}  // namespace weft
