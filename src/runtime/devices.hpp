#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/device.hpp"
#include "core/counter.hpp"
#include "dist/process_group.hpp"
#include "model/draft_spec.hpp"
#include "model/shard_plan.hpp"
#include "runtime/footprint.hpp"

namespace shardwise {

struct DeviceOptions {
  std::vector<std::string> names;  // One for each rank of this process: "cpu" or "cuda:N".
  std::shared_ptr<ProcessGroup> process_group = std::make_shared<ProcessGroup>();
  int stages = 1;  // Of the pipeline. Each takes an equal run of the ranks.
  DType dtype = DType::Float32;
  bool reproducible = false;     // The same bits for any ranks, threads, batch and chunking.
  bool even_cuts = false;        // For tests: with reproducible's kernels, but not its cuts.
  bool offload = false;          // Weights that a GPU has no room for stay in the host's memory.
  std::optional<size_t> memory;  // The most that a rank takes of its device.
  int threads = 0;               // For this process's ranks together; 0 for one on each core.
  Seconds timeout{600};
  std::vector<std::string> library_folders;  // Searched for cuBLASLt and NCCL before the system's own.

  /// Of the whole model.
  int ranks() const { return process_group->is_alone() ? static_cast<int>(names.size()) : process_group->size(); }
  int stage_ranks() const { return ranks() / stages; }
  Cuts cuts() const { return reproducible && !even_cuts ? Cuts::OnLeaves : Cuts::Even; }
  bool on_gpu() const;
  bool has_unified_memory() const;
  int threads_per_rank() const;
  void validate() const;

  /// Once the process group is formed.
  void validate_stages() const;
};

/// What a device has free now. A GPU is started if need be.
FreeMemory free_memory_of(const std::string& name);

/// Throws if the devices have no kernels for the drafter of a model.
void check_device_limits(const DraftSpec& drafter, const ModelSpec& spec, const DeviceOptions& options);

/// Opens a back end for each rank of this process, and connects them with all others.
std::vector<RankDevice> open_devices(const ModelSpec& spec, const ShardPlan& plan, const DeviceOptions& options);

/// The CPU that works for a GPU rank with offloaded weights.
std::unique_ptr<Backend> open_cpu_beside(const Backend& gpu, const DeviceOptions& options);

/// Bytes a second that a kernel which only reads can reach on these GPUs together: the ceiling for decoding.
double measure_gpu_read_rate(const DeviceOptions& options);

/// The same from the host's memory to the first of them.
double measure_bus_rate(const DeviceOptions& options);

}  // namespace shardwise
