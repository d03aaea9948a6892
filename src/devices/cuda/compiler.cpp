#include "devices/cuda/compiler.h"

#include <memory>

#include "core/error.h"
#include "devices/cuda/api.h"

namespace weft::cuda {
namespace {

constexpr size_t kMostLogBytes = 2000;
// As on the CPU, only an explicit multiply-add is fused.
constexpr const char* kNoContraction = "--fmad=false";

void expect_nvrtc(Status status, const char* call) {
  if (status != 0) fail(ErrorKind::Value, call, " gave ", installed_nvrtc().nvrtcGetErrorString(status));
}

std::string read_output(Handle program, Status (*get_size)(Handle, size_t*), Status (*get)(Handle, char*)) {
  size_t bytes = 0;
  expect_nvrtc(get_size(program, &bytes), "reading NVRTC's output");
  std::string output(bytes, '\0');
  expect_nvrtc(get(program, output.data()), "reading NVRTC's output");
  return output;
}

}  // namespace

Compiler::Compiler(int capability) : architecture_(text("--gpu-architecture=sm_", capability)) {
  int major = 0;
  int minor = 0;
  expect_nvrtc(installed_nvrtc().nvrtcVersion(&major, &minor), "nvrtcVersion");
  identity_ = text("NVRTC ", major, ".", minor, " ", architecture_, " ", kNoContraction);
}

std::string Compiler::compile(const std::string& source) const {
  const NvrtcApi& api = installed_nvrtc();
  Handle program = nullptr;
  expect_nvrtc(api.nvrtcCreateProgram(&program, source.c_str(), "weft.cu", 0, nullptr, nullptr), "nvrtcCreateProgram");
  const std::unique_ptr<Handle, Status (*)(Handle*)> owner(&program, api.nvrtcDestroyProgram);
  const char* const options[] = {architecture_.c_str(), kNoContraction, "--disable-warnings"};
  if (const Status status = api.nvrtcCompileProgram(program, std::size(options), options); status != 0) {
    fail(ErrorKind::Unsupported, identity_, " could not compile a kernel (", api.nvrtcGetErrorString(status),
         "): ", read_output(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).substr(0, kMostLogBytes));
  }
  return read_output(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN);
}

}  // namespace weft::cuda
