// Whole random programs on generated kernels. WEFT_TEST_GPU_PROGRAMS=500 runs that many on the tested device.
#include <cstdlib>

#include "gpu/gpu_case.h"
#include "passes/random_program.h"

namespace weft::test::gpu_programs_test {
namespace {

// So that shards can share them.
constexpr uint64_t kParts = 16;

void expect_right(uint64_t seed, const Device& device) {
  RandomProgram program(seed);
  SCOPED_TRACE(text("program ", seed, "\n", program.listing()));
  EXPECT_NO_THROW(EXPECT_TRUE(program.agrees(program.run(device, nullptr))));
}

class RandomProgramsOnGpu : public OpenCl, public testing::WithParamInterface<uint64_t> {};

TEST_P(RandomProgramsOnGpu, MatchTheReference) {
  const char* const count = std::getenv("WEFT_TEST_GPU_PROGRAMS");
  if (count == nullptr) GTEST_SKIP() << "WEFT_TEST_GPU_PROGRAMS is not set";
  for (uint64_t seed = GetParam(); seed < std::stoul(count) && !HasFailure(); seed += kParts) {
    expect_right(seed, device());
  }
}

INSTANTIATE_TEST_SUITE_P(Part, RandomProgramsOnGpu, testing::Range<uint64_t>(0, kParts));

TEST_F(Emulator, RunsRandomProgramsWithAndWithoutTheLibraries) {
  const Device* const devices[] = {&make_device(), &make_device({.cublas = nullptr, .cudnn = nullptr})};
  for (uint64_t seed = 0; seed < 24 && !HasFailure(); ++seed) expect_right(1000 + seed, *devices[seed % 2]);
}

}  // namespace
}  // namespace weft::test::gpu_programs_test
