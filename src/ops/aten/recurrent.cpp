// One step of an LSTM or a GRU, after its matrix products. PyTorch's recurrent layers call these on every device but
// the CPU.
#include "ops/aten/families.h"
#include "ops/builder/reduce.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// The tensors of a step, which hold some number of [batch, hidden] blocks side by side.
class Cell {
 public:
  explicit Cell(Val state) : state_(expect_rank(expect_float(state, "state"), "state", 2)) {}

  // Widened. An absent tensor gives zeros.
  Val whole(Val x, std::string_view role, int64_t count = 1) const {
    const Dims sizes{state_.size(0), checked_mul(count, state_.size(1))};
    return widen(x ? expect_sizes(expect_dtype(x, role, state_.dtype()), role, sizes) : zeros(state_, sizes));
  }

  Vals blocks(Val x, std::string_view role, int64_t count, Val bias = {}) const {
    x = whole(x, role, count);
    expect_sizes(expect_dtype(bias, "bias", state_.dtype()), "bias", {x.size(1)});
    Vals parts;
    for (int64_t k = 0, width = state_.size(1); k < count; ++k) {
      const Val block = narrow(x, 1, k * width, width);
      parts.push_back(bias ? block + widen(narrow(bias, 0, k * width, width)) : block);
    }
    return parts;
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

Val squashed(Val x) { return apply("tanh", {x}); }
Val through_sigmoid(Val g, Val y) { return g * (1 - y) * y; }
Val through_tanh(Val g, Val y) { return g * (1 - y * y); }

// (hidden state, cell state, the four gates for the gradient)
Vals lstm_cell(const Call& c) {
  const Cell cell(c.tensor("cx"));
  const Vals x = cell.blocks(c.tensor("input_gates"), "input gates", 4, c.optional_tensor("input_bias"));
  const Vals h = cell.blocks(c.tensor("hidden_gates"), "hidden gates", 4, c.optional_tensor("hidden_bias"));
  const Val input = sigmoid(x[0] + h[0]);
  const Val forget = sigmoid(x[1] + h[1]);
  const Val candidate = squashed(x[2] + h[2]);
  const Val output = sigmoid(x[3] + h[3]);
  const Val state = fma(forget, widen(c.tensor("cx")), input * candidate);
  return {cell.narrowed(output * squashed(state)), cell.narrowed(state),
          cell.side_by_side({input, forget, candidate, output})};
}

// The gradients of the gates, the old cell state and the bias.
Vals lstm_cell_backward(const Call& c) {
  if (!c.has("grad_hy") && !c.has("grad_cy")) return Vals(3);
  const Cell cell(c.tensor("cx"));
  const Vals saved = cell.blocks(c.tensor("workspace"), "workspace", 4);
  const Val input = saved[0];
  const Val forget = saved[1];
  const Val candidate = saved[2];
  const Val output = saved[3];
  const Val dhidden = cell.whole(c.optional_tensor("grad_hy"), "gradient");
  const Val shown = squashed(cell.whole(c.tensor("cy"), "new state"));
  const Val dstate = through_tanh(dhidden * output, shown) + cell.whole(c.optional_tensor("grad_cy"), "gradient");
  const Val dgates = cell.side_by_side(
      {through_sigmoid(dstate * candidate, input), through_sigmoid(dstate * widen(c.tensor("cx")), forget),
       through_tanh(dstate * input, candidate), through_sigmoid(dhidden * shown, output)});
  return {dgates, cell.narrowed(dstate * forget), cell.bias_gradient(dgates, c.flag("has_bias"))};
}

// (hidden state, five blocks for the gradient)
Vals gru_cell(const Call& c) {
  const Cell cell(c.tensor("hx"));
  const Vals x = cell.blocks(c.tensor("input_gates"), "input gates", 3, c.optional_tensor("input_bias"));
  const Vals h = cell.blocks(c.tensor("hidden_gates"), "hidden gates", 3, c.optional_tensor("hidden_bias"));
  const Val old = widen(c.tensor("hx"));
  const Val reset = sigmoid(x[0] + h[0]);
  const Val update = sigmoid(x[1] + h[1]);
  const Val candidate = squashed(fma(reset, h[2], x[2]));
  return {cell.narrowed(fma(update, old - candidate, candidate)),
          cell.side_by_side({reset, update, candidate, old, h[2]})};
}

// The gradients of the input gates, the hidden gates, the old state and the two biases.
Vals gru_cell_backward(const Call& c) {
  const Cell cell(c.tensor("grad_hy"));
  const Val g = widen(c.tensor("grad_hy"));
  const Vals saved = cell.blocks(c.tensor("workspace"), "workspace", 5);
  const Val reset = saved[0];
  const Val update = saved[1];
  const Val candidate = saved[2];
  const Val dcandidate = through_tanh(g * (1 - update), candidate);
  const Val dupdate = through_sigmoid(g * (saved[3] - candidate), update);
  const Val dreset = through_sigmoid(dcandidate * saved[4], reset);
  const Val dx = cell.side_by_side({dreset, dupdate, dcandidate});
  const Val dh = cell.side_by_side({dreset, dupdate, dcandidate * reset});
  return {dx, dh, cell.narrowed(g * update), cell.bias_gradient(dx, c.flag("has_bias")),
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
