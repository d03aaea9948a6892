// The part of OpenCL 1.2 that Weft calls, declared here so that building needs no headers. A test holds these lists to
// Khronos's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

namespace weft::opencl {

using Handle = void*;
using Status = int32_t;

// clang-format off
#define WEFT_OPENCL_FUNCTIONS(X) \
  X(clGetPlatformIDs, Status(uint32_t, Handle*, uint32_t*)) \
  X(clGetPlatformInfo, Status(Handle, uint32_t, size_t, void*, size_t*)) \
  X(clGetDeviceIDs, Status(Handle, uint64_t, uint32_t, Handle*, uint32_t*)) \
  X(clGetDeviceInfo, Status(Handle, uint32_t, size_t, void*, size_t*)) \
  X(clCreateContext, Handle(const intptr_t*, uint32_t, const Handle*, void*, void*, Status*)) \
  X(clReleaseContext, Status(Handle)) \
  X(clCreateCommandQueue, Handle(Handle, Handle, uint64_t, Status*)) \
  X(clReleaseCommandQueue, Status(Handle)) \
  X(clCreateBuffer, Handle(Handle, uint64_t, size_t, void*, Status*)) \
  X(clReleaseMemObject, Status(Handle)) \
  X(clCreateProgramWithSource, Handle(Handle, uint32_t, const char**, const size_t*, Status*)) \
  X(clCreateProgramWithBinary, Handle(Handle, uint32_t, const Handle*, const size_t*, const char**, Status*, Status*)) \
  X(clBuildProgram, Status(Handle, uint32_t, const Handle*, const char*, void*, void*)) \
  X(clGetProgramInfo, Status(Handle, uint32_t, size_t, void*, size_t*)) \
  X(clGetProgramBuildInfo, Status(Handle, Handle, uint32_t, size_t, void*, size_t*)) \
  X(clReleaseProgram, Status(Handle)) \
  X(clCreateKernel, Handle(Handle, const char*, Status*)) \
  X(clGetKernelWorkGroupInfo, Status(Handle, Handle, uint32_t, size_t, void*, size_t*)) \
  X(clSetKernelArg, Status(Handle, uint32_t, size_t, const void*)) \
  X(clReleaseKernel, Status(Handle)) \
  X(clEnqueueNDRangeKernel, \
    Status(Handle, Handle, uint32_t, const size_t*, const size_t*, const size_t*, uint32_t, const Handle*, Handle*)) \
  X(clEnqueueWriteBuffer, \
    Status(Handle, Handle, uint32_t, size_t, size_t, const void*, uint32_t, const Handle*, Handle*)) \
  X(clEnqueueReadBuffer, Status(Handle, Handle, uint32_t, size_t, size_t, void*, uint32_t, const Handle*, Handle*)) \
  X(clGetEventInfo, Status(Handle, uint32_t, size_t, void*, size_t*)) \
  X(clReleaseEvent, Status(Handle)) \
  X(clFlush, Status(Handle)) \
  X(clFinish, Status(Handle))

#define WEFT_OPENCL_CONSTANTS(X) \
  X(kAllocationFailure, CL_MEM_OBJECT_ALLOCATION_FAILURE, -4) \
  X(kOutOfResources, CL_OUT_OF_RESOURCES, -5) \
  X(kOutOfHostMemory, CL_OUT_OF_HOST_MEMORY, -6) \
  X(kComplete, CL_COMPLETE, 0) \
  X(kPlatformVersion, CL_PLATFORM_VERSION, 0x0901) \
  X(kPlatformName, CL_PLATFORM_NAME, 0x0902) \
  X(kCpuType, CL_DEVICE_TYPE_CPU, 1 << 1) \
  X(kGpuType, CL_DEVICE_TYPE_GPU, 1 << 2) \
  X(kAllTypes, CL_DEVICE_TYPE_ALL, 0xFFFFFFFF) \
  X(kDeviceType, CL_DEVICE_TYPE, 0x1000) \
  X(kComputeUnits, CL_DEVICE_MAX_COMPUTE_UNITS, 0x1002) \
  X(kMostGroupThreads, CL_DEVICE_MAX_WORK_GROUP_SIZE, 0x1004) \
  X(kMostAxisThreads, CL_DEVICE_MAX_WORK_ITEM_SIZES, 0x1005) \
  X(kLargestBuffer, CL_DEVICE_MAX_MEM_ALLOC_SIZE, 0x1010) \
  X(kArgumentBytes, CL_DEVICE_MAX_PARAMETER_SIZE, 0x1017) \
  X(kFloat32Features, CL_DEVICE_SINGLE_FP_CONFIG, 0x101B) \
  X(kMemoryBytes, CL_DEVICE_GLOBAL_MEM_SIZE, 0x101F) \
  X(kLocalBytes, CL_DEVICE_LOCAL_MEM_SIZE, 0x1023) \
  X(kIsLittleEndian, CL_DEVICE_ENDIAN_LITTLE, 0x1026) \
  X(kHasCompiler, CL_DEVICE_COMPILER_AVAILABLE, 0x1028) \
  X(kDeviceName, CL_DEVICE_NAME, 0x102B) \
  X(kDriverVersion, CL_DRIVER_VERSION, 0x102D) \
  X(kProfile, CL_DEVICE_PROFILE, 0x102E) \
  X(kDeviceVersion, CL_DEVICE_VERSION, 0x102F) \
  X(kExtensions, CL_DEVICE_EXTENSIONS, 0x1030) \
  X(kRoundsDivision, CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, 1 << 7) \
  X(kContextPlatform, CL_CONTEXT_PLATFORM, 0x1084) \
  X(kReadWrite, CL_MEM_READ_WRITE, 1 << 0) \
  X(kBinarySizes, CL_PROGRAM_BINARY_SIZES, 0x1165) \
  X(kBinaries, CL_PROGRAM_BINARIES, 0x1166) \
  X(kBuildLog, CL_PROGRAM_BUILD_LOG, 0x1183) \
  X(kKernelGroupThreads, CL_KERNEL_WORK_GROUP_SIZE, 0x11B0) \
  X(kEventStatus, CL_EVENT_COMMAND_EXECUTION_STATUS, 0x11D3)
// clang-format on

#define WEFT_DECLARE_CONSTANT(name, official_name, value) inline constexpr int64_t name = value;
WEFT_OPENCL_CONSTANTS(WEFT_DECLARE_CONSTANT)
#undef WEFT_DECLARE_CONSTANT

struct Api {
#define WEFT_DECLARE_FUNCTION(name, ...) std::add_pointer_t<__VA_ARGS__> name = nullptr;
  WEFT_OPENCL_FUNCTIONS(WEFT_DECLARE_FUNCTION)
#undef WEFT_DECLARE_FUNCTION
};

// Loads the library on the first call. Raises Unsupported if there is none.
const Api& api();

// Raises unless the call succeeded.
void expect_success(Status status, const char* call);

// Reads a property that is text, given a call that takes (capacity, where to write it, where to write its size).
template <class Query>
std::string query_text(const Query& query, const char* call) {
  size_t bytes = 0;
  expect_success(query(0, nullptr, &bytes), call);
  std::string words(bytes + 1, '\0');
  expect_success(query(bytes, words.data(), nullptr), call);
  words.resize(words.find('\0'));
  return words;
}

}  // namespace weft::opencl
