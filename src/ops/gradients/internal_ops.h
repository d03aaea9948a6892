// The ops that differentiation adds to a graph. They are in the table, but no front end is told of them.
#pragma once

#include <string_view>

#include "graph/program.h"

namespace weft::ops {

class Registry;

// (op's name, its arguments, its result, tangents, wanted, draws) -> the gradients, and then for each a flag that says
// whether a tangent reached it. There is a tangent or None for each tensor of the result, and `wanted` lists places
// among the tensors of the arguments. It is differentiated as any other op is.
inline constexpr const char* kVjp = "autodiff.vjp";
inline constexpr size_t kVjpTangents = 3;

// (result, count) -> the last `count` tensors of random numbers that went into it, the last first.
inline constexpr const char* kDraws = "autodiff.draws";

// (tensor) -> a tensor of its type, whose elements must not be read.
inline constexpr const char* kUnsaved = "autodiff.unsaved";
inline constexpr prim::Input kUnsavedInput{-1};

void add_internal_ops(Registry& table);

}  // namespace weft::ops
