#include "load/folder_update.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdio>
#include <random>

#include "core/checksum.hpp"
#include "core/errors.hpp"
#include "load/source.hpp"

namespace shardwise {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStaging = ".saving-";
constexpr std::string_view kDiscarded = ".discarded-";
constexpr const char* kCopies = ".copies";  // Inside the staging folder.
constexpr std::string_view kKept = "replaced-";

bool is_scratch_folder(const std::string& name) {
  return std::ranges::any_of(std::array{kStaging, kDiscarded}, [&](std::string_view prefix) {
    return name.starts_with(prefix) && name.size() == prefix.size() + 16 &&
           name.find_first_not_of("0123456789abcdef", prefix.size()) == std::string::npos;
  });
}

bool is_rank_file(const std::string& name) {
  int rank = 0;
  int ranks = 0;
  char id[17] = {};
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the name is rebuilt and compared.
  return std::sscanf(name.c_str(), "rank-%5d-of-%5d-%16[0-9a-f]", &rank, &ranks, id) == 3 && id[15] != '\0' &&
         name == rank_file_name(rank, ranks, id);
}

bool is_there(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

std::optional<std::string> content_of(const fs::path& path) {
  if (!fs::is_regular_file(path)) return std::nullopt;
  const auto file = open_file(path);
  return file->read_text(0, file->size());
}

bool is_newer_than_manifest(const fs::path& folder, const std::string& name) {
  return fs::exists(folder / name) && fs::last_write_time(folder / name) > fs::last_write_time(folder / kManifestName);
}

[[noreturn]] void refuse_edited(const fs::path& path) {
  fail(ErrorKind::Storage, "saving would replace ", path.string(),
       ", which was edited after shardwise wrote it; choose another folder, or move that file");
}

/// Returns once the names in a folder are on the disk.
void flush_names(const Descriptor& descriptor, const fs::path& folder) {
  if (fsync(descriptor.get()) != 0 && errno != EINVAL) {
    throw fs::filesystem_error("fsync", folder, std::error_code(errno, std::generic_category()));
  }
}

void write_text(const fs::path& path, std::string_view text) {
  fs::create_directories(path.parent_path());
  NewFile file(path);
  file.write(0, std::as_bytes(std::span(text)));
  file.flush();
}

/// Runs `action`, and gives the errors of std::filesystem our kind.
template <class Action>
void in_folder(const fs::path& folder, Action action) {
  try {
    action();
  } catch (const fs::filesystem_error& error) {
    fail(ErrorKind::Storage, "cannot save to ", folder.string(), ": ", error.code().message(), " (",
         error.path1().string(), "); free some space, or choose another folder");
  }
}

}  // namespace

std::string random_id() {
  std::random_device source;
  char digits[17];
  std::snprintf(digits, sizeof(digits), "%08" PRIx32 "%08" PRIx32, uint32_t{source()}, uint32_t{source()});
  return digits;
}

std::string rank_file_name(int rank, int ranks, const std::string& id) {
  return str_cat("rank-", rank, "-of-", ranks, "-", id, ".safetensors");
}

fs::path staging_folder(const fs::path& folder, const std::string& id) { return folder / str_cat(kStaging, id); }

fs::path companions_folder(const fs::path& folder, const Manifest& manifest) {
  std::error_code ignored;
  return fs::is_directory(staging_folder(folder, manifest.id), ignored) ? staging_folder(folder, manifest.id) : folder;
}

FolderUpdate::FolderUpdate(fs::path folder, Companions companions, std::string id)
    : folder_(std::move(folder)), companions_(std::move(companions)), id_(std::move(id)) {
  for (const auto& [name, content] : companions_) {
    if (!is_companion_name(name)) fail(ErrorKind::Storage, "cannot save a file called ", name, "; rename it");
  }
  in_folder(folder_, [&] {
    fs::create_directories(folder_);
    lock();
    if (is_there(folder_ / kAdapterConfigName)) {
      fail(ErrorKind::Storage, folder_.string(), " has an ", kAdapterConfigName,
           ", whose adapter would be merged into the saved weights whenever they load; choose another folder");
    }
    if (fs::is_symlink(folder_ / kTemplatesFolder)) {
      fail(ErrorKind::Storage, (folder_ / kTemplatesFolder).string(),
           " is a link, through which saving would change another folder; choose another folder, or move the link");
    }
    if (is_there(folder_ / kManifestName)) {
      try {
        current_ = Manifest::read(folder_ / kManifestName);
      } catch (const Error& error) {
        fail(ErrorKind::Storage,
             "saving would overwrite a manifest that cannot be read, so choose another folder or "
             "empty this one (",
             error.what(), ")");
      }
      finish_killed_update(*current_);
    }
    refuse_losses();
    remove_leftovers();
    fs::create_directory(staging_folder(folder_, id_));
  });
}

FolderUpdate::~FolderUpdate() {
  try {
    remove_leftovers();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next update tries again.
  }
}

// Some network file systems have no locks. Saves there are still atomic, one at a time.
void FolderUpdate::lock() {
  lock_ = Descriptor(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock_) fail(ErrorKind::Storage, "cannot open ", folder_.string(), ": ", last_error(), "; choose another folder");
  if (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail(ErrorKind::Storage, "another process is saving to ", folder_.string(),
         "; wait for it, or choose another folder");
  }
}

FolderUpdate::Author FolderUpdate::author_of(const std::string& name) const {
  if (!is_there(folder_ / name)) return Author::Nobody;
  if (!current_ || std::ranges::count(current_->companions, name) == 0) return Author::Stranger;
  const std::optional<std::string> content = content_of(folder_ / name);
  if (!content) return Author::Editor;
  const auto& checksums = current_->companion_checksums;
  if (!checksums) return is_newer_than_manifest(folder_, name) ? Author::Editor : Author::ProbablySave;
  return checksums->contains(name) && checksums->at(name) == checksum(*content) ? Author::Save : Author::Editor;
}

std::vector<std::string> FolderUpdate::removed_companions() const {
  std::vector<std::string> names = current_ ? current_->companions : std::vector<std::string>{};
  std::erase_if(names, [&](const std::string& name) { return companions_.contains(name); });
  return names;
}

// Saving a model back into its own folder writes the user's edits again, and so loses none.
std::vector<std::string> FolderUpdate::lost_files() const {
  std::vector<std::string> names = removed_companions();
  for (const auto& [name, content] : companions_) {
    if (!current_ || content_of(folder_ / name) != content) names.push_back(name);
  }
  return names;
}

void FolderUpdate::refuse_losses() const {
  for (const std::string& name : lost_files()) {
    const Author author = author_of(name);
    if (author == Author::Editor) refuse_edited(folder_ / name);
    if (author == Author::Stranger) {
      fail(ErrorKind::Storage, "saving would overwrite ", (folder_ / name).string(),
           ", which shardwise did not write; choose another folder, or move that file");
    }
  }
}

void FolderUpdate::finish_killed_update(const Manifest& manifest) const {
  const fs::path staging = staging_folder(folder_, manifest.id);
  if (!is_there(staging)) return;
  std::vector<std::string> waiting = manifest.replaced;
  for (const std::string& name : manifest.companions) {
    if (is_there(staging / kCopies / name)) waiting.push_back(name);
  }
  for (const std::string& name : waiting) {
    if (is_newer_than_manifest(folder_, name)) refuse_edited(folder_ / name);
  }
  publish_companions(manifest);
}

// Copying a folder can reset its times, so without a checksum an edit may not show.
void FolderUpdate::keep_doubtful_files() const {
  for (const std::string& name : lost_files()) {
    if (author_of(name) != Author::ProbablySave) continue;
    write_text(folder_ / str_cat(kKept, id_) / name, content_of(folder_ / name).value_or(""));
  }
}

void FolderUpdate::commit(Manifest manifest) {
  const fs::path staging = staging_folder(folder_, id_);
  in_folder(folder_, [&] {
    // The copies are made now, so that nothing after the commit needs space.
    auto& checksums = manifest.companion_checksums.emplace();
    for (const auto& [name, content] : companions_) {
      write_text(staging / name, content);
      write_text(staging / kCopies / name, content);
      fs::create_directories((folder_ / name).parent_path());
      manifest.companions.push_back(name);
      const Author author = author_of(name);
      if (author != Author::Editor && author != Author::Stranger) checksums[name] = checksum(content);
    }
    manifest.replaced = removed_companions();
    write_text(staging / kManifestName, manifest.text());
    refuse_losses();
    keep_doubtful_files();
    for (const RankFile& file : manifest.ranks) fs::rename(staging / file.path, folder_ / file.path);
    flush_folder();
    fs::rename(staging / kManifestName, folder_ / kManifestName);
    current_ = manifest;
    flush_folder();
    publish_companions(manifest);
  });
}

void FolderUpdate::publish_companions(const Manifest& manifest) const {
  const fs::path staging = staging_folder(folder_, manifest.id);
  if (!is_there(staging)) return;
  for (const std::string& name : manifest.replaced) fs::remove(folder_ / name);
  for (const std::string& name : manifest.companions) {
    if (is_there(staging / kCopies / name)) fs::rename(staging / kCopies / name, folder_ / name);
  }
  const fs::path templates = folder_ / kTemplatesFolder;
  if (const Descriptor opened{open(templates.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)}) {
    flush_names(opened, templates);
    if (fs::is_empty(templates)) fs::remove(templates);
  }
  flush_folder();
  fs::rename(staging, folder_ / str_cat(kDiscarded, manifest.id));
}

void FolderUpdate::remove_leftovers() const {
  const auto in_use = [&](const std::string& name) {
    return current_ &&
           (name == str_cat(kStaging, current_->id) || std::ranges::count(current_->ranks, name, &RankFile::path) > 0);
  };
  std::vector<fs::path> leftovers;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    const std::string name = entry.path().filename();
    if ((is_scratch_folder(name) || is_rank_file(name)) && !in_use(name)) leftovers.push_back(entry.path());
  }
  for (const fs::path& path : leftovers) fs::remove_all(path);
}

void FolderUpdate::flush_folder() const { flush_names(lock_, folder_); }

}  // namespace shardwise
