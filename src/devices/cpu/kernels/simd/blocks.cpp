#include "devices/cpu/kernels/simd/blocks.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

#include "core/element.h"
#include "devices/cpu/kernels/simd/short_floats.h"
#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {
namespace {

template <class T>
HWY_INLINE void copy_row(const T* from, T* to, int64_t count) {
  if (count < kLanes<T>) {
    if (!HWY_MEM_OPS_MIGHT_FAULT) return store_first(load_first(from, count), to, count);
    for (int64_t i = 0; i < kLanes<T> - 1; ++i) {
      if (i < count) to[i] = from[i];
    }
    return;
  }
  // The last vector overlaps the one before it.
  for (int64_t i = 0; i + kLanes<T> < count; i += kLanes<T>) store(load(from + i), to + i);
  store(load(from + count - kLanes<T>), to + count - kLanes<T>);
}

template <class T>
HWY_INLINE void fill_row(T value, T* to, int64_t count) {
  if (count < kLanes<T>) return store_first(splat(value), to, count);
  for (int64_t i = 0; i + kLanes<T> < count; i += kLanes<T>) store(splat(value), to + i);
  store(splat(value), to + count - kLanes<T>);
}

// kWidth rows of `from`, four wide, become four rows of `to`.
template <size_t kWidth>
HWY_INLINE void transpose_strip(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  const hn::FixedTag<float, kWidth> d;
  const hn::Repartition<uint64_t, decltype(d)> pairs;
  const auto row = [&](int64_t r) HWY_ATTR {
    if constexpr (kWidth == 4) {
      return hn::LoadU(d, from + r * from_stride);
    } else {
      const hn::Half<decltype(d)> half;
      return hn::Combine(d, hn::LoadU(half, from + (r + 4) * from_stride), hn::LoadU(half, from + r * from_stride));
    }
  };
  const auto r0 = row(0), r1 = row(1), r2 = row(2), r3 = row(3);
  const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(d, r0, r1));
  const auto low23 = hn::BitCast(pairs, hn::InterleaveLower(d, r2, r3));
  const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(d, r0, r1));
  const auto high23 = hn::BitCast(pairs, hn::InterleaveUpper(d, r2, r3));
  hn::StoreU(hn::BitCast(d, hn::InterleaveLower(pairs, low01, low23)), d, to);
  hn::StoreU(hn::BitCast(d, hn::InterleaveUpper(pairs, low01, low23)), d, to + to_stride);
  hn::StoreU(hn::BitCast(d, hn::InterleaveLower(pairs, high01, high23)), d, to + 2 * to_stride);
  hn::StoreU(hn::BitCast(d, hn::InterleaveUpper(pairs, high01, high23)), d, to + 3 * to_stride);
}

// to[c * to_stride + r] = from[r * from_stride + c], for at least kWidth rows and four columns. Edges overlap.
template <size_t kWidth>
void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows, int64_t columns) {
  constexpr auto kRows = static_cast<int64_t>(kWidth);
  for (int64_t next_row = 0; next_row < rows; next_row += kRows) {
    const int64_t r = std::min(next_row, rows - kRows);
    for (int64_t next_column = 0; next_column < columns; next_column += 4) {
      const int64_t c = std::min(next_column, columns - 4);
      transpose_strip<kWidth>(from + r * from_stride + c, from_stride, to + c * to_stride + r, to_stride);
    }
  }
}

// The same for integers and float64, in squares of 16 bytes a side. Each round of interleaving rotates the bits of an
// element's row and column by one.
template <class T>
void transpose_squares(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t rows, int64_t columns) {
  constexpr int64_t kSide = 16 / sizeof(T);
  const hn::FixedTag<T, kSide> d;
  for (int64_t next_row = 0; next_row < rows; next_row += kSide) {
    const int64_t r = std::min(next_row, rows - kSide);
    for (int64_t next_column = 0; next_column < columns; next_column += kSide) {
      const int64_t c = std::min(next_column, columns - kSide);
      hn::Vec<decltype(d)> lines[kSide], zipped[kSide];
      for (int64_t i = 0; i < kSide; ++i) lines[i] = hn::LoadU(d, from + (r + i) * from_stride + c);
      for (int64_t round = 1; round < kSide; round *= 2) {
        for (int64_t i = 0; i < kSide / 2; ++i) {
          zipped[2 * i] = hn::InterleaveLower(d, lines[i], lines[i + kSide / 2]);
          zipped[2 * i + 1] = hn::InterleaveUpper(d, lines[i], lines[i + kSide / 2]);
        }
        for (int64_t i = 0; i < kSide; ++i) lines[i] = zipped[i];
      }
      for (int64_t i = 0; i < kSide; ++i) hn::StoreU(lines[i], d, to + (c + i) * to_stride + r);
    }
  }
}

