#include "devices/gpu/kernels/loop_axes.h"

#include <algorithm>

namespace weft::gpu {

std::vector<Dims> regroup(Loop& loop, const std::vector<Dims>& groups) {
  std::vector<std::vector<Axis>> axes;
  Dims counts;
  for (const Dims& group : groups) {
    axes.push_back(axes_along(loop, group));
    counts.push_back(1);
    for (const int64_t d : group) counts.back() *= loop.sizes[d];
  }
  clear_axes(loop);
  std::vector<Dims> sizes;
  for (size_t g = 0; g < groups.size(); ++g) {
    const int64_t first = std::ssize(loop.sizes);
    append_axes(loop, axes[g], counts[g]);
    sizes.emplace_back(loop.sizes.begin() + first, loop.sizes.end());
  }
  return sizes;
}

Dims memory_order(const Loop& loop) {
  std::vector<Dims> orders;
  for (const Store& store : loop.stores) {
    if (!store.reduction) orders.push_back(axes_by_stride(store.place.strides));
  }
  for (const Instruction& load : loop.body) {
    if (load.kind <= Instruction::Kind::Result && load.place.is_full())
      orders.push_back(axes_by_stride(load.place.strides));
  }
  if (orders.empty() || loop.sizes.empty()) return identity_order(loop.sizes.size());
  return *std::ranges::max_element(orders, {}, [&](const Dims& order) {
    return std::ranges::count_if(orders, [&](const Dims& other) { return other.back() == order.back(); });
  });
}

const Store* find_reduction(const Loop& loop) {
  const auto found = std::ranges::find_if(loop.stores, [](const Store& store) { return store.reduction.has_value(); });
  return found != loop.stores.end() ? &*found : nullptr;
}

Operand operand_at(const Loop& loop, const Place& place, DType dtype) {
  return {place.buffer, dtype, {Access::of({loop.sizes, place.strides}).axes, place.offset}};
}

}  // namespace weft::gpu
