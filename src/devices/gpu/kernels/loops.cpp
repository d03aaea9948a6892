// Loops without reductions.
#include <algorithm>
#include <utility>

#include "devices/gpu/kernels/loop_body.h"
#include "devices/gpu/kernels/rows.h"
#include "devices/gpu/kernels/vector_loop.h"

namespace weft::gpu {
namespace {

constexpr int64_t kLeastToTile = 65536;

// Moves `size` positions of an axis into a new, innermost one.
void split_off(Loop& loop, size_t axis, int64_t size) {
  loop.sizes[axis] /= size;
  loop.sizes.push_back(size);
  for (Place* place : loop.places()) {
    place->strides.push_back(place->strides[axis]);
    place->strides[axis] *= size;
  }
}

// If an operand lies across the innermost axis, gives each group a square, so that both use whole cache lines.
void tile_transposes(Loop& loop, int64_t side) {
  if (element_count(loop.sizes) < kLeastToTile) return;
  const size_t innermost = loop.sizes.size() - 1;
  for (const Place* place : loop.places()) {
    const size_t across = axes_by_stride(place->strides).back();
    if (place->buffer == kNoBuffer || !place->is_full() || across == innermost) continue;
    if (loop.sizes[across] % side != 0 || loop.sizes[innermost] % side != 0) continue;
    split_off(loop, across, side);
    split_off(loop, innermost, side);
    return;
  }
}

}  // namespace

void add_loop(StepCode& step, Loop loop, const PartialSums& result) {
  if (find_reduction(loop) != nullptr) return add_rows(step, Rows(std::move(loop)), result);
  regroup(loop, {memory_order(loop)});
  tile_transposes(loop, step.target.side());
  Writer w(step);
  const int64_t positions = positions_per_thread(step.target, loop);
  if (const int64_t width = positions > 1 ? vector_width(step, loop, std::ssize(loop.sizes) - 1) : 1; width > 1) {
    write_vector_loop(w, loop, width);
    return w.finish("vector map");
  }
  w.name("count", element_count(loop.sizes));
  w.groups(ceil_div(element_count(loop.sizes), positions * step.target.group_size()));
  w.add("const I start = GROUP * GROUP_SIZE * $0 + THREAD;\nif (start >= count) return;", {positions});
  write_positions(w, loop, result, {}, "GROUP_SIZE", "count");
  w.finish("map");
}

void add_last_loop(StepCode& step, Loop loop, const PartialSums& result) {
  if (find_reduction(loop) == nullptr) return add_loop(step, std::move(loop), result);
  write_last_reduction(step);
  step.last_reduction = {std::move(loop), result};
}

void write_last_reduction(StepCode& step) {
  if (auto last = std::exchange(step.last_reduction, {})) add_loop(step, std::move(last->loop), last->result);
}

}  // namespace weft::gpu
