// Batch, layer, RMS and group norm. All that is per channel or per row is computed at that size, so that a full-size
// pass is one or two multiply-adds.
#include <limits>

#include "ops/aten/families.h"
#include "ops/builder/reduce.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// A norm's input, and access to the optional tensors that go with it. A short float input may have float32 parameters.
class Normalised {
 public:
  Normalised(const Call& c, int64_t lowest_rank)
      : call_(&c),
        given_(expect_rank(expect_float(c.self(), "input"), "input", lowest_rank, INT64_MAX)),
        parameter_type_(given_.dtype()) {}

  Val x() const { return widen(given_); }
  Val gradient() const { return widen_as(expect_sizes(call_->grad(), "gradient", given_.sizes()), x().dtype()); }

  // Widened, and absent for None.
  Val optional(Name name, const Dims& sizes) { return call_->has(name) ? required(name, sizes) : Val{}; }
  Val required(Name name, const Dims& sizes) {
    const Val parameter = call_->tensor(name);
    if (parameter.dtype() != x().dtype()) expect_dtype(parameter, name, given_.dtype());
    check(parameter.count() == element_count(sizes), "got ", name, " ", parameter, ", expected sizes ", sizes);
    parameter_type_ = promote(parameter_type_, parameter.dtype());
    return widen(reshape(parameter, sizes));
  }

  Val as_input(Val result) const { return cast(result, given_.dtype()); }
  // In the dtype of the parameters that were read.
  Val as_parameter(Val result, const Dims& sizes) const { return cast(reshape(result, sizes), parameter_type_); }

 private:
  const Call* call_;
  Val given_;
  DType parameter_type_;
};

Val scaled(Val x, Val optional_weight) { return optional_weight ? x * optional_weight : x; }

// Leaves out the gradients that the output mask does not ask for.
Vals masked(const Call& c, Vals gradients) {
  const Dims wanted = c.integers("output_mask", std::ssize(gradients));
  for (size_t k = 0; k < gradients.size(); ++k) {
    if (wanted[k] == 0) gradients[k] = {};
  }
  return gradients;
}

struct Affine {
  Val scale;
  Val shift;
};

Affine normalising(Val mean, Val invstd, Val weight, Val bias) {
  const Val scale = scaled(invstd, weight);
  return {scale, bias ? fma(-mean, scale, bias) : -mean * scale};
}

Dims all_but_channels(Val x) { return joined({0}, axis_range(2, x.rank())); }

Val per_channel(Val vector, Val x) { return along(vector, 1, x.rank()); }

Val batch_normalised(Normalised& n, Val mean, Val invstd) {
  const Val x = n.x();
  const Val weight = n.optional("weight", {x.size(1)});
  const Affine affine = normalising(mean, invstd, weight, n.optional("bias", {x.size(1)}));
  return n.as_input(fma(x, per_channel(affine.scale, x), per_channel(affine.shift, x)));
}

Val batch_norm_elemt(const Call& c) {
  Normalised n(c, 2);
  const Dims channels{n.x().size(1)};
  const Val mean = n.required("mean", channels);
  return batch_normalised(n, mean, n.required("invstd", channels));
}

// (output, mean, inverse deviation, running mean, running variance)
Vals batch_norm(const Call& c) {
  const bool has_running = c.has("running_mean") || c.has("running_var");
  const bool training = c.flag("training");
  Normalised n(c, 2);
  const Val x = n.x();
  const Dims channels{x.size(1)};
  check(training || has_running, "got no running statistics, expected them outside training");
  const Val running_mean = has_running ? n.required("running_mean", channels) : Val{};
  const Val running_variance = has_running ? n.required("running_var", channels) : Val{};
  const Val eps = c.number("eps");
  if (!training) {
    const Val y = batch_normalised(n, running_mean, rsqrt(running_variance + eps));
    const Val nothing = n.as_parameter(zeros(x, {0}), {0});
    return {y, nothing, nothing, c.tensor("running_mean"), c.tensor("running_var")};
  }

  check(x.count() > 0, "got ", c.self(), ", expected at least one element in training");
  const Moments m = moments(x, all_but_channels(x));
  const Val mean = reshape(m.mean, channels);
  const Val invstd = reshape(rsqrt(m.variance() + eps), channels);
  const Val y = batch_normalised(n, mean, invstd);
  const auto updated = [&](Name name, Val running, Val current) {
    if (!running) return running;
    const Val momentum = c.number("momentum");
    return cast(fma(reshape(current, channels), momentum, running * (1 - momentum)), c.tensor(name).dtype());
  };
  return {y, n.as_parameter(mean, channels), n.as_parameter(invstd, channels),
          updated("running_mean", running_mean, mean), updated("running_var", running_variance, m.variance(1))};
}

