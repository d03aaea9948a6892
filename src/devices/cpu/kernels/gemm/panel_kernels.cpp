// The register tiles for weights in panels. A method says how a row of A is staged and how one block is multiplied.
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "devices/cpu/kernels/gemm/compression.h"
#include "devices/cpu/kernels/gemm/micro_kernels.h"
#include "devices/cpu/kernels/simd/dot_products.h"
#include "devices/cpu/kernels/simd/short_floats.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

using prim::Activations;

constexpr int kPanelVectors = kPanelColumns / kLanes<float>;
constexpr int kBlockVectors = kBlockDepth / kLanes<float>;
constexpr int64_t kStepBytes = kPanelColumns * sizeof(int32_t);  // a word for each column

// What one block of one tile reads.
struct BlockOperands {
  const char* a;
  const char* b;
  int64_t panel_bytes;
  const float* scales;
  const float* offsets;
  int64_t panel_scales;

  HWY_INLINE const char* weights(int vector, int64_t step) const {
    return b + vector / kPanelVectors * panel_bytes + step * kStepBytes + vector % kPanelVectors * HWY_MAX_BYTES;
  }
  HWY_INLINE Vec<float> of_group(const float* table, int vector) const {
    return load(table + vector / kPanelVectors * panel_scales + vector % kPanelVectors * kLanes<float>);
  }
};

template <int kRows, int kVectors>
using TileSums = Vec<float>[kRows][kVectors];

// As integers, magnitudes keep their order, and a NaN is the greatest.
HWY_INLINE BlockScale scale_of_block(const float* block) {
  Words largest = splat(0);
  for (int v = 0; v < kBlockVectors; ++v)
    largest = hn::Max(largest, hn::BitCast(Tag<int32_t>(), hn::Abs(load(block + v * kLanes<float>))));
  return BlockScale::of(std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(Tag<int32_t>(), largest))));
}

// The portable method: each weight becomes a float in a register.
template <PanelFormat kB>
struct Decoding {
  static constexpr Extension kExtension = Extension::None;
  static constexpr PanelFormat kFormat = kB;
  static constexpr DType kStaged = DType::F32;
  static constexpr int64_t kStagedBytes = kBlockDepth * sizeof(float);
  static constexpr bool kIsScaled = kB == PanelFormat::Int8 || kB == PanelFormat::Int4;
  static constexpr int kTileVectors = std::max(kPanelVectors, kVectorRegisters / 8);
  static constexpr int kTileRows = (kVectorRegisters * 3 / 4 / kTileVectors) - (kIsScaled ? 1 : 0);

  static bool stage(const float* row, int64_t blocks, Activations activations, char* to, int64_t step) {
    for (int64_t block = 0; block < blocks; ++block, row += kBlockDepth, to += step) {
      const bool rounds = activations == Activations::Rounded;
      const auto [scale, inverse] = rounds ? scale_of_block(row) : BlockScale{1, 1};
      for (int64_t i = 0; i < kBlockDepth; i += kLanes<float>) {
        const Vec<float> x = load(row + i);
        store(rounds ? hn::Mul(hn::Round(hn::Mul(x, splat(inverse))), splat(scale)) : x,
              reinterpret_cast<float*>(to) + i);
      }
    }
    return true;
  }

  static constexpr int kInAWord = kB == PanelFormat::Int4 ? 8 : kIsScaled ? 4 : 2;

  // The weights at depth kInAWord * step + kPlace.
  template <int kPlace>
  static HWY_INLINE Vec<float> decode(const BlockOperands& in, int vector, int64_t step) {
    const Tag<float> d;
    if constexpr (kB == PanelFormat::Float16) {
      const char* const panel = in.weights(vector / kPanelVectors * kPanelVectors, step);
      return load_widened(reinterpret_cast<const Half*>(panel) + kPlace * kPanelColumns +
                          vector % kPanelVectors * kLanes<float>);
    }
    const Words words = load_words(in.weights(vector, step));
    if constexpr (!kIsScaled) {
      return hn::BitCast(d, kPlace == 0 ? hn::ShiftLeft<16>(words) : hn::And(words, splat(-0x10000)));
    } else {
      const Words codes = kB == PanelFormat::Int8
                              ? hn::ShiftRight<24>(hn::ShiftLeft<24 - kPlace % 4 * 8>(words))
                              : hn::ShiftRight<28>(hn::ShiftLeft<28 - kPlace % 4 * 8 - kPlace / 4 * 4>(
                                    hn::Xor(words, splat(static_cast<int32_t>(0x88888888)))));
      return hn::MulAdd(hn::ConvertTo(d, codes), in.of_group(in.scales, vector), in.of_group(in.offsets, vector));
    }
  }

