#pragma once

#include <vector>

#include "cuda/open.hpp"

namespace shardwise::cuda {

/// Gives this process's `devices`, which have their back ends, collectives and stage links.
///
/// Ranks on one host use peer memory if a test of the links passes, and else pinned host memory. Others use NCCL.
/// SHARDWISE_GPU_TRANSPORT chooses one of the last two.
void connect_gpus(const CollectivePlan& plan, const GpuOptions& options, std::vector<RankDevice>& devices);

}  // namespace shardwise::cuda
