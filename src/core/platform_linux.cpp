// The platform on Linux.
#include <fcntl.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <vector>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "core/error.h"
#include "core/layout.h"
#include "core/platform.h"

namespace weft::platform {
namespace {

namespace fs = std::filesystem;

// Version 2 has "QUOTA PERIOD" in one file, and version 1 a file for each. No limit reads as "max" or -1.
std::optional<int> quota_in(const fs::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream(group / "cpu.max") >> quota >> period;
  std::ifstream(group / "cpu.cfs_quota_us") >> quota;
  std::ifstream(group / "cpu.cfs_period_us") >> period;
  return quota > 0 && period > 0 ? std::optional<int>(ceil_div(quota, period)) : std::nullopt;
}

void advise_huge_pages(void* first, int64_t bytes, int advice) {
  const std::span<char> pages = whole_huge_pages(first, bytes);
  if (!pages.empty()) madvise(pages.data(), pages.size(), advice);
}

}  // namespace

// Each line of the list is "NUMBER:CONTROLLERS:PATH". A group is bound by its ancestors too, and a container often sees
// its own group as the top one.
std::optional<int> cpu_quota(const fs::path& root) {
  std::optional<int> least;
  std::ifstream list(root / "proc/self/cgroup");
  for (std::string number, controllers, path;
       getline(list, number, ':') && getline(list, controllers, ':') && getline(list, path);) {
    if (!controllers.empty() && text(",", controllers, ",").find(",cpu,") == std::string::npos) continue;
    const fs::path top = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      if (const std::optional<int> quota = quota_in(top / group)) least = std::min(*quota, least.value_or(*quota));
      if (group.empty()) break;
    }
  }
  return least;
}

int usable_cores() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  return std::min(cores, cpu_quota().value_or(cores));
}

int64_t cache_bytes([[maybe_unused]] int level) {
#ifdef _SC_LEVEL1_DCACHE_SIZE
  constexpr std::array kNames{_SC_LEVEL1_DCACHE_SIZE, _SC_LEVEL2_CACHE_SIZE, _SC_LEVEL3_CACHE_SIZE};
  return std::max<int64_t>(sysconf(kNames.at(level - 1)), 0);
#else
  return 0;
#endif
}

#ifdef __aarch64__
ArmFeatures arm_features() {
  return {(getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0, (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0,
          (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0};
}
#endif

void prefer_huge_pages(void* first, int64_t bytes) { advise_huge_pages(first, bytes, MADV_HUGEPAGE); }

void drop_pages(void* first, int64_t bytes) { advise_huge_pages(first, bytes, MADV_DONTNEED); }

void drop_file_pages(const void* first, int64_t bytes) {
  constexpr uint64_t kIsFilePage = uint64_t{1} << 61;
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(first) + page - 1) / page;
  const uintptr_t end = std::max(begin, (reinterpret_cast<uintptr_t>(first) + bytes) / page);
  std::vector<uint64_t> entries(end - begin);
  const int map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (map < 0) return;
  const ssize_t got =
      pread(map, entries.data(), entries.size() * sizeof(uint64_t), static_cast<off_t>(begin * sizeof(uint64_t)));
  close(map);
  const auto is_file_page = [](uint64_t entry) { return (entry & kIsFilePage) != 0; };
  char* const start = const_cast<char*>(static_cast<const char*>(first)) + (-reinterpret_cast<uintptr_t>(first) % page);
  if (got > 0 && std::ranges::all_of(entries, is_file_page)) madvise(start, entries.size() * page, MADV_DONTNEED);
}

bool is_overcommit_strict() { return std::ifstream("/proc/sys/vm/overcommit_memory").get() == '2'; }

void trim_malloc() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

// glibc trims an aligned block at both ends. While the slivers wait in the thread's cache they cannot merge with it,
// and alone it is too short to be aligned again. So they are taken out, and given back once other blocks fill that
// cache.
void release_alignment_slivers() {
#ifdef __GLIBC__
  constexpr int kCachedBlocks = 7;
  for (size_t bytes = 24; bytes < 112; bytes += 16) {
    void* volatile blocks[2 * kCachedBlocks];
    for (auto& block : blocks) block = malloc(bytes);
    for (int i = 2 * kCachedBlocks; i-- > 0;) free(blocks[i]);
  }
#endif
}

}  // namespace weft::platform
