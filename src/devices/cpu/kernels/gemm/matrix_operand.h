// How matrix products read an operand whose axes may have several runs.
#pragma once

#include <algorithm>

#include "core/access.h"
#include "devices/cpu/kernels/gemm/micro_kernels.h"

namespace weft::cpu::HWY_NAMESPACE {

inline int64_t inner_stride(const Axis& axis) { return axis.empty() ? 1 : axis.back().stride; }

// Cuts `range` where the axis's stride changes, and calls visit(piece, the offset of its first position).
template <class Visit>
void for_each_run(const Axis& axis, Range range, const Visit& visit) {
  if (axis.size() <= 1) return visit(range, range.begin * inner_stride(axis));
  for (int64_t first = range.begin; first < range.end;) {
    const int64_t end = std::min(range.end, round_up(first + 1, axis.back().size));
    visit(Range{first, end}, axis_offset(axis, first));
    first = end;
  }
}

// A batch of matrices. `outer` is the rows of A, or the columns of B.
struct MatrixOperand {
  DType dtype;
  Axis batch;
  Axis outer;
  Axis depth;
  Pairing pairing{};
  bool ends_alone = false;  // the last step of the depth has no partner

  // A and B. One B that serves the whole batch makes one product of it.
  static std::pair<MatrixOperand, MatrixOperand> of(DType dtype, const Access& a, const Access& b) {
    const size_t rank = a.axes.size();
    const Axis batch = b.joined(0, rank - 2);
    const bool is_shared = std::ranges::all_of(batch, [](const Run& run) { return run.stride == 0; });
    const size_t batch_axes = is_shared ? 0 : rank - 2;
    return {{dtype, a.joined(0, batch_axes), a.joined(batch_axes, rank - 1), a.axes[rank - 1]},
            {dtype, is_shared ? Axis{} : batch, b.axes[rank - 1], b.axes[rank - 2]}};
  }

  bool can_pair() const { return !depth.empty() && (depth.size() == 1 || depth.back().size % 2 == 0); }

  void pair() {
    Run& run = depth.back();
    pairing = {Pairing::Kind::Both, run.stride};
    ends_alone = run.size % 2 != 0;
    run = {ceil_div(run.size, 2), 2 * run.stride};
  }

  int64_t elements_in_word() const { return pairing ? 2 : 1; }

  // Whether a micro-kernel can read it where it lies.
  bool is_native() const {
    if (!pairing) return dtype == compute_type(dtype);
    const auto is_even = [](const Axis& axis) {
      return std::ranges::all_of(axis, [](const Run& run) { return run.stride % 2 == 0; });
    };
    return pairing.is_adjacent() && !ends_alone && is_even(outer) && is_even(depth);
  }

  bool has_dense_depth() const { return depth.size() <= 1 && inner_stride(depth) == elements_in_word(); }
  bool has_dense_outer() const { return outer.size() <= 1 && inner_stride(outer) == 1; }

  // As for_each_run, with each piece's pairing.
  template <class Visit>
  void for_each_depth(Range depths, const Visit& visit) const {
    const int64_t end = depths.end - (ends_alone && depths.end == depth[0].size ? 1 : 0);
    if (depths.begin < end)
      for_each_run(depth, {depths.begin, end}, [&](Range d, int64_t at) { visit(d, at, pairing); });
    if (end < depths.end) visit(Range{end, depths.end}, end * depth[0].stride, Pairing{Pairing::Kind::FirstOnly});
  }

  // Copies a block as [outer][depth].
  template <class T>
  void read(const void* matrix, Range outers, Range depths, T* to, int64_t pitch) const {
    for_each_run(outer, outers, [&](Range o, int64_t outer_offset) {
      for_each_depth(depths, [&](Range d, int64_t depth_offset, Pairing own) {
        read_block(element_at(matrix, dtype, outer_offset + depth_offset), dtype, own,
                   {inner_stride(outer), inner_stride(depth)},
                   to + (o.begin - outers.begin) * pitch + d.begin - depths.begin, pitch, o.size(), d.size());
      });
    });
  }

  // For a native operand, in the micro-kernel's elements.
  void list_offsets(const Axis& axis, Range range, int64_t* offsets) const {
    const int64_t stride = inner_stride(axis) / elements_in_word();
    for_each_run(axis, range, [&](Range piece, int64_t offset) {
      const int64_t first = offset / elements_in_word();
      for (int64_t i = 0; i < piece.size(); ++i) offsets[piece.begin - range.begin + i] = first + i * stride;
    });
  }

  void prefetch(const void* data, int64_t group, Range outers, Range depths, Prefetcher& prefetcher) const {
    if (outer.size() > 1 || depth.size() > 1) return;
    const int64_t offset =
        axis_offset(batch, group) + outers.begin * inner_stride(outer) + depths.begin * inner_stride(depth);
    const void* const first = element_at(data, dtype, offset);
    const int64_t size = size_of(dtype);
    const int64_t steps = depths.size() * elements_in_word();
    if (has_dense_depth()) {
      prefetcher.add({first, outers.size(), steps * size, inner_stride(outer) * size});
    } else if (has_dense_outer()) {
      prefetcher.add({first, steps, outers.size() * size, inner_stride(depth) / elements_in_word() * size});
    }
  }
};

}  // namespace weft::cpu::HWY_NAMESPACE
