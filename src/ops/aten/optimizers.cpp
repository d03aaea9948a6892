// The steps of torch.optim with fused=True, and of gradient scaling, in their functional forms: each returns the new
// values of the tensors that its in-place form writes.
#include "ops/aten/families.h"
#include "ops/builder/reduce.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

Val only_element(const Call& c, Name name) {
  const Val x = c.operand(name);
  check(x.count() == 1, "got ", name, " ", x, ", expected one element");
  return x.rank() == 0 ? x : reshape(x, {});
}

// A step writes the lists that come before its argument `first_read`: the parameters, their gradients and their state.
// If `found_inf` says that the gradients overflowed, nothing changes.
class Update {
 public:
  Update(const Call& c, Name first_read) : call_(&c) {
    for (size_t i = 0; i < c.op().place_of(first_read); ++i) lists_.push_back(list(c.op().arguments[i]));
    if (c.has("grad_scale")) scale_ = only_element(c, "grad_scale");
    if (c.has("found_inf")) skips_ = eq(only_element(c, "found_inf"), 1);
  }

  size_t count() const { return lists_[0].size(); }

  // The k-th tensor of a list, widened.
  Val get(Name name, size_t k) const {
    const Vals& tensors = lists_[call_->op().place_of(name)];
    check(tensors.size() == count(), "got ", tensors.size(), " tensors as '", name, "', expected ", count());
    return widen(expect_sizes(expect_float(tensors[k], "tensor"), "tensor", lists_[0][k].sizes()));
  }

  void set(Name name, size_t k, Val value) {
    Val& old = lists_[call_->op().place_of(name)][k];
    old = skips_ ? where(skips_, old, cast(value, old.dtype())) : cast(value, old.dtype());
  }

  // Unscaled, and to be descended.
  Val gradient(size_t k) {
    Val g = get("grads", k);
    if (scale_) {
      g = g / cast(scale_, g.dtype());
      set("grads", k, g);
    }
    return call_->flag("maximize") ? -g : g;
  }

  // Numbers that are the same for a whole tensor are worked out in float64.
  Val setting(Name name) const { return as_number(only_element(*call_, name)); }
  Val step_count(size_t k) const {
    const Vals steps = list("state_steps");
    check(steps.size() == count(), "got ", steps.size(), " step counts, expected ", count());
    return as_number(reshape(steps[k], {}));
  }

  Value results() const {
    Value::List lists;
    for (const Vals& tensors : lists_) lists.push_back(Given(tensors).value);
    return {lists};
  }

 private:
  Vals list(Name name) const { return call_->list(name).empty() ? Vals{} : call_->tensors(name); }
  static Val as_number(Val x) { return {x.program(), cast(x, DType::F64).id(), true}; }

  const Call* call_;
  std::vector<Vals> lists_;
  Val scale_, skips_;
};

Val with_decay(Val g, Val parameter, Val decay) {
  return is_constant(decay, 0) ? g : where(eq(decay, 0), g, fma(parameter, decay, g));
}

Value adam_step(const Call& c) {
  Update u(c, "state_steps");
  const Val rate = u.setting("lr");
  const Val beta1 = u.setting("beta1");
  const Val beta2 = u.setting("beta2");
  const Val decay = u.setting("weight_decay");
  for (size_t k = 0; k < u.count(); ++k) {
    Val parameter = u.get("self", k);
    Val g = u.gradient(k);
    if (c.has("decoupled")) {
      parameter = parameter * (1 - rate * decay);
    } else {
      g = with_decay(g, parameter, decay);
    }
    const Val average = fma(g - u.get("exp_avgs", k), 1 - beta1, u.get("exp_avgs", k));
    Val square = fma(g * (1 - beta2), g, u.get("exp_avg_sqs", k) * beta2);
    u.set("exp_avgs", k, average);
    u.set("exp_avg_sqs", k, square);
    if (c.flag("amsgrad")) {
      square = maximum(square, u.get("max_exp_avg_sqs", k));
      u.set("max_exp_avg_sqs", k, square);
    }
    const Val steps = u.step_count(k);
    const Val denominator = sqrt(square) / sqrt(1 - apply("pow", {beta2, steps})) + u.setting("eps");
    u.set("self", k, parameter - average * (rate / (1 - apply("pow", {beta1, steps}))) / denominator);
  }
  return u.results();
}

