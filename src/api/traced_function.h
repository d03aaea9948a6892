// Tracing a function, and finding its trace again.
#pragma once

#include "api/composite.h"
#include "api/derivative.h"
#include "weft/compile.h"

namespace weft::v1::detail {

struct TracedFunction {
  RecordedCall recording;
  Box result;                                    // without its tensors
  std::unique_ptr<const Derivative> derivative;  // if it was traced for vjp()
};

// One call of a function, ready to run.
struct Invocation {
  std::shared_ptr<const TracedFunction> function;
  Bindings bindings;
  // For a trace that is not kept: its values that the function left behind, in the order of the recording's results.
  std::vector<Tensor> left_behind;

  // The function's tensors, given the graph's outputs.
  std::vector<Tensor> finish(std::span<const GraphValue> outputs) const;
};

// Traces the body unless the cache, which may be null, has it. With `wrt` it is traced for vjp().
Invocation prepare(TraceCache* cache, const Body& body, const Box* wrt, const Box& arguments);

}  // namespace weft::v1::detail
