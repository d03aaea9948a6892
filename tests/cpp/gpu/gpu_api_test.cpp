// The drivers declare the functions and constants that they use. This holds them to the makers' own headers.
#include <gtest/gtest.h>

#include <vector>

#include "devices/cuda/cublas_api.h"
#include "devices/cuda/cudnn_api.h"
#include "devices/opencl/api.h"

#if __has_include(<CL/cl.h>)
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#endif
#if __has_include(<nvrtc.h>) && __has_include(<cuda.h>)
#include <cuda.h>
#include <nvrtc.h>
#if __has_include(<cublasLt.h>)
#include <cublasLt.h>
#endif
#if __has_include(<cudnn_graph.h>)
#include <cudnn_graph.h>
#endif
#endif

namespace weft::test::gpu_api_test {
namespace {

// The size of a type and of what it points at, if that is a number.
template <class T>
std::pair<size_t, size_t> passed_as() {
  using Pointee = std::remove_cv_t<std::remove_pointer_t<T>>;
  if constexpr (std::is_pointer_v<T> && std::is_scalar_v<Pointee>) {
    return {sizeof(T), sizeof(Pointee)};  // NOLINT(bugprone-sizeof-expression)
  } else if constexpr (std::is_void_v<T>) {
    return {0, 0};
  } else {
    return {sizeof(T), std::is_pointer_v<T> ? 0 : -1};  // NOLINT(bugprone-sizeof-expression)
  }
}

template <class Result, class... Parameters>
std::vector<std::pair<size_t, size_t>> signature_of(Result (*)(Parameters...)) {
  return {passed_as<Result>(), passed_as<Parameters>()...};
}

#define EXPECT_FUNCTION(name, ...) \
  EXPECT_EQ(signature_of(std::add_pointer_t<__VA_ARGS__>{}), signature_of(decltype(&::name){})) << #name;
#define EXPECT_CONSTANT(name, official_name, value) EXPECT_EQ(name, static_cast<int64_t>(official_name));

TEST(GpuApis, OpenClIsDeclaredAsInItsHeader) {
#ifdef CL_VERSION_1_2
  using namespace opencl;
  WEFT_OPENCL_FUNCTIONS(EXPECT_FUNCTION)
  WEFT_OPENCL_CONSTANTS(EXPECT_CONSTANT)
#else
  GTEST_SKIP() << "OpenCL's headers are not installed";
#endif
}

TEST(GpuApis, CudaIsDeclaredAsInItsHeaders) {
#ifdef CUDA_VERSION
  using namespace cuda;
  WEFT_CUDA_FUNCTIONS(EXPECT_FUNCTION)
  WEFT_NVRTC_FUNCTIONS(EXPECT_FUNCTION)
  WEFT_CUDA_CONSTANTS(EXPECT_CONSTANT)
#else
  GTEST_SKIP() << "CUDA's headers are not installed";
#endif
}

TEST(GpuApis, CublasIsDeclaredAsInItsHeader) {
#ifdef CUBLAS_VER_MAJOR
  using namespace cuda;
  using namespace cuda::lt;
  WEFT_CUBLAS_FUNCTIONS(EXPECT_FUNCTION)
  WEFT_CUBLAS_CONSTANTS(EXPECT_CONSTANT)
  EXPECT_EQ(sizeof(Algorithm), sizeof(cublasLtMatmulAlgo_t));
  EXPECT_EQ(sizeof(Suggestion), sizeof(cublasLtMatmulHeuristicResult_t));
  EXPECT_EQ(offsetof(Suggestion, workspace_bytes), offsetof(cublasLtMatmulHeuristicResult_t, workspaceSize));
  EXPECT_EQ(offsetof(Suggestion, status), offsetof(cublasLtMatmulHeuristicResult_t, state));
#else
  GTEST_SKIP() << "cuBLASLt's header is not installed";
#endif
}

TEST(GpuApis, CudnnIsDeclaredAsInItsHeader) {
#ifdef CUDNN_GRAPH_MAJOR
  using namespace cuda;
  using namespace cuda::dnn;
  WEFT_CUDNN_FUNCTIONS(EXPECT_FUNCTION)
  WEFT_CUDNN_CONSTANTS(EXPECT_CONSTANT)
#else
  GTEST_SKIP() << "cuDNN's header is not installed";
#endif
}

}  // namespace
}  // namespace weft::test::gpu_api_test
