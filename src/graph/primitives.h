// The few operations that devices implement. Everything else decomposes into them. None broadcasts or promotes, and
// none says anything about memory.
#pragma once

#include <array>
#include <string_view>
#include <variant>

#include "core/access.h"
#include "core/scalar.h"

namespace weft {

// An element-wise function, as plain loops over each compute type (see compute_type). A loop is null where the function
// is not defined. `out` may be one of `in`.
struct ElementOp {
  using Loop = void (*)(void* out, const void* const* in, int64_t count);

  std::string_view name;
  int arity;
  int cost;  // roughly, in additions; decides what is recomputed
  Loop f32;
  Loop f64;
  Loop i64;

  Loop loop(DType compute) const {
    if (compute == DType::I64) return i64;
    return compute == DType::F32 ? f32 : f64;
  }
};

// Depth, height and width. Convolution and pooling see every tensor as [N, C, D, H, W].
using Spatial = std::array<int64_t, 3>;

namespace prim {

// The graph's input number `index`.
struct Input {
  int index;
  bool operator==(const Input&) const = default;
};

// A 0-dim value, already rounded to its dtype.
struct Constant {
  Scalar value;
  bool operator==(const Constant&) const = default;
};

// Each element's row-major index, as I64.
struct Iota {
  bool operator==(const Iota&) const = default;
};

// F32: uniform(stream_key(the run's seed, stream), the element's row-major index).
struct Random {
  int64_t stream;
  bool operator==(const Random&) const = default;
};

// One to three inputs with the output's sizes. All are converted to the compute type of the last, and the function's
// result to the output's dtype.
struct Map {
  const ElementOp* op;
  bool operator==(const Map&) const = default;
};

// convert() to the output's dtype.
struct Cast {
  bool operator==(const Cast&) const = default;
};

struct View {
  AffineMap map;
  bool operator==(const View&) const = default;
};

// The same elements in row-major order, whatever their place in memory.
struct Reshape {
  bool operator==(const Reshape&) const = default;
};

enum class Reduction : uint8_t {
  Sum,
  Product,
  Max,  // Max and Min propagate NaN
  Min,
  Moments,  // two outputs: the mean, and the sum of squared deviations from it
};

// The input is F32, F64 or I64 and is not empty. Outputs have its dtype and rank, with size 1 on the reduced axes.
struct Reduce {
  Reduction kind;
  bool operator==(const Reduce&) const = default;
};

// Writes each input, in order, to the view places[i] of the output. Together they cover it. This is cat, pad and
// slice_scatter. No place holds an element twice.
struct Assemble {
  std::vector<AffineMap> places;
  bool operator==(const Assemble&) const = default;
};

// In the products below (MatMul to AttentionBackward) no input is empty. Inputs share a dtype, and outputs have its
// compute type, which a Cast then narrows.

// [batch..., M, K] x [batch..., K, N] -> [batch..., M, N]. A product without a batch may have a row count as its last
// input: a 0-dim I64. The rows from there on are not read, and give zeros.
struct MatMul {
  bool operator==(const MatMul&) const = default;
};

enum class Activations : uint8_t {
  Exact,
  Rounded,  // to int8 first, block by block
  Int8,     // they are whole numbers of that range already
};

// (x [M, K], codes, scales, perhaps offsets, perhaps a row count) -> F32 [M, N]. ops/quantization.h has the format of
// the weight. Only Exact activations go with offsets.
struct QuantizedMatMul {
  Activations activations;
  bool operator==(const QuantizedMatMul&) const = default;
};

// Output position o and tap t read input position o * stride - padding + t * dilation, or zero when that is outside.
struct ConvGeometry {
  Spatial stride;
  Spatial padding;
  Spatial dilation;
  int64_t groups;
  bool operator==(const ConvGeometry&) const = default;
};

// (x [N, C, ...], weight [K, C / groups, ...]) -> y [N, K, ...]
struct Conv {
  ConvGeometry geometry;
  bool operator==(const Conv&) const = default;
};

// (dy, weight) -> dx, which is also the transposed convolution. Positions that no tap reaches are zero. The sizes of dx
// and dy need not agree with the geometry: whatever falls outside either is left out.
struct ConvInputGrad {
  ConvGeometry geometry;
  bool operator==(const ConvInputGrad&) const = default;
};

// (x, dy) -> dweight
struct ConvWeightGrad {
  ConvGeometry geometry;
  bool operator==(const ConvWeightGrad&) const = default;
};

struct AttentionRule {
  Scalar scale;
  bool causal;  // query i sees keys 0 to i
  // Unless it is 0 there is one more input, a Bool [B, H, L, S]. Weights where that is false are dropped after the
  // softmax, and the others divided by 1 - dropout.
  double dropout = 0;

