// The less common distributions.
#include <numbers>

#include "ops/aten/families.h"
#include "ops/builder/draws.h"
#include "ops/builder/require.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

Val multinomial(const Call& c) {
  const Val given = expect_rank(expect_float(c.self(), "weights"), "weights", 1, 2);
  const int64_t axis = given.rank() - 1;
  const int64_t count = c.integer("num_samples");
  check(count > 0 && given.size(axis) > 0 && (c.flag("replacement") || count <= given.size(axis)), "got ", count,
        " samples of ", given, ", expected at least 1, and without replacement at most one for each weight");
  const Val exact = cast(given, DType::F64);
  const Val weights = require(exact, (exact >= 0) & (exact < kInfinity) & (sum(exact, {axis}) > 0), Rule::Weights);
  // Each category arrives after an exponential wait, and the first to arrive are taken.
  if (!c.flag("replacement"))
    return sorted(weights / -log(open_uniform(c, given.sizes())), axis, true, count).positions;
  const Dims sizes = with_size(given.sizes(), axis, count);
  const Val ends = running_sum(weights, axis);
  const Val points = open_uniform(c, sizes) * narrow(ends, axis, given.size(axis) - 1, 1);
  return search(narrow(ends, axis, 0, given.size(axis) - 1), points, true);
}

Val seeds(const Call& c, const Dims& sizes) { return uniform(c, sizes, DType::F64); }

// Of unit scale, in float64.
Val standard_gamma(const Call& c, Val shape) {
  return apply("gamma_sample", {cast(expect_float(shape, "concentration"), DType::F64), seeds(c, shape.sizes())});
}

Val dirichlet(const Call& c) {
  const DType dtype = expect_rank(c.self(), "concentration", 1, INT64_MAX).dtype();
  const Val parts = maximum(standard_gamma(c, c.self()), smallest_normal(DType::F64));
  const double below_one = 1 - 1 / static_cast<double>(largest_integer(dtype));
  return cast(clamp(parts / sum(parts, {parts.rank() - 1}), smallest_normal(dtype), below_one), dtype);
}

Val poisson(const Call& c) {
  const Val given = expect_float(c.self(), "rate");
  const Val rate = require(cast(given, DType::F64), given >= 0, Rule::NotNegative);
  return cast(apply("poisson_sample", {rate, seeds(c, rate.sizes())}), given.dtype());
}

// Counts the rarer of the two outcomes.
Val binomial(const Call& c) {
  const DType dtype =
      expect_dtype(c.tensor("prob"), "probability", expect_float(c.tensor("count"), "count").dtype()).dtype();
  const Val n = maximum(cast(c.tensor("count"), DType::F64), 0);
  const Val chance = clamp(cast(c.tensor("prob"), DType::F64), 0, 1);
  const Val rarer =
      apply("binomial_sample", {n, minimum(chance, 1 - chance), seeds(c, broadcast_sizes(n.sizes(), chance.sizes()))});
  return cast(where(chance > 0.5, n - rarer, rarer), dtype);
}

}  // namespace

void add_distributions(Registry& table) {
  table.add("geometric(self, p)", {Preserved, ReadsOnlyType, Random}, [](const Call& c) {
    const Val p = c.number("p");
    check(!is_constant((p > 0) & (p < 1), 0), "got p = ", describe(c.value("p")),
          ", expected it to be between 0 and 1");
    return cast(apply("ceil", {log(open_uniform(c, c.self().sizes())) / log1p(-p)}), c.self().dtype());
  });
  table.add("cauchy(self, median, sigma)", {Preserved, ReadsOnlyType, Random}, [](const Call& c) {
    const Val x = c.self();
    check(!is_constant(c.number("sigma") > 0, 0), "got sigma ", describe(c.value("sigma")),
          ", expected it to be positive");
    const Val angle = (open_uniform(c, x.sizes(), x.dtype()) - 0.5) * std::numbers::pi;
    return cast(fma(apply("tan", {angle}), c.number("sigma"), c.number("median")), x.dtype());
  });
  table.add("poisson(self)", Random, poisson);
  table.add("binomial(count, prob)", Random, binomial);
  table.add("_standard_gamma(self)", Random, [](const Call& c) {
    const DType dtype = c.self().dtype();
    return cast(maximum(standard_gamma(c, c.self()), smallest_normal(dtype)), dtype);
  });
  table.add("_sample_dirichlet(self)", Random, dirichlet);
  table.add("multinomial(self, num_samples, replacement)", Random, multinomial);
}

}  // namespace weft::ops
