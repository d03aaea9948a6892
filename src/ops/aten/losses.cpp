// Loss functions and their gradients.
#include "ops/aten/families.h"
#include "ops/builder/reduce.h"
#include "ops/builder/require.h"
#include "ops/builder/selection.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

enum class LossReduction : uint8_t { None, Mean, Sum };

LossReduction reduction(const Call& c) {
  const int64_t code = c.integer("reduction");
  check(code >= 0 && code <= 2, "got reduction ", code, ", expected 0 (none), 1 (mean) or 2 (sum)");
  return static_cast<LossReduction>(code);
}

Val reduced(const Call& c, Val losses) {
  const LossReduction how = reduction(c);
  if (how == LossReduction::None) return losses;
  return how == LossReduction::Sum ? total(losses) : total(losses) / losses.count();
}

// The gradient of reduced(), given that of its result and each loss's slope.
Val chained(const Call& c, Val g, Val slopes) {
  return (reduction(c) == LossReduction::Mean ? g / slopes.count() : g) * slopes;
}

Val weighted(const Call& c, Val x) {
  return c.has("weight") ? x * expand(cast(c.tensor("weight"), x.dtype()), x.sizes()) : x;
}

Val huber(Val error, Val delta) {
  return where(abs(error) < delta, error * error * 0.5, (abs(error) - delta * 0.5) * delta);
}

Val huber_loss(const Call& c, Val x, Val target) {
  check(!is_constant(c.number("delta") > 0, 0), "got delta ", describe(c.value("delta")),
        ", expected it to be positive");
  return reduced(c, huber(x - target, c.number("delta")));
}

Val smooth_l1_loss(const Call& c, Val x, Val target) {
  const Val beta = c.number("beta");
  check(!is_constant(beta >= 0, 0), "got beta ", describe(c.value("beta")), ", expected it not to be negative");
  const Val error = abs(x - target);
  return reduced(c, where(error < beta, error * error * (0.5 / beta), error - beta * 0.5));
}

Val smooth_l1_loss_backward(const Call& c, Val g, Val x, Val target) {
  const Val error = x - target;
  return chained(c, g, where(abs(error) >= c.number("beta"), apply("sign", {error}), error / c.number("beta")));
}

Val binary_cross_entropy(const Call& c, Val p, Val target) {
  constexpr double kLowestLog = -100;
  expect_sizes(target, "target", p.sizes());
  const Val losses = (target - 1) * maximum(log1p(-p), kLowestLog) - target * maximum(log(p), kLowestLog);
  const Val in_range = (minimum(p, target) >= 0) & (maximum(p, target) <= 1);
  return require(reduced(c, weighted(c, losses)), in_range, Rule::Probability);
}

Val binary_cross_entropy_backward(const Call& c, Val g, Val p, Val target) {
  constexpr double kLowestVariance = 1e-12F;  // a float in PyTorch, whatever the dtype
  return chained(c, g, weighted(c, (p - target) / maximum((1 - p) * p, kLowestVariance)));
}

Val binary_cross_entropy_with_logits(const Call& c, Val x, Val target) {
  Val log_sigmoid = minimum(x, 0) - log1p(exp(-abs(x)));
  if (c.has("pos_weight")) log_sigmoid = log_sigmoid * fma(cast(c.tensor("pos_weight"), x.dtype()) - 1, target, 1);
  return reduced(c, weighted(c, (1 - target) * x - log_sigmoid));
}

// The arguments of nll_loss. Its members have the input's rank, and size 1 on the class axis.
struct Targets {
  explicit Targets(const Call& c) : x(expect_float(c.self(), "input")), axis(x.rank() > 1 ? 1 : 0) {
    expect_rank(x, "input", c.has("images") ? 4 : 1, c.has("images") ? 4 : 2);
    Val given = c.tensor("target");
    if (given.dtype() == DType::U8) given = cast(given, DType::I64);
    if (x.rank() == 1 && given.count() == 1) given = reshape(given, {});
    sizes = joined(part(x.sizes(), 0, axis), part(x.sizes(), axis + 1, x.rank()));
    given = unsqueeze(expect_sizes(expect_dtype(given, "target", DType::I64), "target", sizes), axis);
    ignored = eq(given, c.integer("ignore_index"));
    classes = where(ignored, 0, given);

    const Dims class_count{x.size(axis)};
    const Val table = c.has("weight") ? expect_sizes(c.tensor("weight"), "weight", class_count)
                                      : full(c.program(), class_count, 1, x.dtype());
    // Looked up even when all are 1, since that checks the classes' range.
    const Val found =
        gather(widen(expect_dtype(table, "weight", x.dtype())), Selection::slices(class_count, 0, classes));
    weights = where(ignored, 0, found);
  }

  Val x;
  int64_t axis;
  Dims sizes;  // of the target as given
  Val ignored, classes, weights;
};

