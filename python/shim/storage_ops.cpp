// Ops that allocate, resize or view memory and compute nothing. The views are PyTorch's own kernels.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>

#include "allocators.h"
#include "conversions.h"
#include "registration.h"

namespace weft::shim {
namespace {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

c10::Device device_for_new_tensor(std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return device.value_or(c10::Device(c10::kPrivateUse1));
}

// A new tensor on the storage, with no sizes yet.
at::Tensor tensor_on(const c10::Storage& storage, caffe2::TypeMeta dtype) {
  return at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), kDeviceKeys, dtype);
}

// In deterministic mode, gives the storage from `first_byte` on the value that the CPU's new memory has, such as NaN.
void mark_uninitialised(const at::Tensor& tensor, size_t first_byte = 0) {
  const at::Context& context = at::globalContext();
  if (!context.deterministicAlgorithms() || !context.deterministicFillUninitializedMemory()) return;
  const auto first = static_cast<int64_t>((first_byte + tensor.itemsize() - 1) / tensor.itemsize());
  const auto end = static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize());
  if (first >= end) return;
  const at::Tensor fresh = tensor_on(tensor.storage(), tensor.dtype());
  fresh.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef{end - first}, c10::IntArrayRef{1}, first);
  fresh.copy_(at::native::empty_cpu({}, tensor.scalar_type()));
}

at::Tensor new_empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> /*dense*/,
                     std::optional<c10::Device> device, std::optional<bool> pin_memory,
                     std::optional<c10::MemoryFormat> format) {
  const c10::DeviceGuard guard(device_for_new_tensor(device, pin_memory));
  at::Tensor tensor =
      at::detail::empty_generic(sizes, &device_allocator(), kDeviceKeys, c10::dtype_or_default(dtype), format);
  mark_uninitialised(tensor);
  return tensor;
}

at::Tensor new_empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                             std::optional<c10::Layout> /*dense*/, std::optional<c10::Device> device,
                             std::optional<bool> pin_memory) {
  const c10::DeviceGuard guard(device_for_new_tensor(device, pin_memory));
  at::Tensor tensor =
      at::detail::empty_strided_generic(sizes, strides, &device_allocator(), kDeviceKeys, c10::dtype_or_default(dtype));
  mark_uninitialised(tensor);
  return tensor;
}

// It copies at once: copy-on-write needs an allocator whose blocks are plain pointers.
at::Tensor clone_with_storage(const at::Tensor& self) {
  const c10::DeviceGuard guard(self.device());
  const size_t bytes = self.storage().nbytes();
  const c10::Storage storage(c10::Storage::use_byte_size_t{}, bytes,
                             device_allocator().clone(self.storage().data(), bytes), &device_allocator(), true);
  at::Tensor twin = tensor_on(storage, self.dtype());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(self.sizes(), self.strides(), self.storage_offset());
  twin._set_conj(self.is_conj());
  twin._set_neg(self.is_neg());
  return twin;
}

// Gradient formulas ask for these. They are plain zeros here.
at::Tensor new_zero_tensor(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                           std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                           std::optional<bool> pin_memory) {
  return new_empty(sizes, dtype, layout, device, pin_memory, std::nullopt).zero_();
}

// The CPU's resize_ and set_ touch only metadata once the storage is large enough. No strides mean dense ones.
void make_room(const c10::Storage& storage, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset,
               size_t item_size) {
  TORCH_CHECK(offset >= 0 && std::ranges::all_of(sizes, [](int64_t size) { return size >= 0; }), "got sizes ", sizes,
              " and storage offset ", offset, ", expected none to be negative");
  if (std::ranges::count(sizes, 0) > 0) return;
  const size_t bytes = strides.empty() ? at::detail::computeStorageNbytesContiguous(sizes, item_size, offset)
                                       : at::detail::computeStorageNbytes(sizes, strides, item_size, offset);
  if (bytes > storage.nbytes()) resize_storage(storage, bytes);
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef sizes, std::optional<c10::MemoryFormat> format) {
  const size_t bytes_before = self.storage().nbytes();
  if (self.sizes() != sizes || format) make_room(self.storage(), sizes, {}, self.storage_offset(), self.itemsize());
  mark_uninitialised(self, bytes_before);
  return at::native::resize_(self, sizes, format);
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes,
                        c10::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == self.device(), "set_: got a storage on ", storage.device(), ", expected one on ",
              self.device(), " like the tensor");
  if (self.sizes() != sizes || (!strides.empty() && self.strides() != strides)) {
    make_room(storage, sizes, strides, offset, self.itemsize());
  }
  return at::native::set_storage_cpu_(self, std::move(storage), offset, sizes, strides);
}

at::Tensor& set_nothing(at::Tensor& self) { return self.set_(self.new_empty({0})); }

// Lets Module.to() move parameters in place, which keeps tied weights tied and optimizers valid.
bool can_take_data_of(const at::Tensor& self, const at::Tensor& from) {
  const auto is_plain = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || is_on_weft(tensor)) && tensor.key_set().has(c10::DispatchKey::Dense);
  };
  return (is_plain(self) && is_plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

void record_stream(at::Tensor& /*self*/, c10::Stream /*stream*/) {}

at::Tensor& set_whole_storage(at::Tensor& self, c10::Storage storage) {
  return at::native::set_(self, std::move(storage));
}

}  // namespace

void register_storage_ops(torch::Library& aten) {
  aten.impl("empty.memory_format", TORCH_FN(new_empty));
  aten.impl("empty_strided", TORCH_FN(new_empty_strided));
  aten.impl("_efficientzerotensor", TORCH_FN(new_zero_tensor));
  aten.impl("_lazy_clone", TORCH_FN(clone_with_storage));
  aten.impl("resize_", TORCH_FN(resize));
  aten.impl("set_", TORCH_FN(set_nothing));
  aten.impl("set_.source_Storage", TORCH_FN(set_whole_storage));
  aten.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  aten.impl("set_.source_Tensor", &at::native::set_tensor_);
  aten.impl("is_set_to", &at::native::is_set_to);
  aten.impl("record_stream", TORCH_FN(record_stream));

  aten.impl("as_strided", &at::native::as_strided_tensorimpl);
  aten.impl("view", &at::native::view);
  aten.impl("_reshape_alias", &at::native::_reshape_alias);
  aten.impl("unfold", &at::native::unfold);
  aten.impl("view_as_real", &at::native::view_as_real);
  aten.impl("view_as_complex", &at::native::view_as_complex);

  aten.impl("_has_compatible_shallow_copy_type", &can_take_data_of);
  kernel_library("aten", c10::DispatchKey::AutogradPrivateUse1)
      .impl("_has_compatible_shallow_copy_type", &can_take_data_of);
}

}  // namespace weft::shim
