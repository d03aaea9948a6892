// A tile is reduced in its own type and then added to accumulators in double, so error does not grow with a tensor's
// size.
#include <algorithm>
#include <cmath>

#include "devices/cpu/kernels/loops/functions.h"
#include "devices/cpu/loops/accumulators.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

using prim::Reduction;
using V = Vec<float>;
constexpr int64_t kStep = kLanes<float>;
constexpr int64_t kChunk = 128;  // columns whose partial results wait together for their accumulators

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

template <Reduction kKind>
HWY_INLINE V combine(V a, V b) {
  if constexpr (kKind == Reduction::Max) return maximum(a, b);
  if constexpr (kKind == Reduction::Min) return minimum(a, b);
  return hn::Add(a, b);
}

// Of `count` vectors, `stride` apart, lane by lane.
template <Reduction kKind>
HWY_INLINE V fold(const float* values, int64_t count, int64_t stride) {
  V a = splat(identity_of<float>(kKind)), b = a, c = a, d = a;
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

struct Deviations {
  V sum;
  V squares;

  HWY_INLINE void add(V deviation) {
    sum = hn::Add(sum, deviation);
    squares = hn::MulAdd(deviation, deviation, squares);
  }
};

HWY_INLINE Deviations fold_deviations(const float* values, int64_t count, int64_t stride, V shift) {
  Deviations a{splat(0.0F), splat(0.0F)}, b = a, c = a, d = a;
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

HWY_INLINE float lane_sum(V vector) { return hn::GetLane(hn::SumOfLanes(Tag<float>(), vector)); }

// These two take whole vectors, and return how many columns that was.
template <Reduction kKind>
int64_t reduce_row(const float* values, int64_t count, double* total, int64_t plane) {
  constexpr int64_t kLongestFold = 256;  // so that narrow vectors do not make longer sums, and round more
  const int64_t vectors = std::min(count / kStep, kLongestFold);
  const V folded = fold<kKind>(values, vectors, kStep);
  if constexpr (kKind == Reduction::Moments) {
    const float shift = finite_shift(lane_sum(folded) / static_cast<float>(vectors * kStep));
    const Deviations part = fold_deviations(values, vectors, kStep, splat(shift));
    Moments{static_cast<double>(vectors * kStep), shift, lane_sum(part.sum), lane_sum(part.squares)}.add_to(total,
                                                                                                            plane);
  } else if constexpr (kKind == Reduction::Sum) {
    *total += lane_sum(folded);
  } else {
    float lanes[kStep];
    store(folded, lanes);
    reduce_plainly<kKind>(lanes, kStep, 1, total, plane);
  }
  return vectors * kStep;
}

template <Reduction kKind>
int64_t reduce_columns(const float* tile, TileShape shape, double* HWY_RESTRICT accumulators, int64_t plane) {
  const int64_t whole = shape.columns / kStep * kStep;
  const V share = splat(1 / static_cast<float>(shape.rows));
  for (int64_t first = 0; first < whole; first += kChunk) {
    const int64_t count = std::min(kChunk, whole - first);
    float results[kChunk], sums[kChunk], squares[kChunk];
    for (int64_t c = 0; c < count; c += kStep) {
      V result = fold<kKind>(tile + first + c, shape.rows, shape.columns);
      if constexpr (kKind == Reduction::Moments) {
        result = hn::IfThenElseZero(hn::IsFinite(result), hn::Mul(result, share));
        const Deviations part = fold_deviations(tile + first + c, shape.rows, shape.columns, result);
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

template <Reduction kKind, class T>
void reduce_tile(const void* tile, TileShape shape, const Accumulators& accumulators) {
  constexpr bool kVectorised = std::is_same_v<T, float> && kKind != Reduction::Product;
  // Each band of rows has accumulators of its own.
  const int64_t bands = accumulators.row == 0 ? 1 : shape.rows;
  const TileShape band{shape.rows / bands, shape.columns};
  for (int64_t b = 0; b < bands; ++b) {
    const T* values = static_cast<const T*>(tile) + b * band.count();
    AccumulatorOf<T>* total = static_cast<AccumulatorOf<T>*>(accumulators.first) + b * accumulators.row;
    int64_t done = 0;
    if (accumulators.column == 0) {
      if constexpr (kVectorised) {
        while (band.count() - done >= kStep) {
          done += reduce_row<kKind>(values + done, band.count() - done, total, accumulators.plane);
        }
      }
      if (done < band.count()) reduce_plainly<kKind>(values + done, band.count() - done, 1, total, accumulators.plane);
    } else {
      if constexpr (kVectorised) done = reduce_columns<kKind>(values, band, total, accumulators.plane);
      for (int64_t c = done; c < band.columns; ++c) {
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

TileReducer find_reducer(Reduction kind, DType compute) {
  if (compute == DType::I64) return reducer_of<int64_t>(kind);
  return compute == DType::F32 ? reducer_of<float>(kind) : reducer_of<double>(kind);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
