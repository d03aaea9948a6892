#include "ops/builder/sampling.h"

#include "graph/routines.h"
#include "ops/builder/selection.h"
#include "ops/builder/sequence.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

Val resample_by_routine(Val x, int64_t axis, const Filter& filter, bool is_transposed, int64_t length) {
  return emit_routine({routines::kResample, {axis, is_transposed, filter.skips_zeros}},
                      {x, filter.positions, filter.weights},
                      {{compute_type(x.dtype()), with_size(x.sizes(), axis, length)}})[0];
}

// The outputs are on `axis`, and the taps on the next.
Val times_weights(Val x, int64_t axis, const Filter& filter) {
  x = cast(x, compute_type(x.dtype()));
  if (!filter.weights) return x;
  const Val weights = reshape(filter.weights, joined(filter.weights.sizes(), Dims(x.rank() - axis - 2, 1)));
  return filter.skips_zeros ? where(eq(weights, 0), 0, x * weights) : x * weights;
}

// All combinations of taps, over [N, C, a tap on each spatial axis, points].
struct TapGrid {
  TapGrid(const Dims& image, const std::vector<AxisTaps>& axes) : tap_axes(axis_range(2, std::ssize(image))) {
    const int64_t rank = std::ssize(axes);
    Dims sizes = part(image, 0, 2);
    for (int64_t d = 0; d < rank; ++d) {
      const Dims given =
          broadcast_sizes(broadcast_sizes(axes[d].places.sizes(), axes[d].weights.sizes()), {image[0], 1, 1});
      const Dims lifted = joined(with_size(joined({given[0]}, Dims(rank + 1, 1)), d + 2, given[1]), {given[2]});
      const Val places = expand(axes[d].places, given);
      const Val is_inside = (places >= 0) & (places < image[d + 2]);
      operands.push_back(cast(where(is_inside, places, -1), DType::I32));
      operands.push_back(expand(axes[d].weights, given));
      selection.indices.push_back(reshape(cast(where(is_inside, places, 0), DType::I64), lifted));
      inside = d == 0 ? reshape(is_inside, lifted) : inside & reshape(is_inside, lifted);
      weights = d == 0 ? reshape(operands.back(), lifted) : weights * reshape(operands.back(), lifted);
      sizes.push_back(given[1]);
      check(image[d + 2] <= INT32_MAX, "got an image of ", image, ", expected at most ", INT32_MAX, " on each axis");
    }
    selection.indexing = {tap_axes, joined({0, 1}, Dims(rank + 1, -1)), false};
    selection.sizes = joined(sizes, {inside.size(-1)});
  }

  Val by_routine(std::string_view name, Val x, const Dims& sizes) const {
    Vals inputs{x};
    inputs.insert(inputs.end(), operands.begin(), operands.end());
    return emit_routine({name, {}, static_cast<double>(element_count(selection.sizes))}, inputs,
                        {{compute_type(x.dtype()), sizes}})[0];
  }

  Dims tap_axes;
  Vals operands;
  Selection selection;
  Val inside, weights;
};

}  // namespace

Val resample(Val x, int64_t axis, const Filter& filter) {
  if (prefers_routine({x, filter.positions}))
    return resample_by_routine(x, axis, filter, false, filter.positions.size(0));
  const Val taps = times_weights(gather(x, Selection::slices(x.sizes(), axis, filter.positions)), axis, filter);
  return filter.positions.size(1) == 1 ? pick(taps, axis + 1, 0) : drop_axes(sum(taps, {axis + 1}), {axis + 1});
}

Val resample_transposed(Val g, int64_t axis, const Filter& filter, int64_t length) {
  if (prefers_routine({g, filter.positions})) return resample_by_routine(g, axis, filter, true, length);
  const Val terms = times_weights(unsqueeze(g, axis + 1), axis, filter);
  const Val sums = zeros(terms, with_size(g.sizes(), axis, length));
  return scatter(sums, Selection::slices(sums.sizes(), axis, filter.positions), terms, Combine::Add);
}

Val sample(Val x, const std::vector<AxisTaps>& axes) {
  const TapGrid taps(x.sizes(), axes);
  const Dims sizes{x.size(0), x.size(1), taps.inside.size(-1)};
  if (x.count() == 0) return zeros(widen(x), sizes);
  if (prefers_routine({x, taps.inside})) return taps.by_routine(routines::kSample, x, sizes);
  return reshape(sum(where(taps.inside, widen(gather(x, taps.selection)), 0) * taps.weights, taps.tap_axes), sizes);
}

Val spread(Val g, const std::vector<AxisTaps>& axes, const Dims& spatial) {
  const Dims sizes = joined(part(g.sizes(), 0, 2), spatial);
  const TapGrid taps(sizes, axes);
  if (element_count(sizes) == 0) return zeros(widen(g), sizes);
  if (prefers_routine({g})) return taps.by_routine(routines::kSpread, g, sizes);
  const Val pulls = reshape(widen(g), joined(joined(part(sizes, 0, 2), Dims(axes.size(), 1)), {g.size(2)}));
  return scatter(zeros(pulls, sizes), taps.selection, where(taps.inside, pulls * taps.weights, 0), Combine::Add);
}

}  // namespace weft::ops
