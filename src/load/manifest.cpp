#include "load/manifest.hpp"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "core/errors.hpp"
#include "load/source.hpp"
#include "load/spec_json.hpp"

namespace shardwise {
namespace {

using Json = nlohmann::json;

template <class... Parts>
void require_stored(bool holds, const Parts&... problem) {
  if (!holds) fail(ErrorKind::Checkpoint, problem...);
}

const Json::array_t& list(const Json& json) { return json.get_ref<const Json::array_t&>(); }

Range read_range(const Json& json) {
  require_stored(list(json).size() == 2, "a range does not have two ends");
  const int64_t begin = integer_from_json(json[0], 0, INT32_MAX - 1);
  return {static_cast<int>(begin), static_cast<int>(integer_from_json(json[1], begin + 1, INT32_MAX))};
}

DType read_dtype(const Json& json) {
  const std::optional<DType> dtype = dtype_named(json.get<std::string>());
  require_stored(dtype.has_value(), "the dtype ", json.dump(), " is unknown");
  return *dtype;
}

bool is_file_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." && name.find_first_of({"/\0", 2}) == std::string::npos;
}

/// Hands out the names of files, each once, and only of files that lie in the folder.
class Names {
 public:
  std::string take(const Json& json, bool (*is_allowed)(std::string_view)) {
    const auto name = json.get<std::string>();
    require_stored(is_allowed(name), "the path ", json.dump(), " is not that of a file in the folder");
    require_stored(taken_.insert(name).second, name, " is listed twice");
    return name;
  }

 private:
  std::set<std::string> taken_{kManifestName};
};

RankFile read_rank(const Json& json, Names& names) {
  RankFile file{.path = names.take(json.at("path"), is_file_name),
                .bytes = static_cast<uint64_t>(integer_from_json(json.at("bytes"), 0, int64_t{1} << 60)),
                .header_checksum = static_cast<uint32_t>(integer_from_json(json.at("header_crc32c"), 0, UINT32_MAX))};
  for (const auto& [name, slice] : json.at("slices").get_ref<const Json::object_t&>()) {
    file.slices[name] = {read_range(slice.at("outputs")), read_range(slice.at("inputs"))};
  }
  return file;
}

Manifest read_fields(const Json& json, int version) {
  Manifest manifest{.id = json.at("id").get<std::string>(),
                    .version = version,
                    .spec = spec_from_json(json.at("spec"), version),
                    .dtype = read_dtype(json.at("dtype"))};
  require_stored(manifest.id.size() == 16 && manifest.id.find_first_not_of("0123456789abcdef") == std::string::npos,
                 "its id is not 16 hexadecimal digits");
  Names names;
  for (const Json& rank : list(json.at("ranks"))) manifest.ranks.push_back(read_rank(rank, names));
  for (const Json& name : list(json.at("companions")))
    manifest.companions.push_back(names.take(name, is_companion_name));
  for (const Json& name : list(json.at("replaced"))) manifest.replaced.push_back(names.take(name, is_companion_name));
  if (json.contains("companion_crc32c")) {
    auto& checksums = manifest.companion_checksums.emplace();
    for (const auto& [name, sum] : json.at("companion_crc32c").get_ref<const Json::object_t&>())
      checksums[name] = static_cast<uint32_t>(integer_from_json(sum, 0, UINT32_MAX));
  }
  require_stored(!manifest.ranks.empty(), "it lists no rank");
  return manifest;
}

}  // namespace

bool is_companion_name(std::string_view name) {
  if (const std::string subfolder = str_cat(kTemplatesFolder, "/"); name.starts_with(subfolder))
    name.remove_prefix(subfolder.size());
  return is_file_name(name);
}

std::string Manifest::text() const {
  nlohmann::ordered_json json{{"format", "shardwise"},     {"version", kFormatVersion}, {"id", id},
                              {"dtype", name_of(dtype)},   {"companions", companions},  {"replaced", replaced},
                              {"spec", spec_to_json(spec)}};
  if (companion_checksums) json["companion_crc32c"] = *companion_checksums;
  for (const RankFile& file : ranks) {
    json["ranks"].push_back({{"path", file.path},
                             {"bytes", file.bytes},
                             {"header_crc32c", file.header_checksum},
                             {"slices", slices_to_json(file.slices)}});
  }
  return json.dump(1) + "\n";
}

Manifest Manifest::parse(std::string_view text, const std::string& path) {
  const char* advice = "restore the file, or save the model again";
  try {
    const Json json = parse_json(text);
    require_stored(json.is_object() && json.value("format", "") == "shardwise", "it is no manifest of shardwise");
    const auto version = static_cast<int>(integer_from_json(json.at("version"), 1, INT32_MAX));
    if (version > kFormatVersion) {
      advice = "update shardwise";
      fail(ErrorKind::Checkpoint, "its format has version ", version, ", and this shardwise reads up to ",
           kFormatVersion);
    }
    return read_fields(json, version);
  } catch (const std::exception& error) {
    fail(ErrorKind::Checkpoint, "cannot use ", path, ": ", error.what(), "; ", advice);
  }
}

Manifest Manifest::read(const std::string& path) {
  constexpr size_t kMaxBytes = 256 << 20;
  const auto file = open_file(path);
  require_stored(file->size() <= kMaxBytes, path, " has ", format_bytes(file->size()),
                 ", too many for a manifest; restore it");
  return parse(file->read_text(0, file->size()), path);
}

}  // namespace shardwise
