#include "devices/cuda/compiler.h"

#include <memory>

#include "core/error.h"

namespace weft::cuda {
namespace {

constexpr size_t kMostLogBytes = 2000;
// As on the CPU, only an explicit multiply-add is fused.
constexpr const char* kNoContraction = "--fmad=false";

}  // namespace

void Compiler::expect(Status status, const char* call) const {
  if (status != 0) fail(ErrorKind::Value, call, " gave ", api_.nvrtcGetErrorString(status));
}

std::string Compiler::read_output(Handle program, Status (*get_size)(Handle, size_t*),
                                  Status (*get)(Handle, char*)) const {
  size_t bytes = 0;
  expect(get_size(program, &bytes), "reading NVRTC's output");
  std::string output(bytes, '\0');
  expect(get(program, output.data()), "reading NVRTC's output");
  return output;
}

Compiler::Compiler(int capability, const NvrtcApi& api)
    : api_(api), architecture_(text("--gpu-architecture=sm_", capability)) {
  int major = 0;
  int minor = 0;
  expect(api_.nvrtcVersion(&major, &minor), "nvrtcVersion");
  identity_ = text("NVRTC ", major, ".", minor, " ", architecture_, " ", kNoContraction);
}

std::string Compiler::compile(const std::string& source) const {
  Handle program = nullptr;
  expect(api_.nvrtcCreateProgram(&program, source.c_str(), "weft.cu", 0, nullptr, nullptr), "nvrtcCreateProgram");
  const std::unique_ptr<Handle, Status (*)(Handle*)> owner(&program, api_.nvrtcDestroyProgram);
  const char* const options[] = {architecture_.c_str(), kNoContraction, "--disable-warnings"};
  if (const Status status = api_.nvrtcCompileProgram(program, std::size(options), options); status != 0) {
    fail(ErrorKind::Unsupported, identity_, " could not compile a kernel (", api_.nvrtcGetErrorString(status),
         "): ", read_output(program, api_.nvrtcGetProgramLogSize, api_.nvrtcGetProgramLog).substr(0, kMostLogBytes));
  }
  return read_output(program, api_.nvrtcGetCUBINSize, api_.nvrtcGetCUBIN);
}

}  // namespace weft::cuda
