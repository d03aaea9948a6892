// What a front end may ask about the op table. Names are ATen's, with the overload unless it is the default.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace weft {

bool has_op(std::string_view name);
// Whether the op only stores, views or copies, and so accepts complex tensors.
bool op_takes_complex(std::string_view name);
// Sorted.
std::vector<std::string> op_names();

}  // namespace weft
