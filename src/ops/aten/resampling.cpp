// Upsampling, and padding by reflection or replication. Along each spatial axis in turn, an output is a weighted sum of
// a few inputs.
#include <algorithm>
#include <utility>

#include "ops/aten/families.h"
#include "ops/builder/cubic.h"
#include "ops/builder/sampling.h"
#include "ops/builder/views.h"

namespace weft::ops {
namespace {

// A filter for each spatial axis. An axis whose filter has no positions stays as it is.
using Resampling = std::vector<Filter>;

constexpr std::array<Name, 3> kScales{"scales_d", "scales_h", "scales_w"};

// Each is a vector, for one tap.
Val as_columns(Vals taps) {
  for (Val& tap : taps) tap = unsqueeze(tap, 1);
  return concatenate(taps, 1);
}

Val resampled(Val x, const Resampling& resampling) {
  const DType dtype = x.dtype();
  // The last axis is the dearest, so it is taken while the image is small.
  const bool shrinks = resampling.back().positions && resampling.back().positions.size(0) < x.size(-1);
  for (int64_t i = 0, rank = std::ssize(resampling); i < rank; ++i) {
    const int64_t d = shrinks ? i : rank - 1 - i;
    if (resampling[d].positions) x = resample(x, x.rank() - rank + d, resampling[d]);
  }
  return cast(x, dtype);
}

Val resampled_backward(Val given, const Resampling& resampling, const Dims& input_sizes, const Dims& output_sizes) {
  Val g = expect_sizes(expect_float(given, "gradient"), "gradient", output_sizes);
  for (int64_t axis = g.rank() - std::ssize(resampling); axis < g.rank(); ++axis) {
    const Filter& filter = resampling.end()[axis - g.rank()];
    if (filter.positions) g = resample_transposed(g, axis, filter, input_sizes[axis]);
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

  Filter nearest(bool exact) const {
    const Val position = iota(call->program(), outputs, DType::F32);
    // PyTorch's 2-D kernel disregards the factor at these two ratios.
    const bool is_plain = !exact && call->integer("rank") == 2 && (outputs == inputs || outputs == 2 * inputs);
    if (is_plain) return {as_columns({clamped(floor(position * (outputs == inputs ? 1 : 0.5)))})};
    return {as_columns({clamped(floor((exact ? position + 0.5 : position) * ratio(DType::F32)))})};
  }

  Val source(bool align_corners) const {
    const Val position = iota(call->program(), outputs, dtype);
    if (!align_corners) return (position + 0.5) * ratio(dtype) - 0.5;
    return position * (full(call->program(), {}, inputs - 1, dtype) / std::max<int64_t>(outputs - 1, 1));
  }

  Filter linear(bool align_corners) const {
    if (inputs == outputs) return {};
    const Val at = maximum(source(align_corners), 0);
    const Val below = minimum(floor(at), inputs - 1);
    const Val fraction = minimum(at - below, 1);
    return {clamped(as_columns({below, below + 1})), as_columns({1 - fraction, fraction})};
  }

  Filter cubic(bool align_corners) const {
    const CubicKernel kernel;
    const Val at = source(align_corners);
    const Val below = minimum(floor(at), inputs - 1);
    const Val t = minimum(at - below, 1);
    return {clamped(as_columns({below - 1, below, below + 1, below + 2})),
            as_columns({kernel.far(t + 1), kernel.near(t), kernel.near(1 - t), kernel.far(2 - t)})};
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

// Position p of a padded axis, where 0 is the input's first.
struct PaddedAxis {
  int64_t axis;
  int64_t size;
  int64_t before;
  int64_t padded;
  bool reflects;

  // From the last axis back, as the amounts are given.
  static std::vector<PaddedAxis> all(const Call& c) {
    const int64_t rank = c.integer("rank");
    const Val x = expect_rank(c.self(), "input", rank + 1, rank + 2);
    const Dims amounts = c.integers("padding", 2 * rank);
    const bool reflects = c.has("reflects");
    std::vector<PaddedAxis> axes;
    for (int64_t back = 1; back <= rank; ++back) {
      const int64_t size = x.size(-back);
      const int64_t before = amounts[2 * back - 2];
      const int64_t after = amounts[2 * back - 1];
      const int64_t padded = checked_add(checked_add(size, before), after);
      check(size > 0 && padded > 0 && (!reflects || std::max(before, after) < size), "got padding ", amounts, " for ",
            x, reflects ? ", expected less than the input's sizes, and no empty axis" : ", expected no empty axis");
      axes.push_back({x.rank() - back, size, before, padded, reflects});
    }
    return axes;
  }

  // The positions from `low` to `high`, which all lie on one side of each edge.
  Val stretch(Val x, int64_t low, int64_t high) const {
    const Placement whole = Placement::whole(x.sizes());
    if (low >= 0 && low < size) return view(x, whole.slice(axis, low, high - low));
    if (reflects) return view(x, whole.slice(axis, low < 0 ? -low : 2 * (size - 1) - low, high - low, -1));
    return view(x, whole.slice(axis, low < 0 ? 0 : size - 1, high - low, 0));
  }

  Filter filter(Program& program) const {
    const Val p = unsqueeze(iota(program, padded) - before, 1);
    return {reflects ? (size - 1) - abs((size - 1) - abs(p)) : clamp(p, 0, size - 1)};
  }
};

Val padded_by_edges(const Call& c) {
  const std::vector<PaddedAxis> axes = PaddedAxis::all(c);
  Dims sizes = c.self().sizes();
  for (const PaddedAxis& a : axes) sizes[a.axis] = a.padded;
  std::vector<std::pair<Val, Placement>> pieces{{c.self(), Placement::whole(sizes)}};
  for (const PaddedAxis& a : axes) {
    const auto cut = [&](int64_t p) { return std::clamp(p, -a.before, a.padded - a.before); };
    const std::array edges{-a.before, cut(0), cut(a.size), a.padded - a.before};
    for (const auto& [x, place] : std::exchange(pieces, {})) {
      for (size_t i = 0; i + 1 < edges.size(); ++i) {
        const int64_t length = edges[i + 1] - edges[i];
        if (length > 0)
          pieces.emplace_back(a.stretch(x, edges[i], edges[i + 1]), place.slice(a.axis, edges[i] + a.before, length));
      }
    }
  }
  return assemble(pieces, sizes);
}

Val pad_backward(const Call& c) {
  Resampling resampling;
  for (const PaddedAxis& axis : PaddedAxis::all(c)) resampling.insert(resampling.begin(), axis.filter(c.program()));
  return resampled_backward(c.grad(), resampling, c.self().sizes(), padded_by_edges(c).sizes());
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
    table.add(text(name, "[rank=", rank, attributes, "](self, padding)"), {Image, Assembles}, padded_by_edges);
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
