#pragma once

#include <nanobind/nanobind.h>

namespace weft::python {

// Adds Role and save_model.
void bind_serialize(nanobind::module_& module);

}  // namespace weft::python
