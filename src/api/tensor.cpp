// The handle, and the exchange of values and memory with the caller.
#include <algorithm>
#include <cstdlib>
#include <ostream>
#include <utility>

#include "api/trace.h"
#include "devices/devices.h"
#include "devices/transfer.h"

namespace weft::v1 {
namespace detail {
namespace {

// For what needs a tensor's values or layout.
const TensorData& known_now(const Tensor& tensor, std::string_view op) {
  check(Trace::current() == nullptr, op, ": got a ", data_of(tensor, op).type(),
        " inside a traced function, where values and layouts are not known; return it and read it outside");
  return memory_of(tensor, op);
}

const weft::Tensor& strided(const Tensor& tensor, std::string_view op) {
  const TensorData& data = known_now(tensor, op);
  check(data.views.empty(), op, ": got a ", data.type(), " that no strides describe, as it is a reshape of sizes ",
        data.base.sizes(), " with strides ", data.base.strides(), "; use its clone()");
  return data.base;
}

void check_dtype(DType dtype, std::string_view op) {
  check(is_dtype(dtype), op, ": got dtype ", static_cast<int>(dtype), ", expected one of DType's");
}

}  // namespace

const TensorData& data_of(const Tensor& tensor, std::string_view op) {
  check(tensor.defined(), op, ": got an undefined tensor");
  return Internals::impl(tensor)->data;
}

const TensorData& memory_of(const Tensor& tensor, std::string_view op) {
  const TensorData& data = data_of(tensor, op);
  if (data.trace != 0) {
    fail(ErrorKind::Value, op, ": got a ", data.type(),
         " that has no values, as it was made inside a traced function that failed or that is on another thread");
  }
  return data;
}

Tensor make_tensor(TensorData data) {
  auto impl = std::make_shared<Internals::Impl>();
  impl->data = std::move(data);
  if (Trace* const trace = Trace::current()) {
    impl->made_in = trace->id();
    if (impl->data.trace != 0) trace->watch(impl);
  }
  Tensor tensor;
  Internals::point(tensor, std::move(impl));
  return tensor;
}

Tensor adopt(const weft::Device& device, weft::Tensor memory) {
  return make_tensor({&device, std::move(memory), {}, std::make_shared<Writes>()});
}

Extent extent_of(const weft::Tensor& tensor) {
  const auto first = reinterpret_cast<uintptr_t>(tensor.data);
  Extent extent{first, first + size_of(tensor.dtype)};
  for (size_t axis = 0; axis < tensor.sizes().size(); ++axis) {
    if (tensor.sizes()[axis] == 0) return {};
    const int64_t reach = (tensor.sizes()[axis] - 1) * tensor.strides()[axis] * size_of(tensor.dtype);
    (reach < 0 ? extent.begin : extent.end) += reach;
  }
  return extent;
}

Tensor copy_in(const void* values, DType dtype, int64_t count, const Dims& sizes, const Device& device) {
  const weft::Device& engine = Internals::engine(device);
  weft::Tensor memory = engine.empty(dtype, Layout::contiguous({count}));
  engine.upload(memory.data, values, count * size_of(dtype));
  const Tensor shaped = adopt(engine, std::move(memory)).reshape(sizes);
  // Each call of a compiled function must start from the same values, whatever the last one wrote.
  return Trace::current() != nullptr ? shaped.clone() : shaped;
}

}  // namespace detail

Tensor& Tensor::operator=(const Tensor& other) {  // NOLINT(bugprone-unhandled-self-assignment): compared below
  if (impl_ == other.impl_) return *this;
  // Two compiled functions that each reassign a local handle would otherwise make each other trace again for ever.
  const detail::Trace* const trace = detail::Trace::current();
  if (impl_ != nullptr && (trace == nullptr || trace->use() == detail::Trace::Use::Once)) ++impl_->rebinds;
  impl_ = other.impl_;
  return *this;
}

DType Tensor::dtype() const { return detail::data_of(*this, "dtype").base.dtype; }

Device Tensor::device() const { return detail::Internals::device(*detail::data_of(*this, "device").device); }

const Dims& Tensor::sizes() const { return detail::data_of(*this, "sizes").sizes(); }

int64_t Tensor::size(int64_t axis) const {
  if (axis < -dim() || axis >= dim()) {
    fail(ErrorKind::Index, "size: got axis ", axis, ", which is out of range for a ", impl_->data.type());
  }
  return sizes()[axis < 0 ? axis + dim() : axis];
}

int64_t Tensor::numel() const { return element_count(sizes()); }

Tensor Tensor::to(const Device& device) const {
  if (detail::data_of(*this, "to").device == &detail::Internals::engine(device)) return *this;
  if (detail::Trace::current() != nullptr) {
    fail(ErrorKind::Unsupported, "to: cannot move a ", impl_->data.type(), " to ", device.name(),
         " inside a traced function, which uses one device");
  }
  if (!has_strides()) return clone().to(device);
  const weft::Device& engine = detail::Internals::engine(device);
  weft::Tensor moved = engine.empty(dtype(), Layout::dense(sizes(), order_of(impl_->data.base.layout)));
  transfer(engine, moved, *impl_->data.device, impl_->data.base, detail::current_threads().get());
  return detail::adopt(engine, std::move(moved));
}

bool Tensor::has_strides() const { return detail::known_now(*this, "has_strides").views.empty(); }

const Dims& Tensor::strides() const { return detail::strided(*this, "strides").strides(); }

void Tensor::read(void* values, DType dtype, int64_t count) const {
  const detail::TensorData& data = detail::known_now(*this, count == 1 ? "item" : "to_vector");
  check(numel() == count, "item: got a ", data.type(), ", expected one element");
  if (!data.views.empty()) return clone().read(values, dtype, count);
  transfer(cpu_device(), {dtype, Layout::contiguous(sizes()), values}, *data.device, data.base,
           detail::current_threads().get());
}

void Tensor::expect(DType dtype) const {
  const TensorType type = detail::data_of(*this, "data").type();
  check(type.dtype == dtype, "data: got a ", type, ", expected dtype ", dtype);
}

void* Tensor::address(bool to_write) const {
  const weft::Tensor& memory = detail::strided(*this, "data");
  const detail::TensorData& data = impl_->data;
  check(data.device->is_host(), "data: got a ", data.type(), " on ", data.device->name(), ", expected one on the CPU");
  check(!to_write || !data.read_only, "data: got a ", data.type(),
        " that repeats elements or lies in constant memory, expected data<const T>() for it");
  if (to_write) data.writes->expose();
  return memory.data;
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  constexpr int64_t kMostShown = 16;
  if (!tensor.defined()) return stream << "undefined";
  const detail::TensorData& data = detail::Internals::impl(tensor)->data;
  stream << to_text(data.type());
  if (detail::Trace::current() != nullptr || data.trace != 0 || is_complex(tensor.dtype())) return stream;
  const char* separator = "";
  const auto show = [&](const auto& values) {
    for (const auto value : values) stream << std::exchange(separator, ", ") << value;
  };
  const Tensor first = tensor.flatten().slice(0, 0, kMostShown);
  stream << " {";
  is_float(tensor.dtype()) ? show(first.to_vector<double>()) : show(first.to_vector<int64_t>());
  return stream << (tensor.numel() > kMostShown ? ", ...}" : "}");
}

Tensor wrap(void* data, DType dtype, const Dims& sizes, const Dims& strides, std::shared_ptr<void> owner) {
  detail::check_dtype(dtype, "wrap");
  check(strides.empty() || strides.size() == sizes.size(), "wrap: got sizes ", sizes, " and strides ", strides,
        ", expected a stride for each size");
  check(std::ranges::all_of(sizes, [](int64_t size) { return size >= 0; }), "wrap: got sizes ", sizes,
        ", expected none to be negative");
  const bool is_empty = byte_count(sizes, dtype) == 0;
  Layout layout = strides.empty() || is_empty ? Layout::contiguous(sizes) : Layout{sizes, strides};
  double span = 0;
  for (size_t axis = 0; axis < sizes.size() && !is_empty; ++axis) {
    span += static_cast<double>(sizes[axis] - 1) * std::abs(static_cast<double>(layout.strides[axis]));
  }
  check(span * static_cast<double>(size_of(dtype)) < 0x1p56, "wrap: got sizes ", sizes, " and strides ", layout.strides,
        ", which span more than any memory");
  check(data != nullptr || is_empty, "wrap: got a null pointer for sizes ", sizes);
  const int64_t alignment = size_of(dtype) / (is_complex(dtype) ? 2 : 1);
  check(reinterpret_cast<uintptr_t>(data) % alignment == 0, "wrap: got an address that is not a multiple of ",
        alignment, ", as ", dtype, " needs");

  const bool repeats = may_overlap_itself(layout);
  Tensor tensor = detail::adopt(cpu_device(), {dtype, std::move(layout), data, std::move(owner)});
  detail::Internals::impl(tensor)->data.read_only = repeats;
  detail::Internals::impl(tensor)->data.writes->expose();
  return tensor;
}

Tensor wrap(const void* data, DType dtype, const Dims& sizes, const Dims& strides, std::shared_ptr<void> owner) {
  Tensor tensor = wrap(const_cast<void*>(data), dtype, sizes, strides, std::move(owner));
  detail::Internals::impl(tensor)->data.read_only = true;
  return tensor;
}

}  // namespace weft::v1