  template <int kPlace, int kRows, int kVectors>
  static HWY_INLINE void add_depth(TileSums<kRows, kVectors>& sums, const BlockOperands& in, int64_t step) {
    Vec<float> weights[kVectors];
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) weights[v] = decode<kPlace>(in, v, step);
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
      const Vec<float> a = splat(reinterpret_cast<const float*>(in.a)[r * kBlockDepth + step * kInAWord + kPlace]);
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) add_product(sums[r][v], a, weights[v]);
    }
    if constexpr (kPlace + 1 < kInAWord) add_depth<kPlace + 1, kRows, kVectors>(sums, in, step);
  }

  template <int kRows, int kVectors>
  static HWY_INLINE void add_block(TileSums<kRows, kVectors>& sums, const BlockOperands& in) {
#pragma GCC unroll 1
    for (int64_t step = 0; step < kBlockDepth / kInAWord; ++step) add_depth<0, kRows, kVectors>(sums, in, step);
  }
};

#ifdef WEFT_HAS_PAIR_DOTS
struct PairDots {
  static constexpr Extension kExtension = kPairDots;
  static constexpr PanelFormat kFormat = PanelFormat::BFloat16;
  static constexpr DType kStaged = DType::BF16;
  static constexpr int64_t kStagedBytes = kBlockDepth * sizeof(BFloat16);
  static constexpr int kTileVectors = 4;
  static constexpr int kTileRows = 6;

  static bool stage(const float* row, int64_t blocks, Activations /*exact*/, char* to, int64_t step) {
    for (int64_t block = 0; block < blocks; ++block)
      convert_row(row + block * kBlockDepth, reinterpret_cast<BFloat16*>(to + block * step), kBlockDepth);
    return true;
  }

  template <int kRows, int kVectors>
  static HWY_INLINE void add_block(TileSums<kRows, kVectors>& sums, const BlockOperands& in) {
#pragma GCC unroll 2
    for (int64_t step = 0; step < kBlockDepth / 2; ++step) {
      Words weights[kVectors];
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) weights[v] = load_words(in.weights(v, step));
      WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
        const Words a = splat_word(in.a + r * kStagedBytes + step * sizeof(int32_t));
        WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) add_pair_products(sums[r][v], a, weights[v]);
      }
    }
  }
};
#endif

#if HWY_TARGET != HWY_SSSE3
struct ByteBlock {
  int8_t codes[kBlockDepth];
  float scale;
  int32_t correction;  // takes back what the weights were raised by
};

// A block's products are summed exactly in int32, and then scaled into the float sums.
template <template <int> class Instructions, int kBits>
struct ByteDots {
  using Dots = Instructions<kBits>;
  static constexpr Extension kExtension = Dots::kExtension;
  static constexpr PanelFormat kFormat = kBits == 8 ? PanelFormat::Int8 : PanelFormat::Int4;
  static constexpr DType kStaged = DType::I8;
  static constexpr int64_t kStagedBytes = sizeof(ByteBlock);
  static constexpr int kTileVectors = std::max(kPanelVectors, 2);
  static constexpr int kTileRows = (kVectorRegisters == 32 ? 12 : 8) / kTileVectors;

  static bool stage(const float* row, int64_t blocks, Activations activations, char* to, int64_t step) {
    Words lowest = splat(0);
    for (int64_t i = 0; i < blocks; ++i, row += kBlockDepth) {
      ByteBlock& block = *reinterpret_cast<ByteBlock*>(to + i * step);
      const auto [scale, inverse] = activations == Activations::Rounded ? scale_of_block(row) : BlockScale{1, 1};
      Words total = splat(0);
      WEFT_UNROLLED for (int64_t k = 0; k < kBlockDepth; k += kLanes<float>) {
        const Words codes = hn::NearestInt(hn::Mul(load(row + k), splat(inverse)));
        hn::StoreU(hn::DemoteTo(Narrow<int8_t>(), codes), Narrow<int8_t>(), block.codes + k);
        total = hn::Add(total, codes);
        if (!Dots::kTakesLowestByte) lowest = hn::Min(lowest, codes);
      }
      block.scale = scale;
      block.correction = hn::GetLane(hn::Mul(hn::SumOfLanes(Tag<int32_t>(), total), splat(-Dots::kRaisedBy)));
    }
    return activations == Activations::Rounded || hn::AllTrue(Tag<int32_t>(), hn::Gt(lowest, splat(-128)));
  }

