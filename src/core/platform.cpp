// The part of the platform that is POSIX. The rest is in a file for each system.
#include "core/platform.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <future>

#include "core/error.h"
#include "core/layout.h"

namespace weft::platform {

void* map_pages(int64_t bytes) {
  void* const first = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return first != MAP_FAILED ? first : nullptr;
}

bool unmap_pages(void* first, int64_t bytes) { return munmap(first, bytes) == 0; }

std::span<char> whole_huge_pages(void* first, int64_t bytes) {
  const auto address = reinterpret_cast<intptr_t>(first);
  const int64_t skipped = round_up(address, kHugePage) - address;
  const int64_t length = (bytes - skipped) / kHugePage * kHugePage;
  return length > 0 ? std::span(static_cast<char*>(first) + skipped, length) : std::span<char>();
}

bool is_address_space_limited() {
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) return true;
  }
  return is_overcommit_strict();
}

// malloc chooses an arena by thread and in no other way. One whose thread has ended goes to the next new thread. If the
// process may have no more threads, the work is deferred to this one.
void run_in_another_arena(const std::function<void()>& work) {
  std::async(std::launch::async | std::launch::deferred, std::cref(work)).get();
}

int64_t process_id() { return getpid(); }

int64_t fork_count() {
  static std::atomic<int64_t> count{0};
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++count; });
  return count;
}

void lock_across_forks(void (*lock)(), void (*unlock)()) { pthread_atfork(lock, unlock, unlock); }

Library::Library(std::span<const char* const> names) {
  std::string first_reason;
  for (const char* const name : names) {
    name_ = name;
    handle_ = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    if (const char* const reason = dlerror(); reason != nullptr && first_reason.empty()) first_reason = reason;
  }
  fail(ErrorKind::Unsupported, "its library could not be loaded (", first_reason, ")");
}

bool Library::is_loaded(const char* name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD) != nullptr; }

void* Library::find(const char* symbol) const {
  void* const address = dlsym(handle_, symbol);
  if (address == nullptr) fail(ErrorKind::Unsupported, name_, " has no ", symbol);
  return address;
}

}  // namespace weft::platform
