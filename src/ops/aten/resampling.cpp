// Upsampling, and padding by reflection or replication. Along each spatial axis in turn, an output is a weighted sum of
// a few inputs.
#include <algorithm>

#include "ops/aten/families.h"
#include "ops/builder/cubic.h"
#include "ops/builder/selection.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// For each output along an axis, the input that it reads and its weight. An absent weight is 1.
struct Tap {
  Val positions;
  Val weights;
};

// The taps of each spatial axis. An axis with none stays as it is.
using Resampling = std::vector<std::vector<Tap>>;

int64_t spatial_rank(const Call& c) {
  if (c.name_has("1d")) return 1;
  return c.name_has("2d") ? 2 : 3;
}

Val weighted(Val x, const Tap& tap, int64_t axis) { return tap.weights ? x * along(tap.weights, axis, x.rank()) : x; }

Val resampled(Val x, const Resampling& resampling) {
  const DType dtype = x.dtype();
  for (int64_t axis = x.rank() - 1; axis >= x.rank() - std::ssize(resampling); --axis) {
    Val sum;
    for (const Tap& tap : resampling.end()[axis - x.rank()]) {
      const Val term = weighted(gather(x, Selection::slices(x.sizes(), axis, tap.positions)), tap, axis);
      sum = sum ? sum + term : term;
    }
    if (sum) x = sum;
  }
  return cast(x, dtype);
}

Val resampled_backward(Val given, const Resampling& resampling, const Dims& input_sizes, const Dims& output_sizes) {
  Val g = widen(expect_sizes(expect_float(given, "gradient"), "gradient", output_sizes));
  for (int64_t axis = g.rank() - std::ssize(resampling); axis < g.rank(); ++axis) {
    const std::vector<Tap>& taps = resampling.end()[axis - g.rank()];
    Val sum = zeros(g, with_size(g.sizes(), axis, input_sizes[axis]));
    for (const Tap& tap : taps) {
      sum = scatter(sum, Selection::slices(sum.sizes(), axis, tap.positions), weighted(g, tap, axis), Combine::Add);
    }
    if (!taps.empty()) g = sum;
  }
  return cast(g, given.dtype());
}

// One axis of an upsampling. Positions are computed in the dtype and order that PyTorch uses, since they are rounded.
struct PrefetchRange {
  const Call* call;
  int64_t inputs;
  int64_t outputs;
  double factor;  // as the caller gave it, or 0
  DType dtype;

  Val ratio(DType in) const {
    if (factor > 0) return full(call->program(), {}, 1 / factor, in);
    return full(call->program(), {}, inputs, in) / outputs;
  }
  Val clamped(Val whole) const { return clamp(cast(whole, DType::I64), 0, inputs - 1); }

  std::vector<Tap> nearest(bool exact) const {
    const Val position = iota(call->program(), outputs, DType::F32);
    // PyTorch's 2-D kernel disregards the factor at these two ratios.
    const bool is_plain = !exact && spatial_rank(*call) == 2 && (outputs == inputs || outputs == 2 * inputs);
    if (is_plain) return {{clamped(floor(position * (outputs == inputs ? 1 : 0.5))), {}}};
    return {{clamped(floor((exact ? position + 0.5 : position) * ratio(DType::F32))), {}}};
  }

  Val source(bool align_corners) const {
    const Val position = iota(call->program(), outputs, dtype);
    if (!align_corners) return (position + 0.5) * ratio(dtype) - 0.5;
    return position * (full(call->program(), {}, inputs - 1, dtype) / std::max<int64_t>(outputs - 1, 1));
  }

  std::vector<Tap> linear(bool align_corners) const {
    if (inputs == outputs) return {};
    const Val at = maximum(source(align_corners), 0);
    const Val below = minimum(floor(at), inputs - 1);
    const Val fraction = minimum(at - below, 1);
    return {{clamped(below), 1 - fraction}, {clamped(below + 1), fraction}};
  }

  std::vector<Tap> cubic(bool align_corners) const {
    const CubicKernel kernel;
    const Val at = source(align_corners);
    const Val below = minimum(floor(at), inputs - 1);
    const Val t = minimum(at - below, 1);
    return {{clamped(below - 1), kernel.far(t + 1)},
            {clamped(below), kernel.near(t)},
            {clamped(below + 1), kernel.near(1 - t)},
            {clamped(below + 2), kernel.far(2 - t)}};
  }
};