// to[2 * i] = from[i], by masked stores that leave the elements between alone.
[[maybe_unused]] HWY_INLINE void spread_row(const float* from, float* to, int64_t count) {
  const Tag<float> d;
  const Tag<int32_t> di;
  const auto lanes = hn::Iota(di, 0);
  const auto halves = hn::IndicesFromVec(d, hn::ShiftRight<1>(lanes));
  const auto even = hn::RebindMask(d, hn::Eq(hn::And(lanes, hn::Set(di, 1)), hn::Zero(di)));
  int64_t i = 0;
  for (; i + kLanes<float> <= count; i += kLanes<float> / 2)
    hn::BlendedStore(hn::TableLookupLanes(load(from + i), halves), even, d, to + 2 * i);
  for (; i < count; ++i) to[2 * i] = from[i];
}

// With a step that it knows, the compiler vectorises this.
template <int64_t kStep, class From, class To>
void move_rows(const From* from, int64_t from_row, To* to, int64_t to_row, int64_t rows, int64_t columns) {
  if (from_row == kStep * columns && to_row == columns) columns *= std::exchange(rows, 1);
  for (int64_t r = 0; r < rows; ++r) {
    const From* HWY_RESTRICT source = from + r * from_row;
    To* HWY_RESTRICT target = to + r * to_row;
    for (int64_t c = 0; c < columns; ++c) target[c] = convert<To>(source[c * kStep]);
  }
}

template <class From, class To>
void move_block(const From* from, BlockStrides in, To* to, BlockStrides out, int64_t rows, int64_t columns);

// For short floats whose rows run along memory, while the floats' do not: piece by piece through a small buffer.
template <class From, class To>
void convert_across(const From* from, BlockStrides in, To* to, BlockStrides out, int64_t rows, int64_t columns) {
  constexpr int64_t kRows = 16;
  constexpr int64_t kColumns = 64;
  // Short rows that follow each other, as the taps of filters do, are then converted as one.
  const BlockStrides strides{std::min(kColumns, columns), 1};
  HWY_ALIGN float staged[kRows * kColumns];
  for (int64_t r = 0; r < rows; r += kRows) {
    for (int64_t c = 0; c < columns; c += kColumns) {
      const int64_t height = std::min(kRows, rows - r);
      const int64_t width = std::min(kColumns, columns - c);
      move_block(from + r * in.row + c * in.column, in, staged, strides, height, width);
      move_block<float>(staged, strides, to + r * out.row + c * out.column, out, height, width);
    }
  }
}

