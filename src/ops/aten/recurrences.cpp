// One layer and direction of an RNN, GRU or LSTM over a whole sequence, after the product with its inputs. Rows are
// packed as PyTorch packs them: step after step, each with the sequences that still go on, the longest first.
#include <algorithm>

#include "ops/aten/families.h"
#include "ops/builder/cells.h"
#include "ops/builder/matrices.h"
#include "ops/builder/require.h"
#include "ops/builder/selection.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// Without the CPU's routine, each step of the sequence takes a few of the plan.
constexpr int64_t kMostUnrolledSteps = 4096;

Cell cell_of(const Call& c) {
  constexpr std::array<Name, 4> kNames{"tanh", "relu", "gru", "lstm"};
  const auto* const found = std::ranges::find(kNames, c.string("cell"));
  check(found != kNames.end(), "got the cell '", c.string("cell"), "', expected 'tanh', 'relu', 'gru' or 'lstm'");
  return static_cast<Cell>(found - kNames.begin());
}

class Layer {
 public:
  // `like_rows` has a row for each step of each sequence, and `like_hidden` one for each sequence.
  Layer(const Call& c, Val like_rows, Val like_hidden)
      : cell(cell_of(c)),
        weight(expect_rank(expect_float(c.tensor("weight"), "weight"), "weight", 2)),
        rows(expect_rank(like_rows, "sequence", 2).size(0)),
        batch(expect_rank(like_hidden, "hidden state", 2).size(0)),
        width(weight.size(1)),
        is_reversed_(c.flag("reverse")),
        is_packed_(c.has("batch_sizes")) {
    expect_sizes(weight, "weight", {gate_count(cell) * width, width});
    check(rows > 0 && batch > 0 && width > 0 && (is_packed_ || rows % batch == 0), "got ", like_rows, " and ",
          like_hidden, ", expected at least one whole step, and no empty axis");
    if (!is_packed_) {
      sizes = full(c.program(), {rows / batch}, batch, DType::I64);
      return;
    }
    const Val given = expect_dtype(expect_rank(c.tensor("batch_sizes"), "batch sizes", 1), "batch sizes", DType::I64);
    check(given.count() > 0, "got no batch sizes, expected one for each step");
    sizes =
        require(given, (given > 0) & (given <= shifted(given, 0, 1, batch)) & eq(total(given), rows), Rule::Lengths);
  }

  // Widened. None gives zeros.
  Val operand(const Call& c, Name name, const Dims& expected) const {
    return cast(
        expect_sizes(expect_float(c.has(name) ? c.tensor(name) : zeros(weight, expected), name), name, expected),
        compute());
  }
  DType compute() const { return wide_type(weight.dtype()); }
  TensorType per_row(int64_t blocks) const { return {compute(), {rows, blocks * width}}; }
  TensorType per_sequence() const { return {compute(), {batch, width}}; }

  // For a step or two, packing the weight would cost more than the routine saves.
  bool takes_routine() const { return prefers_routine({weight}) && (is_packed_ || sizes.count() > 2); }
  prim::Routine routine(Name name) const {
    return {
        name, {static_cast<int>(cell), is_reversed_}, static_cast<double>(rows) * static_cast<double>(weight.count())};
  }

  // In the order in which they are taken.
  Dims steps() const {
    if (sizes.count() > kMostUnrolledSteps)
      fail(ErrorKind::Unsupported, "it unrolls at most ", kMostUnrolledSteps, " steps");
    Dims order = identity_order(sizes.count());
    if (is_reversed_) std::ranges::reverse(order);
    return order;
  }
  // The rows of one step. Those of sequences that have ended are zeros.
  Val at_step(Val x, int64_t step) const {
    if (!is_packed_) return narrow(x, 0, step * batch, batch);
    const Val places = minimum(pick(starts(), 0, step) + iota(x.program(), batch), rows - 1);
    return if_live(step, gather(x, Selection::slices(x.sizes(), 0, places)), zeros(x, {}));
  }
  Val if_live(int64_t step, Val x, Val otherwise) const {
    return is_packed_ ? where(unsqueeze(iota(x.program(), batch) < pick(sizes, 0, step), 1), x, otherwise) : x;
  }
  Val packed(const Vals& by_step) const {
    const Val padded = concatenate(by_step, 0);
    if (!is_packed_) return padded;
    const Val step = segment_numbers(running_sum(sizes, 0), rows);
    return gather(padded, Selection::slices(padded.sizes(), 0,
                                            step * batch + iota(step.program(), rows) - take_along(starts(), 0, step)));
  }

  Cell cell;
  Val weight;
  int64_t rows, batch, width;
  Val sizes;

 private:
  Val starts() const { return running_sum(sizes, 0) - sizes; }

  bool is_reversed_;
  bool is_packed_;
};

