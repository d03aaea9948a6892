// What one kernel is called with: its buffers, and a structure of numbers.
#pragma once

#include "devices/gpu/codegen/fill.h"
#include "devices/gpu/codegen/prelude.h"
#include "devices/gpu/launch.h"

namespace weft::gpu {

// Each method that takes a number gives the name that the kernel has for it.
class Arguments {
 public:
  // The place among the parameters, which are named b0, b1 and so on.
  size_t buffer(BufferId id);
  // An i64 that is found for each run.
  std::string word(Word word);
  // An i64.
  std::string constant(int64_t bits);
  // An index, or the part of its Divisor that is passed in its place.
  std::string size(int64_t value, int64_t Divisor::*part = nullptr);
  // The op's number. The kernel then has the parameter `fault`.
  std::string fault_origin();

  struct Declarations {
    std::string structure;
    std::string parameters;
    std::string statements;  // that name the constants and sizes
  };
  // Sets all that the launch says about arguments. Raises Unsupported if they need more than `room_bytes`.
  Declarations pass(Launch& launch, bool wide_indices, int64_t room_bytes) const;

 private:
  struct Size {
    int64_t value;
    int64_t Divisor::*part;
  };

  std::vector<BufferId> buffers_;
  std::vector<Word> words_;
  Dims constants_;
  std::vector<Size> sizes_;
  std::string fault_origin_;
};

}  // namespace weft::gpu
