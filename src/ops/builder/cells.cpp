#include "ops/builder/cells.h"

#include "ops/builder/views.h"

namespace weft::ops {
namespace {

Val squashed(Val x) { return apply("tanh", {x}); }
Val through_sigmoid(Val g, Val y) { return g * (1 - y) * y; }
Val through_tanh(Val g, Val y) { return g * (1 - y * y); }

}  // namespace

CellStep cell_step(Cell cell, const Vals& input_gates, const Vals& hidden_gates, Val hidden, Val state) {
  const auto gate = [&](size_t k) { return input_gates[k] + hidden_gates[k]; };
  if (cell == Cell::Lstm) {
    const Vals saved{sigmoid(gate(0)), sigmoid(gate(1)), squashed(gate(2)), sigmoid(gate(3)), state};
    state = fma(saved[1], state, saved[0] * saved[2]);
    return {saved[3] * squashed(state), state, saved};
  }
  if (cell == Cell::Gru) {
    const Val reset = sigmoid(gate(0));
    const Val update = sigmoid(gate(1));
    const Val candidate = squashed(fma(reset, hidden_gates[2], input_gates[2]));
    return {fma(update, hidden - candidate, candidate), state, {reset, update, candidate, hidden_gates[2]}};
  }
  hidden = cell == Cell::Tanh ? squashed(gate(0)) : where(gate(0) <= 0, 0, gate(0));
  return {hidden, state, {hidden}};
}

CellGradients cell_gradients(Cell cell, const Vals& saved, Val old_hidden, Val dhidden, Val dstate) {
  const Val none = zeros(dhidden, dhidden.sizes());
  if (cell == Cell::Lstm) {
    const auto [input, forget, candidate, output, old] = std::array{saved[0], saved[1], saved[2], saved[3], saved[4]};
    const Val shown = squashed(fma(forget, old, input * candidate));
    dstate = through_tanh(dhidden * output, shown) + dstate;
    const Vals gates{through_sigmoid(dstate * candidate, input), through_sigmoid(dstate * old, forget),
                     through_tanh(dstate * input, candidate), through_sigmoid(dhidden * shown, output)};
    return {gates, gates, none, dstate * forget};
  }
  if (cell == Cell::Gru) {
    const auto [reset, update, candidate, product] = std::array{saved[0], saved[1], saved[2], saved[3]};
    const Val dcandidate = through_tanh(dhidden * (1 - update), candidate);
    const Val dupdate = through_sigmoid(dhidden * (old_hidden - candidate), update);
    const Val dreset = through_sigmoid(dcandidate * product, reset);
    return {{dreset, dupdate, dcandidate}, {dreset, dupdate, dcandidate * reset}, dhidden * update, dstate};
  }
  const Vals gates{cell == Cell::Tanh ? through_tanh(dhidden, saved[0]) : where(saved[0] <= 0, 0, dhidden)};
  return {gates, gates, none, dstate};
}

Vals column_blocks(Val x, int64_t count) {
  Vals blocks;
  for (int64_t k = 0, width = x.size(1) / count; k < count; ++k) blocks.push_back(narrow(x, 1, k * width, width));
  return blocks;
}

}  // namespace weft::ops
