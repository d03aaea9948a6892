// Binds a graph's sizes and replaces each op by its primitives.
#pragma once

#include <span>
#include <variant>
#include <vector>

#include "graph/graph.h"
#include "graph/program.h"

namespace weft {

// The value of a Size input, or the type of any other. A Number input is a 0-dim Bool, I64 or F64.
using InputBinding = std::variant<Scalar, TensorType>;

struct BoundGraph {
  Program program;
  std::vector<std::variant<Scalar, ValueId>> outputs;  // one for each of the graph's
};

// An error names the op at fault, and carries its node.
BoundGraph decompose(const Graph& graph, std::span<const InputBinding> inputs, bool prefers_routines = true);

}  // namespace weft
