#include "load/folder_update.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdio>
#include <random>

#include "core/errors.hpp"

namespace shardwise {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStaging = ".saving-";
constexpr std::string_view kDiscarded = ".discarded-";
constexpr const char* kCopies = ".copies";  // Inside the staging folder.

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

void write_text(const fs::path& path, std::string_view text) {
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
  in_folder(folder_, [&] {
    fs::create_directories(folder_);
    lock();
    if (is_there(folder_ / kManifestName)) {
      try {
        current_ = Manifest::read(folder_ / kManifestName);
      } catch (const Error& error) {
        fail(ErrorKind::Storage,
             "saving would overwrite a manifest that cannot be read, so choose another folder or "
             "empty this one (",
             error.what(), ")");
      }
      publish_companions(*current_);
    }
    refuse_foreign_files();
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

void FolderUpdate::refuse_foreign_files() const {
  for (const auto& [name, content] : companions_) {
    const bool is_ours = current_ && std::ranges::count(current_->companions, name) > 0;
    if (!is_ours && is_there(folder_ / name)) {
      fail(ErrorKind::Storage, "saving would overwrite ", (folder_ / name).string(),
           ", which shardwise did not write; choose another folder, or move that file");
    }
  }
}

void FolderUpdate::commit(Manifest manifest) {
  const fs::path staging = staging_folder(folder_, id_);
  in_folder(folder_, [&] {
    // The copies are made now, so that nothing after the commit needs space.
    fs::create_directory(staging / kCopies);
    for (const auto& [name, content] : companions_) {
      write_text(staging / name, content);
      write_text(staging / kCopies / name, content);
      manifest.companions.push_back(name);
    }
    for (const std::string& name : current_ ? current_->companions : std::vector<std::string>{}) {
      if (!companions_.contains(name)) manifest.replaced.push_back(name);
    }
    write_text(staging / kManifestName, manifest.text());
    refuse_foreign_files();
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

void FolderUpdate::flush_folder() const {
  if (fsync(lock_.get()) != 0 && errno != EINVAL) {
    throw fs::filesystem_error("fsync", folder_, std::error_code(errno, std::generic_category()));
  }
}

}  // namespace shardwise
