#pragma once

// The JSON that manifests and rank files have in common.

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "load/canonical.hpp"
#include "model/spec.hpp"

namespace shardwise {

/// A spec as docs/checkpoints.md describes it. Reading throws if a field is unknown or out of range.
nlohmann::json spec_to_json(const ModelSpec& spec);
ModelSpec spec_from_json(const nlohmann::json& stored, int version);

/// Throws if the blocks of all layers, written out, take this many bytes. A small file could otherwise fill the memory.
void require_modest_blocks(size_t bytes);

std::string spec_to_text(const ModelSpec& spec);

/// The first field in which two specs differ by more than rounding, as "name (one against other)". Their
/// formats may differ.
std::optional<std::string> first_difference(ModelSpec one, ModelSpec other);

nlohmann::json slices_to_json(const std::map<std::string, Slice>& slices);

/// Parses untrusted text, whose nesting it limits.
nlohmann::json parse_json(std::string_view text);

/// A whole number from `least` to `most`. The library's own conversion would truncate or wrap.
int64_t integer_from_json(const nlohmann::json& json, int64_t least, int64_t most);

}  // namespace shardwise
