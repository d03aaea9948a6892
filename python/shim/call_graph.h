#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "forms.h"
#include "graph/graph.h"
#include "runtime/engine.h"

namespace weft::shim {

struct PreparedCall {
  enum class Status : uint8_t {
    Ready,
    NeedsResize,     // an `out=` argument does not have its result's sizes yet
    NeedsConstants,  // the op needs its numbers' values to make its plan
    Unsupported,
  };

  Status status = Status::Ready;
  std::string reason;  // why it is unsupported
  std::shared_ptr<const Graph> graph;
  // For each of the op's results, unless it is None. Those are the graph's outputs.
  std::vector<std::optional<Layout>> results;
};

// It is made from the signature's words alone, so nothing can be missing from them. Of `inputs` it reads only the
// numbers, to put them through the op's checks.
PreparedCall make_call(const Form& form, std::span<const int64_t> words, std::span<const RunValue> inputs);

}  // namespace weft::shim
