// Dropout and random tensors. They follow PyTorch's distributions, but not its sequence of values.
#include "ops/aten/families.h"
#include "ops/builder/draws.h"
#include "ops/builder/require.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

Val shifted_normal(const Call& c, Val mean, Val deviation, const Dims& sizes, DType dtype) {
  check(!is_constant(deviation < 0, 1), "got a negative standard deviation, expected 0 or more");
  if (!deviation.is_wrapped()) deviation = require(deviation, deviation >= 0, Rule::NotNegative);
  return cast(fma(normal(c, sizes, dtype), widen_as(deviation, dtype), widen_as(mean, dtype)), dtype);
}

// 63 random bits.
Val random_integers(const Call& c, const Dims& sizes) {
  Val bits = cast(draw(c, sizes) * 0x1p15, DType::I64);
  for (int more = 0; more < 2; ++more) bits = fma(bits, 1 << 24, cast(draw(c, sizes) * 0x1p24, DType::I64));
  return bits;
}

// From 0 to `last`, as the bits of an int64.
Val random_offsets(const Call& c, const Dims& sizes, uint64_t last) {
  // A remainder's bias is its span over 2^63.
  const auto up_to = [&](uint64_t most) { return apply("remainder", {random_integers(c, sizes), most + 1}); };
  constexpr uint64_t kWidestSpan = uint64_t{1} << 48;
  if (last < kWidestSpan) return up_to(last);
  // In two halves. A draw that lands beyond the end, as one in 2^16 may, gives way to another.
  constexpr uint64_t kLowHalf = 0xffffffff;
  Val offsets = full(c.program(), sizes, 0, DType::I64);
  for (int round = 0; round < 3; ++round) {
    const Val high = up_to(last >> 32);
    const Val low = up_to(kLowHalf);
    offsets = where((high < (last >> 32)) | (low <= (last & kLowHalf)), fma(high, kLowHalf + 1, low), offsets);
    if ((last & kLowHalf) == kLowHalf) break;
  }
  return offsets;
}

// Both ends included.
Val integers_between(const Call& c, int64_t first, int64_t last, const Dims& sizes, DType dtype) {
  check(is_float(dtype) ||
            (Scalar(first).rounded_to(dtype).to_int() == first && Scalar(last).rounded_to(dtype).to_int() == last),
        "got the range ", first, " to ", last, ", expected one that ", dtype, " holds");
  return cast(random_offsets(c, sizes, static_cast<uint64_t>(last) - static_cast<uint64_t>(first)) + first, dtype);
}

Val randint(const Call& c, int64_t low, int64_t high, const Dims& sizes, DType dtype) {
  check(low < high, "got the range ", low, " to ", high, ", expected it not to be empty");
  return integers_between(c, low, high - 1, sizes, dtype);
}

Val random_fill(const Call& c) {
  const Val x = c.tensor(0);
  const bool has_low = c.name() == "random.from";
  const int64_t low = has_low ? c.integer(1) : 0;
  if (c.name() == "random.to" || (has_low && c.has(2))) {
    return randint(c, low, c.integer(has_low ? 2 : 1), x.sizes(), x.dtype());
  }
  const int64_t last = largest_integer(x.dtype());
  check(low <= last, "got the lower bound ", low, ", expected at most ", last);
  return integers_between(c, low, last, x.sizes(), x.dtype());
}

Val probability(const Call& c, size_t i) {
  const Val p = c.operand(i);
  check(!is_constant((p < 0) | (p > 1) | ne(p, p), 1), "got the probability ", describe(c.value(i)),
        ", expected 0 to 1");
  return p.is_wrapped() ? p : require(p, (p >= 0) & (p <= 1), Rule::Probability);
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

// (output, the slope of each element)
Vals rrelu(const Call& c) {
  const Val given = expect_float(c.tensor(0), "input");
  const Val x = widen(given);
  const Val low = c.number(2);
  const Val high = c.number(3);
  check(!is_constant(low > high, 1), "got a lower bound above the upper, expected it to be below");
  if (!c.flag(4)) return {cast(where(x > 0, x, x * ((low + high) / 2)), given.dtype()), c.tensor(1)};
  const Val slopes = cast(where(x <= 0, fma(uniform(c, x.sizes(), x.dtype()), high - low, low), 1), given.dtype());
  return {cast(x * slopes, given.dtype()), slopes};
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
    return cast(log(open_uniform(c, x.sizes(), x.dtype())) / -c.number(1), x.dtype());
  });
  table.add("log_normal", [](const Call& c) {
    const Val x = c.tensor(0);
    check(!is_constant(c.number(2) > 0, 0), "got std ", describe(c.value(2)), ", expected it to be positive");
    return cast(exp(shifted_normal(c, c.number(1), c.number(2), x.sizes(), wide_type(x.dtype()))), x.dtype());
  });
  table.add("rrelu_with_noise_functional", rrelu);
  table.add("rrelu_with_noise_backward", Promotion::FloatOnly, [](const Call& c, Val g, Val x) {
    if (c.flag(5)) return g * cast(c.tensor(2), g.dtype());
    check(!c.has(6) || !c.flag(6) || c.real(3) + c.real(4) >= 0,
          "got a negative slope and only the result, expected the input");
    return where(x > 0, g, g * ((c.number(3) + c.number(4)) / 2));
  });
  table.add("normal.float_float", [](const Call& c) {
    return shifted_normal(c, c.number(0), c.number(1), c.integers(2), c.dtype(4, DType::F32));
  });
  table.add("normal_functional", [](const Call& c) {
    return shifted_normal(c, c.number(1), c.number(2), c.tensor(0).sizes(), c.tensor(0).dtype());
  });
  table.add("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor", [](const Call& c) {
    const Val mean = c.operand(0);
    const Val deviation = c.operand(1);
    return shifted_normal(c, mean, deviation, broadcast_sizes(mean.sizes(), deviation.sizes()),
                          result_type({mean, deviation}));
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
  table.add("random random.from random.to", random_fill);
  table.add("randperm", [](const Call& c) {
    const int64_t count = c.integer(0);
    const DType dtype = c.dtype(1, DType::I64);
    // PyTorch lets bfloat16 round, and so repeat values.
    check(dtype == DType::BF16 || count <= 0 || count - 1 <= largest_integer(dtype), "got n = ", count,
          ", expected a largest value that ", dtype, " holds, which is at most ", largest_integer(dtype));
    return cast(sorted(random_integers(c, {count}), 0).positions, dtype);
  });
}

}  // namespace weft::ops
