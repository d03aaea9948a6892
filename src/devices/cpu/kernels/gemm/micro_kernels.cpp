#include "devices/cpu/kernels/gemm/micro_kernels.h"

#include <cstdlib>
#include <span>
#include <type_traits>
#include <utility>

#include "core/layout.h"
#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/kernels/simd/vector_math.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

// A tile fetches one line ahead in so many steps along the depth, which is about as fast as memory delivers to a core.
constexpr int64_t kStepsPerLine = HWY_MAX_BYTES < kCacheLine ? 4 : 1;

// A step of AVX2's small tile is so short that the loop around it costs time, most of all on a core that is shared.
constexpr bool kUnrollsSteps = HWY_TARGET == HWY_AVX2;

// sum += a * b. Across unrolled steps GCC would move the sums between registers, and AVX2 has none to spare.
template <class V>
HWY_INLINE void add_product(V& sum, V a, V b) {
#if HWY_TARGET == HWY_AVX2
  auto raw = sum.raw;  // a member as the operand would keep the whole tile in memory
  if constexpr (std::is_same_v<V, Vec<float>>) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(raw) : "x"(a.raw), "x"(b.raw));
  } else {
    asm volatile("vfmadd231pd %2, %1, %0" : "+x"(raw) : "x"(a.raw), "x"(b.raw));
  }
  sum.raw = raw;
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

// Hides how a position moves. GCC would keep a copy for each unrolled step, and unroll the loop around them too.
template <class T>
HWY_INLINE void make_opaque([[maybe_unused]] T& position) {
#if HWY_TARGET == HWY_AVX2
  asm volatile("" : "+r"(position));
#endif
}

// Hands each tile its share of the lines that are due. They are listed for as many tiles at once as fit.
class LineQueue {
 public:
  LineQueue(Lookaheads& ahead, int64_t work) : ahead_(ahead), unlisted_work_(work) {}

  std::span<const uintptr_t> take(int64_t work, int64_t most) {
    if (listed_work_ <= 0) list(work);
    listed_work_ -= work;
    const int64_t share = (work * rate_ >> kFractionBits) + 1;
    const uintptr_t* const first = next_;
    next_ += std::min({share, most, end_ - next_});
    return {first, next_};
  }

 private:
  static constexpr int64_t kMostLines = 512;
  static constexpr int kFractionBits = Lookahead::kFractionBits;

  HWY_NOINLINE void list(int64_t tile_work) {
    int64_t rate = 1;
    for (const Lookahead& operand : ahead_.all) rate += operand.rate();
    const int64_t work = std::max(
        tile_work, std::min((kMostLines * 7 / 8 << kFractionBits) / rate, unlisted_work_) / tile_work * tile_work);
    unlisted_work_ -= work;
    listed_work_ += work;
    uintptr_t* end = lines_.data();
    for (Lookahead& operand : ahead_.all) end = operand.advance(work, end, lines_.data() + kMostLines);
    end_ = end;
    next_ = lines_.data();
    rate_ = ((end_ - next_) << kFractionBits) / work;
  }

  Lookaheads& ahead_;
  int64_t unlisted_work_;
  int64_t listed_work_ = 0;
  int64_t rate_ = 0;
  std::array<uintptr_t, kMostLines + Lookahead::kGroup> lines_;
  const uintptr_t* next_ = nullptr;
  const uintptr_t* end_ = nullptr;
};

// Up to kTileRows rows of a product.
template <class T>
struct Strip {
  std::array<const T*, kTileRows> left;
  std::array<T*, kTileRows> sums;
  const int64_t* steps;
  int64_t depth;
  int64_t right_step;
  bool accumulate;
  std::span<const uintptr_t> lines;  // to fetch; at most depth / kStepsPerLine
  const PostOps* finish;
  std::array<const float*, kTileRows> addends;
};

