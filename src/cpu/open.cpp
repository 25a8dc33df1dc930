#include "cpu/open.hpp"

#include <algorithm>
#include <utility>

#include "core/errors.hpp"
#include "core/host.hpp"
#include "cpu/backend.hpp"
#include "cpu/comm/collective.hpp"
#include "cpu/comm/relayed.hpp"
#include "cpu/comm/shared_memory.hpp"
#include "cpu/comm/stage_link.hpp"

namespace shardwise::cpu {
namespace {

/// Connects this process's ranks with the others.
class Connector {
 public:
  Connector(const CollectivePlan& plan, const CpuOptions& options) : plan_(plan) {
    const std::shared_ptr<ProcessGroup> own_stage = options.process_group->split(options.stages);
    const auto barriers = std::make_shared<ThreadBarriers>();
    const int ranks = plan.ranks();
    for (int stage = 0; stage < options.stages; ++stage) {
      stage_peers_.push_back(
          std::make_shared<HostPeers>(Range{stage * ranks, (stage + 1) * ranks}, own_stage, barriers, options.timeout));
    }
    model_peers_ =
        std::make_shared<HostPeers>(Range{0, options.stages * ranks}, options.process_group, barriers, options.timeout);
  }

  std::unique_ptr<Collective> collective(int rank, CpuBackend& backend) const {
    const int ranks = plan_.ranks();
    return std::make_unique<CpuCollective>(plan_, transport(stage_peers_[rank / ranks], rank % ranks, backend),
                                           backend);
  }

  std::unique_ptr<StageLink> stage_link(int rank, CpuBackend& backend) const {
    if (stage_peers_.size() == 1) return nullptr;
    return std::make_unique<CpuStageLink>(transport(model_peers_, rank, backend), plan_.ranks());
  }

 private:
  static std::unique_ptr<Transport> transport(const std::shared_ptr<HostPeers>& peers, int rank, CpuBackend& backend) {
    if (peers->processes->spans_hosts()) return std::make_unique<RelayedTransport>(peers->processes, backend);
    return std::make_unique<SharedMemoryTransport>(peers, rank, backend);
  }

  const CollectivePlan& plan_;
  std::shared_ptr<HostPeers> model_peers_;
  std::vector<std::shared_ptr<HostPeers>> stage_peers_;
};

}  // namespace

std::vector<RankDevice> open_devices(const CollectivePlan& stage_plan, const CpuOptions& options) {
  ProcessGroup& processes = *options.process_group;
  const int ranks = options.stages * stage_plan.ranks();
  if (!processes.is_alone() && processes.size() != ranks) {
    fail(ErrorKind::Config, "tp=", stage_plan.ranks(), " and pp=", options.stages, " need ", ranks, " processes, not ",
         processes.size(), "; start one for each rank");
  }
  const Connector connector(stage_plan, options);
  const Range local = processes.local_ranks(ranks);
  const std::vector<int> here = processes.ranks_here(ranks);
  const std::vector<Site> sites =
      place_ranks(find_nodes(allowed_cpus()), static_cast<int>(here.size()), options.threads_per_rank);
  std::vector<RankDevice> devices;
  processes.agree([&] {
    for (int rank = local.begin; rank < local.end; ++rank) {
      const auto place = std::ranges::find(here, rank) - here.begin();
      auto backend = std::make_unique<CpuBackend>(
          options.threads_per_rank, sites.empty() ? std::nullopt : std::optional(sites[place]), options.reproducible);
      auto collective = connector.collective(rank, *backend);
      auto stage_link = connector.stage_link(rank, *backend);
      devices.push_back({std::move(backend), std::move(collective), std::move(stage_link)});
    }
  });
  return devices;
}

size_t collective_bytes(const CollectivePlan& stage_plan, int rank, const CollectiveSize& size) {
  return SharedMemoryTransport::bytes_for(ExchangeSizes(stage_plan, size, false).outbox_bytes(rank));
}

size_t stage_link_bytes(size_t message_bytes) { return SharedMemoryTransport::bytes_for(message_bytes); }

}  // namespace shardwise::cpu
