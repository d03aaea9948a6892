// Sums and moments down the columns of tiles, as in batch norm and the gradient of a bias.
#include <algorithm>

#include "devices/cpu/kernels/loops/functions.h"
#include "devices/cpu/loops/accumulators.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

using V = Vec<float>;
constexpr int64_t kWidth = kLanes<float>;

// kVectors neighbouring vectors of columns. A partial one reads on into the next row, but never past the tile.
template <int kVectors, bool kPartial>
struct Columns {
  static constexpr int kCount = kVectors;
  const float* tile;
  TileShape shape;
  int64_t first;

  HWY_INLINE V at(int64_t row, int vector) const {
    const int64_t index = row * shape.columns + first + vector * kWidth;
    if (kPartial && index + kWidth > shape.count()) return load_first(tile + index, shape.count() - index);
    return load(tile + index);
  }
};

template <class Reducer>
HWY_INLINE void add_rows(const float* tile, TileShape shape, const RunningColumns& running) {
  const Reducer reducer(shape.rows, running.rows);
  int64_t c = 0;
  for (; c + 4 * kWidth <= shape.columns; c += 4 * kWidth) reducer.add(Columns<4, false>{tile, shape, c}, running);
  for (; c + 2 * kWidth <= shape.columns; c += 2 * kWidth) reducer.add(Columns<2, false>{tile, shape, c}, running);
  for (; c + kWidth <= shape.columns; c += kWidth) reducer.add(Columns<1, false>{tile, shape, c}, running);
  if (c < shape.columns) reducer.add(Columns<1, true>{tile, shape, c}, running);
}

template <class Reducer>
void add_tile(const float* tile, TileShape shape, const RunningColumns& shared) {
  constexpr int64_t kLongestSum = 64;  // so that a larger cache, with its taller tiles, does not round more
  RunningColumns running = shared;     // vector stores may alias anything but a local
  for (int64_t row = 0; row < shape.rows; row += kLongestSum) {
    const TileShape part{std::min(kLongestSum, shape.rows - row), shape.columns};
    add_rows<Reducer>(tile + row * shape.columns, part, running);
    running.rows += part.rows;
  }
}

#define WEFT_EACH_VECTOR _Pragma("GCC unroll 4") for (int v = 0; v < In::kCount; ++v)

template <class In>
HWY_INLINE void sum_rows(const In& in, V (&sums)[In::kCount]) {
  WEFT_EACH_VECTOR sums[v] = in.at(0, v);
  for (int64_t r = 1; r < in.shape.rows; ++r) {
    WEFT_EACH_VECTOR sums[v] = hn::Add(sums[v], in.at(r, v));
  }
}

HWY_INLINE V finite_or_zero(V x) { return hn::IfThenElseZero(hn::IsFinite(x), x); }

struct ColumnSums {
  ColumnSums(int64_t /*rows*/, int64_t /*earlier_rows*/) {}

  template <class In>
  HWY_INLINE void add(const In& in, const RunningColumns& running) const {
    V sums[In::kCount];
    sum_rows(in, sums);
    WEFT_EACH_VECTOR {
      float* const to = running.first + in.first + v * kWidth;
      store(running.rows == 0 ? sums[v] : hn::Add(sums[v], load(to)), to);
    }
  }

  static void flush(const RunningColumns& running, int64_t columns, const Accumulators& accumulators) {
    auto* HWY_RESTRICT const to = static_cast<double*>(accumulators.first);
    for (int64_t c = 0; c < columns; ++c) to[c] += running.first[c];
  }
};

// The planes are a shift, which is the first tile's mean; the mean's distance from it; and the squared deviations from
// the mean, which each tile updates as in Welford's method. Deviations are taken from 0 in place of an infinite mean,
// which would otherwise become NaN.
class Spreads {
 public:
  Spreads(int64_t rows, int64_t earlier_rows) : share_(1 / static_cast<float>(rows + earlier_rows)) {}

  template <class In>
  HWY_INLINE void add(const In& in, const RunningColumns& running) const {
    float* const shifts = running.first + in.first;
    float* const means = shifts + running.plane;
    float* const spreads = means + running.plane;
    V shift[In::kCount], mean[In::kCount], sum[In::kCount], squares[In::kCount];
    if (running.rows == 0) {
      sum_rows(in, sum);
      WEFT_EACH_VECTOR {
        store(finite_or_zero(hn::Mul(sum[v], splat(share_))), shifts + v * kWidth);
        store(splat(0.0F), means + v * kWidth);
        store(splat(0.0F), spreads + v * kWidth);
      }
    }
    WEFT_EACH_VECTOR {
      shift[v] = load(shifts + v * kWidth);
      mean[v] = finite_or_zero(load(means + v * kWidth));
      sum[v] = squares[v] = splat(0.0F);
    }
    for (int64_t r = 0; r < in.shape.rows; ++r) {
      WEFT_EACH_VECTOR {
        const V deviation = hn::Sub(hn::Sub(in.at(r, v), shift[v]), mean[v]);
        sum[v] = hn::Add(sum[v], deviation);
        squares[v] = hn::MulAdd(deviation, deviation, squares[v]);
      }
    }
    WEFT_EACH_VECTOR {
      const V step = hn::Mul(sum[v], splat(share_));
      store(hn::Add(load(means + v * kWidth), step), means + v * kWidth);
      store(hn::Add(load(spreads + v * kWidth), hn::NegMulAdd(sum[v], step, squares[v])), spreads + v * kWidth);
    }
  }

  static void flush(const RunningColumns& running, int64_t columns, const Accumulators& accumulators) {
    const auto count = static_cast<double>(running.rows);
    const float* const shifts = running.first;
    const float* const means = shifts + running.plane;
    const float* const spreads = means + running.plane;
    auto* const to = static_cast<double*>(accumulators.first);
    const int64_t plane = accumulators.plane;
#pragma GCC ivdep
    for (int64_t c = 0; c < columns; ++c) {
      const double deviations = count * means[c];
      Moments{count, shifts[c], deviations, spreads[c] + deviations * means[c]}.add_to(to + c, plane);
    }
  }

 private:
  float share_;  // of one row in the mean
};

#undef WEFT_EACH_VECTOR

}  // namespace

ColumnReducer find_column_reducer(prim::Reduction kind) {
  if (kind == prim::Reduction::Sum) return {add_tile<ColumnSums>, ColumnSums::flush};
  if (kind == prim::Reduction::Moments) return {add_tile<Spreads>, Spreads::flush};
  return {};
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
