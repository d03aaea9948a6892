#include "result_strides.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <c10/core/Contiguity.h>
#include <c10/core/MemoryFormat.h>

#include <algorithm>
#include <array>

namespace weft::shim {
namespace {

Layout packed_in_order(const Dims& sizes, const Dims& innermost_first) {
  Layout layout{sizes, Dims(sizes.size())};
  int64_t stride = 1;
  for (const int64_t axis : innermost_first) {
    layout.strides[axis] = stride;
    stride *= std::max<int64_t>(sizes[axis], 1);
  }
  return layout;
}

Dims last_axis_first(size_t rank) {
  Dims order = identity_order(rank);
  std::ranges::reverse(order);
  return order;
}

Layout row_major(const Dims& sizes) { return packed_in_order(sizes, last_axis_first(sizes.size())); }

Layout channels_last(const Dims& sizes) {
  Dims order = last_axis_first(sizes.size());
  std::rotate(order.begin(), order.end() - 2, order.end() - 1);
  return packed_in_order(sizes, order);
}

// Whether the two differ only in strides that are never taken.
bool lies_like(const Layout& layout, const Layout& other) {
  for (size_t d = 0; d < layout.sizes.size(); ++d) {
    if (layout.sizes[d] != 1 && layout.strides[d] != other.strides[d]) return false;
  }
  return true;
}

bool is_packed(const Layout& layout) {
  return c10::_compute_non_overlapping_and_dense<int64_t>(layout.sizes, layout.strides);
}

bool suggests_channels_last(const Layout& layout) {
  const c10::IntArrayRef sizes(layout.sizes);
  const c10::IntArrayRef strides(layout.strides);
  return c10::is_channels_last_strides_2d(sizes, strides) || c10::is_channels_last_strides_3d(sizes, strides);
}

// Positive if axis `a` belongs outside axis `b`, negative if inside, and 0 if no operand tells.
int compare_axes(const std::vector<Layout>& operands, int64_t a, int64_t b) {
  for (const auto& [sizes, strides] : operands) {
    if (strides[a] == 0 || strides[b] == 0) continue;
    if (strides[a] != strides[b]) return strides[a] < strides[b] ? -1 : 1;
    if (sizes[a] > sizes[b]) return 1;
  }
  return 0;
}

Layout elementwise_layout(const Dims& sizes, std::vector<Layout> operands) {
  const auto all = [&](const auto& holds) { return std::ranges::all_of(operands, holds); };
  if (!all([&](const Layout& x) { return at::is_expandable_to(x.sizes, sizes); })) return row_major(sizes);
  if (all([&](const Layout& x) { return x.sizes == sizes; })) {
    if (all([&](const Layout& x) { return lies_like(x, row_major(sizes)); })) return row_major(sizes);
    if (sizes.size() == 4 && all([&](const Layout& x) { return lies_like(x, channels_last(sizes)); })) {
      return channels_last(sizes);
    }
    if (all([&](const Layout& x) { return x == operands[0]; }) && is_packed(operands[0])) return operands[0];
  }

  for (Layout& operand : operands) {
    Dims strides(sizes.size());
    for (size_t d = 0, place = sizes.size() - operand.sizes.size(); d < operand.sizes.size(); ++d, ++place) {
      if (operand.sizes[d] == sizes[place]) strides[place] = operand.strides[d];
    }
    operand = {sizes, strides};
  }
  // An insertion sort that passes over the pairs on which no operand has a view.
  Dims order = last_axis_first(sizes.size());
  for (int64_t next = 1; next < std::ssize(order); ++next) {
    for (int64_t moving = next, before = next - 1; before >= 0; --before) {
      const int comparison = compare_axes(operands, order[before], order[moving]);
      if (comparison < 0) break;
      if (comparison > 0) std::swap(order[before], order[std::exchange(moving, before)]);
    }
  }
  return packed_in_order(sizes, order);
}

// The indexed tensor and its indices, each with the axes of the result.
std::vector<Layout> aligned_for_indexing(const Dims& sizes, const Operands& operands) {
  const Layout& table = operands.layouts[0];
  Dims kept;
  Dims indexed;
  for (size_t axis = 0; axis < table.sizes.size(); ++axis) {
    const bool is_indexed = axis < operands.is_indexed.size() && operands.is_indexed[axis];
    is_indexed ? indexed.push_back(static_cast<int64_t>(axis)) : kept.push_back(table.strides[axis]);
  }
  if (indexed.empty() || kept.size() > sizes.size()) return {};
  // The indices' axes stand where the indexed ones did, or come first if those were apart.
  const int64_t before = indexed.back() - indexed.front() + 1 == std::ssize(indexed) ? indexed.front() : 0;
  const size_t after = kept.size() - before;
  kept.insert(kept.begin() + before, sizes.size() - kept.size(), 0);
  std::vector<Layout> aligned = operands.layouts;
  for (Layout& index : aligned) {
    index.sizes.insert(index.sizes.end(), after, 1);
    index.strides.insert(index.strides.end(), after, 0);
  }
  aligned[0] = {sizes, kept};
  return aligned;
}

// The CPU runs a 1-D convolution as a 2-D one of height 1, on a contiguous input.
bool convolves_channels_last(const Layout& input, const Layout& weight) {
  if (weight.sizes.size() != 3) return suggests_channels_last(input) || suggests_channels_last(weight);
  const auto suggests_as_image = [](Layout line) {
    line.strides.insert(line.strides.begin() + 2, line.sizes[2] * line.strides[2]);
    line.sizes.insert(line.sizes.begin() + 2, 1);
    return suggests_channels_last(line);
  };
  // An input that is contiguous already keeps the stride of its one channel.
  const bool is_kept = input.sizes.size() == 3 && lies_like(input, row_major(input.sizes));
  return suggests_as_image(weight) || (is_kept && suggests_as_image(input));
}

Layout preserved_layout(const Dims& sizes, const Layout& like) {
  if (like.sizes.size() != sizes.size()) return row_major(sizes);
  if (like.sizes == sizes && is_packed(like)) return like;
  return {sizes, at::infer_dense_strides(sizes, like.strides)};
}

bool rolls_whole_axis(const Dims& sizes, const Dims& shifts, const Dims& axes) {
  for (size_t i = 0; i < std::min(shifts.size(), axes.size()) && !sizes.empty(); ++i) {
    if (shifts[i] % sizes[axes[i] < 0 ? axes[i] + sizes.size() : axes[i]] == 0) return true;
  }
  return false;
}

Layout by_columns(const Dims& sizes) {
  Dims order = last_axis_first(sizes.size());
  std::swap(order[0], order[1]);
  return packed_in_order(sizes, order);
}

// As MKL leaves it: the other axes in the order of `strides`, and inside them the transformed ones.
Layout transformed_layout(const Dims& sizes, const Dims& strides, Dims axes, bool sorts_last) {
  const auto is_outside = [&](int64_t a, int64_t b) { return strides[a] > strides[b]; };
  for (int64_t& axis : axes) axis += axis < 0 ? std::ssize(sizes) : 0;
  std::stable_sort(axes.begin(), axes.end() - (sorts_last ? 0 : 1), is_outside);
  Dims order = identity_order(sizes.size());
  std::erase_if(order, [&](int64_t axis) { return std::ranges::count(axes, axis) > 0; });
  std::ranges::stable_sort(order, is_outside);
  order.insert(order.end(), axes.begin(), axes.end());
  return packed_in_order(sizes, {order.rbegin(), order.rend()});
}

}  // namespace

Layout result_layout(StrideRule rule, DType dtype, const Dims& sizes, const Operands& operands) {
  const std::vector<Layout>& layouts = operands.layouts;
  if (operands.main >= layouts.size() || element_count(sizes) == 0) return row_major(sizes);
  const Layout& main = layouts[operands.main];
  const auto suggests = [&](const Layout& x) { return x.sizes.size() == sizes.size() && suggests_channels_last(x); };
  const auto channels_last_if = [&](bool holds) { return holds ? channels_last(sizes) : row_major(sizes); };
  switch (rule) {
    case StrideRule::ColumnMajor:
      return packed_in_order(sizes, identity_order(sizes.size()));
    case StrideRule::ByColumns:
      return sizes.size() >= std::max<size_t>(main.sizes.size(), 2) && operands.is_left ? by_columns(sizes)
                                                                                        : row_major(sizes);
    case StrideRule::Solved:
      return sizes.size() >= 2 && is_float(dtype) && operands.is_left ? by_columns(sizes) : row_major(sizes);
    case StrideRule::Transformed:
      if (!at::hasMKL() || operands.integers.at(0).empty()) return row_major(sizes);
      return transformed_layout(sizes, main.strides, operands.integers[0],
                                is_complex(operands.dtypes[0]) && main.sizes == sizes);
    case StrideRule::Elementwise:
      return elementwise_layout(sizes, layouts);
    case StrideRule::ElementwiseFromLast:
      return elementwise_layout(sizes, {layouts.rbegin(), layouts.rend()});
    case StrideRule::Scaled:
      if (operands.dtypes.size() == 2 && is_float(operands.dtypes[0]) && is_integer(operands.dtypes[1])) {
        return elementwise_layout(sizes, layouts);
      }
      return elementwise_layout(sizes, {main, row_major(layouts.back().sizes)});
    case StrideRule::Indexed:
      return elementwise_layout(sizes, aligned_for_indexing(sizes, operands));
    case StrideRule::Preserved:
      return preserved_layout(sizes, main);
    case StrideRule::Image:
      return channels_last_if(suggests(main));
    case StrideRule::Rolled:
      return channels_last_if(suggests(main) && !operands.integers.at(1).empty() &&
                              !rolls_whole_axis(sizes, operands.integers[0], operands.integers[1]));
    case StrideRule::Volume:
      return channels_last_if(sizes.size() == 5 && suggests(main));
    case StrideRule::Concatenated:
      return channels_last_if(std::ranges::all_of(layouts, suggests));
    case StrideRule::Convolved:
      return channels_last_if(sizes.size() > 2 && convolves_channels_last(main, layouts.at(operands.main + 1)));
    default:
      return row_major(sizes);
  }
}

}  // namespace weft::shim
