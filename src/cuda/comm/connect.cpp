#include "cuda/comm/connect.hpp"

#include <algorithm>
#include <utility>

#include "core/errors.hpp"
#include "core/host.hpp"
#include "cuda/comm/gpu_stage_link.hpp"
#include "cuda/comm/link_test.hpp"
#include "cuda/comm/nccl_collective.hpp"

namespace shardwise::cuda {
namespace {

/// The first medium to try.
Medium wanted_medium(ProcessGroup& process_group) {
  Medium medium = Medium::PeerMemory;
  process_group.agree([&] {
    const auto forced = environment("SHARDWISE_GPU_TRANSPORT");
    if (!forced) return;
    if (*forced != "host" && *forced != "nccl")
      fail(ErrorKind::Config, "SHARDWISE_GPU_TRANSPORT=", *forced, " is unknown; set it to host or nccl, or unset it");
    medium = *forced == "host" ? Medium::HostMemory : Medium::Nccl;
    if (medium == Medium::Nccl && process_group.is_alone()) {
      fail(ErrorKind::Config,
           "SHARDWISE_GPU_TRANSPORT=nccl needs a process for each rank; start them with shardwise launch, or unset it");
    }
  });
  return std::ranges::max(process_group.all_gather_values<Medium>({medium}));
}

/// Between the ranks that are threads: those `distance` apart, or all if that is 0.
bool enable_peer_access(const std::vector<CudaBackend*>& backends, int distance) {
  for (size_t from = 0; from < backends.size(); ++from) {
    backends[from]->activate();
    for (size_t to = 0; to < backends.size(); ++to) {
      if (distance > 0 && from + distance != to && to + distance != from) continue;
      if (backends[to]->ordinal() == backends[from]->ordinal()) continue;
      const cudaError_t status = cudaDeviceEnablePeerAccess(backends[to]->ordinal(), 0);
      cudaGetLastError();
      if (status != cudaSuccess && status != cudaErrorPeerAccessAlreadyEnabled) return false;
    }
  }
  return true;
}

/// `make` returns no links if those through a medium fail their test.
template <class Make>
auto first_working(const Members& members, Medium wanted, int distance, Make make) {
  try {
    if (wanted == Medium::PeerMemory && enable_peer_access(members.backends, distance)) {
      if (auto links = make(Medium::PeerMemory); !links.empty()) return links;
    }
  } catch (const Error& error) {  // Between processes, only opening the memory shows whether that is possible.
    if (error.kind() != ErrorKind::Device || members.process_group->is_alone()) throw;
  }
  if (auto links = make(Medium::HostMemory); !links.empty()) return links;
  fail(ErrorKind::Device, "the GPUs cannot exchange data, even through host memory; use one GPU, or device=\"cpu\"");
}

GpuCollectives make_collectives(const Members& members, const CollectivePlan& plan, Medium medium) {
  int spin_blocks = kExchangeBlocks;
  // A spinning block can take a whole multiprocessor, and a cluster needs several free ones side by side.
  for (CudaBackend* backend : members.backends)
    spin_blocks = std::clamp(backend->stream().multiprocessors() / (2 * members.sharers(*backend)), 1, spin_blocks);
  spin_blocks = members.process_group->all_reduce_min(spin_blocks);
  GpuCollectives collectives;
  members.process_group->agree([&] {
    const auto group = std::make_shared<GpuGroup>(members, plan, medium);
    group->spin_blocks = spin_blocks;
    for (CudaBackend* backend : members.backends) {
      backend->activate();
      const int rank = members.process_group->rank() + static_cast<int>(collectives.size());
      collectives.push_back(std::make_unique<GpuCollective>(group, rank, *backend));
    }
  });
  return collectives;
}

/// Processes take turns on a GPU that they share, so each barrier would cost a time slice. SHARDWISE_GPU_SPIN makes
/// them spin all the same, so that one GPU can test what runs on several. Threads of different stages could block each
/// other in a hardware queue, which the test of one stage does not show.
bool should_spin(const Members& members) {
  constexpr int kHardwareQueues = 8;
  const auto allows = [&](const CudaBackend* backend) {
    if (!members.process_group->is_alone()) return members.sharers(*backend) == 1 || environment("SHARDWISE_GPU_SPIN");
    return members.backends.size() == members.gpu_ids.size() || members.sharers(*backend) <= kHardwareQueues;
  };
  return members.process_group->all_reduce_min(std::ranges::all_of(members.backends, allows) ? 1 : 0) == 1;
}

void connect_on_host(const Members& members, const CollectivePlan& plan, Medium wanted, int graph_rows,
                     std::span<RankDevice> devices) {
  GpuCollectives collectives = first_working(members, wanted, 0, [&](Medium medium) {
    GpuCollectives made = make_collectives(members, plan, medium);
    return exchanges_work(made, false) ? std::move(made) : GpuCollectives();
  });
  GpuGroup& group = collectives.front()->link().group();
  if (should_spin(members) && exchanges_work(collectives, true))
    group.spinning = members.process_group->is_alone() ? Spinning::InGraphs : Spinning::Always;
  for (size_t index = 0; index < devices.size(); ++index) {
    const int rank = collectives[index]->rank();
    if (group.spinning != Spinning::Never) {
      members.backends[index]->use_graphs([&group, rank](cudaGraphExec_t graph) { group.launch_together(rank, graph); },
                                          graph_rows, false);
    }
    devices[index].collective = std::move(collectives[index]);
  }
}

void connect_stage(const Members& members, const CollectivePlan& plan, const GpuOptions& options, Medium wanted,
                   std::span<RankDevice> devices) {
  // Ranks must agree on which steps are graphs, because graphs wait for each other in another way.
  int graph_rows = kMaxGraphRows;
  for (const CudaBackend* backend : members.backends) graph_rows = std::min(graph_rows, backend->capturable_rows());
  graph_rows = members.process_group->all_reduce_min(graph_rows);

  CudaBackend& first = *members.backends.front();
  if (plan.ranks() == 1) {
    first.use_graphs([&first](cudaGraphExec_t graph) { first.stream().replay(graph); }, graph_rows,
                     options.stages == 1);
    devices.front().collective = std::make_unique<LoneCollective>(first);
  } else if (wanted == Medium::Nccl || members.process_group->spans_hosts()) {
    devices.front().collective =
        std::make_unique<NcclCollective>(plan, members.process_group, first, options, graph_rows);
  } else {
    connect_on_host(members, plan, wanted, graph_rows, devices);
  }
}

void link_stages(const Members& all, int ranks_each, const GpuOptions& options, Medium wanted,
                 std::span<RankDevice> devices) {
  if (wanted == Medium::Nccl || all.process_group->spans_hosts()) {
    devices.front().stage_link = std::make_unique<NcclStageLink>(ranks_each, *all.backends.front(), options);
    return;
  }
  auto links = first_working(all, wanted, ranks_each, [&](Medium medium) {
    auto made = make_stage_links(all, ranks_each, medium);
    if (!shifts_work(made, all, ranks_each)) made.clear();
    return made;
  });
  for (size_t index = 0; index < devices.size(); ++index) devices[index].stage_link = std::move(links[index]);
}

}  // namespace

void connect_gpus(const CollectivePlan& plan, const GpuOptions& options, std::vector<RankDevice>& devices) {
  if (std::ssize(plan.slots) > kMaxSumSlots)
    fail(ErrorKind::Config, "tp=", plan.ranks(), " is more than GPUs can add up; use tp=", kMaxSumSlots, " or fewer");
  Members all{.process_group = options.process_group};
  for (const RankDevice& device : devices) all.backends.push_back(static_cast<CudaBackend*>(device.backend.get()));
  all.gpu_ids = all.process_group->all_gather(all.backends.front()->gpu_id());
  for (size_t index = 1; index < devices.size(); ++index) all.gpu_ids.push_back(all.backends[index]->gpu_id());
  if (all.gpu_ids.size() == 1) return connect_stage(all, plan, options, Medium::PeerMemory, devices);

  const Medium wanted = wanted_medium(*all.process_group);
  all.watchdog = std::make_shared<Watchdog>(all.backends, all.process_group, options.timeout);
  for (CudaBackend* backend : all.backends) backend->be_watched(all.watchdog);

  Members stage = all;
  stage.process_group = all.process_group->split(options.stages);
  const int each = std::min<int>(plan.ranks(), std::ssize(devices));
  for (int first = 0; first < std::ssize(devices); first += each) {
    stage.backends.assign(all.backends.begin() + first, all.backends.begin() + first + each);
    stage.first_rank = (all.process_group->rank() + first) / plan.ranks() * plan.ranks();
    connect_stage(stage, plan, options, wanted, std::span(devices).subspan(first, each));
  }
  if (options.stages > 1) link_stages(all, plan.ranks(), options, wanted, devices);
}

}  // namespace shardwise::cuda