Value sgd_step(const Call& c) {
  Update u(c, "weight_decay");
  const Val momentum = u.setting("momentum");
  for (size_t k = 0; k < u.count(); ++k) {
    const Val parameter = u.get("self", k);
    Val g = with_decay(u.gradient(k), parameter, u.setting("weight_decay"));
    if (!c.list("momentum_buffer_list").empty()) {
      const Val old = u.get("momentum_buffer_list", k);
      const Val velocity = c.flag("is_first_step") ? g : fma(old, momentum, g * (1 - u.setting("dampening")));
      u.set("momentum_buffer_list", k, velocity);
      g = c.flag("nesterov") ? fma(velocity, momentum, g) : velocity;
    }
    u.set("self", k, parameter - g * u.setting("lr"));
  }
  return u.results();
}

Value adagrad_step(const Call& c) {
  Update u(c, c.has("writes_steps") ? "lr" : "state_steps");
  for (size_t k = 0; k < u.count(); ++k) {
    const Val parameter = u.get("self", k);
    const Val g = with_decay(u.gradient(k), parameter, u.setting("weight_decay"));
    const Val squares = fma(g, g, u.get("state_sums", k));
    const Val rate = u.setting("lr") / (1 + (u.step_count(k) - 1) * u.setting("lr_decay"));
    u.set("state_sums", k, squares);
    u.set("self", k, parameter - g * rate / (sqrt(squares) + u.setting("eps")));
  }
  return u.results();
}

Value unscale(const Call& c) {
  Val found = expect_dtype(c.tensor("found_inf"), "found_inf", DType::F32);
  const Val factor = expect_dtype(only_element(c, "inv_scale"), "inverse scale", DType::F32);
  Vals gradients = c.list("self").empty() ? Vals{} : c.tensors("self");
  for (Val& g : gradients) {
    const Val wide = widen(expect_float(g, "gradient"));
    found = where(call_op(c, "all", {abs(wide) < kInfinity}), found, 1);
    g = cast(wide * factor, g.dtype());
  }
  return {Value::List{Given(gradients).value, {found}}};
}

// (scale, steps since it last changed)
Vals update_scale(const Call& c) {
  const Val scale = expect_dtype(c.self(), "scale", DType::F32);
  const Val steps = expect_dtype(c.tensor("growth_tracker"), "growth tracker", DType::I32) + 1;
  const Val overflowed = ne(only_element(c, "found_inf"), 0);
  const Val is_due = eq(only_element(c, "growth_tracker") + 1, c.number("growth_interval"));
  const Val grown = scale * c.number("scale_growth_factor");
  return {where(overflowed, scale * c.number("scale_backoff_factor"),
                where(is_due & (abs(grown) < kInfinity), grown, scale)),
          where(overflowed | is_due, 0, steps)};
}

}  // namespace

void add_optimizers(Registry& table) {
  table.add(
      "_fused_adam _fused_adam.tensor_lr _fused_adamw[decoupled] _fused_adamw.tensor_lr[decoupled]"
      "(self, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps, lr, beta1, beta2, weight_decay, eps, "
      "amsgrad, maximize, grad_scale, found_inf)",
      adam_step);
  table.add(
      "_fused_sgd _fused_sgd.tensor_lr(self, grads, momentum_buffer_list, weight_decay, momentum, lr, dampening, "
      "nesterov, maximize, is_first_step, grad_scale, found_inf)",
      sgd_step);
  table.add(
      "_fused_adagrad[writes_steps] _fused_adagrad.tensor_lr"
      "(self, grads, state_sums, state_steps, lr, lr_decay, weight_decay, eps, maximize, grad_scale, found_inf)",
      adagrad_step);
  table.add("_amp_foreach_non_finite_check_and_unscale(self, found_inf, inv_scale)", unscale);
  table.add(
      "_amp_update_scale(self, growth_tracker, found_inf, scale_growth_factor, scale_backoff_factor, growth_interval)",
      update_scale);
}

}  // namespace weft::ops
