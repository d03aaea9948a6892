// The CUDA driver, cuBLASLt, cuDNN and graphs: on the emulator, and on a GPU where there is one.
#include <cmath>

#include "devices/cuda/context.h"
#include "emulator/descriptor.h"
#include "gpu/cuda_case.h"

namespace weft::test::cuda_test {
namespace {

// Five products with a loop after one, and a number.
Case chain() {
  Case c(DType::F32);
  NodeRef x = c.tensor({8, 8});
  const NodeRef weight = c.tensor({8, 8});
  for (int i = 0; i < 5; ++i) x = c.op("mm", {x, weight});
  c.output(c.op("mul.Tensor", {x, c.input(Scalar(0.5), InputKind::Number)}));
  return c;
}

std::string relu_route(bool is_real) {
  const cuda::Context context(is_real ? cuda::installed_driver() : emulator::driver(), 0, {});
  return context.capability() == 90 ? "(cuBLASLt + bias + ReLU)" : "(cuBLASLt + bias, map)";
}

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
    EXPECT_EQ(route_of([](Case& c) { return c.op("relu", {c.linear(c.tensor({24}))}); }), relu_route(GetParam()));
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
    EXPECT_EQ(checked_routes(c), relu_route(GetParam()));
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

TEST_P(Cuda, MisalignedInputsTakeTheGeneratedKernelsOfTheSamePlan) {
  for (const Case& c : {chain(), attention({}), attention({.mask = Dims{2, 1, 9, 12}, .dropout = 0.25})}) {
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

TEST_F(MockCuda, ErrorsNameTheOpTheCallAndTheStatus) {
  state().execution_status = 13;
  const auto message = [](const Case& c) { return std::string(error_of([&] { c.run(mocked()); }).value().what()); };
  EXPECT_EQ(message(chain()), "mm: cublasLtMatmul gave MOCK_STATUS (13)");
  EXPECT_EQ(message(convolutions(DType::F32, ChannelsLast, {2, 8, 7, 6}, 1, 1, 1)),
            "convolution: cudnnBackendExecute gave MOCK_STATUS (13)");
}

// The emulator's libraries, but they refuse a launch where `refuses` says so of its engine's number.
class RefusingCudaLibraries : public MockCuda {
 protected:
  static inline std::function<bool(int64_t engine)> refuses;
  static inline Dims tried;

  static const gpu::GpuDevice& device() {
    static cuda::lt::Api cublas = emulator::cublas();
    static cuda::dnn::Api cudnn = emulator::cudnn();
    cublas.cublasLtMatmul = [](auto... args) -> cuda::Status {
      const auto* algorithm = std::get<const cuda::lt::Algorithm*>(std::tuple(args...));
      const bool is_refused = refuses(tried.emplace_back(algorithm->data[4]));
      return is_refused ? cuda::lt::kNotSupported : emulator::cublas().cublasLtMatmul(args...);
    };
    cudnn.cudnnBackendExecute = [](cuda::Handle handle, cuda::Handle plan, cuda::Handle pack) -> cuda::Status {
      const bool is_refused =
          refuses(tried.emplace_back(emulator::at(plan).linked(cuda::dnn::kPlanConfiguration).type));
      return is_refused ? cuda::dnn::kNotSupported : emulator::cudnn().cudnnBackendExecute(handle, plan, pack);
    };
    tried.clear();
    state().engines = {{}, {}};
    return make_device({.cublas = []() -> const cuda::lt::Api& { return cublas; },
                        .cudnn = []() -> const cuda::dnn::Api& { return cudnn; }});
  }

  static std::vector<Case> cases() {
    return {chain(), convolutions(DType::BF16, Contiguous, {2, 8, 7, 6}, 1, 1, 1),
            attention({.mask = Dims{2, 1, 9, 12}, .dropout = 0.25})};
  }
};

TEST_F(RefusingCudaLibraries, TheNextEngineTakesOverForGood) {
  refuses = [](int64_t engine) { return engine == 0; };
  for (const Case& c : cases()) {
    Resident resident(device(), c);
    resident.expect_right();
    EXPECT_EQ(std::ranges::count(tried, 0), std::ranges::count(tried, 1));
    tried.clear();
    resident.expect_right();
    EXPECT_TRUE(!tried.empty() && std::ranges::count(tried, 0) == 0);
  }
}

TEST_F(RefusingCudaLibraries, WithNoEngineLeftTheGeneratedKernelsRun) {
  refuses = [](int64_t) { return true; };
  for (const Case& c : cases()) {
    Resident resident(device(), c);
    resident.expect_right();
    EXPECT_FALSE(tried.empty());
    tried.clear();
    for (int i = 0; i < 8; ++i) resident.expect_right();
    EXPECT_TRUE(tried.empty());
  }
  EXPECT_EQ(state().library_calls, 0);
}

TEST_F(RefusingCudaLibraries, ARefusalToBeRecordedCostsOnlyTheGraph) {
  const gpu::GpuDevice& gpu = device();
  Resident resident(gpu, chain());
  // While work is recorded, the emulator lets nothing wait.
  refuses = [](int64_t) { return emulator::driver().cuStreamSynchronize(nullptr) != 0; };
  for (int i = 0; i < 8; ++i) resident.expect_right();
  EXPECT_EQ(state().library_calls, 8 * 5);
  EXPECT_GT(std::ssize(tried), 8 * 5);
  EXPECT_EQ(std::ranges::count(tried, 1), 0);
  EXPECT_EQ(gpu.counts().replays, 0);
}

TEST_F(MockCuda, ReluIsFusedOnlyWhereItIsKnownToKeepNan) {
  static cuda::DriverApi ampere = emulator::driver();
  ampere.cuDeviceGetAttribute = [](int* value, int which, int device) {
    return which == cuda::kCapabilityMajor ? emulator::give(value, 8)
                                           : emulator::driver().cuDeviceGetAttribute(value, which, device);
  };
  const Device& older =
      OpenCl::make_device(cuda::open_driver(0, {},
                                            {.driver = []() -> const cuda::DriverApi& { return ampere; },
                                             .nvrtc = emulator::nvrtc,
                                             .cublas = emulator::cublas}));
  Case c(DType::F32);
  c.output(c.op("relu", {c.linear(c.input(tensor_of(DType::F32, {24}, std::vector<double>(24, NAN))))}));
  EXPECT_TRUE(expect_like_reference({&older}, c));
  EXPECT_EQ(routes(c, older), "(cuBLASLt + bias, map)");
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

}  // namespace
}  // namespace weft::test::cuda_test
