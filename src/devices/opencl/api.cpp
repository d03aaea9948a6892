#include "devices/opencl/api.h"

#include "core/error.h"
#include "core/platform.h"

namespace weft::opencl {

const Api& api() {
  static const Api loaded = [] {
#ifdef __APPLE__
    constexpr const char* kNames[] = {"/System/Library/Frameworks/OpenCL.framework/OpenCL"};
#else
    constexpr const char* kNames[] = {"libOpenCL.so.1", "libOpenCL.so"};
#endif
    const platform::Library library(kNames);
    Api functions;
#define WEFT_BIND(name, ...) library.bind(functions.name, #name);
    WEFT_OPENCL_FUNCTIONS(WEFT_BIND)
#undef WEFT_BIND
    return functions;
  }();
  return loaded;
}

void expect_success(Status status, const char* call) {
  if (status == 0) return;
  if (status == kAllocationFailure || status == kOutOfResources || status == kOutOfHostMemory) {
    fail(ErrorKind::Memory, "out of memory or other resources: ", call, " gave the OpenCL error ", status);
  }
  fail(ErrorKind::Value, call, " gave the OpenCL error ", status);
}

}  // namespace weft::opencl
