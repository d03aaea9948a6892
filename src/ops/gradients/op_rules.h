// The ops whose gradient is not simply that of their primitives.
#pragma once

#include "ops/gradients/pull_back.h"

namespace weft::ops {

// As pull_back() for the op of this name, whose results must be given. A gradient may have another float dtype than its
// argument's compute type.
Vals op_gradients(Program& program, std::string_view name, const Pullback& call);

}  // namespace weft::ops
