// Attention through cuDNN: on the emulator, and on a GPU where there is one.
#include <algorithm>
#include <cmath>

#include "emulator/descriptor.h"
#include "gpu/cuda_case.h"

namespace weft::test::cuda_test {
namespace {

const Dims kPaddingMask{2, 1, 9, 12};

// Calls `edit` with the number and the elements of each row of the case's mask.
void edit_mask(const Case& c, const std::function<void(int64_t row, std::span<double> elements)>& edit) {
  const auto& mask = std::get<Tensor>(c.inputs[3]);
  std::vector<double> values = values_of(mask);
  const int64_t keys = mask.sizes().back();
  for (int64_t row = 0; row < std::ssize(values) / keys; ++row) edit(row, std::span(values).subspan(row * keys, keys));
  set_values(mask, values);
}

TEST_P(Cuda, AttentionAndItsGradientsAreOneCallEach) {
  for (const DType dtype : {DType::F16, DType::BF16}) {
    for (const bool causal : {false, true}) {
      for (const int64_t key_heads : {4, 2}) {
        EXPECT_EQ(checked_routes(attention({dtype, causal, key_heads})), "(cuDNN)(cuDNN)");
      }
    }
  }
}

TEST_P(Cuda, AttentionTakesAnyMaskAndDropout) {
  for (uint64_t seed = 0; seed < 24 && !HasFailure(); ++seed) {
    Rng rng(seed);
    AttentionShape shape{.dtype = rng.pick({DType::F16, DType::BF16}),
                         .key_heads = rng.pick<int64_t>({4, 2}),
                         .queries = rng.pick<int64_t>({1, 9, 16}),
                         .keys = rng.pick<int64_t>({2, 13, 64}),
                         .mask_kind = Any,
                         .dropout = rng.pick({0.0, 0.25})};
    const auto or_one = [&](int64_t size) { return rng.chance(0.5) ? size : 1; };
    if (shape.dropout == 0 || rng.chance(0.7)) shape.mask = {or_one(2), or_one(4), or_one(shape.queries), shape.keys};
    shape.causal = !shape.mask && rng.chance(0.5);
    const Case c = attention(shape);
    EXPECT_EQ(occurrences(checked_routes(c), "(cuDNN)"), 2) << c.listing();
  }
}

TEST_P(Cuda, ARowThatIsHiddenWholeGivesZeros) {
  for (const DType dtype : {DType::F16, DType::BF16}) {
    for (const double dropout : {0.0, 0.25}) {
      const Case c = attention({.dtype = dtype, .mask = kPaddingMask, .dropout = dropout});
      // Padding on the left, of 0 to 12 keys. The last five rows have no key.
      edit_mask(c, [](int64_t row, std::span<double> elements) {
        std::fill_n(elements.begin(), std::clamp<int64_t>(row - 1, 0, 12), -INFINITY);
      });
      EXPECT_EQ(occurrences(checked_routes(c), "(cuDNN)"), 2);
      const std::vector<Tensor> results = c.run(gpu());
      for (const int64_t result : {0, 1, 2}) {
        const std::vector<double> values = values_of(results[result]);
        const int64_t last_rows = result == 1 ? 5 : 5 * 16;
        EXPECT_EQ(std::count(values.end() - last_rows, values.end(), 0), last_rows) << result;
      }
    }
  }
}

// As models write them in place of -inf. With 64 keys, cuDNN's gradient has given NaN for a very low log-sum-exp.
TEST_P(Cuda, AMaskMayHoldHugeNumbers) {
  for (const auto& [dtype, huge] : {std::pair{DType::BF16, -0x1.fep127}, std::pair{DType::BF16, 0x1p100},
                                    std::pair{DType::BF16, -1e4}, std::pair{DType::F16, -1e4}}) {
    for (const double dropout : {0.0, 0.25}) {
      const Case c = attention({.dtype = dtype, .keys = 64, .mask = Dims{2, 1, 9, 64}, .dropout = dropout});
      edit_mask(c, [huge = huge](int64_t row, std::span<double> elements) {
        std::fill_n(elements.begin(), std::min<int64_t>(8 * row, 64), huge);
        if (row % 3 == 1) std::fill_n(elements.end() - 5, 5, -INFINITY);
        if (row % 3 == 2) elements[3] = huge / 2;
      });
      EXPECT_EQ(occurrences(checked_routes(c), "(cuDNN)"), 2) << huge;
    }
  }
}

TEST_P(Cuda, NanInAMaskReachesItsRow) {
  const Case c = attention({.mask = kPaddingMask});
  edit_mask(c, [](int64_t row, std::span<double> elements) { elements[5] = row == 3 ? NAN : elements[5]; });
  const std::vector<double> values = values_of(c.run(gpu())[0]);
  EXPECT_EQ(std::ranges::count_if(values, [](double x) { return std::isnan(x); }), 4 * 16);
}

TEST_P(Cuda, LayersShareTheWorkOnTheirMask) {
  Case c(DType::BF16);
  const NodeRef mask = c.tensor({2, 1, 1, 8});
  NodeRef x = c.tensor({2, 4, 8, 16});
  for (int layer = 0; layer < 3; ++layer) {
    x = c.item(c.op("_scaled_dot_product_flash_attention_for_cpu", {x, x, x, 0.0, false, mask, {}}), 0);
  }
  c.output(x);
  const std::string taken = checked_routes(c);
  EXPECT_EQ(occurrences(taken, "(cuDNN)"), 3);
  EXPECT_LE(occurrences(taken, "("), 2 + 3 * 2) << taken;
}

TEST_P(Cuda, GradientsAreWrittenStraightIntoTheirCat) {
  Case c(DType::BF16);
  const NodeRef x = c.op("transpose.int", {c.tensor({2, 8, 4, 16}), 1, 2});
  const NodeRef forward = c.op("_scaled_dot_product_flash_attention_for_cpu", {x, x, x, 0.0, true, {}, {}});
  const NodeRef gradients = c.op("_scaled_dot_product_flash_attention_for_cpu_backward",
                                 {x, x, x, x, c.item(forward, 0), c.item(forward, 1), 0.0, true, {}, {}});
  const auto rows = [&](int i) { return c.op("transpose.int", {c.item(gradients, i), 1, 2}); };
  c.output(c.op("cat", {std::vector{rows(0), rows(1), rows(2)}, 2}), identity_order(4));
  EXPECT_EQ(checked_routes(c), "(cuDNN)(cuDNN)");
}

TEST_F(MockCuda, OtherAttentionIsGenerated) {
  const Planner planner({.cudnn = emulator::cudnn});
  const auto refusals = [&](const AttentionShape& shape, std::string_view reason) {
    const std::string steps = planner.describe(attention(shape));
    EXPECT_EQ(occurrences(steps, "(cuDNN)"), 0);
    return occurrences(steps, reason);
  };
  EXPECT_EQ(refusals({.width = 12, .mask = kPaddingMask}, "not cuDNN: got sizes"), 2);
  EXPECT_EQ(refusals({.causal = true, .mask = kPaddingMask}, "besides the causal one"), 2);
  EXPECT_EQ(refusals({.dtype = DType::F32, .dropout = 0.5}, "only float16 and bfloat16"), 2);
}

TEST_F(MockCuda, RewrittenMasksSuitTheGeneratedKernels) {
  state().engines = {};
  const Device& without_engines = make_device();
  for (const double dropout : {0.0, 0.25}) {
    const Case c = attention({.mask = kPaddingMask, .dropout = dropout});
    edit_mask(c, [](int64_t row, std::span<double> elements) {
      if (row % 3 != 0) std::ranges::fill(elements, row % 3 == 1 ? -INFINITY : -0x1.fep127);
    });
    EXPECT_TRUE(expect_like_reference({&without_engines}, c));
    EXPECT_EQ(occurrences(routes(c, without_engines), "it has no engine"), 2);
  }
}

// Or a fault in the engine's own checks would pass on the emulator.
TEST_F(MockCuda, TheEmulatedCudnnRefusesWhatItsManualDoes) {
  namespace dnn = cuda::dnn;
  static std::function<void(int attribute, int64_t count, void* values)> spoil;
  static dnn::Api cudnn = emulator::cudnn();
  cudnn.cudnnBackendSetAttribute = [](cuda::Handle handle, int attribute, int type, int64_t count, const void* values) {
    const cuda::Status status = emulator::cudnn().cudnnBackendSetAttribute(handle, attribute, type, count, values);
    spoil(attribute, count, emulator::at(handle).attributes.at(attribute).data());
    return status;
  };
  const Planner planner({.cudnn = []() -> const dnn::Api& { return cudnn; }});
  const auto refusals_with = [&]<class T>(int spoilt, T from, T to) {
    spoil = [=](int attribute, int64_t count, void* values) {
      if (attribute == spoilt) std::replace(static_cast<T*>(values), static_cast<T*>(values) + count, from, to);
    };
    return occurrences(planner.describe(attention({.mask = kPaddingMask, .dropout = 0.25})), "it has no engine");
  };
  EXPECT_EQ(refusals_with(dnn::kTensorType, int{dnn::kBFloat16}, int{dnn::kFloat16}), 0);
  EXPECT_EQ(refusals_with(dnn::kTensorType, int{dnn::kBFloat16}, int{dnn::kFloat32}), 2);
  EXPECT_EQ(refusals_with(dnn::kTensorSizes, int64_t{16}, int64_t{12}), 2);
  EXPECT_EQ(refusals_with(dnn::kTensorStrides, int64_t{64}, int64_t{68}), 2);
  EXPECT_EQ(refusals_with(dnn::kTensorAlignment, int64_t{16}, int64_t{8}), 2);
  EXPECT_EQ(refusals_with(dnn::kPointwiseMode, int{dnn::kExp}, int{dnn::kLog}), 2);
}

}  // namespace
}  // namespace weft::test::cuda_test
