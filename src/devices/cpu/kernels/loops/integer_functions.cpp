// Element-wise functions on integers of each width, as loops that the compiler vectorises. Each gives what its plain
// loop gives on int64, wrapped to that width.
#include <algorithm>

#include "core/element.h"
#include "devices/cpu/kernels/loops/functions.h"
#include "ops/reference.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace integer_functions {

// Arithmetic in it wraps, and is not promoted to a signed int.
template <class T>
using Unsigned = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

#define WEFT_INTEGER_FUNCTION(function, arity, expression)                \
  if (name == (function)) {                                               \
    return [](void* out, const void* const* in, int64_t count) HWY_ATTR { \
      const auto* const as = static_cast<const T*>(in[0]);                \
      const auto* const bs = static_cast<const T*>(in[(arity) / 2]);      \
      const auto* const cs = static_cast<const T*>(in[(arity)-1]);        \
      WEFT_INDEPENDENT for (int64_t i = 0; i < count; ++i) {              \
        [[maybe_unused]] const T a = as[i], b = bs[i], c = cs[i];         \
        static_cast<T*>(out)[i] = static_cast<T>(expression);             \
      }                                                                   \
    };                                                                    \
  }

// A bad rule is looked for first, and its plain loop then raises the error.
void require_all(void* out, const void* const* in, int64_t count) {
  const auto* const holds = static_cast<const int64_t*>(in[0]);
  int64_t broken = 0;
  for (int64_t i = 0; i < count; ++i) broken += holds[i] == 0 ? 1 : 0;
  if (broken != 0) element_op("require").i64(out, in, count);
  std::fill_n(static_cast<int64_t*>(out), count, 1);
}

template <class T>
ElementOp::Loop find(std::string_view name) {
  using U = Unsigned<T>;
  constexpr U kBits = 8 * sizeof(T);
  // clang-format off
  WEFT_INTEGER_FUNCTION("add", 2, U(a) + U(b))
  WEFT_INTEGER_FUNCTION("sub", 2, U(a) - U(b))
  WEFT_INTEGER_FUNCTION("mul", 2, U(a) * U(b))
  WEFT_INTEGER_FUNCTION("fma", 3, U(a) * U(b) + U(c))
  WEFT_INTEGER_FUNCTION("neg", 1, 0 - U(a))
  WEFT_INTEGER_FUNCTION("abs", 1, a >= T{1} ? U(a) : 0 - U(a))
  WEFT_INTEGER_FUNCTION("sign", 1, std::clamp<T>(a, std::is_signed_v<T> ? -1 : 0, 1))
  WEFT_INTEGER_FUNCTION("maximum", 2, a > b ? a : b)
  WEFT_INTEGER_FUNCTION("minimum", 2, a < b ? a : b)
  WEFT_INTEGER_FUNCTION("where", 3, a != 0 ? b : c)
  WEFT_INTEGER_FUNCTION("eq", 2, a == b)
  WEFT_INTEGER_FUNCTION("ne", 2, a != b)
  WEFT_INTEGER_FUNCTION("lt", 2, a < b)
  WEFT_INTEGER_FUNCTION("le", 2, a <= b)
  WEFT_INTEGER_FUNCTION("gt", 2, a > b)
  WEFT_INTEGER_FUNCTION("ge", 2, a >= b)
  WEFT_INTEGER_FUNCTION("logical_and", 2, U(a != 0) & U(b != 0))
  WEFT_INTEGER_FUNCTION("logical_or", 2, (a | b) != 0)
  WEFT_INTEGER_FUNCTION("logical_xor", 2, (a != 0) != (b != 0))
  WEFT_INTEGER_FUNCTION("logical_not", 1, a == 0)
  WEFT_INTEGER_FUNCTION("bitwise_and", 2, a & b)
  WEFT_INTEGER_FUNCTION("bitwise_or", 2, a | b)
  WEFT_INTEGER_FUNCTION("bitwise_xor", 2, a ^ b)
  WEFT_INTEGER_FUNCTION("shift_left", 2, (U(a) << (U(b) & (kBits - 1))) & (0 - U(U(b) < kBits)))
  WEFT_INTEGER_FUNCTION("shift_right", 2, a >> std::min<U>(U(b), 8 * sizeof(U) - 1))
  // clang-format on
  return name == "require" && sizeof(T) == 8 ? require_all : nullptr;
}

#undef WEFT_INTEGER_FUNCTION

}  // namespace integer_functions

ElementOp::Loop find_integer_function(std::string_view name, DType tile) {
  return visit_dtype(tile, [&]<class T>(T) -> ElementOp::Loop {
    if constexpr (std::is_integral_v<T>) return integer_functions::find<T>(name);
    return nullptr;
  });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
