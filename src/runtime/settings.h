#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "passes/pass_control.h"

namespace weft {

// An environment variable's value, or nothing.
std::string_view setting(const char* variable);

// The same in lower case, and without spaces around it.
std::string word_setting(const char* variable);

// The words of a list with commas between.
std::vector<std::string> listed_names(std::string_view list);

// What WEFT_DISABLE and WEFT_WINOGRAD switch off now. Raises for a name that is none.
Optimisations disabled_optimisations();

// In bytes. Raises unless the variable is unset, empty or a whole number of megabytes.
int64_t megabytes_setting(const char* variable, int64_t default_megabytes);

}  // namespace weft
