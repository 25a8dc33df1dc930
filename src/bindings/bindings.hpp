#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace shardwise::bindings {

namespace nb = nanobind;

void bind_model(nb::module_& module);
void bind_requests(nb::module_& module);
void bind_engine(nb::module_& module);

}  // namespace shardwise::bindings
