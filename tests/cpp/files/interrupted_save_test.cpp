// Stops a save at each of its calls to the file system in turn. This program's own definitions of those calls
// take the place of the C library's.

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <cstdio>

#include "saved_model.hpp"

namespace {

enum class Fault { Death, FullDisk };

Fault fault = Fault::Death;
int calls_left = -1;  // Until the fault. Below zero there is none.

/// A disk stays full, and removing files still works.
bool is_refused(bool needs_space) {
  if (calls_left > 0) --calls_left;
  if (calls_left != 0) return false;
  if (fault == Fault::Death) _exit(1);
  errno = ENOSPC;
  return needs_space;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
extern "C" {
ssize_t pwrite(int file, const void* data, size_t bytes, off_t offset) {
  return is_refused(true) ? -1 : syscall(SYS_pwrite64, file, data, bytes, offset);
}
int fsync(int) { return is_refused(true) ? -1 : 0; }
int mkdir(const char* path, mode_t mode) noexcept {
  return is_refused(true) ? -1 : syscall(SYS_mkdirat, AT_FDCWD, path, mode);
}
int rename(const char* from, const char* to) noexcept {
  return is_refused(true) ? -1 : syscall(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0);
}
int unlinkat(int folder, const char* path, int flags) noexcept {
  return is_refused(false) ? -1 : syscall(SYS_unlinkat, folder, path, flags);
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace shardwise {
namespace {

namespace fs = std::filesystem;

struct Version {
  ModelSpec spec;
  Values values;
  Companions companions;
  int ranks;

  void save(const fs::path& folder) const { save_values({folder, companions}, spec, values, ranks); }

  bool is_in(const fs::path& folder) const {
    const ShardedFolder saved(folder);
    Companions found;
    for (const char* name : {"config.json", "old.txt", "additional_chat_templates/new.jinja"}) {
      const fs::path path = companions_folder(folder, saved.manifest) / name;
      if (fs::exists(path)) found[name] = read_file(path);
    }
    return read_values(saved) == values && found == companions;
  }
};

class InterruptedSave : public InFolder {
 protected:
  /// Whether the save ran to its end.
  bool save_with_fault(Fault kind, int call) const {
    fault = kind;
    const auto save = [&] {
      calls_left = call;
      try {
        after.save(folder);
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), ErrorKind::Storage) << error.what();
      }
      return std::exchange(calls_left, -1) != 0;
    };
    if (kind == Fault::FullDisk) return save();
    const pid_t child = fork();
    if (child == 0) _exit(save() ? 0 : 1);
    int status = 0;
    waitpid(child, &status, 0);
    return status == 0;
  }

  void interrupt_everywhere(Fault kind, bool replaces) const {
    int kept = 0;
    int changed = 0;
    for (bool finished = false; !finished;) {
      const int call = 1 + kept + changed;
      SCOPED_TRACE(str_cat("stopped at call ", call));
      fs::remove_all(folder);
      fs::create_directory(folder);
      write_file(folder / "notes.txt", "mine");
      if (replaces) before.save(folder);

      finished = save_with_fault(kind, call);
      const bool is_unchanged = replaces ? before.is_in(folder) : !fs::exists(folder / kManifestName);
      ASSERT_TRUE(is_unchanged || after.is_in(folder));
      ++(is_unchanged ? kept : changed);

      after.save(folder);
      ASSERT_TRUE(after.is_in(folder));
      ASSERT_EQ(std::distance(fs::directory_iterator(folder), {}), 2 + after.companions.size() + after.ranks);
      ASSERT_EQ(read_file(folder / "notes.txt"), "mine");
    }
    EXPECT_GT(kept, 20);
    EXPECT_GT(changed, 5);
  }

  const Version before{small_spec(), random_values(small_spec(), 1), {{"config.json", "1"}, {"old.txt", "a"}}, 3};
  const Version after{small_spec(2, 1),
                      random_values(small_spec(2, 1), 2),
                      {{"config.json", "2"}, {"additional_chat_templates/new.jinja", "b"}},
                      2};
};

TEST_F(InterruptedSave, AKillLeavesTheOldModelOrTheNew) { interrupt_everywhere(Fault::Death, true); }
TEST_F(InterruptedSave, AKillLeavesNoModelOrTheNew) { interrupt_everywhere(Fault::Death, false); }
TEST_F(InterruptedSave, AFullDiskLeavesTheOldModelOrTheNew) { interrupt_everywhere(Fault::FullDisk, true); }

}  // namespace
}  // namespace shardwise
