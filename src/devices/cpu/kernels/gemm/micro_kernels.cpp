#include "devices/cpu/kernels/gemm/micro_kernels.h"

#include <type_traits>
#include <utility>

#include "core/error.h"
#include "devices/cpu/kernels/simd/dot_products.h"
#include "devices/cpu/kernels/simd/vector_math.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

// A tile prefetches in each round of so many steps along the depth, which is about as fast as memory delivers to a
// core.
constexpr int64_t kRoundSteps = HWY_MAX_BYTES < kCacheLine ? 4 : 1;

// A step of AVX2's small tile is so short that the loop around it costs time, most of all on a core that is shared.
constexpr bool kUnrollsSteps = HWY_TARGET == HWY_AVX2;

// Hides how a position moves. GCC would keep a copy for each unrolled step, and unroll the loop around them too.
template <class T>
HWY_INLINE void make_opaque([[maybe_unused]] T& position) {
#if HWY_TARGET == HWY_AVX2
  asm volatile("" : "+r"(position));
#endif
}

// How a tile's elements are multiplied.
template <class T>
struct Singly {
  using Sum = T;
  static HWY_INLINE Vec<T> spread(const T* from) { return splat(*from); }
  static HWY_INLINE void add(Vec<T>& sum, Vec<T> a, Vec<T> b) { add_product(sum, a, b); }
};

#ifdef WEFT_HAS_PAIR_DOTS
struct InPairs {
  using Sum = float;
  static HWY_INLINE Vec<float> spread(const float* from) {
    return hn::BitCast(Tag<float>(), splat_word(reinterpret_cast<const char*>(from)));  // it may not be aligned
  }
  static HWY_INLINE void add(Vec<float>& sum, Vec<float> a, Vec<float> b) {
    add_pair_products(sum, hn::BitCast(Tag<int32_t>(), a), hn::BitCast(Tag<int32_t>(), b));
  }
};
#endif

// A tile's first element.
struct TilePlace {
  int64_t row;
  int64_t column;
};

HWY_INLINE int64_t row_of(const MatrixC& c, int64_t row) { return c.rows != nullptr ? c.rows[row] : row; }

template <int kRows, int kVectors>
HWY_INLINE void apply_post_ops(Vec<float> (&sums)[kRows][kVectors], const MatrixC& c, TilePlace place) {
  const PostOps post_ops = c.post_ops->from(0, place.column);
  if (post_ops.bias != nullptr) {
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Vec<float> bias = load(post_ops.bias + v * kLanes<float>);
      WEFT_UNROLLED for (int r = 0; r < kRows; ++r) sums[r][v] = hn::Add(sums[r][v], bias);
    }
  }
  if (post_ops.addend != nullptr) {
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
      const float* const addend = post_ops.addend + row_of(c, place.row + r) * post_ops.addend_stride;
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] =
          hn::Add(sums[r][v], load(addend + v * kLanes<float>));
    }
  }
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = within_bounds(sums[r][v], post_ops.lowest, post_ops.highest);
    }
  }
}

// Stores a tile that ends within a vector, from a copy of its accumulators.
template <class T>
HWY_NOINLINE void store_ragged(const T* sums, int64_t rows, int64_t columns, const MatrixC& c, TilePlace place) {
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t row = row_of(c, place.row + r);
    for (int64_t column = place.column, end = column + columns; column < end; column += kLanes<T>, sums += kLanes<T>) {
      const int64_t lanes = std::min(kLanes<T>, end - column);
      T* const to = static_cast<T*>(c.data) + row * c.stride + column;
      Vec<T> sum = c.accumulate ? hn::Add(load(sums), load_first(to, lanes)) : load(sums);
      if constexpr (std::is_same_v<T, float>) {
        if (c.post_ops != nullptr) {
          const PostOps post_ops = c.post_ops->from(row, column);
          if (post_ops.bias != nullptr) sum = hn::Add(sum, load_first(post_ops.bias, lanes));
          if (post_ops.addend != nullptr) sum = hn::Add(sum, load_first(post_ops.addend, lanes));
          sum = within_bounds(sum, post_ops.lowest, post_ops.highest);
        }
      }
      lanes == kLanes<T> ? store(sum, to) : store_first(sum, to, lanes);
    }
  }
}

