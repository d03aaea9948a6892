// Reductions, running sums and sorting.
#include <algorithm>

#include "ops/aten/families.h"
#include "ops/builder/reduce.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// The input of a reduction, and the axes that it is reduced over.
struct Reducing {
  // An op that takes axes has them as argument `axes_at`, and keepdim at `keep_at`.
  Reducing(const Call& c, size_t axes_at, size_t keep_at)
      : x(c.tensor(0)),
        axes(c.axes_or_all(axes_at, x.rank())),
        keep(c.has(keep_at) && c.flag(keep_at)),
        names_axes(c.has(axes_at) && !c.integers(axes_at).empty()) {}
  // Over all axes.
  explicit Reducing(Val x) : x(x), axes(identity_order(x.rank())), keep(false) {}

  Val finish(Val reduced, DType dtype) const { return cast(keep ? reduced : drop_axes(reduced, axes), dtype); }

  Val x;
  Dims axes;
  bool keep;
  bool names_axes = false;
};

DType accumulated_type(Val x) { return is_float(x.dtype()) ? x.dtype() : DType::I64; }

// For ops whose default overload is (x, dtype), and whose other is (x, axes, keepdim, dtype).
Val accumulate(const Call& c, Reduction kind) {
  const bool has_axes = c.name_has(".") || c.name() == "nansum";
  const Reducing r = has_axes ? Reducing(c, 1, 2) : Reducing(c.tensor(0));
  const DType dtype = c.dtype(has_axes ? 3 : 1, accumulated_type(r.x));
  if (c.name_has("mean")) {
    check(is_float(dtype), "got ", r.x, ", expected a floating-point input or dtype");
    return r.finish(mean(cast(r.x, wide_type(dtype)), r.axes), dtype);
  }
  const Val x = c.name() == "nansum" ? where(ne(r.x, r.x), false, r.x) : r.x;
  return r.finish(reduce(kind, cast(x, dtype), r.axes), dtype);
}

Reduction extreme_kind(const Call& c) { return c.name_has("max") ? Reduction::Max : Reduction::Min; }

Val extreme(const Reducing& r, Reduction kind) {
  // As in PyTorch, it is an Index error only if the empty axis was named.
  check(r.names_axes || r.x.count() > 0, "got ", r.x, ", expected it not to be empty, or axes to reduce");
  return r.finish(reduce(kind, r.x, r.axes), r.x.dtype());
}

// The row-major position, among the reduced axes, of the first extreme or the first NaN.
Val extreme_position(const Reducing& r, Reduction kind) {
  const Val x = cast(r.x, compute_type(r.x.dtype()));
  Val is_extreme = eq(x, reduce(kind, x, r.axes));
  if (is_float(r.x.dtype())) is_extreme = is_extreme | ne(x, x);
  const int64_t count = count_along(x, r.axes);
  Dims sizes(x.rank(), 1);
  for (const int64_t axis : r.axes) sizes[axis] = x.size(axis);
  const Val positions = reshape(iota(x.program(), count, position_type(count)), sizes);
  return r.finish(reduce(Reduction::Min, where(is_extreme, positions, count), r.axes), DType::I64);
}

Val any_or_all(const Call& c) {
  Reducing r(c, 1, 2);
  if (c.name_has(".dims") && c.has(1)) r.axes = c.axes(1, r.x.rank());  // here an empty list means none
  const bool is_any = c.name_has("any");
  const Val truth = cast(r.x, DType::Bool);
  const Reduction over_nothing = is_any ? Reduction::Sum : Reduction::Product;
  const Reduction kind = is_any ? Reduction::Max : Reduction::Min;
  return r.finish(reduce(truth.count() == 0 ? over_nothing : kind, truth, r.axes),
                  r.x.dtype() == DType::U8 ? DType::U8 : DType::Bool);
}

// For each result, a power of two that brings the largest magnitude between 2^-22 and 2^42. Squared deviations then
// neither overflow nor underflow in float32, as they do not in the float64 that PyTorch sums them in.
Val range_scale(Val x, const Dims& axes) {
  const Val top = reduce(Reduction::Max, abs(x), axes);
  const Val up = where(top < 0x1p-86, 0x1p126, where(top < 0x1p-22, 0x1p64, full(x.program(), {}, 1, x.dtype())));
  return where(top > 0x1p106, 0x1p-126, where(top > 0x1p42, 0x1p-64, up));
}

// (variance or deviation, mean)
Vals spread(const Call& c) {
  const Reducing r(c, 1, 3);
  const DType dtype = expect_float(r.x, "input").dtype();
  const bool is_scaled = (dtype == DType::F32 || dtype == DType::BF16) && count_along(r.x, r.axes) > 1;
  const Val scale = is_scaled ? range_scale(widen(r.x), r.axes) : number(c.program(), 1);
  const Moments m = moments(widen(r.x) * scale, r.axes);
  const Val variance = m.variance(c.has(2) ? c.real(2) : 1);
  return {r.finish(c.name_has("std") ? sqrt(variance) / scale : variance / scale / scale, dtype),
          r.finish(m.mean / scale, dtype)};
}

