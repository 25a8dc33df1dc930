#pragma once

#include <memory>
#include <vector>

#include "backend/collective.hpp"
#include "backend/collective_plan.hpp"
#include "core/counter.hpp"
#include "cuda/backend.hpp"
#include "dist/process_group.hpp"

namespace shardwise::cuda {

/// Connects this process's GPU ranks with each other or with the process group's: through peer memory if a test of
/// every link passes, else through pinned host memory. SHARDWISE_GPU_TRANSPORT=host skips the first.
std::vector<std::unique_ptr<Collective>> connect_gpus(const CollectivePlan& plan,
                                                      const std::vector<CudaBackend*>& backends,
                                                      const std::shared_ptr<ProcessGroup>& process_group,
                                                      Seconds timeout);

}  // namespace shardwise::cuda