Vals nll_loss(const Call& c) {
  const Targets t(c);
  const DType dtype = t.x.dtype();
  const Val picked = widen(gather(t.x, Selection::elements(t.x.sizes(), t.axis, t.classes)));
  const Val losses = where(t.ignored, 0, -picked * t.weights);
  const LossReduction how = reduction(c);
  if (how == LossReduction::None && t.x.rank() > 1) return {cast(reshape(losses, t.sizes), dtype), zeros(t.x, {})};
  const Val weight = total(t.weights);
  return {cast(how == LossReduction::Mean ? total(losses) / weight : total(losses), dtype), cast(weight, dtype)};
}

// A comparison with the class and not a Scatter, so that the gradient fuses into log_softmax's and is never stored.
Val nll_loss_backward(const Call& c) {
  const Targets t(c);
  const LossReduction how = reduction(c);
  Val g = cast(c.grad(), t.weights.dtype());
  const bool is_per_target = how == LossReduction::None && t.x.rank() > 1;
  g = is_per_target ? unsqueeze(expect_sizes(g, "gradient", t.sizes), t.axis) : reshape(g, {});
  if (how == LossReduction::Mean) g = g / reshape(cast(c.tensor("total_weight"), g.dtype()), {});
  const DType positions = position_type(t.x.size(t.axis));
  const Val each_class = along(iota(c.program(), t.x.size(t.axis), positions), t.axis, t.x.rank());
  const Val slopes = where(t.ignored, 0, -g * t.weights);
  return cast(where(eq(each_class, cast(t.classes, positions)), slopes, 0), t.x.dtype());
}

// The input of a margin loss, as [samples, classes].
Val scores(Val given) {
  expect_rank(expect_float(given, "input"), "input", 0, 2);
  const Val x = reshape(widen(given), joined(Dims(2 - given.rank(), 1), given.sizes()));
  check(x.size(1) > 0, "got ", given, ", expected at least one class");
  return x;
}

// The gradient of each sample's loss, as a column.
Val sample_gradients(const Call& c, Val x) {
  const bool is_per_sample = reduction(c) == LossReduction::None;
  const Val g = reshape(cast(c.grad(), x.dtype()), {is_per_sample ? x.size(0) : 1, 1});
  return reduction(c) == LossReduction::Mean ? g / x.size(0) : g;
}

// The arguments of multi_margin_loss.
struct Margins {
  explicit Margins(const Call& c) : x(scores(c.self())), is_squared(c.real("p") == 2) {
    check(is_squared || c.real("p") == 1, "got p = ", c.real("p"), ", expected 1 or 2");
    const Val target = expect_dtype(expect_rank(c.tensor("target"), "target", 0, 1), "target", DType::I64);
    check(target.count() == x.size(0), "got target ", target, ", expected a class for each of ", x.size(0), " samples");
    const Val classes = reshape(target, {x.size(0), 1});
    is_target = eq(positions_along(x, 1), classes);
    const Val gap = c.number("margin") - take_along(x, 1, classes) + x;
    shortfalls = where(is_target, 0, where(gap > 0, gap, 0));
    weights = full(c.program(), {}, 1, x.dtype());
    if (c.has("weight")) {
      const Val table = expect_sizes(at_least_1d(c.tensor("weight")), "weight", {x.size(1)});
      weights = cast(gather(table, Selection::slices(table.sizes(), 0, classes)), x.dtype());
    }
    weights = weights / x.size(1);
  }

  Val x;
  bool is_squared;
  Val is_target, shortfalls, weights;
};

Val multi_margin_loss(const Call& c) {
  const Margins m(c);
  const Val losses = sum(m.is_squared ? m.shortfalls * m.shortfalls : m.shortfalls, {1}) * m.weights;
  return cast(reduced(c, reshape(losses, c.tensor("target").sizes())), c.self().dtype());
}

Val multi_margin_loss_backward(const Call& c) {
  const Margins m(c);
  const Val pushes = m.is_squared ? m.shortfalls * 2 : cast(m.shortfalls > 0, m.x.dtype());
  const Val dx = where(m.is_target, -sum(pushes, {1}), pushes) * (m.weights * sample_gradients(c, m.x));
  return cast(reshape(dx, c.self().sizes()), c.self().dtype());
}

