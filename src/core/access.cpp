#include "core/access.h"

#include <algorithm>

#include "core/error.h"

namespace weft {
namespace {

// The positions start, start + step, ... of an axis with several runs, less the offset of the first.
std::optional<Axis> sliced(const Axis& axis, int64_t start, int64_t step, int64_t size) {
  const int64_t last = start + (size - 1) * step;
  int64_t block = 1;
  for (size_t r = axis.size(); r-- > 0;) {
    const int64_t span = block * axis[r].size;
    if (start / span == last / span) {  // the slice moves only this run and those inside it
      if (step % block == 0) return Axis{{size, step / block * axis[r].stride}};
      if (step != 1 || start % block != 0 || size % block != 0) return std::nullopt;
      Axis result;
      append_run(result, {size / block, axis[r].stride});
      for (size_t inner = r + 1; inner < axis.size(); ++inner) append_run(result, axis[inner]);
      return result;
    }
    block = span;
  }
  return std::nullopt;
}

}  // namespace

int64_t axis_size(const Axis& axis) {
  int64_t size = 1;
  for (const Run& run : axis) size *= run.size;
  return size;
}

void append_run(Axis& axis, Run run) {
  if (run.size == 1) return;
  if (!axis.empty() && axis.back().stride == run.size * run.stride) {
    axis.back() = {axis.back().size * run.size, run.stride};
  } else {
    axis.push_back(run);
  }
}

int64_t axis_offset(const Axis& axis, int64_t index) {
  int64_t offset = 0;
  for (auto run = axis.rbegin(); run != axis.rend(); ++run) {
    offset += index % run->size * run->stride;
    index /= run->size;
  }
  return offset;
}

Access Access::of(const Layout& layout) {
  Access access{std::vector<Axis>(layout.sizes.size())};
  for (size_t d = 0; d < layout.sizes.size(); ++d) append_run(access.axes[d], {layout.sizes[d], layout.strides[d]});
  return access;
}

Dims Access::sizes() const {
  Dims result;
  for (const Axis& axis : axes) result.push_back(axis_size(axis));
  return result;
}

bool Access::is_simple() const {
  return std::ranges::all_of(axes, [](const Axis& axis) { return axis.size() <= 1; });
}

Layout Access::layout() const {
  Layout result{sizes(), {}};
  for (const Axis& axis : axes) result.strides.push_back(axis.empty() ? 0 : axis.back().stride);
  return result;
}

Axis Access::joined(size_t first, size_t last) const {
  Axis result;
  for (size_t d = first; d < last; ++d) {
    for (const Run& run : axes[d]) append_run(result, run);
  }
  return result;
}

std::optional<Access> Access::reshaped(const Dims& sizes) const {
  if (element_count(sizes) == 0) return of(Layout::contiguous(sizes));
  Axis runs = joined(0, axes.size());
  Access result{std::vector<Axis>(sizes.size()), offset};
  size_t next = 0;
  for (size_t d = 0; d < sizes.size(); ++d) {
    for (int64_t wanted = sizes[d]; wanted > 1;) {
      Run& run = runs[next];
      if (wanted % run.size == 0) {
        append_run(result.axes[d], run);
        wanted /= run.size;
        ++next;
      } else if (run.size % wanted == 0) {
        run.size /= wanted;
        append_run(result.axes[d], {wanted, run.size * run.stride});
        wanted = 1;
      } else {
        return std::nullopt;
      }
    }
  }
  return result;
}

std::optional<Access> Access::viewed(const AffineMap& map, const Dims& sizes) const {
  if (element_count(sizes) == 0) return of(Layout::contiguous(sizes));
  Access result{std::vector<Axis>(sizes.size()), offset};
  for (size_t d = 0; d < axes.size(); ++d) result.offset += axis_offset(axes[d], map.start[d]);
  std::vector<bool> walked(axes.size());
  for (size_t j = 0; j < sizes.size(); ++j) {
    if (sizes[j] == 1) continue;
    const Dims& steps = map.steps[j];
    const bool walks_one_axis = std::ranges::count(steps, 0) + 1 == std::ssize(steps);
    Axis axis{{sizes[j], 0}};
    for (size_t d = 0; d < axes.size(); ++d) {
      if (steps[d] == 0 || axes[d].empty()) continue;
      if (axes[d].size() == 1) {
        axis[0].stride += steps[d] * axes[d][0].stride;
        continue;
      }
      const std::optional<Axis> slice = sliced(axes[d], map.start[d], steps[d], sizes[j]);
      if (!slice || !walks_one_axis || walked[d]) return std::nullopt;
      walked[d] = true;
      axis = *slice;
    }
    result.axes[j] = axis;
  }
  return result;
}

std::string to_text(const Access& access) {
  std::string line = std::to_string(access.offset);
  for (const Axis& axis : access.axes) {
    line += " |";
    for (const Run& run : axis) line += text(" ", run.size, ":", run.stride);
  }
  return line;
}

ViewBounds::ViewBounds(const AffineMap& map, const Dims& sizes) : low_(map.start), high_(low_) {
  for (size_t j = 0; j < sizes.size(); ++j) {
    for (size_t d = 0; d < low_.size(); ++d) {
      const int64_t move = (sizes[j] - 1) * map.steps[j][d];
      (move < 0 ? low_ : high_)[d] += move;
    }
  }
}

bool ViewBounds::join(const ViewBounds& other) {
  bool apart = false;
  for (size_t d = 0; d < low_.size(); ++d) apart |= other.high_[d] < low_[d] || other.low_[d] > high_[d];
  for (size_t d = 0; apart && d < low_.size(); ++d) {
    low_[d] = std::min(low_[d], other.low_[d]);
    high_[d] = std::max(high_[d], other.high_[d]);
  }
  return apart;
}

}  // namespace weft
