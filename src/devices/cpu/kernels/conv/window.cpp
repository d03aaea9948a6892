#include "devices/cpu/kernels/conv/window.h"

#include <algorithm>

#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

// One axis of a gathered window: `runs` runs of `length` slots. Slot i of run r holds input first + r * leap + i *
// step. It is either the whole span that the taps cover or, if that has gaps, one run for each tap.
struct Slots {
  int64_t first;
  int64_t runs;
  int64_t leap;
  int64_t length;
  int64_t step;
  int64_t per_output;
  int64_t per_tap;

  int64_t count() const { return runs * length; }
  int64_t input(int64_t slot) const {
    return runs == 1 ? first + slot * step : first + slot / length * leap + slot % length * step;
  }
};

int64_t span_of(const Stencil& stencil, int axis, int64_t outputs) {
  return (outputs - 1) * stencil.stride[axis] + (stencil.taps[axis] - 1) * stencil.dilation[axis] + 1;
}

int64_t first_input(const Stencil& stencil, const Box& box, int axis) {
  return stencil.origin[axis] + box.first[axis] * stencil.stride[axis];
}

Slots slots_of(const Stencil& stencil, const Box& box, int axis) {
  const int64_t first = first_input(stencil, box, axis);
  const int64_t outputs = box.sizes[axis];
  const int64_t span = span_of(stencil, axis, outputs);
  if (span <= outputs * stencil.taps[axis]) return {first, 1, 0, span, 1, stencil.stride[axis], stencil.dilation[axis]};
  return {first, stencil.taps[axis], stencil.dilation[axis], outputs, stencil.stride[axis], 1, outputs};
}

// Copies the lines of an image into a window.
template <class T>
struct LineReader {
  const Image& image;
  const Slots& slots;
  int64_t channels;
  bool ends_alone;
  bool channels_last;
  int64_t pitch;  // between slots if channels are last, or else between channels

  void clear(T* to, int64_t count) const {
    if (count == 0) return;
    if (channels_last) {
      std::fill_n(to, count * pitch, T{0});
    } else {
      for (int64_t c = 0; c < channels; ++c) std::fill_n(to + c * pitch, count, T{0});
    }
  }

  // `line` is null in the padding.
  void read(const void* line, T* to) const {
    if (line == nullptr) return clear(to, slots.count());
    const int64_t slot_stride = channels_last ? pitch : 1;
    for (int64_t run = 0; run < slots.runs; ++run, to += slots.length * slot_stride) {
      const int64_t first = slots.first + run * slots.leap;
      const auto slots_before = [&](int64_t input) {
        return std::min(slots.length, ceil_div(std::max<int64_t>(0, input - first), slots.step));
      };
      const Range inside{slots_before(0), slots_before(image.sizes[3])};
      clear(to, inside.begin);
      clear(to + inside.end * slot_stride, slots.length - inside.end);
      if (inside.size() == 0) continue;
      const void* const from = element_at(line, image.dtype, (first + inside.begin * slots.step) * image.strides[3]);
      const int64_t stride = inside.size() > 1 ? slots.step * image.strides[3] : 0;
      T* const target = to + inside.begin * slot_stride;
      const auto read_channels = [&](Range some, Pairing pairing) {
        const void* const source = element_at(from, image.dtype, some.begin * image.channel_stride);
        if (channels_last) {
          read_block(source, image.dtype, pairing, {stride, image.channel_stride}, target + some.begin, pitch,
                     inside.size(), some.size());
        } else {
          read_block(source, image.dtype, pairing, {image.channel_stride, stride}, target + some.begin * pitch, pitch,
                     some.size(), inside.size());
        }
      };
      if (!ends_alone || channels > 1) read_channels({0, channels - (ends_alone ? 1 : 0)}, image.pairing);
      if (ends_alone) read_channels({channels - 1, channels}, {Pairing::Kind::FirstOnly});
    }
  }
};

}  // namespace

