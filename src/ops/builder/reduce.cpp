#include "ops/builder/reduce.h"

#include <algorithm>

#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

Dims reduced_sizes(Val x, const Dims& axes) {
  Dims sizes = x.sizes();
  for (const int64_t axis : axes) sizes[axis] = 1;
  return sizes;
}

}  // namespace

int64_t count_along(Val x, const Dims& axes) {
  int64_t count = 1;
  for (const int64_t axis : axes) count *= x.size(axis);
  return count;
}

Val drop_axes(Val x, const Dims& axes) {
  Dims kept = identity_order(x.rank());
  std::erase_if(kept, [&](int64_t axis) { return std::ranges::count(axes, axis) > 0; });
  return view(x, Placement::whole(x.sizes()).permute(kept));
}

Val reduce(Reduction kind, Val x, const Dims& axes) {
  x = cast(x, compute_type(x.dtype()));
  const int64_t count = count_along(x, axes);
  if (count == 1) return x;
  if (count > 1 && kind == Reduction::Product && is_complex(x.dtype())) {
    for (const int64_t axis : axes)
      x = narrow(running(x, axis, [](Val a, Val b) { return a * b; }), axis, x.size(axis) - 1, 1);
    return x;
  }
  if (count > 1) return emit_one(prim::Reduce{kind}, {x}, x.dtype(), reduced_sizes(x, axes));
  if (kind == Reduction::Max || kind == Reduction::Min) {
    fail(ErrorKind::Index, "got ", x, ", expected the reduced axes ", axes, " not to be empty");
  }
  return full(x.program(), reduced_sizes(x, axes), kind == Reduction::Product ? 1 : 0, x.dtype());
}

Val sum(Val x, const Dims& axes) { return reduce(Reduction::Sum, x, axes); }

Val mean(Val x, const Dims& axes) { return sum(x, axes) / count_along(x, axes); }

Val total(Val x) { return reshape(sum(x, identity_order(x.rank())), {}); }

Val Moments::variance(double correction) const {
  return squares / std::max(static_cast<double>(count) - correction, 0.0);
}

Moments moments(Val x, const Dims& axes) {
  x = widen(x);
  const int64_t count = count_along(x, axes);
  const TensorType type{x.dtype(), reduced_sizes(x, axes)};
  if (count == 0) {
    const Val undefined = full(x.program(), type.sizes, kNan, type.dtype);
    return {undefined, undefined, count};
  }
  if (count == 1) return {x, abs(x) * 0, count};  // NaN where x is not finite
  const Vals results = emit(x.program(), prim::Reduce{Reduction::Moments}, {x}, {type, type});
  return {results[0], results[1], count};
}

}  // namespace weft::ops
