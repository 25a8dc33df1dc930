#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/collective.hpp"
#include "core/counter.hpp"
#include "model/backend.hpp"
#include "model/shard_plan.hpp"

namespace shardwise {

struct DeviceOptions {
  std::vector<std::string> names;  // One a rank: "cpu" or "cuda:N".
  DType dtype = DType::Float32;
  int threads = 0;  // For all ranks together; 0 for one on each core.
  Seconds timeout{600};
  std::vector<std::string> library_folders;  // Searched for cuBLASLt before the system's own.
};

/// What a rank runs on.
struct RankDevice {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Collective> collective;
};

/// Opens a back end for each of the plan's ranks and connects them.
std::vector<RankDevice> open_devices(const ModelSpec& spec, const ShardPlan& plan, const DeviceOptions& options);

/// Bytes a second that a kernel which only reads can reach on these devices together: the ceiling for
/// decoding. The CPU is measured with all of `options.threads`.
double measure_read_rate(const DeviceOptions& options);

/// How many GPUs this process can use, and if none, why.
struct GpuCensus {
  int count = 0;
  std::string problem;
};

GpuCensus count_gpus();

}  // namespace shardwise
