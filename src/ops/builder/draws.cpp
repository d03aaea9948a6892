#include "ops/builder/draws.h"

#include <numbers>

#include "ops/builder/complex.h"

namespace weft::ops {

Val draw(const Call& c, const Dims& sizes) {
  return emit(c.program(), prim::Random{c.program().new_random_stream()}, {}, {{DType::F32, sizes}})[0];
}

Val uniform(const Call& c, const Dims& sizes, DType dtype) {
  if (is_complex(dtype)) {
    const Val first = uniform(c, sizes, real_type(dtype));
    return complex(first, uniform(c, sizes, real_type(dtype)));
  }
  check(is_float(dtype), "got dtype ", dtype, ", expected a floating-point one");
  const Val u = draw(c, sizes);
  if (dtype == DType::F32) return u;
  if (dtype == DType::F64) return fma(cast(draw(c, sizes), dtype), 0x1p-24, cast(u, dtype));
  const auto levels = static_cast<double>(largest_integer(dtype));
  return floor(u * levels) / levels;
}

Val open_uniform(const Call& c, const Dims& sizes, DType dtype) {
  return uniform(c, sizes, is_float(dtype) ? DType::F64 : dtype) + 0x1p-49;
}

// By the Box-Muller transform.
Val normal(const Call& c, const Dims& sizes, DType dtype) {
  const DType wide = wide_type(real_type(dtype));
  const Val radius = sqrt((is_complex(dtype) ? -1 : -2) * log(1 - uniform(c, sizes, wide)));
  const Val angle = uniform(c, sizes, wide) * (2 * std::numbers::pi);
  const Val x = radius * apply("cos", {angle});
  return is_complex(dtype) ? complex(x, radius * apply("sin", {angle})) : x;
}

}  // namespace weft::ops
