#pragma once

#include <nanobind/nanobind.h>

namespace weft::python {

void bind_stored_model(nanobind::module_& module);

}  // namespace weft::python
