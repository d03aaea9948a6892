#include "weft/dlpack.h"

#include <algorithm>

#include "api/internals.h"
#include "core/dlpack.h"

namespace weft::v1 {
namespace {

// Deleters are defined and called with the type that the other library knows them by, which its sanitizer checks.
using Deleter = void (*)(DLManagedTensorVersioned*);

struct Exported {
  dlpack::Managed managed;
  weft::Tensor memory;
};

void release_exported(DLManagedTensorVersioned* self) {
  delete static_cast<Exported*>(reinterpret_cast<dlpack::Managed*>(self)->owner);
}

void release_imported(dlpack::Managed* self) {
  if (self->release == nullptr) return;
  reinterpret_cast<Deleter>(self->release)(reinterpret_cast<DLManagedTensorVersioned*>(self));
}

}  // namespace

DLManagedTensorVersioned* to_dlpack(const Tensor& tensor) {
  const detail::TensorData& data = detail::data_of(tensor, "to_dlpack");
  try {
    tensor.data<const void>();
  } catch (const Error& error) {
    fail(error.kind(), "to_dlpack: ", error.what());
  }
  data.writes->expose();
  auto* const exported = new Exported{{}, data.base};
  Layout& layout = exported->memory.layout;
  exported->managed = {.owner = exported,
                       .release = reinterpret_cast<void (*)(dlpack::Managed*)>(release_exported),
                       .flags = data.read_only ? dlpack::kReadOnly : 0,
                       .view = {data.base.data, dlpack::kCpu, 0, static_cast<int32_t>(layout.sizes.size()),
                                dlpack::DataType::of(data.base.dtype), layout.sizes.data(), layout.strides.data(), 0}};
  return reinterpret_cast<DLManagedTensorVersioned*>(&exported->managed);
}

Tensor from_dlpack(DLManagedTensorVersioned* managed) {
  check(managed != nullptr, "from_dlpack: got a null pointer");
  const std::shared_ptr<dlpack::Managed> owner(reinterpret_cast<dlpack::Managed*>(managed), release_imported);
  check(owner->version.major_number == dlpack::Version{}.major_number, "from_dlpack: got version ",
        owner->version.major_number, ".", owner->version.minor_number, ", expected 1.x");
  const dlpack::View& view = owner->view;
  check(view.device_type == dlpack::kCpu, "from_dlpack: got device type ", view.device_type, ", expected the CPU");
  check(view.rank == 0 || (view.rank > 0 && view.sizes != nullptr), "from_dlpack: got no sizes for ", view.rank,
        " axes");
  const std::optional<DType> known = view.dtype.dtype();
  if (!known) {
    fail(ErrorKind::Unsupported, "from_dlpack: got type code ", static_cast<int>(view.dtype.code), " with ",
         view.dtype.bits, " bits and ", view.dtype.lanes, " lanes, which Weft lacks");
  }

  const DType dtype = *known;
  const Dims sizes(view.sizes, view.sizes + view.rank);
  const Dims strides = view.strides != nullptr ? Dims(view.strides, view.strides + view.rank) : Dims{};
  void* const data = view.data != nullptr ? static_cast<char*>(view.data) + view.byte_offset : nullptr;
  return (owner->flags & dlpack::kReadOnly) != 0 ? wrap(static_cast<const void*>(data), dtype, sizes, strides, owner)
                                                 : wrap(data, dtype, sizes, strides, owner);
}

}  // namespace weft::v1