  static HWY_INLINE Words weights_at(const BlockOperands& in, int vector, int quad) {
    if constexpr (kBits == 8) return Dots::prepare(load_words(in.weights(vector, quad)));
    const Words both = load_words(in.weights(vector, quad / 2));
    return Dots::prepare(hn::And(quad % 2 == 0 ? both : hn::ShiftRight<4>(both), splat(0x0f0f0f0f)));
  }

  template <int kRows, int kVectors>
  static HWY_INLINE void add_block(TileSums<kRows, kVectors>& sums, const BlockOperands& in) {
    const auto* const a = reinterpret_cast<const ByteBlock*>(in.a);
    Words dots[kRows][kVectors];
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) dots[r][v] = Dots::start(splat(a[r].correction));
    }
    WEFT_UNROLLED for (int quad = 0; quad < kBlockDepth / kQuad; ++quad) {
      Words weights[kVectors];
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) weights[v] = weights_at(in, v, quad);
      WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
        const Words codes = splat_word(in.a + r * kStagedBytes + quad * kQuad);
        WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) Dots::add(dots[r][v], weights[v], codes);
      }
    }
    WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v)
          add_scaled(sums[r][v], Dots::finish(dots[r][v], splat(a[r].correction)), a[r], in, v);
    }
  }

  static HWY_INLINE void add_scaled(Vec<float>& sum, Words dots, const ByteBlock& a, const BlockOperands& in, int v) {
    sum = hn::MulAdd(hn::Mul(hn::ConvertTo(Tag<float>(), dots), splat(a.scale)), in.of_group(in.scales, v), sum);
  }
};
#endif

#if HWY_TARGET == HWY_NEON
// Two rows at a time, at twice the rate of dot products.
template <int kBits>
struct ByteMatrices : ByteDots<ArmDots, kBits> {
  using Base = ByteDots<ArmDots, kBits>;
  static constexpr Extension kExtension = Extension::Int8MatMul;
  static constexpr int kTileRows = 4;

  template <int kRows, int kVectors>
  static HWY_INLINE void add_block(TileSums<kRows, kVectors>& sums, const BlockOperands& in) {
    if constexpr (kRows % 2 != 0) {
      Base::template add_block<kRows, kVectors>(sums, in);
    } else {
      WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) add_vector<kRows, kVectors>(sums, in, v);
    }
  }

  template <int kRows, int kVectors>
  static HWY_INLINE void add_vector(TileSums<kRows, kVectors>& sums, const BlockOperands& in, int v) {
    const Tag<int32_t> d;
    const auto* const a = reinterpret_cast<const ByteBlock*>(in.a);
    Words left[kRows / 2];
    Words right[kRows / 2];
    WEFT_UNROLLED for (int r = 0; r < kRows; r += 2) left[r / 2] = right[r / 2] =
        hn::ConcatLowerLower(d, splat(a[r + 1].correction), splat(a[r].correction));
    WEFT_UNROLLED for (int quad = 0; quad < kBlockDepth / kQuad; quad += 2) {
      const Words first = Base::weights_at(in, v, quad);
      const Words second = Base::weights_at(in, v, quad + 1);
      WEFT_UNROLLED for (int r = 0; r < kRows; r += 2) {
        const Words rows{vreinterpretq_s32_s8(
            vcombine_s8(vld1_s8(a[r].codes + quad * kQuad), vld1_s8(a[r + 1].codes + quad * kQuad)))};
        add_matrix_products(left[r / 2], rows, hn::InterleaveLower(d, first, second));
        add_matrix_products(right[r / 2], rows, hn::InterleaveUpper(d, first, second));
      }
    }
    WEFT_UNROLLED for (int r = 0; r < kRows; r += 2) {
      Base::add_scaled(sums[r][v], hn::ConcatLowerLower(d, right[r / 2], left[r / 2]), a[r], in, v);
      Base::add_scaled(sums[r + 1][v], hn::ConcatUpperUpper(d, right[r / 2], left[r / 2]), a[r + 1], in, v);
    }
  }
};
#endif

