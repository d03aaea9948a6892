// What PyTorch's CPU refuses and allows when a tensor that is written shares memory, beyond the rule for most ops that
// Signature applies.
#pragma once

#include <span>

#include "forms.h"

namespace weft::shim {

// Raises if an `out=` tensor overlaps another, or if a target overlaps an operand that the op must read apart from it.
void refuse_overlaps(const Form& form, std::span<const c10::IValue> arguments);

// Whether two of its elements may be one, as in an expanded tensor or in windows that overlap.
bool may_overlap_itself(const at::Tensor& tensor);

// Runs an op that writes chosen elements of such a tensor. A plan would also write back the others, and so could undo
// the write to an element that is chosen only under one of its indices.
void write_chosen_elements(const Form& form, std::span<const c10::IValue> arguments);

}  // namespace weft::shim
