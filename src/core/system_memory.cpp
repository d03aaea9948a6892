#include "core/system_memory.h"

#include <sys/resource.h>

#include <cstdlib>
#include <exception>
#include <fstream>
#include <system_error>
#include <thread>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace weft {

bool is_address_space_limited() {
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) return true;
  }
  return std::ifstream("/proc/sys/vm/overcommit_memory").get() == '2';
}

// malloc chooses an arena by thread and in no other way. One whose thread has ended goes to the next new thread.
void run_in_another_arena(const std::function<void()>& work) {
  std::exception_ptr error;
  std::thread thread;
  try {
    thread = std::thread([&] {
      try {
        work();
      } catch (...) {
        error = std::current_exception();
      }
    });
  } catch (const std::system_error&) {
    return work();  // the process may have no more threads
  }
  thread.join();
  if (error) std::rethrow_exception(error);
}

void trim_malloc() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace weft
