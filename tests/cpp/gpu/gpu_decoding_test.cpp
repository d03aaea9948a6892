// The kernels of decoding: products of few or of counted rows, quantised weights, and attention over a cache. Each
// case says which kernels it has to reach.
#include <cmath>

#include "gpu/gpu_case.h"
#include "ops/quantization.h"
#include "support/comparison.h"

namespace weft::test::gpu_decoding_test {
namespace {

class Decoding : public GraphCase {
 public:
  // Dense in this order of axes, and `shift` elements past an aligned address.
  NodeRef shifted(DType dtype, const Dims& sizes, const Dims& order, ValueRange range = {-1, 1}) {
    const int64_t count = element_count(sizes);
    const NodeRef all = input(random_tensor(rng, dtype, {count + shift}, LayoutKind::Contiguous, range));
    Dims ordered;
    Dims back(order.size());
    for (const int64_t d : order) {
      back[d] = std::ssize(ordered);
      ordered.push_back(sizes[d]);
    }
    return op("permute", {op("view", {op("slice.Tensor", {all, 0, shift, count + shift, 1}), ordered}), back});
  }
  NodeRef any(DType dtype, const Dims& sizes, ValueRange range = {-1, 1}) {
    return input(random_tensor(rng, dtype, sizes, LayoutKind::Any, range));
  }
  // With NaN from `live` on along the axis.
  NodeRef padded(DType dtype, const Dims& sizes, LayoutKind kind, size_t axis, int64_t live) {
    const Tensor tensor = random_tensor(rng, dtype, sizes, kind);
    std::vector<double> values = values_of(tensor);
    const int64_t step = Layout::contiguous(sizes).strides[axis];
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = i / step % sizes[axis] < live ? values[i] : NAN;
    set_values(tensor, values);
    return input(tensor);
  }
  NodeRef count(int64_t live) { return input(Scalar(live), InputKind::Number); }
  void output(NodeRef value) const { graph->add_output({value}); }

