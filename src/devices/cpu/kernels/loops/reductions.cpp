// A tile is reduced in its own type and then added to accumulators in double, so error does not grow with a tensor's
// size.
#include <algorithm>
#include <cmath>

#include "core/element.h"
#include "devices/cpu/kernels/loops/functions.h"
#include "devices/cpu/kernels/simd/blocks.h"
#include "devices/cpu/loops/accumulators.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

using prim::Reduction;
constexpr int64_t kChunk = 128;  // columns whose partial results wait together for their accumulators
constexpr int64_t kShortRow = 32;

// A shift must be finite, or the deviations from it would turn an infinite mean into NaN.
template <class T>
HWY_INLINE T finite_shift(T mean) {
  return std::isfinite(mean) ? mean : 0;
}

// Adds `count` values, `stride` apart, to one total.
template <Reduction kKind, class T>
void reduce_plainly(const T* values, int64_t count, int64_t stride, AccumulatorOf<T>* total, int64_t plane) {
  auto result = identity_of<AccumulatorOf<T>>(kKind);
  for (int64_t i = 0; i < count; ++i) result = combined<AccumulatorOf<T>>(kKind, result, values[i * stride]);
  if constexpr (kKind == Reduction::Moments) {
    Moments part{static_cast<double>(count), finite_shift(result / static_cast<double>(count)), 0, 0};
    for (int64_t i = 0; i < count; ++i) {
      const double deviation = values[i * stride] - part.shift;
      part.deviations += deviation;
      part.squares += deviation * deviation;
    }
    part.add_to(total, plane);
  } else {
    *total = combined(kKind, *total, result);
  }
}

template <Reduction kKind, class V>
HWY_INLINE V combine(V a, V b) {
  if constexpr (kKind == Reduction::Max) return maximum(a, b);
  if constexpr (kKind == Reduction::Min) return minimum(a, b);
  return hn::Add(a, b);
}

// Of `count` vectors, `stride` apart, lane by lane.
template <Reduction kKind, class T>
HWY_INLINE Vec<T> fold(const T* values, int64_t count, int64_t stride) {
  Vec<T> a = splat(identity_of<T>(kKind)), b = a, c = a, d = a;
  int64_t i = 0;
  for (; i + 4 <= count; i += 4, values += 4 * stride) {
    a = combine<kKind>(a, load(values));
    b = combine<kKind>(b, load(values + stride));
    c = combine<kKind>(c, load(values + 2 * stride));
    d = combine<kKind>(d, load(values + 3 * stride));
  }
  for (int64_t j = 0; i + j < count; ++j) a = combine<kKind>(a, load(values + j * stride));
  return combine<kKind>(combine<kKind>(a, b), combine<kKind>(c, d));
}

template <class T>
struct Deviations {
  Vec<T> sum;
  Vec<T> squares;

  HWY_INLINE void add(Vec<T> deviation) {
    sum = hn::Add(sum, deviation);
    squares = hn::MulAdd(deviation, deviation, squares);
  }
};

template <class T>
HWY_INLINE Deviations<T> fold_deviations(const T* values, int64_t count, int64_t stride, Vec<T> shift) {
  Deviations<T> a{splat(T{0}), splat(T{0})}, b = a, c = a, d = a;
  int64_t i = 0;
  for (; i + 4 <= count; i += 4, values += 4 * stride) {
    a.add(hn::Sub(load(values), shift));
    b.add(hn::Sub(load(values + stride), shift));
    c.add(hn::Sub(load(values + 2 * stride), shift));
    d.add(hn::Sub(load(values + 3 * stride), shift));
  }
  for (int64_t j = 0; i + j < count; ++j) a.add(hn::Sub(load(values + j * stride), shift));
  return {hn::Add(hn::Add(a.sum, b.sum), hn::Add(c.sum, d.sum)),
          hn::Add(hn::Add(a.squares, b.squares), hn::Add(c.squares, d.squares))};
}

template <class V>
HWY_INLINE auto lane_sum(V vector) {
  return hn::GetLane(hn::SumOfLanes(hn::DFromV<V>(), vector));
}