  size_t extra_inputs() const { return dropout != 0 ? 1 : 0; }
  bool operator==(const AttentionRule&) const = default;
};

// (q [B, H, L, E], k [B, G, S, E], v [B, G, S, F], and perhaps a float mask [B, H, L, S] to add to the scores)
// -> (out [B, H, L, F], log-sum-exp of the scores [B, H, L]). Head h uses key head h / (H / G). A row whose scores are
// all -inf gives zeros in both outputs.
struct Attention {
  AttentionRule rule;
  bool operator==(const Attention&) const = default;
};

// (dout, q, k, v, out, log-sum-exp in the compute type, and perhaps the mask) -> (dq, dk, dv)
struct AttentionBackward {
  AttentionRule rule;
  bool operator==(const AttentionBackward&) const = default;
};

// Attention over a cache with room to spare: (q, k, v, query count, key count, and perhaps the mask) -> out. The counts
// are 0-dim I64. Queries past theirs give zeros, and keys past theirs are not read. Nor need a key be read that a query
// does not see, so it is left open whether a NaN there shows.
struct LiveAttention {
  AttentionRule rule;
  bool operator==(const LiveAttention&) const = default;
};

// As ConvGeometry, or if adaptive: output o of O covers [floor(o * I / O), ceil((o + 1) * I / O)) of I inputs.
struct PoolWindow {
  Spatial kernel;
  Spatial stride;
  Spatial padding;
  Spatial dilation;
  bool adaptive;
  bool operator==(const PoolWindow&) const = default;
};

// x -> (maxima, their I64 row-major positions in D x H x W). The first of equal values wins, and the last NaN.
struct MaxPool {
  PoolWindow window;
  bool operator==(const MaxPool&) const = default;
};

// (dy, positions) -> dx. A position outside D x H x W raises an Index error.
struct MaxPoolBackward {
  PoolWindow window;
  bool operator==(const MaxPoolBackward&) const = default;
};

// x -> each window's sum, in the compute type. Average pooling divides it afterwards.
struct SumPool {
  PoolWindow window;
  bool operator==(const SumPool&) const = default;
};

// dy -> dx, in the compute type: for each position, the sum over the windows that hold it.
struct SumPoolBackward {
  PoolWindow window;
  bool operator==(const SumPoolBackward&) const = default;
};

// Links a table to a space of positions, over which the I64 index tensors run. Position p means the table's element at
// index[j][p] on axis indexed[j], and at p[d] on axis walks[d] wherever that is not -1. An index out of range raises an
// Index error.
struct Indexing {
  Dims indexed;
  Dims walks;
  bool wraps_negative;
  bool operator==(const Indexing&) const = default;
};

// (table, indices...) -> the element for each position
struct Gather {
  Indexing indexing;
  bool operator==(const Gather&) const = default;
};

enum class Combine : uint8_t { Replace, Add, Multiply, Max, Min };

// (table, updates, indices...) -> the table with the updates combined into it, in row-major order of their positions.
// Its kernels work in place: they find the table already in the output, and do not read input 0.
struct Scatter {
  Indexing indexing;
  Combine combine;
  bool operator==(const Scatter&) const = default;
};

// An inclusive running Sum or Product of F32, F64 or I64 along an axis.
struct Scan {
  Reduction kind;
  int64_t axis;
  bool operator==(const Scan&) const = default;
};

// x -> (values, I64 positions), stable, with NaN the largest. The outputs may be shorter on `axis`: a stretch of that
// order, from `first` on.
struct Sort {
  int64_t axis;
  bool descending;
  int64_t first = 0;
  bool operator==(const Sort&) const = default;
};

// (real parts, imaginary parts). It is the only node that gives a complex value, and no node reads one, so no plan
// holds it.
struct Complex {
  bool operator==(const Complex&) const = default;
};

// Work for which the CPU has a kernel of its own. graph/routines.h has the names and their contracts. No operand is
// empty.
struct Routine {
  std::string_view name;
  std::vector<Scalar> options;
  double work = 0;  // in multiply-adds, where it is more than reading the operands

  int64_t option(size_t index) const { return options[index].to_int(); }
  bool operator==(const Routine&) const = default;
};

}  // namespace prim

using Primitive =
    std::variant<prim::Input, prim::Constant, prim::Iota, prim::Random, prim::Map, prim::Cast, prim::View,
                 prim::Reshape, prim::Reduce, prim::Assemble, prim::MatMul, prim::Conv, prim::ConvInputGrad,
                 prim::ConvWeightGrad, prim::Attention, prim::AttentionBackward, prim::MaxPool, prim::MaxPoolBackward,
                 prim::SumPool, prim::SumPoolBackward, prim::Gather, prim::Scatter, prim::Scan, prim::Sort,
                 prim::QuantizedMatMul, prim::LiveAttention, prim::Complex, prim::Routine>;

template <class... Primitives>
bool is_any_of(const Primitive& primitive) {
  return (std::holds_alternative<Primitives>(primitive) || ...);
}

inline bool is_matrix_product(const Primitive& primitive) {
  return is_any_of<prim::MatMul, prim::QuantizedMatMul>(primitive);
}

inline bool has_dropout(const Primitive& primitive) {
  if (const auto* const forward = std::get_if<prim::Attention>(&primitive)) return forward->rule.dropout != 0;
  const auto* const backward = std::get_if<prim::AttentionBackward>(&primitive);
  return backward != nullptr && backward->rule.dropout != 0;
}

std::string_view primitive_name(const Primitive& primitive);

}  // namespace weft
