// The layers that random programs are made of.
#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "passes/program_builder.h"

namespace weft::test {
namespace program_layers {
namespace {

using Builder = ProgramBuilder;
using Value = ProgramValue;
using Layer = Value (*)(Builder&, const Value&);

// The reference kernels are plain loops.
constexpr int64_t kMostMultiplies = 10'000'000;

int64_t some_channels(Rng& rng) { return rng.pick<int64_t>({1, 2, 3, 4, 4, 5, 8, 8, 8, 12, 16, 16, 17, 24, 32}); }
int64_t some_width(Rng& rng) { return rng.pick<int64_t>({1, 3, 7, 16, 24, 33, 48, 64, 96, 130, 256, 264}); }

Dims resized(Dims sizes, int64_t axis, int64_t size) {
  sizes[axis] = size;
  return sizes;
}

Value reshape(Builder& b, const Value& x, const Dims& sizes) { return b.op("reshape", {x, sizes}); }
Value scaled(Builder& b, const Value& x, double by) { return b.op("mul.Tensor", {x, by}); }

int64_t image_rank(const Value& x) {
  require_fit(x.rank() >= 3 && x.rank() <= 5);
  return x.rank() - 2;
}

enum class Filter : uint8_t { Any, Pointwise, Depthwise, Narrow, Dense3x3, Strided, Squeeze, Transposed };

template <Filter kKind>
Value convolution(Builder& b, const Value& x) {
  Rng& rng = b.rng;
  const int64_t rank = image_rank(x);
  const int64_t channels = x.sizes[1];
  int64_t groups = 1;
  int64_t made = some_channels(rng);
  Dims taps(rank, kKind == Filter::Pointwise || kKind == Filter::Squeeze ? 1 : 3);
  Dims stride(rank, kKind == Filter::Strided ? 2 : 1);
  Dims dilation(rank, 1);
  Dims padding(rank);
  Dims extra(rank);
  const bool is_odd =
      kKind == Filter::Any || kKind == Filter::Transposed || (kKind == Filter::Depthwise && rng.chance(0.5));
  for (int64_t d = 0; d < rank; ++d) {
    if (is_odd) {
      taps[d] = rng.pick<int64_t>({1, 2, 3, 3, 3, 4, 5});
      stride[d] = rng.pick<int64_t>({1, 1, 1, 2, 2, 3});
      dilation[d] = rng.pick<int64_t>({1, 1, 1, 1, 2});
    }
    padding[d] = rng.chance(0.75) ? taps[d] / 2 * dilation[d] : rng.integer(0, taps[d] - 1);
    if (kKind == Filter::Transposed) extra[d] = rng.integer(0, stride[d] - 1);
  }
  if (kKind == Filter::Depthwise) {
    groups = channels;
    made = channels * rng.pick<int64_t>({1, 1, 1, 1, 1, 2});
  } else if (kKind == Filter::Narrow) {
    groups = channels / std::gcd(channels, rng.pick<int64_t>({2, 4}));
    made = channels;
  } else if (kKind == Filter::Dense3x3) {
    made = rng.pick<int64_t>({16, 24, 32, 32, 35, 48});
  } else if (kKind == Filter::Strided || kKind == Filter::Squeeze) {
    made = rng.integer(1, 3);
  } else if (is_odd && rng.chance(0.3)) {
    groups = b.divisor_of(channels);
    made = groups * rng.integer(1, 3);
  }
  const int64_t fan = channels / groups * element_count(taps);
  require_fit(x.count() / channels * made * fan <= kMostMultiplies);
  Dims sizes = kKind == Filter::Transposed ? Dims{channels, made / groups} : Dims{made, channels / groups};
  sizes.insert(sizes.end(), taps.begin(), taps.end());
  return b.op("convolution", {x, b.weight(x, sizes, fan), b.optional_weight(x, {made}), stride, padding, dilation,
                              kKind == Filter::Transposed, extra, groups});
}

Value batch_norm(Builder& b, const Value& x) {
  require_fit(x.rank() >= 2 && x.count() >= 8 * x.sizes[1]);
  const Dims channels{x.sizes[1]};
  const Argument weight = b.optional_weight(x, channels);
  const Argument bias = b.optional_weight(x, channels);
  if (b.rng.chance(0.5)) return b.op("_native_batch_norm_legit.no_stats", {x, weight, bias, true, 0.1, 1e-3});
  // Running statistics are frozen with the weights, but have no gradient.
  const Value mean = b.op("detach", {b.weight(x, channels)});
  const Value variance = b.op("detach", {b.input(x.dtype, channels, InputRole::Weight, {0.5, 2})});
  return b.op("_native_batch_norm_legit_no_training", {x, weight, bias, mean, variance, 0.1, 1e-3});
}

// As under autocast: a convolution in bfloat16 of float32 weights, and its norm.
Value autocast_block(Builder& b, const Value& x) {
  require_fit(x.dtype == DType::F32 && x.rank() == 4);
  const auto to = [&](const Value& from, DType dtype) {
    return b.op("_to_copy", {from, dtype, {}, {}, {}, false, {}});
  };
  const Dims made{some_channels(b.rng)};
  const Value weight = to(b.weight(x, {made[0], x.sizes[1], 1, 3}, 3 * x.sizes[1]), DType::BF16);
  const Argument bias = b.rng.chance(0.5) ? Argument(to(b.weight(x, made), DType::BF16).node) : Argument();
  const Value y =
      b.op("convolution", {to(x, DType::BF16), weight, bias, Dims{1, 1}, Dims{0, 1}, Dims{1, 1}, false, Dims{0, 0}, 1});
  const Value mean = b.op("detach", {b.weight(x, made)});
  const Value variance = b.op("detach", {b.input(x.dtype, made, InputRole::Weight, {0.5, 2})});
  return b.op("_native_batch_norm_legit_no_training",
              {y, b.weight(x, made), b.weight(x, made), mean, variance, 0.1, 1e-3});
}

Value other_norm(Builder& b, const Value& x) {
  require_fit(x.rank() >= 2);
  const Dims last(x.sizes.end() - b.rng.pick({1, 1, 1, 2}), x.sizes.end());
  const Dims channels{x.sizes[1]};
  switch (b.rng.integer(0, 4)) {
    case 0:
      return b.op("native_group_norm",
                  {x, b.optional_weight(x, channels), b.optional_weight(x, channels), x.sizes[0], channels[0],
                   x.count() / x.sizes[0] / channels[0], b.divisor_of(channels[0]), 1e-2});
    case 1:
    case 2:
      return b.op("native_layer_norm", {x, last, b.optional_weight(x, last), b.optional_weight(x, last), 1e-2});
    case 3:
      return b.op("_fused_rms_norm", {x, last, b.optional_weight(x, last), 1e-2});
    default: {
      const int64_t axis = b.rng.chance(0.6) ? -1 : b.axis_of(x);
      return b.op(b.rng.pick({"_softmax", "_log_softmax"}), {x, axis, false});
    }
  }
}

Value rectifier(Builder& b, const Value& x) {
  return b.rng.chance(0.4) ? b.op("hardtanh", {x, 0, b.rng.pick({1, 6})})
                           : b.op(b.rng.pick({"relu", "relu", "silu"}), {x});
}

Value activation(Builder& b, const Value& x) {
  switch (b.rng.integer(0, 15)) {
    case 0:
      return b.op("gelu", {x, b.rng.pick({"none", "tanh"})});
    case 1:
      return b.op("leaky_relu", {x, 0.1});
    case 2:
      return b.rng.chance(0.5) ? b.op("elu", {x, 1.5, 1, 1}) : b.op("celu", {x, 0.5});
    case 3:
      return b.op("softplus", {x, 2, 20});
    case 4:
      return b.op(b.rng.pick({"hardshrink", "softshrink"}), {x, 0.5});
    case 5:
      return b.op("threshold", {x, 0.25, -1});
    case 6:
      return b.op("_prelu_kernel", {x, b.weight(x, Dims(x.rank(), 1))});
    case 7:
      return b.op("glu", {x, b.axis_of(x)});
    case 8:
      return b.op("native_dropout", {x, 0.25, true});
    case 9:
      return rectifier(b, x);
    default:
      return b.op(b.rng.pick({"tanh", "sigmoid", "mish", "hardswish", "hardsigmoid", "log_sigmoid_forward", "erf",
                              "sin", "abs", "neg"}),
                  {x});
  }
}

Value chain(Builder& b, const Value& x) {
  const std::string_view name = all_chains()[b.rng.integer(0, std::ssize(all_chains()) - 1)];
  // A single stage may be a logarithm or a root, and an exponential may overflow.
  require_fit(name.find(' ') != std::string_view::npos && name.find("exp") == std::string_view::npos);
  Value y = add_chain(b, name, x);
  require_fit(y.dtype == x.dtype);
  return y;
}

Value binary(Builder& b, const Value& x) {
  const Value other = b.partner(x);
  switch (b.rng.integer(0, 6)) {
    case 0:
      return b.op("mul.Tensor", {x, b.op("sigmoid", {other})});
    case 1:
      return b.op(b.rng.pick({"maximum", "minimum"}), {x, other});
    case 2:
      return b.op("where.self", {b.input(DType::Bool, other.sizes, InputRole::Fixed, {0, 1}), x, other});
    case 3:
      return b.op("div.Tensor", {x, b.op("add.Tensor", {b.op("abs", {other}), b.number(1), 1})});
    default:
      return b.op(b.rng.pick({"add.Tensor", "add.Tensor", "sub.Tensor"}), {x, other, 1});
  }
}

Value reduction(Builder& b, const Value& x) {
  Dims axes = b.rng.permutation(x.rank());
  axes.resize(b.axis_of(x) + 1);
  const Value total = b.rng.chance(0.5)   ? b.op("mean.dim", {x, axes, true, {}})
                      : b.rng.chance(0.6) ? b.op(b.rng.pick({"amax", "amin", "logsumexp"}), {x, axes, true})
                                          : b.op("var.correction", {b.op("tanh", {x}), axes, 0, true});
  return b.rng.chance(0.2) ? total : b.op("sub.Tensor", {x, total, 1});
}

Value along_axis(Builder& b, const Value& x) {
  const int64_t axis = b.axis_of(x);
  switch (b.rng.integer(0, 8)) {
    case 3:
    case 7:
    case 8: {
      const Value spectrum = b.op("_fft_r2c", {x, Dims{axis}, 1, true});
      return b.op("_fft_c2r", {b.op("_conj", {spectrum}), Dims{axis}, 1, x.sizes[axis]});
    }
    case 4:
      return b.op("upsample_linear1d",
                  {b.op("view", {x, Dims{1, -1, x.sizes.back()}}), Dims{b.rng.integer(1, 9)}, true, {}});
    case 5: {
      const int64_t width = x.sizes.back();
      const Value rows = b.op("view", {x, Dims{-1, width}});
      require_fit(rows.sizes[0] <= 16);
      return b.op("weft.recurrence", {rows,
                                      b.weight(x, {width, width}, 4 * width),
                                      {},
                                      b.weight(x, {1, width}),
                                      {},
                                      {},
                                      "tanh",
                                      b.rng.chance(0.5)});
    }
    case 6: {
      const Value tiny = b.op("view", {x, Dims{-1, 2, 2}});
      return b.op("view", {b.op("bmm", {tiny, b.weight(x, tiny.sizes, 2)}), x.sizes});
    }
    case 0:
      return scaled(b, b.op("cumsum", {x, axis, {}}), 1 / static_cast<double>(x.sizes[axis]));
    case 1:
      return b.op("sort", {x, axis, b.rng.chance(0.5)});
    default:
      return b.op("roll", {x, Dims{2}, Dims{axis}});
  }
}

Value pool(Builder& b, const Value& x) {
  const int64_t rank = image_rank(x);
  Dims taps;
  Dims stride;
  Dims padding;
  Dims sizes;
  for (int64_t d = 0; d < rank; ++d) {
    taps.push_back(b.rng.pick<int64_t>({1, 2, 2, 3, 3, 5}));
    stride.push_back(b.rng.pick<int64_t>({1, 2, 2, 3}));
    padding.push_back(b.rng.integer(0, taps[d] / 2));
    sizes.push_back(b.rng.pick<int64_t>({1, 2, 3, 7, x.sizes[d + 2] / 2 + 1}));
  }
  switch (b.rng.integer(0, 5)) {
    case 0:
    case 1:
      return b.op(text("max_pool", rank, "d_with_indices"),
                  {x, taps, stride, padding, Dims(rank, 1), b.rng.chance(0.3)});
    case 2:
    case 3:
      return b.op(text("avg_pool", rank, "d"), {x, taps, stride, padding, b.rng.chance(0.3), b.rng.chance(0.5), {}});
    case 4:
      return b.op(text(b.rng.pick({"_adaptive_avg_pool", "adaptive_max_pool"}), rank, "d"), {x, sizes});
    default:
      return b.op("upsample_bilinear2d", {x, Dims{sizes[0] + 3, x.sizes.back() + 2}, false, {}, {}});
  }
}

// Bytes times a scale for each group of them, as quantising libraries write a weight.
Value dequantized(Builder& b, const Value& x, int64_t columns, int64_t depth) {
  const int64_t group = depth % 32 == 0 && b.rng.chance(0.7) ? 32 : depth;
  const Value codes = b.input(DType::I8, {columns, depth / group, group}, InputRole::Codes, {-127, 127});
  const Value wide = b.op("_to_copy", {codes, x.dtype, {}, {}, {}, false, {}});
  const Value scales = b.weight(x, {columns, depth / group, 1}, depth * 64 * 64);
  return reshape(b, b.op("mul.Tensor", {wide, scales}), {columns, depth});
}

Value product(Builder& b, const Value& x) {
  require_fit(x.rank() >= 2);
  const int64_t depth = x.sizes.back();
  const int64_t height = x.sizes[x.rank() - 2];
  const int64_t made = b.rng.pick({some_channels(b.rng), some_width(b.rng), depth});
  require_fit(x.count() * std::max(made, height) <= kMostMultiplies);
  if (b.rng.chance(0.7)) {
    const Value rows = reshape(b, x, {x.count() / depth, depth});
    const bool is_quantized = x.dtype == DType::F32 && b.rng.chance(0.25);
    const Value weight = b.op("t", {is_quantized ? dequantized(b, x, made, depth) : b.weight(x, {made, depth}, depth)});
    const Value y =
        b.rng.chance(0.3) ? b.op("mm", {rows, weight}) : b.op("addmm", {b.weight(x, {made}), rows, weight, 1, 1});
    return reshape(b, y, resized(x.sizes, x.rank() - 1, made));
  }
  const Value batch = reshape(b, x, {x.count() / depth / height, height, depth});
  if (b.rng.chance(0.5)) return b.op("bmm", {batch, b.weight(x, {batch.sizes[0], depth, made}, depth)});
  return scaled(b, b.op("bmm", {batch, b.op("transpose.int", {batch, 1, 2})}), 1 / static_cast<double>(depth));
}

Value attention(Builder& b, const Value& x) {
  require_fit(x.rank() == 3);
  const int64_t batch = x.sizes[0];
  const int64_t length = x.sizes[1];
  const int64_t heads = b.divisor_of(std::gcd<int64_t>(x.sizes[2], 8));
  const int64_t width = x.sizes[2] / heads;
  const int64_t keys = b.rng.pick<int64_t>({length, length, 1, some_width(b.rng)});
  require_fit(x.count() * keys <= kMostMultiplies / 2);
  const Value q = b.op("transpose.int", {reshape(b, x, {batch, length, heads, width}), 1, 2});
  const bool is_self = keys == length && b.rng.chance(0.4);
  const Dims sizes{batch, b.divisor_of(heads), keys, width};
  const Value k = is_self ? q : b.input(x.dtype, sizes);
  const Value v = is_self ? q : b.input(x.dtype, sizes);
  const bool is_causal = b.rng.chance(0.3);
  Argument mask;
  if (!is_causal && b.rng.chance(0.5)) {
    mask = b.input(x.dtype, {b.rng.pick<int64_t>({1, batch}), 1, length, keys}, InputRole::Fixed).node;
  }
  const Value y = b.op("_scaled_dot_product_flash_attention_for_cpu", {q, k, v, 0.0, is_causal, mask, {}});
  return reshape(b, b.op("transpose.int", {y, 1, 2}), x.sizes);
}

// The axis, start, end and step.
std::vector<Argument> some_slice(Builder& b, const Value& x) {
  const int64_t axis = x.rank() > 2 && b.rng.chance(0.6) ? b.rng.integer(2, x.rank() - 1) : b.axis_of(x);
  const int64_t size = x.sizes[axis];
  return {axis, b.rng.integer(0, size / 3), size - b.rng.integer(0, size / 3), b.rng.pick({1, 1, 1, 2})};
}

Value sliced(Builder& b, const Value& x, std::vector<Argument> slice) {
  slice.insert(slice.begin(), x.node);
  return b.op("slice.Tensor", slice);
}

Value crop(Builder& b, const Value& x) { return sliced(b, x, some_slice(b, x)); }

// Little of one axis, as a classifier takes one token.
Value few(Builder& b, const Value& x) {
  const int64_t axis = x.rank() >= 2 && b.rng.chance(0.7) ? x.rank() - 2 : b.axis_of(x);
  const int64_t first = b.rng.integer(0, x.sizes[axis] - 1);
  const int64_t step = b.rng.integer(1, 4);
  return sliced(b, x, {axis, first, b.rng.chance(0.5) ? first + 1 : x.sizes[axis], step});
}

// A function of a tall input, times a narrow weight.
Value tall_product(Builder& b, const Value& x) {
  const int64_t depth = b.rng.integer(64, 80);
  const Value tall = b.input(x.dtype, {b.rng.integer(512, 800), depth});
  const Value left = b.op("mul.Tensor", {activation(b, tall), b.partner(tall)});
  return b.op("mm", {left, b.weight(x, {depth, b.rng.integer(1, 8)}, depth)});
}

Value pad(Builder& b, const Value& x) {
  Dims widths(2 * std::min<int64_t>(b.axis_of(x) + 1, 3));
  const bool is_constant = b.rng.chance(0.7);
  for (int64_t& width : widths) width = b.rng.integer(is_constant ? -1 : 0, 2);
  if (is_constant) return b.op("constant_pad_nd", {x, widths, b.rng.pick({0.0, 0.5})});
  return b.op(text(b.rng.pick({"reflection_pad", "replication_pad"}), widths.size() / 2, "d"), {x, widths});
}

Value join(Builder& b, const Value& x) {
  const int64_t axis = b.axis_of(x);
  std::vector<NodeRef> parts{x.node};
  for (int64_t more = b.rng.integer(1, 2); more > 0; --more) {
    const Value part =
        b.rng.chance(0.5) ? activation(b, x) : b.input(x.dtype, resized(x.sizes, axis, b.rng.integer(1, 4)));
    parts.insert(b.rng.chance(0.5) ? parts.begin() : parts.end(), part.node);
  }
  return b.op("cat", {parts, axis});
}

// What `base[slice] = ...` becomes, where the base is x or a new canvas.
Value write_to_view(Builder& b, const Value& x) {
  const Value base = b.rng.chance(0.3) ? x : b.op("full", {x.sizes, b.rng.pick({0.0, 0.5}), x.dtype, {}, {}, {}});
  if (b.rng.chance(0.2)) {
    const int64_t axis = b.axis_of(x);
    const int64_t at = b.rng.integer(0, x.sizes[axis] - 1);
    return b.op("select_scatter", {base, b.op("tanh", {b.op("select.int", {x, axis, 0})}), axis, at});
  }
  std::vector<Argument> args = some_slice(b, x);
  const Value part = b.op("add.Tensor", {sliced(b, x, args), 1, 1});
  args.insert(args.begin(), {base.node, part.node});
  return b.op("slice_scatter", args);
}

// The gradients of some slices, summed. They follow each other along an axis, and now and then one steps back.
Value sum_of_patches(Builder& b, const Value& x) {
  const int64_t axis = b.axis_of(x);
  std::optional<Value> sum = b.rng.chance(0.3) ? std::optional(x) : std::nullopt;
  for (int64_t start = 0, count = 0; count < 5 && start < x.sizes[axis]; ++count) {
    const int64_t end = start + b.rng.integer(1, 3);
    const Value part = b.op("neg", {sliced(b, x, {axis, start, end, 1})});
    const Value patch = b.op("slice_backward", {part, x.sizes, axis, start, end, 1});
    sum = !sum                ? patch
          : b.rng.chance(0.8) ? b.op("add.Tensor", {*sum, patch, 1})
                              : b.op("add.Tensor", {patch, *sum, 1});
    start = end + b.rng.pick({0, 0, 0, 1, -1});
  }
  return sum.value_or(x);
}

Value rearrange(Builder& b, const Value& x) {
  const int64_t axis = b.axis_of(x);
  Dims sizes = x.sizes;
  switch (b.rng.integer(0, 5)) {
    case 0:
      return b.op("flip", {x, Dims{axis}});
    case 1:
      require_fit(x.rank() < 6);
      sizes.insert(sizes.begin() + axis, b.divisor_of(sizes[axis]));
      sizes[axis + 1] /= sizes[axis];
      return reshape(b, x, sizes);
    case 2:
      std::swap(sizes[axis], sizes[b.axis_of(x)]);
      return reshape(b, x, sizes);
    case 3:
      require_fit(x.rank() < 6);
      return b.op("unfold", {x, axis, b.rng.integer(1, 3), b.rng.integer(1, 3)});
    default:
      return b.op("permute", {x, b.rng.permutation(x.rank())});
  }
}

Value indexing(Builder& b, const Value& x) {
  const int64_t axis = b.axis_of(x);
  const int64_t length = x.sizes[axis];
  const int64_t count = b.rng.pick<int64_t>({1, 3, length, length + 2});
  const Dims sizes = resized(x.sizes, axis, count);
  switch (b.rng.integer(0, 4)) {
    case 0:
      return b.op("index_select", {x, axis, b.index({count}, length)});
    case 1:
      return b.op("gather", {x, axis, b.index(sizes, length), false});
    case 2:
      return b.op("scatter_add", {x, axis, b.index(sizes, length), b.input(x.dtype, sizes)});
    case 3:
      return b.op(
          "add.Tensor",
          {b.op("index_add", {b.op("zeros", {x.sizes, x.dtype}), axis, b.index({length}, length), x, 1}), x, 1});
    default: {
      const Value words = b.index({x.sizes.begin(), x.sizes.end() - 1}, 11);
      return b.op("add.Tensor",
                  {x, b.op("embedding", {b.weight(x, {11, x.sizes.back()}), words, -1, false, false}), 1});
    }
  }
}

Value cast(Builder& b, const Value& x) {
  const auto to = [&](const Value& from, DType dtype) {
    return b.op("_to_copy", {from, dtype, {}, {}, {}, false, {}});
  };
  if (b.rng.chance(0.6)) return to(x, b.rng.pick({DType::F32, DType::F32, DType::F64, DType::F16, DType::BF16}));
  const DType dtype = b.rng.pick({DType::I64, DType::I32, DType::I16, DType::U8, DType::Bool});
  const Value whole = b.input(dtype, x.sizes, InputRole::Fixed, {0, 1});
  return b.op("add.Tensor", {x, to(b.op("mul.Tensor", {whole, whole}), x.dtype), 1});
}

template <Layer... kLayers>
Value in_turn(Builder& b, const Value& first) {
  Value x = first;
  ((x = kLayers(b, x)), ...);
  return x;
}

template <Layer kLayer>
Value perhaps(Builder& b, const Value& x) {
  return b.rng.chance(0.6) ? kLayer(b, x) : x;
}

template <Layer... kLayers>
Value one_of(Builder& b, const Value& x) {
  return b.rng.pick<Layer>({kLayers...})(b, x);
}

// Long rows of few channels.
Value planar(Builder& b, const Value& x) {
  const int64_t channels = b.divisor_of(x.sizes.at(0));
  const Value rows = b.op("view", {x, Dims{1, channels, 1, -1}});
  if (b.rng.chance(0.4)) {
    return b.op("max_pool2d_with_indices", {b.op("view", {x, Dims{channels, 1, 1, -1}}), Dims{1, 3},
                                            Dims{1, b.rng.integer(1, 2)}, Dims{0, 1}, Dims{1, 1}, false});
  }
  const bool is_transposed = b.rng.chance(0.5);
  const Value weight = b.weight(x, {is_transposed ? channels : 1, is_transposed ? 1 : channels, 1, 5}, 5 * channels);
  return b.op("convolution", {rows,
                              weight,
                              {},
                              Dims{1, is_transposed ? b.rng.integer(1, 2) : 1},
                              Dims{0, 2},
                              Dims{1, 1},
                              is_transposed,
                              Dims{0, 0},
                              1});
}

constexpr Layer kPointwise = convolution<Filter::Pointwise>;
constexpr Layer kDepthwise = convolution<Filter::Depthwise>;
constexpr Layer kDense = convolution<Filter::Dense3x3>;
constexpr Layer kAnyConvolution =
    one_of<convolution<Filter::Any>, convolution<Filter::Transposed>, convolution<Filter::Narrow>,
           convolution<Filter::Strided>, kPointwise, kDepthwise, kDense, kDense>;
// These have few weights beside their images, as a region needs.
constexpr Layer kLightReader =
    one_of<kPointwise, kDepthwise, convolution<Filter::Strided>, convolution<Filter::Squeeze>, pool>;
constexpr Layer kCommon = one_of<activation, activation, binary, binary, chain, reduction, other_norm>;
constexpr Layer kAssembly = one_of<write_to_view, write_to_view, pad, join, crop, sum_of_patches>;

}  // namespace

Layer layer_for(ProgramFamily family) {
  switch (family) {
    case ProgramFamily::Images:
      return one_of<kCommon, kCommon, kAssembly, kAnyConvolution, kAnyConvolution, pool,
                    in_turn<kAnyConvolution, batch_norm, rectifier>, in_turn<kAnyConvolution, binary, rectifier>,
                    one_of<kCommon, kCommon, rearrange, product, indexing, cast, autocast_block, autocast_block>>;
    case ProgramFamily::Blocks:
      return one_of<kCommon, in_turn<batch_norm, rectifier, kLightReader>, in_turn<kAssembly, kLightReader>,
                    in_turn<write_to_view, kLightReader>,
                    in_turn<binary, perhaps<activation>, kLightReader, perhaps<kAssembly>>,
                    in_turn<kPointwise, perhaps<rectifier>, kDepthwise, perhaps<rectifier>, perhaps<kPointwise>>,
                    in_turn<kDepthwise, perhaps<batch_norm>, perhaps<rectifier>, kPointwise>>;
    case ProgramFamily::Residual:
      return one_of<kDense, in_turn<kDense, batch_norm, perhaps<binary>, rectifier>, in_turn<kAssembly, kDense>,
                    kCommon>;
    case ProgramFamily::Sequences:
      return one_of<kCommon, kCommon, product, product, attention, other_norm, other_norm, kAssembly, indexing,
                    one_of<rearrange, along_axis, kAnyConvolution, cast, tall_product>,
                    in_turn<perhaps<attention>, product, perhaps<other_norm>, perhaps<rearrange>, few>>;
    default:
      return one_of<kCommon, kCommon, kAssembly, kAssembly, rearrange, rearrange, indexing, along_axis, product,
                    one_of<kAnyConvolution, pool, cast, planar>, in_turn<kCommon, rearrange, perhaps<rearrange>, few>>;
  }
}

}  // namespace program_layers

ProgramValue add_random_layer(ProgramBuilder& builder, const ProgramValue& x, ProgramFamily family) {
  return program_layers::layer_for(family)(builder, x);
}

Dims first_sizes(Rng& rng, ProgramFamily family) {
  using program_layers::some_channels;
  using program_layers::some_width;
  for (;;) {
    Dims sizes;
    if (family == ProgramFamily::Images) {
      sizes = {rng.pick<int64_t>({1, 1, 2, 3, 4}), rng.pick<int64_t>({some_channels(rng), 16, 24})};
      for (int rank = rng.pick({2, 2, 2, 2, 2, 1, 3}); rank > 0; --rank) sizes.push_back(rng.integer(1, 18));
    } else if (family == ProgramFamily::Blocks) {
      sizes = {rng.pick<int64_t>({1, 4, 4, 5, 6, 8, 12}), some_channels(rng), rng.integer(6, 30), rng.integer(6, 30)};
      if (rng.chance(0.3))
        sizes = {rng.integer(4, 6), rng.pick<int64_t>({3, 4, 8}), rng.integer(20, 56), rng.integer(20, 56)};
    } else if (family == ProgramFamily::Residual) {
      sizes = {rng.integer(1, 4), rng.pick<int64_t>({16, 24, 32, 33, 40}), rng.integer(4, 20), rng.integer(4, 20)};
      if (rng.chance(0.3))
        sizes = {rng.integer(2, 3), rng.pick<int64_t>({16, 24}), rng.integer(16, 28), rng.integer(16, 24)};
    } else if (family == ProgramFamily::Sequences) {
      sizes = {rng.pick<int64_t>({1, 2, 3, 4, 8}), rng.pick<int64_t>({1, 2, some_width(rng), 16}), some_width(rng)};
    } else {
      for (int64_t rank = rng.integer(1, 5); rank > 0; --rank)
        sizes.push_back(rng.pick<int64_t>({1, 2, 3, 4, 6, 17, 32, 257}));
    }
    if (element_count(sizes) <= (family == ProgramFamily::Blocks ? 60'000 : 30'000)) return sizes;
  }
}

}  // namespace weft::test
