// A kernel's text apart from its arguments, so that one launch can run it for several sets of them.
#pragma once

#include "devices/gpu/codegen/arguments.h"

namespace weft::gpu {

struct Draft {
  std::string definitions;  // before the kernel
  std::string shared;       // the arrays of a group
  std::string body;
  bool wide_indices = false;
  int64_t groups = 0;
  Arguments arguments;
};

// How many launches with this draft's text can become one.
int64_t largest_batch(const Draft& draft, const Target& target);

// The drafts have the same text. Their groups run in no order, so none may read what another writes.
Launch launch_of(std::span<const Draft* const> drafts, const Target& target);

}  // namespace weft::gpu
