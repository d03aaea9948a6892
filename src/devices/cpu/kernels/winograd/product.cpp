#include "devices/cpu/kernels/winograd/product.h"

#include <utility>

#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {
namespace {

// A register tile fetches ahead once in each round of so many steps along the depth.
constexpr int kRoundSteps = 4;
// About as fast as memory delivers. More would only stall the arithmetic.
constexpr int kLinesPerRound = std::max<int>(1, kPanelWidth<float> * sizeof(float) / kCacheLine);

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
  Stream left;
  Stream right;
  WishCursor wishes;
};

template <int kRows, int kVectors>
HWY_NOINLINE void multiply_tile(Context& context, const float* left, const float* right, float* out) {
  Vec<float> sums[kRows][kVectors];
  const float* rows[kRows];
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    rows[r] = left + r * context.left_row_stride;
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = hn::Zero(Tag<float>());
      if (v * HWY_MAX_BYTES % kCacheLine == 0)
        fetch_to_write(reinterpret_cast<uintptr_t>(out + r * context.sums_pitch + v * kLanes<float>));
    }
  }
  const int64_t left_step = context.left_step;
  const int64_t right_step = context.right_step;
  int64_t at = 0;
  for (int64_t remaining = context.depth; remaining > 0; remaining -= kRoundSteps) {
    WEFT_UNROLLED for (int line = 0; line < kLinesPerRound; ++line) {
      fetch_to_read(context.right.next + line * kCacheLine);
      if (line % 2 == 0) fetch_to_write(context.left.next + line / 2 * kCacheLine);
    }
    context.wishes.fetch<kLinesPerRound>();
    context.left.next += context.left.round_bytes;
    context.right.next += context.right.round_bytes;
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

Stream stream_of(const float* first, int64_t floats, int64_t rounds, int64_t most_lines) {
  return {reinterpret_cast<uintptr_t>(first),
          std::min(ceil_div(floats * kFloatBytes, std::max<int64_t>(rounds, 1)), most_lines * kCacheLine)};
}

template <bool kIsOverTiles>
void multiply_planes(const Product& product, const Planes& right, Wishlist& wishes) {
  const Planes& left = product.left;
  const Planes& sums = product.sums;
  const int64_t vectors = sums.pitch / kLanes<float>;
  const auto rounds_for = [&](int64_t tiles) {
    return ceil_div(kIsOverTiles ? product.channels : tiles, kTileRows) * ceil_div(vectors, kTileVectors) *
           ceil_div(kIsOverTiles ? tiles : product.channels, kRoundSteps);
  };
  int64_t all_rounds = 0;
  for (int64_t p = 0; p < kPoints; ++p) all_rounds += rounds_for(product.users.of(p).size());
  Context context{kIsOverTiles ? 1 : left.pitch,
                  kIsOverTiles ? left.pitch : 1,
                  right.pitch,
                  sums.pitch,
                  0,
                  product.accumulate,
                  {},
                  {},
                  wishes.spread(all_rounds, kLinesPerRound)};
  const int64_t left_lead = product.precedes_transform ? kPoints : 1;
  for (int64_t p = 0; p < kPoints; ++p) {
    const Range tiles = product.users.of(p);
    const int64_t rounds = rounds_for(tiles.size());
    context.depth = kIsOverTiles ? tiles.size() : product.channels;
    context.left = stream_of(left.data + (p + left_lead) * left.stride, left.stride, rounds, (kLinesPerRound + 1) / 2);
    context.right = stream_of(right.data + (p + 1) * right.stride, right.stride, rounds, kLinesPerRound);
    const float* const factors = right.row(kIsOverTiles ? tiles.begin : 0) + p * right.stride;
    const float* strip = left.row(tiles.begin) + p * left.stride;
    float* out = sums.row(kIsOverTiles ? 0 : tiles.begin) + p * sums.stride;
    for (int64_t remaining = kIsOverTiles ? product.channels : tiles.size(); remaining > 0;) {
      // The last two strips share their rows evenly: a thin one has too few sums to hide a multiply-add's latency.
      const int64_t rows = remaining <= kTileRows ? remaining : std::min(kTileRows, (remaining + 1) / 2);
      for (int64_t v = 0; v < vectors; v += kTileVectors) {
        kTileKernels[(rows - 1) * kTileVectors + std::min(kTileVectors, vectors - v) - 1](
            context, strip, factors + v * kLanes<float>, out + v * kLanes<float>);
      }
      strip += rows * context.left_row_stride;
      out += rows * sums.pitch;
      remaining -= rows;
    }
  }
}

}  // namespace

void Wishlist::add(const void* first, int64_t rows, int64_t bytes, int64_t stride) {
  if (stride == bytes) bytes *= std::exchange(rows, 1);
  auto row = reinterpret_cast<uintptr_t>(first);
  const int64_t length = ceil_div(bytes, kCacheLine) + ((row | stride) % kCacheLine != 0 ? 1 : 0);
  const int64_t start = std::exchange(count_, count_ + rows * length);
  if (count_ > std::ssize(lines_)) lines_.resize(2 * count_);
  uintptr_t* lines = lines_.data() + start;
  for (int64_t r = 0; r < rows; ++r, row += stride, lines += length) {
    for (int64_t i = 0; i < length; ++i) lines[i] = row + i * kCacheLine;
  }
}

WishCursor Wishlist::spread(int64_t steps, int64_t lines) {
  const int64_t wanted = count_;
  add(this, lines, 1, 0);  // the last step reads past the end
  count_ = 0;
  return {lines_.data(), 0,
          std::min((wanted << WishCursor::kFractionBits) / steps, lines << WishCursor::kFractionBits)};
}

void multiply_weights(const Product& product, const Planes& weights, Wishlist& wishes) {
  multiply_planes<false>(product, weights, wishes);
}

void multiply_over_tiles(const Product& product, const Planes& right, Wishlist& wishes) {
  multiply_planes<true>(product, right, wishes);
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
