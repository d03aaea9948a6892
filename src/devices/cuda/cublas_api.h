// The part of cuBLASLt that Weft calls, declared as in api.h.
#pragma once

#include <array>

#include "devices/cuda/api.h"

namespace weft::cuda::lt {

struct Algorithm {
  std::array<uint64_t, 8> data;
};

struct Suggestion {
  Algorithm algorithm;
  size_t workspace_bytes;
  Status status;
  float waves;
  std::array<int, 4> reserved;
};

// clang-format off
#define WEFT_CUBLAS_FUNCTIONS(X) \
  X(cublasLtCreate, Status(Handle*)) \
  X(cublasLtGetStatusName, const char*(Status)) \
  X(cublasLtMatmulDescCreate, Status(Handle*, int, int)) \
  X(cublasLtMatmulDescSetAttribute, Status(Handle, int, const void*, size_t)) \
  X(cublasLtMatmulDescDestroy, Status(Handle)) \
  X(cublasLtMatrixLayoutCreate, Status(Handle*, int, uint64_t, uint64_t, int64_t)) \
  X(cublasLtMatrixLayoutSetAttribute, Status(Handle, int, const void*, size_t)) \
  X(cublasLtMatrixLayoutDestroy, Status(Handle)) \
  X(cublasLtMatmulPreferenceCreate, Status(Handle*)) \
  X(cublasLtMatmulPreferenceSetAttribute, Status(Handle, int, const void*, size_t)) \
  X(cublasLtMatmulPreferenceDestroy, Status(Handle)) \
  X(cublasLtMatmulAlgoGetHeuristic, \
    Status(Handle, Handle, Handle, Handle, Handle, Handle, Handle, int, lt::Suggestion*, int*)) \
  X(cublasLtMatmul, \
    Status(Handle, Handle, const void*, const void*, Handle, const void*, Handle, const void*, const void*, Handle, \
           void*, Handle, const lt::Algorithm*, void*, size_t, Handle))

#define WEFT_CUBLAS_CONSTANTS(X) \
  X(kAllocationFailed, CUBLAS_STATUS_ALLOC_FAILED, 3) \
  X(kInvalidValue, CUBLAS_STATUS_INVALID_VALUE, 7) \
  X(kWrongArchitecture, CUBLAS_STATUS_ARCH_MISMATCH, 8) \
  X(kNotSupported, CUBLAS_STATUS_NOT_SUPPORTED, 15) \
  X(kFloat32, CUDA_R_32F, 0) \
  X(kFloat64, CUDA_R_64F, 1) \
  X(kFloat16, CUDA_R_16F, 2) \
  X(kBFloat16, CUDA_R_16BF, 14) \
  X(kCompute32, CUBLAS_COMPUTE_32F, 68) \
  X(kCompute64, CUBLAS_COMPUTE_64F, 70) \
  X(kComputeTf32, CUBLAS_COMPUTE_32F_FAST_TF32, 77) \
  X(kAsItLies, CUBLAS_OP_N, 0) \
  X(kTransposed, CUBLAS_OP_T, 1) \
  X(kTransposeA, CUBLASLT_MATMUL_DESC_TRANSA, 3) \
  X(kTransposeB, CUBLASLT_MATMUL_DESC_TRANSB, 4) \
  X(kEpilogue, CUBLASLT_MATMUL_DESC_EPILOGUE, 7) \
  X(kBiasPointer, CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8) \
  X(kPlain, CUBLASLT_EPILOGUE_DEFAULT, 1) \
  X(kRelu, CUBLASLT_EPILOGUE_RELU, 2) \
  X(kBias, CUBLASLT_EPILOGUE_BIAS, 4) \
  X(kBiasRelu, CUBLASLT_EPILOGUE_RELU_BIAS, 6) \
  X(kGelu, CUBLASLT_EPILOGUE_GELU, 32) \
  X(kBiasGelu, CUBLASLT_EPILOGUE_GELU_BIAS, 36) \
  X(kBatchCount, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5) \
  X(kBatchStride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6) \
  X(kMostWorkspace, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1) \
  X(kReductionSchemes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3) \
  X(kAlignmentOfA, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5) \
  X(kAlignmentOfB, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6) \
  X(kAlignmentOfC, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7) \
  X(kAlignmentOfD, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8) \
  X(kReduceInComputeType, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2)
// clang-format on

WEFT_CUBLAS_CONSTANTS(WEFT_CUDA_DECLARE_CONSTANT)

struct Api {
  WEFT_CUBLAS_FUNCTIONS(WEFT_CUDA_DECLARE_FUNCTION)
};

const Api& installed();

}  // namespace weft::cuda::lt