Vals without_update(const Call& c) {
  const Vals results = batch_norm(c);
  return {results.begin(), results.begin() + 3};
}

// Adds the empty workspace that the newer ops return in fourth place.
Vals with_reserve(Vals results) {
  results.insert(results.begin() + 3, full(results[0].program(), {0}, 0, DType::U8));
  return results;
}

Vals native_batch_norm(const Call& c) {
  const bool writes = (c.has("running_mean") || c.has("running_var")) && c.flag("training");
  if (writes) fail(ErrorKind::Unsupported, "it would write to its running statistics");
  return without_update(c);
}

Vals batch_norm_backward(const Call& c) {
  Normalised n(c, 2);
  const Val x = n.x();
  const Val g = n.gradient();
  const Dims channels{x.size(1)};
  const bool training = c.flag("training");
  const Val mean = n.required(training ? "save_mean" : "running_mean", channels);
  const Val invstd =
      training ? n.required("save_invstd", channels) : rsqrt(n.required("running_var", channels) + c.number("eps"));
  const Val scale = scaled(invstd, n.optional("weight", channels));

  const Dims axes = all_but_channels(x);
  const Val centred = x - per_channel(mean, x);
  const Val dbias = reshape(sum(g, axes), channels);
  const Val dweight = reshape(sum(g * centred, axes), channels) * invstd;
  const Val share = scale / -count_along(x, axes);
  const Val dx = training ? fma(g, per_channel(scale, x),
                                fma(centred, per_channel(dweight * invstd * share, x), per_channel(dbias * share, x)))
                          : g * per_channel(scale, x);
  return masked(c, {n.as_input(dx), n.as_parameter(dweight, channels), n.as_parameter(dbias, channels)});
}

// The rows of a layer or RMS norm, which are the last axes of x.
struct Rows {
  Rows(const Call& c, Val x) : shape(c.integers("normalized_shape")) {
    const int64_t first = x.rank() - std::ssize(shape);
    check(!shape.empty() && first >= 0 && part(x.sizes(), first, x.rank()) == shape, "got the normalised shape ", shape,
          ", expected some last sizes of ", x);
    inner = axis_range(first, x.rank());
    outer = axis_range(0, first);
    statistics = joined(part(x.sizes(), 0, first), Dims(shape.size(), 1));
  }

  Dims shape, inner, outer, statistics;
};

Vals layer_norm(const Call& c) {
  Normalised n(c, 1);
  const Val x = n.x();
  const Rows rows(c, x);
  const Moments m = moments(x, rows.inner);
  for (const Name name : {"weight", "bias"}) expect_sizes(c.optional_tensor(name), name, rows.shape);
  const Val weight = n.optional("weight", rows.shape);
  const Val bias = n.optional("bias", rows.shape);
  const Val invstd = rsqrt(m.variance() + c.number("eps"));
  const Val unit = (x - m.mean) * invstd;
  const Val y = bias ? fma(unit, weight ? Operand(weight) : 1, bias) : scaled(unit, weight);
  const Val mean = m.count > 0 ? m.mean : zeros(x, m.mean.sizes());
  return {n.as_input(y), n.as_parameter(mean, mean.sizes()), n.as_parameter(invstd, mean.sizes())};
}

