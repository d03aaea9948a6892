// Number inputs, and the arithmetic on them alone, never reach the device's memory. They become kernel arguments, which
// saves a launch for each, and keeps their float64 on devices that have none.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "passes/step.h"

namespace weft::gpu {

struct HostValue {
  std::vector<Instruction> body;  // loads of Number inputs, constants, maps and casts; the last is the value

  static HostValue constant(Scalar value, DType dtype);

  DType dtype() const { return body.back().dtype; }
  std::vector<BufferId> inputs() const;
  // The bits of the value in `compute`.
  int64_t evaluate(DType compute, std::span<void* const> buffers) const;
};

class HostValues {
 public:
  // Takes the stores of such values out of the steps, and drops the steps that have no others.
  HostValues(const Problem& problem, const Buffers& buffers, std::vector<Step>& steps);

  // Null if the buffer is the device's.
  const HostValue* find(BufferId buffer) const;
  // One for each instruction.
  std::vector<std::optional<HostValue>> in(const Loop& loop) const;

 private:
  std::map<BufferId, HostValue> buffers_;
};

}  // namespace weft::gpu