template <class Terms, class T, int kRows, int kVectors>
HWY_INLINE void sum_tile(Vec<T> (&sums)[kRows][kVectors], const Gemm& gemm, int64_t row, const T* b,
                         PrefetchList& list) {
  PrefetchList::Cursor lines;
  const int64_t prefetches = list.start_tile(lines);
  make_opaque(lines.read);
  const T* a[kRows];
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    a[r] = static_cast<const T*>(gemm.a.data) + gemm.a.rows[row + r];
    make_opaque(a[r]);
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Zero(Tag<T>());
  }
  const int64_t* step = gemm.a.steps;
  const int64_t b_step = gemm.b.step;
  const auto take_step = [&]() __attribute__((always_inline)) HWY_ATTR {
    Vec<T> columns[kVectors];
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) columns[v] = load(b + v * kLanes<T>);
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
      const Vec<T> factor = Terms::spread(a[r] + *step);
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) Terms::add(sums[r][v], factor, columns[v]);
    }
    b += b_step;
    make_opaque(b);
    ++step;
  };
  const uintptr_t last_prefetch = reinterpret_cast<uintptr_t>(step) + prefetches * kRoundSteps * sizeof *step;
  // One loop, since the accumulators would change registers between two.
  for (const int64_t* const last = step + (gemm.k & -kRoundSteps); step != last;) {
    if (reinterpret_cast<uintptr_t>(step) < last_prefetch) list.step(lines);
    if constexpr (kUnrollsSteps) {
      WEFT_UNROLLED for (int i = 0; i < kRoundSteps; ++i) take_step();
    } else {
#pragma GCC unroll 1
      for (int i = 0; i < kRoundSteps; ++i) take_step();
    }
    make_opaque(step);
  }
  make_opaque(lines.read);
  list.end_tile(lines);
  for (const int64_t* const end = gemm.a.steps + gemm.k; step != end;) {
    take_step();
    make_opaque(step);
  }
}

template <class T, int kRows, int kVectors>
HWY_INLINE void store_tile(Vec<T> (&sums)[kRows][kVectors], const MatrixC& c, TilePlace place, int64_t columns) {
  if (HWY_UNLIKELY(columns < kVectors * kLanes<T>)) {
    T copy[kRows * kVectors * kLanes<T>];
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) store(sums[r][v], copy + (r * kVectors + v) * kLanes<T>);
    }
    return store_ragged(copy, kRows, columns, c, place);
  }
  T* const first = static_cast<T*>(c.data) + place.column;
  T* rows[kRows];
  if (c.rows != nullptr) {
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) rows[r] = first + c.rows[place.row + r] * c.stride;
  } else {
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) rows[r] =
        r == 0 ? first + place.row * c.stride : rows[r - 1] + c.stride;
  }
  if (c.accumulate) {
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Add(sums[r][v], load(rows[r] + v * kLanes<T>));
    }
  }
  if constexpr (std::is_same_v<T, float>) {
    if (c.post_ops != nullptr) apply_post_ops(sums, c, place);
  }
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) store(sums[r][v], rows[r] + v * kLanes<T>);
  }
}

// All the tiles of one size in a product. A call for each would cost a shallow product a twentieth of its time.
template <class Terms, int kRows, int kVectors>
HWY_NOINLINE void multiply_tiles(const Gemm& gemm, Range rows, Range columns, PrefetchList& list) {
  using T = typename Terms::Sum;
  const T* const panels = static_cast<const T*>(gemm.b.data) + columns.begin / kNr<T> * gemm.b.panel_stride;
  const T* b = panels;
  for (TilePlace place{rows.begin, columns.begin}; place.row < rows.end;) {
    make_opaque(place.row);
    make_opaque(place.column);
    Vec<T> sums[kRows][kVectors];
    sum_tile<Terms, T>(sums, gemm, place.row, b, list);
    store_tile<T>(sums, gemm.c, place, columns.end - place.column);
    b += gemm.b.panel_stride;
    if (place.column += kNr<T>; place.column < columns.end) continue;
    place = {place.row + kRows, columns.begin};
    b = panels;
  }
}

