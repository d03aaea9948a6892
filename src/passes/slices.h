// How a node computes a slice of its result from slices of its inputs.
#pragma once

#include "passes/problem.h"

namespace weft {

// Every step-th position from start on. The step is positive, and 1 if the size is.
struct AxisSlice {
  int64_t start;
  int64_t step;
  int64_t size;

  bool operator==(const AxisSlice&) const = default;
};

using Slice = std::vector<AxisSlice>;

Slice whole_slice(const Dims& sizes);
inline Slice whole_of(const Program& program, ValueId value) { return whole_slice(program.type(value).sizes); }
Dims sizes_of(const Slice& slice);

// The least slice around `wanted` that the node can compute by itself. It is the whole for most primitives.
Slice computable_slice(const Program& program, const Node& node, Slice wanted);
// What the node reads of one input for a computable slice.
Slice slice_read(const Program& program, const Node& node, size_t input, const Slice& slice);

// Adds a node that computes `slice`, from `inputs` that are what slice_read() gives.
std::vector<ValueId> copy_sliced(const Program& from, const Node& node, const Slice& slice, std::vector<ValueId> inputs,
                                 Program& to);
// `wanted`, as a view of a value that holds the slice `held`.
ValueId view_within(Program& program, ValueId value, const Slice& held, const Slice& wanted);

}  // namespace weft
