// Discrete Fourier transforms of any length. Without the CPU's routine they are products with small matrices.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "graph/routines.h"
#include "ops/aten/families.h"
#include "ops/builder/complex.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

using routines::kLargestRadix;

// Bluestein's method squares positions.
constexpr int64_t kLongestTransform = int64_t{1} << 31;

bool has_small_factors(int64_t length) {
  for (int64_t factor = 2; factor <= kLargestRadix; ++factor) {
    while (length % factor == 0) length /= factor;
  }
  return length == 1;
}

// One transform along one axis. Nothing is scaled.
struct Transform {
  int64_t axis;
  bool is_inverse;

  // exp(-2 pi i steps / period), or inversely its conjugate.
  Val turns(Val steps, int64_t period, DType dtype) const {
    const Val angle = cast(apply("fmod", {steps, period}), DType::F64) *
                      ((is_inverse ? 2 : -2) * std::numbers::pi / static_cast<double>(period));
    return cast(complex(apply("cos", {angle}), apply("sin", {angle})), dtype);
  }

  Vals by_routine(const Vals& inputs, int64_t length, int64_t results, int64_t result_length) const {
    const Val x = inputs[0];
    const double work = static_cast<double>(x.count()) * 2 * std::log2(length);
    const TensorType type{x.dtype(), with_size(x.sizes(), axis, result_length)};
    return emit_routine({routines::kFourier, {axis, is_inverse}, work}, inputs, std::vector(results, type));
  }

  // Cooley and Tukey's step on [lines, length]: short transforms as one product, and the rest in turn.
  Val by_products(Val lines) const {
    const int64_t count = lines.size(0);
    const int64_t length = lines.size(1);
    int64_t radix = std::min<int64_t>(length, kLargestRadix);
    while (length % radix != 0) --radix;
    const int64_t rest = length / radix;
    const auto table = [&](int64_t rows, int64_t period) {
      return turns(unsqueeze(iota(lines.program(), rows), 1) * iota(lines.program(), radix), period, lines.dtype());
    };
    const Val columns = transpose(reshape(lines, {count, radix, rest}), 1, 2);
    const Val first =
        emit_sum(prim::MatMul{}, {columns, expand(table(radix, radix), {count, radix, radix})}, columns.sizes());
    if (rest == 1) return reshape(first, lines.sizes());
    const Val second = by_products(reshape(transpose(first * table(rest, length), 1, 2), {count * radix, rest}));
    return reshape(transpose(reshape(second, {count, radix, rest}), 1, 2), lines.sizes());
  }

  // Bluestein's method: a convolution with a chirp, by transforms of a power of two.
  Val by_chirp(Val z) const {
    const int64_t length = z.size(axis);
    const auto padded = static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * length - 1));
    const auto chirp_at = [&](Val k) { return along(turns(k * k, 2 * length, z.dtype()), axis, z.rank()); };
    const Val chirp = chirp_at(iota(z.program(), length));
    const Val k = iota(z.program(), padded);
    const Val distance = minimum(k, padded - k);
    const Val filter = where(along(distance < length, axis, z.rank()), conj(chirp_at(distance)), 0);
    const Val signal = pad(z * chirp, Dims(z.rank()), with_size(Dims(z.rank()), axis, padded - length), zeros(z, {}));
    const Transform forward{axis, false};
    const Val convolved = Transform{axis, true}.of(forward.of(signal) * forward.of(filter));
    return narrow(convolved, axis, 0, length) * (chirp / padded);
  }

  Val of(Val z) const {
    const int64_t length = z.size(axis);
    if (length == 1 || z.count() == 0) return z;
    if (!has_small_factors(length)) return by_chirp(z);
    if (prefers_routine({real(z)})) {
      const Vals parts = by_routine({real(z), imag(z)}, length, 2, length);
      return complex(parts[0], parts[1]);
    }
    const Val last = transpose(z, axis, z.rank() - 1);
    return transpose(reshape(by_products(reshape(last, {z.count() / length, length})), last.sizes()), axis,
                     z.rank() - 1);
  }

  static bool has_real_routine(Val x, int64_t length) {
    return prefers_routine({x}) && length % 2 == 0 && has_small_factors(length);
  }

  // The half of the spectrum that does not repeat.
  Val of_real(Val x) const {
    const int64_t length = x.size(axis);
    if (!has_real_routine(x, length)) return narrow(of(cast(x, complex_type(x.dtype()))), axis, 0, length / 2 + 1);
    const Vals parts = by_routine({x}, length, 2, length / 2 + 1);
    return complex(parts[0], parts[1]);
  }

  Val to_real(Val half, int64_t length) const {
    if (has_real_routine(real(half), length)) return by_routine({real(half), imag(half)}, length, 1, length)[0];
    return real(of(mirrored(half, length)));
  }

  // A real signal's whole spectrum.
  Val mirrored(Val half, int64_t length) const {
    const int64_t repeats = length - half.size(axis);
    return repeats == 0 ? half : concatenate({half, conj(reversed(narrow(half, axis, 1, repeats), axis))}, axis);
  }
};

