#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "core/file.hpp"
#include "load/manifest.hpp"

namespace shardwise {

/// The small files that are saved beside the weights: their contents by name.
using Companions = std::map<std::string, std::string>;

/// Names a save.
std::string random_id();

std::string rank_file_name(int rank, int ranks, const std::string& id);

/// Where the files of a save are written first.
std::filesystem::path staging_folder(const std::filesystem::path& folder, const std::string& id);

/// Where a saved model's companions are to be read: in the folder, unless its save was killed at the very end.
std::filesystem::path companions_folder(const std::filesystem::path& folder, const Manifest& manifest);

/// Replaces the model in a folder, so that whatever happens the folder holds all of the old one or all of the new.
///
/// New files are staged, and rank files have names of their own, so renaming the manifest is the one step that
/// changes what loads. Companions have fixed names and are put in place after it; until all are, readers find
/// them in the staging folder. The next update completes or clears whatever a killed one has left.
class FolderUpdate {
 public:
  /// Makes and locks the folder. Throws if the update would overwrite a file that no save wrote.
  FolderUpdate(std::filesystem::path folder, Companions companions, std::string id);
  ~FolderUpdate();
  FolderUpdate(const FolderUpdate&) = delete;
  FolderUpdate& operator=(const FolderUpdate&) = delete;

  /// The manifest's rank files must be in the staging folder. Its lists of companions are filled in here.
  void commit(Manifest manifest);

 private:
  void lock();
  void refuse_foreign_files() const;
  void publish_companions(const Manifest& manifest) const;
  void remove_leftovers() const;
  void flush_folder() const;

  std::filesystem::path folder_;
  Companions companions_;
  std::string id_;
  Descriptor lock_;
  std::optional<Manifest> current_;
};

}  // namespace shardwise