Val logsumexp(const Call& c) {
  const Reducing r(c, 1, 2);
  const DType dtype = float_type(r.x.dtype());
  const Val x = widen_as(r.x, dtype);
  if (x.count() == 0) return r.finish(log(sum(x, r.axes)), dtype);
  const Val top = reduce(Reduction::Max, x, r.axes);
  const Val shift = where(eq(abs(top), kInfinity), 0, top);
  return r.finish(log(sum(exp(x - shift), r.axes)) + shift, dtype);
}

Val vector_norm(const Call& c) {
  const Reducing r(c, 2, 3);
  const DType dtype = c.dtype(4, expect_float(r.x, "input").dtype());
  const Val x = widen(expect_float(cast(r.x, dtype), "input"));
  const double order = c.has(1) ? c.real(1) : 2;
  if (order == 0) return r.finish(sum(cast(ne(x, 0), x.dtype()), r.axes), dtype);
  if (std::abs(order) == kInfinity) {
    check(count_along(x, r.axes) > 0, "got ", r.x, ", expected the reduced axes ", r.axes, " not to be empty");
    return r.finish(reduce(order > 0 ? Reduction::Max : Reduction::Min, abs(x), r.axes), dtype);
  }
  const Val powers = pow(order == 2 ? x : abs(x), number(c.program(), order));
  return r.finish(pow(sum(powers, r.axes), number(c.program(), 1 / order)), dtype);
}

Val trace(const Call& c) {
  const Val x = expect_rank(c.tensor(0), "input", 2);
  const Val diagonal = view(x, Placement::whole(x.sizes()).diagonal(0, 0, 1));
  return cast(total(cast(diagonal, accumulated_type(x))), accumulated_type(x));
}

Val scan(const Call& c) {
  const DType dtype = c.dtype(2, accumulated_type(c.tensor(0)));
  const Val x = cast(cast(c.tensor(0), dtype), compute_type(dtype));
  const prim::Scan running{c.name() == "cumsum" ? Reduction::Sum : Reduction::Product, c.axis(1, x.rank())};
  return cast(x.rank() == 0 ? x : emit_one(running, {x}, x.dtype(), x.sizes()), dtype);
}

int64_t length_of(Val x, int64_t axis) { return at_least_1d(x).size(axis); }

Vals as_list(const Sorted& order) { return {order.values, order.positions}; }

Vals sort(const Call& c) {
  const Val x = c.tensor(0);
  const size_t axis_at = c.name() == "sort" ? 1 : 2;
  const int64_t axis = c.axis(axis_at, x.rank());
  return as_list(sorted(x, axis, c.flag(axis_at + 1)));
}

int64_t checked_k(const Call& c, int64_t lowest, int64_t axis) {
  const int64_t k = c.integer(1);
  const int64_t length = length_of(c.tensor(0), axis);
  if (length < lowest) fail(ErrorKind::Index, "got ", c.tensor(0), ", expected axis ", axis, " not to be empty");
  check(k >= lowest && k <= length, "got k = ", k, ", which is out of range: expected ", lowest, " to ", length);
  return k;
}

Vals topk(const Call& c) {
  const int64_t axis = c.axis(2, c.tensor(0).rank());
  return as_list(sorted(c.tensor(0), axis, c.flag(3), checked_k(c, 0, axis)));
}

Vals kthvalue(const Call& c) {
  const Reducing r(c, 2, 3);
  const int64_t axis = c.axis(2, r.x.rank());
  const int64_t k = checked_k(c, 1, axis);
  Vals results = as_list(sorted(r.x, axis, false, k));
  for (Val& result : results)
    result = r.finish(r.x.rank() > 0 ? narrow(result, axis, k - 1, 1) : result, result.dtype());
  return results;
}

}  // namespace

void add_reductions(Registry& table) {
  table.add("sum sum.dim_IntList nansum mean mean.dim", [](const Call& c) { return accumulate(c, Reduction::Sum); });
  table.add("prod prod.dim_int", [](const Call& c) { return accumulate(c, Reduction::Product); });
  table.add("max min amax amin", [](const Call& c) { return extreme({c, 1, 2}, extreme_kind(c)); });
  table.add("argmax argmin", [](const Call& c) { return extreme_position({c, 1, 2}, extreme_kind(c)); });
  table.add("max.dim min.dim", [](const Call& c) {
    const Reducing r(c, 1, 2);
    return Vals{extreme(r, extreme_kind(c)), extreme_position(r, extreme_kind(c))};
  });
  table.add("aminmax", [](const Call& c) {
    const Reducing r(c, 1, 2);
    return Vals{extreme(r, Reduction::Min), extreme(r, Reduction::Max)};
  });
  table.add("any any.dim any.dims all all.dim all.dims _is_any_true _is_all_true", any_or_all);
  table.add("count_nonzero count_nonzero.dim_IntList", [](const Call& c) {
    const Reducing r(c, 1, 2);
    return r.finish(sum(cast(cast(r.x, DType::Bool), DType::I64), r.axes), DType::I64);
  });
  table.add("var.correction std.correction", [](const Call& c) { return spread(c)[0]; });
  table.add("var_mean.correction std_mean.correction", spread);
  table.add("logsumexp", logsumexp);
  table.add("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype", vector_norm);
  table.add("trace", trace);
  table.add("cumsum cumprod", scan);
  table.add("sort sort.stable", sort);
  table.add("topk", topk);
  table.add("kthvalue", kthvalue);
}

}  // namespace weft::ops
