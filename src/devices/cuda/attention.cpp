// cuDNN runs attention as one kernel only if it knows the graph of operations. So these have the shape that its manual
// and its own front end give them, down to the types of the values that are never stored.
#include <limits>

#include "core/error.h"
#include "devices/cuda/attention_masks.h"
#include "devices/cuda/operations.h"

namespace weft::cuda::dnn {
namespace {

constexpr int64_t kRowAlignment = 8;  // in elements
constexpr int64_t kWidestHead = 256;
constexpr int64_t kWidestHeadForGradients = 128;

bool has_aligned_rows(const Operand& heads) {
  const auto [sizes, strides] = heads.access.layout();
  return strides[3] == 1 &&
         std::gcd(std::gcd(heads.access.offset, sizes[3]), std::gcd(std::gcd(strides[0], strides[1]), strides[2])) %
                 kRowAlignment ==
             0;
}

void expect_rows(const Operand& heads, int64_t widest) {
  const auto [sizes, strides] = heads.access.layout();
  if (has_aligned_rows(heads) && sizes[3] <= widest) return;
  fail(ErrorKind::Unsupported, "got sizes ", sizes, " and strides ", strides, ", expected rows of up to ", widest,
       " adjacent elements that start and end at multiples of ", kRowAlignment);
}

void refuse_if(bool condition, const char* reason) {
  if (condition) fail(ErrorKind::Unsupported, reason);
}

class AttentionBuilder {
 public:
  AttentionBuilder(const gpu::Offer& offer, NarrowOutputs& outputs)
      : offer_(offer), outputs_(outputs), masks_(offer.call), type_(tensor_type(offer.call.inputs[0].dtype)) {}

  Operations forward() && {
    const std::vector<Operand>& in = offer_.call.inputs;
    const int scores = hide_future(biased(scaled(matmul(heads(in[0]), transposed(heads(in[1]))))));
    const int top = reduce(kMax, scores);
    const int weights = map(kExp, {map(kSubtract, {scores, top})});
    const int total = reduce(kSum, weights);
    const Operand& log_sums = offer_.call.outputs[1];
    map(kAdd, {top, map(kLog, {total})}, per_query(log_sums.buffer != kNoBuffer ? log_sums : scratch_like(log_sums)));
    const int shares = made_up(dropped(map(kDivide, {weights, total})));
    graph_.values[shares].type = type_;
    matmul(shares, heads(in[2]), output(0));
    return std::move(graph_);
  }

  // With no float32 sum of the queries' gradient in the graph, cuDNN takes its kernels that use no atomics.
  Operations backward() && {
    const std::vector<Operand>& in = offer_.call.inputs;
    const auto input = [&](size_t i) { return heads(in[i]); };
    const int dout = input(0);
    const int q = input(1);
    const int k_transposed = transposed(input(2));
    const int expected = map(kMultiply, {reduce(kSum, map(kMultiply, {dout, input(4)})), number(share_kept())},
                             per_query(scratch_like(in[5])));
    const int scores = biased(scaled(matmul(q, k_transposed)));
    const int weights = map(kExp, {hide_future(map(kSubtract, {scores, per_query(in[5])}))});
    for_key_heads(reshaped(made_up(dropped(weights)), type_), dout, output(2));
    const int surprise = map(kSubtract, {dropped(matmul(dout, transposed(input(3)))), expected});
    const int slopes = scaled(made_up(map(kMultiply, {surprise, weights})));
    for_key_heads(reshaped(slopes, type_), q, output(1));
    matmul(slopes, reshaped(k_transposed, type_), output(0));
    return std::move(graph_);
  }

 private:
  Dims sizes(int value) const { return graph_.values[value].layout.sizes; }
  int add_virtual(const Dims& sizes, int type = kFloat32) { return graph_.add({type, Layout::contiguous(sizes)}); }
  int number(float value) { return graph_.add({kFloat32, Layout::contiguous({1, 1, 1, 1}), -1, value}); }

  int heads(const Operand& operand) { return graph_.add(operand, identity_order(4)); }

  int output(size_t index) {
    const Operand& wide = offer_.call.outputs[index];
    const Dims order = has_aligned_rows(wide) ? order_of(wide.access.layout()) : identity_order(4);
    return heads(outputs_.place(wide, order, has_aligned_rows));
  }

  Operand scratch_like(const Operand& log_sums) const {
    return offer_.buffers.add_temporary(-1, DType::F32, Layout::contiguous(log_sums.access.sizes()), false);
  }

  int per_query(Operand operand) {
    const Layout layout = operand.access.layout();
    if (!lies_as(layout, Layout::contiguous(layout.sizes)) || operand.access.offset % kRowAlignment != 0) {
      fail(ErrorKind::Unsupported, "the log-sum-exp is not contiguous and aligned");
    }
    operand.access.axes.emplace_back();
    return graph_.add(operand, identity_order(4));
  }

