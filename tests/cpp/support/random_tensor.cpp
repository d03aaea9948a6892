#include "support/random_tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/element.h"

namespace weft::test {
namespace {

// The storage ends with the last element, so that AddressSanitizer sees any read beyond it.
Tensor poisoned(DType dtype, const Layout& layout, int64_t lead) {
  const Range range = extent(layout);
  const int64_t bytes = (lead + range.size()) * size_of(dtype);
  const Storage storage = allocate(bytes);
  std::memset(storage.get(), kPoison, bytes);
  return {dtype, layout, static_cast<char*>(storage.get()) + (lead - range.begin) * size_of(dtype), storage};
}

Tensor laid_out(Rng& rng, DType dtype, const Dims& sizes, LayoutKind kind, bool may_overlap) {
  if (kind == LayoutKind::Any) kind = kLayoutKinds[rng.integer(0, kLayoutKinds.size() - 1)];
  const bool keeps_order = kind == LayoutKind::Contiguous || kind == LayoutKind::ChannelsLast;
  Dims order = keeps_order ? identity_order(sizes.size()) : rng.permutation(sizes.size());
  if (kind == LayoutKind::ChannelsLast && order.size() > 2) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  }
  const bool sliced = kind == LayoutKind::Sliced;
  Layout layout{sizes, Dims(sizes.size())};
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (kind == LayoutKind::Expanded && may_overlap && rng.chance(0.5)) continue;
    if (sliced && rng.chance(0.3)) stride *= 2;
    layout.strides[*axis] = kind == LayoutKind::Flipped && rng.chance(0.5) ? -stride : stride;
    stride = stride * std::max<int64_t>(sizes[*axis], 1) + (sliced ? rng.integer(0, 3) : 0);
  }
  return poisoned(dtype, layout, sliced ? rng.integer(1, 3) : 0);
}

Tensor real_part(const Tensor& tensor) { return is_complex(tensor.dtype) ? complex_part(tensor, 0) : tensor; }

void fill_randomly(Rng& rng, const Tensor& tensor, ValueRange range) {
  std::vector<double> values(element_count(tensor.sizes()));
  for (double& value : values) {
    value =
        is_inexact(tensor.dtype) ? rng.real(range.low, range.high) : std::floor(rng.real(range.low, range.high + 1));
  }
  set_values(tensor, values);
}

}  // namespace

Tensor complex_part(const Tensor& tensor, int64_t part) {
  Tensor view = tensor;
  view.dtype = tensor.dtype == DType::C64 ? DType::F32 : DType::F64;
  view.data = static_cast<char*>(tensor.data) + part * size_of(view.dtype);
  for (int64_t& stride : view.layout.strides) stride *= 2;
  return view;
}

Range extent(const Layout& layout) {
  if (element_count(layout.sizes) == 0) return {0, 0};
  Range range{0, 1};
  for (size_t d = 0; d < layout.sizes.size(); ++d) {
    (layout.strides[d] < 0 ? range.begin : range.end) += (layout.sizes[d] - 1) * layout.strides[d];
  }
  return range;
}

Dims Rng::permutation(size_t rank) {
  Dims order = identity_order(rank);
  for (size_t i = 1; i < rank; ++i) std::swap(order[i], order[next() % (i + 1)]);
  return order;
}

Tensor blank_tensor(Rng& rng, DType dtype, const Dims& sizes, LayoutKind kind) {
  return laid_out(rng, dtype, sizes, kind, false);
}

Tensor blank_like(const Tensor& tensor) { return poisoned(tensor.dtype, tensor.layout, 0); }

Tensor random_tensor(Rng& rng, DType dtype, const Dims& sizes, LayoutKind kind) {
  ValueRange range{-1, 1};
  if (is_integer(dtype)) range = {dtype == DType::U8 ? 0.0 : -9.0, 9};
  if (dtype == DType::Bool) range = {0, 1};
  return random_tensor(rng, dtype, sizes, kind, range);
}

Tensor random_tensor(Rng& rng, DType dtype, const Dims& sizes, LayoutKind kind, ValueRange range) {
  Tensor tensor = laid_out(rng, dtype, sizes, kind, true);
  fill_randomly(rng, real_part(tensor), range);
  if (is_complex(dtype)) fill_randomly(rng, complex_part(tensor, 1), range);
  return tensor;
}

Dims element_offsets(const Layout& layout) {
  Dims offsets{0};
  for (size_t d = 0; d < layout.sizes.size(); ++d) {
    Dims longer;
    longer.reserve(offsets.size() * layout.sizes[d]);
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < layout.sizes[d]; ++i) longer.push_back(offset + i * layout.strides[d]);
    }
    offsets = std::move(longer);
  }
  return offsets;
}

std::vector<double> values_of(const Tensor& tensor) {
  const Tensor real = real_part(tensor);
  std::vector<double> values;
  visit_dtype(real.dtype, [&]<class Element>(Element) {
    for (const int64_t offset : element_offsets(real.layout)) {
      values.push_back(convert<double>(static_cast<const Element*>(real.data)[offset]));
    }
  });
  return values;
}

void set_values(const Tensor& tensor, const std::vector<double>& values) {
  const Tensor real = real_part(tensor);
  const Dims offsets = element_offsets(real.layout);
  check(offsets.size() == values.size(), "got ", values.size(), " values for sizes ", tensor.sizes());
  visit_dtype(real.dtype, [&]<class Element>(Element) {
    for (size_t i = 0; i < offsets.size(); ++i) {
      static_cast<Element*>(real.data)[offsets[i]] = convert<Element>(values[i]);
    }
  });
}

Tensor tensor_of(DType dtype, const Dims& sizes, const std::vector<double>& values) {
  Tensor tensor = Tensor::empty(dtype, Layout::contiguous(sizes));
  std::memset(tensor.data, 0, byte_count(sizes, dtype));
  set_values(tensor, values);
  return tensor;
}

bool gaps_are_untouched(const Tensor& tensor) {
  const Range range = extent(tensor.layout);
  const int64_t size = size_of(tensor.dtype);
  const uint8_t* const first = static_cast<const uint8_t*>(tensor.data) + range.begin * size;
  std::vector<uint8_t> bytes(first, first + range.size() * size);
  for (const int64_t offset : element_offsets(tensor.layout)) {
    std::fill_n(bytes.begin() + (offset - range.begin) * size, size, kPoison);
  }
  return std::ranges::all_of(bytes, [](uint8_t byte) { return byte == kPoison; });
}

std::string describe(const Tensor& tensor) {
  return text(tensor.dtype, " ", tensor.sizes(), " with strides ", tensor.strides());
}

}  // namespace weft::test
