#include "core/dtype.h"

#include <algorithm>
#include <cmath>

namespace weft {
namespace {

static_assert(std::ranges::all_of(kDTypes, [](const DTypeInfo& row) { return &dtype_info(row.dtype) == &row; }),
              "each row must stand at its dtype's number");

// Whether `wide` has every value of `narrow`.
bool holds(const DTypeInfo& wide, const DTypeInfo& narrow) {
  return wide.digits >= narrow.digits && wide.max_exponent >= narrow.max_exponent &&
         (wide.encoding != Encoding::Unsigned || narrow.encoding == Encoding::Unsigned) &&
         (wide.encoding == Encoding::Complex || narrow.encoding != Encoding::Complex);
}

}  // namespace

// The narrowest of the higher category that holds both. Any float holds an integer, and any integer a bool.
DType promote(DType a, DType b) {
  if (category(a) < category(b)) return promote(b, a);
  if (a == b || (category(a) != category(b) && !is_float(b))) return a;
  const DTypeInfo* best = nullptr;
  for (const DTypeInfo& row : kDTypes) {
    const bool fits = category(row.dtype) == category(a) && holds(row, dtype_info(a)) && holds(row, dtype_info(b));
    if (fits && (best == nullptr || holds(*best, row))) best = &row;
  }
  return best->dtype;
}

int64_t largest_integer(DType dtype) {
  const int digits = dtype_info(dtype).digits;
  return is_float(dtype) ? int64_t{1} << digits : INT64_MAX >> (63 - digits);
}

double largest_finite(DType dtype) {
  return std::ldexp(1 - std::ldexp(1.0, -dtype_info(dtype).digits), dtype_info(dtype).max_exponent);
}

double smallest_normal(DType dtype) { return std::ldexp(1.0, 2 - dtype_info(dtype).max_exponent); }

std::string to_text(DType dtype) { return std::string(dtype_info(dtype).name); }

std::optional<DType> dtype_named(std::string_view name) {
  const auto* const row = std::ranges::find(kDTypes, name, &DTypeInfo::name);
  return row != kDTypes.end() ? std::optional(row->dtype) : std::nullopt;
}

}  // namespace weft
