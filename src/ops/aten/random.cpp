// Dropout and random tensors. They follow PyTorch's distributions, but not its sequence of values.
#include <numbers>

#include "ops/builder/views.h"
#include "ops/registry.h"

namespace weft::ops {
namespace {

// float32 in [0, 1), with 24 random bits.
Val draw(const Call& c, const Dims& sizes) {
  return emit(c.program(), prim::Random{c.program().new_random_stream()}, {}, {{DType::F32, sizes}})[0];
}

// In [0, 1), in the wide type, with no more bits than `dtype` holds, so that narrowing cannot round up to 1.
Val uniform(const Call& c, const Dims& sizes, DType dtype) {
  check(is_float(dtype), "got dtype ", dtype, ", expected a floating-point one");
  const Val u = draw(c, sizes);
  if (dtype == DType::F32) return u;
  if (dtype == DType::F64) return fma(cast(draw(c, sizes), dtype), 0x1p-24, cast(u, dtype));
  const double levels = dtype == DType::F16 ? 0x1p11 : 0x1p8;
  return floor(u * levels) / levels;
}

// By the Box-Muller transform, in the wide type.
Val normal(const Call& c, const Dims& sizes, DType dtype) {
  const Val radius = sqrt(-2 * log(1 - uniform(c, sizes, wide_type(dtype))));
  return radius * apply("cos", {uniform(c, sizes, wide_type(dtype)) * (2 * std::numbers::pi)});
}

Val normal(const Call& c, Val mean, Val deviation, const Dims& sizes, DType dtype) {
  check(!is_constant(deviation < 0, 1), "got a negative standard deviation, expected 0 or more");
  return cast(fma(normal(c, sizes, dtype), widen_as(deviation, dtype), widen_as(mean, dtype)), dtype);
}

// 63 random bits.
Val random_integers(const Call& c, const Dims& sizes) {
  Val bits = cast(draw(c, sizes) * 0x1p15, DType::I64);
  for (int more = 0; more < 2; ++more) bits = fma(bits, 1 << 24, cast(draw(c, sizes) * 0x1p24, DType::I64));
  return bits;
}

Val randint(const Call& c, int64_t low, int64_t high, const Dims& sizes, DType dtype) {
  check(low < high, "got the range ", low, " to ", high, ", expected it not to be empty");
  check(is_float(dtype) ||
            (Scalar(low).rounded_to(dtype).to_int() == low && Scalar(high - 1).rounded_to(dtype).to_int() == high - 1),
        "got the range ", low, " to ", high, ", expected one that ", dtype, " holds");
  // The remainder's bias is the span over 2^63.
  constexpr int64_t kWidestSpan = int64_t{1} << 48;
  int64_t span = 0;
  if (__builtin_sub_overflow(high, low, &span) || span > kWidestSpan) {
    fail(ErrorKind::Unsupported, "the range ", low, " to ", high, " is too wide to draw from evenly");
  }
  return cast(apply("remainder", {random_integers(c, sizes), span}) + low, dtype);
}

Val probability(const Call& c, size_t i) {
  const Val p = c.operand(i);
  check(!is_constant((p < 0) | (p > 1) | ne(p, p), 1), "got the probability ", describe(c.value(i)),
        ", expected 0 to 1");
  return p;
}

Val bernoulli(const Call& c) {
  const Val x = c.tensor(0);
  const Val p = probability(c, c.name() == "bernoulli" ? 0 : 1);
  return cast(draw(c, x.sizes()) < expand(cast(p, DType::F32), x.sizes()), x.dtype());
}

Val masked_scale(Val x, Val mask, Val scale) {
  const Val wide = widen(expect_float(x, "input"));
  return cast(wide * where(cast(mask, DType::Bool), cast(scale, wide.dtype()), 0), x.dtype());
}

Vals dropout(const Call& c) {
  const Val x = c.tensor(0);
  const Val p = probability(c, 1);
  if ((c.has(2) && !c.flag(2)) || is_constant(p, 0)) return {x, full(c.program(), x.sizes(), true, DType::Bool)};
  const Val kept = draw(c, x.sizes()) >= p;
  return {masked_scale(x, kept, where(eq(p, 1), 0, 1 / (1 - p))), kept};
}

// The sizes and dtype of rand and randn, and of their _like forms.
TensorType requested(const Call& c) {
  if (c.name_has("_like")) return {c.dtype(1, c.tensor(0).dtype()), c.tensor(0).sizes()};
  return {c.dtype(1, DType::F32), c.integers(0)};
}

}  // namespace

void add_random(Registry& table) {
  table.add("native_dropout", dropout);
  table.add("native_dropout_backward", [](const Call& c) {
    return masked_scale(cast(c.tensor(0), float_type(c.tensor(0).dtype())), c.tensor(1), c.number(2));
  });
  table.add("bernoulli bernoulli.p bernoulli.Tensor", bernoulli);

  table.add("rand rand_like", [](const Call& c) {
    const TensorType type = requested(c);
    return cast(uniform(c, type.sizes, type.dtype), type.dtype);
  });
  table.add("randn randn_like", [](const Call& c) {
    const TensorType type = requested(c);
    return cast(normal(c, type.sizes, type.dtype), type.dtype);
  });
  table.add("uniform", [](const Call& c) {
    const Val x = c.tensor(0);
    check(!is_constant(c.number(1) > c.number(2), 1), "got a lower bound above the upper, expected it to be below");
    return cast(fma(uniform(c, x.sizes(), x.dtype()), c.number(2) - c.number(1), c.number(1)), x.dtype());
  });
  table.add("exponential", [](const Call& c) {
    const Val x = c.tensor(0);
    check(!is_constant(c.number(1) > 0, 0), "got the rate ", describe(c.value(1)), ", expected it to be positive");
    // Half a step keeps the result above 0, whose logarithm Gumbel noise takes.
    const Val u = uniform(c, x.sizes(), is_float(x.dtype()) ? DType::F64 : x.dtype()) + 0x1p-49;
    return cast(log(u) / -c.number(1), x.dtype());
  });
  table.add("normal_functional", [](const Call& c) {
    return normal(c, c.number(1), c.number(2), c.tensor(0).sizes(), c.tensor(0).dtype());
  });
  table.add("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor", [](const Call& c) {
    const Val mean = c.operand(0);
    const Val deviation = c.operand(1);
    return normal(c, mean, deviation, broadcast_sizes(mean.sizes(), deviation.sizes()), result_type({mean, deviation}));
  });

  table.add("randint",
            [](const Call& c) { return randint(c, 0, c.integer(0), c.integers(1), c.dtype(2, DType::I64)); });
  table.add("randint.low", [](const Call& c) {
    return randint(c, c.integer(0), c.integer(1), c.integers(2), c.dtype(3, DType::I64));
  });
  table.add("randint_like", [](const Call& c) {
    return randint(c, 0, c.integer(1), c.tensor(0).sizes(), c.dtype(2, c.tensor(0).dtype()));
  });
  table.add("randint_like.low_dtype", [](const Call& c) {
    return randint(c, c.integer(1), c.integer(2), c.tensor(0).sizes(), c.dtype(3, c.tensor(0).dtype()));
  });
  table.add("randperm", [](const Call& c) {
    const TensorType type{DType::I64, {c.integer(0)}};
    const Val order = emit(c.program(), prim::Sort{0, false}, {random_integers(c, type.sizes)}, {type, type})[1];
    return cast(order, c.dtype(1, DType::I64));
  });
}

}  // namespace weft::ops
