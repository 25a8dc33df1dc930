#include "runtime/devices.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>
#include <string_view>

#include "comm/shared_memory.hpp"
#include "core/errors.hpp"
#include "core/host.hpp"
#include "cpu/backend.hpp"
#include "cpu/read_rate.hpp"
#include "cuda/open.hpp"

namespace shardwise {
namespace {

int gpu_ordinal(const std::string& name) {
  constexpr std::string_view kPrefix = "cuda:";
  int ordinal = -1;
  const char* end = name.data() + name.size();
  if (name.starts_with(kPrefix) && std::from_chars(name.data() + kPrefix.size(), end, ordinal).ptr == end &&
      ordinal >= 0) {
    return ordinal;
  }
  if (name == "cpu") fail(ErrorKind::Config, "device mixes \"cpu\" with GPUs; put every rank on the same kind");
  fail(ErrorKind::Config, "device \"", name, R"(" is unknown; use "cpu", "cuda" or "cuda:N")");
}

/// Each rank's GPU, or nothing if the ranks are on the CPU.
std::vector<int> gpu_ordinals(const DeviceOptions& options) {
  if (std::ranges::count(options.names, "cpu") == std::ssize(options.names)) return {};
  std::vector<int> ordinals(options.names.size());
  std::ranges::transform(options.names, ordinals.begin(), gpu_ordinal);
  return ordinals;
}

int total_threads(const DeviceOptions& options) {
  constexpr int kMaxThreads = 4096;
  if (options.threads < 0 || options.threads > kMaxThreads) {
    fail(ErrorKind::Config, "threads=", options.threads, " is out of range; use 1 to ", kMaxThreads);
  }
  return options.threads > 0 ? options.threads : Host().cores();
}

}  // namespace

std::vector<RankDevice> open_devices(const ModelSpec& spec, const ShardPlan& plan, const DeviceOptions& options) {
  constexpr double kMaxTimeout = 1e9;  // Still fits a count of nanoseconds.
  if (const double seconds = options.timeout.count(); std::isnan(seconds) || seconds <= 0 || seconds > kMaxTimeout) {
    fail(ErrorKind::Config, "timeout=", seconds, " is out of range; use a positive number of seconds, up to ",
         kMaxTimeout);
  }
  // Ranks move in step, so a spare thread on one of them would help nobody.
  const int threads = std::max(1, total_threads(options) / plan.ranks());
  if (const std::vector<int> ordinals = gpu_ordinals(options); !ordinals.empty()) {
    return cuda::open_devices(spec, plan, ordinals, threads, options);
  }
  const auto group = std::make_shared<SharedMemoryGroup>(plan, options.timeout);
  std::vector<RankDevice> devices;
  for (int rank = 0; rank < plan.ranks(); ++rank) {
    auto backend = std::make_unique<cpu::CpuBackend>(threads);
    auto collective = std::make_unique<SharedMemoryCollective>(group, rank, *backend);
    devices.push_back({std::move(backend), std::move(collective)});
  }
  return devices;
}

double measure_read_rate(const DeviceOptions& options) {
  const std::vector<int> ordinals = gpu_ordinals(options);
  if (ordinals.empty()) return cpu::measure_read_rate(total_threads(options));
  double rate = 0;
  for (const int ordinal : std::set(ordinals.begin(), ordinals.end())) rate += cuda::measure_read_rate(ordinal);
  return rate;
}

GpuCensus count_gpus() { return cuda::count_gpus(); }

}  // namespace shardwise
