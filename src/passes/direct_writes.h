// In-place ops and `out=` without a temporary.
#pragma once

#include "passes/schedule.h"

namespace weft {

// Whether this output can be made in the input that it overwrites, with no step missing one of the input's old values.
// If so, it drops the step that starts the output as a copy of the input. The two must have the same strides.
bool write_directly(const Problem& problem, size_t output, Schedule& schedule);

// Makes the steps use each input (`from`) in place of its output's buffer (`to`).
void move_into_inputs(Schedule& schedule, std::span<const Donation> writes);

}  // namespace weft