Vals layer_norm_backward(const Call& c) {
  Normalised n(c, 1);
  const Val g = n.gradient();
  const Rows rows(c, n.x());
  const Val invstd = n.required("rstd", rows.statistics);
  const Val unit = (n.x() - n.required("mean", rows.statistics)) * invstd;
  const Val dunit = scaled(g, n.optional("weight", rows.shape));
  const Val share = invstd / -element_count(rows.shape);
  const Val dx = fma(dunit, invstd, fma(unit, sum(dunit * unit, rows.inner) * share, sum(dunit, rows.inner) * share));
  const auto gradient_of = [&](Name name, Val terms) {
    return cast(reshape(sum(terms, rows.outer), rows.shape), c.tensor(c.has(name) ? name : "self").dtype());
  };
  // In a row of one element the terms cancel, and would leave their rounding error times 1 / sqrt(eps).
  const Val exact = element_count(rows.shape) == 1 ? dunit * unit * 0 : dx;
  return masked(c, {n.as_input(exact), gradient_of("weight", g * unit), gradient_of("bias", g)});
}

// (output, inverse root mean square)
Vals rms_norm(const Call& c) {
  const Normalised n(c, 1);
  const Val x = n.x();
  const Rows rows(c, x);
  const double smallest =
      x.dtype() == DType::F32 ? std::numeric_limits<float>::epsilon() : std::numeric_limits<double>::epsilon();
  const Val scale = rsqrt(mean(x * x, rows.inner) + (c.has("eps") ? Operand(c.number("eps")) : smallest));
  return {n.as_input(scaled(x * scale, expect_sizes(c.optional_tensor("weight"), "weight", rows.shape))), scale};
}

Vals rms_norm_backward(const Call& c) {
  Normalised n(c, 1);
  const Val g = n.gradient();
  const Rows rows(c, n.x());
  const Val scale = n.required("rstd", rows.statistics);
  const Val weight = expect_sizes(c.optional_tensor("weight"), "weight", rows.shape);
  const Val unit = n.x() * scale;
  const Val dunit = scaled(g, weight);
  const Val dx = (dunit - unit * mean(dunit * unit, rows.inner)) * scale;
  const Val dweight = weight ? cast(reshape(sum(g * unit, rows.outer), rows.shape), weight.dtype()) : Val{};
  return masked(c, {n.as_input(dx), dweight});
}

// How the channels of [N, C, ...] fall into groups.
struct Groups {
  Groups(const Call& c, Val x) : spatial(part(x.sizes(), 2, x.rank())) {
    const Dims stated{c.integer("N"), c.integer("C"), c.integer("HxW")};
    const int64_t count = c.integer("group");
    check(stated == Dims{x.size(0), x.size(1), element_count(spatial)}, "got N, C and HxW ", stated,
          ", expected those of ", x);
    check(count > 0 && x.size(1) % count == 0, "got ", count, " groups, expected a divisor of the channels of ", x);
    statistics = {x.size(0), count, 1};
    parameters = {1, count, x.size(1) / count};
    channels = {x.size(0), count, x.size(1) / count};
  }

  // From a tensor that broadcasts to `channels` to one that broadcasts to the input. The cast gives each channel an
  // element of its own, so that a loop over a channels-last input has whole pixels for rows, not single groups.
  Val spread(Val small) const {
    const Val each = emit_one(prim::Cast{}, {expand(small, channels)}, small.dtype(), channels);
    return reshape(each, joined({channels[0], channels[1] * channels[2]}, Dims(spatial.size(), 1)));
  }

  Dims spatial, statistics, parameters, channels;
};

Vals group_norm(const Call& c) {
  Normalised n(c, 2);
  const Val x = n.x();
  const Groups groups(c, x);
  // Channel by channel first, which runs along memory in any layout.
  const Moments within = moments(x, axis_range(2, x.rank()));
  const Moments between = moments(reshape(within.mean, groups.channels), {2});
  const Val squares = fma(between.squares, within.count, sum(reshape(within.squares, groups.channels), {2}));
  const Val mean = between.mean;
  const Val invstd = rsqrt(squares / (within.count * between.count) + c.number("eps"));
  const Val weight = n.optional("weight", groups.parameters);
  const Affine affine = normalising(mean, invstd, weight, n.optional("bias", groups.parameters));
  const Dims saved = part(groups.statistics, 0, 2);
  return {n.as_input(fma(x, groups.spread(affine.scale), groups.spread(affine.shift))), n.as_parameter(mean, saved),
          n.as_parameter(invstd, saved)};
}

