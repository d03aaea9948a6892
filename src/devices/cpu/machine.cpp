#include "devices/cpu/machine.h"

#include <unistd.h>

#include <algorithm>

namespace weft::cpu {
namespace {

CacheSizes ask_system() {
  CacheSizes found{int64_t{32} << 10, int64_t{512} << 10, int64_t{8} << 20};  // for systems that do not say
#ifdef _SC_LEVEL1_DCACHE_SIZE
  const auto ask = [](int name, int64_t& size, int64_t most) {
    if (const int64_t answer = sysconf(name); answer > 0) size = std::min(answer, most);
  };
  ask(_SC_LEVEL1_DCACHE_SIZE, found.l1, int64_t{128} << 10);
  ask(_SC_LEVEL2_CACHE_SIZE, found.l2, int64_t{2} << 20);
  ask(_SC_LEVEL3_CACHE_SIZE, found.l3, int64_t{32} << 20);
#endif
  return found;
}

CacheSizes& known_sizes() {
  static CacheSizes sizes = ask_system();
  return sizes;
}

}  // namespace

const CacheSizes& cache_sizes() { return known_sizes(); }

void assume_cache_sizes(const CacheSizes& sizes) { known_sizes() = sizes; }

}  // namespace weft::cpu