template <int kRows, int kVectors>
HWY_INLINE void finish_tile(Vec<float> (&sums)[kRows][kVectors], const Strip<float>& strip, int64_t column) {
  const PostOps& finish = *strip.finish;
  if (finish.bias != nullptr) {
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Vec<float> bias = load(finish.bias + column + v * kLanes<float>);
      WEFT_UNROLLED for (int r = 0; r < kRows; ++r) sums[r][v] = hn::Add(sums[r][v], bias);
    }
  }
  if (finish.addend != nullptr) {
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = hn::Add(sums[r][v], load(strip.addends[r] + column + v * kLanes<float>));
      }
    }
  }
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] =
        within_bounds(sums[r][v], finish.lowest, finish.highest);
  }
}

// The same for a tile that ends within a vector, once it is stored.
HWY_NOINLINE void finish_stored(const Strip<float>& strip, int64_t rows, int64_t first, int64_t end) {
  const PostOps finish = *strip.finish;
  for (int64_t column = first; column < end; column += kLanes<float>) {
    const int64_t lanes = std::min(kLanes<float>, end - column);
    for (int64_t r = 0; r < rows; ++r) {
      Vec<float> sum = load_first(strip.sums[r] + column, lanes);
      if (finish.bias != nullptr) sum = hn::Add(sum, load_first(finish.bias + column, lanes));
      if (finish.addend != nullptr) sum = hn::Add(sum, load_first(strip.addends[r] + column, lanes));
      store_first(within_bounds(sum, finish.lowest, finish.highest), strip.sums[r] + column, lanes);
    }
  }
}

template <class T, int kRows, int kVectors>
HWY_NOINLINE void multiply_tile(const Strip<T>& strip, const T* right, int64_t column, int64_t last_lanes) {
  Vec<T> sums[kRows][kVectors];
  const T* left[kRows];
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    left[r] = strip.left[r];
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Zero(Tag<T>());
  }
  const int64_t right_step = strip.right_step;
  const int64_t* step = strip.steps;
  const auto take_step = [&]() __attribute__((always_inline)) HWY_ATTR {
    Vec<T> columns[kVectors];
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) columns[v] = load(right + v * kLanes<T>);
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
      const Vec<T> factor = splat(left[r][*step]);
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) add_product(sums[r][v], factor, columns[v]);
    }
    right += right_step;
    make_opaque(right);
    ++step;
  };
  const int64_t* const end = strip.steps + strip.depth;
  if constexpr (kUnrollsSteps) {
    // One loop, since the sums would change registers between two.
    auto line = strip.lines.begin();
    const auto last_line = strip.lines.end();
    for (const int64_t* const last = end - strip.depth % kStepsPerLine; step != last;) {
      if (line != last_line) fetch_line(*line++);
      WEFT_UNROLLED for (int i = 0; i < kStepsPerLine; ++i) take_step();
      make_opaque(step);
    }
    while (step != end) {
      take_step();
      make_opaque(step);
    }
  } else {
    for (const uintptr_t line : strip.lines) {
      fetch_line(line);
#pragma GCC unroll 1
      for (int i = 0; i < kStepsPerLine; ++i) take_step();
    }
    while (step != end) take_step();
  }

  if (HWY_UNLIKELY(last_lanes < kLanes<T>)) {
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) {
        T* const to = strip.sums[r] + column + v * kLanes<T>;
        if (v + 1 < kVectors) {
          store(strip.accumulate ? hn::Add(sums[r][v], load(to)) : sums[r][v], to);
        } else {
          store_first(strip.accumulate ? hn::Add(sums[r][v], load_first(to, last_lanes)) : sums[r][v], to, last_lanes);
        }
      }
    }
    if constexpr (std::is_same_v<T, float>) {
      if (strip.finish != nullptr)
        finish_stored(strip, kRows, column, column + (kVectors - 1) * kLanes<T> + last_lanes);
    }
    return;
  }
  if (strip.accumulate) {
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = hn::Add(sums[r][v], load(strip.sums[r] + column + v * kLanes<T>));
      }
    }
  }
  if constexpr (std::is_same_v<T, float>) {
    if (strip.finish != nullptr) finish_tile(sums, strip, column);
  }
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    T* const row = strip.sums[r] + column;
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) store(sums[r][v], row + v * kLanes<T>);
  }
}