// The axes of an n-dimensional transform. A real one halves the last.
class Spectrum {
 public:
  Spectrum(const Call& c, bool takes_complex)
      : x(c.self()), axes(c.integers("dim")), normalization_(c.integer("normalization")) {
    check(takes_complex ? is_complex(x.dtype()) : is_float(x.dtype()), "got ", x, ", expected a ",
          takes_complex ? "complex" : "floating-point", " tensor");
    check(normalization_ >= 0 && normalization_ <= 2, "got normalization ", normalization_, ", expected 0, 1 or 2");
    check(x.rank() > 0 || axes.empty(), "got a 0-dim tensor, expected one with the axes ", axes);
    c.axes(x.rank());
    complex_type(real_type(x.dtype()));
    for (int64_t& axis : axes) {
      axis = wrap_axis(axis, x.rank());
      check(x.size(axis) > 0 && x.size(axis) <= kLongestTransform, "got ", x, ", expected 1 to ", kLongestTransform,
            " points on axis ", axis);
    }
  }

  int64_t take_last() {
    check(!axes.empty(), "got no axis, expected at least one");
    const int64_t last = axes.back();
    axes.pop_back();
    return last;
  }

  Val transformed(Val z, bool is_inverse) const {
    for (const int64_t axis : axes) z = Transform{axis, is_inverse}.of(z);
    return z;
  }

  // `more` is the length of the axis that was taken.
  Val scaled(Val y, int64_t more = 1) const {
    const double points = static_cast<double>(count_along(x, axes)) * static_cast<double>(more);
    return y * (normalization_ == 0 ? 1 : 1 / (normalization_ == 1 ? std::sqrt(points) : points));
  }

  Val x;
  Dims axes;

 private:
  int64_t normalization_;
};

Val complex_to_complex(const Call& c) {
  const Spectrum s(c, true);
  return s.scaled(s.transformed(s.x, !c.flag("forward")));
}

Val real_to_complex(const Call& c) {
  Spectrum s(c, false);
  const Transform last{s.take_last(), false};
  const int64_t length = s.x.size(last.axis);
  const Val half = last.of_real(s.x);
  return s.scaled(s.transformed(c.flag("onesided") ? half : last.mirrored(half, length), false), length);
}

Val complex_to_real(const Call& c) {
  Spectrum s(c, true);
  const Transform last{s.take_last(), true};
  const int64_t length = c.integer("last_dim_size");
  check(length > 0 && length / 2 < s.x.size(last.axis), "got the length ", length, ", expected one that ", s.x,
        " holds half of on axis ", last.axis);
  return s.scaled(last.to_real(s.transformed(narrow(s.x, last.axis, 0, length / 2 + 1), true), length), length);
}

// The gradient of a linear map is its adjoint, which for a transform is the one in the other direction.
Val adjoint(const Forward& f, Val g, bool was_forward) {
  return call_op(f, "_fft_c2c", {g, f.value("dim"), f.value("normalization"), !was_forward});
}

Vals complex_to_complex_rule(const Forward& f) { return {adjoint(f, f.g, f.flag("forward"))}; }

Vals real_to_complex_rule(const Forward& f) {
  Dims missing = f.self().sizes();
  std::ranges::transform(missing, f.g.sizes(), missing.begin(), std::minus());
  return {real(adjoint(f, pad(f.g, Dims(missing.size()), missing, zeros(f.g, {})), true))};
}

// Each point that the half spectrum leaves out counts towards its mirror image.
Vals complex_to_real_rule(const Forward& f) {
  const Val half = call_op(f, "_fft_r2c", {f.g, f.value("dim"), f.value("normalization"), true});
  const int64_t axis = wrap_axis(f.integers("dim").back(), half.rank());
  const Val twice = positions_along(half, axis) * 2;
  const Val g = where((twice > 0) & (twice < f.g.size(axis)), half * 2, half);
  return {pad(g, Dims(g.rank()), with_size(Dims(g.rank()), axis, f.self().size(axis) - g.size(axis)), zeros(g, {}))};
}

}  // namespace

void add_fourier(Registry& table) {
  const auto with = [](GradientRule rule) { return Traits{TakesComplex, Transformed, Summing, Multilinear, rule}; };
  table.add("_fft_c2c(self, dim, normalization, forward)", with(complex_to_complex_rule), complex_to_complex);
  table.add("_fft_r2c(self, dim, normalization, onesided)", with(real_to_complex_rule), real_to_complex);
  table.add("_fft_c2r(self, dim, normalization, last_dim_size)", with(complex_to_real_rule), complex_to_real);
}

}  // namespace weft::ops
