#include "segment.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/platform.h"
#include "devices/offered.h"
#include "devices/transfer.h"
#include "openmp.h"
#include "pytorch_cuda.h"
#include "room.h"

namespace weft::python {
namespace {

// Below this, freeing a tensor early is not worth taking the GIL for.
constexpr int64_t kEarlyReleaseBytes = int64_t{64} << 10;
constexpr int64_t kLargeBytes = int64_t{1} << 20;

nb::object at(const nb::list& slots, size_t slot) {
  PyObject* item = PyList_GetItem(slots.ptr(), static_cast<Py_ssize_t>(slot));
  if (item == nullptr) throw nb::python_error();
  return nb::borrow(item);
}

// A plan may run for minutes, and Ctrl-C should not wait for its end.
void raise_if_interrupted() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

Scalar read_number(const nb::object& object) {
  if (const std::optional<Scalar> scalar = as_scalar(object)) return *scalar;
  fail(ErrorKind::Value, "got a ", nb::inst_name(object).c_str(), ", expected a bool, an int or a float");
}

// An input in memory that the segment's device cannot read.
struct Stranger {
  size_t input;
  const Device* device;
};

Tensor brought_to(const Device& device, const Device& source, const Tensor& tensor, const Threads* threads) {
  Tensor copy = device.empty(tensor.dtype, Layout::dense(tensor.sizes(), axes_by_stride(tensor.strides())));
  transfer(device, copy, source, tensor, threads);
  return copy;
}

}  // namespace

Segment::Segment(Graph graph, std::vector<size_t> inputs, std::vector<size_t> outputs, nb::callable allocate,
                 Place place, std::vector<Append> appends)
    : graph_(std::make_shared<const Graph>(std::move(graph))),
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      allocate_(std::move(allocate)),
      place_(place),
      appends_(std::move(appends)),
      device_(&device_at(place)),
      is_cuda_(device_->name() == "cuda") {
  check(inputs_.size() == graph_->inputs().size() && outputs_.size() == graph_->outputs().size(),
        "expected one slot for each input and output of the graph");
}

void Segment::run(const nb::list& slots, const std::vector<size_t>& spent, uint64_t seed, FrozenConstants* frozen,
                  Profiler* profiler) const {
  if (place_.type == Place::kCuda) raise_reported_fault(*device_);
  const Device& device = is_cuda_ ? with_tf32(*device_, pytorch_tf32()) : *device_;
  std::vector<nb::object> owners;
  std::vector<RunValue> inputs = std::exchange(spare_inputs_, {});
  std::vector<Stranger> strangers;
  owners.reserve(inputs_.size());
  inputs.resize(inputs_.size(), Tensor{});
  for (size_t i = 0; i < inputs_.size(); ++i) {
    owners.push_back(at(slots, inputs_[i]));
    if (const InputKind kind = graph_->inputs()[i].kind; kind == InputKind::Size || kind == InputKind::Number) {
      inputs[i] = read_number(owners.back());
      continue;
    }
    const Place place = borrow_into(std::get<Tensor>(inputs[i]), owners.back());
    if (place != place_ && !(device_->is_host() && device_at(place).is_host())) {
      strangers.push_back({i, &device_at(place)});
    }
  }
  std::vector<Tensor> grown;
  grown.reserve(appends_.size());
  for (const Append& append : appends_) {
    auto& input = std::get<Tensor>(inputs[graph_->outputs().at(append.output).overwrites_input.value()]);
    const auto length = nb::cast<int64_t>(at(slots, append.length_slot));
    input = with_room(*device_, input, append.axis, length, nb::cast<int64_t>(at(slots, append.capacity_slot)));
    grown.emplace_back(input).layout.sizes[append.axis] = length;
  }
  for (const size_t slot : spent) slots[slot] = nb::none();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (Py_REFCNT(owners[i].ptr()) > 1 || graph_->inputs()[i].kind != InputKind::Tensor) continue;
    auto& tensor = std::get<Tensor>(inputs[i]);
    if (byte_count(tensor.sizes(), tensor.dtype) >= kEarlyReleaseBytes)
      tensor.storage = hold(std::move(owners[i]), tensor, place_);
  }

  std::vector<nb::object> allocated(outputs_.size());
  const auto allocate_output = [&](int output, DType dtype, const Layout& layout) {
    const nb::gil_scoped_acquire gil;
    allocated[output] = allocate_(output, dtype, layout.sizes, layout.strides);
    void* data = borrow_tensor(allocated[output]).data;
    // A large tensor from malloc may be fresh from the kernel, and 4 KiB faults cost more than writing it does.
    if (const int64_t bytes = byte_count(layout.sizes, dtype); place_.type == Place::kCpu && bytes >= kLargeBytes) {
      platform::prefer_huge_pages(data, bytes);
      platform::release_alignment_slivers();
    }
    return Tensor{dtype, layout, data};
  };
  std::shared_ptr<const Threads> threads = recording_threads();
  if (!threads && (!is_forked() || place_.type == Place::kCpu))
    threads = pytorch_threads(nb::cast<int>(Torch::get().get_num_threads()));
  RunOptions options{threads.get(), seed, frozen, allocate_output};
  options.poll = raise_if_interrupted;
  if (profiler != nullptr) profiler->attach(options);

  std::vector<RunValue> outputs;
  {
    const nb::gil_scoped_release no_gil;
    for (const auto& [input, source] : strangers) {
      inputs[input] = brought_to(*device_, *source, std::get<Tensor>(inputs[input]), threads.get());
    }
    outputs = run_borrowing(device, graph_, inputs, options);
  }
  spare_inputs_ = std::move(inputs);

  for (size_t i = 0; i < grown.size(); ++i)
    slots[outputs_[appends_[i].output]] = to_python(std::move(grown[i]), place_);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (graph_->outputs()[i].overwrites_input) continue;
    if (allocated[i].is_valid()) {
      slots[outputs_[i]] = allocated[i];
    } else if (auto* tensor = std::get_if<Tensor>(&outputs[i])) {
      slots[outputs_[i]] = to_python(std::move(*tensor), place_);
    } else {
      slots[outputs_[i]] = to_python(std::get<Scalar>(outputs[i]));
    }
  }
}

nb::bytes Segment::frozen_identity(const nb::list& slots, bool versions) const {
  std::vector<nb::object> weights;
  weights.reserve(inputs_.size());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (graph_->inputs()[i].kind == InputKind::FrozenTensor) weights.push_back(at(slots, inputs_[i]));
  }
  const std::string identity = identity_of(weights, versions);
  return nb::bytes(identity.data(), identity.size());
}

}  // namespace weft::python
