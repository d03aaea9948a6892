// A batch of matrix products whose operands are given by formulas, with a loop as its epilogue.
#pragma once

#include <functional>

#include "devices/gpu/kernels/kernels.h"

namespace weft::gpu {

// Where one of the product's elements goes in its ResultShape, if `is_wanted` holds.
struct ResultPlace {
  std::string batch;
  std::string row;
  std::string column;
  std::string is_wanted = "true";
};

struct Product {
  struct Factor {
    bool lies_along_depth = false;
    std::function<std::string(Writer&, const std::string& batch, const std::string& line, const std::string& depth)>
        element;
  };
  // How a thread of a ThinProduct takes one step: `depth` terms from `k` on, of `columns` from `first_column` on.
  struct Thin {
    int64_t columns;
    int64_t depth;
    int64_t neighbours;  // so many adjacent threads have adjacent columns, and the next ones the next step
    std::function<void(Writer&)> load;
    std::function<void(Writer&, const std::string& row)> add_terms;  // to sums[i][j], for each j
  };
  enum class Neighbours : uint8_t { Rows, Columns, Depth };

  DType dtype = DType::F32;  // the compute type
  int64_t batch = 1;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t depth = 1;
  Factor left;
  Factor right;
  // If set, the rows from this count on are not read, and their sums are zeros.
  const Operand* row_count = nullptr;
  std::optional<Thin> thin;
  // If set, the matrices are too thin for tiles. Each thread then takes one element, with this between neighbours.
  std::optional<Neighbours> direct;
  ResultShape shape;
  std::function<ResultPlace(Writer&, const std::string& batch, const std::string& row, const std::string& column)>
      place;
};

void add_product(StepCode& step, const Product& product, Loop epilogue);

// The epilogue that only stores. The lists say which of the output's axes make up the batch, the rows and the columns.
Loop storing_loop(const Operand& output, const ResultShape& shape, const std::array<Dims, 3>& axes);

}  // namespace weft::gpu