constexpr int64_t kStreamAhead = 4096;

// A tile fetches `bytes` from `next` on with each block.
struct Fetching {
  const char* next;
  int64_t bytes;
};

// The first strip of rows expands a compressed B block by block, and leaves it in gemm.plain for the others.
template <class Method, int kRows, int kVectors, bool kExpands>
HWY_NOINLINE void multiply_panel_tile(const PanelGemm& gemm, int64_t row, int64_t panel, Fetching fetching) {
  constexpr int64_t kBlockBytes = block_bytes(Method::kFormat);
  const int64_t panel_scales = gemm.groups * kPanelColumns;
  const bool is_read_once = kExpands && gemm.m == kRows;
  std::array<compression::Reader, kExpands ? kVectors / kPanelVectors : 0> readers;
  for (int64_t i = 0; i < std::ssize(readers); ++i) {
    readers[i] = {gemm.b + (panel + i) * compression::panel_bytes(gemm.blocks),
                  gemm.overflow + (panel + i) * gemm.blocks * compression::kOverflowBytes, gemm.blocks};
  }
  BlockOperands in{gemm.a + row * gemm.blocks * Method::kStagedBytes,
                   gemm.plain != nullptr ? gemm.plain : gemm.b + panel * gemm.blocks * kBlockBytes,
                   is_read_once ? kBlockBytes : gemm.blocks * kBlockBytes,
                   gemm.scales + panel * panel_scales,
                   gemm.offsets + panel * panel_scales,
                   panel_scales};
  TileSums<kRows, kVectors> sums;
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = splat(0.0F);
  }
  const int64_t group_blocks = gemm.groups > 0 ? gemm.blocks / gemm.groups : 0;
  const bool widens = kRows <= kMostRowsToStream && kVectors == kPanelVectors && gemm.narrow_scales != nullptr;
  const BFloat16* narrow = widens ? gemm.narrow_scales + panel * panel_scales : nullptr;
  float widened[kPanelColumns];
  for (int64_t blocks = gemm.blocks, left = group_blocks; blocks > 0; --blocks) {
    if (widens) {
      prefetch_to_read(reinterpret_cast<uintptr_t>(narrow) + kStreamAhead / kBlockBytes * sizeof(widened));
      convert_row(narrow, widened, kPanelColumns);
      in.scales = widened;
    }
    for (const char* const end = fetching.next + fetching.bytes; fetching.next < end; fetching.next += kCacheLine)
      prefetch_to_read(reinterpret_cast<uintptr_t>(fetching.next));
    for (int64_t i = 0; i < std::ssize(readers); ++i)
      readers[i].read_block(gemm.plain + (in.b - gemm.plain) + i * in.panel_bytes);
    if constexpr (kRows * kVectors <= 4 && Method::kStaged != DType::I8) {
      // So few sums would wait for each other. With sums of their own, blocks overlap.
      TileSums<kRows, kVectors> own;
      WEFT_UNROLLED for (int i = 0; i < kRows * kVectors; ++i) own[i / kVectors][i % kVectors] = splat(0.0F);
      Method::template add_block<kRows, kVectors>(own, in);
      WEFT_UNROLLED for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] =
          hn::Add(sums[i / kVectors][i % kVectors], own[i / kVectors][i % kVectors]);
    } else {
      Method::template add_block<kRows, kVectors>(sums, in);
    }
    in.a += kRows * Method::kStagedBytes;
    if (!is_read_once) in.b += kBlockBytes;
    if (--left != 0) continue;
    left = group_blocks;
    if (widens) narrow += kPanelColumns;
    in.scales += kPanelColumns;
    in.offsets += kPanelColumns;
  }
  float* const c = gemm.c + row * gemm.c_stride + panel * kPanelColumns;
  const int64_t stride = gemm.c_stride;
  WEFT_UNROLLED for (int r = 0; r < kRows; ++r) {
    WEFT_UNROLLED for (int v = 0; v < kVectors; ++v) store(sums[r][v], c + r * stride + v * kLanes<float>);
  }
}

template <class Method, int kVectors, bool kExpands, int... kIndex>
constexpr auto panel_tiles_of_each_height(std::integer_sequence<int, kIndex...> /*all*/) {
  return std::array{multiply_panel_tile<Method, kIndex + 1, kVectors, kExpands>...};
}

