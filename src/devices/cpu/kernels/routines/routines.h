// The vector code of Scan, Sort and the routines. graph/routines.h has the contracts.
#pragma once

#include "core/element.h"
#include "devices/cpu/kernels/simd/blocks.h"
#include "devices/cpu/kernels/simd/simd.h"
#include "devices/cpu/routine.h"

HWY_BEFORE_NAMESPACE();
namespace weft::cpu::HWY_NAMESPACE {

RoutineFunction run_scan, run_running_extreme, run_sort, run_search, run_compact, run_tally, run_resample,
    run_overlap_add, run_sample, run_spread, run_align_boxes, run_spread_boxes, run_sum_bags, run_distances,
    run_path_sums, run_fourier, run_grouped_product, run_recurrence, run_recurrence_backward, run_suppress,
    run_batched_lu, run_batched_cholesky, run_batched_solve_lower;

// Calls visitor(T{}) with the compute type of a float dtype.
HWY_INLINE void visit_float_type(DType dtype, const auto& visitor) {
  dtype == DType::F64 ? visitor(double{}) : visitor(float{});
}

// Between `width` lines and a block with a row for each of their `length` positions.
template <class T>
void read_lines(const Lines::Bundle& from, T* to, int64_t length, int64_t width) {
  if (width == 1) return read_block(from.data, from.dtype, {0, from.along}, to, 0, 1, length);
  read_block(from.data, from.dtype, {from.along, from.across}, to, width, length, width);
}

template <class T>
void write_lines(const T* from, const Lines::Bundle& to, int64_t length, int64_t width) {
  if (width == 1) return write_block(from, 0, to.data, to.dtype, {0, to.along}, 1, length);
  write_block(from, width, to.data, to.dtype, {to.along, to.across}, length, width);
}

// One vector's stretch of a row, which may be its shorter end.
template <class T, bool kIsWhole>
struct Stretch {
  int64_t first;
  int64_t count;

  HWY_INLINE Vec<T> of(const T* row) const { return kIsWhole ? load(row + first) : load_first(row + first, count); }
  HWY_INLINE void put(Vec<T> vector, T* row) const {
    kIsWhole ? store(vector, row + first) : store_first(vector, row + first, count);
  }
};

template <class T>
HWY_INLINE void for_each_stretch(int64_t length, const auto& visit) {
  int64_t first = 0;
  for (; first + kLanes<T> <= length; first += kLanes<T>) visit(Stretch<T, true>{first, kLanes<T>});
  if (first < length) visit(Stretch<T, false>{first, length - first});
}

// sums += weight * row
template <class T>
HWY_INLINE void add_scaled(const T* row, T weight, T* sums, int64_t length) {
  for_each_stretch<T>(length, [&](auto s) HWY_ATTR { s.put(hn::MulAdd(s.of(row), splat(weight), s.of(sums)), sums); });
}

}  // namespace weft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
