// Filling, converting and writing tiles.
#include "devices/cpu/kernels/loops/functions.h"

#include <algorithm>
#include <utility>

#include "core/element.h"
#include "core/random.h"
#include "devices/cpu/kernels/simd/blocks.h"
#include "devices/cpu/kernels/simd/short_floats.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

// Calls visitor(T{}) with the C++ type of a tile.
template <class Visitor>
auto visit_tile_type(DType tile, const Visitor& visitor) {
  return visit_dtype(tile,
                     [&]<class T>(T) { return visitor(std::conditional_t<std::is_arithmetic_v<T>, T, float>{}); });
}

template <class Lane, class Element, class Result>
void convert_tile(void* out, const void* const* in, int64_t count) {
  const auto* from = static_cast<const Lane*>(in[0]);
  auto* to = static_cast<Result*>(out);
  int64_t done = 0;
  if constexpr (std::is_same_v<Lane, float> && kHasVectorForm<Element>) {
    for (; done + kLanes<float> <= count; done += kLanes<float>)
      store(rounded_to<Element>(load(from + done)), to + done);
  }
  WEFT_INDEPENDENT for (int64_t i = done; i < count; ++i) to[i] = convert<Result>(convert<Element>(from[i]));
}

ElementOp::Loop find_conversion(DType from, DType dtype, DType to) {
  return visit_tile_type(from, [&]<class Lane>(Lane) {
    if (dtype == DType::Bool && to == DType::U8) return ElementOp::Loop(convert_tile<Lane, Boolean, uint8_t>);
    return visit_dtype(dtype, [&]<class Element>(Element) -> ElementOp::Loop {
      return convert_tile<Lane, Element, std::conditional_t<std::is_arithmetic_v<Element>, Element, float>>;
    });
  });
}

ElementOp::Loop find_function(std::string_view name, DType tile) {
  ElementOp::Loop found = find_integer_function(name, tile);
  if (is_float(tile)) found = tile == DType::F32 ? find_chain(name) : find_float64_function(name);
  return found != nullptr ? found : find_partial_function(name, tile);
}

void read_tile(const void* from, DType dtype, int64_t row, int64_t column, void* tile, TileShape shape) {
  if (is_integer(dtype))
    return copy_block(from, {row, column}, tile, {shape.columns, 1}, size_of(dtype), shape.rows, shape.columns);
  visit_compute_type(dtype, [&]<class T>(T) {
    read_block(from, dtype, {row, column}, static_cast<T*>(tile), shape.columns, shape.rows, shape.columns);
  });
}

void write_tile(const void* from, int64_t from_row, void* to, DType dtype, int64_t row, int64_t column,
                TileShape shape) {
  if (is_integer(dtype))
    return copy_block(from, {from_row, 1}, to, {row, column}, size_of(dtype), shape.rows, shape.columns);
  visit_compute_type(dtype, [&]<class T>(T) {
    write_block(static_cast<const T*>(from), from_row, to, dtype, {row, column}, shape.rows, shape.columns);
  });
}

void fill_indices(int64_t first, int64_t step, int64_t* out, int64_t count) {
  for (int64_t i = 0; i < count; ++i, first += step) out[i] = first;
}

using Words = Vec<uint32_t>;

// threefry() for a vector of counters.
struct Threefry {
  Words a;
  Words b;

  template <int kRound>
  HWY_INLINE void round(const std::array<uint32_t, 3>& keys) {
    constexpr uint32_t kGroup = (kRound + 1) / 4;
    a = hn::Add(a, b);
    b = hn::Xor(hn::RotateRight<32 - kThreefryRotations[kRound % 8]>(b), a);
    if constexpr (kRound % 4 == 3) {
      a = hn::Add(a, splat(keys[kGroup % 3]));
      b = hn::Add(b, splat(keys[(kGroup + 1) % 3] + kGroup));
    }
  }

  HWY_INLINE Vec<float> uniform() const {
    return hn::Mul(hn::ConvertTo(Tag<float>(), hn::BitCast(Tag<int32_t>(), hn::ShiftRight<8>(a))), splat(0x1p-24F));
  }
};

// Several at once, because each round waits for the last.
template <int... kRounds>
HWY_INLINE void run_rounds(Threefry (&states)[4], const std::array<uint32_t, 3>& keys,
                           std::integer_sequence<int, kRounds...>) {
  ((states[0].round<kRounds>(keys), states[1].round<kRounds>(keys), states[2].round<kRounds>(keys),
    states[3].round<kRounds>(keys)),
   ...);
}

void fill_random(uint64_t key, int64_t first, int64_t step, float* out, int64_t count) {
  constexpr int64_t kStep = kLanes<float>;
  const int64_t high = first >> 32;
  if (high != (first + (count - 1) * step) >> 32) {
    for (int64_t i = 0; i < count; ++i) out[i] = uniform(key, first + i * step);
    return;
  }
  const std::array<uint32_t, 3> keys = threefry_keys(key);
  const Words lane_steps = hn::Mul(hn::Iota(Tag<uint32_t>(), 0), splat(static_cast<uint32_t>(step)));
  for (int64_t i = 0; i < count; i += 4 * kStep) {
    const auto start = [&](int64_t s) HWY_ATTR {
      const uint32_t low = static_cast<uint32_t>(first + (i + s * kStep) * step) + keys[0];
      return Threefry{hn::Add(lane_steps, splat(low)), splat(static_cast<uint32_t>(high) + keys[1])};
    };
    // Not default-constructed: an implicit constructor lacks the target, so GCC cannot inline NEON's into it.
    Threefry states[4] = {start(0), start(1), start(2), start(3)};
    run_rounds(states, keys, std::make_integer_sequence<int, 20>());
    float values[4 * kStep];
    const bool fits = i + 4 * kStep <= count;
    for (int64_t s = 0; s < 4; ++s) store(states[s].uniform(), (fits ? out + i : values) + s * kStep);
    if (!fits) std::copy_n(values, count - i, out + i);
  }
}

}  // namespace

const LoopFunctions& loop_functions() {
  static constexpr LoopFunctions functions{find_chain,   chain_names,         find_function, find_conversion,
                                           find_reducer, find_column_reducer, read_tile,     write_tile,
                                           fill_indices, fill_random};
  return functions;
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