// These two take whole vectors, and return how many columns that was.
template <Reduction kKind, class T>
int64_t reduce_row(const T* values, int64_t count, double* total, int64_t plane) {
  constexpr int64_t kLongestFold = 256;  // so that narrow vectors do not make longer sums, and round more
  const int64_t vectors = std::min(count / kLanes<T>, kLongestFold);
  const Vec<T> folded = fold<kKind>(values, vectors, kLanes<T>);
  if constexpr (kKind == Reduction::Moments) {
    const T shift = finite_shift(lane_sum(folded) / static_cast<T>(vectors * kLanes<T>));
    const Deviations<T> part = fold_deviations(values, vectors, kLanes<T>, splat(shift));
    Moments{static_cast<double>(vectors * kLanes<T>), shift, lane_sum(part.sum), lane_sum(part.squares)}.add_to(total,
                                                                                                                plane);
  } else if constexpr (kKind == Reduction::Sum) {
    *total += lane_sum(folded);
  } else {
    const Tag<T> d;
    const T extreme = hn::GetLane(kKind == Reduction::Max ? hn::MaxOfLanes(d, folded) : hn::MinOfLanes(d, folded));
    *total = combined<double>(kKind, *total, hn::AllFalse(d, hn::IsNaN(folded)) ? extreme : NAN);
  }
  return vectors * kLanes<T>;
}

template <Reduction kKind, class T>
int64_t reduce_columns(const T* tile, TileShape shape, double* HWY_RESTRICT accumulators, int64_t plane) {
  const int64_t whole = shape.columns / kLanes<T> * kLanes<T>;
  const Vec<T> share = splat(1 / static_cast<T>(shape.rows));
  for (int64_t first = 0; first < whole; first += kChunk) {
    const int64_t count = std::min(kChunk, whole - first);
    T results[kChunk], sums[kChunk], squares[kChunk];
    for (int64_t c = 0; c < count; c += kLanes<T>) {
      Vec<T> result = fold<kKind>(tile + first + c, shape.rows, shape.columns);
      if constexpr (kKind == Reduction::Moments) {
        result = hn::IfThenElseZero(hn::IsFinite(result), hn::Mul(result, share));
        const Deviations<T> part = fold_deviations(tile + first + c, shape.rows, shape.columns, result);
        store(part.sum, sums + c);
        store(part.squares, squares + c);
      }
      store(result, results + c);
    }
#pragma GCC ivdep
    for (int64_t c = 0; c < count; ++c) {
      if constexpr (kKind == Reduction::Moments) {
        Moments{static_cast<double>(shape.rows), results[c], sums[c], squares[c]}.add_to(accumulators + first + c,
                                                                                         plane);
      } else {
        accumulators[first + c] = combined<double>(kKind, accumulators[first + c], results[c]);
      }
    }
  }
  return whole;
}

// Products and integers, in loops that the compiler vectorises. Floats are multiplied in float64.
template <Reduction kKind, class T>
void reduce_in_lanes(const T* values, int64_t count, AccumulatorOf<T>* total) {
  constexpr bool kKeepsWidth = kKind == Reduction::Max || kKind == Reduction::Min;
  if constexpr (kKeepsWidth) {
    T extreme = values[0];
    for (int64_t i = 1; i < count; ++i)
      extreme = kKind == Reduction::Max ? std::max(extreme, values[i]) : std::min(extreme, values[i]);
    *total = combined<AccumulatorOf<T>>(kKind, *total, extreme);
  } else {
    constexpr int64_t kCount = 4 * kLanes<AccumulatorOf<T>>;
    int64_t i = 0;
    if (count >= 2 * kCount) {
      AccumulatorOf<T> lanes[kCount];
      std::fill_n(lanes, kCount, identity_of<AccumulatorOf<T>>(kKind));
      for (; i + kCount <= count; i += kCount) {
        for (int64_t j = 0; j < kCount; ++j) lanes[j] = combined<AccumulatorOf<T>>(kKind, lanes[j], values[i + j]);
      }
      for (int64_t half = kCount / 2; half > 0; half /= 2) {
        for (int64_t j = 0; j < half; ++j) lanes[j] = combined(kKind, lanes[j], lanes[j + half]);
      }
      *total = combined(kKind, *total, lanes[0]);
    }
    reduce_plainly<kKind>(values + i, count - i, 1, total, 0);
  }
}

