// An op has a rule here if ATen's backward op is faster, steadier or reads less than the gradient of its primitives, or
// if PyTorch chooses another slope at a kink. A rule takes the tangent of the op's first result, and spread_rule
// the mean's too. Other tangents, and arguments that the rule gives no gradient for, send the op through its
// primitives.
#include "ops/gradients/op_rules.h"

#include <algorithm>
#include <map>

#include "ops/builder/reduce.h"
#include "ops/builder/selection.h"
#include "ops/builder/views.h"
#include "ops/compose.h"
#include "ops/gradients/primitive_rules.h"

namespace weft::ops {
namespace {

// A call of the forward op, with its results and the first one's tangent.
struct Forward : Call {
  Forward(Program& program, std::string_view name, const Pullback& call)
      : Call(program, name, call.args), call(call), g(call.tangents[0]), y(call.results[0]) {}

  Value operator[](size_t i) const { return has(i) ? value(i) : Value{}; }

  // Runs an op on `head` and then on this call's arguments from `first` up to `last`, and on `tail`.
  Vals run(std::string_view op, std::initializer_list<Given> head, size_t first = 0, size_t last = 0,
           std::initializer_list<Given> tail = {}) const {
    Value::List args;
    for (const Given& item : head) args.push_back(item.value);
    for (size_t i = first; i < last; ++i) args.push_back((*this)[i]);
    for (const Given& item : tail) args.push_back(item.value);
    return tensors_in(run_op(program(), op, std::move(args)));
  }

  std::string backward_name() const { return text(name(), "_backward"); }

