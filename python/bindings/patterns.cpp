#include "patterns.h"

#include <algorithm>

#include "core/error.h"
#include "room.h"

namespace weft::python {
namespace {

bool lies_as(const dlpack::View& view, const TensorPattern& pattern) {
  int64_t least = 1;
  int64_t dense = 1;
  for (auto axis = pattern.order.rbegin(); axis != pattern.order.rend(); ++axis) {
    const int64_t size = view.sizes[*axis];
    const int64_t stride = view.strides[*axis];
    if (size == 1) continue;
    if (pattern.is_dense ? stride != dense : stride != 0 && stride < least) return false;
    least = std::max(least, stride);
    dense *= size;
  }
  return true;
}

bool fits(const dlpack::View& view, const TensorPattern& pattern, Dims& symbols) {
  if (Place::of(view) != pattern.place || view.dtype.dtype() != pattern.dtype || view.rank != std::ssize(pattern.sizes))
    return false;
  for (int d = 0; d < view.rank; ++d) {
    int64_t expected = pattern.sizes[d];
    if (expected < 0) {
      int64_t& symbol = symbols.at(~expected);
      if (symbol == 0) symbol = std::max<int64_t>(view.sizes[d], 2);
      expected = symbol;
    }
    if (view.sizes[d] != expected) return false;
  }
  if (std::ranges::count(pattern.sizes, 0) > 0 || lies_as(view, pattern)) return true;
  return !pattern.is_dense && std::ranges::is_sorted(pattern.order) && has_room(view.data);
}

}  // namespace

std::optional<Dims> TensorPatterns::match(const nb::list& tensors) const {
  check(tensors.size() == patterns.size(), "got ", tensors.size(), " tensors, expected ", patterns.size());
  Dims values(symbols);
  auto pattern = patterns.begin();
  for (const nb::handle tensor : tensors) {
    dlpack::View view{};
    if (exchange().view_from_object(tensor.ptr(), &view) != 0) {  // it is sparse, or has no memory
      PyErr_Clear();
      return std::nullopt;
    }
    if (!fits(view, *pattern++, values)) return std::nullopt;
  }
  return values;
}

}  // namespace weft::python
