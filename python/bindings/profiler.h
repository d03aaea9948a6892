#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "runtime/engine.h"

namespace weft::python {

// Records the steps of the run that it is given to.
struct Profiler {
  nanobind::object mark;  // None, or gives the context manager that a step runs in
  std::vector<StepProfile> steps{};

  // It must outlive the run.
  void attach(RunOptions& options);
};

// Null unless Python holds a result of record_parts(). Runs then get these threads in place of PyTorch's. Needs the
// GIL.
std::shared_ptr<const Threads> recording_threads();

void bind_profiles(nanobind::module_& module);

}  // namespace weft::python
