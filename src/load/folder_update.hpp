#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/file.hpp"
#include "load/manifest.hpp"

namespace shardwise {

/// The small files that are saved beside the weights: their contents by name.
using Companions = std::map<std::string, std::string>;

/// PEFT's description of an adapter, which is merged into the weights that lie beside it.
inline constexpr const char* kAdapterConfigName = "adapter_config.json";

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
  /// Makes and locks the folder. Throws if the update would overwrite or remove a file that no save wrote, or that
  /// was edited since.
  FolderUpdate(std::filesystem::path folder, Companions companions, std::string id);
  ~FolderUpdate();
  FolderUpdate(const FolderUpdate&) = delete;
  FolderUpdate& operator=(const FolderUpdate&) = delete;

  /// The manifest's rank files must be in the staging folder. Its lists of companions are filled in here.
  void commit(Manifest manifest);

 private:
  /// Whose work a file is that has a companion's name.
  enum class Author {
    Nobody,        // It is not there.
    Save,          // It has the checksum that the manifest gives.
    ProbablySave,  // The manifest has no checksums, and the file is no newer than the manifest.
    Editor,        // A save wrote it, and someone changed it.
    Stranger,      // No save wrote it.
  };

  void lock();
  Author author_of(const std::string& name) const;
  std::vector<std::string> removed_companions() const;
  std::vector<std::string> lost_files() const;
  void refuse_losses() const;
  void finish_killed_update(const Manifest& manifest) const;
  void keep_doubtful_files() const;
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
