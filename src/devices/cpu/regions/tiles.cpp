#include "devices/cpu/regions/tiles.h"

#include <algorithm>

namespace weft::cpu {

TileWalker::TileWalker(const Schedule& schedule, const Region& region) : tiling_(region.tiling) {
  const auto row_elements = [](const Operand& image) { return extent(image, 1) * extent(image, kWidthAxis); };
  const auto find_local = [&](BufferId buffer) { return std::ranges::find(locals_, buffer, &Local::buffer); };
  for (const size_t index : region.steps) {
    const Step& step = schedule.steps[index];
    const Operand* const result =
        !step.call ? nullptr : &operand_in(*step.call, role_of(*step.call, 0) == Role::X ? Role::Y : Role::X);
    Stage stage{element_count(result != nullptr ? result->access.sizes() : step.loop.value().sizes) / tiling_.slices};
    if (step.call && tiling_.has_halos()) {
      stage.row_elements = row_elements(*result);
      stage.height = height_axis(*step.call);
      for (size_t i = 0; i < step.call->inputs.size(); ++i) {
        const Operand& image = step.call->inputs[i];
        const auto local = find_local(image.buffer);
        if (local != locals_.end())
          stage.sources.push_back({local->writer, role_of(*step.call, i), row_elements(image)});
      }
    }
    for (const BufferId id : step.use().writes) {
      if (std::ranges::count(region.local_buffers, id) == 0 || find_local(id) != locals_.end()) continue;
      const Buffer& buffer = schedule.buffers[id];
      locals_.push_back({id, size_of(buffer.dtype), buffer.bytes / tiling_.slices, stages_.size()});
      stage.is_local = true;
    }
    stages_.push_back(std::move(stage));
  }
}

Range TileWalker::window(const Local& local, const Tile& tile) const {
  const Range units = tiling_.has_halos() ? tile.pieces[local.writer].held : tile.slices;
  const int64_t bytes = tiling_.has_halos() ? local.element_bytes : local.slice_bytes;
  return {units.begin * bytes, units.end * bytes};
}

bool TileWalker::advance(Tile& tile, int64_t end) const {
  const int64_t first = tile.positions.end;
  if (first >= end) return false;
  // The rest of the task, or of the image, is cut evenly.
  const int64_t rest = (tiling_.has_halos() ? std::min(end, round_up(first + 1, tiling_.height)) : end) - first;
  tile.positions = {first, first + ceil_div(rest, ceil_div(rest, tiling_.tile))};
  tile.slices = {first / tiling_.height, ceil_div(tile.positions.end, tiling_.height)};
  if (tiling_.has_halos()) {
    place_rows(tile);
    return true;
  }
  for (size_t i = 0; i < stages_.size(); ++i) {
    tile.pieces[i].elements = {tile.slices.begin * stages_[i].slice_elements,
                               tile.slices.end * stages_[i].slice_elements};
  }
  return true;
}

// From the last stage back, each makes what the later ones read and the last tile did not leave. Until a local stage
// is reached, its `elements` collect what they read.
void TileWalker::place_rows(Tile& tile) const {
  const int64_t slice = tile.slices.begin;
  for (Piece& piece : tile.pieces) piece.elements = {};
  for (size_t i = stages_.size(); i-- > 0;) {
    const Stage& stage = stages_[i];
    Piece& piece = tile.pieces[i];
    const int64_t origin = slice * stage.slice_elements;
    const int64_t unit = stage.row_elements;
    if (!stage.is_local) {
      const SlidingAxis& axis = stage.height.value();
      // Cut at multiples of the stride, a gradient's launches have few shapes.
      const auto rows_at = [&](int64_t position) {
        return share(axis.targets, tiling_.height, position % tiling_.height, axis.backward ? axis.stride : 1);
      };
      piece.elements = {origin + rows_at(tile.positions.begin).begin * unit,
                        origin + rows_at(tile.positions.end - 1).end * unit};
    } else if (piece.elements.size() > 0) {
      const Range wanted{piece.elements.begin / unit * unit, round_up(piece.elements.end, unit)};
      const bool slides = wanted.begin >= piece.held.begin;
      piece.elements = {slides ? std::clamp(piece.held.end, wanted.begin, wanted.end) : wanted.begin, wanted.end};
      piece.held = wanted;
    }
    if (!stage.height || piece.elements.size() == 0) continue;
    piece.rows =
        ConvRows::of(*stage.height, {(piece.elements.begin - origin) / unit, (piece.elements.end - origin) / unit});
    for (const auto& [writer, role, row_elements] : stage.sources) {
      const int64_t image = slice * stages_[writer].slice_elements;
      const Range read{image + piece.rows.of(role).begin * row_elements,
                       image + piece.rows.of(role).end * row_elements};
      Range& all = tile.pieces[writer].elements;
      all = all.size() == 0 ? read : Range{std::min(all.begin, read.begin), std::max(all.end, read.end)};
    }
  }
}

bool TileWalker::can_launch() const {
  bool all_can = true;
  for_each_shape([&](const Tile& tile) {
    for (size_t i = 0; i < stages_.size(); ++i) {
      const auto& [x, y, padding] = tile.pieces[i].rows;
      all_can &=
          !stages_[i].height || tile.pieces[i].elements.size() == 0 || (x.size() > 0 && y.size() > 0 && padding >= 0);
    }
  });
  return all_can;
}

}  // namespace weft::cpu
