#include "profiler.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <mutex>

#include "core/error.h"
#include "tensors.h"

namespace weft::python {
namespace {

// Enters a context manager, and leaves it when the result is let go, which needs no GIL.
std::shared_ptr<void> enter(nb::object manager) {
  manager.attr("__enter__")();
  return {manager.release().ptr(), [](void* entered) {
            const nb::gil_scoped_acquire gil;
            try {
              nb::steal(static_cast<PyObject*>(entered)).attr("__exit__")(nb::none(), nb::none(), nb::none());
            } catch (nb::python_error& error) {
              error.discard_as_unraisable("the end of a profiled step");
            }
          }};
}

// Stands for any number of threads. It runs each step's parts one after another, and times them.
class PartRecorder final : public Threads {
 public:
  using Step = std::pair<double, std::vector<double>>;  // when it began on the steady clock, and each part's seconds

  explicit PartRecorder(int count) : count_(count) {
    check(count >= 1, "got ", count, " threads, expected at least 1");
  }

  int count() const override { return count_; }
  std::vector<Step> steps() const {
    const std::scoped_lock lock(mutex_);
    return steps_;
  }

 private:
  static double now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  void dispatch(int parts, Task task, const void* context) const override {
    Step step{now(), std::vector<double>(parts)};
    double start = step.first;
    for (int part = 0; part < parts; ++part) {
      task(context, part);
      start += step.second[part] = now() - start;
    }
    const std::scoped_lock lock(mutex_);
    steps_.push_back(std::move(step));
  }

  int count_;
  mutable std::mutex mutex_;
  mutable std::vector<Step> steps_;
};

std::weak_ptr<const PartRecorder> recorder;

}  // namespace

std::shared_ptr<const Threads> recording_threads() { return recorder.lock(); }

void Profiler::attach(RunOptions& options) {
  options.profile = &steps;
  if (mark.is_none()) return;
  options.mark_step = [this](const StepProfile& step) {
    const nb::gil_scoped_acquire gil;
    return enter(mark(step.description, step.graph_nodes));
  };
}

void bind_profiles(nb::module_& module) {
  nb::class_<BufferProfile>(module, "BufferProfile")
      .def_ro("id", &BufferProfile::id)
      .def_ro("bytes", &BufferProfile::bytes)
      .def_ro("dtype", &BufferProfile::dtype)
      .def_prop_ro("sizes", [](const BufferProfile& buffer) { return buffer.layout.sizes; })
      .def_prop_ro("strides", [](const BufferProfile& buffer) { return buffer.layout.strides; })
      .def_ro("input", &BufferProfile::input)
      .def_ro("output", &BufferProfile::output);
  nb::class_<StepProfile>(module, "StepProfile")
      .def_ro("description", &StepProfile::description)
      .def_ro("start", &StepProfile::start)
      .def_ro("seconds", &StepProfile::seconds)
      .def_ro("flops", &StepProfile::flops)
      .def_ro("bytes", &StepProfile::bytes)
      .def_ro("graph_nodes", &StepProfile::graph_nodes)
      .def_ro("reads", &StepProfile::reads)
      .def_ro("writes", &StepProfile::writes)
      .def_ro("live_bytes", &StepProfile::live_bytes)
      .def_ro("layout_copies", &StepProfile::layout_copies);
  using Held = std::shared_ptr<const PartRecorder>;
  struct PartRecord {
    Held threads;
  };
  nb::class_<PartRecord>(module, "PartRecord").def("steps", [](const PartRecord& record) {
    return record.threads->steps();
  });
  module.def("record_parts", [](int threads) {
    const Held made = std::make_shared<const PartRecorder>(threads);
    recorder = made;
    return PartRecord{made};
  });
  nb::class_<Profiler>(module, "Profiler")
      .def(nb::init<nb::object>(), nb::arg("mark").none() = nb::none())
      .def_ro("steps", &Profiler::steps);
}

}  // namespace weft::python
