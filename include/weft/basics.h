// What the engine and its public API share.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace weft {

using Dims = std::vector<int64_t>;

enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64, C64, C128 };

enum class ErrorKind : uint8_t {
  Value,        // a bad shape, dtype or attribute
  Index,        // an index or axis out of range
  Memory,       // a size that overflows or cannot be allocated
  Unsupported,  // valid in PyTorch, but Weft cannot run it
  Singular,     // a matrix that cannot be factorised
};

// Visible even under -fvisibility=hidden, or on macOS a handler outside the library would take it for another type.
class [[gnu::visibility("default")]] Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, int node = -1)
      : std::runtime_error(message), kind_(kind), node_(node) {}

  ErrorKind kind() const { return kind_; }
  // The graph node at fault, or -1.
  int node() const { return node_; }

 private:
  ErrorKind kind_;
  int node_;
};

}  // namespace weft
