#include "ops/builder/complex.h"

#include <algorithm>
#include <numbers>

#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// A real factor's imaginary part is a known zero, whose terms are left out.
Val complex_product(Val a, Val b) {
  if (is_constant(imag(a), 0)) return complex(real(a) * real(b), real(a) * imag(b));
  if (is_constant(imag(b), 0)) return complex_product(b, a);
  return complex(real(a) * real(b) - imag(a) * imag(b), fma(real(a), imag(b), imag(a) * real(b)));
}

// Smith's method, which squares nothing.
Val complex_quotient(Val a, Val b) {
  if (is_constant(imag(b), 0)) return complex(real(a) / real(b), imag(a) / real(b));
  const Val is_wide = abs(real(b)) >= abs(imag(b));
  const Val larger = where(is_wide, real(b), imag(b));
  const Val smaller = where(is_wide, imag(b), real(b));
  const Val ratio = where(eq(larger, 0), 0, smaller / larger);
  const Val divisor = fma(smaller, ratio, larger);
  return complex(where(is_wide, fma(imag(a), ratio, real(a)), fma(real(a), ratio, imag(a))) / divisor,
                 where(is_wide, imag(a) - real(a) * ratio, imag(a) * ratio - real(a)) / divisor);
}

Val modulus(Val z) { return apply("hypot", {real(z), imag(z)}); }
Val phase(Val z) { return apply("atan2", {imag(z), real(z)}); }
Val times_i(Val z) { return complex(-imag(z), real(z)); }
Val over_i(Val z) { return complex(imag(z), -real(z)); }

Val complex_exp(Val z) {
  const Val size = exp(real(z));
  return complex(size * apply("cos", {imag(z)}),
                 where(eq(imag(z), 0) & eq(size, kInfinity), imag(z), size * apply("sin", {imag(z)})));
}

Val complex_expm1(Val z) {
  const Val half_sine = apply("sin", {imag(z) * 0.5});
  return complex(apply("expm1", {real(z)}) * apply("cos", {imag(z)}) - 2 * half_sine * half_sine, imag(complex_exp(z)));
}

Val complex_log(Val z) { return complex(log(modulus(z)), phase(z)); }

Val complex_log1p(Val z) {
  const Val near = log1p(fma(real(z), real(z) + 2, imag(z) * imag(z))) * 0.5;
  return complex(where(modulus(z) < 0.5, near, log(modulus(z + 1))), phase(z + 1));
}

Val complex_sqrt(Val z) {
  const Val larger = sqrt(abs(real(z)) * 0.5 + modulus(z) * 0.5);
  const Val smaller = where(eq(larger, 0), 0, abs(imag(z)) / (larger * 2));
  const Val is_left = real(z) < 0;
  return complex(where(is_left, smaller, larger), apply("copysign", {where(is_left, larger, smaller), imag(z)}));
}

Val complex_sinh(Val z) {
  return complex(apply("sinh", {real(z)}) * apply("cos", {imag(z)}),
                 apply("cosh", {real(z)}) * apply("sin", {imag(z)}));
}

Val complex_cosh(Val z) {
  return complex(apply("cosh", {real(z)}) * apply("cos", {imag(z)}),
                 apply("sinh", {real(z)}) * apply("sin", {imag(z)}));
}

// By the sum of the two angles, which cannot overflow.
Val complex_tanh(Val z) {
  const Val t = apply("tanh", {real(z)});
  const Val u = apply("tan", {imag(z)});
  const Val secant = 1 / apply("cosh", {real(z)});
  const Val divisor = fma(t * u, t * u, 1);
  return complex(t * fma(u, u, 1) / divisor, u * secant * secant / divisor);
}

Val complex_power(Val base, Val exponent) {
  const Val is_zero = eq(base, 0);
  return where(eq(exponent, 0), 1, where(is_zero & (real(exponent) > 0), 0, complex_exp(exponent * complex_log(base))));
}

Val of_one(std::string_view function, Val z) {
  if (function == "neg") return complex(-real(z), -imag(z));
  if (function == "abs") return modulus(z);
  if (function == "sign") return z / where(eq(z, 0), 1, modulus(z));
  if (function == "reciprocal") return 1 / z;
  if (function == "sqrt") return complex_sqrt(z);
  if (function == "rsqrt") return 1 / complex_sqrt(z);
  if (function == "exp") return complex_exp(z);
  if (function == "exp2") return complex_exp(z * std::numbers::ln2);
  if (function == "expm1") return complex_expm1(z);
  if (function == "log") return complex_log(z);
  if (function == "log2") return complex_log(z) * std::numbers::log2e;
  if (function == "log10") return complex_log(z) * std::numbers::log10e;
  if (function == "log1p") return complex_log1p(z);
  if (function == "sinh") return complex_sinh(z);
  if (function == "cosh") return complex_cosh(z);
  if (function == "tanh") return complex_tanh(z);
  if (function == "sin") return over_i(complex_sinh(times_i(z)));
  if (function == "cos") return complex_cosh(times_i(z));
  if (function == "tan") return over_i(complex_tanh(times_i(z)));
  if (function == "sigmoid") return 1 / (complex_exp(-z) + 1);
  return {};
}

