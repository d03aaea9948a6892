#pragma once

#include <memory>

#include "runtime/plan.h"

namespace weft {

// Gives a plan that has passed the verifier. An optimisation that fails it is left out, or with WEFT_VERIFY=strict
// raises InvalidPlan.
std::shared_ptr<const Plan> build_plan(const PlanKey& key);

// How many plans were built without an optimisation for that reason.
int64_t rewrites_dropped();
void reset_rewrites_dropped();

}  // namespace weft