template <class Terms, int... kIndex>
constexpr auto tiles_of_each_size(std::integer_sequence<int, kIndex...> /*all*/) {
  return std::array{multiply_tiles<Terms, kIndex / kNrVectors + 1, kIndex % kNrVectors + 1>...};
}

template <class Terms>
void multiply(const Gemm& gemm) {
  using T = typename Terms::Sum;
  static constexpr auto kTiles = tiles_of_each_size<Terms>(std::make_integer_sequence<int, kMr * kNrVectors>());
  const int64_t vectors = ceil_div(gemm.n, kLanes<T>);
  PrefetchList list(gemm.prefetchers, gemm.m * gemm.k * vectors, ceil_div(gemm.m, kMr) * ceil_div(vectors, kNrVectors));
  const int64_t wide = std::min(vectors / kNrVectors * kNr<T>, gemm.n);
  for (int64_t row = 0; row < gemm.m;) {
    // The last two strips share their rows evenly: a thin tile has too few accumulators to hide a multiply-add's
    // latency.
    const int64_t rest = gemm.m - row;
    const int64_t whole_strips = rest / kMr - (rest % kMr != 0 ? 1 : 0);
    const int64_t height = whole_strips > 0 ? kMr : rest > kMr ? (rest + 1) / 2 : rest;
    // A narrow last panel goes strip by strip too, while A is in L1.
    const Range rows{row, row + height * (whole_strips > 0 && (wide == 0 || wide == gemm.n) ? whole_strips : 1)};
    const auto* const tiles = &kTiles[(height - 1) * kNrVectors];
    if (wide > 0) tiles[kNrVectors - 1](gemm, rows, {0, wide}, list);
    if (wide < gemm.n) tiles[vectors % kNrVectors - 1](gemm, rows, {wide, gemm.n}, list);
    row = rows.end;
  }
}

constexpr int64_t kDotRows = 3;
constexpr int64_t kDotColumns = 4;

template <class Terms, int kRows, int kColumns>
HWY_NOINLINE void dot_tile(const Gemm& gemm, int64_t first_row, int64_t first_column) {
  using T = typename Terms::Sum;
  const int64_t depth = gemm.k;
  const int64_t b_stride = gemm.b.panel_stride;
  const T* const b = static_cast<const T*>(gemm.b.data) + first_column * b_stride;
  const T* a[kRows];
  Vec<T> sums[kRows][kColumns];
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    a[r] = static_cast<const T*>(gemm.a.data) + gemm.a.rows[first_row + r];
    WEFT_UNROLLED for (int c = 0; c < kColumns; ++c) sums[r][c] = hn::Zero(Tag<T>());
  }
  const auto take_step = [&](const auto& read) __attribute__((always_inline)) HWY_ATTR {
    Vec<T> rows[kRows];
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) rows[r] = read(a[r]);
    WEFT_UNROLLED for (int c = 0; c < kColumns; ++c) {
      const Vec<T> column = read(b + c * b_stride);
      WEFT_UNROLLED for (int r = 0; r < kRows; ++r) Terms::add(sums[r][c], rows[r], column);
    }
  };
  int64_t k = 0;
  for (; k + kLanes<T> <= depth; k += kLanes<T>) take_step([&](const T* from) HWY_ATTR { return load(from + k); });
  if (k < depth) take_step([&](const T* from) HWY_ATTR { return load_first(from + k, depth - k); });
  T dots[kRows][kColumns];
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    WEFT_UNROLLED for (int c = 0; c < kColumns; ++c) dots[r][c] = hn::GetLane(hn::SumOfLanes(Tag<T>(), sums[r][c]));
  }
  for (int r = 0; r < kRows; ++r) {
    for (int c = 0; c < kColumns; ++c) {
      T& sum = static_cast<T*>(gemm.c.data)[(first_row + r) * gemm.c.stride + first_column + c];
      sum = gemm.c.accumulate ? sum + dots[r][c] : dots[r][c];
    }
  }
}

