#include "tensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <complex>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "core/error.h"
#include "core/platform.h"
#include "devices/devices.h"
#include "fingerprint.h"
#include "pytorch_cuda.h"

namespace weft::python {
namespace {

dlpack::View view_of(nb::handle object) {
  dlpack::View view{};
  if (exchange().view_from_object(object.ptr(), &view) != 0) throw nb::python_error();
  check(view.device_type == Place::kCpu || view.device_type == Place::kWeft || view.device_type == Place::kCuda,
        "got a tensor on another device, expected one on the CPU, a weft device or CUDA");
  return view;
}

bool is_on_host(const dlpack::View& view) {
  return view.device_type == Place::kCpu ||
         (view.device_type == Place::kWeft && device_at({Place::kWeft, view.device_index}).is_host());
}

uint64_t fingerprint_if_on_host(const dlpack::View& view) { return is_on_host(view) ? fingerprint(view) : 0; }

// The engine's own memory that PyTorch's tensors hold, by address.
class Exports {
 public:
  static Exports& get() {
    static Exports* const all = [] {
      platform::lock_across_forks([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); });
      return new Exports;  // never destroyed: tensors may outlive static destructors
    }();
    return *all;
  }

  void add(const Tensor& tensor) {
    const std::scoped_lock lock(mutex_);
    tensors_[tensor.data] = &tensor;
  }

  void remove(const Tensor& tensor) {
    const std::scoped_lock lock(mutex_);
    const auto found = tensors_.find(tensor.data);
    if (found != tensors_.end() && found->second == &tensor) tensors_.erase(found);
  }

