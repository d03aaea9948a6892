#include "core/error.h"

#include <array>
#include <charconv>

namespace weft {

std::string to_text(const std::vector<int64_t>& values) {
  std::string joined = "[";
  for (size_t i = 0; i < values.size(); ++i) joined += text(i == 0 ? "" : ", ", values[i]);
  return joined + "]";
}

std::string to_text(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

}  // namespace weft
