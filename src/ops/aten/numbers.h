// Checks of the numbers that ops take. Each returns its number, and raises if that is known to be out of range.
#pragma once

#include "ops/call.h"

namespace weft::ops {

inline Val expect_held(Val number, DType dtype) {
  fill_value(number, dtype);
  return number;
}

// A bound of a clamp, which may be absent. An integer's may lie beyond its range on the side where it has no effect.
inline Val expect_bound(Val bound, DType dtype, bool is_lower) {
  const std::optional<Scalar> value = bound && bound.is_wrapped() ? constant_of(bound) : std::nullopt;
  if (!value) return bound;
  if (is_integer(dtype) && (is_lower ? value->to_double() <= 0 : value->to_double() >= 0)) {
    return expect_held(bound, DType::I64);
  }
  check(dtype != DType::U8 || is_lower, "got the maximum ", *value, ", expected one that ", dtype, " holds");
  return expect_held(bound, dtype);
}

}  // namespace weft::ops
