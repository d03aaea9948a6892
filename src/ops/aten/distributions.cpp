// The less common distributions. A program has no loops, so a method that draws until it succeeds takes a fixed number
// of rounds, all of which fail less than once in 10^8 times.
#include <limits>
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
  return search(narrow(ends, axis, 0, given.size(axis) - 1), sizes, [&](Val end) { return end <= points; });
}

// Of unit scale, in float64, by Marsaglia and Tsang's method. A round fails once in 20 times at most.
Val standard_gamma(const Call& c, Val given) {
  constexpr int kRounds = 8;
  const Val shape = cast(expect_float(given, "concentration"), DType::F64);
  const Val d = where(shape < 1, shape + 1, shape) - 1.0 / 3;
  Val result = d;
  for (int round = 0; round < kRounds; ++round) {
    const Val z = cast(normal(c, shape.sizes(), given.dtype()), DType::F64);
    const Val root = fma(z, rsqrt(d * 9), 1);
    const Val cube = root * root * root;
    const Val accepts = log(open_uniform(c, shape.sizes())) < fma(z * z, 0.5, d * (1 - cube + log(cube)));
    result = where(accepts, d * cube, result);
  }
  return where(shape < 1, result * apply("pow", {open_uniform(c, shape.sizes()), 1 / shape}), result);
}

Val dirichlet(const Call& c) {
  const DType dtype = expect_rank(c.self(), "concentration", 1, INT64_MAX).dtype();
  const Val parts = maximum(standard_gamma(c, c.self()), smallest_normal(DType::F64));
  const double below_one = 1 - 1 / static_cast<double>(largest_integer(dtype));
  return cast(clamp(parts / sum(parts, {parts.rank() - 1}), smallest_normal(dtype), below_one), dtype);
}

// Counts are drawn by inverting their distribution function if their mean is below this, and else by rejection.
constexpr int kSmallMean = 10;

// `mass` is the probability of 0, and next(mass, k) gives that of k from that of k - 1.
template <class Next>
Val count_by_inversion(const Call& c, Val mass, const Next& next) {
  constexpr int kTerms = 44;
  Val left = open_uniform(c, mass.sizes());
  Val count = zeros(mass, {});
  for (int k = 1; k <= kTerms; ++k) {
    left = left - mass;
    count = where(left > 0, k, count);
    mass = next(mass, k);
  }
  return count;
}

// The curve of Hoermann's transformed rejection, which lies above the distribution once it is scaled by `height`.
struct Hat {
  Val a, b, centre, height;
};

// A round fails three times in ten at most. log_mass(k) is NaN or -infinity where there is none.
template <class LogMass>
Val count_by_rejection(const Call& c, const Hat& hat, const LogMass& log_mass) {
  constexpr int kRounds = 16;
  Val count = floor(hat.centre);
  for (int round = 0; round < kRounds; ++round) {
    const Val u = open_uniform(c, count.sizes()) - 0.5;
    const Val edge = 0.5 - abs(u);
    const Val k = floor(fma(2 * hat.a / edge + hat.b, u, hat.centre));
    const Val level = log(open_uniform(c, count.sizes()) * hat.height / (hat.a / (edge * edge) + hat.b));
    count = where(level <= log_mass(k), k, count);
  }
  return count;
}

// Infinite below 0.
Val log_factorial(Val k) { return apply("lgamma", {k + 1}); }

Val poisson(const Call& c) {
  const Val given = expect_float(c.self(), "rate");
  const Val rate = require(cast(given, DType::F64), given >= 0, Rule::NotNegative);
  const Val small = count_by_inversion(c, exp(-rate), [&](Val mass, int k) { return mass * rate / k; });
  const Val b = fma(sqrt(rate), 2.53, 0.931);
  const Hat hat{fma(b, 0.02483, -0.059), b, rate + 0.43, 1.1239 + 1.1328 / (b - 3.4)};
  const Val large = count_by_rejection(c, hat, [&](Val k) { return k * log(rate) - rate - log_factorial(k); });
  return cast(where(rate < kSmallMean, small, large), given.dtype());
}

// Counts the rarer of the two outcomes.
Val binomial(const Call& c) {
  const DType dtype =
      expect_dtype(c.tensor("prob"), "probability", expect_float(c.tensor("count"), "count").dtype()).dtype();
  const Val n = maximum(cast(c.tensor("count"), DType::F64), 0);
  const Val chance = clamp(cast(c.tensor("prob"), DType::F64), 0, 1);
  const Val p = minimum(chance, 1 - chance);
  const Val odds = p / (1 - p);
  const Val small =
      count_by_inversion(c, exp(n * log1p(-p)), [&](Val mass, int k) { return mass * odds * (n - (k - 1)) / k; });
  const Val deviation = sqrt(n * p * (1 - p));
  const Val b = fma(deviation, 2.53, 1.15);
  const Hat hat{fma(b, 0.0248, -0.0873) + p * 0.01, b, fma(n, p, 0.5), (2.83 + 5.1 / b) * deviation};
  const auto log_weight = [&](Val k) { return k * log(odds) - log_factorial(k) - log_factorial(n - k); };
  const Val peak = log_weight(floor((n + 1) * p));
  const Val large = count_by_rejection(c, hat, [&](Val k) { return log_weight(k) - peak; });
  const Val rarer = where(n * p < kSmallMean, minimum(small, n), large);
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