  const Pullback& call;
  Val g, y;
};

// Gives a gradient for each of the op's first arguments, or nothing to decline. One may still have to be summed over a
// broadcast.
using OpRule = Vals (*)(const Forward& f);

Value all_three() { return {Value::List(3, {Scalar(true)})}; }

// f_backward(g, the arguments of f...)
Vals same_arguments(const Forward& f) { return f.run(f.backward_name(), {f.g}, 0, f.call.args.size()); }

Vals softmax_rule(const Forward& f) {
  const char* op = f.name_has("log") ? "_log_softmax_backward_data" : "_softmax_backward_data";
  return f.run(op, {f.g, f.y, f[1], f.y.dtype()});
}

Vals batch_norm_rule(const Forward& f) {
  const bool has_running = !f.name_has("no_stats");
  const Vals& results = f.call.results;
  const bool training = results[1].count() > 0;
  const bool has_flag = f.name() == "native_batch_norm" || f.name_has("legit_functional");
  const Value eps = f[has_running ? 6 + size_t{has_flag} : 5];
  return f.run("native_batch_norm_backward", {f.g, f[0], f[1], training ? Value{} : f[3], training ? Value{} : f[4],
                                              results[1], results[2], training, eps, all_three()});
}

Vals layer_norm_rule(const Forward& f) {
  const Vals& results = f.call.results;
  const Vals gradients =
      f.run("native_layer_norm_backward", {f.g, f[0], f[1], results[1], results[2], f[2], f[3], all_three()});
  return {gradients[0], {}, gradients[1], gradients[2]};
}

Vals group_norm_rule(const Forward& f) {
  const Vals& results = f.call.results;
  return f.run("native_group_norm_backward", {f.g, f[0], results[1], results[2], f[1]}, 3, 7, {all_three()});
}

Vals attention_rule(const Forward& f) {
  return f.run(f.backward_name(), {f.g, f[0], f[1], f[2], f.y, f.call.results[1]}, 3, 7);
}

Vals embedding_rule(const Forward& f) {
  const int64_t rows = f.tensor(0).size(0);
  return f.run("embedding_dense_backward", {f.g, f[1], rows, f.has(2) ? f.integer(2) : -1, f.has(3) && f.flag(3)});
}

Vals dropout_rule(const Forward& f) {
  if (f.has(2) && !f.flag(2)) return {f.g};
  const Val p = f.operand(1);
  return f.run("native_dropout_backward", {f.g, f.call.results[1], where(eq(p, 1), 0, 1 / (1 - p))});
}

// At a bound, the input takes all of the gradient.
Vals clamp_rule(const Forward& f) {
  const bool is_upper = f.name_has("max");
  const auto bound = [&](size_t i, bool exists, double otherwise) {
    return widen_as(exists && f.has(i) ? f.operand(i) : number(f.program(), otherwise), f.y.dtype());
  };
  const Val x = widen_as(f.tensor(0), f.y.dtype());
  const Val low = bound(1, !is_upper, -kInfinity);
  const Val high = bound(is_upper ? 1 : 2, !f.name_has("min"), kInfinity);
  const Val dx = where((x >= low) & (x <= high), f.g, 0);
  const Val dhigh = where((x > high) | (low > high), f.g, 0);
  return is_upper ? Vals{dx, dhigh} : Vals{dx, where((x < low) & (low <= high), f.g, 0), dhigh};
}

// A reduction's result, with the reduced axes of x put back.
Val with_kept_axes(Val result, Val x, const Dims& axes) {
  Dims sizes = x.sizes();
  for (const int64_t axis : axes) sizes[axis] = 1;
  return reshape(result, sizes);
}

// Of equal extremes, the one whose position is returned takes the gradient.
Vals indexed_extreme_rule(const Forward& f) {
  const Val x = f.tensor(0);
  if (x.rank() == 0) return {f.g};
  const int64_t axis = f.axis(1, x.rank());
  const DType dtype = position_type(x.size(axis));
  const Val chosen = cast(with_kept_axes(f.call.results[1], x, {axis}), dtype);
  const Val each = along(iota(f.program(), x.size(axis), dtype), axis, x.rank());
  return {where(eq(each, chosen), with_kept_axes(f.g, x, {axis}), 0)};
}

Vals logsumexp_rule(const Forward& f) {
  const Val x = f.tensor(0);
  const Dims axes = f.axes_or_all(1, x.rank());
  return {widen(with_kept_axes(f.g, x, axes)) * exp(widen(x) - widen(with_kept_axes(f.y, x, axes)))};
}

// Of var, std, var_mean and std_mean. Through the primitives, the factor that keeps the squares in range would
// overflow.
Vals spread_rule(const Forward& f) {
  const Val x = widen(f.tensor(0));
  const Dims axes = f.axes_or_all(1, x.rank());
  const auto kept = [&](Val result) { return widen(with_kept_axes(result, x, axes)); };
  const int64_t count = count_along(x, axes);
  const Val of_mean = f.name_has("mean") && f.call.tangents[1] ? kept(f.call.tangents[1]) / count : Val{};
  if (!f.g) return {expand(of_mean, x.sizes())};
  const Val share = kept(f.g) / std::max(static_cast<double>(count) - (f.has(2) ? f.real(2) : 1), 0.0);
  const Val centred = x - mean(x, axes);
  const Val dx =
      f.name_has("std") ? centred / where(eq(kept(f.y), 0), kInfinity, kept(f.y)) * share : centred * (share * 2);
  return {of_mean ? dx + of_mean : dx};
}

const std::map<std::string_view, OpRule>& op_rules() {
  static const auto rules = [] {
    std::map<std::string_view, OpRule> table;
    const auto add = [&](std::initializer_list<std::string_view> names, OpRule rule) {
      for (const std::string_view name : names) table.emplace(name, rule);
    };
    add({"gelu", "silu", "mish", "softplus", "hardtanh", "hardsigmoid", "hardswish", "softshrink", "soft_margin_loss",
         "binary_cross_entropy", "mse_loss", "huber_loss", "smooth_l1_loss"},
        same_arguments);
    add({"relu"}, [](const Forward& f) { return f.run("threshold_backward", {f.g, f.y, 0}); });
    add({"clamp", "clamp.Tensor", "clamp_min", "clamp_min.Tensor", "clamp_max", "clamp_max.Tensor"}, clamp_rule);
    add({"_softmax", "_log_softmax", "_safe_softmax"}, softmax_rule);
    add({"native_batch_norm", "_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training",
         "_native_batch_norm_legit.no_stats", "_batch_norm_with_update_functional", "_batch_norm_no_update"},
        batch_norm_rule);
    add({"native_layer_norm"}, layer_norm_rule);
    add({"native_group_norm"}, group_norm_rule);
    add({"nll_loss_forward", "nll_loss2d_forward"}, [](const Forward& f) {
      return f.run(f.name_has("2d") ? "nll_loss2d_backward" : "nll_loss_backward", {f.g}, 0, 5, {f.call.results[1]});
    });
    add({"max_pool2d_with_indices", "max_pool3d_with_indices"},
        [](const Forward& f) { return f.run(f.backward_name(), {f.g}, 0, 6, {f.call.results[1]}); });
    add({"adaptive_max_pool2d", "adaptive_max_pool3d"}, [](const Forward& f) {
      return f.run(f.backward_name(), {f.g, f[0], f.call.results[1]});
    });
    add({"_scaled_dot_product_flash_attention_for_cpu"}, attention_rule);
    add({"embedding"}, embedding_rule);
    add({"_embedding_bag"}, [](const Forward& f) {
      const Vals& results = f.call.results;
      return f.run(f.backward_name(), {f.g, f[1], f[2], results[1], results[2], results[3], f.tensor(0).size(0)}, 3, 7,
                   {f[8]});
    });
    add({"native_dropout"}, dropout_rule);
    add({"max.dim", "min.dim"}, indexed_extreme_rule);
    add({"logsumexp"}, logsumexp_rule);
    add({"special_entr"}, [](const Forward& f) { return Vals{widen(f.g) * (-1 - log(widen(f.tensor(0))))}; });
    add({"var.correction", "std.correction", "var_mean.correction", "std_mean.correction"}, spread_rule);
    return table;
  }();
  return rules;
}

// From a gradient for each argument to one for each tensor among them. Nothing if a wanted one is missing.
std::optional<Vals> for_each_tensor(const Pullback& call, const Vals& by_argument) {
  Vals gradients;
  for (size_t i = 0; i < call.args.size(); ++i) {
    for (const Val x : tensors_in(call.args[i])) {
      const bool is_wanted = call.wanted[gradients.size()];
      if (is_wanted && (i >= by_argument.size() || !by_argument[i])) return std::nullopt;
      const bool is_broadcast = is_wanted && by_argument[i].count() != x.count();
      gradients.push_back(!is_wanted     ? Val{}
                          : is_broadcast ? sum_to(by_argument[i], x.sizes())
                                         : reshape(by_argument[i], x.sizes()));
    }
  }
  return gradients;
}

}  // namespace

Vals op_gradients(Program& program, std::string_view name, const Pullback& call) {
  const auto rule = op_rules().find(name);
  const auto is_present = [](Val x) { return static_cast<bool>(x); };
  const auto tangents = std::ranges::count_if(call.tangents, is_present);
  if (rule != op_rules().end() && (rule->second == spread_rule ? tangents > 0 : call.tangents[0] && tangents == 1)) {
    if (std::optional<Vals> gradients = for_each_tensor(call, rule->second(Forward(program, name, call)))) {
      return *gradients;
    }
  }
  return pull_back(program, op_function(name), call);
}

}  // namespace weft::ops
