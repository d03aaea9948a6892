// The product of two matrices' tiles by one group, through local memory. Matrix products, convolutions and attention
// differ only in how they find an element.
#pragma once

#include <functional>

#include "devices/gpu/codegen/writer.h"

namespace weft::gpu {

// The left matrix, whose lines are its rows, or the right one, whose lines are its columns.
struct TileFactor {
  std::string first_line;
  std::string lines;  // those past this count are zeros
  bool lies_along_depth;
  std::function<std::string(const std::string& line, const std::string& depth)> element;
};

// Thread (`down`, `across`) holds rows down + i * side and columns across + j * side of the tile, in an array [i][j].
struct Tile {
  DType dtype;
  int64_t rows;  // of one thread
  int64_t columns;

  static void declare_threads(Writer& w, bool rows_are_adjacent);
  // The local memory that multiply() takes.
  int64_t local_elements(int64_t side) const { return side * (side * (rows + columns) + 2); }

  void declare_zeros(Writer& w, std::string_view sums) const;
  // All of the group must come here. It ends with a barrier.
  void multiply(Writer& w, std::string_view sums, const TileFactor& left, const TileFactor& right,
                const std::string& first_depth, const std::string& end_depth) const;
  // Calls body(row, column) inside loops over `i` and `j`.
  void for_each(Writer& w, const std::string& first_row, const std::string& first_column,
                const std::function<void(const std::string&, const std::string&)>& body) const;
};

// Whether neighbours on the first axis are closer in memory than those on the second.
bool lies_closer(const Axis& first, const Axis& second);

}  // namespace weft::gpu
