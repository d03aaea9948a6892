// The counter-based generator: Threefry-2x32 with 20 rounds (Salmon et al., 2011). A value depends only on the seed,
// the stream and the element's logical index, so never on layout, fusion or threads.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace weft {

inline constexpr std::array<int, 8> kThreefryRotations{13, 15, 26, 6, 17, 29, 16, 24};
inline constexpr uint32_t kThreefryParity = 0x1BD11BDA;

constexpr std::array<uint32_t, 3> threefry_keys(uint64_t key) {
  const auto low = static_cast<uint32_t>(key);
  const auto high = static_cast<uint32_t>(key >> 32);
  return {low, high, low ^ high ^ kThreefryParity};
}

constexpr uint64_t threefry(uint64_t key, uint64_t counter) {
  const std::array<uint32_t, 3> keys = threefry_keys(key);
  uint32_t a = static_cast<uint32_t>(counter) + keys[0];
  uint32_t b = static_cast<uint32_t>(counter >> 32) + keys[1];
  for (uint32_t group = 1; group <= 5; ++group) {
    for (uint32_t round = 0; round < 4; ++round) {
      a += b;
      b = std::rotl(b, kThreefryRotations[(group - 1) % 2 * 4 + round]) ^ a;
    }
    a += keys[group % 3];
    b += keys[(group + 1) % 3] + group;
  }
  return a | static_cast<uint64_t>(b) << 32;
}

constexpr uint64_t stream_key(uint64_t seed, int64_t stream) { return threefry(seed, static_cast<uint64_t>(stream)); }

// In [0, 1), with 24 random bits.
constexpr float uniform(uint64_t key, int64_t index) {
  return static_cast<float>(static_cast<uint32_t>(threefry(key, static_cast<uint64_t>(index))) >> 8) * 0x1p-24F;
}

}  // namespace weft
