// Counts what planning reaches, so that a test of random programs can tell what it has left untried.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "passes/optimisations.h"

namespace weft {

// Counts under "kind: name". It does nothing before start_coverage().
void cover(std::string_view kind, std::string_view name);
// For an optimisation that has changed a plan.
inline void cover(Optimisation optimisation) { cover("pass", name_of(optimisation)); }

// Also sets the counts to zero.
void start_coverage();
std::map<std::string, int64_t> coverage();

}  // namespace weft
