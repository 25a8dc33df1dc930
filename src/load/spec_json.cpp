#include "load/spec_json.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/errors.hpp"
#include "load/spec_format_1.hpp"

namespace shardwise {
namespace {

using Json = nlohmann::json;

// In the order of the enumerators. Stored files hold these names.
constexpr auto names_of(NormKind) { return std::array{"layer", "rms"}; }
constexpr auto names_of(NormPlacement) { return std::array{"before", "before_kept", "after"}; }
constexpr auto names_of(RotaryLayout) { return std::array{"halves", "interleaved"}; }
constexpr auto names_of(RotaryScaling) { return std::array{"fixed", "dynamic", "switched"}; }
constexpr auto names_of(RouterScore) { return std::array{"softmax", "sigmoid", "sqrt_softplus"}; }
constexpr auto names_of(KeyPooling) { return std::array{"mean", "gated", "overlapping"}; }
constexpr auto names_of(StreamMixing) { return std::array{"gated", "sinkhorn"}; }
constexpr auto names_of(ScanRule) { return std::array{"gated_delta", "mamba2"}; }
constexpr auto names_of(WeightFormat) {
  return std::array{"dense", "int8", "int4", "fp8", "affine_int8", "affine_int4", "nvfp4", "mxfp4"};
}
constexpr auto names_of(Activation) {
  return std::array{"none", "relu", "relu_squared", "gelu", "gelu_tanh", "quick_gelu", "silu"};
}

template <class T>
Json written(const T& value) {
  if constexpr (std::is_enum_v<T>) {
    return names_of(value).at(static_cast<size_t>(value));
  } else if constexpr (std::is_arithmetic_v<T>) {
    return value;
  } else if constexpr (HasFields<T>) {
    Json object;
    T::fields([&](const char* name, auto field) { object[name] = written(value.*field); });
    return object;
  } else if constexpr (std::is_same_v<T, BlockSpec>) {
    return std::visit([](const auto& block) { return Json::object({{block.kKind, written(block)}}); }, value);
  } else if constexpr (requires { typename T::mapped_type; }) {
    Json object = Json::object();
    for (const auto& [name, entry] : value) object[name] = written(entry);
    return object;
  } else {
    Json list = Json::array();
    for (const auto& entry : value) list.push_back(written(entry));
    return list;
  }
}

template <class T>
void read(const Json& json, T& value);

template <class... Kinds>
void read_block(const Json& json, std::variant<Kinds...>& block) {
  const bool is_known =
      json.size() == 1 &&
      ((json.contains(Kinds::kKind) && (read(json[Kinds::kKind], block.template emplace<Kinds>()), true)) || ...);
  if (!is_known) fail(ErrorKind::Checkpoint, "the block ", json.dump().substr(0, 40), " is of an unknown kind");
}

template <class T>
void read(const Json& json, T& value) {
  if constexpr (std::is_enum_v<T>) {
    const auto names = names_of(value);
    const auto found = std::ranges::find(names, json.get<std::string>());
    if (found == names.end()) fail(ErrorKind::Checkpoint, "the value ", json.dump(), " is unknown");
    value = static_cast<T>(found - names.begin());
  } else if constexpr (std::is_same_v<T, int>) {
    value = static_cast<int>(integer_from_json(json, 0, INT32_MAX));
  } else if constexpr (std::is_same_v<T, int64_t>) {
    value = integer_from_json(json, 0, INT64_MAX);
  } else if constexpr (std::is_same_v<T, float>) {
    if (!(std::abs(json.get<double>()) <= __FLT_MAX__)) fail(ErrorKind::Checkpoint, json.dump(), " is out of range");
    value = json.get<float>();
  } else if constexpr (std::is_same_v<T, bool>) {
    value = json.get<bool>();
  } else if constexpr (HasFields<T>) {
    for (const auto& entry : json.get_ref<const Json::object_t&>()) {
      bool is_known = false;
      T::fields([&](const char* name, auto field) {
        if (entry.first != name) return;
        read(entry.second, value.*field);
        is_known = true;
      });
      if (!is_known) fail(ErrorKind::Checkpoint, "the spec's field ", entry.first, " is unknown");
    }
  } else if constexpr (std::is_same_v<T, BlockSpec>) {
    read_block(json, value);
  } else if constexpr (requires { typename T::mapped_type; }) {
    for (const auto& [name, entry] : json.get_ref<const Json::object_t&>()) read(entry, value[name]);
  } else {
    for (const Json& entry : json.get_ref<const Json::array_t&>()) read(entry, value.emplace_back());
  }
}

/// The innermost values that differ, in words.
// NOLINTNEXTLINE(misc-no-recursion)
std::optional<std::string> difference(const Json& one, const Json& other, const std::string& path) {
  const auto found = [&](const auto& mine, const auto& theirs) {
    return str_cat(path, " (", mine, " against ", theirs, ")");
  };
  if (!one.is_structured()) {
    const bool close = one.is_number_float() && std::abs(one.get<double>() / other.get<double>() - 1) < 1e-5;
    return close || one == other ? std::nullopt : std::optional(found(one.dump(), other.dump()));
  }
  if (one.size() != other.size()) return found(str_cat(one.size(), " entries"), other.size());
  for (auto mine = one.begin(), theirs = other.begin(); mine != one.end(); ++mine, ++theirs) {
    if (*mine == *theirs) continue;
    if (one.is_object() && mine.key() != theirs.key()) return found(mine.key(), theirs.key());
    const std::string inner = one.is_object() ? (path.empty() ? "" : path + ".") + mine.key() : path;
    if (auto within = difference(*mine, *theirs, inner)) return within;
  }
  return std::nullopt;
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

void require_modest_blocks(size_t bytes) {
  constexpr size_t kMaxBytes = 64 << 20;
  if (bytes > kMaxBytes) fail(ErrorKind::Checkpoint, "its blocks would take more than ", format_bytes(kMaxBytes));
}

// Most layers are alike, so each distinct block is written once, and layers give their places in that list.
Json spec_to_json(const ModelSpec& spec) {
  Json json = written(spec);
  Json blocks = Json::array();
  std::map<std::string, size_t> places;
  for (Json& layer : json["layers"]) {
    for (Json& block : layer) {
      const auto [place, is_new] = places.try_emplace(block.dump(), blocks.size());
      if (is_new) blocks.push_back(block);
      block = place->second;
    }
  }
  json["blocks"] = std::move(blocks);
  return json;
}

ModelSpec spec_from_json(const Json& stored, int version) {
  Json json = version == 1 ? upgrade_spec_of_format_1(stored) : stored;
  const Json::array_t blocks = json.at("blocks").get_ref<const Json::array_t&>();
  json.erase("blocks");
  size_t bytes = 0;
  for (Json& layer : json.at("layers").get_ref<Json::array_t&>()) {
    for (Json& block : layer.get_ref<Json::array_t&>()) {
      block = blocks[integer_from_json(block, 0, std::ssize(blocks) - 1)];
      require_modest_blocks(bytes += block.dump().size());
    }
  }
  ModelSpec spec;
  read(json, spec);
  spec.validate();
  return spec;
}

std::string spec_to_text(const ModelSpec& spec) { return spec_to_json(spec).dump(); }

std::optional<std::string> first_difference(ModelSpec one, ModelSpec other) {
  one.quantize(WeightFormat::Dense);
  other.quantize(WeightFormat::Dense);
  return difference(written(one), written(other), "");
}

}  // namespace shardwise
