// Gradients of matrix products, convolutions, pools and attention.
#include "ops/builder/matrices.h"
#include "ops/builder/quantized.h"
#include "ops/builder/reduce.h"
#include "ops/builder/selection.h"
#include "ops/builder/spatial.h"
#include "ops/gradients/primitive_rules.h"
#include "ops/gradients/pull_back.h"

namespace weft::ops {
namespace {

// A product's inputs share a dtype, so a tangent is narrowed to that of the other factor.
Val tangent_as_factor(const NodeTangents& at) { return cast(at.tangents[0], at.inputs[0].dtype()); }

Val without_dead_rows(Val x, const NodeTangents& at) {
  const Val count = at.inputs.back();
  return count.rank() > 0 ? x : where(unsqueeze(iota(x.program(), x.size(0)), 1) < count, x, zeros(x, {}));
}

// Attention by its definition. The query heads that share a key head are stacked as the rows of one matrix.
class PlainAttention {
 public:
  // `in` is as AttentionBackward takes it.
  PlainAttention(const prim::AttentionRule& rule, const Vals& in)
      : scale_(rule.scale.to_double()), query_(in[1].sizes()), k_(widen(in[2])), v_(widen(in[3])) {
    if (rule.dropout != 0) fail(ErrorKind::Unsupported, "attention with dropout has only its own backward op");
    dout_ = stacked(in[0]);
    q_ = stacked(in[1]);
    out_ = stacked(in[4]);
    Val scores = unstacked(matrix_product(q_, transposed(k_))) * scale_ - unsqueeze(in[5], 3);
    if (in.size() > 6) scores = scores + widen(in[6]);
    Val weights = exp(scores);
    if (rule.causal) {
      Program& program = q_.program();
      weights = where(iota(program, k_.size(2)) <= unsqueeze(iota(program, query_[2]), 1), weights, 0);
    }
    weights_ = stacked(weights);
  }

  // (dq, dk, dv, dmask). The tangent of the log-sum-exp may be absent.
  Vals gradients(Val dlog_sums) const {
    Val expected = sum(dout_ * out_, {3});
    if (dlog_sums) expected = expected - stacked(unsqueeze(dlog_sums, 3));
    const Val dscores = weights_ * (matrix_product(dout_, transposed(v_)) - expected);
    return {unstacked(matrix_product(dscores, k_)) * scale_, matrix_product(transposed(dscores), q_) * scale_,
            matrix_product(transposed(weights_), dout_), unstacked(dscores)};
  }

 private:
  Val stacked(Val x) const {
    return reshape(widen(x), {query_[0], k_.size(1), query_[1] / k_.size(1) * query_[2], x.size(3)});
  }
  Val unstacked(Val x) const { return reshape(x, with_size(query_, 3, x.size(3))); }