  Rng rng{0};
  int64_t shift = 0;
};

struct Sizes {
  int64_t rows;
  int64_t live;
  int64_t depth;
  int64_t columns;
};

void multiply(Decoding& c, DType dtype, Sizes n, const Dims& order) {
  const NodeRef x = c.padded(dtype, {n.rows, n.depth}, LayoutKind::Sliced, 0, n.live);
  const NodeRef weight = c.shifted(dtype, {n.depth, n.columns}, order);
  c.output(c.op("relu", {c.op("weft.mm", {x, weight, c.any(dtype, {n.columns}), c.count(n.live)})}));
}

void multiply_quantized(Decoding& c, DType dtype, int bits, Sizes n, const Dims& order = {0, 1, 2, 3}) {
  const DType codes = bits == 8 ? DType::I8 : DType::U8;
  const int64_t panels = ceil_div(n.columns, kPanelColumns);
  const int64_t blocks = ceil_div(n.depth, kBlockDepth);
  c.output(c.op("weft.quantized_linear",
                {c.padded(dtype, {n.rows, n.depth}, LayoutKind::Sliced, 0, n.live),
                 c.shifted(codes, {panels, blocks * kBlockDepth / depth_of_quad(codes), kPanelColumns, kQuad}, order,
                           bits == 8 ? ValueRange{-128, 127} : ValueRange{0, 255}),
                 c.any(DType::BF16, {panels, n.rows % 2 == 0 ? blocks : 1, kPanelColumns}, {-0.02, 0.02}), n.columns,
                 c.any(dtype, {n.columns}), c.count(n.live)}));
}

// Its activations are not rounded, and its groups have offsets.
void multiply_packed(Decoding& c, int64_t rows) {
  c.output(c.op("weft.int4_linear", {c.any(DType::F32, {rows, 192}), c.any(DType::U8, {48, 96}, {0, 255}), 64,
                                     c.any(DType::F32, {3, 48, 2}, {-0.1, 0.1}), 32, true}));
}

void multiply_what_is_not_finite(Decoding& c, int64_t rows) {
  const Tensor x = random_tensor(c.rng, DType::F32, {rows, 64}, LayoutKind::Contiguous);
  std::vector<double> values = values_of(x);
  values[3] = NAN;
  values[64 + 40] = INFINITY;
  std::fill_n(values.begin() + 128, kBlockDepth, 0);
  set_values(x, values);
  c.output(c.op(
      "weft.quantized_linear",
      {c.input(x), c.shifted(DType::I8, {2, 16, 16, 4}, {0, 1, 2, 3}), c.any(DType::BF16, {2, 2, 16}), 20, {}, {}}));
}

struct Heads {
  int64_t batch = 1;
  int64_t key_heads = 2;
  int64_t sharing = 1;
  int64_t queries = 1;
  int64_t live_queries = queries;
  int64_t keys = 300;
  int64_t live_keys = keys;
  int64_t features = 64;
  int64_t columns = features;
  bool is_causal = false;
  bool is_masked = false;
};

void attend(Decoding& c, DType dtype, const Heads& n) {
  const NodeRef q =
      c.padded(dtype, {n.batch, n.key_heads * n.sharing, n.queries, n.features}, LayoutKind::Sliced, 2, n.live_queries);
  const auto cache = [&](int64_t width) {
    const Dims sizes{n.batch, n.key_heads, n.keys, width};
    return c.shift != 0 ? c.shifted(dtype, sizes, {2, 0, 1, 3})
                        : c.padded(dtype, sizes, LayoutKind::Contiguous, 2, n.live_keys);
  };
  Argument mask;
  if (n.is_masked) {
    const Tensor scores = random_tensor(c.rng, dtype, {n.batch, 1, n.queries, n.keys}, LayoutKind::Permuted, {-9, 9});
    std::vector<double> values = values_of(scores);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (i < n.keys || i % n.keys < n.keys / 3 || c.rng.chance(0.3)) values[i] = -INFINITY;  // all, for one query
    }
    set_values(scores, values);
    mask = c.input(scores);
  }
  c.output(c.op("weft.attention", {q, cache(n.features), cache(n.columns), 0.0, n.is_causal, mask, 0.7,
                                   c.count(n.live_queries), c.count(n.live_keys)}));
}

void attend_without_counts(Decoding& c) {
  const NodeRef both =
      c.op("_scaled_dot_product_flash_attention_for_cpu", {c.any(DType::F32, {1, 2, 3, 16}),
                                                           c.shifted(DType::F32, {1, 1, 200, 16}, {0, 2, 1, 3}),
                                                           c.shifted(DType::F32, {1, 1, 200, 16}, {0, 1, 2, 3}),
                                                           0.0,
                                                           false,
                                                           {},
                                                           {}});
  for (const int index : {0, 1}) c.output(c.op("getitem", {both, index}));
}

struct Form {
  const char* name;
  const char* kernels;
  void (*build)(Decoding&);
  int64_t shift = 0;
};

constexpr DType kF32 = DType::F32;
constexpr DType kF16 = DType::F16;
constexpr DType kBF16 = DType::BF16;
constexpr const char* kRoundedThin = "(round activations, thin product)";
constexpr const char* kRoundedTiled = "(round activations, tiled product)";
constexpr const char* kSplit = "(split attention, merge attention)";

// clang-format off
constexpr Form kForms[] = {
    {"OneRowAlongTheDepth", "(thin product)", [](Decoding& c) { multiply(c, kF32, {1, 1, 260, 70}, {1, 0}); }},
    {"RowsAlongTheDepth", "(thin product)", [](Decoding& c) { multiply(c, kBF16, {16, 6, 72, 301}, {1, 0}); }},
    {"RowsAlongTheColumns", "(thin product)", [](Decoding& c) { multiply(c, kF16, {7, 99, 77, 136}, {0, 1}); }},
    {"AnUnalignedWeight", "(thin product)", [](Decoding& c) { multiply(c, kBF16, {2, 2, 40, 24}, {0, 1}); }, 3},
    {"ALongDepth", "(thin product, ", [](Decoding& c) { multiply(c, kF32, {2, 1, 1100, 16}, {0, 1}); }},
    {"NoLiveRows", "(thin product)", [](Decoding& c) { multiply(c, kF32, {1, -2, 260, 70}, {1, 0}); }},
    {"CountedRowsInTiles", "(tiled product)", [](Decoding& c) { multiply(c, kF32, {150, 67, 37, 70}, {0, 1}); }},
    {"CountedRowsOfOneColumn", "(direct product)", [](Decoding& c) { multiply(c, kF32, {9, 4, 37, 1}, {0, 1}); }},
    {"OneRowOfInt8", kRoundedThin, [](Decoding& c) { multiply_quantized(c, kF32, 8, {1, 1, 300, 70}); }},
    {"RowsOfInt4", kRoundedThin, [](Decoding& c) { multiply_quantized(c, kBF16, 4, {10, 7, 170, 530}); }},
    {"UnalignedCodes", kRoundedThin, [](Decoding& c) { multiply_quantized(c, kF16, 8, {4, 4, 64, 17}); }, 1},
    {"ALongDepthOfInt4", "thin product, ", [](Decoding& c) { multiply_quantized(c, kF32, 4, {2, 2, 16500, 9}); }},
    {"Int8InTiles", kRoundedTiled, [](Decoding& c) { multiply_quantized(c, kF32, 8, {70, 66, 75, 90}); }},
    {"Int4InLargeTiles", kRoundedTiled, [](Decoding& c) { multiply_quantized(c, kF32, 4, {1500, 40, 40, 1500}); }},
    {"PermutedCodes", kRoundedThin, [](Decoding& c) { multiply_quantized(c, kF32, 8, {1, 1, 70, 40}, {3, 0, 2, 1}); }},
    {"RowsWithOffsets", "(thin product)", [](Decoding& c) { multiply_packed(c, 3); }},
    {"TilesWithOffsets", "(tiled product)", [](Decoding& c) { multiply_packed(c, 40); }},
    {"RowsThatAreNotFinite", kRoundedThin, [](Decoding& c) { multiply_what_is_not_finite(c, 4); }},
    {"OneQuery", kSplit, [](Decoding& c) { attend(c, kF32, {.keys = 1500, .live_keys = 1301}); }},
    {"SharedKeys", kSplit, [](Decoding& c) { attend(c, kBF16, {.sharing = 3, .live_keys = 70, .features = 128}); }},
    {"MaskedQueries", kSplit, [](Decoding& c) { attend(c, kF16, {.key_heads = 1, .queries = 8, .live_queries = 3,
                                                                .live_keys = 290, .features = 40, .columns = 24,
                                                                .is_masked = true}); }},
    {"FewKeys", "(split attention)", [](Decoding& c) { attend(c, kF32, {.batch = 2, .sharing = 2, .queries = 5,
                                                                       .keys = 9, .live_keys = 4, .features = 8,
                                                                       .is_causal = true}); }},
    {"WideHeads", kSplit, [](Decoding& c) { attend(c, kF32, {.sharing = 4, .keys = 70, .features = 256}); }},
    {"AnUnalignedCache", kSplit, [](Decoding& c) { attend(c, kBF16, {.live_keys = 131, .features = 16}); }, 5},
    {"NoLiveKeys", kSplit, [](Decoding& c) { attend(c, kF32, {.live_keys = 0}); }},
    {"QueriesWithoutCounts", kSplit, attend_without_counts},
    {"APrompt", "(attention)", [](Decoding& c) { attend(c, kF32, {.sharing = 2, .queries = 140, .live_queries = 70,
                                                                 .keys = 200, .live_keys = 131, .features = 20,
                                                                 .is_masked = true}); }},
    {"OddFeatures", "(attention)", [](Decoding& c) { attend(c, kF32, {.queries = 3, .live_queries = 2, .live_keys = 77,
                                                                     .features = 7, .is_causal = true}); }},
};
// clang-format on

Decoding case_of(const Form& form) {
  Decoding c;
  c.shift = form.shift;
  form.build(c);
  return c;
}

class OpenClDecoding : public OpenCl, public testing::WithParamInterface<Form> {};

TEST_P(OpenClDecoding, MatchesTheReference) {
  const Decoding c = case_of(GetParam());
  std::vector<const Device*> devices{&lesser_device()};
  if (is_full_run()) devices.push_back(&device());
  EXPECT_TRUE(expect_like_reference(devices, c)) << c.listing();

  std::vector<StepProfile> steps;
  run_from_host(lesser_device(), c, {.profile = &steps});
  std::string descriptions;
  for (const StepProfile& step : steps) descriptions += step.description + "\n";
  EXPECT_NE(descriptions.find(GetParam().kernels), std::string::npos) << descriptions;
}

INSTANTIATE_TEST_SUITE_P(Gpu, OpenClDecoding, testing::ValuesIn(kForms),
                         [](const auto& form) { return form.param.name; });

TEST_F(Nvrtc, CompilesEachFormOfDecoding) {
  for (const Form& form : kForms) compile_all(case_of(form));
}

}  // namespace
}  // namespace weft::test::gpu_decoding_test
