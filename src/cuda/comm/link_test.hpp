#pragma once

// Drivers can report peer access that does not work, and kernels of ranks that share a GPU may not run at the same
// time: under a profiler, or when their streams share one of its hardware queues. So ranks try their real kernels at
// load.

#include <memory>
#include <vector>

#include "backend/stage_link.hpp"
#include "cuda/comm/gpu_collective.hpp"

namespace shardwise::cuda {

using GpuCollectives = std::vector<std::unique_ptr<GpuCollective>>;

/// Whether both all-reduces and a broadcast, back to back on changing data, are right on every rank of the group.
bool exchanges_work(const GpuCollectives& collectives, bool spins);

/// The same for messages between stages. `links` are those of `members`, of which each stage has `ranks_each`.
bool shifts_work(const std::vector<std::unique_ptr<StageLink>>& links, const Members& members, int ranks_each);

}  // namespace shardwise::cuda
