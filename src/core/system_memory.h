// What Weft needs to know of malloc, and of the process's limits.
#pragma once

#include <functional>

namespace weft {

// Whether mapped pages count against a limit before they are touched: ulimit -v or -d, or strict overcommit.
bool is_address_space_limited();

// Runs `work` so that what it gets from malloc does not lie among the calling thread's blocks. Small blocks that stay
// for long would keep the large ones between them from merging once they are freed. Exceptions are passed on.
void run_in_another_arena(const std::function<void()>& work);

// Hands malloc's free pages back to the system.
void trim_malloc();

}  // namespace weft
