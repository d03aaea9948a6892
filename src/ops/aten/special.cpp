// Special functions, and ops on the parts of a number, that are formulas in those of element_ops.cpp.
#include <cmath>
#include <numbers>

#include "ops/aten/families.h"
#include "ops/builder/complex.h"

namespace weft::ops {
namespace {

Val polygamma(const Call& c) {
  const int64_t n = c.integer("n");
  check(n >= 0, "got n = ", n, ", expected it not to be negative");
  const DType dtype = float_type(c.self().dtype());
  const Val x = widen_as(c.self(), dtype);
  if (n == 0) return cast(apply("digamma", {x}), dtype);
  const double order = static_cast<double>(n) + 1;
  const Val y = apply("zeta", {order, x}) * ((n % 2 == 0 ? -1 : 1) * std::tgamma(order));
  if (n > 1) return cast(y, dtype);
  // PyTorch reflects with a rounded pi, and so stays finite at the poles below 0.
  const Val root = std::numbers::pi / apply("sin", {x * std::numbers::pi});
  return cast(where((x < 0) & eq(x, floor(x)), root * root, y), dtype);
}

Val mvlgamma(const Call& c, Val x) {
  constexpr int64_t kMostTerms = 4096;
  const int64_t p = c.integer("p");
  check(p >= 1, "got p = ", p, ", expected at least 1");
  if (p > kMostTerms) fail(ErrorKind::Unsupported, "it adds at most ", kMostTerms, " terms");
  Val sum = number(c.program(), static_cast<double>(p * (p - 1)) * std::log(std::numbers::pi) / 4);
  for (int64_t k = 0; k < p; ++k) sum = sum + apply("lgamma", {x - static_cast<double>(k) / 2});
  return sum;
}

Val log_ndtr(const Call&, Val x) {
  const Val t = x * (std::numbers::sqrt2 / 2);
  return where(x < -1, log(apply("erfcx", {-t}) / 2) - t * t, log1p(apply("erfc", {t}) / -2));
}

// x * 2^n for whole n. Three steps, since the power alone may be out of range.
Val times_power_of_two(Val x, Val n) {
  const Val bounded = clamp(n, x.dtype() == DType::F32 ? -300 : -2400, x.dtype() == DType::F32 ? 300 : 2400);
  const Val third = apply("trunc", {bounded / 3});
  return x * apply("exp2", {bounded - 2 * third}) * apply("exp2", {third}) * apply("exp2", {third});
}

// The exponent that brings |x| into [0.5, 1), and 0 if there is none.
Val binary_exponent(Val x) {
  const Val guess = where((abs(x) > 0) & (abs(x) < kInfinity), apply("round", {apply("log2", {abs(x)})}), 0);
  const Val scaled = abs(times_power_of_two(x, -guess));
  return where((scaled >= 1) & (scaled < kInfinity), guess + 1, guess);
}

Vals frexp(const Call& c) {
  const Val x = widen(expect_float(c.self(), "input"));
  const Val exponent = binary_exponent(x);
  return {cast(times_power_of_two(x, -exponent), c.self().dtype()), cast(exponent, DType::I32)};
}

Val ldexp(const Call& c, Val x, Val n) {
  return is_float(c.operand("other").dtype()) ? x * apply("exp2", {n}) : times_power_of_two(x, n);
}

Val nextafter(const Call& c, Val x, Val target) {
  const DType dtype = result_type({c.operand("self"), c.operand("other")});
  const Val next = apply("nextafter", {x, target});
  if (dtype == x.dtype()) return next;
  // A short float takes a longer step, which is that of the one of the two that is nearer to zero.
  const bool is_half = dtype == DType::F16;
  const Val lower = maximum(minimum(abs(x), abs(next)), is_half ? 0x1p-14 : 0x1p-126);
  const Val step = apply("exp2", {binary_exponent(lower) - (is_half ? 11 : 8)});
  const Val moved =
      where(eq(abs(x), kInfinity), is_half ? 65504.0 : 0x1.fep127, abs(x) + where(abs(next) > abs(x), step, -step));
  return where((x < target) | (x > target), apply("copysign", {moved, next}), next);
}

Val lcm(const Call&, Val a, Val b) {
  const Val divisor = apply("gcd", {a, b});
  return abs(apply("trunc_divide", {a, where(eq(divisor, 0), 1, divisor)}) * b);
}

Val orthogonal_polynomial(const Call& c, Val x, Val degree) {
  return apply(c.string("function"), {c.has("shifted") ? x + x - 1 : x, degree, c.integer("kind")});
}

Vals entropy_rule(const Forward& f) { return {widen(f.g) * (-1 - log(widen(f.self())))}; }

}  // namespace

void add_special(Registry& table) {
  table.add("polygamma(n, self)", Elementwise, polygamma);
  table.add("mvlgamma(self, p)", {ToFloat, Contiguous}, mvlgamma);
  table.add("special_log_ndtr(self)", ToFloat, log_ndtr);
  table.add("i0 special_modified_bessel_i0(self)", ToFloat,
            [](const Call&, Val x) { return apply("i0e", {x}) * exp(abs(x)); });
  table.add("special_i1 special_modified_bessel_i1(self)", ToFloat,
            [](const Call&, Val x) { return apply("i1e", {x}) * exp(abs(x)); });
  table.add("special_entr(self)", {ToFloat, entropy_rule},
            [](const Call&, Val x) { return where(x < 0, -kInfinity, where(eq(x, 0), 0, -x * log(x))); });
  table.add("angle(self)", {ToFloat, TakesComplex}, [](const Call&, Val x) {
    if (is_complex(x.dtype())) return apply("atan2", {imag(x), real(x)});
    return where(ne(x, x), x, where(predicate("signbit", {x}), std::numbers::pi, 0));
  });
  table.add("special_spherical_bessel_j0(self)", ToFloat, [](const Call&, Val x) {
    return where(eq(x, 0), 1, where(eq(abs(x), kInfinity), 0, apply("sin", {x}) / x));
  });
  const auto add_polynomial = [&](Name name, Name function, int kind, Name more = "") {
    for (const Name overload : {"", ".x_scalar", ".n_scalar"}) {
      table.add(text("special_", name, overload, "[function=", function, ",kind=", kind, more, "](self, other)"),
                ToFloat, orthogonal_polynomial);
    }
  };
  for (int kind = 0; kind < 4; ++kind) {
    const std::string name = text("chebyshev_polynomial_", Name("tuvw").substr(kind, 1));
    add_polynomial(name, "chebyshev", kind);
    add_polynomial("shifted_" + name, "chebyshev", kind, ",shifted");
  }
  add_polynomial("hermite_polynomial_h", "hermite", 2);
  add_polynomial("hermite_polynomial_he", "hermite", 1);
  add_polynomial("laguerre_polynomial_l", "laguerre_or_legendre", 0);
  add_polynomial("legendre_polynomial_p", "laguerre_or_legendre", 1);
  table.add("frexp.Tensor(self)", Elementwise, frexp);
  table.add("ldexp.Tensor(self, other)", {ToFloat, Scaled}, ldexp);
  table.add("nextafter(self, other)", FloatOnly, nextafter);
  table.add("lcm(self, other)", Bitwise, lcm);
}

}  // namespace weft::ops
