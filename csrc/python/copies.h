// The Python face of the copies. aiotensor/_base/_core.pyi documents it.
#pragma once

#include <nanobind/nanobind.h>

namespace aiotensor {

void bind_copies(nanobind::module_& module);

}  // namespace aiotensor
