#include "devices/cpu/kernels/winograd/filter.h"

#include <algorithm>

#include "devices/cpu/kernels/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE::winograd {

FilterMatrix::FilterMatrix(const OperandSpec& spec, bool columns_are_outputs)
    : filter_(spec),
      dtype_(spec.dtype),
      columns_are_outputs_(columns_are_outputs),
      rows_(columns_are_outputs ? filter_.inputs : filter_.outputs),
      columns_(columns_are_outputs ? filter_.outputs : filter_.inputs),
      strides_(columns_are_outputs ? BlockStrides{filter_.input_stride, filter_.output_stride}
                                   : BlockStrides{filter_.output_stride, filter_.input_stride}) {}

template <class Move>
void FilterMatrix::for_each_matrix(Range rows, Range columns, const Move& move) const {
  const int64_t pitch = round_up(columns.size(), kLanes<float>);
  const int64_t first = rows.begin * strides_.row + columns.begin * strides_.column;
  if (!filter_.has_dense_taps()) {
    for (int64_t tap = 0; tap < kTaps; ++tap) {
      const int64_t offset = dot({0, 0, tap / kFilterSide, tap % kFilterSide}, filter_.tap_strides);
      move(first + offset, strides_, tap * pitch, kTaps * pitch, rows.size());
    }
  } else if (strides_.row == kTaps) {
    move(first, {1, strides_.column}, 0, pitch, rows.size() * kTaps);
  } else {
    for (int64_t r = 0; r < rows.size(); ++r) {
      move(first + r * strides_.row, {1, strides_.column}, r * kTaps * pitch, pitch, kTaps);
    }
  }
}

void FilterMatrix::read(const void* filter, Range rows, Range columns, float* block) const {
  const int64_t pitch = round_up(columns.size(), kLanes<float>);
  if (pitch > columns.size()) std::fill_n(block, rows.size() * kTaps * pitch, 0.0F);
  for_each_matrix(rows, columns, [&](int64_t from, BlockStrides strides, int64_t to, int64_t stride, int64_t lines) {
    read_block(element_at(filter, dtype_, from), dtype_, strides, block + to, stride, lines, columns.size());
  });
}

void FilterMatrix::write(const float* block, void* filter, Range rows, Range columns) const {
  for_each_matrix(rows, columns, [&](int64_t to, BlockStrides strides, int64_t from, int64_t stride, int64_t lines) {
    write_block(block + from, stride, static_cast<char*>(filter) + to * size_of(dtype_), dtype_, strides, lines,
                columns.size());
  });
}

void FilterMatrix::prefetch(const void* filter, Range rows, Range columns, Prefetcher& prefetcher) const {
  const Range outputs = columns_are_outputs_ ? columns : rows;
  const Range inputs = columns_are_outputs_ ? rows : columns;
  const int64_t size = size_of(dtype_);
  const int64_t first = outputs.begin * filter_.output_stride + inputs.begin * filter_.input_stride;
  const auto add = [&](int64_t offset, int64_t length) {
    prefetcher.add(
        {element_at(filter, dtype_, first + offset), outputs.size(), length * size, filter_.output_stride * size});
  };
  if (filter_.has_dense_taps() && filter_.input_stride == kTaps) return add(0, inputs.size() * kTaps);
  for (int64_t tap = 0; filter_.input_stride == 1 && tap < kTaps; ++tap) {
    add(dot({0, 0, tap / kFilterSide, tap % kFilterSide}, filter_.tap_strides), inputs.size());
  }
}

}  // namespace weft::cpu::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();
