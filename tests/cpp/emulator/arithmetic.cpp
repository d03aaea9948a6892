#include "emulator/arithmetic.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/element.h"
#include "support/random_tensor.h"

namespace weft::emulator {
namespace {

constexpr int64_t kTileRows = 6;
constexpr int64_t kVectorBytes = 32;
template <class T>
constexpr int64_t kTileColumns = 2 * kVectorBytes / sizeof(T);
constexpr int64_t kDepthBlock = 256;
constexpr int64_t kRowBlock = 32 * kTileRows;

// Without the last `axes` axes.
Dims leading_offsets(const Layout& layout, size_t axes) {
  return test::element_offsets({Dims(layout.sizes.begin(), layout.sizes.end() - static_cast<int64_t>(axes)),
                                Dims(layout.strides.begin(), layout.strides.end() - static_cast<int64_t>(axes))});
}

// Calls `visit` with each element and its place in row-major order.
template <class Visit>
void for_elements(const Tensor& tensor, const Visit& visit) {
  const int64_t length = tensor.sizes().back();
  const int64_t step = tensor.strides().back();
  visit_dtype(tensor.dtype, [&]<class Element>(Element) {
    int64_t place = 0;
    for (const int64_t start : leading_offsets(tensor.layout, 1)) {
      for (int64_t i = 0; i < length; ++i) visit(static_cast<Element*>(tensor.data)[start + i * step], place++);
    }
  });
}

// Elements at `data`, with strides.
struct Matrix {
  DType dtype;
  const void* data;
  int64_t rows, columns, row_step, column_step;

  Matrix transposed() const { return {dtype, data, columns, rows, column_step, row_step}; }
};

template <class T>
Matrix dense_matrix(const T* data, int64_t rows, int64_t columns) {
  return {std::is_same_v<T, float> ? DType::F32 : DType::F64, data, rows, columns, columns, 1};
}

// Columns [first, first + depth) as panels of `height` rows, each a column after another and padded with zeros.
template <class T>
void pack(const Matrix& from, int64_t first, int64_t depth, int64_t height, std::vector<T>& panels) {
  panels.assign(round_up(from.rows, height) * depth, 0);
  visit_dtype(from.dtype, [&]<class Element>(Element) {
    for (int64_t top = 0; top < from.rows; top += height) {
      for (int64_t k = 0; k < depth; ++k) {
        const auto* column = static_cast<const Element*>(from.data) + (first + k) * from.column_step;
        T* const to = &panels[top * depth + k * height];
        for (int64_t r = 0; r < std::min(height, from.rows - top); ++r)
          to[r] = convert<T>(column[(top + r) * from.row_step]);
      }
    }
  });
}

template <class T>
[[gnu::always_inline]] inline void sum_tile_inline(const T* a, const T* b, int64_t depth, T* tile) {
  using Vector [[gnu::vector_size(kVectorBytes)]] = T;
  Vector sums[kTileRows][2] = {};
  for (int64_t k = 0; k < depth; ++k, a += kTileRows, b += kTileColumns<T>) {
    Vector left;
    Vector right;
    std::memcpy(&left, b, kVectorBytes);
    std::memcpy(&right, b + kTileColumns<T> / 2, kVectorBytes);
#pragma GCC unroll 6
    for (int64_t r = 0; r < kTileRows; ++r) {
      sums[r][0] += a[r] * left;
      sums[r][1] += a[r] * right;
    }
  }
  std::memcpy(tile, sums, sizeof sums);
}

#ifdef __x86_64__
template <class T>
[[gnu::target("avx2")]] void sum_tile_avx2(const T* a, const T* b, int64_t depth, T* tile) {
  sum_tile_inline(a, b, depth, tile);
}
#endif

template <class T>
void sum_tile(const T* a, const T* b, int64_t depth, T* tile) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return sum_tile_avx2(a, b, depth, tile);
#endif
  sum_tile_inline(a, b, depth, tile);
}

// `sums` lies row after row.
template <class T>
void add_product(const Matrix& a, const Matrix& b, T* sums) {
  std::vector<T> left;
  std::vector<T> right;
  std::array<T, kTileRows * kTileColumns<T>> tile;
  for (int64_t first = 0; first < a.columns; first += kDepthBlock) {
    const int64_t depth = std::min(kDepthBlock, a.columns - first);
    pack(a, first, depth, kTileRows, left);
    pack(b.transposed(), first, depth, kTileColumns<T>, right);
    for (int64_t block = 0; block < a.rows; block += kRowBlock) {
      for (int64_t column = 0; column < b.columns; column += kTileColumns<T>) {
        const int64_t width = std::min(kTileColumns<T>, b.columns - column);
        for (int64_t row = block; row < std::min(a.rows, block + kRowBlock); row += kTileRows) {
          sum_tile(&left[row * depth], &right[column * depth], depth, tile.data());
          for (int64_t r = 0; r < std::min(kTileRows, a.rows - row); ++r) {
            for (int64_t c = 0; c < width; ++c)
              sums[(row + r) * b.columns + column + c] += tile[r * kTileColumns<T> + c];
          }
        }
      }
    }
  }
}

Matrix matrix_at(const Tensor& tensor, int64_t offset) {
  const auto& [sizes, strides] = tensor.layout;
  const void* data = static_cast<const char*>(tensor.data) + offset * size_of(tensor.dtype);
  return {tensor.dtype, data, sizes.end()[-2], sizes.back(), strides.end()[-2], strides.back()};
}

int64_t volume(const Tensor& image) { return image.sizes()[2] * image.sizes()[3] * image.sizes()[4]; }

Spatial position_in(const Tensor& image, int64_t index) {
  const Dims& sizes = image.sizes();
  return {index / sizes[4] / sizes[3], index / sizes[4] % sizes[3], index % sizes[4]};
}

// For each tap and then each pixel of y, the pixel of x that it reads, or -1 in the padding.
Dims patch_pixels(const prim::ConvGeometry& geometry, const Tensor& x, const Tensor& weight, const Tensor& y) {
  Dims pixels;
  for (int64_t t = 0; t < volume(weight); ++t) {
    for (int64_t p = 0; p < volume(y); ++p) {
      const Spatial tap = position_in(weight, t);
      const Spatial to = position_in(y, p);
      int64_t pixel = 0;
      for (size_t d = 0; d < 3 && pixel >= 0; ++d) {
        const int64_t at = to[d] * geometry.stride[d] + tap[d] * geometry.dilation[d] - geometry.padding[d];
        pixel = at >= 0 && at < x.sizes()[d + 2] ? pixel * x.sizes()[d + 2] + at : -1;
      }
      pixels.push_back(pixel);
    }
  }
  return pixels;
}

}  // namespace

