// A quicker way into run_form() for the usual C++ signatures of element-wise ops. Boxing a tensor counts a reference to
// it, which takes Python's lock, and that is much of what a small op costs.
#pragma once

#include <torch/library.h>

#include "forms.h"

namespace weft::shim {

// Nothing if the op has another signature.
std::optional<torch::CppFunction> unboxed_kernel(const c10::OperatorHandle& op, const Form& form);

}  // namespace weft::shim
