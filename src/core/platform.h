// All that Weft asks of the operating system but files: cores, quotas, caches, pages, processes and libraries.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>

namespace weft::platform {

// How many cores' time the process's cgroups allow it, rounded up, if they set a limit. `root` is for tests.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");
// The cores that the calling thread may run on, or the quota if that is less. On a Mac, the performance cores.
int usable_cores();

// Of the data cache at level 1, 2 or 3. It is 0 if the system does not say.
int64_t cache_bytes(int level);

#ifdef __aarch64__
// Arm's processors tell these only to the system.
struct ArmFeatures {
  bool dot_product;
  bool int8_matmul;
  bool bfloat16;
};
ArmFeatures arm_features();
#endif

inline constexpr int64_t kHugePage = int64_t{2} << 20;

// Zeroed pages, which take no memory until they are touched. Null if there is no address space for them.
void* map_pages(int64_t bytes);
bool unmap_pages(void* first, int64_t bytes);
std::span<char> whole_huge_pages(void* first, int64_t bytes);
// These two act on the whole huge pages within the range. Dropped pages stay mapped, and lose their contents.
void prefer_huge_pages(void* first, int64_t bytes);
void drop_pages(void* first, int64_t bytes);
// Gives up the range's pages if all are a mapped file's own. Nothing is lost: a read brings them back.
void drop_file_pages(const void* first, int64_t bytes);
bool is_overcommit_strict();
// Whether mapped pages count against a limit before they are touched: ulimit -v or -d, or strict overcommit.
bool is_address_space_limited();

// Runs `work` so that what it gets from malloc does not lie among the calling thread's blocks. Small blocks that stay
// for long would keep the large ones between them from merging once they are freed. Exceptions are passed on.
void run_in_another_arena(const std::function<void()>& work);
// Hands malloc's free pages back to the system.
void trim_malloc();
// Call it after an aligned malloc of a large block, so that the next one of that size can have its place once it is
// free.
void release_alignment_slivers();

int64_t process_id();
// Changes in a forked child, which has none of its parent's threads. It counts from its first call.
int64_t fork_count();
// Calls `lock` before each fork, and `unlock` after it in both processes, so that no child inherits a held lock.
void lock_across_forks(void (*lock)(), void (*unlock)());

// A shared library that is opened at run time, so that Weft builds and runs where it is absent. It stays loaded.
class Library {
 public:
  // Opens the first of these that it can, or raises Unsupported with the reason.
  explicit Library(std::span<const char* const> names);

  static bool is_loaded(const char* name);

  // Raises Unsupported if neither the library nor those that it needs have the symbol.
  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(find(symbol));
  }

 private:
  void* find(const char* symbol) const;

  void* handle_ = nullptr;
  std::string name_;
};

}  // namespace weft::platform
