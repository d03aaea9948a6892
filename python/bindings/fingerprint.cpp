#include "fingerprint.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>

namespace weft::python {
namespace {

// A weight that has been packed is not in cache, so each run costs a miss or two, on every call.
constexpr int64_t kSampledRuns = 4;
constexpr int64_t kRunBytes = 64;

std::span<const char> bytes_of(const dlpack::View& view) {
  int64_t last = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.sizes[axis] == 0) return {};
    last += (view.sizes[axis] - 1) * view.strides[axis];
  }
  if (view.data == nullptr) return {};
  const auto size = static_cast<size_t>((last + 1) * view.dtype.bits * view.dtype.lanes / 8);
  return {static_cast<const char*>(view.data) + view.byte_offset, size};
}

int64_t start_of(int64_t run, int64_t bytes) {
  const int64_t place = std::max<int64_t>(bytes - kRunBytes, 0) * run / (kSampledRuns - 1);
  return run + 1 < kSampledRuns ? place / kRunBytes * kRunBytes : place;
}

}  // namespace

void prefetch_samples(const dlpack::View& view) {
  const std::span<const char> bytes = bytes_of(view);
  for (int64_t run = 0; run < kSampledRuns; ++run) __builtin_prefetch(bytes.data() + start_of(run, std::ssize(bytes)));
}

uint64_t fingerprint(const dlpack::View& view) {
  const std::span<const char> bytes = bytes_of(view);
  if (bytes.empty()) return 0;
  std::array<uint64_t, kSampledRuns * kRunBytes / sizeof(uint64_t)> words{};
  if (bytes.size() <= sizeof words) {
    std::memcpy(words.data(), bytes.data(), bytes.size());
  } else {
    for (int64_t run = 0; run < kSampledRuns; ++run) {
      std::memcpy(reinterpret_cast<char*>(words.data()) + run * kRunBytes, &bytes[start_of(run, std::ssize(bytes))],
                  kRunBytes);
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
