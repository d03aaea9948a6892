#pragma once

#include <memory>
#include <vector>

#include "profiler.h"
#include "runtime/engine.h"
#include "tensors.h"

namespace weft::python {

// An output that overwrites a tensor with room to grow. The graph sees that at its capacity, and the caller gets a new
// tensor on its beginning.
struct Append {
  size_t output;
  int64_t axis;
  size_t length_slot;
  size_t capacity_slot;
};

// A graph that takes its inputs from numbered slots of a Python list, and leaves its outputs in others.
class Segment {
 public:
  // `allocate(output, dtype, sizes, strides)` makes the tensors that the graph asks the caller for. It runs, and
  // its outputs lie, at `place`. Inputs that it cannot read where they are get copied there.
  Segment(Graph graph, std::vector<size_t> inputs, std::vector<size_t> outputs, nb::callable allocate, Place place,
          std::vector<Append> appends = {});

  // Empties the `spent` slots, so that the tensors in them are freed as soon as the engine has read them.
  void run(const nb::list& slots, const std::vector<size_t>& spent, uint64_t seed, FrozenConstants* frozen,
           Profiler* profiler) const;

  // Differs when a frozen input is another tensor, has moved or, with `versions`, has been written to.
  nb::bytes frozen_identity(const nb::list& slots, bool versions) const;

 private:
  std::shared_ptr<const Graph> graph_;
  std::vector<size_t> inputs_;
  std::vector<size_t> outputs_;
  nb::callable allocate_;
  Place place_;
  std::vector<Append> appends_;
  const Device* device_;
  bool is_cuda_;  // which a weft device can be too
  // The last run's, which hold no memory but their layouts'. The GIL guards them.
  mutable std::vector<RunValue> spare_inputs_;
};

}  // namespace weft::python
