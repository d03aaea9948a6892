// Which elements a strided access touches, worked out from its strides alone.
#pragma once

#include "core/access.h"

namespace weft {

// The offsets `offset` + sum of i * stride, for each i below each run's size, outermost run first.
class Footprint {
 public:
  explicit Footprint(const Access& access);
  Footprint(int64_t offset, const Dims& sizes, const Dims& strides);

  bool is_empty() const { return is_empty_; }
  int64_t lowest() const { return lowest_; }
  int64_t highest() const { return highest_; }
  bool lies_within(int64_t first, int64_t last) const { return is_empty_ || (lowest_ >= first && highest_ <= last); }

  // What a reduction writes: each offset once, however often a zero stride repeats it.
  Footprint without_repeats() const;

  // The most equal slices, in the order of the runs, of which the k-th stays in the k-th slice of so many elements. It
  // holds for any divisor too.
  int64_t slices_of(int64_t elements) const;

  // The polynomial "sum of x^(offset - origin)" at a fixed x, modulo 2^61 - 1. Accesses touch the same offsets as often
  // only if their polynomials add up alike, and two that differ agree at fewer than one x in 2^61 / elements.
  uint64_t fingerprint(int64_t origin) const;

 private:
  explicit Footprint(int64_t offset) : lowest_(offset), highest_(offset) {}
  void add(Run run);

  int64_t lowest_;
  int64_t highest_;
  bool is_empty_ = false;
  Axis runs_;
};

// Follows the writes to one tensor. It is whole after one write of all of it, or after several that tile it.
class WriteCover {
 public:
  explicit WriteCover(const Footprint& tensor);

  // Raises if `write` hides an earlier write of a part, which nothing can have read.
  void add(const Footprint& write);
  bool is_whole() const { return is_whole_; }

 private:
  int64_t origin_;
  uint64_t wanted_;
  uint64_t written_ = 0;
  bool is_whole_;
  bool has_parts_ = false;
};

}  // namespace weft
