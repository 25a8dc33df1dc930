#pragma once

#include <memory>
#include <vector>

#include "backend/collective_plan.hpp"
#include "backend/device.hpp"
#include "core/counter.hpp"
#include "dist/process_group.hpp"

namespace shardwise::cpu {

struct CpuOptions {
  std::shared_ptr<ProcessGroup> process_group = std::make_shared<ProcessGroup>();  // Of the whole model.
  int stages = 1;
  int threads_per_rank = 1;
  bool reproducible = false;
  Seconds timeout{600};
};

/// Opens this process's ranks, in order. Rank r of a stage is the model's rank `stage * stage_plan.ranks() + r`.
std::vector<RankDevice> open_devices(const CollectivePlan& stage_plan, const CpuOptions& options);

/// What Collective::reserve takes on one host. Across hosts it takes about as much.
size_t collective_bytes(const CollectivePlan& stage_plan, int rank, const CollectiveSize& size);

/// The most that StageLink::reserve takes on a rank.
size_t stage_link_bytes(size_t message_bytes);

}  // namespace shardwise::cpu
