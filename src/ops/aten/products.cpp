// Matrix products and attention.
#include <algorithm>
#include <cmath>

#include "ops/aten/families.h"
#include "ops/builder/complex.h"
#include "ops/builder/quantized.h"
#include "ops/builder/reduce.h"
#include "ops/builder/views.h"
#include "ops/quantization.h"

namespace weft::ops {
namespace {

// In the compute type. A vector on either side is a matrix of one row or column, whose axis the result lacks.
Val product(Val a, int64_t a_rank, Val b, int64_t b_rank) {
  expect_rank(a, "first operand", a_rank);
  expect_dtype(expect_rank(b, "second operand", b_rank), "second operand", a.dtype());
  check(a.dtype() != DType::Bool, "got bool operands, expected integers or floats");
  check(a.size(-1) == b.size(b_rank == 1 ? 0 : -2) && (a_rank < 3 || a.size(0) == b.size(0)), "got ", a, " and ", b,
        ", expected sizes that can be multiplied");
  if (a_rank == 1) return total(cast(a, compute_type(a.dtype())) * cast(b, compute_type(a.dtype())));
  const Val matrix = b_rank == 1 ? unsqueeze(b, 1) : b;
  const Val result = emit_sum(prim::MatMul{}, {a, matrix}, with_size(a.sizes(), a_rank - 1, matrix.size(-1)));
  return b_rank == 1 ? drop_axes(result, {1}) : result;
}

template <int64_t kFirstRank, int64_t kSecondRank>
Val multiply(const Call& c) {
  return cast(product(c.has("conjugates") ? conj(c.self()) : c.self(), kFirstRank, c.tensor("mat2"), kSecondRank),
              c.self().dtype());
}

// beta * self + alpha * result. With a beta of 0, NaN in self is ignored.
Val added(const Call& c, Val result, DType dtype) {
  const Val x = cast(c.self(), result.dtype());
  const Val beta = fill_value(c.number("beta"), result.dtype());
  const Val alpha = fill_value(c.number("alpha"), result.dtype());
  const Val addend = expand(where(eq(beta, 0), false, x * beta), result.sizes());
  return cast(is_constant(beta, 0) ? result * alpha : fma(result, alpha, addend), dtype);
}

template <int64_t kFirstRank, int64_t kSecondRank>
Val multiply_add(const Call& c) {
  const DType dtype = expect_dtype(c.self(), "addend", c.tensor("mat1").dtype()).dtype();
  const Val result = product(c.tensor("mat1"), kFirstRank, c.tensor("mat2"), kSecondRank);
  return added(c, c.has("sums_batch") ? drop_axes(sum(result, {0}), {0}) : result, dtype);
}

Val addr(const Call& c) {
  const DType dtype = result_type({c.self(), c.tensor("vec1"), c.tensor("vec2")});
  const Val column = unsqueeze(widen_as(expect_rank(c.tensor("vec1"), "first vector", 1), dtype), 1);
  return added(c, column * widen_as(expect_rank(c.tensor("vec2"), "second vector", 1), dtype), dtype);
}

// Heads that were repeated for the queries which share them, as they were before that.
Val before_repeating(Val heads) {
  const Val repeated = heads.made_by<prim::Reshape>() != nullptr ? heads.source() : heads;
  const auto* view = repeated.made_by<prim::View>();
  if (view == nullptr || repeated.rank() != 5 || repeated.size(0) != heads.size(0) || heads.count() == 0 ||
      part(repeated.sizes(), 3, 5) != part(heads.sizes(), 2, 4) || view->map.steps[2] != Dims(view->map.start.size())) {
    return heads;
  }
  return ops::view(repeated, Placement::whole(repeated.sizes()).select(2, 0));
}

struct AttentionOperands {
  explicit AttentionOperands(const Call& c)
      : q(expect_rank(expect_float(c.tensor("query"), "query"), "query", 4)),
        k(expect_rank(expect_dtype(c.tensor("key"), "key", q.dtype()), "key", 4)),
        v(expect_rank(expect_dtype(c.tensor("value"), "value", q.dtype()), "value", 4)),
        mask(expect_float(c.optional_tensor("attn_mask"), "mask")),
        dtype(mask ? promote(q.dtype(), mask.dtype()) : q.dtype()),
        rows(part(q.sizes(), 0, 3)),
        output(joined(rows, {v.size(3)})) {
    check(k.size(0) == q.size(0) && k.size(3) == q.size(3) && part(k.sizes(), 0, 3) == part(v.sizes(), 0, 3) &&
              (k.size(1) > 0 ? q.size(1) % k.size(1) == 0 : q.size(1) == 0),
          "got query ", q, ", key ", k, " and value ", v,
          ", expected [B, H, L, E], [B, G, S, E] and [B, G, S, F], where G divides H");
    const double dropout = c.real("dropout_p");
    check(c.has("kept") ? dropout > 0 && dropout < 1 : dropout == 0, "got dropout ", dropout,
          c.has("kept") ? ", expected more than 0 and less than 1" : ", expected 0");
    kept = expect_sizes(expect_dtype(c.optional_tensor("kept"), "dropout mask", DType::Bool), "dropout mask",
                        joined(rows, {k.size(2)}));
    if (mask) mask = expand(cast(mask, dtype), joined(rows, {k.size(2)}));
    const double scale = c.has("scale") ? c.real("scale") : 1 / std::sqrt(static_cast<double>(q.size(3)));
    rule = {scale, c.flag("is_causal"), dropout};
    if (q.size(3) == 0 && v.size(3) > 0) fail(ErrorKind::Unsupported, "the queries have no features");
  }

