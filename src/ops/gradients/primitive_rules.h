// The gradient of each primitive but Map, Cast and Reshape, which pull_back() handles as it goes.
#pragma once

#include <functional>

#include "ops/builder/views.h"

namespace weft::ops {

// A node, and the tangents of its outputs in their compute types. An absent tangent is zero; at least one is present.
struct NodeTangents {
  Vals inputs;
  Vals outputs;
  Vals tangents;
  std::vector<bool> wanted;  // one for each input
};

// Each gives the gradients of the node's first inputs, of their sizes. One that is not wanted may be absent.
Vals input_gradients(const prim::Assemble& assemble, const NodeTangents& at);
Vals input_gradients(const prim::Gather& read, const NodeTangents& at);
Vals input_gradients(const prim::Scatter& write, const NodeTangents& at);
Vals input_gradients(const prim::Sort& sort, const NodeTangents& at);
Vals input_gradients(const prim::Complex&, const NodeTangents& at);
Vals input_gradients(const prim::Routine& routine, const NodeTangents& at);
Vals input_gradients(const prim::Reduce& reduction, const NodeTangents& at);
Vals input_gradients(const prim::Scan& scan, const NodeTangents& at);
Vals input_gradients(const prim::MatMul&, const NodeTangents& at);
Vals input_gradients(const prim::QuantizedMatMul&, const NodeTangents& at);
Vals input_gradients(const prim::LiveAttention&, const NodeTangents& at);
Vals input_gradients(const prim::Conv& conv, const NodeTangents& at);
Vals input_gradients(const prim::ConvInputGrad& conv, const NodeTangents& at);
Vals input_gradients(const prim::ConvWeightGrad& conv, const NodeTangents& at);
Vals input_gradients(const prim::Attention& attention, const NodeTangents& at);
Vals input_gradients(const prim::AttentionBackward& attention, const NodeTangents& at);
Vals input_gradients(const prim::MaxPool& pool, const NodeTangents& at);
Vals input_gradients(const prim::MaxPoolBackward&, const NodeTangents& at);
Vals input_gradients(const prim::SumPool& pool, const NodeTangents& at);
Vals input_gradients(const prim::SumPoolBackward& pool, const NodeTangents& at);

// The tangent of one view of a tensor.
struct ViewTangent {
  AffineMap map;
  Val tangent;
};

// The gradient of a tensor of `sizes` from those of its views. Views that lie apart, as a split's do, share one pass.
Val gradient_of_views(const std::vector<ViewTangent>& views, const Dims& sizes);
// The view that gives the source back, if this one only reorders and reverses its axes.
std::optional<Placement> inverse_view(const Placement& view, const Dims& source_sizes);

// For each factor, the product of the others in its group. The two functions give each element its group's total.
Val product_of_others(Val factors, const std::function<Val(Val)>& group_sum,
                      const std::function<Val(Val)>& group_product);

// Undoes a broadcast from `sizes`.
Val sum_to(Val x, const Dims& sizes);

}  // namespace weft::ops
