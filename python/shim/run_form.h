// Runs one call of a table op on the engine.
#pragma once

#include <span>

#include "forms.h"
#include "signature.h"

namespace weft::shim {

// Why a call did not run, or nothing if it did.
using Refusal = std::optional<std::string>;

inline std::span<c10::IValue> arguments_of(const Form& form, c10::Stack& stack) {
  return std::span(stack).last(form.argument_count);
}

// One for each of the table op's results. Those that went to a target, or are None, are undefined.
using FreshResults = c10::SmallVector<at::Tensor, 3>;

Refusal run_form(const Form& form, std::span<const c10::IValue> arguments, FreshResults& results);
// Puts what the op returns in its arguments' place, unless it refuses.
Refusal run_form(const Form& form, c10::Stack& stack);

}  // namespace weft::shim
