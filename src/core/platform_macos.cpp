// The platform on macOS. It has been cross-compiled, and has never run.
#include <malloc/malloc.h>
#include <sys/mman.h>
#include <sys/sysctl.h>

#include <algorithm>

#include "core/platform.h"

namespace weft::platform {
namespace {

// 0 if the system has no such number. Some have 32 bits, which fill the low half.
int64_t system_number(const char* name) {
  int64_t value = 0;
  size_t bytes = sizeof(value);
  return sysctlbyname(name, &value, &bytes, nullptr, 0) == 0 ? value : 0;
}

}  // namespace

std::optional<int> cpu_quota(const std::filesystem::path& /*root*/) { return std::nullopt; }

// Level 0 is the performance cores. A step would wait for its share on an efficiency core.
int usable_cores() { return static_cast<int>(std::max<int64_t>(system_number("hw.perflevel0.physicalcpu"), 1)); }

// A cluster's cores share their second level, which on Apple silicon is also the last that they have.
int64_t cache_bytes(int level) {
  if (level == 1) return system_number("hw.perflevel0.l1dcachesize");
  const int64_t cluster = system_number("hw.perflevel0.l2cachesize");
  if (level == 2) return cluster / std::max<int64_t>(system_number("hw.perflevel0.cpusperl2"), 1);
  return std::max(cluster, system_number("hw.perflevel0.l3cachesize"));
}

#ifdef __aarch64__
ArmFeatures arm_features() {
  return {system_number("hw.optional.arm.FEAT_DotProd") != 0, system_number("hw.optional.arm.FEAT_I8MM") != 0,
          system_number("hw.optional.arm.FEAT_BF16") != 0};
}
#endif

void prefer_huge_pages(void* /*first*/, int64_t /*bytes*/) {}

// MADV_DONTNEED frees nothing here. New pages mapped over the old ones do.
void drop_pages(void* first, int64_t bytes) {
  const std::span<char> pages = whole_huge_pages(first, bytes);
  if (pages.empty()) return;
  mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

// A file's clean pages do not count towards a process's footprint.
void drop_file_pages(const void* /*first*/, int64_t /*bytes*/) {}

bool is_overcommit_strict() { return false; }

void trim_malloc() { malloc_zone_pressure_relief(nullptr, 0); }

void release_alignment_slivers() {}

}  // namespace weft::platform
