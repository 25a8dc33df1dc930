#pragma once

// The JSON that manifests and rank files have in common.

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "load/weight_layout.hpp"
#include "model/spec.hpp"

namespace shardwise {

/// A spec as docs/checkpoints.md describes it. Reading throws if a required field is missing, unknown or out of range.
nlohmann::json spec_to_json(const ModelSpec& spec);
ModelSpec spec_from_json(const nlohmann::json& json);

std::string spec_to_text(const ModelSpec& spec);

/// The first field in which two specs differ by more than rounding, as "name (one against other)". Their
/// quantisation may differ.
std::optional<std::string> first_difference(const ModelSpec& one, const ModelSpec& other);

nlohmann::json slices_to_json(const std::map<std::string, Slice>& slices);

/// Parses untrusted text, whose nesting it limits.
nlohmann::json parse_json(std::string_view text);

/// A whole number from `least` to `most`. The library's own conversion would truncate or wrap.
int64_t integer_from_json(const nlohmann::json& json, int64_t least, int64_t most);

}  // namespace shardwise
