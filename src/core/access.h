#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/layout.h"

namespace weft {

struct Run {
  int64_t size;
  int64_t stride;

  bool operator==(const Run&) const = default;
};

// One logical axis as nested runs, outermost first. Runs that could be one are joined and none has size 1, so an axis
// of size 1 has no runs.
using Axis = std::vector<Run>;

int64_t axis_size(const Axis& axis);
// Adds `run` as the innermost, keeping the form above.
void append_run(Axis& axis, Run run);
// The offset of one position along an axis.
int64_t axis_offset(const Axis& axis, int64_t index);

// Position i of a view reads position start[d] + sum over j of i[j] * steps[j][d] on axis d of its source. This is
// permute, slice, expand, flip, diagonal and unfold in one.
struct AffineMap {
  Dims start;
  std::vector<Dims> steps;

  bool operator==(const AffineMap&) const = default;
};

// The lowest and highest position that a view reaches on each axis of its source.
class ViewBounds {
 public:
  ViewBounds(const AffineMap& map, const Dims& sizes);

  // Grows to hold `other`, unless the two meet.
  bool join(const ViewBounds& other);

 private:
  Dims low_, high_;
};

// Where each element of a logical tensor lies. It is a layout whose axes may have several strides, which lets a reshape
// join axes that are apart in memory without moving them.
struct Access {
  std::vector<Axis> axes;
  int64_t offset = 0;

  static Access of(const Layout& layout);

  Dims sizes() const;
  // Whether each axis has one stride.
  bool is_simple() const;
  // Needs is_simple(). Axes of size 1 get stride 0, and `offset` is left out.
  Layout layout() const;
  // Axes [first, last) joined into one.
  Axis joined(size_t first, size_t last) const;

  // These give nothing when runs cannot express the result.
  std::optional<Access> reshaped(const Dims& sizes) const;
  std::optional<Access> viewed(const AffineMap& map, const Dims& sizes) const;

  bool operator==(const Access&) const = default;
};

std::string to_text(const Access& access);

}  // namespace weft
