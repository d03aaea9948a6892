// The routines of linear algebra. graph/routines.h has the contracts. They are built once, for any processor: Eigen
// does the small pieces, and the target's tuned product the large ones.
#pragma once

#include "devices/cpu/routine.h"

namespace weft::cpu {

RoutineFunction run_cholesky, run_lu, run_swaps_to_order, run_solve_lower, run_reflect, run_eigh, run_svd;

}  // namespace weft::cpu