template <class T>
using TileKernel = void (*)(const Strip<T>&, const T*, int64_t, int64_t);

template <class T, int... kIndex>
TileKernel<T> tile_kernel(int64_t rows, int64_t vectors, std::integer_sequence<int, kIndex...> /*all*/) {
  static constexpr TileKernel<T> kKernels[] = {
      multiply_tile<T, kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
  return kKernels[(rows - 1) * kTileVectors + vectors - 1];
}

template <class T>
TileKernel<T> tile_kernel(int64_t rows, int64_t vectors) {
  return tile_kernel<T>(rows, vectors, std::make_integer_sequence<int, kTileRows * kTileVectors>());
}

constexpr int64_t kDotRows = 3;
constexpr int64_t kDotColumns = 4;

template <class T, int kRows, int kColumns>
HWY_NOINLINE void dot_tile(const T* left, const int64_t* left_rows, const T* right, int64_t right_stride,
                           const Sums<T>& out, int64_t depth) {
  Vec<T> sums[kRows][kColumns];
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    WEFT_UNROLLED for (int c = 0; c < kColumns; ++c) sums[r][c] = hn::Zero(Tag<T>());
  }
  int64_t k = 0;
  for (; k + kLanes<T> <= depth; k += kLanes<T>) {
    Vec<T> rows[kRows];
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) rows[r] = load(left + left_rows[r] + k);
    WEFT_UNROLLED for (int c = 0; c < kColumns; ++c) {
      const Vec<T> column = load(right + c * right_stride + k);
      WEFT_UNROLLED for (int r = 0; r < kRows; ++r) sums[r][c] = hn::MulAdd(rows[r], column, sums[r][c]);
    }
  }
  T totals[kRows][kColumns];
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    WEFT_UNROLLED for (int c = 0; c < kColumns; ++c) totals[r][c] = hn::GetLane(hn::SumOfLanes(Tag<T>(), sums[r][c]));
  }
  for (int r = 0; r < kRows; ++r) {
    for (int c = 0; c < kColumns; ++c) {
      T total = totals[r][c];
      for (int64_t rest = k; rest < depth; ++rest) total += left[left_rows[r] + rest] * right[c * right_stride + rest];
      T& sum = out.data[r * out.stride + c];
      sum = out.accumulate ? sum + total : total;
    }
  }
}

}  // namespace

template <class T>
void multiply(const Left<T>& left, const Panels<T>& right, const Sums<T>& sums, const Extent& extent,
              Lookaheads& ahead) {
  LineQueue lines(ahead, extent.rows * extent.depth * ceil_div(extent.columns, kLanes<T>));
  Strip<T> strip{{}, {}, left.steps, extent.depth, right.step, sums.accumulate, {}, sums.finish, {}};
  const float* const addend = sums.finish != nullptr ? sums.finish->addend : nullptr;
  for (int64_t first = 0, rows = 0; first < extent.rows; first += rows) {
    // The last two strips share their rows evenly: a thin tile has too few sums to hide a multiply-add's latency.
    const int64_t remaining = extent.rows - first;
    rows = remaining > kTileRows && remaining < 2 * kTileRows ? (remaining + 1) / 2 : std::min(remaining, kTileRows);
    for (int64_t r = 0; r < rows; ++r) {
      strip.left[r] = left.data + left.rows[first + r];
      const int64_t row = sums.rows != nullptr ? sums.rows[first + r] : first + r;
      strip.sums[r] = sums.data + row * sums.stride;
      if (addend != nullptr) strip.addends[r] = addend + row * sums.finish->addend_stride;
    }
    for (int64_t column = 0, panel = 0; column < extent.columns; column += kPanelWidth<T>, ++panel) {
      const int64_t width = std::min(kPanelWidth<T>, extent.columns - column);
      const int64_t vectors = ceil_div(width, kLanes<T>);
      strip.lines = lines.take(rows * extent.depth * vectors, extent.depth / kStepsPerLine);
      tile_kernel<T>(rows, vectors)(strip, right.data + panel * right.panel_stride, column,
                                    width - (vectors - 1) * kLanes<T>);
    }
  }
}

