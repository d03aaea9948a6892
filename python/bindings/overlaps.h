// Whether tensors that a graph writes share memory with its other inputs.
#pragma once

#include <utility>
#include <vector>

#include "tensors.h"

namespace weft::python {

// The pairs of `items`, at the places `tensors`, that may have a byte in common, and of which one is among `written`.
// Both lists are in ascending order.
std::vector<std::pair<size_t, size_t>> overlapping_pairs(const nb::tuple& items, const std::vector<size_t>& tensors,
                                                         const std::vector<size_t>& written);

}  // namespace weft::python
