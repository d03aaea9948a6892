// The whole-layer ops that nn.MultiheadAttention and nn.TransformerEncoderLayer call in inference.
#include <cmath>

#include "ops/aten/families.h"
#include "ops/builder/reduce.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// Over the last axis of [batch, length, features].
Val linear(const Call& c, Val x, Val weight, Val bias) {
  const Val rows = reshape(x, {x.size(0) * x.size(1), x.size(2)});
  const Val y = call_op(c, "addmm", {bias, rows, transpose(expect_rank(weight, "weight", 2), 0, 1), 1, 1});
  return reshape(y, with_size(x.sizes(), 2, y.size(1)));
}

// The mask is true where a key is hidden.
class MultiHead {
 public:
  explicit MultiHead(const Call& c) : call_(&c), width_(c.integer("embed_dim")), heads_(c.integer("num_heads")) {
    check(width_ > 0 && heads_ > 0 && width_ % heads_ == 0, "got ", heads_, " heads, expected a divisor of the width ",
          width_);
    expect_sizes(c.tensor("qkv_weight"), "weight", {checked_mul(3, width_), width_});
    expect_sizes(c.tensor("qkv_bias"), "bias", {3 * width_});
    if (!c.has("mask")) return;
    hidden_ = cast(expect_rank(c.tensor("mask"), "mask", 2, 4), DType::Bool);
    constexpr int64_t kPaddingMask = 1;  // [batch, keys]
    if (hidden_.rank() == 2 && c.has("mask_type") && c.integer("mask_type") == kPaddingMask) {
      hidden_ = unsqueeze(unsqueeze(hidden_, 1), 1);
    }
  }

  // The query, key or value, as [batch, heads, length, features].
  Val project(Val x, int64_t which) const {
    expect_rank(expect_float(x, "input"), "input", 3);
    const Val y = linear(*call_, x, narrow(call_->tensor("qkv_weight"), 0, which * width_, width_),
                         narrow(call_->tensor("qkv_bias"), 0, which * width_, width_));
    return transpose(reshape(y, {x.size(0), x.size(1), heads_, width_ / heads_}), 1, 2);
  }

  Val attend(Val query, Val key, Val value) const {
    const Val q = project(query, 0);
    const Val heads = call_op_for_list(*call_, "_scaled_dot_product_flash_attention_for_cpu",
                                       {q, project(key, 1), project(value, 2), 0.0, false, penalty(q.dtype()), {}})[0];
    return linear(*call_, reshape(transpose(heads, 1, 2), query.sizes()), call_->tensor("proj_weight"),
                  call_->tensor("proj_bias"));
  }

  // [batch, heads, queries, keys], widened.
  Val weights(Val query, Val key) const {
    const Val q = project(query, 0);
    const Val k = transpose(project(key, 1), 2, 3);
    const Dims sizes = with_size(q.sizes(), 3, k.size(3));
    Val scores = emit_sum(prim::MatMul{}, {q, k}, sizes) / std::sqrt(static_cast<double>(q.size(3)));
    if (hidden_) scores = scores + expand(penalty(scores.dtype()), sizes);
    return call_op(*call_, "_safe_softmax", {scores, 3, {}});
  }

 private:
  Val penalty(DType dtype) const { return hidden_ ? cast(where(hidden_, -kInfinity, 0.0), dtype) : Val{}; }

  const Call* call_;
  int64_t width_, heads_;
  Val hidden_;
};

Vals multi_head_attention(const Call& c) {
  const MultiHead layer(c);
  const Val output = layer.attend(c.tensor("query"), c.tensor("key"), c.tensor("value"));
  if (!c.flag("need_weights")) return {output, {}};
  const Val weights = layer.weights(c.tensor("query"), c.tensor("key"));
  return {output, cast(c.flag("average_attn_weights") ? drop_axes(mean(weights, {1}), {1}) : weights, output.dtype())};
}

Val encoder_layer(const Call& c) {
  const MultiHead layer(c);
  const auto attend = [&](Val x) { return layer.attend(x, x, x); };
  const auto feed_forward = [&](Val x) {
    const Val inner = linear(c, x, c.tensor("ffn_weight_1"), c.tensor("ffn_bias_1"));
    return linear(c, call_op(c, c.flag("use_gelu") ? "gelu" : "relu", {inner, "none"}), c.tensor("ffn_weight_2"),
                  c.tensor("ffn_bias_2"));
  };
  const auto residual = [&](Val x, Name weight, Name bias, const auto& block) {
    const auto norm = [&](Val y) {
      return call_op_for_list(c, "native_layer_norm",
                              {y, Dims{y.size(2)}, c.value(weight), c.value(bias), c.value("eps")})[0];
    };
    return c.flag("norm_first") ? x + block(norm(x)) : norm(x + block(x));
  };
  const Val attended = residual(expect_rank(c.self(), "input", 3), "norm_weight_1", "norm_bias_1", attend);
  return residual(attended, "norm_weight_2", "norm_bias_2", feed_forward);
}

}  // namespace

void add_transformers(Registry& table) {
  table.add(
      "_native_multi_head_attention(query, key, value, embed_dim, num_heads, qkv_weight, qkv_bias, proj_weight, "
      "proj_bias, mask, need_weights, average_attn_weights, mask_type)",
      Multiplying, multi_head_attention);
  table.add(
      "_transformer_encoder_layer_fwd(self, embed_dim, num_heads, qkv_weight, qkv_bias, proj_weight, proj_bias, "
      "use_gelu, norm_first, eps, norm_weight_1, norm_bias_1, norm_weight_2, norm_bias_2, ffn_weight_1, ffn_bias_1, "
      "ffn_weight_2, ffn_bias_2, mask, mask_type)",
      encoder_layer);
}

}  // namespace weft::ops
