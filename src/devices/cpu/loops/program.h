// A loop as a list of calls to vector code, each over a tile that stays in the first cache.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "devices/cpu/loops/functions.h"
#include "devices/cpu/loops/space.h"

namespace weft::cpu {

// An operand that moves with the tile.
struct Stream {
  Place place;
  DType dtype;
  int64_t row;
  int64_t column;

  // Whether a tile of this shape lies in memory just as it would in a slot.
  bool is_flat(TileShape shape) const {
    return (is_integer(dtype) || dtype == compute_type(dtype)) && (column == 1 || shape.columns == 1) &&
           (row == shape.columns || shape.rows == 1);
  }
};

// Makes the value that has its index. It lies in a slot of scratch memory, or right in an operand if that is flat.
struct TileOp {
  enum class Kind : uint8_t {
    Single,      // one constant, for a chain's # stage
    ReadSingle,  // the same from an operand that is constant along a row
    Fill,        // a tile of a constant, filled once
    Read,
    ReadRepeated,  // the same for every row, so it is kept from tile to tile
    Result,
    Index,
    Random,
    Call,
  };

  Kind kind = Kind::Call;
  DType dtype = DType::F32;  // of the tile
  int slot = -1;
  int stream = -1;   // what it reads, or for a Call the store that it can write straight to
  int64_t bits = 0;  // a constant in the tile's type, or a random stream
  ElementOp::Loop function = nullptr;
  int arg_count = 0;
  std::array<int, kMostChainInputs> args{};
};

struct TileStore {
  int value;
  int stream;
};

struct TileReduction {
  prim::Reduction kind;
  DType dtype;
  int value;
  TileReducer reducer;
  std::vector<Store> outputs;
  ColumnReducer by_columns{};  // used in place of `reducer` where it is set
};

// Float32 sums run down so many rows before they go to their accumulators, which bounds their error.
inline constexpr int64_t kMostRowsToReduce = 256;

struct LoopProgram {
  // `shared` is a buffer that may be the same memory as one that the loop reads, or that holds the product's result.
  LoopProgram(LoopSpace loop_space, BufferId shared, const LoopFunctions& loop_functions, bool joins_chains);

  TileShape tile_shape(TileShape segment, int64_t result_stride) const;

  LoopSpace space;
  const LoopFunctions* functions;
  std::vector<Stream> streams;
  std::vector<TileOp> ops;
  std::vector<TileStore> stores;
  std::vector<TileReduction> reductions;
  int accumulator_stream = -1;  // dense over the axes that the reductions keep
  int64_t accumulator_count = 0;
  int64_t running_plane = 0;  // floats in each plane of a reduction's RunningColumns; 0 if none has them
  int slot_count = 0;
  int64_t tile_size = 0;  // the elements that a tile aims at
  int64_t slot_size = 0;  // and the most that one has
  int64_t slot_bytes = 0;
  int64_t result_bytes = 0;  // of an element of the product's result
  bool transposes = false;
  bool row_by_row = false;  // a ReadSingle changes from one row to the next
  std::string description;
};

}  // namespace weft::cpu
