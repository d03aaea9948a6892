#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace weft {

// The names in a setting that has commas between them, in lower case and without the spaces around them.
std::vector<std::string> listed_names(std::string_view list);

}  // namespace weft