template <class From, class To>
void move_block(const From* from, BlockStrides in, To* to, BlockStrides out, int64_t rows, int64_t columns) {
  // A quarter turn is a transposition whose lines are written from the last to the first.
  if (in.row == -1 && out.column == 1 && rows > 1) {
    return move_block(from - (rows - 1), {1, in.column}, to + (rows - 1) * out.row, {-out.row, 1}, rows, columns);
  }
  const bool unit_columns = in.column == 1 && out.column == 1;
  if (unit_columns && in.row == columns && out.row == columns) {
    columns *= rows;
    rows = 1;
  }
  if constexpr (std::is_same_v<From, To>) {
    if (unit_columns) {
      for (int64_t r = 0; r < rows; ++r) copy_row(from + r * in.row, to + r * out.row, columns);
      return;
    }
  }
  if constexpr (std::is_same_v<To, ComputeTypeOf<From>> || std::is_same_v<From, To>) {
    if (in.column == 0 && out.column == 1) {
      for (int64_t r = 0; r < rows; ++r) fill_row(convert<To>(from[r * in.row]), to + r * out.row, columns);
      return;
    }
  }
  if constexpr (kHasVectorForm<From> || kHasVectorForm<To>) {
    if (unit_columns) {
      for (int64_t r = 0; r < rows; ++r) convert_row(from + r * in.row, to + r * out.row, columns);
      return;
    }
    if ((kHasVectorForm<From> ? in : out).row == 1 && rows >= 4) {
      return convert_across(from, {in.column, in.row}, to, {out.column, out.row}, columns, rows);
    }
  }
  if constexpr (std::is_same_v<From, float> && std::is_same_v<To, float>) {
    const bool reads_rows = in.column == 1 && out.row == 1;
    if (rows >= 4 && columns >= 4 && (reads_rows || (in.row == 1 && out.column == 1))) {
      constexpr size_t kWide = std::min<size_t>(kLanes<float>, 8);
      const int64_t lines = reads_rows ? rows : columns;
      const auto kernel = lines >= static_cast<int64_t>(kWide) ? transpose<kWide> : transpose<4>;
      return reads_rows ? kernel(from, in.row, to, out.column, rows, columns)
                        : kernel(from, in.column, to, out.row, columns, rows);
    }
  } else if constexpr (std::is_same_v<From, To> && std::is_arithmetic_v<To>) {
    if (std::min(rows, columns) * int64_t{sizeof(To)} >= 16) {
      if (in.column == 1 && out.row == 1) return transpose_squares(from, in.row, to, out.column, rows, columns);
      if (in.row == 1 && out.column == 1) return transpose_squares(from, in.column, to, out.row, columns, rows);
    }
  }
  if (unit_columns) return move_rows<1>(from, in.row, to, out.row, rows, columns);
  if constexpr (std::is_same_v<From, To>) {  // flips, the parts of complex numbers, and the colours of pixels
    if (out.column == 1 && in.column == -1) return move_rows<-1>(from, in.row, to, out.row, rows, columns);
    if (out.column == 1 && in.column == 2) return move_rows<2>(from, in.row, to, out.row, rows, columns);
    if (out.column == 1 && in.column == 3) return move_rows<3>(from, in.row, to, out.row, rows, columns);
    if (out.column == 1 && in.column == 4) return move_rows<4>(from, in.row, to, out.row, rows, columns);
  }
  if constexpr (std::is_same_v<From, float> && std::is_same_v<To, float> && !HWY_MEM_OPS_MIGHT_FAULT) {
    if (in.column == 1 && out.column == 2 && columns >= kLanes<float>) {
      for (int64_t r = 0; r < rows; ++r) spread_row(from + r * in.row, to + r * out.row, columns);
      return;
    }
  }
  if (columns < 8 && rows > columns) {  // keeps the inner loop long
    std::swap(rows, columns);
    std::swap(in.row, in.column);
    std::swap(out.row, out.column);
  }
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c)
      to[r * out.row + c * out.column] = convert<To>(from[r * in.row + c * in.column]);
  }
}

// `second` is null for zeros.
HWY_INLINE void zip_row(const BFloat16* first, const BFloat16* second, int64_t stride, float* to, int64_t count) {
  if (stride != 1 || count < kLanes<float>) {
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t high = second != nullptr ? second[i * stride].bits : 0;
      to[i] = std::bit_cast<float>(high << 16 | first[i * stride].bits);
    }
    return;
  }
  for (int64_t next = 0; next < count; next += kLanes<float>) {
    const int64_t i = std::min(next, count - kLanes<float>);
    const auto low = hn::PromoteTo(Tag<uint32_t>(), hn::LoadU(Narrow<uint16_t>(), &first[i].bits));
    store(hn::Or(hn::BitCast(Tag<float>(), low), second != nullptr ? load_widened(second + i) : splat(0.0F)), to + i);
  }
}

