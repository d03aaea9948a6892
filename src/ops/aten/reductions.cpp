// Reductions, running sums and sorting.
#include <algorithm>

#include "ops/aten/families.h"
#include "ops/builder/complex.h"
#include "ops/builder/reduce.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// The input of a reduction, and the axes that it is reduced over.
struct Reducing {
  explicit Reducing(const Call& c)
      : x(c.self()),
        axes(c.axes_or_all(x.rank())),
        keep(c.flag("keepdim", false)),
        names_axes(c.has("dim") && !c.integers("dim").empty()) {}

  // A result with the reduced axes put back.
  Val kept(Val result) const {
    Dims sizes = x.sizes();
    for (const int64_t axis : axes) sizes[axis] = 1;
    return reshape(result, sizes);
  }
  Val finish(Val reduced, DType dtype) const { return cast(keep ? reduced : drop_axes(reduced, axes), dtype); }

  Val x;
  Dims axes;
  bool keep;
  bool names_axes;
};

DType accumulated_type(Val x) { return is_inexact(x.dtype()) ? x.dtype() : DType::I64; }

template <Reduction kKind>
Val accumulate(const Call& c) {
  const Reducing r(c);
  const DType dtype = c.dtype(accumulated_type(r.x));
  return r.finish(reduce(kKind, cast(c.has("skips_nan") ? where(ne(r.x, r.x), false, r.x) : r.x, dtype), r.axes),
                  dtype);
}

Val average(const Call& c) {
  const Reducing r(c);
  const DType dtype = c.dtype(accumulated_type(r.x));
  check(is_inexact(dtype), "got ", r.x, " to average as ", dtype, ", expected a floating-point input or dtype");
  return r.finish(mean(cast(r.x, wide_type(dtype)), r.axes), dtype);
}

Reduction extreme_kind(const Call& c) { return c.has("max") ? Reduction::Max : Reduction::Min; }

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

Vals indexed_extreme(const Call& c) {
  return {extreme(Reducing(c), extreme_kind(c)), extreme_position(Reducing(c), extreme_kind(c))};
}

// Of equal extremes, the one whose position is returned takes the gradient.
Vals indexed_extreme_rule(const Forward& f) {
  const Reducing r(f);
  if (r.x.rank() == 0) return {f.g};
  const int64_t axis = f.axis(r.x.rank());
  const DType dtype = position_type(r.x.size(axis));
  const Val each = along(iota(f.program(), r.x.size(axis), dtype), axis, r.x.rank());
  return {where(eq(each, cast(r.kept(f.results[1]), dtype)), r.kept(f.g), 0)};
}

