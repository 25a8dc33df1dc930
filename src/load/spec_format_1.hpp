#pragma once

#include <nlohmann/json_fwd.hpp>

namespace shardwise {

/// Rewrites the spec of a folder of version 1, in which all layers had one shape, as version 2 stores it. Tensors have
/// the same names and bytes in both.
nlohmann::json upgrade_spec_of_format_1(const nlohmann::json& old);

}  // namespace shardwise
