// What the tests of the CUDA device share.
#pragma once

#include "devices/gpu/codegen/generate.h"
#include "gpu/gpu_case.h"
#include "ops/op_sample.h"
#include "runtime/plan.h"
#include "support/comparison.h"

namespace weft::test::cuda_test {

using enum LayoutKind;
using emulator::state;

struct Case : GraphCase {
  explicit Case(DType type, uint64_t seed = 0) : dtype(type), rng(seed) {}

  NodeRef tensor(const Dims& sizes, LayoutKind kind = Contiguous) {
    return input(random_tensor(rng, dtype, sizes, kind));
  }
  void output(NodeRef value, std::optional<Dims> order = {}) const { graph->add_output({value, std::move(order)}); }
  NodeRef item(NodeRef list, int index) const { return op("getitem", {list, index}); }
  NodeRef linear(NodeRef bias) { return op("addmm", {bias, tensor({16, 32}), op("t", {tensor({24, 32})}), 1, 1}); }

  DType dtype;
  Rng rng;
};

// What is in the brackets of each step's description. Whether a loop moves vectors depends on the device.
std::string routes(const GraphCase& call, const Device& device);
int64_t occurrences(const std::string& whole, std::string_view part);

// In three directions.
Case convolutions(DType dtype, LayoutKind kind, const Dims& image, int64_t stride, int64_t dilation, int64_t groups,
                  std::optional<LayoutKind> weight_kind = {});

// Two batches of four heads.
struct AttentionShape {
  DType dtype = DType::BF16;
  bool causal = false;
  int64_t key_heads = 4;
  int64_t width = 16;
  int64_t queries = 9;
  int64_t keys = 12;
  std::optional<Dims> mask{};
  LayoutKind mask_kind = Contiguous;
  double dropout = 0;
};

// Its outputs are the attention's two and then its gradients. The mask is its fourth input.
Case attention(const AttentionShape& shape);

// Makes plans that cannot run, to save compiling their kernels.
class Planner final : public Device {
 public:
  explicit Planner(const cuda::Parts& parts) : driver_(Emulator::make_driver(parts)) {}

  std::string name() const override { return "cuda"; }
  std::string description() const override { return "a planner"; }
  Lowering lower(Problem& problem, int /*threads*/) const override {
    Lowering lowering = gpu::generate(problem, driver_->info().target, driver_->libraries()).lowering;
    for (const Task& task : lowering.tasks) described_ += task.description;
    return lowering;
  }

  std::string describe(const GraphCase& call) const {
    const Plan plan(PlanKey(*this, call.graph, call.inputs, 1), PassControl{.verifies_each_pass = true});
    return std::exchange(described_, {});
  }

 private:
  std::unique_ptr<gpu::Driver> driver_;
  mutable std::string described_;
};

// A case whose inputs stay where they are on the device.
class Resident {
 public:
  Resident(const Device& device, Case given) : call(std::move(given)), inputs(call.inputs), device_(device) {
    for (RunValue& input : inputs) {
      if (auto* tensor = std::get_if<Tensor>(&input)) *tensor = copy_to(device, *tensor);
    }
  }

  // With new values in the first input.
  void expect_right(uint64_t seed = 0) {
    Tensor& first = std::get<Tensor>(call.inputs[0]);
    first = random_tensor(call.rng, first.dtype, first.sizes(), Contiguous);
    device_.upload(std::get<Tensor>(inputs[0]).data, first.data, byte_count(first.sizes(), first.dtype));
    std::vector<Tensor> got;
    for (const RunValue& result : run(device_, call.graph, inputs, {.seed = seed})) {
      got.push_back(copy_from(device_, std::get<Tensor>(result)));
    }
    expect_close(got, call.run(reference_device(), {.seed = seed}), first.dtype == DType::BF16 ? 0x1p-7 : 1e-5);
  }

  // Moves an input off its alignment, by one element.
  void shift(size_t input) {
    const Tensor& host = std::get<Tensor>(call.inputs[input]);
    const int64_t bytes = byte_count(host.sizes(), host.dtype);
    Tensor& moved = std::get<Tensor>(inputs[input]);
    moved.storage = device_.allocate(bytes + size_of(host.dtype));
    moved.data = static_cast<char*>(moved.storage.get()) + size_of(host.dtype);
    device_.upload(moved.data, host.data, bytes);
  }

  Case call;
  std::vector<RunValue> inputs;

 private:
  const Device& device_;
};

class MockCuda : public Emulator {
 protected:
  static const gpu::GpuDevice& mocked() {
    static const gpu::GpuDevice& device = Emulator::make_device();
    return device;
  }
};

// On the mocks, or on the first GPU.
class Cuda : public MockCuda, public testing::WithParamInterface<bool> {
 protected:
  void SetUp() override {
    if (!GetParam()) return MockCuda::SetUp();
    if (const auto missing = error_of(gpu)) GTEST_SKIP() << "CUDA: " << missing->what();
  }

  static const gpu::GpuDevice& gpu() {
    if (!GetParam()) return mocked();
    static const gpu::GpuDevice& real = OpenCl::make_device(cuda::open_driver(0, {}, {}));
    return real;
  }

  static std::string checked_routes(const Case& c) {
    EXPECT_TRUE(expect_like_reference({&gpu()}, c));
    return routes(c, gpu());
  }
};

}  // namespace weft::test::cuda_test
