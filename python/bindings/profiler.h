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

void bind_profiles(nanobind::module_& module);

}  // namespace weft::python
