// How to draw the arguments of the ops whose operands' values must agree with each other, such as offsets, counts and
// sorted boundaries, and of the less common layers.
#include <algorithm>
#include <numeric>

#include "ops/builder/views.h"
#include "ops/op_sample.h"

namespace weft::test::op_data_signatures {
namespace {

using ops::joined;
using ops::part;
using ops::with_size;

bool is_gradient(const Sample& s) { return s.name_has("backward"); }
int64_t few(Sample& s) { return s.rng.pick<int64_t>({1, 2, 3, 5, 17}); }
int64_t sum_of(const Dims& values) { return std::accumulate(values.begin(), values.end(), int64_t{0}); }

NodeRef listing(Sample& s, const Dims& values) {
  return s.graph.input(tensor_of(DType::I64, {std::ssize(values)}, {values.begin(), values.end()}));
}

NodeRef in_order(Sample& s, const Dims& sizes) { return s.item(s.graph.op("sort", {s.tensor(sizes), -1, false}), 0); }

// Few distinct values, so that many repeat.
NodeRef repeating(Sample& s, const Dims& sizes) {
  return s.graph.op("_to_copy", {s.tensor(sizes, DType::I64, {0, 2}), s.dtype});
}

Arguments searching(Sample& s) {
  const Argument values = s.name_has("Scalar") ? s.number() : s.awkward(s.sizes, s.dtype);
  const Arguments options{s.flag(), s.flag()};
  if (s.name_has("bucketize")) return Arguments{values, in_order(s, {few(s)})} + options;
  const bool is_batched = s.rank() > 1 && s.flag();
  return Arguments{in_order(s, is_batched ? with_size(s.sizes, s.rank() - 1, few(s)) : Dims{few(s)}), values} + options;
}

Arguments membership(Sample& s) {
  const Argument elements = s.name_has("Scalar_") ? s.number() : repeating(s, s.sizes);
  return {elements, s.name_has("_Scalar") ? s.number() : repeating(s, s.shape(0, 2)), false, s.flag()};
}

// The count is that of the slices, which is never too small.
Arguments distinct(Sample& s) {
  const Dims sizes = s.integers(s.rng.integer(1, 3), 1, 6);
  const bool has_axis = s.flag();
  const Arguments args{repeating(s, sizes), s.flag(), has_axis ? Argument(0) : Argument()};
  return s.name_has("count") ? args : args + Arguments{has_axis ? sizes[0] : element_count(sizes)};
}

Arguments masking(Sample& s) {
  const Arguments args{s.tensor(s.sizes), s.tensor(s.sizes, DType::Bool)};
  const int64_t count = element_count(s.sizes) + s.rng.integer(0, 2);
  if (s.name == "masked_scatter") return args + Arguments{s.tensor({count})};
  return args + Arguments{is_gradient(s) ? Argument(Dims{count}) : Argument(count / 2)};
}

Arguments histogram(Sample& s) {
  const int64_t coordinates = s.name_has("dd") ? s.rng.integer(1, 3) : 1;
  const Dims sizes{s.rng.integer(1, 200), coordinates};
  const Arguments points{s.tensor(sizes)};
  const Arguments options{s.maybe(s.positive({sizes[0]})), s.flag()};
  Arguments edges;
  Arguments range;
  for (int64_t d = 0; d < coordinates; ++d) {
    edges.emplace_back(in_order(s, {s.rng.integer(2, 6)}));
    range = range + Arguments{-0.75, 0.5};
  }
  if (s.name_has("tensor")) return points + Arguments{s.name_has("dd") ? Argument(edges) : edges[0]} + options;
  return points + Arguments{s.integers(coordinates, 1, 6), s.maybe(range)} + options;
}

Arguments bags(Sample& s) {
  const Dims table{few(s), few(s)};
  const Dims lengths = s.integers(few(s), 0, 4);
  const bool has_end = s.flag();
  Dims starts{0};
  for (const int64_t length : lengths) starts.push_back(starts.back() + length);
  const Dims count{starts.back()};
  if (!has_end) starts.pop_back();
  const int64_t mode = s.name_has("per_sample") ? 0 : s.rng.integer(0, 2);
  const Argument weight = s.tensor(table);
  const Arguments words{s.indices(count, table[0]), listing(s, starts)};
  const Argument scales = mode == 0 ? s.maybe(s.tensor(count)) : Argument();
  const int64_t padding = s.rng.integer(-1, 0);
  Arguments args = Arguments{weight} + words + Arguments{false, mode, false, scales, has_end, padding};
  if (!is_gradient(s)) return args;
  const NodeRef results = s.graph.op("_embedding_bag", args);
  const Argument g = s.like(s.item(results, 0));
  if (s.name_has("per_sample")) return Arguments{g, weight} + words + Arguments{s.item(results, 1), mode, padding};
  return Arguments{g} + words +
         Arguments{
             s.item(results, 1), s.item(results, 2), s.item(results, 3), table[0], false, mode, false, scales, padding};
}

Arguments segments(Sample& s) {
  const Dims lengths = s.integers(few(s), 0, 4);
  const Argument data = s.tensor({sum_of(lengths), few(s)});
  const Argument how = s.rng.pick({"sum", "mean", "prod", "max", "min"});
  const Argument counts = listing(s, lengths);
  const Argument initial = s.maybe(0.5);
  Arguments args{data, how, counts, {}, {}, 0, false, initial};
  if (!is_gradient(s)) return args;
  const NodeRef result = s.graph.op("segment_reduce", args);
  return {s.like(result), result, data, how, counts, {}, 0, initial};
}

Arguments grid_sampler(Sample& s) {
  const int64_t rank = s.spatial_rank();
  const int64_t batch = s.rng.integer(1, 2);
  Arguments args{s.tensor(joined({batch, few(s)}, s.integers(rank, 1, 5))),
                 s.tensor(joined(joined({batch}, s.integers(rank, 1, 4)), {rank}), s.dtype, {-2, 2}),
                 s.rng.integer(0, 2), s.rng.integer(0, 2), s.flag()};
  if (!is_gradient(s)) return args;
  return Arguments{s.like(s.forward(args))} + args + Arguments{Dims{s.flag(), 1}};
}

Arguments fractional_pool(Sample& s) {
  const int64_t rank = s.spatial_rank();
  const Dims planes{s.rng.integer(1, 2), few(s)};
  const Arguments shape{s.awkward(joined(planes, s.integers(rank, 5, 7)), s.dtype), s.integers(rank, 1, 3),
                        s.integers(rank, 1, 3)};
  Arguments args = shape + Arguments{s.positive(joined(planes, {rank}))};
  if (!is_gradient(s)) return args;
  const NodeRef results = s.forward(args);
  return Arguments{s.like(s.item(results, 0))} + shape + Arguments{s.item(results, 1)};
}

Arguments unpool(Sample& s) {
  const int64_t rank = s.spatial_rank();
  const Dims sizes = s.integers(rank + s.rng.integer(1, 2), 1, 3);
  const Dims output = s.integers(rank, 2, 6);
  return {s.tensor(sizes), s.tensor(sizes, DType::I64, {0, static_cast<double>(element_count(output) - 1)}), output};
}

Arguments distances(Sample& s) {
  const Dims batch = s.name_has("pdist") ? Dims{} : s.integers(s.rng.integer(0, 2), 1, 3);
  const int64_t features = few(s);
  Arguments args{s.tensor(joined(batch, {few(s) + 1, features}))};
  if (!s.name_has("pdist")) args.emplace_back(s.tensor(joined(batch, {few(s), features})));
  args.emplace_back(s.rng.pick<double>({0, 1, 1.5, 2, 3, ops::kInfinity}));
  if (!is_gradient(s)) return args;
  const NodeRef result = s.graph.op(s.name_has("pdist") ? "_pdist_forward" : "_cdist_forward", args);
  return Arguments{s.like(result)} + args + Arguments{result};
}

Arguments weight_norm(Sample& s) {
  const Dims sizes{few(s), few(s), few(s)};
  const int64_t axis = s.flag() ? 0 : 2;
  const Dims slices = with_size({1, 1, 1}, axis, sizes[axis]);
  const Arguments parts{s.positive(sizes), s.tensor(slices)};
  if (!is_gradient(s)) return parts + Arguments{axis};
  return Arguments{s.tensor(sizes)} + parts + Arguments{s.positive(slices), axis};
}

Arguments rms_norm(Sample& s) {
  const Dims sizes = s.shape(1, 4);
  const Arguments input{s.tensor(sizes), part(sizes, std::ssize(sizes) - 1, std::ssize(sizes))};
  const Argument weight = s.maybe(s.tensor({sizes.back()}));
  if (!is_gradient(s)) return input + Arguments{weight, 0.01};
  return Arguments{s.tensor(sizes)} + input +
         Arguments{s.positive(with_size(sizes, std::ssize(sizes) - 1, 1)), weight, Dims{1, s.flag()}};
}

Arguments margin_loss(Sample& s) {
  const Dims sizes{few(s), few(s)};
  const auto last = static_cast<double>(sizes[1] - 1);
  const int64_t reduction = s.rng.integer(0, 2);
  Arguments args{s.tensor(sizes)};
  if (s.name_has("multilabel")) {
    args = args + Arguments{s.tensor(sizes, DType::I64, {-1, last}), reduction};
  } else {
    args = args + Arguments{s.tensor({sizes[0]}, DType::I64, {0, last}), s.rng.integer(1, 2), 0.75,
                            s.maybe(s.tensor({sizes[1]})), reduction};
  }
  return is_gradient(s) ? Arguments{s.tensor(reduction == 0 ? Dims{sizes[0]} : Dims{})} + args : args;
}

Arguments ctc_loss(Sample& s) {
  const Dims sizes{s.rng.integer(6, 9), s.rng.integer(1, 3), 5};
  const Arguments operands{s.tensor(sizes, s.dtype, {-2, -1}), s.tensor({sizes[1], 3}, DType::I64, {1, 4})};
  const std::array lengths{s.integers(sizes[1], 6, sizes[0]), s.integers(sizes[1], 0, 3)};
  const Arguments lists = operands + Arguments{lengths[0], lengths[1]};
  const Arguments given = s.name_has("weft") || s.name_has("Tensor")
                              ? operands + Arguments{listing(s, lengths[0]), listing(s, lengths[1])}
                              : lists;
  const Arguments options{0, s.flag()};
  if (!is_gradient(s)) return given + options + Arguments{std::ranges::max(lengths[1])};
  const NodeRef results = s.forward(lists + options);
  return Arguments{s.tensor({sizes[1]})} + given + Arguments{s.item(results, 0), s.item(results, 1)} + options;
}

Arguments recurrent_cell(Sample& s) {
  const Dims state{few(s), few(s)};
  const auto blocks = [&](int64_t count) { return s.tensor({state[0], count * state[1]}); };
  const int64_t gates = s.name_has("lstm") ? 4 : 3;
  if (!is_gradient(s)) {
    const Dims bias{gates * state[1]};
    return {blocks(gates), blocks(gates), blocks(1), s.maybe(s.tensor(bias)), s.maybe(s.tensor(bias))};
  }
  if (gates == 3) return {blocks(1), blocks(5), s.flag()};
  return {blocks(1), s.maybe(blocks(1)), blocks(1), blocks(1), blocks(4), s.flag()};
}

Arguments recurrence(Sample& s) {
  const int64_t kind = s.rng.integer(0, 3);
  const int64_t batch = few(s);
  const int64_t width = few(s);
  const int64_t gates = kind < 2 ? 1 : kind + 1;
  const bool is_packed = s.flag();
  Dims sizes = s.integers(s.rng.integer(1, 5), is_packed ? 1 : batch, batch);
  std::ranges::sort(sizes, std::greater());
  const auto rows = [&](int64_t blocks) { return s.tensor({sum_of(sizes), blocks * width}); };
  const auto state = [&] { return s.tensor({batch, width}); };
  const NodeRef weight = s.tensor({gates * width, width}, s.dtype, {-0.3, 0.3});
  const Arguments settings{is_packed ? Argument(listing(s, sizes)) : Argument(),
                           std::array{"tanh", "relu", "gru", "lstm"}[kind], s.flag()};
  if (is_gradient(s))
    return Arguments{rows(1), state(), s.maybe(state()), weight, rows(kind < 2 ? 1 : gates + 1), rows(1)} + settings;
  return Arguments{rows(gates), weight, s.maybe(s.tensor({gates * width})), state(), s.maybe(state())} + settings;
}

Arguments grouped_product(Sample& s) {
  const int64_t axis = s.rng.integer(0, 2);
  const int64_t groups = s.rng.pick({1, 3, 13});
  const Dims sizes{few(s), few(s), few(s)};
  Dims ends = s.integers(groups, 0, sizes[axis]);
  std::ranges::sort(ends);
  const auto matrix = [&](int64_t first, int64_t second) {
    return s.tensor(joined(first == axis || second == axis ? Dims{} : Dims{groups}, {sizes[first], sizes[second]}));
  };
  const Arguments given{matrix(0, 1), matrix(1, 2), listing(s, ends)};
  return is_gradient(s) ? given + Arguments{matrix(0, 2)} : given;
}

Arguments suppression(Sample& s) {
  const int64_t count = 3 * few(s);
  const NodeRef boxes =
      s.graph.op("cat", {Arguments{s.tensor({count, 2}, s.dtype, {0, 3}), s.tensor({count, 2}, s.dtype, {3, 6})}, 1});
  return {boxes, s.tensor({count}), 0.4, 3};
}

Arguments box_pooling(Sample& s) {
  const Dims images{2, few(s), few(s), 6};
  const Dims bins = s.integers(2, 1, 3);
  std::vector<double> corners;
  for (int64_t box = few(s); box > 0; --box) {
    corners.insert(corners.end(), {static_cast<double>(box % 2), s.rng.real(-4, 4), s.rng.real(-4, 4),
                                   s.rng.real(4, 15), s.rng.real(4, 15)});
  }
  const int64_t count = std::ssize(corners) / 5;
  // As in torchvision, boxes have no gradient.
  const NodeRef boxes = s.graph.op(
      "_to_copy", {s.graph.op("detach", {s.graph.input(tensor_of(DType::F32, {count, 5}, corners))}), s.dtype});
  const Arguments settings{s.rng.integer(0, 2), s.flag()};
  if (!is_gradient(s)) return Arguments{s.tensor(images), boxes, 0.5, bins[0], bins[1]} + settings;
  return Arguments{s.tensor(joined({count, images[1]}, bins)),
                   boxes,
                   0.5,
                   bins[0],
                   bins[1],
                   images[0],
                   images[1],
                   images[2],
                   images[3]} +
         settings;
}

Arguments deformable_convolution(Sample& s) {
  const auto groups = s.rng.integer(1, 2);
  const auto offset_groups = s.rng.integer(1, 2);
  const auto stride = s.rng.integer(1, 2);
  const auto per_pixel = [&](int64_t channels) { return s.tensor({2, channels, 3 / stride + 1, 3}); };
  const Arguments given{s.tensor({2, 4, 4, 5}),
                        s.tensor({2, 4 / groups, 3, 2}),
                        per_pixel(12 * offset_groups),
                        per_pixel(6 * offset_groups),
                        s.tensor({2}),
                        stride,
                        1,
                        1,
                        0,
                        1,
                        2,
                        groups,
                        offset_groups,
                        s.flag()};
  return is_gradient(s) ? Arguments{per_pixel(2)} + given : given;
}

// Short floats are left out: each of the layer's steps rounds to them, so one that rounds the other way is magnified.
Arguments transformer(Sample& s) {
  if (size_of(s.dtype) == 2) s.dtype = DType::F32;
  const int64_t heads = s.rng.integer(1, 3);
  const int64_t width = heads * 4;
  const Dims sizes{s.rng.integer(1, 2), few(s), width};
  const auto small = [&](const Dims& shape) { return s.tensor(shape, s.dtype, {-0.3, 0.3}); };
  const Arguments attention{width,         heads, small({3 * width, width}), small({3 * width}), small({width, width}),
                            small({width})};
  const Argument mask = s.maybe(s.tensor({sizes[0], sizes[1]}, DType::Bool));
  if (!s.name_has("layer")) {
    return Arguments{s.tensor(sizes), s.tensor(sizes), s.tensor(sizes)} + attention +
           Arguments{mask, s.flag(), s.flag(), 1};
  }
  return Arguments{s.tensor(sizes)} + attention +
         Arguments{s.flag(),
                   s.flag(),
                   0.01,
                   small({width}),
                   small({width}),
                   small({width}),
                   small({width}),
                   small({7, width}),
                   small({7}),
                   small({width, 7}),
                   small({width}),
                   mask,
                   1};
}

Arguments optimizer(Sample& s) {
  const Dims other = s.shape(0, 2);
  const auto pair = [&] { return Argument(Arguments{s.positive(s.sizes), s.positive(other)}); };
  const auto single = [&](double low, double high) { return s.tensor({}, DType::F32, {low, high}); };
  const Argument rate = s.name_has("tensor_lr") ? Argument(single(0.1, 0.2)) : Argument(0.1);
  const Argument steps = Arguments{single(1, 9), single(1, 9)};
  const Arguments scaling{s.maybe(single(1, 4)), s.maybe(s.graph.op("round", {single(0, 0.7)}))};
  if (s.name_has("unscale"))
    return {Arguments{s.awkward(s.sizes, s.dtype), s.tensor(other)}, single(0, 0), single(0.1, 2)};
  if (s.name_has("scale"))
    return {single(1, 9), s.tensor({}, DType::I32, {0, 2}), s.graph.op("round", {single(0, 0.7)}), 2.0, 0.5, 3};
  const Arguments lists{pair(), pair(), pair()};
  if (s.name_has("sgd")) return lists + Arguments{0.1, 0.9, rate, 0.2, s.flag(), s.flag(), s.flag()} + scaling;
  if (s.name_has("adagrad")) return lists + Arguments{steps, rate, 0.1, 0.1, 1e-3, s.flag()} + scaling;
  return lists + Arguments{pair(), pair(), steps, rate, 0.9, 0.99, 0.1, 1e-3, s.flag(), s.flag()} + scaling;
}

Arguments bilinear(Sample& s) {
  const Dims n{few(s), few(s), few(s), few(s)};
  return {s.tensor({n[0], n[2]}),
          s.tensor({n[1], n[2], n[3]}),
          s.tensor({n[0], n[3]}),
          Dims{1, 3},
          Dims{0},
          Dims{1, 2},
          Dims{2, 3}};
}

}  // namespace

std::vector<Signature> all() {
  return {
      {"searchsorted.* bucketize.*", searching},
      {"isin.*", membership},
      {"weft.unique*", distinct},
      {"masked_scatter* weft.masked_*", masking},
      {"histogram.* _histogramdd_*", histogram},
      {"_embedding_bag*", bags},
      {"*segment_reduce*", segments},
      {"grid_sampler_*", grid_sampler},
      {"fractional_max_pool*", fractional_pool},
      {"max_unpool?d", unpool},
      {"_cdist_* _pdist_* _euclidean_dist", distances},
      {"_weight_norm_interface*", weight_norm},
      {"_fused_rms_norm*", rms_norm},
      {"multi*_margin_loss*", margin_loss},
      {"*ctc_loss*", ctc_loss},
      {"weft.longest_target", [](Sample& s) { return Arguments{s.indices({few(s)}, 9)}; }},
      {"weft.recurrence*", recurrence},
      {"*grouped_mm*", grouped_product},
      {"weft.nms*", suppression},
      {"torchvision.*roi_align*", box_pooling},
      {"torchvision.*deform_conv2d*", deformable_convolution},
      {"igamma* _standard_gamma_grad",
       [](Sample& s) {
         return Arguments{s.tensor(s.sizes, s.dtype, {0.1, 9}), s.tensor(s.sizes, s.dtype, {0.1, 9})};
       }},
      {"_dirichlet_grad",
       [](Sample& s) {
         return Arguments{s.positive(s.sizes), s.positive(s.sizes), s.tensor(s.sizes, s.dtype, {1, 9})};
       }},
      {"sym.assert",
       [](Sample&) {
         return Arguments{true, "it holds"};
       }},
      {"_thnn_fused_*", recurrent_cell},
      {"_native_multi_head_attention _transformer_encoder_layer_fwd", transformer},
      {"_fused_ada* _fused_sgd* _amp_*", optimizer},
      {"_trilinear", bilinear},
      {"_int_mm",
       [](Sample& s) {
         return Arguments{s.tensor({few(s), 9}, DType::I8), s.tensor({9, few(s)}, DType::I8)};
       }},
      {"repeat_interleave.Tensor",
       [](Sample& s) {
         const Dims repeats = s.integers(few(s), 0, 3);
         return Arguments{listing(s, repeats), sum_of(repeats)};
       }},
      {"weft.bincount_length",
       [](Sample& s) {
         return Arguments{s.indices({few(s)}, 9), few(s)};
       }},
      {"weft.bincount",
       [](Sample& s) {
         return Arguments{s.indices({40}, 9), s.maybe(s.tensor({40})), 9};
       }},
      {"put",
       [](Sample& s) {
         const Dims places = s.shape(0, 2);
         return Arguments{s.tensor(s.sizes), s.indices(places, element_count(s.sizes)), s.tensor(places), s.flag()};
       }},
      {"embedding_renorm",
       [](Sample& s) {
         return Arguments{s.tensor({9, few(s)}), s.indices(s.shape(0, 2), 9), 0.5, 2.0};
       }},
      {"affine_grid_generator",
       [](Sample& s) {
         const int64_t rank = s.rng.integer(2, 3);
         const Dims sizes = s.integers(rank + 2, 1, 5);
         return Arguments{s.tensor({sizes[0], rank, rank + 1}), sizes, s.flag()};
       }},
      {"linalg_cross",
       [](Sample& s) {
         return Arguments{s.tensor({4, 3, few(s)}), s.tensor({s.flag() ? 4 : 1, 3, 1}), 1};
       }},
      {"block_diag",
       [](Sample& s) {
         return Arguments(1, Arguments{s.tensor(s.integers(2, 0, 5)), s.tensor(s.integers(s.flag(), 1, 5))});
       }},
      {"weft.matrix_exp*",
       [](Sample& s) {
         const int64_t side = few(s);
         return Arguments{s.tensor({2, side, side}), 5};
       }},
      {"multinomial",
       [](Sample& s) {
         return Arguments{s.positive(joined(s.integers(s.flag(), 1, 4), {few(s) + 4})), 5, s.flag()};
       }},
  };
}

}  // namespace weft::test::op_data_signatures
