// The CUDA driver, cuBLASLt, cuDNN and graphs: on the emulator, and on a GPU where there is one.
#include <cmath>

#include "core/error.h"
#include "devices/gpu/codegen/generate.h"
#include "gpu/gpu_case.h"
#include "ops/op_sample.h"
#include "runtime/plan.h"
#include "support/comparison.h"

namespace weft::test::cuda_test {
namespace {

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
std::string routes(const GraphCase& call, const Device& device) {
  std::string all;
  for (const std::string& step : call.steps(device)) all += step.substr(step.find('('));
  for (size_t at = all.find("vector "); at != std::string::npos; at = all.find("vector ")) all.erase(at, 7);
  return all;
}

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

int64_t occurrences(const std::string& whole, std::string_view part) {
  int64_t count = 0;
  for (size_t at = whole.find(part); at != std::string::npos; at = whole.find(part, at + 1)) ++count;
  return count;
}

Case convolutions(DType dtype, LayoutKind kind, const Dims& image, int64_t stride, int64_t dilation, int64_t groups,
                  std::optional<LayoutKind> weight_kind = {}) {
  Case c(dtype);
  const size_t rank = image.size() - 2;
  Dims filter{16, image[1] / groups};
  Dims result{image[0], 16};
  for (size_t d = 0; d < rank; ++d) {
    filter.push_back(3);
    result.push_back((image[d + 2] + 1 - 2 * dilation) / stride + 1);
  }
  Dims order = identity_order(image.size());
  if (kind == ChannelsLast) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  const NodeRef x = c.tensor(image, kind);
  const NodeRef weight = c.tensor(filter, weight_kind.value_or(kind));
  const auto each = [&](int64_t value) { return Dims(rank, value); };
  c.output(c.op("convolution", {x, weight, {}, each(stride), each(1), each(dilation), false, each(0), groups}), order);
  const NodeRef gradients = c.op("convolution_backward", {c.tensor(result, kind),
                                                          x,
                                                          weight,
                                                          {},
                                                          each(stride),
                                                          each(1),
                                                          each(dilation),
                                                          false,
                                                          each(0),
                                                          groups,
                                                          Dims{1, 1, 0}});
  c.output(c.item(gradients, 0), order);
  c.output(c.item(gradients, 1), weight_kind == Contiguous ? identity_order(image.size()) : order);
  return c;
}

Case attention(DType dtype, bool causal, int64_t key_heads, int64_t width = 16, bool has_mask = false) {
  Case c(dtype);
  const auto heads = [&](int64_t count, int64_t length) {
    return c.op("transpose.int", {c.tensor({2, length, count, width}), 1, 2});
  };
  const NodeRef q = heads(4, 9);
  const NodeRef k = heads(key_heads, 12);
  const NodeRef v = heads(key_heads, 12);
  const Argument mask = has_mask ? Argument(c.tensor({9, 12})) : Argument{};
  const NodeRef forward = c.op("_scaled_dot_product_flash_attention_for_cpu", {q, k, v, 0.0, causal, mask, {}});
  const NodeRef gradients = c.op("_scaled_dot_product_flash_attention_for_cpu_backward",
                                 {heads(4, 9), q, k, v, c.item(forward, 0), c.item(forward, 1), 0.0, causal, mask, {}});
  c.output(c.item(forward, 0));
  for (int i = 0; i < 3; ++i) c.output(c.item(gradients, i));
  return c;
}

// Five products with a loop after one, and a number.
Case chain() {
  Case c(DType::F32);
  NodeRef x = c.tensor({8, 8});
  const NodeRef weight = c.tensor({8, 8});
  for (int i = 0; i < 5; ++i) x = c.op("mm", {x, weight});
  c.output(c.op("mul.Tensor", {x, c.input(Scalar(0.5), InputKind::Number)}));
  return c;
}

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

INSTANTIATE_TEST_SUITE_P(On, Cuda, testing::Bool(),
                         [](const auto& is_real) { return is_real.param ? "Gpu" : "Mocks"; });

TEST_P(Cuda, ProductsAreReadAndWrittenWhereTheyLie) {
  for (uint64_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    Case c(Rng(seed).pick({DType::F16, DType::BF16, DType::F32, DType::F64}), seed + 1);
    const auto size = [&] { return c.rng.pick<int64_t>({1, 2, 5, 8}); };
    const int64_t batch = c.rng.integer(1, 3);
    const auto factor = [&](int64_t rows, int64_t columns) {
      const bool by_columns = c.rng.chance(0.5);
      if (by_columns) std::swap(rows, columns);
      const int64_t margin = c.rng.integer(0, 3);
      NodeRef x = c.tensor({c.rng.pick<int64_t>({1, batch}), rows, columns + margin});
      x = c.op("slice.Tensor", {x, 2, margin, columns + margin, 1});
      x = c.op("expand", {x, Dims{batch, rows, columns}, false});
      return by_columns ? c.op("transpose.int", {x, 1, 2}) : x;
    };
    const int64_t depth = size();
    const NodeRef left = factor(size(), depth);
    c.output(c.op("bmm", {left, factor(depth, size())}), c.rng.pick<Dims>({{0, 1, 2}, {0, 2, 1}, {1, 0, 2}}));
    EXPECT_EQ(checked_routes(c), "(cuBLASLt)") << c.listing();
  }
}

TEST_P(Cuda, OddFactorsGoToTheGeneratedProduct) {
  Case c(DType::F32);
  c.output(c.op("mm", {c.op("slice.Tensor", {c.tensor({8, 16}), 1, 0, 16, 2}), c.tensor({8, 8})}));
  EXPECT_EQ(checked_routes(c), "(tiled product; not cuBLASLt: a factor has the strides [0, 2, 16])");
}

TEST_P(Cuda, EpiloguesAreTheLibrarysWhereItHasThem) {
  for (const DType dtype : {DType::F32, DType::BF16}) {
    const auto route_of = [&](const std::function<NodeRef(Case&)>& build) {
      Case c(dtype);
      c.output(build(c));
      return checked_routes(c);
    };
    EXPECT_EQ(route_of([](Case& c) { return c.linear(c.tensor({24})); }), "(cuBLASLt + bias)");
    EXPECT_EQ(route_of([](Case& c) { return c.linear(c.tensor({16, 24})); }), "(cuBLASLt + matrix)");
    EXPECT_EQ(route_of([](Case& c) { return c.linear(c.tensor({16, 1})); }), "(cuBLASLt, map)");
    EXPECT_EQ(route_of([](Case& c) { return c.op("relu", {c.linear(c.tensor({24}))}); }), "(cuBLASLt + bias + ReLU)");
    EXPECT_EQ(route_of([](Case& c) {
                return c.op("gelu", {c.linear(c.tensor({24})), "tanh"});
              }),
              dtype == DType::F32 ? "(cuBLASLt + bias, map)" : "(cuBLASLt + bias + GELU)");
    EXPECT_EQ(route_of([](Case& c) {
                const NodeRef y = c.linear(c.tensor({24}));
                c.output(y);
                return c.op("relu", {y});
              }),
              "(cuBLASLt + bias, map)");
  }
}

// Loops that the planner shapes freely: reshapes, transposes, reductions and several outputs.
TEST_P(Cuda, AnyLoopMayFollowAProduct) {
  for (const DType dtype : {DType::F32, DType::BF16}) {
    Case c(dtype);
    const NodeRef y = c.linear(c.op("slice.Tensor", {c.tensor({40}), 0, 3, 27, 1}));
    const NodeRef heads = c.op("permute", {c.op("view", {y, Dims{2, 8, 3, 8}}), Dims{0, 2, 1, 3}});
    c.output(c.op("mul.Tensor", {heads, c.tensor({3, 1, 8})}), Dims{0, 1, 2, 3});
    c.output(c.op("amax", {y, Dims{0}, false}));
    EXPECT_EQ(occurrences(checked_routes(c), "(cuBLASLt + bias"), 1);
  }
}

TEST_P(Cuda, ABiasMayBeRoundedFirst) {
  for (const InputKind kind : {InputKind::Tensor, InputKind::FrozenTensor}) {
    Case c(DType::BF16);
    const NodeRef wide = c.input(random_tensor(c.rng, DType::F32, {24}, Contiguous), kind);
    c.output(c.linear(c.op("_to_copy", {wide, DType::BF16, {}, {}, {}, false, {}})));
    EXPECT_EQ(checked_routes(c), "(map)(cuBLASLt + bias)");
  }
}

TEST_P(Cuda, TheFusedReluKeepsNan) {
  for (const DType dtype : {DType::F32, DType::BF16}) {
    Case c(dtype);
    c.output(c.op("relu", {c.linear(c.input(tensor_of(dtype, {24}, std::vector<double>(24, NAN))))}));
    EXPECT_EQ(checked_routes(c), "(cuBLASLt + bias + ReLU)");
  }
}

TEST_P(Cuda, ConvolutionsRunInThreeDirections) {
  for (const DType dtype : {DType::F32, DType::F16, DType::BF16}) {
    EXPECT_TRUE(expect_like_reference({&gpu()}, convolutions(dtype, ChannelsLast, {2, 8, 7, 6}, 2, 1, 1, Contiguous)));
    for (const LayoutKind kind : {ChannelsLast, Contiguous}) {
      for (const Case& c :
           {convolutions(dtype, kind, {2, 8, 7, 6}, 1, 1, 1), convolutions(dtype, kind, {1, 16, 9, 8}, 2, 1, 2),
            convolutions(dtype, kind, {2, 8, 9}, 1, 2, 1), convolutions(dtype, kind, {2, 8, 4, 5, 3}, 2, 1, 1)}) {
        const std::string taken = checked_routes(c);
        // A GPU need not have a repeatable engine for each of these.
        if (!GetParam()) {
          EXPECT_EQ(taken, "(cuDNN)(cuDNN)(cuDNN)") << c.listing();
        }
      }
    }
  }
  EXPECT_EQ(checked_routes(convolutions(DType::BF16, ChannelsLast, {2, 16, 8, 8}, 1, 1, 1)), "(cuDNN)(cuDNN)(cuDNN)");
}

TEST_P(Cuda, AConvolutionsLoopRunsAfterIt) {
  for (const LayoutKind kind : {ChannelsLast, Contiguous}) {
    Case c(DType::BF16);
    const NodeRef y = c.conv2d(c.tensor({2, 8, 6, 5}, kind), c.tensor({16, 8, 3, 3}, kind), c.tensor({16}), 1);
    c.output(c.op("relu", {y}));
    EXPECT_EQ(checked_routes(c), "(cuDNN, map)");
  }
}

TEST_P(Cuda, AWeightsGradientMayBeWidenedAgain) {
  Case c(DType::BF16);
  const NodeRef gradients = c.op("convolution_backward", {c.tensor({2, 16, 6, 5}, ChannelsLast),
                                                          c.tensor({2, 8, 6, 5}, ChannelsLast),
                                                          c.tensor({16, 8, 3, 3}),
                                                          {},
                                                          Dims{1, 1},
                                                          Dims{1, 1},
                                                          Dims{1, 1},
                                                          false,
                                                          Dims{0, 0},
                                                          1,
                                                          Dims{0, 1, 0}});
  c.output(c.op("_to_copy", {c.item(gradients, 1), DType::F32, {}, {}, {}, false, {}}), Dims{0, 1, 2, 3});
  expect_close(c.run(gpu()), c.run(reference_device()), 0x1p-7);
  EXPECT_EQ(routes(c, gpu()), "(cuDNN)(map)");
}

TEST_P(Cuda, AnExpandedImageGoesToTheGeneratedConvolution) {
  Case c(DType::F32);
  c.output(c.conv2d(c.op("expand", {c.tensor({1, 8, 6, 5}), Dims{2, 8, 6, 5}, false}), c.tensor({16, 8, 3, 3}), {}, 1));
  EXPECT_EQ(checked_routes(c),
            "(tiled product; not cuDNN: a tensor of sizes [2, 8, 6, 5] has the strides [0, 30, 5, 1])");
}

TEST_P(Cuda, AttentionAndItsGradientsAreOneCallEach) {
  for (const DType dtype : {DType::F16, DType::BF16}) {
    for (const bool causal : {false, true}) {
      for (const int64_t key_heads : {4, 2})
        EXPECT_EQ(checked_routes(attention(dtype, causal, key_heads)), "(cuDNN)(cuDNN)");
    }
  }
}

TEST_P(Cuda, MisalignedInputsTakeTheGeneratedKernelsOfTheSamePlan) {
  for (const Case& c : {chain(), attention(DType::BF16, false, 4)}) {
    Resident resident(gpu(), c);
    resident.expect_right();
    const int64_t plans = stats().at("plans_built");
    resident.shift(1);
    for (int i = 0; i < 6; ++i) resident.expect_right();
    EXPECT_EQ(stats().at("plans_built"), plans);
  }
}

TEST_P(Cuda, ASteadyLoopIsReplayedAndNeverStale) {
  Resident resident(gpu(), chain());
  const auto replays_in = [&](int runs) {
    const int64_t before = gpu().counts().replays;
    for (int i = 0; i < runs; ++i) resident.expect_right();
    return gpu().counts().replays - before;
  };
  replays_in(4);
  EXPECT_EQ(replays_in(5), 5);
  resident.call.inputs[2] = resident.inputs[2] = Scalar(0.25);
  EXPECT_EQ(replays_in(1), 0);
  replays_in(4);
  resident.call.inputs[1] = random_tensor(resident.call.rng, DType::F32, {8, 8}, Contiguous);
  resident.inputs[1] = copy_to(gpu(), std::get<Tensor>(resident.call.inputs[1]));
  EXPECT_EQ(replays_in(1), 0);
}

TEST_P(Cuda, EachRunDrawsItsOwnNumbers) {
  Case c = chain();
  c.output(c.item(c.op("native_dropout", {c.op("mm", {c.tensor({8, 8}), c.tensor({8, 8})}), 0.5, true}), 0));
  Resident resident(gpu(), c);
  for (uint64_t seed = 0; seed < 20; ++seed) resident.expect_right(seed);
}

TEST_F(MockCuda, Tf32IsPartOfThePlansKey) {
  const Case product = chain();
  const Case convolution = convolutions(DType::F32, ChannelsLast, {2, 8, 7, 6}, 1, 1, 1);
  for (const Tf32 tf32 : {Tf32{}, Tf32{true, false}, Tf32{false, true}, Tf32{true, true}, Tf32{}}) {
    product.run(with_tf32(mocked(), tf32));
    convolution.run(with_tf32(mocked(), tf32));
    EXPECT_EQ(state().last_compute_type, tf32.products ? cuda::lt::kComputeTf32 : cuda::lt::kCompute32);
    EXPECT_EQ(state().last_engine, tf32.convolutions ? 1 : 2);
  }
  EXPECT_EQ(&with_tf32(cpu_device(), {true, true}), &cpu_device());
}

TEST_F(MockCuda, ARefusedEpilogueRunsAsAKernel) {
  state().refuses_epilogues = true;
  const Device& choosy = Emulator::make_device();
  Case c(DType::F32);
  c.output(c.op("relu", {c.linear(c.tensor({24}))}));
  EXPECT_TRUE(expect_like_reference({&choosy}, c));
  EXPECT_EQ(routes(c, choosy), "(cuBLASLt, map)");
}

TEST_F(MockCuda, WithoutAnEngineOrALibraryKernelsAreGenerated) {
  Case c(DType::F32);
  c.output(c.conv2d(c.tensor({2, 8, 6, 5}), c.tensor({16, 8, 3, 3}), {}, 1));
  const auto route_with = [&](const cuda::dnn::Api& (*cudnn)()) {
    const Device& made = Emulator::make_device({.cudnn = cudnn});
    EXPECT_TRUE(expect_like_reference({&made}, c));
    return routes(c, made);
  };
  state().engines = {{cuda::dnn::kIsNondeterministic}, {cuda::dnn::kNarrowsInputs}};
  EXPECT_EQ(occurrences(route_with(emulator::cudnn), "no engine is repeatable"), 1);
  state().engines = {};
  EXPECT_EQ(route_with(emulator::cudnn), "(tiled product; not cuDNN: it has no engine)");
  EXPECT_EQ(route_with([]() -> const cuda::dnn::Api& { fail(ErrorKind::Unsupported, "absent"); }),
            "(tiled product; not cuDNN: absent)");
  EXPECT_EQ(route_with(cuda::parts_without("graphs, cuDNN").cudnn), "(tiled product)");
  EXPECT_EQ(state().library_calls, 0);
  EXPECT_STREQ(error_of([] { return cuda::parts_without("blas"); }).value().what(),
               "got WEFT_CUDA_WITHOUT='blas', expected cublas, cudnn or graphs, or several with commas between");
}

TEST_F(MockCuda, OtherAttentionIsGenerated) {
  const Planner planner({.cudnn = emulator::cudnn});
  EXPECT_EQ(occurrences(planner.describe(attention(DType::BF16, false, 4, 12)), "not cuDNN: got sizes"), 2);
  EXPECT_EQ(occurrences(planner.describe(attention(DType::BF16, false, 4, 16, true)), "a mask hides"), 2);
  EXPECT_EQ(occurrences(planner.describe(attention(DType::F32, false, 4)), "only float16 and bfloat16"), 2);
}

TEST_F(MockCuda, ErrorsNameTheOpTheCallAndTheStatus) {
  state().execution_status = 13;
  const auto message = [](const Case& c) { return std::string(error_of([&] { c.run(mocked()); }).value().what()); };
  EXPECT_EQ(message(chain()), "mm: cublasLtMatmul gave MOCK_STATUS (13)");
  EXPECT_EQ(message(convolutions(DType::F32, ChannelsLast, {2, 8, 7, 6}, 1, 1, 1)),
            "convolution: cudnnBackendExecute gave MOCK_STATUS (13)");
}

TEST_F(MockCuda, GraphsAreFewAndGoWithTheirPlan) {
  empty_cache();
  Resident resident(mocked(), chain());
  for (int i = 0; i < 400; ++i) {
    resident.call.inputs[2] = resident.inputs[2] = Scalar(std::floor(i / 8.0));
    resident.expect_right();
  }
  EXPECT_EQ(emulator::live_graphs(), 32);
  empty_cache();
  EXPECT_EQ(emulator::live_graphs(), 0);
}

TEST_F(MockCuda, WhatCannotBeRecordedIsStillRun) {
  for (bool* obstacle : {&state().capture_fails, &state().owner_is_capturing}) {
    empty_cache();
    Resident resident(mocked(), chain());
    *obstacle = true;
    for (int i = 0; i < 20; ++i) resident.expect_right();
    *obstacle = false;
    EXPECT_EQ(emulator::live_graphs(), 0);
  }
}

TEST_F(MockCuda, ABorrowedDeviceUsesItsOwnersStreamAndMemory) {
  static cuda::Handle stream = nullptr;
  const gpu::GpuDevice& borrowed =
      Emulator::make_device({.cublas = emulator::cublas, .cudnn = emulator::cudnn}, [] { return stream; });
  Resident resident(borrowed, chain());
  for (const cuda::Handle current : {cuda::Handle{}, cuda::Handle{&stream}}) {
    stream = current;
    state().queued.clear();
    for (int i = 0; i < 20; ++i) resident.expect_right();
    std::erase_if(state().queued, [](const auto& entry) { return entry.second == 0; });
    EXPECT_TRUE(state().queued.size() == 1 && state().queued.contains(current));
  }
  resident.shift(1);
  resident.expect_right();
  EXPECT_EQ(borrowed.memory_use().reserved, 0);
}

TEST_F(MockCuda, ABorrowedDeviceRaisesABadIndexWithoutWaitingForOne) {
  const gpu::GpuDevice& borrowed = Emulator::make_device({}, [] { return cuda::Handle{}; });
  Case c(DType::F32);
  c.output(c.op("index_select", {c.tensor({4, 3}), 0, c.input(tensor_of(DType::I64, {2}, {1, 7}))}));
  const Resident resident(borrowed, c);
  borrowed.raise_reported_fault();
  run(borrowed, c.graph, resident.inputs);
  EXPECT_EQ(borrowed.counts().waits, 0);
  EXPECT_STREQ(error_of([&] { borrowed.raise_reported_fault(); }).value().what(),
               "index_select: index 7 is out of range for an axis of size 4");
  EXPECT_FALSE(error_of([&] { borrowed.raise_reported_fault(); }));
}

// With no GPU the real libraries still check each descriptor, up to the first call that needs their handle.
TEST_F(MockCuda, TheInstalledLibrariesAcceptTheDescriptors) {
  static cuda::lt::Api cublas;
  static cuda::dnn::Api cudnn;
  if (const auto missing = error_of([] {
        cublas = cuda::lt::installed();
        cudnn = cuda::dnn::installed();
      })) {
    GTEST_SKIP() << missing->what();
  }
  cublas.cublasLtCreate = cudnn.cudnnCreate = [](cuda::Handle*) { return 0; };
  cublas.cublasLtMatmulAlgoGetHeuristic = [](auto...) { return 0; };
  cudnn.cudnnBackendSetAttribute = [](cuda::Handle handle, int attribute, int type, int64_t count, const void* values) {
    if (attribute == cuda::dnn::kGraphHandle) fail(ErrorKind::Unsupported, "all were accepted");
    return cuda::dnn::installed().cudnnBackendSetAttribute(handle, attribute, type, count, values);
  };
  const Planner halfway({.cublas = []() -> const cuda::lt::Api& { return cublas; },
                         .cudnn = []() -> const cuda::dnn::Api& { return cudnn; }});
  Case product(DType::F32);
  product.output(product.op("relu", {product.linear(product.tensor({24}))}));
  EXPECT_EQ(occurrences(halfway.describe(product), "cublasLtMatmulAlgoGetHeuristic gave no algorithm"), 1);
  const auto accepted = [&](const Case& c) { return occurrences(halfway.describe(c), "all were accepted"); };
  EXPECT_EQ(accepted(convolutions(DType::F32, ChannelsLast, {2, 8, 7, 6}, 1, 1, 2)), 3);
  EXPECT_EQ(accepted(convolutions(DType::F64, Contiguous, {2, 8, 4, 5, 3}, 2, 1, 1)), 3);
  EXPECT_EQ(accepted(attention(DType::BF16, true, 2)), 2);
}

// cuDNN can choose and build engines for a GPU that is only described to it.
TEST_F(MockCuda, TheInstalledCudnnHasConvolutionsForAnH100) {
  constexpr int kProperties = 38, kPropertiesJson = 2702, kOfChar = 24;
  constexpr int kHeuristicProperties = 204, kPlanProperties = 407;
  constexpr std::string_view kH100 =
      R"({"deviceName": "H100", "deviceVer": 900, "driverVer": 13000, "multiProcessorCount": 132,
    "warpSize": 32, "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
    "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxCtasPerSM": 32, "regsPerBlock": 65536,
    "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024, "totalGlobalMem": 85029158912, "l2CacheSize": 52428800,
    "smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "pciDeviceId": 0, "cudaDeviceId": 0, "isTccDriver": 0,
    "supportCoopLaunch": 1})";
  namespace dnn = cuda::dnn;
  static dnn::Api cudnn;
  static cuda::Handle h100 = nullptr;
  if (const auto missing = error_of([] { cudnn = dnn::installed(); })) GTEST_SKIP() << missing->what();
  if (cudnn.cudnnBackendCreateDescriptor(kProperties, &h100) != 0 ||
      cudnn.cudnnBackendSetAttribute(h100, kPropertiesJson, kOfChar, std::ssize(kH100), kH100.data()) != 0 ||
      cudnn.cudnnBackendFinalize(h100) != 0) {
    GTEST_SKIP() << "cuDNN " << cudnn.cudnnGetVersion() << " does not take this description of a GPU";
  }
  cudnn.cudnnCreate = [](cuda::Handle*) { return 0; };
  cudnn.cudnnBackendSetAttribute = [](cuda::Handle handle, int attribute, int type, int64_t count, const void* values) {
    const auto set = dnn::installed().cudnnBackendSetAttribute;
    if (attribute == dnn::kGraphHandle) return 0;
    if (attribute == dnn::kPlanHandle) return set(handle, kPlanProperties, dnn::kOfDescriptor, 1, &h100);
    if (attribute == dnn::kHeuristicMode) set(handle, kHeuristicProperties, dnn::kOfDescriptor, 1, &h100);
    return set(handle, attribute, type, count, values);
  };
  const Planner planner({.cudnn = []() -> const dnn::Api& { return cudnn; }});
  for (const DType dtype : {DType::BF16, DType::F32}) {
    for (const LayoutKind weight : {ChannelsLast, Contiguous}) {
      const std::string steps = planner.describe(convolutions(dtype, ChannelsLast, {8, 64, 28, 28}, 2, 1, 1, weight));
      EXPECT_EQ(occurrences(steps, "(cuDNN)"), 3) << steps;
    }
  }
}

}  // namespace
}  // namespace weft::test::cuda_test