Val any_or_all(const Call& c) {
  Reducing r(c);
  if (c.has("dim")) r.axes = c.axes(r.x.rank());  // here an empty list means none
  const bool is_any = c.has("any");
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

double correction(const Call& c) { return c.has("correction") ? c.real("correction") : 1; }

// (variance or deviation, mean)
Vals spread(const Call& c) {
  const Reducing r(c);
  if (is_complex(r.x.dtype())) {
    const auto [re, im] = std::pair{moments(real(r.x), r.axes), moments(imag(r.x), r.axes)};
    const Val variance = re.variance(correction(c)) + im.variance(correction(c));
    return {r.finish(c.has("std") ? sqrt(variance) : variance, variance.dtype()),
            r.finish(complex(re.mean, im.mean), r.x.dtype())};
  }
  const DType dtype = expect_float(r.x, "input").dtype();
  const bool is_scaled = (dtype == DType::F32 || dtype == DType::BF16) && count_along(r.x, r.axes) > 1;
  const Val scale = is_scaled ? range_scale(widen(r.x), r.axes) : number(c.program(), 1);
  const Moments m = moments(widen(r.x) * scale, r.axes);
  const Val variance = m.variance(correction(c));
  return {r.finish(c.has("std") ? sqrt(variance) / scale : variance / scale / scale, dtype),
          r.finish(m.mean / scale, dtype)};
}

// Through the primitives, the factor that keeps the squares in range would overflow.
Vals spread_rule(const Forward& f) {
  const Reducing r(f);
  const Val x = widen(r.x);
  const int64_t count = count_along(x, r.axes);
  const Val of_mean = f.tangents.size() > 1 && f.tangents[1] ? widen(r.kept(f.tangents[1])) / count : Val{};
  if (!f.g) return {expand(of_mean, x.sizes())};
  const Val share = widen(r.kept(f.g)) / std::max(static_cast<double>(count) - correction(f), 0.0);
  const Val centred = x - mean(x, r.axes);
  const Val y = widen(r.kept(f.y));
  const Val dx = f.has("std") ? centred / where(eq(y, 0), kInfinity, y) * share : centred * (share * 2);
  return {of_mean ? dx + of_mean : dx};
}

Vals logsumexp_rule(const Forward& f) {
  const Reducing r(f);
  return {widen(r.kept(f.g)) * exp(widen(r.x) - widen(r.kept(f.y)))};
}

Val logsumexp(const Call& c) {
  const Reducing r(c);
  const DType dtype = float_type(r.x.dtype());
  const Val x = widen_as(r.x, dtype);
  if (x.count() == 0) return r.finish(log(sum(x, r.axes)), dtype);
  const Val top = reduce(Reduction::Max, x, r.axes);
  const Val shift = where(eq(abs(top), kInfinity), 0, top);
  return r.finish(log(sum(exp(x - shift), r.axes)) + shift, dtype);
}

Val vector_norm(const Call& c) {
  const Reducing r(c);
  const DType given = c.dtype(r.x.dtype());
  check(is_complex(given) == is_complex(r.x.dtype()), "got ", r.x, " and dtype ", given,
        ", expected both or neither to be complex");
  const DType dtype = real_type(given);
  const Val x =
      is_complex(given) ? abs(cast(r.x, given)) : widen(expect_float(cast(expect_float(r.x, "input"), dtype), "input"));
  const double order = c.has("ord") ? c.real("ord") : 2;
  if (order == 0) return r.finish(sum(cast(ne(x, 0), x.dtype()), r.axes), dtype);
  if (std::abs(order) == kInfinity) {
    check(count_along(x, r.axes) > 0, "got ", r.x, ", expected the reduced axes ", r.axes, " not to be empty");
    return r.finish(reduce(order > 0 ? Reduction::Max : Reduction::Min, abs(x), r.axes), dtype);
  }
  const Val powers = pow(order == 2 ? x : abs(x), number(c.program(), order));
  return r.finish(pow(sum(powers, r.axes), number(c.program(), 1 / order)), dtype);
}

Val trace(const Call& c) {
  const Val x = expect_rank(c.self(), "input", 2);
  const Val diagonal = view(x, Placement::whole(x.sizes()).diagonal(0, 0, 1));
  return cast(total(cast(diagonal, accumulated_type(x))), accumulated_type(x));
}

template <Reduction kKind>
Val scan(const Call& c) {
  const DType dtype = c.dtype(accumulated_type(c.self()));
  const Val x = cast(cast(c.self(), dtype), compute_type(dtype));
  const prim::Scan along{kKind, c.axis(x.rank())};
  if (x.rank() > 0 && kKind == Reduction::Product && is_complex(dtype))
    return running(x, along.axis, [](Val a, Val b) { return a * b; });
  return cast(x.rank() == 0 ? x : emit_one(along, {x}, x.dtype(), x.sizes()), dtype);
}

int64_t length_of(Val x, int64_t axis) { return at_least_1d(x).size(axis); }

Vals as_list(const Sorted& order) { return {order.values, order.positions}; }

Vals sort(const Call& c) { return as_list(sorted(c.self(), c.axis(c.self().rank()), c.flag("descending"))); }

int64_t checked_k(const Call& c, int64_t lowest, int64_t axis) {
  const int64_t k = c.integer("k");
  const int64_t length = length_of(c.self(), axis);
  if (length < lowest) fail(ErrorKind::Index, "got ", c.self(), ", expected axis ", axis, " not to be empty");
  check(k >= lowest && k <= length, "got k = ", k, ", which is out of range: expected ", lowest, " to ", length);
  return k;
}

Vals topk(const Call& c) {
  const int64_t axis = c.axis(c.self().rank());
  return as_list(sorted(c.self(), axis, c.flag("largest"), checked_k(c, 0, axis)));
}

Vals kthvalue(const Call& c) {
  const Reducing r(c);
  const int64_t axis = c.axis(r.x.rank());
  const int64_t k = checked_k(c, 1, axis);
  Vals results = as_list(sorted(r.x, axis, false, 1, k - 1));
  for (Val& result : results) result = r.finish(result, result.dtype());
  return results;
}

}  // namespace

