// That the CUDA emulator passes sound kernels and fails unsound ones.
#include <cmath>
#include <numeric>

#include "devices/cuda/dialect.h"
#include "devices/gpu/codegen/prelude.h"
#include "gpu/gpu_case.h"
#include "ops/op_sample.h"

namespace weft::test::emulator_test {
namespace {

constexpr int kThreads = 64;

// What one block makes of the numbers from 0, which it has as `x`.
std::vector<float> run_kernel(const std::string& body) {
  static gpu::Driver* const driver = Emulator::make_driver({}).release();
  const auto kernel = driver->compile(
      text(cuda::kDialect.definitions(), gpu::prelude(false), "struct Arguments { i64 unused; };\n",
           cuda::kDialect.signature(gpu::kKernelName, "float* x, Arguments", kThreads), "{", body, "}"));
  std::vector<float> numbers(kThreads);
  std::iota(numbers.begin(), numbers.end(), 0);
  const gpu::Block block = driver->allocate(kThreads * sizeof(float));
  driver->write(block, 0, numbers.data(), kThreads * sizeof(float));
  driver->launch(*kernel, 1, kThreads, std::array{block}, Dims{0});
  driver->read(numbers.data(), block, 0, kThreads * sizeof(float));
  driver->release(block);
  return numbers;
}

testing::AssertionResult traps(const std::string& body, std::string_view reason) {
  const auto error = error_of([&] { run_kernel(body); });
  if (error && std::string_view(error->what()).find(reason) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << (error ? error->what() : "it ran");
}

TEST_F(Emulator, ShufflesWithinEachWarp) {
  const std::vector<float> sums = run_kernel(R"(float sum = x[THREAD];
    for (int gap = SUBGROUP_SIZE / 2; gap > 0; gap /= 2) sum += shuffle_xor(sum, gap);
    x[THREAD] = sum;)");
  for (int thread = 0; thread < kThreads; ++thread) EXPECT_EQ(sums[thread], thread < 32 ? 496 : 1520);
}

TEST_F(Emulator, PoisonsSharedMemory) {
  for (int run = 0; run < 2; ++run) {
    EXPECT_TRUE(std::isnan(run_kernel("LOCAL float s[64]; x[THREAD] = s[THREAD]; s[THREAD] = 1;")[5]));
  }
}

TEST_F(Emulator, TrapsAndThenGoesOn) {
  EXPECT_TRUE(traps("x[THREAD] = ((uint4*)(x + 1))->y;", "misaligned address"));
  EXPECT_TRUE(traps("if (THREAD < 32) BARRIER;", "divergent"));
  EXPECT_TRUE(traps("if (THREAD == 7) BARRIER; else BARRIER;", "divergent"));
  EXPECT_TRUE(traps("if (THREAD % 2) x[THREAD] = shuffle_xor(x[THREAD], 2);", "divergent"));
  EXPECT_TRUE(traps("LOCAL float s[60]; s[THREAD] = 1; x[THREAD] = s[0];", "outside its array"));
  EXPECT_TRUE(traps("x[THREAD + 1] = 0;", "wrote outside an allocation"));
  EXPECT_EQ(run_kernel("BARRIER; x[THREAD] *= 2;")[21], 42);
}

// The emulator, with an edit in each kernel's text before it is compiled.
const Device& device_that_replaces(std::string_view part, std::string_view replacement) {
  static std::pair<std::string_view, std::string_view> edit;
  static cuda::NvrtcApi nvrtc = emulator::nvrtc();
  edit = {part, replacement};
  nvrtc.nvrtcCreateProgram = [](cuda::Handle* made, const char* source, auto... rest) {
    std::string edited = source;
    const size_t at = edited.find(edit.first, edited.find(gpu::kKernelName));
    if (at != std::string::npos) edited.replace(at, edit.first.size(), edit.second);
    return emulator::nvrtc().nvrtcCreateProgram(made, edited.c_str(), rest...);
  };
  const cuda::Parts parts{emulator::driver, []() -> const cuda::NvrtcApi& { return nvrtc; }, nullptr, nullptr};
  return OpenCl::make_device(cuda::open_driver(0, {}, parts));
}

TEST_F(Emulator, FailsAGeneratedKernelThatLacksABarrier) {
  Rng rng(0);
  GraphCase call;
  const NodeRef x = call.input(random_tensor(rng, DType::F32, {40, 40}, LayoutKind::Contiguous));
  call.graph->add_output({call.op("mm", {x, x})});
  const auto is_right_on = [&](const Device& device) {
    const auto is_near = [](double a, double b) { return std::abs(a - b) < 1e-4; };
    return std::ranges::equal(values_of(call.run(device)[0]), values_of(call.run(reference_device())[0]), is_near);
  };
  EXPECT_TRUE(is_right_on(device_that_replaces("BARRIER;", "BARRIER;")));
  EXPECT_FALSE(is_right_on(device_that_replaces("BARRIER;", "")));
}

TEST_F(Emulator, FailsAGeneratedKernelThatLoadsAMisalignedVector) {
  Rng rng(0);
  GraphCase call;
  const NodeRef x = call.input(random_tensor(rng, DType::F32, {65}, LayoutKind::Contiguous));
  call.graph->add_output({call.op("neg", {call.op("slice.Tensor", {x, 0, 1, 65, 1})})});
  expect_close(call.run(device_that_replaces("% sizeof(uint4)", "% 16")), call.run(reference_device()), 0);
  const auto error = error_of([&] { call.run(device_that_replaces("% sizeof(uint4)", "% 4")); });
  EXPECT_NE(std::string(error.value().what()).find("misaligned address in thread"), std::string::npos);
}

}  // namespace
}  // namespace weft::test::emulator_test
