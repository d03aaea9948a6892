#include "conversions.h"

#include <array>

#include "allocators.h"

namespace weft::shim {
namespace {

// The dtypes that the engine and PyTorch call by one name.
struct DTypeMap {
  std::array<std::optional<DType>, c10::NumScalarTypes> to_engine{};
  std::array<c10::ScalarType, kDTypes.size()> to_torch{};

  static const DTypeMap& get() {
    static const DTypeMap map = [] {
      DTypeMap made;
      for (const DTypeInfo& row : kDTypes) {
        const c10::ScalarType twin = c10::getStringToDtypeMap().at(to_text(row.dtype));
        made.to_engine[static_cast<size_t>(twin)] = row.dtype;
        made.to_torch[static_cast<size_t>(row.dtype)] = twin;
      }
      return made;
    }();
    return map;
  }
};

Layout layout_of(const at::Tensor& tensor) {
  check_storage(tensor);
  return {tensor.sizes().vec(), tensor.strides().vec()};
}

// From its first byte to past its last. It must not be empty.
int64_t bytes_spanned(const at::Tensor& tensor) {
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  int64_t last = 0;
  for (size_t d = 0; d < sizes.size(); ++d) last += (sizes[d] - 1) * strides[d];
  return (last + 1) * tensor.element_size();
}

}  // namespace

std::optional<DType> engine_dtype(c10::ScalarType dtype) {
  return DTypeMap::get().to_engine[static_cast<size_t>(dtype)];
}

c10::ScalarType torch_dtype(DType dtype) { return DTypeMap::get().to_torch[static_cast<size_t>(dtype)]; }

void check_storage(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const auto needed = static_cast<size_t>(tensor.storage_offset() * tensor.element_size() + bytes_spanned(tensor));
  TORCH_CHECK(needed <= tensor.storage().nbytes(), "got a tensor of sizes ", tensor.sizes(), " whose storage has ",
              tensor.storage().nbytes(), " bytes, expected at least ", needed);
}

Tensor for_reading(const at::Tensor& tensor, DType dtype) {
  return {dtype, layout_of(tensor), const_cast<void*>(tensor.const_data_ptr()), {}};
}

Tensor for_writing(const at::Tensor& tensor, DType dtype) {
  return {dtype, layout_of(tensor), tensor.mutable_data_ptr(), {}};
}

at::Tensor adopt(Tensor&& result, const Layout& layout, int device) {
  int64_t bytes = size_of(result.dtype);
  for (const int64_t size : layout.sizes) bytes *= size;
  c10::Storage storage(c10::Storage::use_byte_size_t{}, static_cast<size_t>(bytes),
                       to_data_ptr(result.data, std::move(result.storage), device), &device_allocator(), true);
  auto tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                               c10::scalarTypeToTypeMeta(torch_dtype(result.dtype)));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(layout.sizes), layout.strides);
  return tensor;
}

bool may_overlap(const at::Tensor& a, const at::Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0 || a.device() != b.device()) return false;
  const int64_t distance =
      reinterpret_cast<intptr_t>(b.const_data_ptr()) - reinterpret_cast<intptr_t>(a.const_data_ptr());
  return distance >= 0 ? distance < bytes_spanned(a) : -distance < bytes_spanned(b);
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  if (a.is_same(b)) return true;
  return a.numel() > 0 && a.const_data_ptr() == b.const_data_ptr() && a.device() == b.device() &&
         a.dtype() == b.dtype() && a.sizes() == b.sizes() && a.strides() == b.strides() && a.is_conj() == b.is_conj() &&
         a.is_neg() == b.is_neg();
}

}  // namespace weft::shim
