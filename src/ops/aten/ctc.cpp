// Connectionist temporal classification. A path runs through the states blank, label 0, blank, label 1, ..., blank.
#include <algorithm>

#include "graph/routines.h"
#include "ops/aten/families.h"
#include "ops/builder/require.h"
#include "ops/builder/selection.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// Without the CPU's routine, each frame takes a few steps of the plan.
constexpr int64_t kMostFrames = 4096;

// From a tensor or a list, as [1, batch, 1].
Val per_sequence(const Call& c, Name name, int64_t batch) {
  Val lengths;
  if (c.value(name).get_if<Val>() != nullptr) {
    lengths = c.tensor(name);
  } else {
    Vals parts{full(c.program(), {0}, 0, DType::I64)};
    for (const int64_t value : c.integers(name)) parts.push_back(full(c.program(), {1}, value, DType::I64));
    lengths = concatenate(parts, 0);
  }
  check(is_integer(lengths.dtype()) && lengths.count() == batch, "got ", lengths, " for '", name, "', expected ", batch,
        " integers");
  return reshape(cast(lengths, DType::I64), {1, batch, 1});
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
  if (prefers_routine({emissions})) {
    return emit_routine({routines::kPathSums}, {emissions, pick(may_skip, 0, 0), starts},
                        {{emissions.dtype(), emissions.sizes()}})[0];
  }
  if (emissions.size(0) > kMostFrames) fail(ErrorKind::Unsupported, "it unrolls at most ", kMostFrames, " frames");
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
    check(x.count() > 0 && blank >= 0 && blank < x.size(2), "got ", x, " and blank ", blank,
          ", expected no empty axis, and a blank among the classes");
    frames = per_sequence(c, "input_lengths", x.size(1));
    frames = require(frames, (frames >= 0) & (frames <= x.size(0)), Rule::Lengths);
    frame = positions_along(x, 0);
    find_labels(expect_rank(c.tensor("targets"), "targets", 1, 2), per_sequence(c, "target_lengths", x.size(1)),
                longest_target(c), blank);
    is_real = (frame < frames) & (state <= last_state);
    emissions = where(is_real, take_along(x, 2, labels), -kInfinity);
  }

  static int64_t longest_target(const Call& c) {
    if (c.has("log_alpha")) return expect_rank(c.tensor("log_alpha"), "forward sums", 3).size(2) / 2;
    return c.has("size") ? c.integer("size") : std::ranges::max(c.integers("target_lengths"));
  }

  void find_labels(Val given, Val lengths, int64_t longest, int64_t blank) {
    check(is_integer(given.dtype()) && longest >= 0 && longest <= given.size(-1) &&
              (given.rank() == 1 || given.size(0) == x.size(1)),
          "got targets ", given, ", expected integers for ", x.size(1), " sequences, the longest of length ", longest);
    const Val fits = (lengths >= 0) & (lengths <= longest);
    lengths = require(lengths, given.rank() == 1 ? fits & eq(total(lengths), given.count()) : fits, Rule::Lengths);
    last_state = lengths * 2;
    const Val firsts =
        given.rank() == 1 ? running_sum(lengths, 1) - lengths : positions_along(lengths, 1) * given.size(1);
    state = along(iota(x.program(), 2 * longest + 1), 2, 3);
    const Val table = pad(cast(flatten(given), DType::I64), {0}, {1}, full(x.program(), {}, blank, DType::I64));
    const Val is_label = eq(apply("bitwise_and", {state, 1}), 1) & (state < last_state);
    const Val places = where(is_label, firsts + apply("shift_right", {state, 1}), given.count());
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
  constexpr Name kArguments = "(self, targets, input_lengths, target_lengths, blank, zero_infinity";
  table.add(text("_ctc_loss", kArguments, ") weft.ctc_loss", kArguments, ", size)"), ctc_loss);
  table.declare(text("_ctc_loss.Tensor[count=weft.longest_target,fill=weft.ctc_loss]", kArguments, ")"), SizedByData);
  table.add("weft.longest_target(target_lengths)",
            [](const Call& c) { return call_op(c, "max", {c.tensor("target_lengths")}); });
  table.add(
      "_ctc_loss_backward _ctc_loss_backward.Tensor(grad, self, targets, input_lengths, target_lengths, "
      "neg_log_likelihood, log_alpha, blank, zero_infinity)",
      ctc_loss_backward);
}

}  // namespace weft::ops
