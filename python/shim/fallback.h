// What happens when PyTorch's CPU runs an op because Weft cannot.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>

namespace weft::shim {

// As Python prints it, such as "aten.add_.Tensor".
std::string display_name(const c10::OperatorHandle& op);
// Whether the op writes that argument.
bool is_written(const c10::Argument& argument);
inline bool is_view_result(const c10::Argument& result) {
  return result.alias_info() != nullptr && !is_written(result);
}

// Counts a fall-back and warns of an op's first, or raises under WEFT_FALLBACK=error.
void announce_fallback(const std::string& op, const std::string& reason);

// Runs the op on copies, and brings back its results and what it wrote.
void fall_back(const c10::OperatorHandle& op, c10::Stack& stack, const std::string& reason);

}  // namespace weft::shim