void read_pairs(const BFloat16* from, Pairing pairing, BlockStrides in, float* to, int64_t to_stride, int64_t rows,
                int64_t columns) {
  if (pairing.is_adjacent() && (in.row | in.column) % 2 == 0 && reinterpret_cast<uintptr_t>(from) % sizeof *to == 0) {
    return move_block(reinterpret_cast<const float*>(from), {in.row / 2, in.column / 2}, to, {to_stride, 1}, rows,
                      columns);
  }
  if (in.row == 1 && in.column != 1 && rows >= 4) {
    constexpr int64_t kRows = 64;
    constexpr int64_t kColumns = 16;
    HWY_ALIGN float staged[kColumns * kRows];
    for (int64_t c = 0; c < columns; c += kColumns) {
      for (int64_t r = 0; r < rows; r += kRows) {
        const int64_t height = std::min(kRows, rows - r);
        const int64_t width = std::min(kColumns, columns - c);
        read_pairs(from + r + c * in.column, pairing, {in.column, 1}, staged, kRows, width, height);
        move_block<float>(staged, {1, kRows}, to + r * to_stride + c, {to_stride, 1}, height, width);
      }
    }
    return;
  }
  for (int64_t r = 0; r < rows; ++r, from += in.row) {
    zip_row(from, pairing.kind == Pairing::Kind::Both ? from + pairing.partner : nullptr, in.column, to + r * to_stride,
            columns);
  }
}

}  // namespace

template <class T>
void read_block(const void* from, DType dtype, Pairing pairing, BlockStrides strides, T* to, int64_t to_stride,
                int64_t rows, int64_t columns) {
  if constexpr (std::is_same_v<T, float>) {
    if (pairing) return read_pairs(static_cast<const BFloat16*>(from), pairing, strides, to, to_stride, rows, columns);
  }
  read_block(from, dtype, strides, to, to_stride, rows, columns);
}

template <class T>
void read_block(const void* from, DType dtype, BlockStrides strides, T* to, int64_t to_stride, int64_t rows,
                int64_t columns) {
  visit_dtype(dtype, [&]<class Element>(Element) {
    if constexpr (std::is_same_v<ComputeTypeOf<Element>, T>) {
      move_block(static_cast<const Element*>(from), strides, to, {to_stride, 1}, rows, columns);
    } else {
      fail(ErrorKind::Value, "read_block: the block is not of the compute type of ", dtype);
    }
  });
}

template <class T>
void write_block(const T* from, int64_t from_stride, void* to, DType dtype, BlockStrides strides, int64_t rows,
                 int64_t columns) {
  visit_dtype(dtype, [&]<class Element>(Element) {
    if constexpr (std::is_same_v<ComputeTypeOf<Element>, T>) {
      move_block(from, {from_stride, 1}, static_cast<Element*>(to), strides, rows, columns);
    } else {
      fail(ErrorKind::Value, "write_block: the block is not of the compute type of ", dtype);
    }
  });
}

void copy_block(const void* from, BlockStrides in, void* to, BlockStrides out, int64_t element_bytes, int64_t rows,
                int64_t columns) {
  const auto as = [&]<class T>(T) {
    move_block(static_cast<const T*>(from), in, static_cast<T*>(to), out, rows, columns);
  };
  if (element_bytes <= 2) return element_bytes == 1 ? as(uint8_t{}) : as(int16_t{});
  element_bytes == 4 ? as(float{}) : as(int64_t{});
}

template void read_block(const void*, DType, BlockStrides, float*, int64_t, int64_t, int64_t);
template void read_block(const void*, DType, BlockStrides, double*, int64_t, int64_t, int64_t);
template void read_block(const void*, DType, BlockStrides, int64_t*, int64_t, int64_t, int64_t);
template void read_block(const void*, DType, Pairing, BlockStrides, float*, int64_t, int64_t, int64_t);
template void read_block(const void*, DType, Pairing, BlockStrides, double*, int64_t, int64_t, int64_t);
template void write_block(const float*, int64_t, void*, DType, BlockStrides, int64_t, int64_t);
template void write_block(const double*, int64_t, void*, DType, BlockStrides, int64_t, int64_t);
template void write_block(const int64_t*, int64_t, void*, DType, BlockStrides, int64_t, int64_t);

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
