// How convolutions see their input: a box of output positions at a time, through a window that is plain memory, with
// the padding filled in and the dtype widened.
#pragma once

#include <array>

#include "devices/cpu/kernel.h"
#include "devices/cpu/kernels/gemm/micro_kernels.h"
#include "devices/cpu/kernels/simd/simd.h"

namespace weft::cpu::HWY_NAMESPACE {

// Batch, depth, height and width.
inline constexpr int kImageAxes = 4;
using Position = std::array<int64_t, kImageAxes>;

inline int64_t volume(const Position& sizes) { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }

inline int64_t dot(const Position& a, const Position& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}

// The position with this row-major index.
Position position_of(int64_t index, const Position& sizes);

// Lists first + dot(p, strides) for each position p, in row-major order.
void list_offsets(const Position& sizes, const Position& strides, int64_t first, int64_t* offsets);

// An [N, C, D, H, W] operand.
struct Image {
  explicit Image(const OperandSpec& spec);

  // From here on a channel is two of the operand's, or the last one alone.
  void pair_channels();
  bool has_dense_channels() const { return pairing ? pairing.is_adjacent() : channel_stride == 1; }
  bool ends_alone_in(Range some) const { return ends_alone && some.end == channels; }

  DType dtype;
  Position sizes{};
  Position strides{};
  int64_t channels;
  int64_t channel_stride;
  Pairing pairing{};
  bool ends_alone = false;
};

// A [K, C / groups, D, H, W] operand. Its batch axis has one tap.
struct Filter {
  explicit Filter(const OperandSpec& spec);

  // Whether tap i lies at offset i.
  bool has_dense_taps() const;

  Position taps{};
  Position tap_strides{};
  int64_t outputs;
  int64_t output_stride;
  int64_t inputs;
  int64_t input_stride;
};

struct Box {
  Position first;
  Position sizes;
};

// The largest box of at most `most` positions that is a run of row-major indices, evened out along its axis.
Position box_sizes(const Position& image, int64_t most);

// Output o and tap t read input origin + o * stride + t * dilation.
struct Stencil {
  Position origin;
  Position stride;
  Position dilation;
  Position taps;

  static Stencil of(const prim::ConvGeometry& geometry, const Position& taps);
};

// Position p of the box, tap t and channel c read data[dot(p, strides) + dot(t, tap_strides) + c * channel_stride].
template <class T>
struct Window {
  const T* data;
  Position strides;
  Position tap_strides;
  int64_t channel_stride;
};

enum class WindowOrder : uint8_t { ChannelsFirst, ChannelsLast };

// The elements of staging memory for any box up to these sizes.
int64_t window_size(const Stencil& stencil, const Position& box, int64_t channels);

// Gathers into `staging`, unless the image can be read where it lies.
template <class T>
Window<T> open_window(const Image& image, const void* data, const Stencil& stencil, const Box& box, Range channels,
                      WindowOrder order, T* staging);

// Adds the part of the image that open_window will read, where that has a simple shape.
void prefetch_window(const Image& image, const void* data, const Stencil& stencil, const Box& box, Range channels,
                     Prefetcher& prefetcher);

// make_conv for ConvWeightGrad.
std::unique_ptr<Kernel> make_conv_weight_grad(const KernelRequest& request);

}  // namespace weft::cpu::HWY_NAMESPACE
