// Tensors and numbers on their way between Python and the engine. Everything here needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <span>
#include <string>

#include "core/dlpack.h"
#include "core/scalar.h"
#include "core/tensor.h"
#include "runtime/device.h"

namespace weft::python {

namespace nb = nanobind;

// The PyTorch objects that the module uses, looked up on first use and never released.
struct Torch {
  nb::handle exchange;
  nb::handle get_num_threads;
  nb::handle out_of_memory_error;
  nb::handle singular_error;
  // These are torch_weft._compat's.
  nb::handle get_fp32_precision;
  nb::handle is_zero_tensor;
  nb::handle version_name;

  static const Torch& get();
};

// Only the first call needs the GIL.
const dlpack::Exchange& exchange();

// Where PyTorch takes a tensor to be, in DLPack's terms.
struct Place {
  static constexpr int32_t kCpu = dlpack::kCpu;
  static constexpr int32_t kCuda = 2;
  static constexpr int32_t kWeft = dlpack::kExtension;

  int32_t type = kCpu;
  int32_t index = 0;

  static Place of(const dlpack::View& view) {
    return view.device_type == kCpu ? Place{} : Place{view.device_type, view.device_index};
  }
  bool operator==(const Place&) const = default;
};
const Device& device_at(Place place);

// Valid while `object` lives. Conjugate and negative bits are not seen: the caller resolves them.
Tensor borrow_tensor(nb::handle object);
// The same, into a tensor whose layout has room already.
Place borrow_into(Tensor& tensor, nb::handle object);
// Keeps the memory of `tensor`, which is borrowed from `object`, alive. It may be let go without the GIL.
Storage hold(nb::object object, const Tensor& tensor, Place place);
// A PyTorch tensor on the same memory.
nb::object to_python(Tensor tensor, Place place);
// Of the latest such tensor that starts there, if it lives.
Storage exported_storage(const void* data);

// A hash of samples of its bytes, or 0 if they are not in the host's memory.
uint64_t fingerprint_of(nb::handle object);

// Bytes that differ when a tensor is another object, has another dtype, or lies elsewhere or otherwise in memory. With
// `versions`, also when PyTorch has counted a write to it, and with `samples` when it has another fingerprint.
std::string identity_of(std::span<const nb::object> tensors, bool versions, bool samples = true);

// Empty unless `object` is a bool, an int or a float.
std::optional<Scalar> as_scalar(nb::handle object);
nb::object to_python(const Scalar& scalar);

}  // namespace weft::python
