// NVRTC, which needs no GPU and no driver.
#pragma once

#include <string>

#include "devices/cuda/api.h"

namespace weft::cuda {

class Compiler {
 public:
  // For a compute capability, such as 90. Raises Unsupported if NVRTC cannot be loaded.
  explicit Compiler(int capability, const NvrtcApi& api = installed_nvrtc());

  // NVRTC's version and options.
  const std::string& identity() const { return identity_; }
  // Gives a cubin.
  std::string compile(const std::string& source) const;

 private:
  void expect(Status status, const char* call) const;
  std::string read_output(Handle program, Status (*get_size)(Handle, size_t*), Status (*get)(Handle, char*)) const;

  const NvrtcApi& api_;
  std::string architecture_;
  std::string identity_;
};

}  // namespace weft::cuda
