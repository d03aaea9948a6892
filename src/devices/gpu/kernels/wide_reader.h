// Reads an operand in vectors of 16 bytes, for the kernels whose time is that of reading it once.
#pragma once

#include <functional>

#include "devices/gpu/codegen/writer.h"

namespace weft::gpu {

class WideReader {
 public:
  // The elements in a vector.
  static constexpr int64_t width(DType dtype) { return 16 / size_of(dtype); }
  // Whether the axis is made of whole vectors, and all of them are aligned if the first is.
  static bool fits(const StepCode& step, const Operand& operand, size_t axis);

  WideReader(Writer& w, const Operand& operand);

  // Declares `u32 name[count][4]` and fills it. `offset` gives where the vector with this number starts, in elements.
  void load(Name name, int64_t count, const std::function<std::string(Name number)>& offset) const;
  // Of a vector of floats of at most 32 bits, as a float.
  static std::string element(DType dtype, Name vector, Name index);

 private:
  Writer& w_;
  std::string elements_;
};

}  // namespace weft::gpu
