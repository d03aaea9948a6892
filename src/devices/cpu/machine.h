#pragma once

#include <cstdint>

namespace weft::cpu {

// Data cache sizes in bytes: the first two levels for one core, and the last level.
struct CacheSizes {
  int64_t l1;
  int64_t l2;
  int64_t l3;
};

const CacheSizes& cache_sizes();

}  // namespace weft::cpu