template <class Terms>
void multiply_dots(const Gemm& gemm) {
  static constexpr std::array kWide{dot_tile<Terms, 1, kDotColumns>, dot_tile<Terms, 2, kDotColumns>,
                                    dot_tile<Terms, kDotRows, kDotColumns>};
  static constexpr std::array kNarrow{dot_tile<Terms, 1, 1>, dot_tile<Terms, 2, 1>, dot_tile<Terms, kDotRows, 1>};
  for (int64_t c = 0; c < gemm.n;) {
    const bool wide = c + kDotColumns <= gemm.n;
    for (int64_t r = 0; r < gemm.m; r += kDotRows)
      (wide ? kWide : kNarrow)[std::min(kDotRows, gemm.m - r) - 1](gemm, r, c);
    c += wide ? kDotColumns : 1;
  }
}

// Widens or pairs a B of kDType to T.
template <class T, DType kDType>
void pack_panels(const void* from, int64_t row_stride, int64_t column_stride, Pairing pairing, void* panels,
                 int64_t panel_stride, int64_t depth, int64_t columns) {
  T* const to = static_cast<T*>(panels);
  int64_t panel = 0;
  if (column_stride == 1 && size_of(kDType) == sizeof(T)) {
    // A few rows at a time: reads run along them, and writes stay together.
    constexpr int64_t kBand = 8;
    panel = columns / kNr<T>;
    for (int64_t band = 0; band < depth; band += kBand) {
      const int64_t band_end = std::min(depth, band + kBand);
      for (int64_t p = 0; p < panel; ++p) {
        for (int64_t k = band; k < band_end; ++k) {
          const T* const source = static_cast<const T*>(from) + k * row_stride + p * kNr<T>;
          T* const target = to + p * panel_stride + k * kNr<T>;
          for (int64_t c = 0; c < kNr<T>; c += kLanes<T>) store(load(source + c), target + c);
        }
      }
    }
  }
  for (; panel * kNr<T> < columns; ++panel) {
    const int64_t width = std::min(kNr<T>, columns - panel * kNr<T>);
    T* const target = to + panel * panel_stride;
    if (width % kLanes<T> != 0) {
      for (int64_t k = 0; k < depth; ++k) store(hn::Zero(Tag<T>()), target + k * kNr<T> + width - width % kLanes<T>);
    }
    read_block(element_at(from, kDType, panel * kNr<T> * column_stride), kDType, pairing, {row_stride, column_stride},
               target, kNr<T>, depth, width);
  }
}

template <class T, DType kB>
constexpr MicroKernel widening_to() {
  constexpr DType kWide = compute_type(kB);
  return {Extension::None,         kWide, kB, kWide, kWide, kMr, kNr<T>, 1, pack_panels<T, kB>, multiply<Singly<T>>,
          multiply_dots<Singly<T>>};
}

constexpr std::array kMicroKernels{
#ifdef WEFT_HAS_PAIR_DOTS
    MicroKernel{kPairDots, DType::BF16, DType::BF16, DType::BF16, DType::F32, kMr, kNr<float>, 2,
                pack_panels<float, DType::BF16>, multiply<InPairs>, multiply_dots<InPairs>},
#endif
    widening_to<float, DType::F32>(), widening_to<float, DType::BF16>(), widening_to<float, DType::F16>(),
    widening_to<double, DType::F64>()};

}  // namespace

std::span<const MicroKernel> micro_kernels() {
  static const std::vector<MicroKernel> runnable = those_that_run(kMicroKernels);
  return runnable;
}

const MicroKernel& micro_kernel_for(DType b, bool can_pair) {
  for (const MicroKernel& kernel : micro_kernels()) {
    if (kernel.b == b && (can_pair || kernel.k_step == 1)) return kernel;
  }
  fail(ErrorKind::Unsupported, "no micro-kernel multiplies ", b);
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