Vals group_norm_backward(const Call& c) {
  Normalised n(c, 2);
  const Val x = n.x();
  const Val g = n.gradient();
  const Groups groups(c, x);
  const Val centred = x - groups.spread(n.required("mean", groups.statistics));
  const Val invstd = n.required("rstd", groups.statistics);
  const Val scale = scaled(invstd, n.optional("weight", groups.parameters));

  // Each sample's own share of the parameters' gradients.
  const Dims spatial = axis_range(2, x.rank());
  const Val dbias = reshape(sum(g, spatial), groups.channels);
  const Val dweight = reshape(sum(g * centred, spatial), groups.channels) * invstd;
  const Val share = scale / -(groups.channels[2] * element_count(groups.spatial));
  const Val dx =
      fma(g, groups.spread(scale),
          fma(centred, groups.spread(sum(dweight * share, {2}) * invstd), groups.spread(sum(dbias * share, {2}))));
  const Dims channels{x.size(1)};
  return masked(
      c, {n.as_input(dx), n.as_parameter(sum(dweight, {0}), channels), n.as_parameter(sum(dbias, {0}), channels)});
}

Vals batch_norm_rule(const Forward& f) {
  return f.backward({{"save_mean", f.results[1]}, {"save_invstd", f.results[2]}});
}

Vals group_norm_rule(const Forward& f) { return f.backward({{"mean", f.results[1]}, {"rstd", f.results[2]}}); }

Vals layer_norm_rule(const Forward& f) {
  const Vals gradients = group_norm_rule(f);
  return {gradients[0], {}, gradients[1], gradients[2]};
}

}  // namespace

void add_norms(Registry& table) {
  const auto add_batch_norm = [&](Name name, Name attributes, Name arguments, auto decompose) {
    table.add(text(name, "[backward=native_batch_norm_backward", attributes, "](self, weight, bias, ", arguments,
                   ", momentum, eps)"),
              {Image, Summing, GivesStatistics, batch_norm_rule}, decompose);
  };
  add_batch_norm("native_batch_norm", "", "running_mean, running_var, training", native_batch_norm);
  add_batch_norm("_native_batch_norm_legit_functional", "", "running_mean, running_var, training", batch_norm);
  add_batch_norm("_native_batch_norm_legit_no_training", ",training=0", "running_mean, running_var", without_update);
  add_batch_norm("_native_batch_norm_legit.no_stats", "", "training", without_update);
  add_batch_norm("_batch_norm_with_update_functional", ",training=1", "running_mean, running_var",
                 [](const Call& c) { return with_reserve(batch_norm(c)); });
  add_batch_norm("_batch_norm_no_update", ",training=0", "running_mean, running_var",
                 [](const Call& c) { return with_reserve(without_update(c)); });
  table.declare("batch_norm", {Image, MistracedStrides});
  table.declare("_native_batch_norm_legit _batch_norm_with_update", Summing);
  table.add("batch_norm_elemt(self, weight, bias, mean, invstd, eps)", Image, batch_norm_elemt);
  table.add(
      "native_batch_norm_backward batch_norm_backward(grad, self, weight, running_mean, running_var, save_mean, "
      "save_invstd, training, eps, output_mask)",
      {Image, Summing}, batch_norm_backward);
  table.add("native_layer_norm(self, normalized_shape, weight, bias, eps)", {InFloat32, Summing, layer_norm_rule},
            layer_norm);
  table.add("native_layer_norm_backward(grad, self, normalized_shape, mean, rstd, weight, bias, output_mask)", Summing,
            layer_norm_backward);
  table.add("_fused_rms_norm(self, normalized_shape, weight, eps)", Summing, rms_norm);
  table.add("_fused_rms_norm_backward(grad, self, normalized_shape, rstd, weight, output_mask)", Summing,
            rms_norm_backward);
  table.add("native_group_norm(self, weight, bias, N, C, HxW, group, eps)", {Image, Summing, group_norm_rule},
            group_norm);
  table.add("native_group_norm_backward(grad, self, mean, rstd, weight, N, C, HxW, group, output_mask)",
            {Image, Summing}, group_norm_backward);
  table.declare("layer_norm rms_norm group_norm", InFloat32);
}

}  // namespace weft::ops
