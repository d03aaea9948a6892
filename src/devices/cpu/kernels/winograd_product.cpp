#include "devices/cpu/kernels/winograd_product.h"

#include <utility>

#include "devices/cpu/kernels/simd.h"

#define WEFT_UNROLLED _Pragma("GCC unroll 8")

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {
namespace {

// A register tile fetches ahead once in each round of so many steps along the depth.
constexpr int kRoundSteps = 4;
// About as fast as memory delivers. More would only stall the arithmetic.
constexpr int kLinesPerRound = std::max<int>(1, kPanelWidth<float> * sizeof(float) / kCacheLine);
constexpr int kFractionBits = 16;

HWY_INLINE void fetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

struct Stream {
  uintptr_t next;
  int64_t round_bytes;
};

// What the register tiles of one product share.
struct Context {
  int64_t left_row_stride;
  int64_t left_step;
  int64_t right_step;
  int64_t sums_pitch;
  int64_t depth;
  bool accumulate;
  // The next point's operands.
  Stream left;
  Stream right;
  const uintptr_t* wishes;
  int64_t wish;  // an index in fixed point
  int64_t wishes_per_round;
};

template <int kRows, int kVectors>
HWY_NOINLINE void multiply_tile(Context& context, const float* left, const float* right, float* out) {
  Vec<float> sums[kRows][kVectors];
  const float* rows[kRows];
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    rows[r] = left + r * context.left_row_stride;
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = hn::Zero(Tag<float>());
      if (v * HWY_MAX_BYTES % kCacheLine == 0) __builtin_prefetch(out + r * context.sums_pitch + v * kLanes<float>, 1);
    }
  }
  const int64_t left_step = context.left_step;
  const int64_t right_step = context.right_step;
  int64_t at = 0;
  for (int64_t remaining = context.depth; remaining > 0; remaining -= kRoundSteps) {
    WEFT_UNROLLED for (int line = 0; line < kLinesPerRound; ++line) {
      fetch(context.right.next + line * kCacheLine);
      if (line % 2 == 0) fetch(context.left.next + line / 2 * kCacheLine);
      fetch(context.wishes[(context.wish >> kFractionBits) + line]);
    }
    context.left.next += context.left.round_bytes;
    context.right.next += context.right.round_bytes;
    context.wish += context.wishes_per_round;
    const int64_t end = at + std::min<int64_t>(remaining, kRoundSteps) * left_step;
    do {
      Vec<float> columns[kVectors];
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) columns[v] = load(right + v * kLanes<float>);
      WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
        const Vec<float> factor = splat(rows[r][at]);
        WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(factor, columns[v], sums[r][v]);
      }
      right += right_step;
      at += left_step;
    } while (at != end);
  }
  const int64_t pitch = context.sums_pitch;
  if (context.accumulate) {
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = hn::Add(sums[r][v], load(out + r * pitch + v * kLanes<float>));
      }
    }
  }
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) store(sums[r][v], out + r * pitch + v * kLanes<float>);
  }
}

using TileKernel = void (*)(Context&, const float*, const float*, float*);

template <int... kIndex>
constexpr auto tile_kernels(std::integer_sequence<int, kIndex...> /*all*/) {
  return std::array<TileKernel, sizeof...(kIndex)>{
      multiply_tile<kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}

constexpr auto kTileKernels = tile_kernels(std::make_integer_sequence<int, kTileRows * kTileVectors>());

}  // namespace

void Wishlist::add(const void* first, int64_t rows, int64_t bytes, int64_t stride) {
  if (stride == bytes) bytes *= std::exchange(rows, 1);
  auto row = reinterpret_cast<uintptr_t>(first);
  for (int64_t r = 0; r < rows; ++r, row += stride) {
    for (uintptr_t line = row / kCacheLine * kCacheLine; line < row + bytes; line += kCacheLine) lines_.push_back(line);
  }
}

void multiply_planes(const Product& product, Wishlist& wishes) {
  const auto& [left, is_transposed, right, sums, accumulate, extent] = product;
  const int64_t strips = ceil_div(extent.rows, kTileRows);
  const int64_t vectors = ceil_div(extent.columns, kLanes<float>);
  const int64_t rounds = strips * ceil_div(vectors, kTileVectors) * ceil_div(extent.depth, kRoundSteps);
  const auto round_bytes = [&](int64_t floats, int64_t most_lines) {
    return std::min(ceil_div(floats * int64_t{sizeof(float)}, rounds), most_lines * kCacheLine);
  };
  const int64_t wanted = std::ssize(wishes.lines());
  wishes.add(sums.data, kLinesPerRound, 1, 0);  // the last round reads past the end

  Context context{is_transposed ? 1 : left.pitch,
                  is_transposed ? left.pitch : 1,
                  right.pitch,
                  sums.pitch,
                  extent.depth,
                  accumulate,
                  {0, round_bytes((is_transposed ? extent.depth : extent.rows) * left.pitch, (kLinesPerRound + 1) / 2)},
                  {0, round_bytes(extent.depth * right.pitch, kLinesPerRound)},
                  wishes.lines().data(),
                  0,
                  std::min((wanted << kFractionBits) / (rounds * kPoints), int64_t{kLinesPerRound} << kFractionBits)};
  // Strips share the rows evenly: a thin one has too few sums to hide a multiply-add's latency.
  const int64_t least_rows = extent.rows / strips;
  const int64_t taller_strips = extent.rows % strips;
  for (int64_t p = 0; p < kPoints; ++p) {
    context.left.next = reinterpret_cast<uintptr_t>(left.data + (p + 1) * left.stride);
    context.right.next = reinterpret_cast<uintptr_t>(right.data + (p + 1) * right.stride);
    for (int64_t strip = 0, row = 0; strip < strips; ++strip) {
      const int64_t rows = least_rows + (strip < taller_strips ? 1 : 0);
      for (int64_t v = 0; v < vectors; v += kTileVectors) {
        kTileKernels[(rows - 1) * kTileVectors + std::min(kTileVectors, vectors - v) - 1](
            context, left.data + p * left.stride + row * context.left_row_stride,
            right.data + p * right.stride + v * kLanes<float>, sums.row(row) + p * sums.stride + v * kLanes<float>);
      }
      row += rows;
    }
  }
  wishes.clear();
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