// The narrow ones, and the wide.
template <class Method, bool kExpands>
constexpr auto panel_tiles() {
  constexpr auto kHeights = std::make_integer_sequence<int, Method::kTileRows>();
  return std::array{panel_tiles_of_each_height<Method, kPanelVectors, kExpands>(kHeights),
                    panel_tiles_of_each_height<Method, Method::kTileVectors, kExpands>(kHeights)};
}

template <class Method>
void multiply_panels(const PanelGemm& gemm) {
  static constexpr auto kPlain = panel_tiles<Method, false>();
  static constexpr auto kExpanding = panel_tiles<Method, Method::kFormat == PanelFormat::BFloat16>();
  constexpr int64_t kWidePanels = Method::kTileVectors / kPanelVectors;
  const bool is_compressed = gemm.plain != nullptr;
  const int64_t block = is_compressed ? compression::kBlockBytes : block_bytes(Method::kFormat);
  const int64_t panel_bytes = is_compressed ? compression::panel_bytes(gemm.blocks) : gemm.blocks * block;
  const int64_t strips = ceil_div(gemm.m, Method::kTileRows);
  for (int64_t panel = 0; panel < gemm.panels;) {
    const int64_t width = gemm.m > kMostRowsToStream && panel + kWidePanels <= gemm.panels ? kWidePanels : 1;
    // Otherwise the strips share out the fetching of the next tile's panels.
    const int64_t ahead = strips * width == 1 ? kStreamAhead : width * panel_bytes;
    Fetching fetching{gemm.b + panel * panel_bytes + ahead, round_up(ceil_div(width * block, strips), kCacheLine)};
    const char* const end = fetching.next + width * panel_bytes;
    // As much as the headers take.
    for (; fetching.next < end - width * gemm.blocks * block; fetching.next += kCacheLine)
      prefetch_to_read(reinterpret_cast<uintptr_t>(fetching.next));
    for (int64_t row = 0; row < gemm.m; row += Method::kTileRows) {
      const auto& tiles = (is_compressed && row == 0 ? kExpanding : kPlain)[width > 1];
      tiles[std::min<int64_t>(Method::kTileRows, gemm.m - row) - 1](gemm, row, panel, fetching);
      fetching.next += gemm.blocks * fetching.bytes;
      if (fetching.next >= end) fetching.bytes = 0;
    }
    panel += width;
  }
}

template <class Method>
constexpr PanelKernel panel_kernel(std::string_view name) {
  return {name,
          Method::kExtension,
          Method::kFormat,
          Method::kStaged,
          Method::kTileRows,
          Method::kTileVectors * kLanes<float>,
          Method::kStagedBytes,
          Method::stage,
          multiply_panels<Method>};
}

constexpr std::array kPanelKernels {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  panel_kernel<ByteDots<VnniDots, 8>>("int8 by vpdpbusd"), panel_kernel<ByteDots<VnniDots, 4>>("int4 by vpdpbusd"),
      panel_kernel<ByteDots<ShortDots, 8>>("int8 by vpmaddubsw"),
      panel_kernel<ByteDots<ShortDots, 4>>("int4 by vpmaddubsw"),
#elif HWY_TARGET == HWY_NEON
  panel_kernel<ByteMatrices<8>>("int8 by smmla"), panel_kernel<ByteMatrices<4>>("int4 by smmla"),
      panel_kernel<ByteDots<ArmDots, 8>>("int8 by sdot"), panel_kernel<ByteDots<ArmDots, 4>>("int4 by sdot"),
#endif
#ifdef WEFT_HAS_PAIR_DOTS
      panel_kernel<PairDots>("bfloat16 by dot products"),
#endif
#if HWY_TARGET != HWY_SSSE3
      panel_kernel<Decoding<PanelFormat::Float16>>("float16 in float32"),
#endif
      panel_kernel<Decoding<PanelFormat::BFloat16>>("bfloat16 in float32"),
      panel_kernel<Decoding<PanelFormat::Int8>>("int8 in float32"),
      panel_kernel<Decoding<PanelFormat::Int4>>("int4 in float32")
};

}  // namespace

std::span<const PanelKernel> panel_kernels() {
  static const std::vector<PanelKernel> runnable = those_that_run(kPanelKernels);
  return runnable;
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
