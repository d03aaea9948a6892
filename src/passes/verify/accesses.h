// A step as the verifier sees it: a list of reads, and then of writes.
#pragma once

#include "passes/step.h"
#include "passes/verify/footprint.h"

namespace weft {

struct BufferAccess {
  enum class Kind : uint8_t {
    Read,
    Write,
    Reduce,  // a write that combines the positions of each element
    Update,  // a scatter's, of a table that is already there
  };

  Kind kind;
  BufferId buffer;
  DType dtype;
  Footprint footprint;
  const Place* place = nullptr;  // of a loop's access
};

std::vector<BufferAccess> accesses_of(const Loop& loop);
std::vector<BufferAccess> accesses_of(const Step& step);

// For messages.
std::string name_step(size_t index, const Step& step);

}  // namespace weft
