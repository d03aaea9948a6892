// Reductions that take in the loops after them, and launches that become one.
#include "devices/cuda/dialect.h"
#include "devices/gpu/codegen/generate.h"
#include "gpu/gpu_case.h"
#include "ops/op_sample.h"
#include "passes/coverage.h"
#include "runtime/plan.h"
#include "support/comparison.h"
#include "support/scoped_settings.h"

namespace weft::test::gpu_fusion_test {
namespace {

using enum LayoutKind;

// Reductions over mostly the same axes, with loops on their results and on the whole. Some values are flipped or
// transposed, so that a thread would need another's, and some are written over inputs.
class RandomRows : public GraphCase {
 public:
  explicit RandomRows(uint64_t seed) : rng_(seed) {
    sizes_ = rng_.pick<Dims>({{8, 8, 8}, {3, 5, 7}, {4, 4, 96}, {33, 2, 40}, {2, 3, 2100}, {700, 4, 4}, {16, 24, 24}});
    axes_ = some_axes();
    for (int64_t copies = rng_.pick({1, 1, 2, 5}); copies > 0; --copies) add_program(Rng(seed + 1));
  }

  // With what it has written over its inputs.
  std::vector<Tensor> results(const Device& device) const {
    std::vector<Tensor> tensors = run(device);
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (const auto target = graph->outputs()[i].overwrites_input) tensors[i] = std::get<Tensor>(inputs[*target]);
    }
    return tensors;
  }

 private:
  struct Value {
    NodeRef node;
    Dims sizes;
    int input = -1;
  };

  Dims some_axes() { return rng_.pick<Dims>({{2}, {2}, {1, 2}, {0}, {0, 1}, {0, 2}, {1}, {0, 1, 2}}); }

  Value fresh(Rng& rng, const Dims& sizes) {
    const DType dtype = rng.pick({DType::F32, DType::F32, DType::BF16});
    const LayoutKind kind = rng.pick({Contiguous, Contiguous, Contiguous, Contiguous, Permuted, Sliced, Flipped});
    const NodeRef node = input(random_tensor(rng_, dtype, sizes, kind));
    if (dtype != DType::F32) return {op("_to_copy", {node, DType::F32}), sizes};
    return {node, sizes, static_cast<int>(inputs.size()) - 1};
  }

  Value reduced(Rng& rng, Value x) {
    const Dims axes = rng.chance(0.85) ? axes_ : some_axes();
    for (const int64_t d : axes) x.sizes[d] = 1;
    const int64_t kind = rng.integer(0, 3);
    if (kind == 0) return {op("amax", {x.node, axes, true}), x.sizes};
    if (kind == 1) return {op("mean.dim", {x.node, axes, true, {}}), x.sizes};
    return {op("getitem", {op("var_mean.correction", {x.node, axes, 0, true}), kind - 2}), x.sizes};
  }

  Value moved(Rng& rng, const Value& x) const {
    const int64_t d = rng.integer(0, 1);
    const bool transposes = x.sizes[d] == x.sizes[d + 1] && rng.chance(0.7);
    return {transposes ? op("transpose.int", {x.node, d, d + 1}) : op("flip", {x.node, Dims{d}}), x.sizes};
  }

  Value combined(Rng& rng, const Value& a, const Value& b) const {
    Dims sizes(3);
    std::ranges::transform(a.sizes, b.sizes, sizes.begin(), std::ranges::max);
    const NodeRef both = rng.chance(0.5) ? op("sub.Tensor", {a.node, b.node, 1}) : op("mul.Tensor", {a.node, b.node});
    return {rng.chance(0.3) ? op("tanh", {both}) : both, sizes};
  }

  // Copies of one program have the same kernels, so they can be batched.
  void add_program(Rng rng) {
    std::vector<Value> values{fresh(rng, sizes_), fresh(rng, sizes_)};
    const auto any = [&] { return values[rng.integer(0, std::ssize(values) - 1)]; };
    values.push_back(reduced(rng, values[0]));
    for (int64_t count = rng.integer(2, 10); count > 0; --count) {
      const Value last = rng.chance(0.7) ? values.back() : any();
      const double choice = rng.real(0, 1);
      if (choice < 0.25) {
        values.push_back(reduced(rng, last.sizes == sizes_ ? last : combined(rng, last, values[1])));
      } else if (choice < 0.35) {
        values.push_back(moved(rng, last));
      } else {
        if (choice < 0.55) values.push_back(fresh(rng, last.sizes));
        values.push_back(combined(rng, last, choice < 0.55 ? values.back() : any()));
      }
      if (rng.chance(0.25)) graph->add_output({values.back().node});
    }
    graph->add_output({values.back().node});
    for (const Value& target : values) {
      const Value source = any();
      if (target.input < 0 || rng.chance(0.5)) continue;
      const Value updated = combined(rng, target, source);
      if (updated.sizes != target.sizes) continue;
      graph->add_output({.value = updated.node, .overwrites_input = target.input, .writes_directly = rng.chance(0.8)});
    }
  }

