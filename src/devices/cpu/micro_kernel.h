// The register tiles under every matrix product, convolution and attention. Each vector target has one table of them,
// over the types of A, B and the accumulators. They work on blocks that their callers keep in cache.
#pragma once

#include <span>

#include "core/element.h"
#include "devices/cpu/epilogue/post_ops.h"
#include "devices/cpu/machine.h"
#include "devices/cpu/prefetch.h"
#include "graph/primitives.h"
#include "ops/quantization.h"

namespace weft::cpu {

// Element (r, k) is data[rows[r] + steps[k]]. So a matrix with any strides, or the patches of an image, are multiplied
// where they lie.
struct MatrixA {
  const void* data;
  const int64_t* rows;
  const int64_t* steps;
};

// Element (k, c) is data[c / nr * panel_stride + k * step + c % nr]. Whole vectors are read.
struct PanelsB {
  const void* data;
  int64_t step;
  int64_t panel_stride;
};

// Element (r, c) is data[r * stride + c], or data[rows[r] * stride + c] if there are `rows`.
struct MatrixC {
  void* data;
  int64_t stride;
  bool accumulate;
  const int64_t* rows = nullptr;
  const PostOps* post_ops = nullptr;  // for float32 sums that this call completes
};

// C = A B, or C += A B, where A is m by k and B is k by n. It sums from zero and only then adds what is there, so a
// long sum taken in slices keeps a small error.
struct Gemm {
  MatrixA a;
  PanelsB b;
  MatrixC c;
  int64_t m;
  int64_t n;
  int64_t k;
  // Their work is counted in vector multiply-adds, and the most urgent comes first.
  std::span<Prefetcher> prefetchers{};
};

// For dot products of bfloat16, two steps of the depth travel as one word, which all but the register tile take for a
// float. A product halves one of its depth's axes, and reads each element together with its partner.
struct Pairing {
  enum class Kind : uint8_t { None, Both, FirstOnly };

  Kind kind = Kind::None;
  int64_t partner = 0;  // in elements

  explicit operator bool() const { return kind != Kind::None; }
  bool is_adjacent() const { return kind == Kind::Both && partner == 1; }
};

struct MicroKernel {
  Extension extension;
  DType a;
  DType b;            // as pack() reads it
  DType packed_b;     // as the panels hold it
  DType accumulator;  // and C
  int64_t mr;         // the rows and columns of a whole tile
  int64_t nr;
  int64_t k_step;  // with 2, the operands are pairs, and all offsets and depths count those

  // Copies a k by n matrix with these strides into panels whose step is nr. The last vector is filled up with zeros.
  void (*pack)(const void* from, int64_t row_stride, int64_t column_stride, Pairing pairing, void* to,
               int64_t panel_stride, int64_t k, int64_t n);
  void (*run)(const Gemm& gemm);
  // The same for operands that are both dense along the depth, and so need no packing, which wins when one side is only
  // a few wide. Column c of B starts at c * panel_stride. It ignores the steps, C's rows and post-ops, and prefetchers.
  void (*run_dots)(const Gemm& gemm);
};

// The second half of the table is for weights that are read many times in few bits. Such a weight lies in panels of
// kPanelColumns that run through its whole depth, and is decoded in registers. A product of few rows then reads memory
// as one stream, and one of any number of rows reads the same bytes. The depth is whole blocks of kBlockDepth.
enum class PanelFormat : uint8_t {
  Int8,  // these two are as in ops/quantization.h
  Int4,
  BFloat16,  // [depth / 2][column][2]
  Float16,   // [depth][column]
};

// Of one block of one panel.
constexpr int64_t block_bytes(PanelFormat format) {
  if (format == PanelFormat::Int4) return kBlockDepth * kPanelColumns / 2;
  return kBlockDepth * kPanelColumns * (format == PanelFormat::Int8 ? 1 : 2);
}

// So few rows wait for nothing but memory, which gives one stream a third more than it gives four.
inline constexpr int64_t kMostRowsToStream = 2;

// C = A B, for float32 C and whole panels.
struct PanelGemm {
  const char* a;  // staged: [strip of mr rows][block][row]. The last strip may be lower.
  const char* b;
  const float* scales;   // [panel][group][column]; floats have no groups
  const float* offsets;  // the same, if A is staged as floats
  float* c;
  int64_t c_stride;
  int64_t m;
  int64_t panels;
  int64_t blocks;
  int64_t groups;
  // Up to kMostRowsToStream rows may give these instead of `scales`. They are then fetched along with B.
  const BFloat16* narrow_scales = nullptr;
  // With `plain`, which has room for the nr columns of a tile, B is as in kernels/gemm/compression.h.
  const char* overflow = nullptr;
  char* plain = nullptr;
};

struct PanelKernel {
  std::string_view name;
  Extension extension;
  PanelFormat b;
  DType a;  // as it is staged. I8 takes no Exact activations and no offsets.
  int64_t mr;
  int64_t nr;
  int64_t staged_bytes;  // of one block of one row

  // Stages one row, with its blocks `step` bytes apart. False if it holds an Int8 that this kernel would saturate on.
  bool (*stage)(const float* row, int64_t blocks, prim::Activations activations, char* to, int64_t step);
  void (*run)(const PanelGemm& gemm);
};

}  // namespace weft::cpu