Position position_of(int64_t index, const Position& sizes) {
  Position position{};
  for (int axis = kImageAxes - 1; axis >= 0; --axis) {
    position[axis] = index % sizes[axis];
    index /= sizes[axis];
  }
  return position;
}

void list_offsets(const Position& sizes, const Position& strides, int64_t first, int64_t* offsets) {
  const int64_t width = sizes[3];
  const int64_t step = strides[3];
  for (int64_t n = 0; n < sizes[0]; ++n) {
    for (int64_t d = 0; d < sizes[1]; ++d) {
      for (int64_t h = 0; h < sizes[2]; ++h, offsets += width) {
        const int64_t line = first + dot({n, d, h, 0}, strides);
        for (int64_t w = 0; w < width; ++w) offsets[w] = line + w * step;
      }
    }
  }
}

Image::Image(const OperandSpec& spec) : dtype(spec.dtype) {
  const Layout layout = spec.access.layout();
  sizes = {layout.sizes[0], layout.sizes[2], layout.sizes[3], layout.sizes[4]};
  strides = {layout.strides[0], layout.strides[2], layout.strides[3], layout.strides[4]};
  channels = layout.sizes[1];
  channel_stride = layout.strides[1];
}

void Image::pair_channels() {
  pairing = {Pairing::Kind::Both, channel_stride};
  ends_alone = channels % 2 != 0;
  channels = ceil_div(channels, 2);
  channel_stride *= 2;
}

Filter::Filter(const OperandSpec& spec) {
  const Layout layout = spec.access.layout();
  taps = {1, layout.sizes[2], layout.sizes[3], layout.sizes[4]};
  tap_strides = {0, layout.strides[2], layout.strides[3], layout.strides[4]};
  outputs = layout.sizes[0];
  output_stride = layout.strides[0];
  inputs = layout.sizes[1];
  input_stride = layout.strides[1];
}

bool Filter::has_dense_taps() const {
  int64_t expected = 1;
  for (int axis = kImageAxes - 1; axis > 0; --axis) {
    if (taps[axis] > 1 && tap_strides[axis] != expected) return false;
    expected *= taps[axis];
  }
  return true;
}

Position box_sizes(const Position& image, int64_t most) {
  Position box{1, 1, 1, 1};
  for (int axis = kImageAxes - 1; axis >= 0; --axis) {
    box[axis] = even_piece(image[axis], most);
    if (box[axis] < image[axis]) break;
    most /= image[axis];
  }
  return box;
}

Stencil Stencil::of(const prim::ConvGeometry& geometry, const Position& taps) {
  Stencil stencil{{0, 0, 0, 0}, {1, 1, 1, 1}, {1, 1, 1, 1}, taps};
  for (int axis = 1; axis < kImageAxes; ++axis) {
    stencil.origin[axis] = -geometry.padding[axis - 1];
    stencil.stride[axis] = geometry.stride[axis - 1];
    if (taps[axis] > 1) stencil.dilation[axis] = geometry.dilation[axis - 1];
  }
  return stencil;
}

int64_t window_size(const Stencil& stencil, const Position& box, int64_t channels) {
  int64_t slots = 1;
  for (int axis = 0; axis < kImageAxes; ++axis) slots *= slots_of(stencil, {{}, box}, axis).count();
  return (slots + 2 * kCacheLine / int64_t{sizeof(float)}) * channels;  // with what odd_pitch may add
}

