// A step that is a task by itself.
#pragma once

#include <array>

#include "devices/cpu/step_compiler.h"

namespace weft::cpu {

// In decoding, the weights push a plan's own tables out of the caches, and a small step takes less time than finding
// them again. So each step fetches those of the next.
struct LoneStep {
  CompiledStep compiled;
  std::array<uintptr_t, 48> next_lines{};
  size_t next_count = 0;

  // `before` may be null.
  void follow(LoneStep* before) const;
  void run(const Frame& frame) const;
};

}  // namespace weft::cpu