void add_reductions(Registry& table) {
  table.add("sum(self, dtype) sum.dim_IntList(self, dim, keepdim, dtype)",
            {InFloat32, Summing, Multilinear, TakesComplex}, accumulate<Reduction::Sum>);
  table.add("nansum[skips_nan](self, dim, keepdim, dtype)", Summing, accumulate<Reduction::Sum>);
  table.add("mean(self, dtype) mean.dim(self, dim, keepdim, dtype)", {Summing, Multilinear, TakesComplex}, average);
  table.add("prod(self, dtype) prod.dim_int(self, dim, keepdim, dtype)", {InFloat32, TakesComplex},
            accumulate<Reduction::Product>);
  table.add("max[max] min(self) amax[max] amin(self, dim, keepdim)",
            [](const Call& c) { return extreme(Reducing(c), extreme_kind(c)); });
  table.add("argmax[max] argmin(self, dim, keepdim)",
            [](const Call& c) { return extreme_position(Reducing(c), extreme_kind(c)); });
  table.add("max.dim[max] min.dim(self, dim, keepdim)", indexed_extreme_rule, indexed_extreme);
  table.add("aminmax(self, dim, keepdim)", [](const Call& c) {
    return Vals{extreme(Reducing(c), Reduction::Min), extreme(Reducing(c), Reduction::Max)};
  });
  table.add(
      "any[any] all _is_any_true[any] _is_all_true(self) any.dim[any] any.dims[any] all.dim all.dims(self, dim, "
      "keepdim)",
      TakesComplex, any_or_all);
  table.add("count_nonzero count_nonzero.dim_IntList(self, dim)", TakesComplex, [](const Call& c) {
    const Reducing r(c);
    return r.finish(sum(cast(cast(r.x, DType::Bool), DType::I64), r.axes), DType::I64);
  });
  table.add("var.correction std.correction[std](self, dim, correction, keepdim)", {spread_rule, TakesComplex},
            [](const Call& c) { return spread(c)[0]; });
  table.add("var_mean.correction std_mean.correction[std](self, dim, correction, keepdim)",
            {Summing, spread_rule, TakesAllTangents, TakesComplex}, spread);
  table.add("logsumexp(self, dim, keepdim)", {InFloat32, Summing, logsumexp_rule}, logsumexp);
  table.add(
      "linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype(self, ord, dim, keepdim, dtype)",
      {InFloat32, Summing, TakesComplex, NeedsExactOut}, vector_norm);
  table.declare("linalg_matrix_norm frobenius_norm nuclear_norm", InFloat32);
  table.add("trace(self)", TakesComplex, trace);
  table.add("cumsum(self, dim, dtype)", {InFloat32, Summing, Multilinear, TakesComplex}, scan<Reduction::Sum>);
  table.add("cumprod(self, dim, dtype)", {InFloat32, TakesComplex}, scan<Reduction::Product>);
  table.add("sort(self, dim, descending) sort.stable(self, stable, dim, descending)", {Preserved, Ranks}, sort);
  table.add("topk(self, k, dim, largest)", Ranks, topk);
  table.add("kthvalue(self, k, dim, keepdim)", kthvalue);
}

}  // namespace weft::ops
