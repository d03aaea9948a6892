// The vector code that fused loops are made of. A tile is a small row-major matrix without gaps, of float32,
// float64 or an integer type. A tile of any of these may hold bools, as 0 and 1.
#pragma once

#include <string_view>
#include <vector>

#include "graph/primitives.h"

namespace weft::cpu {

struct TileShape {
  int64_t rows;
  int64_t columns;

  int64_t count() const { return rows * columns; }
  bool operator==(const TileShape&) const = default;
};

// Where a tile's elements go in a reduction: int64 for integers and double for floats. `column` is 0 or 1.
// Moments have four planes: the count, a shift, and the sums of deviations from the shift and of their squares.
struct Accumulators {
  void* first;
  int64_t row;
  int64_t column;
  int64_t plane;
};

using TileReducer = void (*)(const void* tile, TileShape shape, const Accumulators& accumulators);

// Float32 sums or moments of each column, kept from tile to tile so that the accumulators are visited less often. They
// have kRunningPlanes planes, each with room for whole vectors.
struct RunningColumns {
  float* first;
  int64_t plane;
  int64_t rows;  // that they hold so far
};
inline constexpr int64_t kRunningPlanes = 3;

struct ColumnReducer {
  void (*add)(const float* tile, TileShape shape, const RunningColumns& running) = nullptr;
  void (*flush)(const RunningColumns& running, int64_t columns, const Accumulators& accumulators) = nullptr;
};

inline constexpr int kMostChainInputs = 7;

struct LoopFunctions {
  // A float32 chain, or null. Its name lists its stages, such as "add maximum#". The first input goes through each
  // stage, which takes its other operands from the inputs that follow. Each # after a stage marks one of them as a
  // single value.
  ElementOp::Loop (*chain)(std::string_view name);
  std::vector<std::string_view> (*chain_names)();
  // One function alone, or null if it has only its plain loop. On integers it wraps at the tile's width.
  ElementOp::Loop (*function)(std::string_view name, DType tile);
  // Rounds to `dtype`. `to` is `dtype` itself, or float32 for a short float, or float32 or uint8 for bool.
  ElementOp::Loop (*conversion)(DType from, DType dtype, DType to);
  TileReducer (*reducer)(prim::Reduction kind, DType tile);
  // Null for kinds other than Sum and Moments.
  ColumnReducer (*column_reducer)(prim::Reduction kind);

  // The tile of an integer dtype has that dtype, and any other its compute type.
  void (*read)(const void* from, DType dtype, int64_t row, int64_t column, void* tile, TileShape shape);
  void (*write)(const void* from, int64_t from_row, void* to, DType dtype, int64_t row, int64_t column,
                TileShape shape);
  // first + i * step
  void (*indices)(int64_t first, int64_t step, int64_t* out, int64_t count);
  // uniform(key, first + i * step)
  void (*random)(uint64_t key, int64_t first, int64_t step, float* out, int64_t count);
};

}  // namespace weft::cpu