template <class T>
std::vector<T> read_all(const Tensor& tensor) {
  std::vector<T> values(element_count(tensor.sizes()));
  for_elements(tensor, [&](const auto& element, int64_t place) { values[place] = convert<T>(element); });
  return values;
}

template <class T>
void write_all(const Tensor& tensor, const std::vector<T>& values) {
  for_elements(tensor,
               [&]<class Element>(Element& element, int64_t place) { element = convert<Element>(values[place]); });
}

Tensor as_tf32(const Tensor& tensor) {
  constexpr uint32_t kLastKept = 1U << 13;
  std::vector<float> values = read_all<float>(tensor);
  for (float& x : values) {
    if (std::isfinite(x)) x = std::bit_cast<float>((std::bit_cast<uint32_t>(x) + kLastKept / 2) & ~(kLastKept - 1));
  }
  Tensor rounded = Tensor::empty(DType::F32, Layout::contiguous(tensor.sizes()));
  write_all(rounded, values);
  return rounded;
}

template <class T>
std::vector<T> multiply_all(const Tensor& a, const Tensor& b) {
  const Dims lefts = leading_offsets(a.layout, 2);
  const Dims rights = leading_offsets(b.layout, 2);
  const int64_t each = a.sizes().end()[-2] * b.sizes().back();
  std::vector<T> sums(lefts.size() * each);
  for (size_t i = 0; i < lefts.size(); ++i)
    add_product(matrix_at(a, lefts[i]), matrix_at(b, rights[i]), &sums[i * each]);
  return sums;
}

// For each image and group, y = weight patches, where a row of the patches is what one tap reads of one channel.
template <class T>
void convolve(const prim::ConvGeometry& geometry, const Tensor& x, const Tensor& weight, const Tensor& y,
              Unknown unknown) {
  const auto known = [&](const Tensor& tensor, Unknown role) {
    return role == unknown ? std::vector<T>(element_count(tensor.sizes())) : read_all<T>(tensor);
  };
  std::vector<T> xs = known(x, Unknown::Input);
  std::vector<T> weights = known(weight, Unknown::Weight);
  std::vector<T> ys = known(y, Unknown::Output);
  const Dims pixels = patch_pixels(geometry, x, weight, y);
  const int64_t channels = weight.sizes()[1];
  const int64_t filters = weight.sizes()[0] / geometry.groups;
  const int64_t depth = channels * volume(weight);
  for (int64_t part = 0; part < x.sizes()[0] * geometry.groups; ++part) {
    std::vector<T> patches(depth * volume(y));
    const auto for_patches = [&](const auto& visit) {
      for (int64_t c = 0; c < channels; ++c) {
        T* const plane = &xs[(part * channels + c) * volume(x)];
        for (size_t i = 0; i < pixels.size(); ++i) {
          if (pixels[i] >= 0) visit(plane[pixels[i]], patches[c * pixels.size() + i]);
        }
      }
    };
    T* const own_weights = &weights[part % geometry.groups * filters * depth];
    T* const own_ys = &ys[part * filters * volume(y)];
    const Matrix w = dense_matrix(own_weights, filters, depth);
    const Matrix p = dense_matrix(patches.data(), depth, volume(y));
    const Matrix dy = dense_matrix(own_ys, filters, volume(y));
    if (unknown == Unknown::Input) {
      add_product(w.transposed(), dy, patches.data());
      for_patches([](T& pixel, T patch) { pixel += patch; });
      continue;
    }
    for_patches([](T pixel, T& patch) { patch = pixel; });
    unknown == Unknown::Output ? add_product(w, p, own_ys) : add_product(dy, p.transposed(), own_weights);
  }
  if (unknown == Unknown::Input) write_all(x, xs);
  if (unknown == Unknown::Weight) write_all(weight, weights);
  if (unknown == Unknown::Output) write_all(y, ys);
}

#define WEFT_INSTANTIATE(T)                                           \
  template std::vector<T> read_all(const Tensor&);                    \
  template void write_all(const Tensor&, const std::vector<T>&);      \
  template std::vector<T> multiply_all(const Tensor&, const Tensor&); \
  template void convolve<T>(const prim::ConvGeometry&, const Tensor&, const Tensor&, const Tensor&, Unknown);
WEFT_INSTANTIATE(float)
WEFT_INSTANTIATE(double)
#undef WEFT_INSTANTIATE

}  // namespace weft::emulator
