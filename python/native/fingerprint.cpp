#include "fingerprint.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace weft::python {
namespace {

// A weight that has been packed is not in cache, so each run costs a miss or two, on every call.
constexpr int64_t kSampledRuns = 4;
constexpr int64_t kRunBytes = 64;

}  // namespace

uint64_t fingerprint(const dlpack::View& view) {
  int64_t last = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.sizes[axis] == 0) return 0;
    last += (view.sizes[axis] - 1) * view.strides[axis];
  }
  if (view.data == nullptr) return 0;
  const char* const data = static_cast<const char*>(view.data) + view.byte_offset;
  const int64_t bytes = (last + 1) * view.dtype.bits * view.dtype.lanes / 8;

  // All are copied before any is hashed, so that the misses overlap.
  std::array<uint64_t, kSampledRuns * kRunBytes / sizeof(uint64_t)> words{};
  if (bytes <= kSampledRuns * kRunBytes) {
    std::memcpy(words.data(), data, bytes);
  } else {
    for (int64_t run = 0; run < kSampledRuns; ++run) {
      const int64_t place = (bytes - kRunBytes) * run / (kSampledRuns - 1);
      const int64_t start = run + 1 < kSampledRuns ? place / kRunBytes * kRunBytes : place;
      std::memcpy(reinterpret_cast<char*>(words.data()) + run * kRunBytes, data + start, kRunBytes);
    }
  }
  // The rotation brings high bits down, or flips of two signs would cancel.
  const auto mixed = [](uint64_t hash, uint64_t word) { return std::rotl((hash ^ word) * 0x9e3779b97f4a7c15, 29); };
  std::array<uint64_t, 4> lanes{};
  for (size_t i = 0; i < words.size(); ++i) lanes[i % lanes.size()] = mixed(lanes[i % lanes.size()], words[i]);
  uint64_t hash = 0;
  for (const uint64_t lane : lanes) hash = mixed(mixed(hash, lane), 0);
  return hash;
}

}  // namespace weft::python
