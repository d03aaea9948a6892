// From a call's signature to its graph and its results' layouts, through a small cache in front of the plan cache.
#pragma once

#include <memory>

#include "call_graph.h"

namespace weft::shim {

class Signature;

// Raises if the op refuses its arguments. Safe under threads.
std::shared_ptr<const PreparedCall> prepare(Signature& signature);

void forget_prepared_calls();
// For tests.
void collide_signature_hashes(bool collide);

}  // namespace weft::shim
