#pragma once

#include <algorithm>
#include <string_view>

namespace weft::shim {

// Whether `name` is one of the words in `names`.
inline bool is_listed(std::string_view names, std::string_view name) {
  while (!names.empty()) {
    const std::string_view first = names.substr(0, names.find(' '));
    if (first == name) return true;
    names.remove_prefix(std::min(first.size() + 1, names.size()));
  }
  return false;
}

}  // namespace weft::shim