  int transposed(int value) {
    Layout& layout = graph_.values[value].layout;
    std::swap(layout.sizes[2], layout.sizes[3]);
    std::swap(layout.strides[2], layout.strides[3]);
    return value;
  }

  // A transpose that is an operation.
  int reshaped(int value, int type) {
    const int result = transposed(graph_.add({type, graph_.values[value].layout}));
    graph_.list.push_back({kReshapeOp, {value, result}});
    return result;
  }

  int matmul(int left, int right, int result = -1) {
    Dims product = sizes(left);
    product[3] = sizes(right)[3];
    if (result < 0) result = add_virtual(product);
    graph_.list.push_back({kMatmulOp, {left, right, result}});
    return result;
  }

  // Along the last axis.
  int reduce(int mode, int value) {
    Dims kept = sizes(value);
    kept[3] = 1;
    const int result = add_virtual(kept);
    graph_.list.push_back({kReductionOp, {value, result}, kFloat32, mode});
    return result;
  }

  int map(int mode, std::vector<int> values, int result = -1, int compute_type = kFloat32, int64_t axis = -1) {
    if (result < 0) result = add_virtual(sizes(values[0]), compute_type);
    values.push_back(result);
    graph_.list.push_back({kPointwiseOp, std::move(values), compute_type, mode, axis});
    return result;
  }

  int scaled(int value) { return map(kMultiply, {value, number(static_cast<float>(masks_.rule.scale.to_double()))}); }

  int biased(int scores) {
    if (!masks_.added) return scores;
    Operand bias = offer_.call.inputs[*masks_.added];
    refuse_if(offer_.buffers[bias.buffer].format != kBiasFormat, "the mask was not made finite");
    for (Axis& axis : bias.access.axes) {
      if (axis_offset(axis, axis_size(axis) - 1) == 0) axis = {};
    }
    return map(kAdd, {scores, heads(bias)});
  }

  int dropped(int value) {
    if (!masks_.kept) return value;
    const Operand& kept = offer_.call.inputs[*masks_.kept];
    refuse_if(kept.dtype == DType::Bool, "dropout's mask was not made of floats");
    if (kept_ < 0) kept_ = heads(kept);
    return map(kMultiply, {value, kept_});
  }

  float share_kept() const { return static_cast<float>(1 - masks_.rule.dropout); }
  // For what was dropped.
  int made_up(int value) { return masks_.kept ? map(kMultiply, {value, number(1 / share_kept())}) : value; }

  int hide_future(int scores) {
    if (!masks_.rule.causal) return scores;
    const int query = map(kIndex, {scores}, -1, kInt32, 2);
    const int key = map(kIndex, {scores}, -1, kInt32, 3);
    const int is_seen = map(kAtLeast, {query, key}, -1, kBoolean);
    return map(kSelect, {scores, number(std::numeric_limits<float>::lowest()), is_seen});
  }

  // A product that is summed over the heads that share their keys.
  void for_key_heads(int left, int right, int result) {
    if (sizes(left)[1] == sizes(result)[1]) {
      matmul(left, right, result);
      return;
    }
    const int for_each_head = matmul(left, right);
    graph_.values[for_each_head].type = type_;
    graph_.list.push_back({kReductionOp, {for_each_head, result}, kFloat32, kSum});
  }

  const gpu::Offer& offer_;
  NarrowOutputs& outputs_;
  MaskInputs masks_;
  int type_;
  int kept_ = -1;
  Operations graph_;
};

}  // namespace

void expect_attention(const KernelCall& call) {
  const MaskInputs masks(call);
  const bool is_forward = is_any_of<prim::Attention>(call.primitive);
  refuse_if(!is_short_float(call.inputs[0].dtype), "its attention takes only float16 and bfloat16");
  refuse_if(masks.added && masks.rule.causal, "there is a mask besides the causal one");
  refuse_if(axis_size(call.inputs[2].access.axes[2]) == 1, "there is only one key");
  refuse_if(!(masks.rule.scale.to_double() > 0), "the scale is not positive");
  for (const Operand& heads : std::span(call.inputs).first(is_forward ? 3 : 5)) {
    expect_rows(heads, is_forward ? kWidestHead : kWidestHeadForGradients);
  }
}

Operations describe_attention(const gpu::Offer& offer, NarrowOutputs& outputs) {
  AttentionBuilder builder(offer, outputs);
  return is_any_of<prim::Attention>(offer.call.primitive) ? std::move(builder).forward()
                                                          : std::move(builder).backward();
}

}  // namespace weft::cuda::dnn
