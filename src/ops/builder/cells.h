// One step of a recurrent layer, after its matrix products. Gates and saved values are lists of [batch, hidden] blocks,
// in the order of graph/routines.h.
#pragma once

#include "graph/routines.h"
#include "ops/builder/val.h"

namespace weft::ops {

using routines::Cell;

// Only an LSTM changes its `state`.
struct CellStep {
  Val hidden, state;
  Vals saved;
};

CellStep cell_step(Cell cell, const Vals& input_gates, const Vals& hidden_gates, Val hidden, Val state);

struct CellGradients {
  Vals input_gates, hidden_gates;
  Val hidden;  // beside what the hidden gates pass on
  Val state;
};

CellGradients cell_gradients(Cell cell, const Vals& saved, Val old_hidden, Val dhidden, Val dstate);

// [rows, count * width] -> count of [rows, width]
Vals column_blocks(Val x, int64_t count);

}  // namespace weft::ops
