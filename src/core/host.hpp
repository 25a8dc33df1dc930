#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace shardwise {

/// What the operating system lets this process use. `root` holds `proc` and `sys`; tests describe
/// other machines through it.
class Host {
 public:
  explicit Host(std::filesystem::path root = "/") : root_(std::move(root)) {}

  /// Physical cores in the affinity mask, or the cgroup's CPU quota if that is less. At least 1.
  int cores() const;

  /// Bytes that can be taken without swapping or passing the cgroup's limit.
  size_t free_bytes() const;

  /// Linux grants memory that it does not have, and kills the process that touches it. Ask before taking much.
  bool has_room_for(size_t bytes) const {
    constexpr size_t kWorthAsking = 16 << 20;
    return bytes < kWorthAsking || bytes <= free_bytes();
  }

 private:
  std::filesystem::path root_;
};

/// The calling thread's affinity mask.
std::vector<int> allowed_cpus();

/// An environment variable, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

}  // namespace shardwise
