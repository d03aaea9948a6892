#include "overlaps.h"

#include <algorithm>
#include <optional>

namespace weft::python {
namespace {

struct Footprint {
  size_t item;
  bool is_written;
  dlpack::View view;
  int64_t begin;
  int64_t end;

  int64_t element_bytes() const { return std::max(view.dtype.bits * view.dtype.lanes / 8, 1); }
  int64_t stride_bytes(int axis) const { return view.strides[axis] * element_bytes(); }

  // How far it reaches from its first byte, leaving out the axes that move by whole periods.
  int64_t reach(int64_t period) const {
    int64_t bytes = element_bytes();
    for (int axis = 0; axis < view.rank; ++axis) {
      if (period == 0 || stride_bytes(axis) % period != 0) bytes += (view.sizes[axis] - 1) * stride_bytes(axis);
    }
    return bytes;
  }
};

std::optional<Footprint> footprint_of(nb::handle object, size_t item, bool is_written) {
  Footprint footprint{item, is_written, {}, 0, 0};
  dlpack::View& view = footprint.view;
  if (exchange().view_from_object(object.ptr(), &view) != 0) {
    PyErr_Clear();  // it has no address, as on the meta device
    return std::nullopt;
  }
  if (view.data == nullptr || std::count(view.sizes, view.sizes + view.rank, 0) > 0) return std::nullopt;
  footprint.begin = static_cast<int64_t>(reinterpret_cast<uintptr_t>(view.data) + view.byte_offset);
  footprint.end = footprint.begin + footprint.reach(0);
  return footprint;
}

// As two columns of one matrix do: within each period of some stride, they keep to different parts.
bool interleave(const Footprint& first, const Footprint& second) {
  for (const Footprint* tensor : {&first, &second}) {
    for (int axis = 0; axis < tensor->view.rank; ++axis) {
      const int64_t period = tensor->stride_bytes(axis);
      if (period == 0) continue;
      const int64_t distance = (second.begin - first.begin) % period;
      if (first.reach(period) <= distance && distance + second.reach(period) <= period) return true;
    }
  }
  return false;
}

}  // namespace

std::vector<std::pair<size_t, size_t>> overlapping_pairs(const nb::tuple& items, const std::vector<size_t>& tensors,
                                                         const std::vector<size_t>& written) {
  std::vector<Footprint> footprints;
  footprints.reserve(tensors.size());
  for (const size_t item : tensors) {
    const bool is_written = std::binary_search(written.begin(), written.end(), item);
    if (const auto footprint = footprint_of(items[item], item, is_written)) footprints.push_back(*footprint);
  }
  std::sort(footprints.begin(), footprints.end(), [](const auto& a, const auto& b) { return a.begin < b.begin; });
  std::vector<std::pair<size_t, size_t>> pairs;
  for (auto first = footprints.begin(); first != footprints.end(); ++first) {
    for (auto second = first + 1; second != footprints.end() && second->begin < first->end; ++second) {
      const bool is_one_device =
          first->view.device_type == second->view.device_type && first->view.device_index == second->view.device_index;
      if ((first->is_written || second->is_written) && is_one_device && !interleave(*first, *second)) {
        pairs.emplace_back(first->item, second->item);
      }
    }
  }
  return pairs;
}

}  // namespace weft::python
