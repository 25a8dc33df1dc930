#include "core/host.hpp"

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <set>
#include <thread>
#include <vector>

#include "core/errors.hpp"

namespace shardwise {
namespace {

namespace fs = std::filesystem;

/// The number at the start of a file. Cgroups write "max" or -1 for no limit.
std::optional<int64_t> read_number(const fs::path& file) {
  int64_t value = 0;
  if (std::ifstream(file) >> value && value >= 0) return value;
  return std::nullopt;
}

/// The number after `key` in a file of "key value" lines.
std::optional<int64_t> read_field(const fs::path& file, const std::string& key) {
  std::ifstream in(file);
  int64_t value = 0;
  for (std::string word; in >> word;) {
    if (word == key && in >> value) return value;
  }
  return std::nullopt;
}

/// This process's cgroup and its ancestors, any of which can set a limit, in versions 1 and 2.
std::vector<fs::path> cgroups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream in(root / "proc/self/cgroup");
  for (std::string id, names, path;
       std::getline(in, id, ':') && std::getline(in, names, ':') && std::getline(in, path);) {
    if (!names.empty() && str_cat(",", names, ",").find(str_cat(",", controller, ",")) == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / (names.empty() ? "" : controller));
    for (const fs::path& part : fs::path(path).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

int physical_cores(const fs::path& root) {
  const std::vector<int> cpus = allowed_cpus();
  if (cpus.empty()) return static_cast<int>(std::thread::hardware_concurrency());
  std::set<int64_t> cores;  // Each named by its first hardware thread.
  for (const int cpu : cpus) {
    const fs::path siblings = root / str_cat("sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list");
    cores.insert(read_number(siblings).value_or(cpu));
  }
  return static_cast<int>(cores.size());
}

}  // namespace

int Host::cores() const {
  int64_t cores = physical_cores(root_);
  for (const fs::path& group : cgroups(root_, "cpu")) {
    int64_t quota = 0;
    int64_t period = 0;
    if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
      quota = read_number(group / "cpu.cfs_quota_us").value_or(0);
      period = read_number(group / "cpu.cfs_period_us").value_or(0);
    }
    if (quota > 0 && period > 0) cores = std::min(cores, quota / period);
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

size_t Host::free_bytes() const {
  const auto available_kib = read_field(root_ / "proc/meminfo", "MemAvailable:");
  int64_t bytes = available_kib ? *available_kib * 1024 : std::numeric_limits<int64_t>::max();
  for (const fs::path& group : cgroups(root_, "memory")) {
    const bool version2 = fs::exists(group / "memory.max");
    const auto limit = read_number(group / (version2 ? "memory.max" : "memory.limit_in_bytes"));
    if (!limit) continue;
    int64_t used = read_number(group / (version2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
    // The page cache counts as used, but the kernel gives it up on demand.
    for (const char* cache : {"active_file", "inactive_file"}) {
      used -= read_field(group / "memory.stat", str_cat(version2 ? "" : "total_", cache)).value_or(0);
    }
    bytes = std::min(bytes, *limit - std::clamp<int64_t>(used, 0, *limit));
  }
  return static_cast<size_t>(bytes);
}

std::vector<int> allowed_cpus() {
  std::vector<int> cpus;
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) != 0) return cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): there is no safer way to read it.
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace shardwise
