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

// At most 63 random bits.
Val random_integers(const Call& c, const Dims& sizes, int bits = 63) {
  // Most vector units turn floats only into int32.
  const Val last = cast(cast(draw(c, sizes) * (1 << std::min(bits, 24)), DType::I32), DType::I64);
  return bits <= 24 ? last : fma(random_integers(c, sizes, bits - 24), 1 << 24, last);
}

// From 0 to `last`, as the bits of an int64.
Val random_offsets(const Call& c, const Dims& sizes, uint64_t last) {
  // Scaling is cheaper than a remainder, and its bias is its span over 2^48.
  if (last < 1 << 15) return apply("shift_right", {random_integers(c, sizes, 48) * (last + 1), 48});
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

Val randint(const Call& c) {
  const int64_t low = c.has("low") ? c.integer("low") : 0;
  const auto [dtype, sizes] = c.requested_type(DType::I64);
  if (c.has("high")) {
    check(low < c.integer("high"), "got the range ", low, " to ", c.integer("high"), ", expected it not to be empty");
    return integers_between(c, low, c.integer("high") - 1, sizes, dtype);
  }
  check(low <= largest_integer(dtype), "got the lower bound ", low, ", expected at most ", largest_integer(dtype));
  return integers_between(c, low, largest_integer(dtype), sizes, dtype);
}

Val probability(const Call& c, Name name = "p") {
  const Val p = c.operand(name);
  check(!is_constant((p < 0) | (p > 1) | ne(p, p), 1), "got the probability ", describe(c.value(name)),
        ", expected 0 to 1");
  return p.is_wrapped() ? p : require(p, (p >= 0) & (p <= 1), Rule::Probability);
}

Val bernoulli(const Call& c) {
  const Val x = c.self();
  const Val p = probability(c, c.has("p") ? "p" : "self");
  return cast(draw(c, x.sizes()) < expand(cast(p, DType::F32), x.sizes()), x.dtype());
}

Val masked_scale(Val x, Val mask, Val scale) {
  const Val wide = widen(expect_float(x, "input"));
  return cast(wide * where(cast(mask, DType::Bool), cast(scale, wide.dtype()), 0), x.dtype());
}

Vals dropout(const Call& c) {
  const Val x = c.self();
  const Val p = probability(c);
  if (!c.flag("train", true) || is_constant(p, 0)) return {x, full(c.program(), x.sizes(), true, DType::Bool)};
  const Val kept = draw(c, x.sizes()) >= p;
  return {masked_scale(x, kept, where(eq(p, 1), 0, 1 / (1 - p))), kept};
}

// (output, the slope of each element)
Vals rrelu(const Call& c) {
  const Val given = expect_float(c.self(), "input");
  const Val x = widen(given);
  const Val low = c.number("lower");
  const Val high = c.number("upper");
  check(!is_constant(low > high, 1), "got a lower bound above the upper, expected it to be below");
  if (!c.flag("training")) return {cast(where(x > 0, x, x * ((low + high) / 2)), given.dtype()), c.tensor("noise")};
  const Val slopes = cast(where(x <= 0, fma(uniform(c, x.sizes(), x.dtype()), high - low, low), 1), given.dtype());
  return {cast(x * slopes, given.dtype()), slopes};
}

Vals dropout_rule(const Forward& f) {
  if (!f.flag("train", true)) return {f.g};
  const Val p = f.operand("p");
  return f.backward({{"mask", f.results[1]}, {"scale", where(eq(p, 1), 0, 1 / (1 - p))}});
}

template <Val (*kSample)(const Call&, const Dims&, DType)>
Val sampled(const Call& c) {
  const auto [dtype, sizes] = c.requested_type();
  return cast(kSample(c, sizes, dtype), dtype);
}

Val requested_normal(const Call& c) {
  const auto [dtype, sizes] = c.requested_type();
  return shifted_normal(c, c.number("mean"), c.number("std"), sizes, dtype);
}

}  // namespace

