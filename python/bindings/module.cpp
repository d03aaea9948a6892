// torch_weft._native: the engine as Python sees it. _native.pyi describes each name.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/error.h"
#include "core/platform.h"
#include "devices/cpu/machine.h"
#include "devices/devices.h"
#include "devices/gpu/gpu_device.h"
#include "devices/offered.h"
#include "openmp.h"
#include "ops.h"
#include "ops/gradients/rematerialisation.h"
#include "ops/quantization.h"
#include "overlaps.h"
#include "passes/coverage.h"
#include "passes/decompose.h"
#include "patterns.h"
#include "pytorch_cuda.h"
#include "room.h"
#include "runtime/fallbacks.h"
#include "runtime/plan_cache.h"
#include "segment.h"
#include "serialize.h"
#include "stored_model.h"
#include "twister.h"
#include "watch.h"

namespace weft::python {
namespace {

using namespace nb::literals;

struct Constants {
  std::shared_ptr<FrozenConstants> kept = make_frozen_constants();
};

// Converted once, not on each call.
struct Slots {
  std::vector<size_t> indices;
};

GraphArg to_arg(nb::handle object) {
  if (object.is_none()) return {};
  if (nb::isinstance<NodeRef>(object)) return {nb::cast<NodeRef>(object)};
  if (nb::isinstance<nb::str>(object)) return {nb::cast<std::string>(object)};
  if (const std::optional<Scalar> scalar = as_scalar(object)) return {*scalar};
  if (!nb::isinstance<nb::list>(object)) return {nb::cast<DType>(object)};
  GraphArg::List items;
  for (const nb::handle item : object) items.push_back(to_arg(item));
  return {std::move(items)};
}

BoundGraph bound_to(const Graph& graph, const nb::list& inputs, bool is_on_cpu = true) {
  std::vector<InputBinding> bindings;
  for (const nb::handle input : inputs) {
    if (const std::optional<Scalar> scalar = as_scalar(input)) {
      bindings.emplace_back(*scalar);
    } else {
      bindings.emplace_back(TensorType{nb::cast<DType>(input[0]), nb::cast<Dims>(input[1])});
    }
  }
  return decompose(graph, bindings, is_on_cpu);
}

std::optional<Error> probe(const Graph& graph, const nb::list& inputs, bool is_on_cpu) {
  try {
    const Program program = bound_to(graph, inputs, is_on_cpu).program;
    for (const Node& node : program.nodes()) {
      if (is_on_cpu || node.as<prim::Routine>() == nullptr) continue;
      return Error(ErrorKind::Unsupported, "Weft has it only on the CPU", program.graph_node(node.outputs[0]));
    }
  } catch (const Error& error) {
    return error;
  }
  return std::nullopt;
}

std::optional<int> element_cost(const Graph& graph, const nb::list& inputs) {
  try {
    const BoundGraph bound = bound_to(graph, inputs);
    return ops::element_cost(bound.program, std::get<ValueId>(bound.outputs.at(0)));
  } catch (const Error&) {
    return std::nullopt;
  }
}

// For a bad index PyTorch raises an IndexError from some ops and a RuntimeError from others, so this is both.
PyObject* index_error() {
  static PyObject* const type =
      PyErr_NewException("torch_weft._native.IndexError",
                         nb::make_tuple(nb::handle(PyExc_IndexError), nb::handle(PyExc_RuntimeError)).ptr(), nullptr);
  return type;
}

PyObject* exception_type(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::Index:
      return index_error();
    case ErrorKind::Memory:
      return Torch::get().out_of_memory_error.ptr();
    case ErrorKind::Unsupported:
      return PyExc_NotImplementedError;
    case ErrorKind::Singular:
      return Torch::get().singular_error.ptr();
    default:
      return PyExc_RuntimeError;
  }
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    PyErr_SetString(exception_type(error.kind()), error.what());
  }
}

