// Bounds what a graph from a file may ask of the planner and of a device, before either sees it.
#pragma once

#include <span>

#include "passes/decompose.h"

namespace weft::serialize {

inline constexpr int64_t kMostPrimitives = int64_t{1} << 18;
inline constexpr int64_t kLongestViewChain = 256;
inline constexpr int64_t kMostElements = int64_t{1} << 34;
// In multiply-adds. Any other work counts kElementWork for each element.
inline constexpr int64_t kMostWork = int64_t{1} << 46;
inline constexpr int64_t kElementWork = 64;

struct Demands {
  std::vector<InputBinding> outputs;
  bool is_random;
  bool may_freeze;  // whether the planner can afford to keep what comes from the weights alone
};

// Raises if an op refuses its arguments, if an output is neither a tensor nor a number, or past a limit. The weights
// come last among the inputs.
Demands check_work(const Graph& graph, std::span<const InputBinding> inputs, int first_weight, int64_t most_work);

}  // namespace weft::serialize