  Rng rng_;
  Dims sizes_;
  Dims axes_;
};

void expect_random_rows_right(const Device& device, uint64_t seed) {
  SCOPED_TRACE(text("seed ", seed, "\n", RandomRows(seed).listing()));
  expect_close(RandomRows(seed).results(device), RandomRows(seed).results(reference_device()), 2e-5);
}

TEST_F(Emulator, RunsRandomRowsAndBatches) {
  const Device& device = make_device();
  start_coverage();
  for (uint64_t seed = 0; seed < gpu_rounds(30, 400) && !HasFailure(); ++seed) expect_random_rows_right(device, seed);
  EXPECT_GE(coverage()["pass: rows"], 30);
  EXPECT_GE(coverage()["pass: batches"], 10);
}

TEST_F(OpenCl, RunsRandomRowsAndBatches) {
  for (uint64_t seed = 0; seed < gpu_rounds(2, 16) && !HasFailure(); ++seed) {
    expect_random_rows_right(seed % 2 == 0 ? device() : lesser_device(), seed);
  }
}

GraphCase layer_norm(DType dtype) {
  Rng rng(0);
  GraphCase call;
  const auto tensor = [&](const Dims& sizes) { return call.input(random_tensor(rng, dtype, sizes, Contiguous)); };
  const NodeRef results =
      call.op("native_layer_norm", {tensor({40, 768}), Dims{768}, tensor({768}), tensor({768}), 1e-5});
  for (int i = 0; i < 3; ++i) call.graph->add_output({call.op("getitem", {results, i})});
  return call;
}

// As an optimizer's step.
GraphCase updates(int64_t count) {
  Rng rng(0);
  GraphCase call;
  for (int64_t i = 0; i < count; ++i) {
    const auto tensor = [&] { return call.input(random_tensor(rng, DType::F32, {5 + 300 * i}, Contiguous)); };
    call.graph->add_output({call.op(
        "add.Tensor", {tensor(), tensor(), call.input(Scalar(0.1 * static_cast<double>(i)), InputKind::Number)})});
  }
  return call;
}

TEST_F(Emulator, NeedsOneLaunchForANormAndFewForManyUpdates) {
  const gpu::GpuDevice& device = make_device();
  const auto launches = [&](const GraphCase& call, const char* disabled = "") {
    const ScopedVariable without("WEFT_DISABLE", disabled);
    const int64_t before = device.counts().launches;
    EXPECT_TRUE(expect_like_reference({&device}, call));
    return device.counts().launches - before;
  };
  EXPECT_EQ(launches(layer_norm(DType::F32)), 1);
  EXPECT_EQ(launches(layer_norm(DType::BF16)), 1);
  EXPECT_GT(launches(layer_norm(DType::F32), "rows"), 1);
  EXPECT_EQ(launches(updates(3)), 1);
  EXPECT_EQ(launches(updates(40)), 2);
  EXPECT_EQ(launches(updates(40), "batches"), 40);
}

// It writes kernels as Metal's manual declares them. No Metal compiler has seen that text.
class WithSlots final : public Device {
 public:
  std::string name() const override { return "slots"; }
  std::string description() const override { return "a dialect with numbered buffers"; }

  Lowering lower(Problem& problem, int /*threads*/) const override {
    gpu::Dialect dialect = cuda::kDialect;
    dialect.kernel_signature = "kernel void $0($1, uint thread_index [[thread_position_in_threadgroup]])";
    dialect.buffer_parameter = "device u8* $0 [[buffer($1)]]";
    dialect.arguments_parameter = "constant Arguments& arguments [[buffer($0)]]";
    dialect.most_buffers = 31;
    gpu::Generated generated = gpu::generate(problem, {&dialect, 1024, 32768, 4096, 10});
    launches.clear();
    for (const auto& own : generated.launches) launches.insert(launches.end(), own.begin(), own.end());
    return std::move(generated.lowering);
  }

  const std::vector<gpu::Launch>& launches_of(const GraphCase& call) const {
    const Plan plan(PlanKey(*this, call.graph, call.inputs, 1), PassControl{});
    return launches;
  }

 private:
  mutable std::vector<gpu::Launch> launches;
};

TEST(GpuGenerator, KeepsToADialectsSlotsForBuffers) {
  const WithSlots device;
  EXPECT_NE(device.launches_of(updates(1))
                .at(0)
                .source.find(
                    "kernel void weft_kernel(device u8* b0 [[buffer(0)]], device u8* b1 [[buffer(1)]], device u8* b2 "
                    "[[buffer(2)]], constant Arguments& arguments [[buffer(3)]], uint thread_index"),
            std::string::npos);
  EXPECT_EQ(device.launches_of(updates(40)).size(), 5);
  for (uint64_t seed = 0; seed < 50; ++seed) {
    for (const gpu::Launch& launch : device.launches_of(RandomRows(seed))) EXPECT_LE(launch.parameters.size(), 30);
  }
}

}  // namespace
}  // namespace weft::test::gpu_fusion_test
