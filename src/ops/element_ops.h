#pragma once

#include <span>

#include "ops/builder/val.h"
#include "ops/traits.h"

namespace weft {

// Text in the portable subset that element_ops.cpp describes, from which GPU kernels are generated.
struct PortableSource {
  std::string_view on_floats;
  std::string_view on_integers;
};

// A function's partial derivatives, where its result is y. A bool slope passes the gradient or stops it, and
// kNan is one that is not known.
using Slopes = std::vector<ops::Operand> (*)(ops::Val a, ops::Val b, ops::Val c, ops::Val y);

struct ElementEntry {
  ElementOp op;
  std::string_view aten_names;  // of the ops that are just this function, with spaces between
  ops::Traits traits;
  PortableSource expression;  // in a, b and c
  Slopes slopes;              // null if it gives no floats
};

std::span<const ElementEntry> element_entries();

// The definitions of the functions that those expressions may call.
PortableSource element_helpers();

// Whether it may call zero_divisor() or broken_rule() on integers.
bool may_raise(const ElementOp& op);

// What zero_divisor() reports.
[[noreturn]] void fail_zero_divisor();

}  // namespace weft