Vals unrolled(const Layer& l, Val gates, Val bias, Val hidden, Val state) {
  const Dims steps = l.steps();
  Vals outputs(steps.size());
  Vals saved(steps.size());
  Vals previous(steps.size());
  const int count = gate_count(l.cell);
  for (const int64_t t : steps) {
    const Val products = matrix_product(hidden, transposed(widen(l.weight))) + bias;
    const CellStep step =
        cell_step(l.cell, column_blocks(l.at_step(gates, t), count), column_blocks(products, count), hidden, state);
    previous[t] = hidden;
    saved[t] = concatenate(step.saved, 1);
    hidden = outputs[t] = l.if_live(t, step.hidden, hidden);
    state = l.if_live(t, step.state, state);
  }
  return {l.packed(outputs), hidden, state, l.packed(saved), l.packed(previous)};
}

// (outputs, last hidden, last state, and for the gradient what the cells saved and each step's old hidden rows)
Vals recurrence(const Call& c) {
  const Layer l(c, c.tensor("gates"), c.tensor("hidden"));
  const Val gates = l.operand(c, "gates", l.per_row(gate_count(l.cell)).sizes);
  const Val bias = l.operand(c, "bias", {l.weight.size(0)});
  const Val hidden = l.operand(c, "hidden", l.per_sequence().sizes);
  const Val state = l.operand(c, "state", hidden.sizes());
  Vals results = l.takes_routine()
                     ? emit_routine(l.routine(routines::kRecurrence), {gates, l.weight, bias, hidden, state, l.sizes},
                                    {l.per_row(1), l.per_sequence(), l.per_sequence(), l.per_row(saved_count(l.cell)),
                                     l.per_row(1)})
                     : unrolled(l, gates, bias, hidden, state);
  for (size_t i = 0; i < 3; ++i) results[i] = cast(results[i], l.weight.dtype());
  return results;
}

Vals unrolled_backward(const Layer& l, Val g, Val dhidden, Val dstate, Val saved, Val previous) {
  Dims steps = l.steps();
  std::ranges::reverse(steps);
  Vals dgates(steps.size());
  Vals dproducts(steps.size());
  for (const int64_t t : steps) {
    const CellGradients d = cell_gradients(l.cell, column_blocks(l.at_step(saved, t), saved_count(l.cell)),
                                           l.at_step(previous, t), dhidden + l.at_step(g, t), dstate);
    dgates[t] = concatenate(d.input_gates, 1);
    dproducts[t] = concatenate(d.hidden_gates, 1);
    dhidden = l.if_live(t, matrix_product(dproducts[t], widen(l.weight)) + d.hidden, dhidden);
    dstate = l.if_live(t, d.state, dstate);
  }
  return {l.packed(dgates), l.packed(dproducts), dhidden, dstate};
}

// The gradients of the gates, weight, bias, hidden and state.
Vals recurrence_backward(const Call& c) {
  const Layer l(c, c.tensor("saved"), c.tensor("grad_hidden"));
  const Val g = l.operand(c, "grad", l.per_row(1).sizes);
  const Val dhidden = l.operand(c, "grad_hidden", l.per_sequence().sizes);
  const Val dstate = l.operand(c, "grad_state", dhidden.sizes());
  const Val saved = l.operand(c, "saved", l.per_row(saved_count(l.cell)).sizes);
  const Val previous = l.operand(c, "previous", g.sizes());
  const TensorType gates = l.per_row(gate_count(l.cell));
  const Vals d = l.takes_routine() ? emit_routine(l.routine(routines::kRecurrenceBackward),
                                                  {g, dhidden, dstate, l.weight, saved, previous, l.sizes},
                                                  {gates, gates, l.per_sequence(), l.per_sequence()})
                                   : unrolled_backward(l, g, dhidden, dstate, saved, previous);
  const DType dtype = l.weight.dtype();
  const Val dproducts = d[l.cell == Cell::Gru ? 1 : 0];
  Vals gradients{d[0], matrix_product(transposed(cast(dproducts, dtype)), cast(previous, dtype)),
                 flatten(sum(dproducts, {0})), d[2], d[3]};
  for (Val& gradient : gradients) gradient = cast(gradient, dtype);
  return gradients;
}

Vals recurrence_rule(const Forward& f) {
  if (f.tangents[3] || f.tangents[4]) return {};
  const Val dhidden = f.tangents[1] ? f.tangents[1] : zeros(f.y, f.results[1].sizes());
  return f.backward(
      {{"grad_hidden", dhidden}, {"grad_state", f.tangents[2]}, {"saved", f.results[3]}, {"previous", f.results[4]}});
}

}  // namespace

void add_recurrences(Registry& table) {
  table.add("weft.recurrence(gates, weight, bias, hidden, state, batch_sizes, cell, reverse)",
            {Multiplying, recurrence_rule, TakesAllTangents}, recurrence);
  table.add(
      "weft.recurrence_backward(grad, grad_hidden, grad_state, weight, saved, previous, batch_sizes, cell, reverse)",
      Multiplying, recurrence_backward);
}

}  // namespace weft::ops
