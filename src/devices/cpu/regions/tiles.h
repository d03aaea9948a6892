// What each stage of a region does in each tile.
#pragma once

#include <optional>
#include <vector>

#include "devices/cpu/regions/region.h"
#include "devices/cpu/regions/slicing.h"

namespace weft::cpu {

// One stage's work in one tile.
struct Piece {
  Range elements{};  // of its loop or its result, in the order in which it makes them
  ConvRows rows{};   // of a convolution, with halos
  // With halos, what its local buffers must hold. That before `elements` is kept from the last tile.
  Range held{};
};

struct Tile {
  Range positions{};
  Range slices{};
  std::vector<Piece> pieces;
};

class TileWalker {
 public:
  struct Local {
    BufferId buffer;
    int64_t element_bytes;
    int64_t slice_bytes;
    size_t writer;  // the stage
  };

  TileWalker(const Schedule& schedule, const Region& region);

  const Tiling& tiling() const { return tiling_; }
  const std::vector<Local>& locals() const { return locals_; }
  // The bytes of a local buffer that the tile needs.
  Range window(const Local& local, const Tile& tile) const;

  // Calls visit(tile, the next tile or null) for each of a task's tiles, in order.
  template <class Visit>
  void for_each_tile(int task, const Visit& visit) const {
    const Range positions = share(tiling_.slices * tiling_.height, tiling_.tasks, task);
    Tile next{{positions.begin, positions.begin}, {}, std::vector<Piece>(stages_.size())};
    Tile tile;
    for (bool has_next = advance(next, positions.end); has_next;) {
      tile = next;
      has_next = advance(next, positions.end);
      visit(tile, has_next ? &next : nullptr);
    }
  }

  // Calls visit(tile) for tiles of every shape that there is.
  template <class Visit>
  void for_each_shape(const Visit& visit) const {
    if (!tiling_.has_halos()) {
      Tile first{{}, {}, std::vector<Piece>(stages_.size())};
      advance(first, tiling_.tile);
      return visit(first);
    }
    for (int task = 0; task < tiling_.tasks; ++task) {
      for_each_tile(task, [&](const Tile& tile, const Tile* /*next*/) { visit(tile); });
    }
  }

  // False if some convolution would get rows that lie wholly in its padding.
  bool can_launch() const;

 private:
  struct Source {
    size_t writer;
    Role role;
    int64_t row_elements;
  };
  struct Stage {
    int64_t slice_elements;
    int64_t row_elements = 1;
    bool is_local = false;
    std::optional<SlidingAxis> height{};  // of a convolution, with halos
    std::vector<Source> sources{};        // the local images that it reads, with halos
  };

  // Moves on to the tile after this one, unless that would begin at `end`.
  bool advance(Tile& tile, int64_t end) const;
  void place_rows(Tile& tile) const;

  Tiling tiling_;
  std::vector<Stage> stages_;
  std::vector<Local> locals_;
};

}  // namespace weft::cpu
