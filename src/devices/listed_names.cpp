#include "devices/listed_names.h"

#include <algorithm>
#include <cctype>

namespace weft {

std::vector<std::string> listed_names(std::string_view list) {
  const auto trimmed = [](std::string_view words) {
    words.remove_prefix(std::min(words.find_first_not_of(" \t"), words.size()));
    return words.substr(0, words.find_last_not_of(" \t") + 1);
  };
  std::vector<std::string> names;
  for (list = trimmed(list); !list.empty();) {
    const size_t end = std::min(list.find(','), list.size());
    for (char& letter : names.emplace_back(trimmed(list.substr(0, end)))) {
      letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    }
    list.remove_prefix(std::min(end + 1, list.size()));
  }
  return names;
}

}  // namespace weft