template <class T>
Window<T> open_window(const Image& image, const void* data, const Stencil& stencil, const Box& box, Range channels,
                      WindowOrder order, T* staging) {
  const bool channels_last = order == WindowOrder::ChannelsLast;
  data = element_at(data, image.dtype, channels.begin * image.channel_stride);
  const int64_t in_word = image.pairing ? 2 : 1;
  bool in_place =
      size_of(image.dtype) * in_word == sizeof(T) && channels_last && image.has_dense_channels() && !image.ends_alone;
  // Many taps of pixels that lie far apart would crowd a few sets of L1.
  in_place = in_place && (volume(stencil.taps) == 1 || image.strides[3] == channels.size() * in_word);
  Position first{};
  for (int axis = 0; axis < kImageAxes && in_place; ++axis) {
    first[axis] = first_input(stencil, box, axis);
    in_place = image.strides[axis] % in_word == 0 && first[axis] >= 0 &&
               first[axis] + span_of(stencil, axis, box.sizes[axis]) <= image.sizes[axis];
  }
  Window<T> window{staging, {}, {}, 1};
  if (in_place) {
    window.data = static_cast<const T*>(data) + dot(first, image.strides) / in_word;
    for (int axis = 0; axis < kImageAxes; ++axis) {
      if (box.sizes[axis] > 1) window.strides[axis] = stencil.stride[axis] * image.strides[axis] / in_word;
      window.tap_strides[axis] = stencil.dilation[axis] * image.strides[axis] / in_word;
    }
    return window;
  }

  std::array<Slots, kImageAxes> slots{};
  const int64_t slot_stride = channels_last ? channels.size() : 1;
  int64_t stride = slot_stride;
  for (int axis = kImageAxes - 1; axis >= 0; --axis) {
    slots[axis] = slots_of(stencil, box, axis);
    if (box.sizes[axis] > 1) window.strides[axis] = slots[axis].per_output * stride;
    window.tap_strides[axis] = slots[axis].per_tap * stride;
    stride *= slots[axis].count();
  }
  if (!channels_last) window.channel_stride = odd_pitch<T>(stride);
  const LineReader<T> reader{image,           slots[3],
                             channels.size(), image.ends_alone_in(channels),
                             channels_last,   channels_last ? slot_stride : window.channel_stride};
  for (int64_t n = 0; n < slots[0].count(); ++n) {
    for (int64_t d = 0; d < slots[1].count(); ++d) {
      for (int64_t h = 0; h < slots[2].count(); ++h, staging += slots[3].count() * slot_stride) {
        const Position line{slots[0].input(n), slots[1].input(d), slots[2].input(h), 0};
        const bool is_inside = line[1] >= 0 && line[1] < image.sizes[1] && line[2] >= 0 && line[2] < image.sizes[2];
        reader.read(is_inside ? element_at(data, image.dtype, dot(line, image.strides)) : nullptr, staging);
      }
    }
  }
  return window;
}

void prefetch_window(const Image& image, const void* data, const Stencil& stencil, const Box& box, Range channels,
                     Prefetcher& prefetcher) {
  Position first{};
  Position last{};
  int64_t needed = 1;
  for (int axis = 0; axis < kImageAxes; ++axis) {
    const int64_t start = first_input(stencil, box, axis);
    first[axis] = std::clamp<int64_t>(start, 0, image.sizes[axis] - 1);
    last[axis] = std::clamp<int64_t>(start + span_of(stencil, axis, box.sizes[axis]) - 1, 0, image.sizes[axis] - 1);
    needed *= slots_of(stencil, box, axis).count();
  }
  const int64_t pixel = image.strides[3];
  if (pixel <= 0) return;
  const int64_t pixels = (dot(last, image.strides) - dot(first, image.strides)) / pixel + 1;
  if (pixels <= 0 || pixels > 2 * needed) return;
  const int64_t size = size_of(image.dtype);
  data = element_at(data, image.dtype, dot(first, image.strides) + channels.begin * image.channel_stride);
  const int64_t in_word = image.pairing ? 2 : 1;
  if (image.has_dense_channels()) {
    prefetcher.add({data, pixels, channels.size() * in_word * size, pixel * size});
  } else if (pixel == 1) {
    prefetcher.add({data, channels.size() * in_word, pixels * size, image.channel_stride / in_word * size});
  }
}

template Window<float> open_window(const Image&, const void*, const Stencil&, const Box&, Range, WindowOrder, float*);
template Window<double> open_window(const Image&, const void*, const Stencil&, const Box&, Range, WindowOrder, double*);

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