template <class T>
void multiply_dots(const T* left, const int64_t* left_rows, const T* right, int64_t right_stride, const Sums<T>& sums,
                   const Extent& extent) {
  static constexpr std::array kWide{dot_tile<T, 1, kDotColumns>, dot_tile<T, 2, kDotColumns>,
                                    dot_tile<T, kDotRows, kDotColumns>};
  static constexpr std::array kNarrow{dot_tile<T, 1, 1>, dot_tile<T, 2, 1>, dot_tile<T, kDotRows, 1>};
  for (int64_t c = 0; c < extent.columns;) {
    const bool wide = c + kDotColumns <= extent.columns;
    for (int64_t r = 0; r < extent.rows; r += kDotRows) {
      const auto kernel = (wide ? kWide : kNarrow)[std::min(kDotRows, extent.rows - r) - 1];
      kernel(left, left_rows + r, right + c * right_stride, right_stride,
             {sums.data + r * sums.stride + c, sums.stride, sums.accumulate}, extent.depth);
    }
    c += wide ? kDotColumns : 1;
  }
}

template <class T>
void pack_panels(const void* from, DType dtype, BlockStrides strides, T* to, int64_t panel_stride, int64_t depth,
                 int64_t columns) {
  constexpr int64_t kWidth = kPanelWidth<T>;
  int64_t panel = 0;
  if (strides.column == 1 && size_of(dtype) == sizeof(T)) {
    // A few rows at a time: reads run along them, and writes stay together.
    constexpr int64_t kBand = 8;
    panel = columns / kWidth;
    for (int64_t band = 0; band < depth; band += kBand) {
      const int64_t band_end = std::min(depth, band + kBand);
      for (int64_t p = 0; p < panel; ++p) {
        for (int64_t k = band; k < band_end; ++k) {
          const T* const source = static_cast<const T*>(from) + k * strides.row + p * kWidth;
          T* const target = to + p * panel_stride + k * kWidth;
          for (int64_t c = 0; c < kWidth; c += kLanes<T>) store(load(source + c), target + c);
        }
      }
    }
  }
  for (; panel * kWidth < columns; ++panel) {
    const int64_t width = std::min(kWidth, columns - panel * kWidth);
    T* const target = to + panel * panel_stride;
    if (width % kLanes<T> != 0) {
      for (int64_t k = 0; k < depth; ++k) store(hn::Zero(Tag<T>()), target + k * kWidth + width - width % kLanes<T>);
    }
    read_block(element_at(from, dtype, panel * kWidth * strides.column), dtype, strides, target, kWidth, depth, width);
  }
}

template void multiply(const Left<float>&, const Panels<float>&, const Sums<float>&, const Extent&, Lookaheads&);
template void multiply(const Left<double>&, const Panels<double>&, const Sums<double>&, const Extent&, Lookaheads&);
template void multiply_dots(const float*, const int64_t*, const float*, int64_t, const Sums<float>&, const Extent&);
template void multiply_dots(const double*, const int64_t*, const double*, int64_t, const Sums<double>&, const Extent&);
template void pack_panels(const void*, DType, BlockStrides, float*, int64_t, int64_t, int64_t);
template void pack_panels(const void*, DType, BlockStrides, double*, int64_t, int64_t, int64_t);

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