  AttentionOperands& with_shared_heads() {
    const auto [keys, values] = std::pair{before_repeating(k), before_repeating(v)};
    if (keys.size(1) == values.size(1)) std::tie(k, v) = std::pair{keys, values};
    return *this;
  }

  bool is_empty() const { return q.count() == 0 || v.count() == 0; }

  // Adds the masks to a primitive's other inputs.
  Vals with_mask(Vals inputs) const {
    if (mask) inputs.push_back(mask);
    if (kept) inputs.push_back(kept);
    return inputs;
  }

  Val q, k, v, mask, kept;
  DType dtype;  // that the primitive's inputs share
  Dims rows, output;
  prim::AttentionRule rule{};
};

Vals attention(const Call& c) {
  const AttentionOperands a = AttentionOperands(c).with_shared_heads();
  const DType log_sum_type = wide_type(a.q.dtype());
  if (a.is_empty()) return {zeros(a.q, a.output), full(c.program(), a.rows, 0, log_sum_type)};
  const DType compute = compute_type(a.dtype);
  const Vals inputs = a.with_mask({cast(a.q, a.dtype), cast(a.k, a.dtype), cast(a.v, a.dtype)});
  const Vals results = emit(c.program(), prim::Attention{a.rule}, inputs, {{compute, a.output}, {compute, a.rows}});
  return {cast(results[0], a.q.dtype()), cast(results[1], log_sum_type)};
}

Vals attention_backward(const Call& c) {
  const AttentionOperands a(c);
  const DType compute = compute_type(a.dtype);
  const Vals inputs =
      a.with_mask({cast(expect_sizes(c.grad(), "gradient", a.output), a.dtype), cast(a.q, a.dtype), cast(a.k, a.dtype),
                   cast(a.v, a.dtype), cast(expect_sizes(c.tensor("out"), "output", a.output), a.dtype),
                   cast(expect_sizes(c.tensor("logsumexp"), "log-sum-exp", a.rows), compute)});
  if (a.is_empty()) return {zeros(a.q, a.q.sizes()), zeros(a.k, a.k.sizes()), zeros(a.v, a.v.sizes())};
  Vals gradients = emit(c.program(), prim::AttentionBackward{a.rule}, inputs,
                        {{compute, a.q.sizes()}, {compute, a.k.sizes()}, {compute, a.v.sizes()}});
  for (Val& gradient : gradients) gradient = cast(gradient, a.q.dtype());
  return gradients;
}

// A number or a 0-dim tensor, or else `all`.
Val count_of(const Call& c, Name name, int64_t all) {
  if (!c.has(name)) return full(c.program(), {}, all, DType::I64);
  const Val count = c.number(name);
  check(is_integer(count.dtype()), "got ", count, " for '", name, "', expected an integer");
  return cast(count, DType::I64);
}

Val live_attention(const Call& c) {
  const AttentionOperands a = AttentionOperands(c).with_shared_heads();
  if (a.is_empty()) return zeros(a.q, a.output);
  const Vals inputs = a.with_mask({cast(a.q, a.dtype), cast(a.k, a.dtype), cast(a.v, a.dtype),
                                   count_of(c, "queries", a.q.size(2)), count_of(c, "keys", a.k.size(2))});
  return cast(emit_one(prim::LiveAttention{a.rule}, inputs, compute_type(a.dtype), a.output), a.q.dtype());
}

Val with_bias(const Call& c, Val sums, DType dtype) {
  if (!c.has("bias")) return cast(sums, dtype);
  return cast(sums + expand(cast(expect_float(c.tensor("bias"), "bias"), sums.dtype()), sums.sizes()), dtype);
}

Val live_product(const Call& c) {
  const Val x = expect_float(c.self(), "input");
  const Dims sizes = product(x, 2, c.tensor("mat2"), 2).sizes();
  return with_bias(c, emit_sum(prim::MatMul{}, {x, c.tensor("mat2"), count_of(c, "rows", sizes[0])}, sizes), x.dtype());
}

Val quantized_linear(const Call& c) {
  const Val x = expect_rank(expect_float(c.self(), "input"), "input", 2);
  const Val sums = quantized_product(x, {c.tensor("codes"), c.tensor("scales")}, c.integer("columns"),
                                     prim::Activations::Rounded, c.has("rows") ? count_of(c, "rows", 0) : Val{});
  return with_bias(c, sums, x.dtype());
}

Val integer_product(const Call& c) {
  const Val x = expect_rank(c.self(), "first operand", 2);
  const Val b = expect_rank(expect_dtype(c.tensor("mat2"), "second operand", DType::I8), "second operand", 2);
  check(size_of(x.dtype()) == 1 && is_integer(x.dtype()), "got ", x, ", expected bytes");
  return cast(product(cast(x, DType::I32), 2, cast(b, DType::I32), 2), DType::I32);
}

Val int8_linear(const Call& c) {
  const Val x = expect_float(c.self(), "input");
  const Val codes = expect_rank(expect_dtype(c.tensor("mat2"), "weight", DType::I8), "weight", 2);
  const Val scales = expect_sizes(expect_float(c.tensor("scales"), "scales"), "scales", {codes.size(0)});
  const Val sums = product(x, 2, cast(transpose(codes, 0, 1), x.dtype()), 2);
  return cast(sums * cast(scales, sums.dtype()), x.dtype());
}

// PyTorch packs a weight in blocks of columns that suit its own vector code, with each block's depth outermost. A byte
// holds two columns, half a block apart. In a last, narrower block, and in portable builds, they are neighbours.
Val int4_linear(const Call& c) {
  const Val x = expect_rank(expect_float(c.self(), "input"), "input", 2);
  const Val packed = expect_rank(expect_dtype(c.tensor("mat2"), "weight", DType::U8), "weight", 2);
  const int64_t columns = packed.size(0);
  const int64_t depth = x.size(1);
  const int64_t group = c.integer("group");
  const int64_t block = c.integer("block");
  check(depth == 2 * packed.size(1) && columns % kPanelColumns == 0 && columns * depth > 0, "got ", x, " and ", packed,
        ", expected [M, K] and [N, K / 2], where ", kPanelColumns, " divides N");
  check(group > 0 && group % kBlockDepth == 0 && depth % group == 0, "got groups of ", group,
        ", expected a multiple of ", kBlockDepth, " that divides ", depth);
  check(block > 0 && block % kPanelColumns == 0, "got blocks of ", block, ", expected a multiple of ", kPanelColumns);
  const Val tables = expect_sizes(expect_float(c.tensor("tables"), "scales"), "scales", {depth / group, columns, 2});

  const auto unpacked = [&](int64_t first, int64_t count, int64_t width) {
    const Val bytes = cast(reshape(narrow(packed, 0, first, count), {count / width, depth, width / 2}), DType::F32);
    const Val high = floor(bytes * (1.0 / 16));
    const int64_t axis = width == block && c.flag("by_halves") ? 2 : 3;
    const Val both = concatenate({unsqueeze(fma(high, -16, bytes), axis), unsqueeze(high, axis)}, axis);
    return transpose(reshape(both, {count / width, depth / 8, 8, width / kPanelColumns, kPanelColumns}), 1, 3);
  };
  Vals parts;
  const int64_t whole = columns / block * block;
  for (const auto& [first, count] : {std::pair{int64_t{0}, whole}, std::pair{whole, columns - whole}}) {
    if (count == 0) continue;
    const Val steps = permute(unpacked(first, count, std::min(count, block)), {0, 1, 3, 4, 2});
    const Val quads = fma(narrow(steps, 4, kQuad, kQuad), 16, narrow(steps, 4, 0, kQuad));
    parts.push_back(reshape(cast(quads, DType::U8), {count / kPanelColumns, depth / 8, kPanelColumns, kQuad}));
  }
  const auto table = [&](int64_t which) {
    return groups_in_panels(transpose(view(tables, Placement::whole(tables.sizes()).select(2, which)), 0, 1));
  };
  return cast(quantized_product(x, {concatenate(parts, 0), table(0), table(1)}, columns, prim::Activations::Exact),
              x.dtype());
}

Vals attention_rule(const Forward& f) { return f.backward({{"out", f.y}, {"logsumexp", f.results[1]}}); }

}  // namespace

void add_products(Registry& table) {
  constexpr Traits kProduct{InLowPrecision, Multiplying, Multilinear, TakesComplex};
  table.declare("linear matmul einsum linalg_vecdot linalg_multi_dot chain_matmul scaled_dot_product_attention",
                {InLowPrecision, Multiplying});
  table.add("dot vdot[conjugates](self, mat2)", {InWidest, Multiplying, Multilinear, TakesComplex}, multiply<1, 1>);
  table.add("mv(self, mat2)", kProduct, multiply<2, 1>);
  table.add("mm(self, mat2)", kProduct, multiply<2, 2>);
  table.add("bmm(self, mat2)", kProduct, multiply<3, 3>);
  table.add("_int_mm(self, mat2)", Multiplying, integer_product);
  table.add("_weight_int8pack_mm(self, mat2, scales)", Multiplying, int8_linear);
  table.add("weft.int4_linear(self, mat2, group, tables, block, by_halves)", Multiplying, int4_linear);
  // These three are for inference, on tensors that may have room to spare: see LiveAttention and MatMul.
  table.add("weft.mm(self, mat2, bias, rows)", Multiplying, live_product);
  table.add("weft.quantized_linear(self, codes, scales, columns, bias, rows)", Multiplying, quantized_linear);
  table.add("weft.attention(query, key, value, dropout_p, is_causal, attn_mask, scale, queries, keys)",
            {Preserved, Multiplying}, live_attention);
  table.add("addmv(self, mat1, mat2, beta, alpha)", kProduct, multiply_add<2, 1>);
  table.add("addmm(self, mat1, mat2, beta, alpha)", kProduct, multiply_add<2, 2>);
  table.add("baddbmm addbmm[sums_batch](self, mat1, mat2, beta, alpha)", kProduct, multiply_add<3, 3>);
  table.add("_addmm_activation(self, mat1, mat2, beta, alpha, use_gelu)", Multiplying, [](const Call& c) {
    return call_op(c, c.flag("use_gelu") ? "gelu" : "relu", {multiply_add<2, 2>(c), "none"});
  });
  table.add("addr(self, vec1, vec2, beta, alpha)", {TakesComplex, Preserved, InLowPrecision, CastsToOut}, addr);
  table.add("_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout_p, is_causal, attn_mask, scale)",
            {Preserved, Multiplying, attention_rule}, attention);
  table.add(
      "_scaled_dot_product_flash_attention_for_cpu_backward(grad, query, key, value, out, logsumexp, dropout_p, "
      "is_causal, attn_mask, scale)",
      {Preserved, Multiplying}, attention_backward);
  table.add("weft.dropout_attention(query, key, value, dropout_p, is_causal, attn_mask, scale, kept)",
            {Preserved, Multiplying}, attention);
  table.add(
      "weft.dropout_attention_backward(grad, query, key, value, out, logsumexp, dropout_p, is_causal, attn_mask, "
      "scale, kept)",
      {Preserved, Multiplying}, attention_backward);
}

}  // namespace weft::ops
