#include "ops/rules.h"

#include <array>

#include "core/error.h"

namespace weft {

void fail_rule(int64_t rule) {
  static constexpr std::array kMessages{
      "got a probability that is NaN or out of range, expected all to be between 0 and 1",
      "got weights that are negative, not finite or all zero, expected a distribution",
      "got a value that is negative or NaN, expected all to be 0 or more",
      "got an infinity or NaN, expected finite values",
      "got offsets that do not rise from 0, or that pass the end of the input",
      "got counts whose sum is not the size that they must cover",
      "got a mask that selects more elements than the source has",
      "got a matrix that is singular, not positive-definite or not finite, expected one that can be factorised",
      "got lengths that are negative or that pass the end of their tensor",
      "got a box whose first number is no image of the batch",
  };
  fail(rule == static_cast<int64_t>(Rule::Factorised) ? ErrorKind::Singular : ErrorKind::Value,
       rule >= 0 && rule < std::ssize(kMessages) ? kMessages[rule] : "got a value that it refuses");
}

}  // namespace weft