template <Reduction kKind, class T>
void reduce_row_by_row(const T* tile, TileShape shape, AccumulatorOf<T>* HWY_RESTRICT totals) {
  for (int64_t r = 0; r < shape.rows; ++r, tile += shape.columns) {
    for (int64_t c = 0; c < shape.columns; ++c) totals[c] = combined<AccumulatorOf<T>>(kKind, totals[c], tile[c]);
  }
}

// Rows too short for a vector, each with its own total, are transposed to be reduced side by side.
template <Reduction kKind, class T>
void reduce_short_rows(const T* tile, TileShape shape, AccumulatorOf<T>* totals) {
  T turned[kShortRow * kChunk];
  for (int64_t first = 0; first < shape.rows; first += kChunk) {
    const int64_t count = std::min(kChunk, shape.rows - first);
    copy_block(tile + first * shape.columns, {1, shape.columns}, turned, {count, 1}, sizeof(T), shape.columns, count);
    reduce_row_by_row<kKind>(turned, {shape.columns, count}, totals + first);
  }
}

template <Reduction kKind, class T>
void reduce_tile(const void* tile, TileShape shape, const Accumulators& accumulators) {
  if (kKind != Reduction::Moments && accumulators.row == 1 && accumulators.column == 0 && shape.columns < kShortRow) {
    return reduce_short_rows<kKind>(static_cast<const T*>(tile), shape,
                                    static_cast<AccumulatorOf<T>*>(accumulators.first));
  }
  // Each band of rows has accumulators of its own.
  const int64_t bands = accumulators.row == 0 ? 1 : shape.rows;
  const TileShape band{shape.rows / bands, shape.columns};
  for (int64_t b = 0; b < bands; ++b) {
    const T* values = static_cast<const T*>(tile) + b * band.count();
    AccumulatorOf<T>* total = static_cast<AccumulatorOf<T>*>(accumulators.first) + b * accumulators.row;
    if constexpr (std::is_integral_v<T> || kKind == Reduction::Product) {
      accumulators.column == 0 ? reduce_in_lanes<kKind>(values, band.count(), total)
                               : reduce_row_by_row<kKind>(values, band, total);
    } else if (accumulators.column == 0) {
      int64_t done = 0;
      while (band.count() - done >= kLanes<T>) {
        done += reduce_row<kKind>(values + done, band.count() - done, total, accumulators.plane);
      }
      if (done < band.count()) reduce_plainly<kKind>(values + done, band.count() - done, 1, total, accumulators.plane);
    } else {
      for (int64_t c = reduce_columns<kKind>(values, band, total, accumulators.plane); c < band.columns; ++c) {
        reduce_plainly<kKind>(values + c, band.rows, band.columns, total + c, accumulators.plane);
      }
    }
  }
}

template <class T>
TileReducer reducer_of(Reduction kind) {
  switch (kind) {
    case Reduction::Sum:
      return reduce_tile<Reduction::Sum, T>;
    case Reduction::Product:
      return reduce_tile<Reduction::Product, T>;
    case Reduction::Max:
      return reduce_tile<Reduction::Max, T>;
    case Reduction::Min:
      return reduce_tile<Reduction::Min, T>;
    case Reduction::Moments:
      if constexpr (!std::is_integral_v<T>) return reduce_tile<Reduction::Moments, T>;
  }
  return nullptr;
}

}  // namespace

TileReducer find_reducer(Reduction kind, DType tile) {
  return visit_dtype(tile, [&]<class T>(T) -> TileReducer {
    if constexpr (std::is_arithmetic_v<T>) return reducer_of<T>(kind);
    return nullptr;
  });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
