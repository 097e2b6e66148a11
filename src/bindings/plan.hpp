#pragma once

#include <nanobind/nanobind.h>

namespace stepscope::bindings {

void bind_plan(nanobind::module_& module);

}  // namespace stepscope::bindings
