// NVRTC, which needs no GPU and no driver.
#pragma once

#include <string>
#include <string_view>

namespace weft::cuda {

class Compiler {
 public:
  // For a compute capability, such as 90. Raises Unsupported if NVRTC cannot be loaded.
  explicit Compiler(int capability);

  // NVRTC's version and options.
  const std::string& identity() const { return identity_; }
  // Gives a cubin.
  std::string compile(const std::string& source) const;

 private:
  std::string architecture_;
  std::string identity_;
};

}  // namespace weft::cuda
