// How a reduction's running accumulators start and combine. Vector code adds tiles to them; threads merge theirs at the
// end.
#pragma once

#include <limits>
#include <type_traits>

#include "core/element.h"
#include "graph/primitives.h"

namespace weft::cpu {

template <class T>
using AccumulatorOf = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

template <class Accumulator>
constexpr Accumulator identity_of(prim::Reduction kind) {
  using Limits = std::numeric_limits<Accumulator>;
  if (kind == prim::Reduction::Max) return Limits::has_infinity ? -Limits::infinity() : Limits::min();
  if (kind == prim::Reduction::Min) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  return kind == prim::Reduction::Product ? 1 : 0;
}

template <class Accumulator>
[[gnu::always_inline]] inline Accumulator combined(prim::Reduction kind, Accumulator a, Accumulator b) {
  const bool is_nan = b != b;  // NOLINT(misc-redundant-expression)
  switch (kind) {
    case prim::Reduction::Max:
      return a < b || is_nan ? b : a;
    case prim::Reduction::Min:
      return b < a || is_nan ? b : a;
    case prim::Reduction::Product:
      return static_cast<Accumulator>(static_cast<Wrapping<Accumulator>>(a) * static_cast<Wrapping<Accumulator>>(b));
    default:
      return static_cast<Accumulator>(static_cast<Wrapping<Accumulator>>(a) + static_cast<Wrapping<Accumulator>>(b));
  }
}

// Sums of deviations from a shift near the mean, which keeps the variance free of cancellation.
struct Moments {
  double count;
  double shift;
  double deviations;
  double squares;

  [[gnu::always_inline]] static Moments read(const double* at, int64_t plane) {
    return {at[0], at[plane], at[2 * plane], at[3 * plane]};
  }

  [[gnu::always_inline]] void add_to(double* at, int64_t plane) const {
    const Moments total = read(at, plane);
    const double common = total.count == 0 ? shift : total.shift;
    const double gap = shift - common;
    at[0] = total.count + count;
    at[plane] = common;
    at[2 * plane] = total.deviations + (deviations + count * gap);
    at[3 * plane] = total.squares + (squares + gap * (2 * deviations + count * gap));
  }

  double mean() const { return shift + deviations / count; }
  double squared_deviations() const {
    const double sum = squares - deviations * deviations / count;
    return sum < 0 ? 0 : sum;
  }
};

}  // namespace weft::cpu
