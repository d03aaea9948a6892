#include "devices/cpu/machine.h"

#include <algorithm>

#include "core/platform.h"

namespace weft::cpu {
namespace {

CacheSizes ask_system() {
  const auto ask = [](int level, int64_t usual_kb, int64_t most_kb) {
    const int64_t bytes = platform::cache_bytes(level);
    return bytes > 0 ? std::min(bytes, most_kb << 10) : usual_kb << 10;
  };
  return {ask(1, 32, 128), ask(2, 512, 2048), ask(3, 8192, 32768)};
}

CacheSizes& known_sizes() {
  static CacheSizes sizes = ask_system();
  return sizes;
}

}  // namespace

const CacheSizes& cache_sizes() { return known_sizes(); }

void assume_cache_sizes(const CacheSizes& sizes) { known_sizes() = sizes; }

}  // namespace weft::cpu
