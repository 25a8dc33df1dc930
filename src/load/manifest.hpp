#pragma once

// The index of a pre-sharded folder. docs/checkpoints.md describes the format.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.hpp"
#include "load/canonical.hpp"
#include "model/spec.hpp"

namespace shardwise {

inline constexpr const char* kManifestName = "shardwise.json";
inline constexpr int kFormatVersion = 2;
inline constexpr const char* kTemplatesFolder = "additional_chat_templates";  // The one subfolder with companions.

/// Whether it names a file that lies directly in the folder, or in its folder of chat templates.
bool is_companion_name(std::string_view name);

/// One rank's file.
struct RankFile {
  std::string path;  // Relative to the folder.
  uint64_t bytes = 0;
  uint32_t header_checksum = 0;
  std::map<std::string, Slice> slices;  // By canonical name. None is empty.
};

struct Manifest {
  std::string id;                // Of the save that wrote it: 16 hexadecimal digits.
  int version = kFormatVersion;  // That it was read from. Only the newest is written.
  ModelSpec spec;
  DType dtype = DType::Float32;
  std::vector<RankFile> ranks;
  std::vector<std::string> companions;  // The config, the tokenizer and the like.
  std::vector<std::string> replaced;    // Companions of the save before, which this one removes.

  /// Of each companion as it was saved, less those that are the user's own work. The first saves recorded none.
  std::optional<std::map<std::string, uint32_t>> companion_checksums;

  std::string text() const;

  /// Throws an error that names `path` if the text is no manifest that this version reads.
  static Manifest parse(std::string_view text, const std::string& path);
  static Manifest read(const std::string& path);
};

}  // namespace shardwise
