#include "devices/cpu/loops/space.h"

#include <algorithm>
#include <utility>

namespace weft::cpu {
namespace {

int64_t size_along(const Loop& loop, const Dims& order) {
  int64_t size = 1;
  for (const int64_t d : order) size *= loop.sizes[d];
  return size;
}

// Reorders the axes, and joins those that every operand steps through as one.
LoopSpace arranged(Loop loop, const Dims& row_order, const Dims& column_order) {
  LoopSpace space{{}, 0, size_along(loop, row_order), size_along(loop, column_order)};
  const std::vector<Axis> row_axes = axes_along(loop, row_order);
  const std::vector<Axis> column_axes = axes_along(loop, column_order);
  clear_axes(loop);
  const auto append = [&](const std::vector<Axis>& axes, int64_t size) {
    append_axes(loop, axes, size);
    if (size > 1) return;
    loop.sizes.push_back(1);
    for (Place* place : loop.places()) place->strides.push_back(0);
  };
  append(row_axes, space.rows);
  space.row_axes = loop.sizes.size();
  append(column_axes, space.columns);
  space.loop = std::move(loop);
  return space;
}

// The operands that the loop streams through memory, most telling first.
std::vector<const Place*> streamed_places(const Loop& loop) {
  std::vector<const Place*> places;
  for (const Store& store : loop.stores) {
    if (!store.reduction) places.push_back(&store.place);
  }
  for (const Instruction& load : loop.body) {
    if (load.kind == Instruction::Kind::Load && load.place.is_full()) places.push_back(&load.place);
  }
  return places;
}

// Such as an image's left border: rows of a few elements, far apart in every operand. Its length is the better vector.
bool is_thin_strip(const Loop& loop) {
  const size_t last = loop.sizes.size() - 1;
  if (last == 0 || loop.sizes[last] > 4 || loop.sizes[last - 1] < 32 || first_reduction(loop) != nullptr) return false;
  return std::ranges::all_of(streamed_places(loop),
                             [&](const Place* place) { return std::abs(place->strides[last - 1]) >= 16; });
}

// A tile lies within the last row axis and the columns. If those are both short, a longer axis takes the first's place.
void lengthen_tiles(const Loop& loop, Dims& rows, int64_t columns) {
  constexpr int64_t kFewElements = 64;
  if (rows.empty() || loop.sizes[rows.back()] * columns >= kFewElements || first_reduction(loop) != nullptr) return;
  const auto longer =
      std::find_if(rows.rbegin(), rows.rend(), [&](int64_t d) { return loop.sizes[d] * columns >= 4 * kFewElements; });
  if (longer != rows.rend()) std::rotate(rows.rbegin(), longer, longer + 1);
}

const Place& result_position(const Loop& epilogue) {
  return std::ranges::find(epilogue.body, Instruction::Kind::Result, &Instruction::kind)->place;
}

bool is_row_stride(int64_t stride, const ResultShape& shape) {
  return stride >= shape.row_stride() && stride < shape.batch_stride();
}

}  // namespace

const Store* first_reduction(const Loop& loop) {
  const auto found = std::ranges::find_if(loop.stores, [](const Store& store) { return store.reduction.has_value(); });
  return found != loop.stores.end() ? &*found : nullptr;
}

bool loads_from(const Loop& loop, BufferId buffer) {
  return std::ranges::any_of(loop.body, [&](const Instruction& load) { return load.place.buffer == buffer; });
}

std::optional<int64_t> LoopSpace::stride_of_rows(const Place& place) const {
  Axis down;
  Axis across;
  for (size_t d = 0; d < loop.sizes.size(); ++d) {
    append_run(d < row_axes ? down : across, {loop.sizes[d], place.strides[d]});
  }
  if (down.size() > 1 || (!across.empty() && across != Axis{{columns, 1}})) return std::nullopt;
  return down.empty() ? 0 : down[0].stride;
}

LoopSpace LoopSpace::for_loop(Loop loop) {
  if (loop.sizes.empty()) return arranged(std::move(loop), {}, {});

  // Follow the operand whose innermost axis most others share.
  const std::vector<const Place*> places = streamed_places(loop);
  Dims innermost;
  for (const Place* place : places) innermost.push_back(axes_by_stride(place->strides).back());
  const auto leader =
      std::ranges::max_element(innermost, {}, [&](int64_t d) { return std::ranges::count(innermost, d); });
  const Dims order =
      places.empty() ? identity_order(loop.sizes.size()) : axes_by_stride(places[leader - innermost.begin()]->strides);
  const std::vector<Axis> joined = axes_along(loop, order);
  const int64_t size = element_count(loop.sizes);
  clear_axes(loop);
  append_axes(loop, joined, size);

  Dims rows = identity_order(loop.sizes.size() - 1);
  Dims columns{std::ssize(rows)};
  if (is_thin_strip(loop)) std::swap(rows.back(), columns[0]);
  // An operand that lies across the columns is transposed tile by tile, for which the rows must run along its memory.
  for (const Place* place : streamed_places(loop)) {
    std::stable_partition(rows.begin(), rows.end(), [&](int64_t d) { return std::abs(place->strides[d]) != 1; });
  }
  lengthen_tiles(loop, rows, loop.sizes[columns[0]]);
  // Threads can then take whole outputs.
  if (const Store* reduction = first_reduction(loop)) {
    std::stable_partition(rows.begin(), rows.end(), [&](int64_t d) { return reduction->place.strides[d] != 0; });
  }
  return arranged(std::move(loop), rows, columns);
}

LoopSpace LoopSpace::for_epilogue(Loop loop, const ResultShape& shape, bool transposed) {
  const Place position = result_position(loop);
  Dims batch_and_rows;
  Dims columns;
  Dims transposed_rows;
  for (const int64_t d : axes_by_stride(position.strides)) {
    if (position.strides[d] < shape.row_stride()) {
      (transposed ? transposed_rows : columns).push_back(d);
    } else {
      (transposed && is_row_stride(position.strides[d], shape) ? columns : batch_and_rows).push_back(d);
    }
  }
  batch_and_rows.insert(batch_and_rows.end(), transposed_rows.begin(), transposed_rows.end());
  // The kernel says where the result is, so its position no longer keeps axes apart.
  for (Instruction& instruction : loop.body) {
    if (instruction.kind == Instruction::Kind::Result) instruction.place.strides = Dims(loop.sizes.size());
  }
  return arranged(std::move(loop), batch_and_rows, columns);
}

bool stores_transpose(const Loop& epilogue, const ResultShape& shape) {
  const auto store = std::ranges::find_if(epilogue.stores, [](const Store& candidate) { return !candidate.reduction; });
  if (store == epilogue.stores.end() || shape.columns == 1 || shape.rows == 1) return false;
  return is_row_stride(result_position(epilogue).strides[axes_by_stride(store->place.strides).back()], shape);
}

}  // namespace weft::cpu
