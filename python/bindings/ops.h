// The ops' definitions and the rule of rematerialisation, for Python to ask.
#pragma once

#include <nanobind/nanobind.h>

namespace weft::python {

void bind_ops(nanobind::module_& module);

}  // namespace weft::python
