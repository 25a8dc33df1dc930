#include "load/spec_json.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/errors.hpp"

namespace shardwise {
namespace {

using Json = nlohmann::json;

// In the order of the enumerators. Stored files hold these names.
constexpr auto names_of(NormKind) { return std::array{"layer", "rms"}; }
constexpr auto names_of(NormPlacement) { return std::array{"before", "before_kept", "after"}; }
constexpr auto names_of(BlockLayout) { return std::array{"sequential", "parallel", "parallel_shared_norm"}; }
constexpr auto names_of(RotaryLayout) { return std::array{"halves", "interleaved"}; }
constexpr auto names_of(RotaryScaling) { return std::array{"fixed", "dynamic", "switched"}; }
constexpr auto names_of(WeightFormat) { return std::array{"none", "int8", "int4"}; }
constexpr auto names_of(Activation) {
  return std::array{"none", "relu", "relu_squared", "gelu", "gelu_tanh", "quick_gelu", "silu"};
}

template <class Spec, class Visitor>
void for_each_field(Spec& spec, Visitor visit) {
  visit("vocabulary", spec.vocabulary);
  visit("context", spec.context);
  visit("hidden", spec.hidden);
  visit("embedding", spec.embedding);
  visit("heads", spec.heads);
  visit("kv_heads", spec.kv_heads);
  visit("head_dim", spec.head_dim);
  visit("mlp", spec.mlp);
  visit("layers", spec.layers);
  visit("block", spec.block);
  visit("activation", spec.activation);
  visit("gated_mlp", spec.gated_mlp);
  visit("norm", spec.norm);
  visit("norm_placement", spec.norm_placement);
  visit("norm_epsilon", spec.norm_epsilon);
  visit("norm_weight", spec.norm_weight);
  visit("norm_bias", spec.norm_bias);
  visit("embedding_norm", spec.embedding_norm);
  visit("final_norm", spec.final_norm);
  visit("qkv_bias", spec.qkv_bias);
  visit("attention_out_bias", spec.attention_out_bias);
  visit("mlp_bias", spec.mlp_bias);
  visit("head_bias", spec.head_bias);
  visit("tied_head", spec.tied_head);
  visit("learned_positions", spec.learned_positions);
  visit("alibi_slopes", spec.alibi_slopes);
  visit("rotary_frequencies", spec.rotary_frequencies);
  visit("rotary_layout", spec.rotary_layout);
}

/// These are left out where they have their defaults.
template <class Spec, class Visitor>
void for_each_optional_field(Spec& spec, Visitor visit) {
  visit("causal", spec.causal);
  visit("norm_offset", spec.norm_offset);
  visit("head_norms", spec.head_norms);
  visit("output_norms", spec.output_norms);
  visit("embedding_scale", spec.embedding_scale);
  visit("qkv_limit", spec.qkv_limit);
  visit("score_cap", spec.score_cap);
  visit("logit_cap", spec.logit_cap);
  visit("experts", spec.experts);
  visit("chosen_experts", spec.top_k_experts);
  visit("expert_mlp", spec.expert_mlp);
  visit("normalizes_choices", spec.normalizes_choices);
  visit("token_types", spec.token_types);
  visit("brain_alibi", spec.bfloat16_alibi);
  visit("rotary_gain", spec.rotary_gain);
  visit("rotary_scaling", spec.rotary_scaling);
  visit("rotary_threshold", spec.rotary_threshold);
  visit("rotary_factor", spec.rotary_factor);
  visit("long_rotary_frequencies", spec.long_rotary_frequencies);
  visit("local_rotary_frequencies", spec.local_rotary_frequencies);
  visit("quantization", spec.quantization);
}

template <class T>
Json written(const T& value) {
  if constexpr (std::is_enum_v<T>) {
    return names_of(value).at(static_cast<size_t>(value));
  } else if constexpr (std::is_same_v<T, LayerSpec>) {
    Json layer{{"attention_scale", value.attention_scale}, {"window", value.window}};
    if (value.has_experts) layer["has_experts"] = true;
    return layer;
  } else if constexpr (std::is_arithmetic_v<T>) {
    return value;
  } else {
    Json list = Json::array();
    for (const auto& entry : value) list.push_back(written(entry));
    return list;
  }
}

template <class T>
void read(const Json& json, T& value) {
  if constexpr (std::is_enum_v<T>) {
    const auto names = names_of(value);
    const auto found = std::ranges::find(names, json.get<std::string>());
    if (found == names.end()) fail(ErrorKind::Checkpoint, "the value ", json.dump(), " is unknown");
    value = static_cast<T>(found - names.begin());
  } else if constexpr (std::is_same_v<T, LayerSpec>) {
    read(json.at("attention_scale"), value.attention_scale);
    read(json.at("window"), value.window);
    value.has_experts = json.value("has_experts", false);
  } else if constexpr (std::is_same_v<T, int>) {
    value = static_cast<int>(integer_from_json(json, 0, INT32_MAX));
  } else if constexpr (std::is_same_v<T, float>) {
    if (!(std::abs(json.get<double>()) <= __FLT_MAX__)) fail(ErrorKind::Checkpoint, json.dump(), " is out of range");
    value = json.get<float>();
  } else if constexpr (std::is_same_v<T, bool>) {
    value = json.get<bool>();
  } else {
    for (const Json& entry : json.get_ref<const Json::array_t&>()) read(entry, value.emplace_back());
  }
}

/// The innermost values that differ, in words.
std::optional<std::string> difference(const Json& one, const Json& other) {  // NOLINT(misc-no-recursion)
  if (!one.is_structured()) {
    const bool close = one.is_number_float() && std::abs(one.get<double>() / other.get<double>() - 1) < 1e-5;
    return close || one == other ? std::nullopt : std::optional(str_cat(one.dump(), " against ", other.dump()));
  }
  if (one.size() != other.size()) return str_cat(one.size(), " entries against ", other.size());
  for (auto mine = one.begin(), theirs = other.begin(); mine != one.end(); ++mine, ++theirs) {
    if (auto found = difference(*mine, *theirs)) return found;
  }
  return std::nullopt;
}

Json optional_fields(const ModelSpec& spec) {
  Json json;
  for_each_optional_field(spec, [&](const char* name, const auto& value) { json[name] = written(value); });
  return json;
}

}  // namespace

Json parse_json(std::string_view text) {
  constexpr int kMaxDepth = 16;
  // The library's parser does not recurse, but its copies, comparisons and printing do.
  int depth = 0;
  bool quoted = false;
  for (size_t index = 0; index < text.size(); ++index) {
    const char letter = text[index];
    if (quoted && letter == '\\') ++index;
    if (letter == '"') quoted = !quoted;
    if (!quoted) depth += (letter == '[' || letter == '{') - (letter == ']' || letter == '}');
    if (depth > kMaxDepth) fail(ErrorKind::Checkpoint, "it is nested too deeply");
  }
  return Json::parse(text);
}

Json slices_to_json(const std::map<std::string, Slice>& slices) {
  Json json = Json::object();
  for (const auto& [name, slice] : slices) {
    json[name] = {{"outputs", {slice.outputs.begin, slice.outputs.end}},
                  {"inputs", {slice.inputs.begin, slice.inputs.end}}};
  }
  return json;
}

int64_t integer_from_json(const Json& json, int64_t least, int64_t most) {
  if (!json.is_number_integer() || json.get<double>() > 0x1p62 || json < least || json > most) {
    const std::string shown = json.is_structured() ? json.type_name() : json.dump().substr(0, 40);
    fail(ErrorKind::Checkpoint, "it has ", shown, " in place of a whole number from ", least, " to ", most);
  }
  return json.get<int64_t>();
}

Json spec_to_json(const ModelSpec& spec) {
  Json json;
  for_each_field(spec, [&](const char* name, const auto& value) { json[name] = written(value); });
  const Json defaults = optional_fields({});
  for_each_optional_field(spec, [&](const char* name, const auto& value) {
    if (written(value) != defaults.at(name)) json[name] = written(value);
  });
  return json;
}

ModelSpec spec_from_json(const Json& json) {
  ModelSpec spec;
  for_each_field(spec, [&](const char* name, auto& value) { read(json.at(name), value); });
  for_each_optional_field(spec, [&](const char* name, auto& value) {
    if (json.contains(name)) read(json[name], value);
  });
  spec.validate();
  Json known = spec_to_json(spec);
  known.update(optional_fields(spec));
  for (const auto& field : json.items()) {
    if (!known.contains(field.key())) fail(ErrorKind::Checkpoint, "the spec's field ", field.key(), " is unknown");
  }
  return spec;
}

std::string spec_to_text(const ModelSpec& spec) { return spec_to_json(spec).dump(); }

std::optional<std::string> first_difference(const ModelSpec& one, const ModelSpec& other) {
  Json theirs = spec_to_json(other);
  theirs.update(optional_fields(other));
  theirs["quantization"] = written(one.quantization);
  std::optional<std::string> first;
  const auto compare = [&](const char* name, const auto& value) {
    const auto found = difference(written(value), theirs.at(name));
    if (found && !first) first = str_cat(name, " (", *found, ")");
  };
  for_each_field(one, compare);
  for_each_optional_field(one, compare);
  return first;
}

}  // namespace shardwise
