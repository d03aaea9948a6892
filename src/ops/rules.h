// Conditions on a tensor's values, which can be checked only as a plan runs.
#pragma once

#include <cstdint>

namespace weft {

// Stored programs hold these numbers, so a new rule goes at the end.
enum class Rule : uint8_t {
  Probability,
  Weights,
  NotNegative,
  Finite,
  Offsets,
  Total,
  EnoughSource,
  Factorised,
  Lengths,
  BoxImages,
};

// Raises the error for the rule with this number.
[[noreturn]] void fail_rule(int64_t rule);

}  // namespace weft
