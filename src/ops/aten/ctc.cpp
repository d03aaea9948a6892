// Connectionist temporal classification. A path runs through the states blank, label 0, blank, label 1, ..., blank.
// Time is unrolled, and the lengths are part of the plan.
#include <algorithm>

#include "ops/aten/families.h"
#include "ops/builder/selection.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// Each frame takes a few steps of the plan.
constexpr int64_t kMostFrames = 4096;

// As [1, batch, 1].
Val per_sequence(Program& program, const Dims& values) {
  Vals parts;
  for (const int64_t value : values) parts.push_back(full(program, {1, 1, 1}, value, DType::I64));
  return concatenate(parts, 1);
}

// From the largest of some logarithms, and the sum of their exponentials less it. What cannot happen has no gradient.
Val log_total(Val top, Val shifted_sum) {
  const Val is_impossible = eq(top, -kInfinity);
  return where(is_impossible, -kInfinity, log(where(is_impossible, 1, shifted_sum)) + top);
}

Val log_sum(Val a, Val b, Val c) {
  const Val top = maximum(maximum(a, b), c);
  const Val shift = where(eq(top, -kInfinity), 0, top);
  return log_total(top, exp(a - shift) + exp(b - shift) + exp(c - shift));
}

// For each frame and state, the log-probability of the paths that begin where `starts` holds and end there.
Val path_sums(Val emissions, Val labels, Val starts) {
  const int64_t states = labels.size(2);
  const Val may_skip = ne(labels, shifted(labels, 2, 2, -1));
  const Val never = full(labels.program(), with_size(labels.sizes(), 2, 2), -kInfinity, emissions.dtype());
  starts = expand(starts, emissions.sizes());
  // Has two impossible states in front, so that moving on is a view.
  Val row = expand(narrow(never, 2, 0, 1), with_size(labels.sizes(), 2, states + 2));
  Vals rows;
  for (int64_t t = 0; t < emissions.size(0); ++t) {
    const Val arriving = log_sum(narrow(row, 2, 2, states), narrow(row, 2, 1, states),
                                 where(may_skip, narrow(row, 2, 0, states), -kInfinity));
    row = concatenate({never, where(narrow(starts, 0, t, 1), 0, arriving) + narrow(emissions, 0, t, 1)}, 2);
    rows.push_back(narrow(row, 2, 2, states));
  }
  return concatenate(rows, 0);
}

// Its tensors broadcast to [frames, batch, states].
struct Lattice {
  explicit Lattice(const Call& c)
      : x(widen(expect_rank(expect_float(c.self(), "log-probabilities"), "log-probabilities", 3))) {
    const int64_t blank = c.integer("blank");
    const Dims inputs = c.integers("input_lengths");
    const Dims targets = c.integers("target_lengths");
    check(x.count() > 0 && blank >= 0 && blank < x.size(2), "got ", x, " and blank ", blank,
          ", expected no empty axis, and a blank among the classes");
    check(std::ssize(inputs) == x.size(1) && std::ssize(targets) == x.size(1) && std::ranges::min(inputs) >= 0 &&
              std::ranges::max(inputs) <= x.size(0) && std::ranges::min(targets) >= 0,
          "got input lengths ", inputs, " and target lengths ", targets, ", expected one of each for each sequence of ",
          x, ", with none negative or too long");
    if (x.size(0) > kMostFrames) fail(ErrorKind::Unsupported, "it unrolls at most ", kMostFrames, " frames");
    frames = per_sequence(c.program(), inputs);
    last_state = per_sequence(c.program(), targets) * 2;
    frame = positions_along(x, 0);
    find_labels(expect_rank(c.tensor("targets"), "targets", 1, 2), targets, blank);
    is_real = (frame < frames) & (state <= last_state);
    emissions = where(is_real, take_along(x, 2, labels), -kInfinity);
  }

  void find_labels(Val given, const Dims& lengths, int64_t blank) {
    const int64_t longest = std::ranges::max(lengths);
    Dims firsts;
    int64_t end = 0;
    for (const int64_t length : lengths) {
      firsts.push_back(end);
      end = checked_add(end, given.rank() == 1 ? length : given.size(1));
    }
    check(is_integer(given.dtype()) && end == given.count() && longest <= given.size(-1), "got targets ", given,
          ", expected integers that hold the target lengths ", lengths);
    state = along(iota(x.program(), 2 * longest + 1), 2, 3);
    const Val table = pad(cast(flatten(given), DType::I64), {0}, {1}, full(x.program(), {}, blank, DType::I64));
    const Val is_label = eq(apply("bitwise_and", {state, 1}), 1) & (state < last_state);
    const Val places = where(is_label, per_sequence(x.program(), firsts) + apply("shift_right", {state, 1}), end);
    labels = gather(table, Selection::slices(table.sizes(), 0, places));
  }

  Val ends() const { return is_real & eq(frame, frames - 1) & (state >= last_state - 1); }

  Val x, frames, last_state, frame, state, labels, is_real, emissions;
};

// (negative log-likelihoods, the forward sums as [batch, frames, states])
Vals ctc_loss(const Call& c) {
  const Lattice l(c);
  const Val forward = path_sums(l.emissions, l.labels, eq(l.frame, 0) & (l.state < 2));
  const Val finished = where(l.ends(), forward, -kInfinity);
  const Val top = reduce(Reduction::Max, finished, {0, 2});
  const Val shift = where(eq(top, -kInfinity), 0, top);
  const Val losses = where(eq(l.frames + l.last_state, 0), 0, -log_total(top, sum(exp(finished - shift), {0, 2})));
  return {cast(flatten(losses), c.self().dtype()), cast(transpose(forward, 0, 1), c.self().dtype())};
}

// As in PyTorch, this is the gradient by the logits, which log_softmax's gradient then leaves as it is.
Val ctc_loss_backward(const Call& c) {
  const Lattice l(c);
  const auto per_loss = [&](Name name) {
    return along(cast(expect_sizes(c.tensor(name), name, {l.x.size(1)}), l.x.dtype()), 1, 3);
  };
  const Val losses = per_loss("neg_log_likelihood");
  const Val forward =
      transpose(expect_sizes(c.tensor("log_alpha"), "forward sums", transpose(l.emissions, 0, 1).sizes()), 0, 1);
  const auto mirrored = [](Val x) { return reversed(reversed(x, 0), 2); };
  // In float64, since the logarithms grow with the frames and then cancel.
  const Val emissions = cast(l.emissions, DType::F64);
  const Val backward = mirrored(path_sums(mirrored(emissions), mirrored(l.labels), mirrored(l.ends())));
  const Val shares = exp(where(l.is_real, cast(backward + forward + losses - emissions, l.x.dtype()), -kInfinity));
  const Selection classes = Selection::elements(l.x.sizes(), 2, expand(l.labels, shares.sizes()));
  const Val slopes = exp(l.x) - scatter(zeros(l.x, l.x.sizes()), classes, shares, Combine::Add);
  const Val dx = where(eq(losses, kInfinity), c.flag("zero_infinity") ? 0 : kNan, slopes * per_loss("grad"));
  return cast(where(l.frame < l.frames, dx, 0), c.self().dtype());
}

}  // namespace

void add_ctc(Registry& table) {
  table.add("_ctc_loss(self, targets, input_lengths, target_lengths, blank, zero_infinity)", ctc_loss);
  table.add(
      "_ctc_loss_backward(grad, self, targets, input_lengths, target_lengths, neg_log_likelihood, log_alpha, blank, "
      "zero_infinity)",
      ctc_loss_backward);
}

}  // namespace weft::ops
