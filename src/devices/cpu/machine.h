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

// For tests, before anything is planned: blocking follows these sizes, and results must not.
void assume_cache_sizes(const CacheSizes& sizes);

}  // namespace weft::cpu
