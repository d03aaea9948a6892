// Copies to, from and between weft devices, with any strides, dtypes and broadcast.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <ATen/ops/view_as_real.h>

#include "conversions.h"
#include "devices/devices.h"
#include "devices/transfer.h"
#include "fallback.h"
#include "registration.h"
#include "session.h"

namespace weft::shim {
namespace {

// Below this, one thread copies sooner than a plan is found.
constexpr size_t kSmallCopyBytes = size_t{64} << 10;

const Device& home_of(const at::Tensor& tensor) {
  return tensor.is_cpu() ? cpu_device() : use_device(tensor.device().index());
}

// Same-sized integers stand in for a dtype that the engine lacks.
DType carrier_of(const at::Tensor& tensor) {
  if (const std::optional<DType> dtype = engine_dtype(tensor.scalar_type())) return *dtype;
  for (const DType dtype : {DType::U8, DType::I16, DType::I32}) {
    if (size_of(dtype) == tensor.element_size()) return dtype;
  }
  return DType::I64;
}

bool engine_converts(const at::Tensor& to, const at::Tensor& from) {
  return to.dtype() == from.dtype() || (engine_dtype(to.scalar_type()) && engine_dtype(from.scalar_type()));
}

// What lies in memory, before any lazy conjugation or negation.
at::Tensor stored_values(const at::Tensor& tensor) {
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(tensor.storage()),
                                                              tensor.key_set(), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(false);
  alias._set_neg(false);
  return alias;
}

void copy_stored(const at::Tensor& to, const at::Tensor& from) {
  check_storage(to);
  check_storage(from);
  const Device& to_device = home_of(to);
  const Device& from_device = home_of(from);
  const bool is_plain = to.dtype() == from.dtype() && to.sizes() == from.sizes() && to.nbytes() <= kSmallCopyBytes &&
                        to.is_contiguous() && from.is_contiguous();
  with_pytorch_errors([&] {
    const auto bytes = static_cast<int64_t>(to.nbytes());
    if (is_plain && from_device.is_host()) return to_device.upload(to.mutable_data_ptr(), from.const_data_ptr(), bytes);
    transfer(to_device, for_writing(to, carrier_of(to)), from_device, for_reading(from, carrier_of(from)),
             engine_threads());
  });
}

void copy_between(const at::Tensor& to, const at::Tensor& from) {
  if (!engine_converts(to, from)) {
    if (is_on_weft(to) && to.device() == from.device()) {
      announce_fallback("aten.copy_.default", c10::str("it converts ", from.dtype(), " to ", to.dtype()));
    }
    to.copy_(from.cpu().to(to.scalar_type()));
    return;
  }
  copy_stored(to, may_overlap(to, from) ? stored_values(from).clone() : from);
  const bool negates = to.is_neg() != from.is_neg() && to.scalar_type() != c10::kBool;
  const bool conjugates = to.is_complex() && from.is_complex() && to.is_conj() != from.is_conj();
  if (!negates && !conjugates) return;
  const at::Tensor parts = to.is_complex() ? at::view_as_real(stored_values(to)) : stored_values(to);
  if (negates) parts.neg_();
  if (conjugates) parts.select(-1, 1).neg_();
}

// Whether or not it is non_blocking, a copy has read its source, and filled a target on the host, when it returns.
at::Tensor& copy_into(at::Tensor& to, const at::Tensor& from, bool /*non_blocking*/) {
  TORCH_CHECK(to.defined() && from.defined(), "copy_: got an undefined tensor");
  TORCH_CHECK(!to._is_zerotensor(), "copy_: got a ZeroTensor to write to, expected a clone of it");
  if (from._is_zerotensor()) return to.zero_();
  if (is_same_view(to, from)) return to;
  const auto is_reachable = [](const at::Tensor& x) { return x.is_cpu() || is_on_weft(x); };
  if (!is_reachable(to) || !is_reachable(from)) return to.copy_(from.cpu());

  TORCH_CHECK(at::is_expandable_to(from.sizes(), to.sizes()), "copy_: got a source of sizes ", from.sizes(),
              ", expected sizes that broadcast to ", to.sizes());
  if (to.numel() == 0) return to;
  at::assert_no_internal_overlap(to);
  at::assert_no_partial_overlap(to, from);
  copy_between(to, from);
  return to;
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  at::Tensor target = to;
  return copy_into(target, from, non_blocking);
}

// PyTorch's composite of this calls a kernel of the device's own.
at::Tensor& conjugate(at::Tensor& self) {
  if (self.is_complex()) at::view_as_real(stored_values(self)).select(-1, 1).neg_();
  return self;
}

c10::Scalar read_item(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.numel() > 0, "item: got an empty tensor, expected one element");
  check_storage(tensor);
  const at::Tensor host = at::detail::empty_cpu({}, tensor.scalar_type());
  with_pytorch_errors(
      [&] { home_of(tensor).download(host.mutable_data_ptr(), tensor.const_data_ptr(), tensor.element_size()); });
  return at::native::_local_scalar_dense_cpu(host);
}

}  // namespace

void register_copies(torch::Library& aten) {
  aten.impl("copy_", TORCH_FN(copy_into));
  aten.impl("_copy_from", TORCH_FN(copy_from));
  aten.impl("conj_physical_", TORCH_FN(conjugate));
  aten.impl("_local_scalar_dense", TORCH_FN(read_item));
}

}  // namespace weft::shim