  Storage find(const void* address) {
    const std::scoped_lock lock(mutex_);
    const auto found = tensors_.find(address);
    return found != tensors_.end() ? found->second->storage : nullptr;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<const void*, const Tensor*> tensors_;
};

}  // namespace

const Torch& Torch::get() {
  // Not initialised in its declaration: an import lets go of the GIL, and a waiting thread would then hold it.
  static Torch torch;
  if (!torch.version_name) {
    const nb::object module = nb::module_::import_("torch");
    const nb::object compat = nb::module_::import_("torch_weft._compat");
    const auto keep = [](nb::object object) { return object.release(); };
    torch = {keep(module.attr("Tensor").attr("__dlpack_c_exchange_api__")),
             keep(module.attr("get_num_threads")),
             keep(module.attr("OutOfMemoryError")),
             keep(module.attr("linalg").attr("LinAlgError")),
             keep(compat.attr("fp32_precision")),
             keep(compat.attr("is_zero_tensor")),
             keep(compat.attr("VERSION_ATTRIBUTE"))};
  }
  return torch;
}

const dlpack::Exchange& exchange() {
  static const dlpack::Exchange* table = nullptr;
  if (table == nullptr) {
    const auto* found =
        static_cast<const dlpack::Exchange*>(PyCapsule_GetPointer(Torch::get().exchange.ptr(), "dlpack_exchange_api"));
    if (found == nullptr) throw nb::python_error();
    while (found != nullptr && found->version.major_number != dlpack::Version{}.major_number) found = found->older;
    check(found != nullptr, "this PyTorch does not offer version 1 of the DLPack exchange interface");
    table = found;
  }
  return *table;
}

const Device& device_at(Place place) {
  if (place.type == Place::kCpu) return cpu_device();
  if (place.type == Place::kCuda) return pytorch_cuda_device(place.index);
  const std::vector<const Device*>& offered = offered_devices();
  check(place.index >= 0 && place.index < std::ssize(offered), "got the weft device ", place.index,
        ", expected one below ", offered.size());
  return *offered[place.index];
}

Tensor borrow_tensor(nb::handle object) {
  Tensor tensor;
  borrow_into(tensor, object);
  return tensor;
}

Place borrow_into(Tensor& tensor, nb::handle object) {
  const dlpack::View view = view_of(object);
  Place place = Place::of(view);
  const std::optional<DType> dtype = view.dtype.dtype();
  if (!dtype) {
    fail(ErrorKind::Unsupported, "got a tensor of ", nb::str(object.attr("dtype")).c_str(), ", which Weft lacks");
  }
  tensor.dtype = *dtype;
  tensor.layout.sizes.assign(view.sizes, view.sizes + view.rank);
  tensor.layout.strides.assign(view.strides, view.strides + view.rank);
  tensor.data = nullptr;
  if (view.data != nullptr) {
    tensor.data = static_cast<char*>(view.data) + view.byte_offset;
  } else if (element_count(tensor.sizes()) > 0) {
    // Autograd stands for some all-zero tensors by one without memory.
    check(nb::cast<bool>(Torch::get().is_zero_tensor(object)), "got a tensor of sizes ", tensor.sizes(),
          " that has no memory");
    static std::complex<double> zero;
    tensor.data = &zero;
    std::ranges::fill(tensor.layout.strides, 0);
    place = {};
  }
  return place;
}

Storage hold(nb::object object, const Tensor& tensor, Place place) {
  // Taking the GIL between two steps would leave the whole team waiting.
  if (Storage own = place.type == Place::kCpu ? Exports::get().find(tensor.data) : nullptr) return own;
  return {object.release().ptr(), [](void* held) {
            const nb::gil_scoped_acquire gil;
            Py_DECREF(static_cast<PyObject*>(held));
          }};
}

nb::object to_python(Tensor tensor, Place place) {
  struct Exported {
    Tensor tensor;
    dlpack::Managed managed{};
  };
  auto* exported = new Exported{std::move(tensor)};
  Layout& layout = exported->tensor.layout;
  exported->managed.owner = exported;
  exported->managed.release = [](dlpack::Managed* self) {
    const std::unique_ptr<Exported> owner(static_cast<Exported*>(self->owner));
    Exports::get().remove(owner->tensor);
  };
  Exports::get().add(exported->tensor);
  exported->managed.view = {.data = exported->tensor.data,
                            .device_type = place.type,
                            .device_index = place.index,
                            .rank = static_cast<int32_t>(layout.sizes.size()),
                            .dtype = dlpack::DataType::of(exported->tensor.dtype),
                            .sizes = layout.sizes.data(),
                            .strides = layout.strides.data()};
  void* object = nullptr;
  if (exchange().object_from_managed(&exported->managed, &object) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

Storage exported_storage(const void* data) { return Exports::get().find(data); }

uint64_t fingerprint_of(nb::handle object) { return fingerprint_if_on_host(view_of(object)); }

std::string identity_of(std::span<const nb::object> tensors, bool versions, bool samples) {
  std::string bytes;
  bytes.reserve(tensors.size() * 96);
  const auto append = [&](const auto* words, size_t count) {
    bytes.append(reinterpret_cast<const char*>(words), count * sizeof *words);
  };
  // These come first, since reading an attribute may run code that would invalidate a view.
  for (const nb::object& tensor : tensors) {
    const int64_t version = versions ? nb::cast<int64_t>(nb::getattr(tensor, Torch::get().version_name)) : 0;
    append(&version, 1);
  }
  std::vector<dlpack::View> views;
  views.reserve(tensors.size());
  for (const nb::object& tensor : tensors) {
    views.push_back(view_of(tensor));
    if (samples && is_on_host(views.back())) prefetch_samples(views.back());
  }
  for (size_t i = 0; i < views.size(); ++i) {
    const dlpack::View& view = views[i];
    const std::array<uint64_t, 4> words{
        reinterpret_cast<uintptr_t>(tensors[i].ptr()), std::bit_cast<uint32_t>(view.dtype),
        reinterpret_cast<uintptr_t>(view.data) + view.byte_offset, samples ? fingerprint_if_on_host(view) : 0};
    append(words.data(), words.size());
    if (view.rank == 0) continue;
    append(view.sizes, view.rank);
    append(view.strides, view.rank);
  }
  return bytes;
}

std::optional<Scalar> as_scalar(nb::handle object) {
  if (PyBool_Check(object.ptr())) return Scalar(object.ptr() == Py_True);
  if (PyFloat_Check(object.ptr())) return Scalar(PyFloat_AsDouble(object.ptr()));
  if (!PyLong_Check(object.ptr())) return std::nullopt;
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  if (overflow != 0) fail(ErrorKind::Value, "got ", nb::str(object).c_str(), ", expected an integer that fits int64");
  return Scalar(value);
}

nb::object to_python(const Scalar& scalar) {
  if (scalar.dtype() == DType::Bool) return nb::bool_(scalar.bits() != 0);
  if (scalar.dtype() == DType::F64) return nb::float_(scalar.to_double());
  return nb::int_(scalar.bits());
}

}  // namespace weft::python
