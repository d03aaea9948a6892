// What NVIDIA's own libraries make of Weft's descriptors, with no GPU.
#include "core/platform.h"
#include "gpu/cuda_case.h"

namespace weft::test::cuda_test {
namespace {

class InstalledCudaLibraries : public Emulator {
 protected:
  void SetUp() override {
    Emulator::SetUp();
    if (IsSkipped()) return;
    static const platform::Library driver(std::array<const char*, 2>{"libcuda.so.1", WEFT_IDLE_DRIVER});
    if (const auto missing = error_of([] {
          cublas = cuda::lt::installed();
          cudnn = cuda::dnn::installed();
        })) {
      GTEST_SKIP() << missing->what();
    }
    cublas.cublasLtCreate = cudnn.cudnnCreate = [](cuda::Handle*) { return 0; };
  }

  static std::string describe(const Case& c) {
    return Planner({.cublas = []() -> const cuda::lt::Api& { return cublas; },
                    .cudnn = []() -> const cuda::dnn::Api& { return cudnn; }})
        .describe(c);
  }

  static inline cuda::lt::Api cublas;
  static inline cuda::dnn::Api cudnn;
};

// They check each descriptor, up to the first call that needs their handle.
TEST_F(InstalledCudaLibraries, AcceptTheDescriptors) {
  cublas.cublasLtMatmulAlgoGetHeuristic = [](auto...) { return 0; };
  cudnn.cudnnBackendSetAttribute = [](cuda::Handle handle, int attribute, int type, int64_t count, const void* values) {
    if (attribute == cuda::dnn::kGraphHandle) fail(ErrorKind::Unsupported, "all were accepted");
    return cuda::dnn::installed().cudnnBackendSetAttribute(handle, attribute, type, count, values);
  };
  Case product(DType::F32);
  product.output(product.op("relu", {product.linear(product.tensor({24}))}));
  EXPECT_EQ(occurrences(describe(product), "cublasLtMatmulAlgoGetHeuristic gave no algorithm"), 1);
  const auto accepted = [&](const Case& c) { return occurrences(describe(c), "all were accepted"); };
  EXPECT_EQ(accepted(convolutions(DType::F32, ChannelsLast, {2, 8, 7, 6}, 1, 1, 2)), 3);
  EXPECT_EQ(accepted(convolutions(DType::F64, Contiguous, {2, 8, 4, 5, 3}, 2, 1, 1)), 3);
  EXPECT_EQ(accepted(attention({.causal = true, .key_heads = 2})), 2);
}

// cuDNN can choose engines, and compile their kernels, for a GPU that is only described to it.
class CudaForADescribedH100 : public InstalledCudaLibraries {
 protected:
  void SetUp() override {
    namespace dnn = cuda::dnn;
    constexpr int kProperties = 38, kPropertiesJson = 2702, kOfChar = 24;
    constexpr int kHeuristicProperties = 204, kPlanProperties = 407;
    constexpr std::string_view kH100 =
        R"({"deviceName": "H100", "deviceVer": 900, "driverVer": 13000, "multiProcessorCount": 132,
    "warpSize": 32, "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
    "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxCtasPerSM": 32, "regsPerBlock": 65536,
    "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0, "totalGlobalMem": 85029158912,
    "l2CacheSize": 52428800, "smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "memoryBusWidth": 5120,
    "pciDeviceId": 0, "cudaDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1})";
    static cuda::Handle h100 = nullptr;
    InstalledCudaLibraries::SetUp();
    if (IsSkipped()) return;
    if (cudnn.cudnnBackendCreateDescriptor(kProperties, &h100) != 0 ||
        cudnn.cudnnBackendSetAttribute(h100, kPropertiesJson, kOfChar, std::ssize(kH100), kH100.data()) != 0 ||
        cudnn.cudnnBackendFinalize(h100) != 0) {
      GTEST_SKIP() << "cuDNN " << cudnn.cudnnGetVersion() << " does not take this description of a GPU";
    }
    cudnn.cudnnBackendSetAttribute = [](cuda::Handle handle, int attribute, int type, int64_t count,
                                        const void* values) {
      const auto set = dnn::installed().cudnnBackendSetAttribute;
      if (attribute == dnn::kGraphHandle) return 0;
      if (attribute == dnn::kPlanHandle) return set(handle, kPlanProperties, dnn::kOfDescriptor, 1, &h100);
      if (attribute == dnn::kHeuristicMode) set(handle, kHeuristicProperties, dnn::kOfDescriptor, 1, &h100);
      return set(handle, attribute, type, count, values);
    };
  }
};

TEST_F(CudaForADescribedH100, CudnnHasConvolutions) {
  for (const DType dtype : {DType::BF16, DType::F32}) {
    for (const LayoutKind weight : {ChannelsLast, Contiguous}) {
      const std::string steps = describe(convolutions(dtype, ChannelsLast, {8, 64, 28, 28}, 2, 1, 1, weight));
      EXPECT_EQ(occurrences(steps, "(cuDNN)"), 3) << steps;
    }
  }
}

// Each takes about two seconds to compile.
TEST_F(CudaForADescribedH100, CudnnHasAttentionWithMasksAndDropout) {
  const std::vector<AttentionShape> shapes{
      {.width = 64, .queries = 128, .keys = 128, .mask = Dims{2, 1, 128, 128}, .dropout = 0.1},
      {.dtype = DType::F16, .key_heads = 2, .keys = 13, .mask = Dims{2, 1, 1, 13}},
      {.dtype = DType::F16, .key_heads = 2, .keys = 13, .mask = Dims{9, 13}, .dropout = 0.1},
      {.causal = true, .width = 128, .queries = 64, .keys = 64, .dropout = 0.1},
      {.key_heads = 1, .queries = 1, .mask = Dims{2, 4, 1, 12}, .dropout = 0.1},
      {.causal = true, .key_heads = 2}};
  for (const AttentionShape& shape : std::span(shapes).first(is_full_run() ? shapes.size() : 1)) {
    const std::string steps = describe(attention(shape));
    EXPECT_EQ(occurrences(steps, "(cuDNN)"), 2) << steps;
  }
}

}  // namespace
}  // namespace weft::test::cuda_test