// The output size is argument 1. From `options` on come align_corners, unless it is nearest, and a factor for each
// axis.
Resampling upsampling(const Call& c, size_t options, const Dims& input_sizes) {
  const int64_t rank = spatial_rank(c);
  const Dims output = c.integers(1, rank);
  check(std::ssize(input_sizes) == rank + 2 && std::ranges::min(joined(part(input_sizes, 2, rank + 2), output)) > 0,
        "got input sizes ", input_sizes, " and output size ", output, ", expected N, C and ", rank,
        " positive spatial sizes");
  element_count(input_sizes);
  const DType dtype = c.tensor(0).dtype();
  const bool is_nearest = c.name_has("nearest");
  if (!is_nearest && dtype == DType::U8) fail(ErrorKind::Unsupported, "PyTorch interpolates uint8 in fixed point");
  if (!is_nearest) expect_float(c.tensor(0), "input");

  Resampling resampling;
  for (int64_t d = 0; d < rank; ++d) {
    const size_t factor_at = options + d + (is_nearest ? 0 : 1);
    checked_mul(input_sizes[d + 2], 2);
    const PrefetchRange stretch{&c, input_sizes[d + 2], output[d], c.has(factor_at) ? c.real(factor_at) : 0,
                                wide_type(dtype)};
    if (is_nearest) {
      resampling.push_back(stretch.nearest(c.name_has("exact")));
    } else {
      resampling.push_back(c.name_has("cubic") ? stretch.cubic(c.flag(options)) : stretch.linear(c.flag(options)));
    }
  }
  return resampling;
}

Val upsample_backward(const Call& c) {
  const Dims input_sizes = c.integers(2);
  const Resampling resampling = upsampling(c, 3, input_sizes);
  return resampled_backward(c.tensor(0), resampling, input_sizes,
                            joined(part(input_sizes, 0, 2), c.integers(1, spatial_rank(c))));
}

// The input is argument `i`, and the amounts follow it, last axis first.
Resampling padding(const Call& c, size_t i) {
  const int64_t rank = spatial_rank(c);
  const Val x = expect_rank(c.tensor(i), "input", rank + 1, rank + 2);
  const Dims amounts = c.integers(i + 1, 2 * rank);
  const bool reflects = c.name_has("reflection");
  Resampling resampling;
  for (int64_t back = rank; back > 0; --back) {
    const int64_t size = x.size(-back);
    const int64_t before = amounts[2 * back - 2];
    const int64_t after = amounts[2 * back - 1];
    const int64_t padded = checked_add(checked_add(size, before), after);
    check(size > 0 && padded > 0 && (!reflects || std::max(before, after) < size), "got padding ", amounts, " for ", x,
          reflects ? ", expected less than the input's sizes, and no empty axis" : ", expected no empty axis");
    const Val position = iota(c.program(), padded) - before;
    const Val source = reflects ? (size - 1) - abs((size - 1) - abs(position)) : clamp(position, 0, size - 1);
    resampling.push_back({{source, {}}});
  }
  return resampling;
}

Val pad_backward(const Call& c) {
  const Resampling resampling = padding(c, 1);
  return resampled_backward(c.tensor(0), resampling, c.tensor(1).sizes(), resampled(c.tensor(1), resampling).sizes());
}

}  // namespace

void add_resampling(Registry& table) {
  for (const std::string_view name :
       {"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "_upsample_nearest_exact1d",
        "_upsample_nearest_exact2d", "_upsample_nearest_exact3d", "upsample_linear1d", "upsample_bilinear2d",
        "upsample_trilinear3d", "upsample_bicubic2d"}) {
    table.add(name, [](const Call& c) { return resampled(c.tensor(0), upsampling(c, 2, c.tensor(0).sizes())); });
    table.add(text(name, "_backward"), upsample_backward);
  }
  for (const std::string_view name : {"reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "replication_pad1d",
                                      "replication_pad2d", "replication_pad3d"}) {
    table.add(name, [](const Call& c) { return resampled(c.tensor(0), padding(c, 0)); });
    table.add(text(name, "_backward"), pad_backward);
  }
}

}  // namespace weft::ops
