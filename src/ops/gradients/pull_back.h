// Reverse-mode differentiation of a function, through its primitives.
#pragma once

#include "ops/gradients/tape.h"

namespace weft::ops {

// One call of a function. The lists follow tensors_in().
struct Pullback {
  Value::List args;
  Vals results;              // may be left empty, and are then computed again
  Vals tangents;             // one for each result, and absent for zero
  std::vector<bool> wanted;  // one for each tensor argument
  Vals draws{};              // what the call's Random nodes gave, the last first
};

// A gradient for each tensor argument, in its compute type. It is absent if it is not wanted or no tangent reaches it.
Vals pull_back(Program& program, const Function& function, const Pullback& call);

// The same for an op, by its rule if it has one. Its results must be given, and a gradient may have any float dtype.
Vals op_gradients(Program& program, Name name, const Pullback& call);

}  // namespace weft::ops