void bind_graph(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (const DTypeInfo& row : kDTypes) dtypes.value(to_text(row.dtype).c_str(), row.dtype);
  nb::enum_<InputKind>(module, "InputKind")
      .value("TENSOR", InputKind::Tensor)
      .value("FROZEN_TENSOR", InputKind::FrozenTensor)
      .value("SIZE", InputKind::Size)
      .value("NUMBER", InputKind::Number);
  nb::class_<NodeRef>(module, "NodeRef").def_ro("node", &NodeRef::node);
  nb::class_<Error>(module, "Failure")
      .def_prop_ro("node", &Error::node)
      .def_prop_ro("message", [](const Error& error) { return error.what(); })
      .def_prop_ro("unsupported", [](const Error& error) { return error.kind() == ErrorKind::Unsupported; });

  const auto add_node = [](Graph& graph, std::string op, const nb::list& args) {
    return graph.add_node(std::move(op), std::get<GraphArg::List>(to_arg(args).value));
  };
  const auto add_output = [](Graph& graph, NodeRef value, std::optional<Dims> order, bool caller_allocates,
                             std::optional<int> overwrites_input, bool writes_directly) {
    graph.add_output({value, std::move(order), caller_allocates, overwrites_input, writes_directly});
  };
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def("add_input", &Graph::add_input, "kind"_a, "name"_a = nb::none())
      .def("add_node", add_node)
      .def("add_output", add_output, "value"_a, "order"_a = nb::none(), "caller_allocates"_a = false,
           "overwrites_input"_a = nb::none(), "writes_directly"_a = false)
      .def("probe", probe, "inputs"_a, "is_on_cpu"_a = true)
      .def("element_cost", element_cost)
      .def("__str__", [](const Graph& graph) { return to_text(graph); });
}

Place place_of(std::optional<int> weft_index, std::optional<int> cuda_index) {
  if (cuda_index) return {Place::kCuda, *cuda_index};
  return weft_index ? Place{Place::kWeft, *weft_index} : Place{};
}

void bind_runs(nb::module_& module) {
  nb::class_<Constants>(module, "FrozenConstants").def(nb::init<>());
  nb::class_<Slots>(module, "Slots").def(nb::init<std::vector<size_t>>());
  const auto run = [](const Segment& segment, const nb::list& slots, const Slots& spent, uint64_t seed,
                      const Constants* constants, Profiler* profiler) {
    segment.run(slots, spent.indices, seed, constants != nullptr ? constants->kept.get() : nullptr, profiler);
  };
  const auto make = [](Segment* segment, Graph graph, std::vector<size_t> inputs, std::vector<size_t> outputs,
                       nb::callable allocate, std::optional<int> weft_index, std::optional<int> cuda_index,
                       std::vector<Append> appends) {
    new (segment) Segment(std::move(graph), std::move(inputs), std::move(outputs), std::move(allocate),
                          place_of(weft_index, cuda_index), std::move(appends));
  };
  nb::class_<Append>(module, "Append").def(nb::init<size_t, int64_t, size_t, size_t>());
  nb::class_<Segment>(module, "Segment")
      .def("__init__", make, "graph"_a, "inputs"_a, "outputs"_a, "allocate"_a, "weft_index"_a = nb::none(),
           "cuda_index"_a = nb::none(), "appends"_a = nb::list())
      .def("run", run, "slots"_a, "spent"_a, "seed"_a, "constants"_a.none(), "profiler"_a.none() = nb::none())
      .def("frozen_identity", &Segment::frozen_identity);

  module.def("overlapping_pairs", [](const nb::tuple& items, const Slots& tensors, const Slots& written) {
    return overlapping_pairs(items, tensors.indices, written.indices);
  });
  module.def("draw_bernoulli", [](nb::handle state, double p, nb::handle mask) {
    const auto bytes_of = [](nb::handle dense) {
      const Tensor tensor = borrow_tensor(dense);
      return std::span(static_cast<uint8_t*>(tensor.data), byte_count(tensor.sizes(), tensor.dtype));
    };
    return draw_bernoulli(bytes_of(state), p, bytes_of(mask));
  });
  module.def("fingerprint", fingerprint_of);
  module.def("stats", stats);
  module.def("reset_stats", reset_stats);
  module.def("count_layout_copies", count_layout_copies);
  module.def("count_fallbacks", count_fallbacks);
  module.def("are_fallbacks_errors", are_fallbacks_errors);
  module.def("announce_fallbacks", announce_fallbacks);
  module.def("forget_announced_fallbacks", forget_announced_fallbacks);
  module.def("empty_cache", empty_all_caches);
  module.def("collide_hashes", [](bool collide) { PlanCache::shared().set_hash_mask(collide ? 0 : ~uint64_t{0}); });
  module.def("assume_cache_sizes", [](int64_t l1, int64_t l2, int64_t l3) {
    const cpu::CacheSizes old = cpu::cache_sizes();
    PlanCache::shared().clear();
    cpu::assume_cache_sizes({l1, l2, l3});
    return std::tuple(old.l1, old.l2, old.l3);
  });
  module.def("start_coverage", start_coverage);
  module.def("coverage", coverage);
  module.def("memory_in_use", [] { return memory_use().in_use; });
  module.def("cpu_targets", cpu_targets);
  module.def("offered_devices", [] {
    std::vector<std::pair<std::string, std::string>> found;
    for (const Device* device : offered_devices()) found.emplace_back(device->name(), device->description());
    return found;
  });
  module.def("launches_and_waits", [](size_t index) {
    const auto* device = dynamic_cast<const gpu::GpuDevice*>(offered_devices().at(index));
    check(device != nullptr, "got weft:", index, ", expected a device that queues its work");
    return std::pair(device->counts().launches, device->counts().waits);
  });
  module.def("replays", [](size_t index, bool is_pytorchs) {
    const auto* device = dynamic_cast<const gpu::GpuDevice*>(is_pytorchs ? &pytorch_cuda_device(static_cast<int>(index))
                                                                         : offered_devices().at(index));
    return device != nullptr ? device->counts().replays : 0;
  });
  module.def("missing_devices", [] { return device_choice().missing; });
  module.def("is_cuda_named", is_cuda_named);
  module.def("uses_openmp", uses_openmp);
}

