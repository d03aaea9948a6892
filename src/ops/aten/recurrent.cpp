// One step of an LSTM or a GRU, after its matrix products. PyTorch's recurrent layers call these on every device but
// the CPU.
#include "ops/aten/families.h"
#include "ops/builder/cells.h"
#include "ops/builder/reduce.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// The tensors of a step, which hold some number of [batch, hidden] blocks side by side.
class StepOperands {
 public:
  explicit StepOperands(Val state) : state_(expect_rank(expect_float(state, "state"), "state", 2)) {}

  // Widened. An absent tensor gives zeros.
  Val whole(Val x, std::string_view role, int64_t count = 1) const {
    const Dims sizes{state_.size(0), checked_mul(count, state_.size(1))};
    return widen(x ? expect_sizes(expect_dtype(x, role, state_.dtype()), role, sizes) : zeros(state_, sizes));
  }

  Vals blocks(Val x, std::string_view role, int64_t count, Val bias = {}) const {
    x = whole(x, role, count);
    expect_sizes(expect_dtype(bias, "bias", state_.dtype()), "bias", {x.size(1)});
    return column_blocks(bias ? x + widen(bias) : x, count);
  }

  Val narrowed(Val x) const { return cast(x, state_.dtype()); }
  Val side_by_side(Vals parts) const {
    for (Val& x : parts) x = narrowed(x);
    return concatenate(parts, 1);
  }
  Val bias_gradient(Val gates, bool has_bias) const { return has_bias ? narrowed(flatten(sum(gates, {0}))) : Val{}; }

 private:
  Val state_;
};

// (hidden state, cell state, the four gates for the gradient)
Vals lstm_cell(const Call& c) {
  const StepOperands cell(c.tensor("cx"));
  const Vals x = cell.blocks(c.tensor("input_gates"), "input gates", 4, c.optional_tensor("input_bias"));
  const Vals h = cell.blocks(c.tensor("hidden_gates"), "hidden gates", 4, c.optional_tensor("hidden_bias"));
  CellStep step = cell_step(Cell::Lstm, x, h, {}, widen(c.tensor("cx")));
  step.saved.pop_back();
  return {cell.narrowed(step.hidden), cell.narrowed(step.state), cell.side_by_side(step.saved)};
}

// The gradients of the gates, the old cell state and the bias.
Vals lstm_cell_backward(const Call& c) {
  if (!c.has("grad_hy") && !c.has("grad_cy")) return Vals(3);
  const StepOperands cell(c.tensor("cx"));
  Vals saved = cell.blocks(c.tensor("workspace"), "workspace", 4);
  saved.push_back(widen(c.tensor("cx")));
  cell.whole(c.tensor("cy"), "new state");
  const CellGradients d = cell_gradients(Cell::Lstm, saved, {}, cell.whole(c.optional_tensor("grad_hy"), "gradient"),
                                         cell.whole(c.optional_tensor("grad_cy"), "gradient"));
  const Val dgates = cell.side_by_side(d.input_gates);
  return {dgates, cell.narrowed(d.state), cell.bias_gradient(dgates, c.flag("has_bias"))};
}

// (hidden state, five blocks for the gradient)
Vals gru_cell(const Call& c) {
  const StepOperands cell(c.tensor("hx"));
  const Vals x = cell.blocks(c.tensor("input_gates"), "input gates", 3, c.optional_tensor("input_bias"));
  const Vals h = cell.blocks(c.tensor("hidden_gates"), "hidden gates", 3, c.optional_tensor("hidden_bias"));
  const Val old = widen(c.tensor("hx"));
  CellStep step = cell_step(Cell::Gru, x, h, old, {});
  step.saved.insert(step.saved.end() - 1, old);
  return {cell.narrowed(step.hidden), cell.side_by_side(step.saved)};
}

// The gradients of the input gates, the hidden gates, the old state and the two biases.
Vals gru_cell_backward(const Call& c) {
  const StepOperands cell(c.tensor("grad_hy"));
  const Val g = widen(c.tensor("grad_hy"));
  const Vals saved = cell.blocks(c.tensor("workspace"), "workspace", 5);
  const CellGradients d = cell_gradients(Cell::Gru, {saved[0], saved[1], saved[2], saved[4]}, saved[3], g, {});
  const Val dx = cell.side_by_side(d.input_gates);
  const Val dh = cell.side_by_side(d.hidden_gates);
  return {dx, dh, cell.narrowed(d.hidden), cell.bias_gradient(dx, c.flag("has_bias")),
          cell.bias_gradient(dh, c.flag("has_bias"))};
}

}  // namespace

void add_recurrent(Registry& table) {
  table.add("_thnn_fused_lstm_cell(input_gates, hidden_gates, cx, input_bias, hidden_bias)", InLowPrecision, lstm_cell);
  table.add("_thnn_fused_lstm_cell_backward_impl(grad_hy, grad_cy, cx, cy, workspace, has_bias)", lstm_cell_backward);
  table.add("_thnn_fused_gru_cell(input_gates, hidden_gates, hx, input_bias, hidden_bias)", InLowPrecision, gru_cell);
  table.add("_thnn_fused_gru_cell_backward(grad_hy, workspace, has_bias)", gru_cell_backward);
  table.declare("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", InLowPrecision);
}

}  // namespace weft::ops
