#pragma once

#include <algorithm>
#include <cstdint>

namespace weft::cpu {

// Data cache sizes in bytes: the first two levels for one core, and the last level.
struct CacheSizes {
  int64_t l1;
  int64_t l2;
  int64_t l3;

  // What so many threads' caches hold together. Many cores have several L3s, and the system names only one.
  int64_t shared_by(int threads) const { return std::max(l3, threads * l2); }
};

const CacheSizes& cache_sizes();

// Instructions that only some of a vector target's processors have.
enum class Extension : uint8_t { None, Avx512Vnni, Avx512Bf16, AvxVnni, DotProduct, Int8MatMul, ArmBf16 };

bool has_extension(Extension extension);

// For tests, before anything is planned: blocking follows these sizes, and results must not.
void assume_cache_sizes(const CacheSizes& sizes);

}  // namespace weft::cpu