void bind_capture(nb::module_& module) {
  nb::class_<Watch>(module, "Watch")
      .def(nb::init<>())
      .def("add", &Watch::add, "container"_a, "keys"_a.none())
      .def("first_change", &Watch::first_change)
      .def("add_object", &Watch::add_object)
      .def("has_an_object_changed", &Watch::has_an_object_changed);
  const auto make_pattern = [](TensorPattern* pattern, DType dtype, Dims sizes, Dims order, bool is_dense,
                               std::optional<int> weft_index, std::optional<int> cuda_index) {
    new (pattern) TensorPattern{dtype, std::move(sizes), std::move(order), is_dense, place_of(weft_index, cuda_index)};
  };
  nb::class_<TensorPattern>(module, "TensorPattern")
      .def("__init__", make_pattern, "dtype"_a, "sizes"_a, "order"_a, "is_dense"_a, "weft_index"_a.none(),
           "cuda_index"_a.none());
  nb::class_<TensorPatterns>(module, "TensorPatterns")
      .def(nb::init<std::vector<TensorPattern>, size_t>())
      .def("match", &TensorPatterns::match);
  module.def("identity", [](const std::vector<nb::object>& tensors, bool versions, bool samples) {
    const std::string identity = identity_of(tensors, versions, samples);
    return nb::bytes(identity.data(), identity.size());
  });
  module.def("has_room", [](nb::handle tensor) { return has_room(borrow_tensor(tensor).data); });
  module.def("shares_room", shares_room);
  module.def("quantize", [](nb::handle weight, int bits) {
    const Tensor given = borrow_tensor(weight);
    const std::shared_ptr<const Threads> threads = pytorch_threads(nb::cast<int>(Torch::get().get_num_threads()));
    QuantizedWeight made;
    {
      const nb::gil_scoped_release no_gil;
      made = quantize_weight(given, bits, *threads);
      // A checkpoint is mostly one mapping, whose pages stay while any of its tensors does.
      if (given.layout == Layout::dense(given.sizes(), order_of(given.layout)))
        platform::drop_file_pages(given.data, byte_count(given.sizes(), given.dtype));
    }
    return std::tuple(to_python(made.codes, {}), to_python(made.scales, {}), made.error);
  });
}

}  // namespace
}  // namespace weft::python

NB_MODULE(_native, module) {
  // Dynamo's caches hold compiled graphs past the interpreter's end.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(weft::python::translate);
  module.attr("IndexError") = nanobind::handle(weft::python::index_error());  // so that it can be pickled
  module.attr("version") = WEFT_VERSION;
  weft::python::bind_graph(module);
  weft::python::bind_ops(module);
  weft::python::bind_runs(module);
  weft::python::bind_capture(module);
  weft::python::bind_profiles(module);
  weft::python::bind_serialize(module);
  weft::python::bind_stored_model(module);
}
