// An op on lists of tensors, such as an optimizer's, is a call for each tensor. On a GPU those that only update their
// arguments run as one graph, whose launches the engine batches.
#pragma once

#include <functional>

#include "call_graph.h"
#include "signature.h"

namespace weft::shim {

// Calls that `work` makes on this thread may wait until it ends.
void with_calls_grouped(const std::function<void()>& work);

// Whether the call now waits in a group, which has then taken the signature's inputs.
bool join_group(const PreparedCall& call, Signature& signature, std::span<const c10::IValue> arguments);

// Runs this thread's waiting calls. It comes before any other use of a device.
void run_grouped_calls();

}  // namespace weft::shim
