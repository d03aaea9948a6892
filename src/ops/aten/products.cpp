// Matrix products and attention.
#include <algorithm>
#include <cmath>

#include "ops/aten/families.h"
#include "ops/builder/reduce.h"
#include "ops/builder/views.h"
#include "ops/compose.h"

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
  return cast(product(c.tensor(0), kFirstRank, c.tensor(1), kSecondRank), c.tensor(0).dtype());
}

// beta * x + alpha * result, for ops of the form (x, a, b, beta, alpha). With a beta of 0, NaN in x is ignored.
Val added(const Call& c, Val result, DType dtype) {
  const Val x = cast(c.tensor(0), result.dtype());
  const Val beta = fill_value(c.number(3), result.dtype());
  const Val alpha = fill_value(c.number(4), result.dtype());
  const Val addend = expand(where(eq(beta, 0), false, x * beta), result.sizes());
  return cast(is_constant(beta, 0) ? result * alpha : fma(result, alpha, addend), dtype);
}

template <int64_t kFirstRank, int64_t kSecondRank>
Val multiply_add(const Call& c) {
  const DType dtype = expect_dtype(c.tensor(0), "addend", c.tensor(1).dtype()).dtype();
  const Val result = product(c.tensor(1), kFirstRank, c.tensor(2), kSecondRank);
  return added(c, c.name() == "addbmm" ? drop_axes(sum(result, {0}), {0}) : result, dtype);
}

Val addr(const Call& c) {
  const DType dtype = result_type({c.tensor(0), c.tensor(1), c.tensor(2)});
  const Val column = unsqueeze(widen_as(expect_rank(c.tensor(1), "first vector", 1), dtype), 1);
  return added(c, column * widen_as(expect_rank(c.tensor(2), "second vector", 1), dtype), dtype);
}

// The arguments of attention: q, k and v from `first` on, and dropout, causal, mask and scale from `options` on.
struct AttentionOperands {
  AttentionOperands(const Call& c, size_t first, size_t options)
      : q(expect_rank(expect_float(c.tensor(first), "query"), "query", 4)),
        k(expect_rank(expect_dtype(c.tensor(first + 1), "key", q.dtype()), "key", 4)),
        v(expect_rank(expect_dtype(c.tensor(first + 2), "value", q.dtype()), "value", 4)),
        mask(expect_float(c.optional_tensor(options + 2), "mask")),
        dtype(mask ? promote(q.dtype(), mask.dtype()) : q.dtype()),
        rows(part(q.sizes(), 0, 3)),
        output(joined(rows, {v.size(3)})) {
    check(k.size(0) == q.size(0) && k.size(3) == q.size(3) && part(k.sizes(), 0, 3) == part(v.sizes(), 0, 3) &&
              (k.size(1) > 0 ? q.size(1) % k.size(1) == 0 : q.size(1) == 0),
          "got query ", q, ", key ", k, " and value ", v,
          ", expected [B, H, L, E], [B, G, S, E] and [B, G, S, F], where G divides H");
    check(c.real(options) == 0, "got dropout ", c.real(options), ", expected 0");
    if (mask) mask = expand(cast(mask, dtype), joined(rows, {k.size(2)}));
    const double scale = c.has(options + 3) ? c.real(options + 3) : 1 / std::sqrt(static_cast<double>(q.size(3)));
    rule = {scale, c.flag(options + 1)};
    if (q.size(3) == 0 && v.size(3) > 0) fail(ErrorKind::Unsupported, "the queries have no features");
  }

  bool is_empty() const { return q.count() == 0 || v.count() == 0; }

  // Adds the mask to a primitive's other inputs.
  Vals with_mask(Vals inputs) const {
    if (mask) inputs.push_back(mask);
    return inputs;
  }

  Val q, k, v, mask;
  DType dtype;  // that the primitive's inputs share
  Dims rows, output;
  prim::AttentionRule rule{};
};

Vals attention(const Call& c) {
  const AttentionOperands a(c, 0, 3);
  const DType log_sum_type = wide_type(a.q.dtype());
  if (a.is_empty()) return {zeros(a.q, a.output), full(c.program(), a.rows, 0, log_sum_type)};
  const DType compute = compute_type(a.dtype);
  const Vals inputs = a.with_mask({cast(a.q, a.dtype), cast(a.k, a.dtype), cast(a.v, a.dtype)});
  const Vals results = emit(c.program(), prim::Attention{a.rule}, inputs, {{compute, a.output}, {compute, a.rows}});
  return {cast(results[0], a.q.dtype()), cast(results[1], log_sum_type)};
}

Vals attention_backward(const Call& c) {
  const AttentionOperands a(c, 1, 6);
  const DType compute = compute_type(a.dtype);
  const Vals inputs =
      a.with_mask({cast(expect_sizes(c.tensor(0), "gradient", a.output), a.dtype), cast(a.q, a.dtype),
                   cast(a.k, a.dtype), cast(a.v, a.dtype), cast(expect_sizes(c.tensor(4), "output", a.output), a.dtype),
                   cast(expect_sizes(c.tensor(5), "log-sum-exp", a.rows), compute)});
  if (a.is_empty()) return {zeros(a.q, a.q.sizes()), zeros(a.k, a.k.sizes()), zeros(a.v, a.v.sizes())};
  Vals gradients = emit(c.program(), prim::AttentionBackward{a.rule}, inputs,
                        {{compute, a.q.sizes()}, {compute, a.k.sizes()}, {compute, a.v.sizes()}});
  for (Val& gradient : gradients) gradient = cast(gradient, a.q.dtype());
  return gradients;
}

}  // namespace

void add_products(Registry& table) {
  table.add("dot vdot", multiply<1, 1>);
  table.add("mv", multiply<2, 1>);
  table.add("mm", multiply<2, 2>);
  table.add("bmm", multiply<3, 3>);
  table.add("_int_mm", [](const Call& c) {
    check(size_of(c.tensor(0).dtype()) == 1 && is_integer(c.tensor(0).dtype()), "got ", c.tensor(0),
          ", expected bytes");
    const Val b = expect_dtype(c.tensor(1), "second operand", DType::I8);
    return cast(product(cast(c.tensor(0), DType::I32), 2, cast(b, DType::I32), 2), DType::I32);
  });
  table.add("addmv", multiply_add<2, 1>);
  table.add("addmm", multiply_add<2, 2>);
  table.add("baddbmm addbmm", multiply_add<3, 3>);
  table.add("_addmm_activation", [](const Call& c) {
    return call_op(c, c.flag(5) ? "gelu" : "relu", {multiply_add<2, 2>(c), "none"});
  });
  table.add("addr", addr);
  table.add("_scaled_dot_product_flash_attention_for_cpu", attention);
  table.add("_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward);
}

}  // namespace weft::ops
