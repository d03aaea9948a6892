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

constexpr std::array<Name, 3> kScales{"scales_d", "scales_h", "scales_w"};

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
struct UpsampledAxis {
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
    const bool is_plain = !exact && call->integer("rank") == 2 && (outputs == inputs || outputs == 2 * inputs);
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

// x is the input or the tangent.
Resampling upsampling(const Call& c, Val x, const Dims& input_sizes) {
  const int64_t rank = c.integer("rank");
  const Dims output = c.integers("output_size", rank);
  check(std::ssize(input_sizes) == rank + 2 && std::ranges::min(joined(part(input_sizes, 2, rank + 2), output)) > 0,
        "got input sizes ", input_sizes, " and output size ", output, ", expected N, C and ", rank,
        " positive spatial sizes");
  element_count(input_sizes);
  const DType dtype = x.dtype();
  const bool is_nearest = !c.has("align_corners");
  if (!is_nearest && dtype == DType::U8) fail(ErrorKind::Unsupported, "PyTorch interpolates uint8 in fixed point");
  if (!is_nearest) expect_float(x, "input");

  Resampling resampling;
  for (int64_t d = 0; d < rank; ++d) {
    const Name factor = kScales[3 - rank + d];
    checked_mul(input_sizes[d + 2], 2);
    const UpsampledAxis axis{&c, input_sizes[d + 2], output[d], c.has(factor) ? c.real(factor) : 0, wide_type(dtype)};
    if (is_nearest) {
      resampling.push_back(axis.nearest(c.has("exact")));
    } else {
      resampling.push_back(c.has("cubic") ? axis.cubic(c.flag("align_corners")) : axis.linear(c.flag("align_corners")));
    }
  }
  return resampling;
}

Val upsample_backward(const Call& c) {
  const Dims input_sizes = c.integers("input_size");
  const Resampling resampling = upsampling(c, c.grad(), input_sizes);
  return resampled_backward(c.grad(), resampling, input_sizes,
                            joined(part(input_sizes, 0, 2), c.integers("output_size", c.integer("rank"))));
}

// The amounts come last axis first.
Resampling padding(const Call& c) {
  const int64_t rank = c.integer("rank");
  const Val x = expect_rank(c.self(), "input", rank + 1, rank + 2);
  const Dims amounts = c.integers("padding", 2 * rank);
  const bool reflects = c.has("reflects");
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
  const Resampling resampling = padding(c);
  return resampled_backward(c.grad(), resampling, c.self().sizes(), resampled(c.self(), resampling).sizes());
}

}  // namespace

void add_resampling(Registry& table) {
  // Each also defines the op's backward op. `options` are the arguments that come before the factors.
  const auto add_upsampling = [&](Name name, int rank, Name attributes, std::string options) {
    for (int d = 3 - rank; d < 3; ++d) options += text(", ", kScales[d]);
    const StrideRule strides = rank == 3 ? Volume : Image;
    table.add(text(name, "[rank=", rank, attributes, "](self, output_size", options, ")"), {strides, InFloat32},
              [](const Call& c) { return resampled(c.self(), upsampling(c, c.self(), c.self().sizes())); });
    table.add(text(name, "_backward[rank=", rank, attributes, "](grad, output_size, input_size", options, ")"), strides,
              upsample_backward);
  };
  const auto add_padding = [&](Name name, int rank, Name attributes) {
    table.add(text(name, "[rank=", rank, attributes, "](self, padding)"), {Image, Assembles},
              [](const Call& c) { return resampled(c.self(), padding(c)); });
    table.add(text(name, "_backward[rank=", rank, attributes, "](grad, self, padding)"), {Image, Assembles},
              pad_backward);
  };
  constexpr std::array kLinear{"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"};
  for (const int rank : {1, 2, 3}) {
    add_upsampling(text("upsample_nearest", rank, "d"), rank, "", "");
    add_upsampling(text("_upsample_nearest_exact", rank, "d"), rank, ",exact", "");
    add_upsampling(kLinear[rank - 1], rank, "", ", align_corners");
    add_padding(text("reflection_pad", rank, "d"), rank, ",reflects");
    add_padding(text("replication_pad", rank, "d"), rank, "");
  }
  add_upsampling("upsample_bicubic2d", 2, ",cubic", ", align_corners");
}

}  // namespace weft::ops