  double scale_;
  Dims query_;
  Val k_, v_, dout_, q_, out_, weights_;
};

Value::List as_values(const Vals& tensors) {
  Value::List values;
  for (const Val x : tensors) values.push_back({x});
  return values;
}

}  // namespace

// Rounding the activations counts as the identity.
Vals input_gradients(const prim::QuantizedMatMul&, const NodeTangents& at) {
  const bool has_offsets = at.inputs.size() > 3 && at.inputs[3].rank() > 0;
  if (at.wanted[2] || (has_offsets && at.wanted[3])) fail(ErrorKind::Unsupported, "a quantised weight has no gradient");
  const Val g = without_dead_rows(at.tangents[0], at);
  const Panels weight{at.inputs[1], at.inputs[2], has_offsets ? at.inputs[3] : Val{}};
  return {matrix_product(g, dequantized(weight, g.size(1), at.inputs[0].size(1)))};
}

Vals input_gradients(const prim::LiveAttention&, const NodeTangents& /*at*/) {
  fail(ErrorKind::Unsupported, "attention over a cache has no gradient");
}

Vals input_gradients(const prim::MatMul&, const NodeTangents& at) {
  const Val g = without_dead_rows(tangent_as_factor(at), at);
  const Val a = without_dead_rows(at.inputs[0], at);
  const Val b = at.inputs[1];
  const Val da = matrix_product(g, transposed(b));
  // A linear layer's gradient is made the way round that its weight lies.
  const auto* weight_view = b.made_by<prim::View>();
  if (weight_view != nullptr && weight_view->map.steps == std::vector<Dims>{{0, 1}, {1, 0}}) {
    return {da, transposed(matrix_product(transposed(g), a))};
  }
  return {da, matrix_product(transposed(a), g)};
}

Vals input_gradients(const prim::Conv& conv, const NodeTangents& at) {
  const Val g = tangent_as_factor(at);
  const Val x = at.inputs[0];
  const Val weight = at.inputs[1];
  return {emit_sum(prim::ConvInputGrad{conv.geometry}, {g, weight}, x.sizes()),
          emit_sum(prim::ConvWeightGrad{conv.geometry}, {x, g}, weight.sizes())};
}

Vals input_gradients(const prim::ConvInputGrad& conv, const NodeTangents& at) {
  const Val g = tangent_as_factor(at);
  const Val dy = at.inputs[0];
  const Val weight = at.inputs[1];
  Dims convolved = dy.sizes();  // which need not agree with the geometry
  for (int64_t d = 0; d < 3; ++d) {
    const int64_t extent = window_extent(weight.size(d + 2), conv.geometry.dilation[d]);
    convolved[d + 2] = (g.size(d + 2) + 2 * conv.geometry.padding[d] - extent) / conv.geometry.stride[d] + 1;
  }
  return {fitted(emit_sum(prim::Conv{conv.geometry}, {g, weight}, convolved), dy.sizes()),
          emit_sum(prim::ConvWeightGrad{conv.geometry}, {g, fitted(dy, convolved)}, weight.sizes())};
}

Vals input_gradients(const prim::ConvWeightGrad& conv, const NodeTangents& at) {
  const Val g = tangent_as_factor(at);
  const Val x = at.inputs[0];
  const Val dy = at.inputs[1];
  return {emit_sum(prim::ConvInputGrad{conv.geometry}, {dy, g}, x.sizes()),
          emit_sum(prim::Conv{conv.geometry}, {x, g}, dy.sizes())};
}

Vals input_gradients(const prim::MaxPool& pool, const NodeTangents& at) {
  return {emit_sum(prim::MaxPoolBackward{pool.window}, {at.tangents[0], at.outputs[1]}, at.inputs[0].sizes())};
}

Vals input_gradients(const prim::MaxPoolBackward&, const NodeTangents& at) {
  const auto planes = [](Val x) { return reshape(x, {x.size(0), x.size(1), x.size(2) * x.size(3) * x.size(4)}); };
  const Val g = planes(at.tangents[0]);
  return {reshape(gather(g, Selection::elements(g.sizes(), 2, planes(at.inputs[1]))), at.inputs[0].sizes())};
}

Vals input_gradients(const prim::SumPool& pool, const NodeTangents& at) {
  return {emit_sum(prim::SumPoolBackward{pool.window}, {at.tangents[0]}, at.inputs[0].sizes())};
}

Vals input_gradients(const prim::SumPoolBackward& pool, const NodeTangents& at) {
  return {emit_sum(prim::SumPool{pool.window}, {at.tangents[0]}, at.inputs[0].sizes())};
}

Vals input_gradients(const prim::Attention& attention, const NodeTangents& at) {
  const Val q = at.inputs[0];
  const Val out = cast(at.outputs[0], q.dtype());
  const Val dout = at.tangents[0] ? tangent_as_factor(at) : zeros(out, out.sizes());
  Vals in{dout, q, at.inputs[1], at.inputs[2], out, at.outputs[1]};
  const bool has_mask = at.inputs.size() > 3;
  if (has_mask) in.push_back(at.inputs[3]);
  if (at.tangents[1] || (has_mask && at.wanted[3])) {  // the kernel does neither
    Vals gradients = PlainAttention(attention.rule, in).gradients(at.tangents[1]);
    gradients.resize(at.inputs.size());
    return gradients;
  }
  const DType compute = compute_type(q.dtype());
  return emit(q.program(), prim::AttentionBackward{attention.rule}, in,
              {{compute, q.sizes()}, {compute, in[2].sizes()}, {compute, in[3].sizes()}});
}

Vals input_gradients(const prim::AttentionBackward& attention, const NodeTangents& at) {
  const auto definition = [&](Program&, const Value::List& args) {
    Vals gradients = PlainAttention(attention.rule, tensors_in({args})).gradients({});
    gradients.pop_back();
    return Value{as_values(gradients)};
  };
  return pull_back(at.inputs[0].program(), definition, {as_values(at.inputs), {}, at.tangents, at.wanted});
}

}  // namespace weft::ops
