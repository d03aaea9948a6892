#include <gtest/gtest.h>

#include <cmath>

#include "cpu/kernel_harness.h"
#include "ops/reference.h"
#include "support/graph_case.h"

namespace weft::test::attention_test {
namespace {

struct Shape {
  int64_t batch, key_heads, heads_per_key_head, queries, keys, width, value_width;
  bool causal;
  bool masked;
  double dropout = 0;
};

// Some keys are hidden from each query, and all of them from some.
Tensor random_mask(Rng& rng, DType dtype, const Dims& sizes) {
  Tensor mask = random_tensor(rng, dtype, sizes);
  std::vector<double> values = values_of(mask);
  for (auto row = values.begin(); row != values.end(); row += sizes[3]) {
    const double hidden = rng.pick({0.0, 0.3, 0.3, 0.98, 1.0});
    for (int64_t key = 0; key < sizes[3]; ++key) {
      if (rng.chance(hidden)) row[key] = -HUGE_VAL;
    }
  }
  set_values(mask, values);
  return mask;
}

void expect_both_directions(Rng& rng, const Shape& shape, DType dtype, double sharpness = 3) {
  SCOPED_TRACE(shape.causal ? "causal" : "not causal");
  const int64_t heads = shape.key_heads * shape.heads_per_key_head;
  const prim::AttentionRule rule{sharpness / std::sqrt(static_cast<double>(shape.width)), shape.causal, shape.dropout};
  const Dims out_sizes{shape.batch, heads, shape.queries, shape.value_width};
  const auto blank = [&](const Dims& sizes) { return blank_tensor(rng, compute_type(dtype), sizes); };
  const Tensor q = random_tensor(rng, dtype, {shape.batch, heads, shape.queries, shape.width});
  const Tensor k = random_tensor(rng, dtype, {shape.batch, shape.key_heads, shape.keys, shape.width});
  const Tensor v = random_tensor(rng, dtype, {shape.batch, shape.key_heads, shape.keys, shape.value_width});

  KernelCase forward{prim::Attention{rule}, {q, k, v}, {blank(out_sizes), blank({shape.batch, heads, shape.queries})}};
  if (shape.masked) forward.inputs.push_back(random_mask(rng, dtype, {shape.batch, heads, shape.queries, shape.keys}));
  if (shape.dropout != 0)
    forward.inputs.push_back(random_tensor(rng, DType::Bool, {shape.batch, heads, shape.queries, shape.keys}));
  run_reference(forward.primitive, forward.inputs, forward.outputs, 0);
  const Tensor out = tensor_of(dtype, out_sizes, values_of(forward.outputs[0]));
  KernelCase backward{prim::AttentionBackward{rule},
                      {random_tensor(rng, dtype, out_sizes), q, k, v, out, forward.outputs[1]},
                      {blank(q.sizes()), blank(k.sizes()), blank(v.sizes())}};
  backward.inputs.insert(backward.inputs.end(), forward.inputs.begin() + 3, forward.inputs.end());

  for (KernelCase* test : {&forward, &backward}) {
    if (test == &forward && rng.chance(0.5)) test->outputs[1].data = nullptr;
    if (test == &backward && rng.chance(0.2))
      test->outputs[rng.integer(0, std::ssize(test->outputs) - 1)].data = nullptr;
    expect_matches_reference(*test);
  }
}

TEST(Attention, RandomShapesLayoutsAndDTypes) {
  for (uint64_t seed = 0; seed < 80 && !HasFailure(); ++seed) {
    Rng rng(seed);
    const Shape shape{
        rng.integer(1, 2),  rng.integer(1, 2),         rng.integer(1, 3),        rng.pick({1, 2, 7, 16, 33, 70}),
        rng.integer(1, 60), rng.pick({1, 5, 16, 24}),  rng.pick({1, 7, 16, 33}), rng.chance(0.4),
        rng.chance(0.5),    rng.pick({0.0, 0.0, 0.25})};
    expect_both_directions(rng, shape, rng.pick({DType::F32, DType::F32, DType::F64, DType::F16, DType::BF16}));
  }
}

TEST(Attention, SpansManyBlocks) {
  Rng rng(1);
  for (const bool causal : {false, true}) {
    expect_both_directions(rng, {1, 1, 1, 197, 290, 16, 20, causal, true}, DType::F32);
    expect_both_directions(rng, {1, 2, 1, 270, 140, 8, 8, causal, false}, DType::F32);
    expect_both_directions(rng, {1, 1, 2, 70, 150, 8, 8, causal, false, 0.5}, DType::F32);
  }
}

TEST(Attention, DecodesAgainstManyKeys) {
  Rng rng(2);
  for (const bool masked : {false, true}) {
    expect_both_directions(rng, {2, 2, 2, 1, 300, 64, 80, false, masked}, DType::F32);
  }
}

// The dead keys hold NaN, which no live query may meet.
TEST(Attention, StopsAtItsCounts) {
  for (uint64_t seed = 0; seed < 60 && !HasFailure(); ++seed) {
    Rng rng(seed);
    const DType dtype = rng.pick({DType::F32, DType::F32, DType::F64, DType::BF16});
    const Dims query{rng.integer(1, 2), rng.pick({2, 6}), rng.pick({1, 1, 3, 40}), rng.pick({5, 64})};
    const Dims key{query[0], rng.integer(1, 2), rng.pick({9, 300}), query[3]};
    const int64_t live_keys = rng.integer(0, key[2]);
    const auto cache = [&] {
      std::vector<double> values = values_of(random_tensor(rng, dtype, key));
      for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = i / key[3] % key[2] < live_keys ? values[i] : NAN;
      return tensor_of(dtype, key, values);
    };
    const auto count = [](int64_t value) { return tensor_of(DType::I64, {}, {static_cast<double>(value)}); };
    KernelCase test{
        prim::LiveAttention{{0.4, rng.chance(0.3)}},
        {random_tensor(rng, dtype, query), cache(), cache(), count(rng.integer(0, query[2] + 1)), count(live_keys)},
        {blank_tensor(rng, compute_type(dtype), query)}};
    if (rng.chance(0.6)) test.inputs.push_back(random_mask(rng, dtype, {query[0], query[1], query[2], key[2]}));
    expect_matches_reference(test);
  }
}

TEST(Attention, ScoresBeyondTheRangeOfExp) {
  Rng rng(3);
  for (const int64_t queries : {1, 40}) {
    expect_both_directions(rng, {1, 1, 1, queries, 300, 16, 16, false, false}, DType::F32, 400);
  }
}

// The backward pass subtracts the forward's log-sums from scores that it computes again. If the two were summed in
// different orders, large scores would give weights that do not add up to 1.
TEST(Attention, TheWeightsOfTheBackwardPassAddUpToOne) {
  GraphCase g;
  const auto input = [&](int64_t rows, double value) {
    return g.input(tensor_of(DType::F32, {1, 1, rows, 256}, std::vector(rows * 256, value)));
  };
  const NodeRef q = input(2, 3.3), k = input(1, 4.7), dout = input(2, 1);
  const NodeRef forward = g.op("_scaled_dot_product_flash_attention_for_cpu", {q, k, k, 0.0, false, {}, {}});
  const NodeRef gradients =
      g.op("_scaled_dot_product_flash_attention_for_cpu_backward",
           {dout, q, k, k, g.op("getitem", {forward, 0}), g.op("getitem", {forward, 1}), 0.0, false, {}, {}});
  g.graph->add_output({g.op("getitem", {gradients, 2})});
  for (const std::string& target : cpu_targets()) {
    EXPECT_EQ(values_of(g.run(cpu_device(target))[0]), std::vector(256, 2.0)) << target;
  }
}

TEST(Attention, NaNReachesOnlyItsOwnQuery) {
  Rng rng(4);
  for (const int64_t queries : {2, 20}) {
    std::vector<double> values(queries * 4, 0.5);
    values[5] = NAN;
    const Tensor k = random_tensor(rng, DType::F32, {1, 1, 9, 4});
    expect_matches_reference(
        {prim::Attention{{1.0, false}},
         {tensor_of(DType::F32, {1, 1, queries, 4}, values), k, k},
         {blank_tensor(rng, DType::F32, {1, 1, queries, 4}), blank_tensor(rng, DType::F32, {1, 1, queries})}});
  }
}

}  // namespace
}  // namespace weft::test::attention_test
