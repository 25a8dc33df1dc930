#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "load/sharded_folder.hpp"

namespace shardwise::bindings {

namespace nb = nanobind;

/// Called with the tensors that are read next, the bytes done and the bytes in all.
using Observer = nb::typed<nb::callable, void(std::vector<std::string>, size_t, size_t)>;

inline std::string to_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

inline SaveRequest save_request(const std::filesystem::path& folder,
                                const std::map<std::string, nb::bytes>& companions) {
  SaveRequest request{folder};
  for (const auto& [name, content] : companions) request.companions[name] = to_string(content);
  return request;
}

void bind_model(nb::module_& module);
void bind_requests(nb::module_& module);
void bind_checkpoints(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_collectives(nb::module_& module);

}  // namespace shardwise::bindings