// The input and target of multilabel_margin_loss. It adds max(0, x[i] - (x[t] - 1)) over all pairs of a target t and
// another class i. Sorting the two kinds of key together counts the pairs that each is in, without forming them.
struct Rankings {
  explicit Rankings(const Call& c) : x(scores(c.self())) {
    const Val given = expect_dtype(c.tensor("target"), "target", DType::I64);
    expect_sizes(at_least_1d(given), "target", at_least_1d(c.self()).sizes());
    const Val listed = reshape(given, x.sizes());
    const Val counts = eq(running_sum(listed < 0, 1), 0);  // the list ends at the first negative class
    const Val none = zeros(listed, x.sizes());
    const Val times =
        scatter(none, Selection::elements(x.sizes(), 1, where(eq(listed, -1), 0, listed)), counts, Combine::Add);
    is_target = times > 0;

    const Val exact = cast(x, DType::F64);
    const Sorted keys = sorted(concatenate({exact, exact - 1}, 1), 1);
    const Val others = take_along(concatenate({cast(eq(times, 0), DType::I64), none}, 1), 1, keys.positions);
    const Val targets = take_along(concatenate({none, times}, 1), 1, keys.positions);
    const Val pairs = others * running_sum(targets, 1) - targets * (sum(others, {1}) - running_sum(others, 1));
    losses = cast(sum(where(eq(pairs, 0), 0, keys.values * pairs), {1}), x.dtype()) / x.size(1);
    const Val by_key = cast(unsorted(pairs, 1, keys.positions), x.dtype());
    slopes = (narrow(by_key, 1, 0, x.size(1)) + narrow(by_key, 1, x.size(1), x.size(1))) / x.size(1);
  }

  Val x, is_target, losses, slopes;
};

Vals multilabel_margin_loss(const Call& c) {
  const Rankings r(c);
  const Val given = c.self();
  const Val losses = reshape(r.losses, given.rank() == 2 ? Dims{given.size(0)} : Dims{});
  return {cast(reduced(c, losses), given.dtype()),
          cast(reshape(r.is_target, c.tensor("target").sizes()), given.dtype())};
}

Val multilabel_margin_loss_backward(const Call& c) {
  const Rankings r(c);
  return cast(reshape(r.slopes * sample_gradients(c, r.x), c.self().sizes()), c.self().dtype());
}

Vals nll_loss_rule(const Forward& f) { return f.backward({{"total_weight", f.results[1]}}); }

}  // namespace

void add_losses(Registry& table) {
  table.add("mse_loss(self, target, reduction)", {FloatOnly, InFloat32, backward_op},
            [](const Call& c, Val x, Val target) { return reduced(c, (x - target) * (x - target)); });
  table.add("mse_loss_backward(grad, self, target, reduction)", {FloatOnly, Contiguous},
            [](const Call& c, Val g, Val x, Val target) { return chained(c, g * 2, x - target); });
  table.add("huber_loss(self, target, reduction, delta)", {FloatOnly, Preserved, InFloat32, backward_op}, huber_loss);
  table.add("huber_loss_backward(grad, self, target, reduction, delta)", {FloatOnly, Contiguous},
            [](const Call& c, Val g, Val x, Val target) {
              return chained(c, g, clamp(x - target, -c.number("delta"), c.number("delta")));
            });
  table.add("smooth_l1_loss(self, target, reduction, beta)", {FloatOnly, InFloat32, backward_op}, smooth_l1_loss);
  table.add("smooth_l1_loss_backward(grad, self, target, reduction, beta)", {FloatOnly, Contiguous},
            smooth_l1_loss_backward);
  table.add("soft_margin_loss(self, target, reduction)", {FloatOnly, Contiguous, InFloat32, backward_op},
            [](const Call& c, Val x, Val target) { return reduced(c, log1p(exp(-x * target))); });
  table.add("soft_margin_loss_backward(grad, self, target, reduction)", {FloatOnly, Contiguous},
            [](const Call& c, Val g, Val x, Val target) { return chained(c, -g, target * sigmoid(-x * target)); });
  table.add("binary_cross_entropy(self, target, weight, reduction)", {FloatOnly, Preserved, InFloat32, backward_op},
            binary_cross_entropy);
  table.add("binary_cross_entropy_backward(grad, self, target, weight, reduction)", {FloatOnly, Preserved},
            binary_cross_entropy_backward);
  table.add("binary_cross_entropy_with_logits(self, target, weight, pos_weight, reduction)",
            {FloatOnly, ElementwiseFromLast, InFloat32}, binary_cross_entropy_with_logits);
  table.add("multi_margin_loss(self, target, p, margin, weight, reduction)", {InFloat32, LacksIndexError},
            multi_margin_loss);
  table.add("multi_margin_loss_backward(grad, self, target, p, margin, weight, reduction)", multi_margin_loss_backward);
  table.add("multilabel_margin_loss_forward(self, target, reduction)", LacksIndexError, multilabel_margin_loss);
  table.add("multilabel_margin_loss_backward(grad, self, target, reduction, is_target)",
            multilabel_margin_loss_backward);
  table.add(
      "nll_loss_forward[backward=nll_loss_backward] nll_loss2d_forward[images,backward=nll_loss2d_backward]"
      "(self, target, weight, reduction, ignore_index)",
      nll_loss_rule, nll_loss);
  table.add(
      "nll_loss_backward nll_loss2d_backward[images](grad, self, target, weight, reduction, ignore_index, "
      "total_weight)",
      nll_loss_backward);
  table.declare(
      "nll_loss nll_loss2d poisson_nll_loss kl_div l1_loss cosine_embedding_loss hinge_embedding_loss "
      "margin_ranking_loss multilabel_margin_loss triplet_margin_loss",
      InFloat32);
}

}  // namespace weft::ops