Val of_two(std::string_view function, Val a, Val b) {
  if (function == "add" || function == "sub")
    return complex(apply(function, {real(a), real(b)}), apply(function, {imag(a), imag(b)}));
  if (function == "mul") return complex_product(a, b);
  if (function == "div") return complex_quotient(a, b);
  if (function == "pow") return complex_power(a, b);
  if (function == "eq") return eq(real(a), real(b)) & eq(imag(a), imag(b));
  if (function == "ne") return ne(real(a), real(b)) | ne(imag(a), imag(b));
  return {};
}

}  // namespace

DType complex_type(DType part) {
  if (part != DType::F32 && part != DType::F64)
    fail(ErrorKind::Unsupported, "Weft has no complex dtype with parts of ", part);
  return part == DType::F32 ? DType::C64 : DType::C128;
}

TensorType stored_type(TensorType type) {
  if (is_complex(type.dtype)) type.sizes.push_back(2);
  return {real_type(type.dtype), std::move(type.sizes)};
}

Val complex(Val real_part, Val imaginary_part) {
  const Dims sizes = broadcast_sizes(real_part.sizes(), imaginary_part.sizes());
  const std::vector<ValueId> parts{expand(real_part, sizes).id(), expand(imaginary_part, sizes).id()};
  Program& program = real_part.program();
  return {program, program.add(prim::Complex{}, parts, {{complex_type(real_part.dtype()), sizes}})[0]};
}

Val real(Val z) { return is_complex(z.dtype()) ? z.source() : z; }

Val imag(Val z) {
  return is_complex(z.dtype()) ? Val(z.program(), z.program().producer(z.id()).inputs[1]) : zeros(z, z.sizes());
}

Val conj(Val z) { return is_complex(z.dtype()) ? complex(real(z), -imag(z)) : z; }

Val from_pairs(Val pairs) { return complex(pick(pairs, pairs.rank() - 1, 0), pick(pairs, pairs.rank() - 1, 1)); }

Val to_pairs(Val z) {
  const Val re = real(z);
  const Val im = imag(z);
  // Two views of one tensor that differ only in their start are one view of it, and so are copied in one pass.
  if (re.made_by<prim::View>() != nullptr && im.made_by<prim::View>() != nullptr &&
      re.source().id() == im.source().id()) {
    Placement both{re.made_by<prim::View>()->map, joined(z.sizes(), {2})};
    const AffineMap other = im.made_by<prim::View>()->map;
    if (both.map.steps == other.steps) {
      Dims& step = both.map.steps.emplace_back(other.start);
      std::ranges::transform(step, both.map.start, step.begin(), std::minus());
      return view(re.source(), both);
    }
  }
  return concatenate({unsqueeze(re, z.rank()), unsqueeze(im, z.rank())}, z.rank());
}

Val emit_on_parts(const Primitive& primitive, const Vals& inputs, const TensorType& result) {
  const auto on = [&](const Vals& parts) { return emit_one(primitive, parts, real_type(result.dtype), result.sizes); };
  if (is_any_of<prim::MatMul>(primitive)) {
    const auto [a, b] = std::pair{inputs[0], inputs[1]};
    return complex(on({real(a), real(b)}) - on({imag(a), imag(b)}), on({real(a), imag(b)}) + on({imag(a), real(b)}));
  }
  const auto* const reduce = std::get_if<prim::Reduce>(&primitive);
  const auto* const scan = std::get_if<prim::Scan>(&primitive);
  const auto* const scatter = std::get_if<prim::Scatter>(&primitive);
  const bool is_linear = is_any_of<prim::Assemble, prim::Gather>(primitive) ||
                         (reduce != nullptr && reduce->kind == Reduction::Sum) ||
                         (scan != nullptr && scan->kind == Reduction::Sum) ||
                         (scatter != nullptr && scatter->combine <= prim::Combine::Add);
  if (!is_linear) fail(ErrorKind::Unsupported, "Weft has this ", primitive_name(primitive), " only for real numbers");
  Vals reals = inputs;
  Vals imaginaries = inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (is_complex(inputs[i].dtype())) std::tie(reals[i], imaginaries[i]) = std::pair{real(inputs[i]), imag(inputs[i])};
  }
  return complex(on(reals), on(imaginaries));
}

Val map_on_parts(std::string_view function, const Vals& inputs) {
  Vals in;
  for (const Val x : inputs) in.emplace_back(x.program(), x.id());  // numbers among them have their dtype by now
  if (function == "where")
    return complex(where(in[0], real(in[1]), real(in[2])), where(in[0], imag(in[1]), imag(in[2])));
  if (function == "fma") return in[0] * in[1] + in[2];
  const Val result = in.size() == 1 ? of_one(function, in[0]) : of_two(function, in[0], in[1]);
  if (!result) fail(ErrorKind::Unsupported, "Weft has ", function, " only for real numbers");
  return result;
}

}  // namespace weft::ops