void add_random(Registry& table) {
  table.add("native_dropout(self, p, train)", {Preserved, dropout_rule, Random}, dropout);
  table.add("native_dropout_backward(grad, mask, scale)", Elementwise, [](const Call& c) {
    return masked_scale(cast(c.grad(), float_type(c.grad().dtype())), c.tensor("mask"), c.number("scale"));
  });
  table.add("bernoulli(self)", Random, bernoulli);
  table.add("bernoulli.p bernoulli.Tensor(self, p)", {Random, ReadsOnlyType}, bernoulli);
  table.add("rand(size, dtype)", {Random, TakesComplex}, sampled<uniform>);
  table.add("rand_like(self, dtype)", {TakesComplex, Random, ReadsOnlyType}, sampled<uniform>);
  table.add("randn(size, dtype)", {Random, TakesComplex}, sampled<normal>);
  table.add("randn_like(self, dtype)", {TakesComplex, Random, ReadsOnlyType}, sampled<normal>);
  table.add("uniform(self, from, to)", {Preserved, ReadsOnlyType, Random}, [](const Call& c) {
    const Val x = c.self();
    check(!is_constant(c.number("from") > c.number("to"), 1),
          "got a lower bound above the upper, expected it to be below");
    return cast(fma(uniform(c, x.sizes(), x.dtype()), c.number("to") - c.number("from"), c.number("from")), x.dtype());
  });
  table.add("exponential(self, lambd)", {Preserved, ReadsOnlyType, Random}, [](const Call& c) {
    const Val x = c.self();
    check(!is_constant(c.number("lambd") > 0, 0), "got the rate ", describe(c.value("lambd")),
          ", expected it to be positive");
    return cast(log(open_uniform(c, x.sizes(), x.dtype())) / -c.number("lambd"), x.dtype());
  });
  table.add("log_normal(self, mean, std)", {Preserved, ReadsOnlyType, Random}, [](const Call& c) {
    const Val x = c.self();
    check(!is_constant(c.number("std") > 0, 0), "got std ", describe(c.value("std")), ", expected it to be positive");
    return cast(exp(shifted_normal(c, c.number("mean"), c.number("std"), x.sizes(), wide_type(x.dtype()))), x.dtype());
  });
  table.add("rrelu_with_noise_functional(self, noise, lower, upper, training)", Random, rrelu);
  table.add("rrelu_with_noise_backward(grad, self, noise, lower, upper, training, self_is_result)",
            {FloatOnly, Contiguous}, [](const Call& c, Val g, Val x) {
              if (c.flag("training")) return g * cast(c.tensor("noise"), g.dtype());
              check(!c.flag("self_is_result", false) || c.real("lower") + c.real("upper") >= 0,
                    "got a negative slope and only the result, expected the input");
              return where(x > 0, g, g * ((c.number("lower") + c.number("upper")) / 2));
            });
  table.add("normal.float_float(mean, std, size, generator, dtype)", {Random, TakesComplex}, requested_normal);
  table.add("normal_functional(self, mean, std)", {TakesComplex, Preserved, Random, ReadsOnlyType}, requested_normal);
  table.add("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor(mean, std)", Random, [](const Call& c) {
    const Val mean = c.operand("mean");
    const Val deviation = c.operand("std");
    return shifted_normal(c, mean, deviation, broadcast_sizes(mean.sizes(), deviation.sizes()),
                          result_type({mean, deviation}));
  });

  table.add("randint(high, size, dtype) randint.low(low, high, size, dtype)", Random, randint);
  table.add("randint_like(self, high, dtype) randint_like.low_dtype(self, low, high, dtype)", {Random, ReadsOnlyType},
            randint);
  table.add("random(self) random.from(self, low, high) random.to(self, high)", {Preserved, Random, ReadsOnlyType},
            randint);
  table.add("randperm(n, dtype)", Random, [](const Call& c) {
    const int64_t count = c.integer("n");
    const DType dtype = c.dtype(DType::I64);
    // PyTorch lets bfloat16 round, and so repeat values.
    check(dtype == DType::BF16 || count <= 0 || count - 1 <= largest_integer(dtype), "got n = ", count,
          ", expected a largest value that ", dtype, " holds, which is at most ", largest_integer(dtype));
    // Two keys that are equal keep their order. That happens to one element in 2^24 at most.
    return cast(sorted(random_integers(c, {count}, count <= 1 << 24 ? 48 : 63), 0).positions, dtype);
  });
}

}  // namespace weft::ops
