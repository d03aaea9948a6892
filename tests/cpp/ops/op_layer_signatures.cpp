// How to draw the arguments of the ops that layers are made of, whose sizes must agree. A gradient op takes its
// arguments from a draw of its forward op.
#include "ops/builder/views.h"
#include "ops/op_sample.h"

namespace weft::test::op_layer_signatures {
namespace {

using ops::joined;
using ops::part;

constexpr double kEps = 1e-2;

bool is_backward(const Sample& s) { return s.name_has("backward"); }
int64_t width(Sample& s) { return s.rng.pick<int64_t>({1, 2, 3, 7, 16, 17, 40}); }
Dims wanted(Sample& s) { return ops::with_size(s.integers(3, 0, 1), s.rng.integer(0, 2), 1); }

// [N, C, ...], where `batched` is false for [C, ...].
Dims images(Sample& s, int64_t spatial_rank, int64_t channels, bool batched = true) {
  const Dims leading = batched ? Dims{s.rng.pick<int64_t>({0, 1, 1, 1, 2, 2, 2, 3}), channels} : Dims{channels};
  return joined(leading, s.integers(spatial_rank, 1, spatial_rank == 3 ? 6 : 12));
}

Arguments product(Sample& s) {
  const Dims batch = s.name_has("bmm") ? Dims{s.rng.integer(1, 3)} : Dims{};
  const Dims depth{s.name == "addr" ? 1 : s.rng.pick<int64_t>({0, 1, 2, 5, 16, 33, 130})};
  const Dims rows = s.name_has("dot") ? Dims{} : Dims{width(s)};
  const Dims columns = s.name_has("dot") || s.name_has("mv") ? Dims{} : Dims{width(s)};
  Arguments factors = s.name == "addr" ? Arguments{s.tensor(rows), s.tensor(columns)}
                                       : Arguments{s.tensor(joined(joined(batch, rows), depth)),
                                                   s.tensor(joined(joined(batch, depth), columns))};
  if (!s.name_has("add")) return factors;
  return Arguments{s.tensor(s.flag() ? columns : joined(rows, columns))} + factors +
         Arguments{s.number(), s.number(), s.flag()};
}

Argument some_of(Sample& s, int64_t count) { return s.maybe(s.indices({}, count + 2)); }

Arguments narrow_product(Sample& s) {
  const int64_t rows = width(s);
  const int64_t columns = s.name_has("int4") ? 16 * s.rng.integer(1, 5) : s.rng.integer(1, 40);
  const int64_t depth = s.name_has("int4") ? 64 : s.rng.integer(1, 70);
  const NodeRef x = s.tensor({rows, depth});
  const Argument bias = s.maybe(s.tensor({columns}));
  const auto bytes = [&](const Dims& sizes, bool is_signed) {
    return is_signed ? s.tensor(sizes, DType::I8, {-128, 127}) : s.tensor(sizes, DType::U8, {0, 255});
  };
  const auto scales = [&](const Dims& sizes) { return s.tensor(sizes, s.dtype, {-0.02, 0.02}); };
  if (s.name == "weft.mm") return {x, s.tensor({depth, columns}), bias, some_of(s, rows)};
  if (s.name_has("int8")) return {x, bytes({columns, depth}, true), scales({columns})};
  if (s.name_has("int4")) return {x, bytes({columns, depth / 2}, false), 32, scales({2, columns, 2}), 32, s.flag()};
  const bool has_bytes = s.flag();
  const int64_t panels = ceil_div(columns, 16);
  const int64_t blocks = ceil_div(depth, 32);
  return {x,
          bytes({panels, blocks * (has_bytes ? 8 : 4), 16, 4}, has_bytes),
          scales({panels, s.flag() ? blocks : 1, 16}),
          columns,
          bias,
          some_of(s, rows)};
}

Arguments attention(Sample& s) {
  const int64_t batch = s.rng.integer(1, 2);
  const int64_t key_heads = s.rng.integer(1, 2);
  const Dims query{batch, key_heads * s.rng.integer(1, 2), width(s), width(s)};
  const Dims key{batch, key_heads, width(s), query[3]};
  const Arguments operands{s.tensor(query), s.tensor(key), s.tensor(ops::with_size(key, 3, width(s)))};
  const bool drops = s.name_has("dropout");
  Arguments options{drops ? 0.3 : 0.0, s.flag(), s.flag() ? s.tensor({query[2], key[2]}) : Argument(), s.maybe(0.3)};
  if (drops) options.emplace_back(s.tensor(ops::with_size(query, 3, key[2]), DType::Bool));
  if (s.name == "weft.attention") options = options + Arguments{some_of(s, query[2]), some_of(s, key[2])};
  if (!is_backward(s)) return operands + options;
  const NodeRef results = s.forward(operands + options);
  return Arguments{s.like(s.item(results, 0))} + operands + Arguments{s.item(results, 0), s.item(results, 1)} + options;
}

Arguments convolution(Sample& s) {
  const int64_t rank = s.rng.pick<int64_t>({1, 2, 2, 3});
  const bool transposed = s.rng.chance(0.3);
  const bool depthwise = s.rng.chance(0.25);
  const int64_t groups = depthwise ? width(s) : s.rng.pick<int64_t>({1, 1, 2});
  const int64_t in = depthwise ? 1 : s.rng.pick<int64_t>({1, 3, 17});
  const int64_t out = depthwise ? s.rng.integer(1, 2) : s.rng.pick<int64_t>({1, 4, 18});
  const Dims weight = joined(transposed ? Dims{groups * in, out} : Dims{groups * out, in}, s.integers(rank, 1, 3));
  const Arguments operands{s.tensor(images(s, rank, groups * in)), s.tensor(weight)};
  const Arguments options{s.integers(rank, 1, 2),
                          s.integers(rank, 0, 2),
                          s.integers(rank, 1, s.flag() ? 1 : 2),
                          transposed,
                          s.integers(rank, 0, s.flag() && transposed),
                          groups};
  Arguments args = operands + Arguments{s.maybe(s.tensor({groups * out}))} + options;
  if (!is_backward(s)) return args;
  return Arguments{s.like(s.forward(args))} + operands + Arguments{Argument()} + options + Arguments{wanted(s)};
}

Arguments pool(Sample& s) {
  const int64_t rank = s.spatial_rank();
  const bool is_max = s.name_has("max");
  const bool adapts = s.name_has("adaptive");
  Arguments args{s.awkward(images(s, rank, width(s), s.rng.chance(0.8)), s.dtype)};
  if (adapts) {
    args.emplace_back(s.integers(rank, 1, s.flag() ? 2 : 7));
  } else {
    const int64_t padding = s.rng.integer(0, 1);
    args = args + Arguments{s.integers(rank, 1 + padding, 3), s.integers(s.flag() ? rank : 0, 1, 3),
                            s.integers(rank, 0, padding)};
    args = args + (is_max ? Arguments{s.integers(rank, 1, 2), s.flag()}
                          : Arguments{s.flag(), s.flag(), s.flag() ? Argument() : Argument(5)});
  }
  if (!is_backward(s)) return args;
  const NodeRef results = s.forward(args);
  if (adapts) args.resize(1);
  if (is_max) args.emplace_back(s.item(results, 1));
  return Arguments{s.like(is_max ? s.item(results, 0) : results)} + args;
}

Arguments upsampling(Sample& s) {
  const int64_t rank = s.spatial_rank();
  const Dims sizes = images(s, rank, s.rng.integer(1, 5));
  const Dims output = s.integers(rank, 1, rank == 3 ? 8 : 20);
  Arguments options = s.name_has("nearest") || s.name_has("area") ? Arguments{} : Arguments{s.flag()};
  for (int64_t d = 0; d < rank; ++d) {
    options.push_back(s.maybe((static_cast<double>(output[d]) + 0.25) / static_cast<double>(sizes[d + 2])));
  }
  if (!is_backward(s)) return Arguments{s.tensor(sizes), output} + options;
  return Arguments{s.tensor(joined(part(sizes, 0, 2), output)), output, sizes} + options;
}

Arguments padding(Sample& s) {
  const int64_t rank = s.spatial_rank();
  const Arguments args{s.tensor(images(s, rank, s.rng.integer(1, 5), s.flag())), s.integers(2 * rank, -1, 2)};
  return is_backward(s) ? Arguments{s.like(s.forward(args))} + args : args;
}

Arguments patches(Sample& s) {
  const Dims sizes = images(s, 2, s.rng.integer(1, 4), s.flag());
  const Arguments image{s.tensor(sizes)};
  const Arguments options{s.integers(2, 1, 3), s.integers(2, 1, 2), s.integers(2, 0, 2), s.integers(2, 1, 3)};
  if (s.name == "im2col") return image + options;
  return Arguments{s.like(s.graph.op("im2col", image + options)), Dims(sizes.end() - 2, sizes.end())} + options;
}

Arguments batch_norm(Sample& s) {
  const Dims channels{width(s)};
  const Dims sizes = images(s, s.rng.integer(0, 3), channels[0]);
  const Argument x = s.tensor(sizes);
  const Argument weight = s.maybe(s.tensor(channels));
  const Arguments statistics{s.tensor(channels), s.positive(channels)};
  if (is_backward(s)) {
    return Arguments{s.tensor(sizes), x, weight} + statistics + statistics + Arguments{s.flag(), kEps, wanted(s)};
  }
  Arguments args{x, weight, s.maybe(s.tensor(channels))};
  if (s.name_has("no_stats")) return args + Arguments{true, 0.1, kEps};
  const bool training = s.flag();
  args = args + (training && s.name == "native_batch_norm" ? Arguments(2) : statistics);
  if (s.name == "native_batch_norm" || s.name_has("legit_functional")) args.emplace_back(training);
  return args + Arguments{0.1, kEps};
}

Arguments layer_norm(Sample& s) {
  const Dims sizes = s.shape(1, 4);
  const Dims shape = part(sizes, s.rng.integer(0, std::ssize(sizes) - 1), std::ssize(sizes));
  const Arguments input{s.tensor(sizes), shape};
  const Arguments parameters{s.maybe(s.tensor(shape)), s.maybe(s.tensor(shape))};
  Arguments args = input + parameters + Arguments{kEps};
  if (!is_backward(s)) return args;
  const NodeRef results = s.forward(args);
  return Arguments{s.tensor(sizes)} + input + Arguments{s.like(s.item(results, 1)), s.like(s.item(results, 2))} +
         parameters + Arguments{wanted(s)};
}

Arguments group_norm(Sample& s) {
  const int64_t groups = s.rng.integer(1, 4);
  const Dims sizes = images(s, s.rng.integer(0, 3), groups * s.rng.pick<int64_t>({1, 2, 9}));
  const Argument x = s.tensor(sizes);
  const Argument weight = s.maybe(s.tensor({sizes[1]}));
  const Arguments counts{sizes[0], sizes[1], element_count(part(sizes, 2, std::ssize(sizes))), groups};
  if (!is_backward(s)) return Arguments{x, weight, s.maybe(s.tensor({sizes[1]}))} + counts + Arguments{kEps};
  return Arguments{s.tensor(sizes), x, s.tensor({sizes[0], groups}), s.positive({sizes[0], groups}), weight} + counts +
         Arguments{wanted(s)};
}

Arguments nll_loss(Sample& s) {
  const int64_t classes = width(s);
  Dims targets = s.name_has("2d") ? s.integers(3, 1, 5) : s.shape(0, 1);
  Dims sizes = targets;
  sizes.insert(sizes.begin() + (targets.empty() ? 0 : 1), classes);
  Arguments args{s.tensor(sizes), s.tensor(targets, DType::I64, {0, static_cast<double>(classes - 1)}),
                 s.maybe(s.positive({classes})), s.rng.integer(0, 2), s.rng.pick({-100, 1})};
  if (!is_backward(s)) return args;
  const NodeRef results = s.graph.op(s.name_has("2d") ? "nll_loss2d_forward" : "nll_loss_forward", args);
  return Arguments{s.like(s.item(results, 0))} + args + Arguments{s.item(results, 1)};
}

Arguments embedding(Sample& s) {
  const Dims table{width(s), width(s)};
  const Dims words = s.shape(0, 2);
  const Argument indices = s.indices(words, table[0]);
  if (!is_backward(s)) return {s.tensor(table), indices};
  return {s.tensor(joined(words, {table[1]})), indices, table[0], s.rng.integer(-1, 1), s.flag()};
}

}  // namespace

std::vector<Signature> all() {
  return {
      {"dot vdot mv mm bmm addmv addmm baddbmm addbmm addr _addmm_activation", product},
      {"_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward", attention},
      {"weft.attention weft.dropout_attention*", attention},
      {"weft.mm weft.quantized_linear weft.int4_linear _weight_int8pack_mm", narrow_product},
      {"convolution convolution_backward", convolution},
      {"max_pool?d_with_indices* adaptive_max_pool?d* avg_pool?d* _adaptive_avg_pool?d*", pool},
      {"upsample_* _upsample_*", upsampling},
      {"reflection_pad?d* replication_pad?d*", padding},
      {"im2col col2im", patches},
      {"*batch_norm*", batch_norm},
      {"native_layer_norm*", layer_norm},
      {"native_group_norm*", group_norm},
      {"nll_loss*", nll_loss},
      {"embedding embedding_dense_backward", embedding},
  };
}

}  // namespace weft::test::op_layer_signatures
