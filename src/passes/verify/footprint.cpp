#include "passes/verify/footprint.h"

#include <bit>
#include <cstdlib>

#include "passes/verify/invalid_plan.h"

namespace weft {
namespace {

constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;
constexpr uint64_t kSamplePoint = 0x1b873593cc9e2d51 % kPrime;

uint64_t add_mod(uint64_t a, uint64_t b) { return a + b >= kPrime ? a + b - kPrime : a + b; }

uint64_t multiply_mod(uint64_t a, uint64_t b) {
  const __uint128_t product = static_cast<__uint128_t>(a) * b;
  return add_mod(static_cast<uint64_t>(product) & kPrime, static_cast<uint64_t>(product >> 61));
}

uint64_t power_mod(uint64_t base, uint64_t exponent) {
  uint64_t result = 1;
  for (; exponent > 0; exponent >>= 1, base = multiply_mod(base, base)) {
    if ((exponent & 1) != 0) result = multiply_mod(result, base);
  }
  return result;
}

// 1 + ratio + ... + ratio^(terms - 1), by doubling.
uint64_t geometric_sum_mod(uint64_t ratio, uint64_t terms) {
  uint64_t sum = 0;
  uint64_t next = 1;
  for (uint64_t bit = std::bit_floor(terms); bit > 0; bit >>= 1) {
    sum = add_mod(sum, multiply_mod(sum, next));
    next = multiply_mod(next, next);
    if ((terms & bit) == 0) continue;
    sum = add_mod(sum, next);
    next = multiply_mod(next, ratio);
  }
  return sum;
}

}  // namespace

Footprint::Footprint(const Access& access) : Footprint(access.offset) {
  runs_.reserve(access.axes.size());
  for (const Axis& axis : access.axes) {
    for (const Run& run : axis) add(run);
  }
}

Footprint::Footprint(int64_t offset, const Dims& sizes, const Dims& strides) : Footprint(offset) {
  verify(sizes.size() == strides.size(), "has strides ", strides, " for sizes ", sizes);
  runs_.reserve(sizes.size());
  for (size_t d = 0; d < sizes.size(); ++d) add({sizes[d], strides[d]});
}

void Footprint::add(Run run) {
  is_empty_ = is_empty_ || run.size == 0;
  if (is_empty_) return;
  (run.stride < 0 ? lowest_ : highest_) += (run.size - 1) * run.stride;
  append_run(runs_, run);
}

Footprint Footprint::without_repeats() const {
  Footprint once = *this;
  std::erase_if(once.runs_, [](const Run& run) { return run.stride == 0; });
  return once;
}

int64_t Footprint::slices_of(int64_t elements) const {
  if (runs_.empty() || runs_[0].size * runs_[0].stride != elements) return 1;
  const auto [size, stride] = runs_[0];
  return lowest_ >= 0 && highest_ - (size - 1) * stride < stride ? size : 1;
}

uint64_t Footprint::fingerprint(int64_t origin) const {
  if (is_empty_) return 0;
  uint64_t value = power_mod(kSamplePoint, lowest_ - origin);
  for (const Run& run : runs_) {
    value = multiply_mod(value, geometric_sum_mod(power_mod(kSamplePoint, std::abs(run.stride)), run.size));
  }
  return value;
}

WriteCover::WriteCover(const Footprint& tensor)
    : origin_(tensor.lowest()), wanted_(tensor.fingerprint(origin_)), is_whole_(tensor.is_empty()) {}

void WriteCover::add(const Footprint& write) {
  if (write.is_empty()) return;
  const uint64_t fingerprint = write.fingerprint(origin_);
  verify(fingerprint != wanted_ || !has_parts_, "writes all of a tensor over an earlier write to a part of it");
  has_parts_ = fingerprint != wanted_;
  written_ = add_mod(written_, fingerprint);
  is_whole_ = is_whole_ || written_ == wanted_;
}

}  // namespace weft
