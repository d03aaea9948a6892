#include "devices/cpu/machine.h"

#include <algorithm>
#include <array>

#include "core/platform.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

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

bool has_extension(Extension extension) {
#ifdef __x86_64__
  // The target's own check has shown that the system saves the registers.
  const auto has_bit = [](int subleaf, size_t word, int bit) {
    std::array<unsigned, 4> words{};
    __get_cpuid_count(7, subleaf, words.data(), &words[1], &words[2], &words[3]);
    return (words[word] >> bit & 1) != 0;
  };
  if (extension == Extension::Avx512Vnni) return has_bit(0, 2, 11);
  if (extension == Extension::Avx512Bf16) return has_bit(1, 0, 5);
  if (extension == Extension::AvxVnni) return has_bit(1, 0, 4);
#else
  if (extension == Extension::DotProduct) return platform::arm_features().dot_product;
  if (extension == Extension::Int8MatMul) return platform::arm_features().int8_matmul;
  if (extension == Extension::ArmBf16) return platform::arm_features().bfloat16;
#endif
  return extension == Extension::None;
}

void assume_cache_sizes(const CacheSizes& sizes) { known_sizes() = sizes; }

}  // namespace weft::cpu
