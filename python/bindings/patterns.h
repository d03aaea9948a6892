// What a traced graph assumes of its tensors.
#pragma once

#include <optional>
#include <vector>

#include "tensors.h"

namespace weft::python {

struct TensorPattern {
  DType dtype;
  Dims sizes;  // a negative one is the symbol ~size, which is at least 2
  Dims order;  // of its axes in memory, outermost first
  bool is_dense;
  Place place;
};

struct TensorPatterns {
  std::vector<TensorPattern> patterns;
  size_t symbols;

  // The symbols' values, if each tensor fits. One with room to grow counts as contiguous but not
  // dense.
  std::optional<Dims> match(const nb::list& tensors) const;
};

}  // namespace weft::python
