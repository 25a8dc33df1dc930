#include "cuda/comm/gpu_link.hpp"

#include <atomic>
#include <utility>

namespace shardwise::cuda {

namespace {

/// Launches every rank's graph, and says whether all kernels are sure to wait for each other. See LaunchWatch.
bool try_launch(const GpuGroup& group, std::chrono::nanoseconds patience) {
  LaunchWatch& watch = *group.watch.data<LaunchWatch>();
  const uint64_t step = group.backends.front()->slots().number();
  std::atomic_ref(watch.patience_ns) = patience.count();
  std::atomic_ref(watch.launched) = step - 1;
  const auto start = std::chrono::steady_clock::now();
  for (int rank = group.plan.ranks() - 1; rank >= 0; --rank) {  // Ends on this thread's own device.
    group.backends[rank]->activate();
    group.backends[rank]->stream().replay(group.graphs[rank]);
  }
  std::atomic_ref(watch.launched) = step;
  if (std::chrono::steady_clock::now() - start < patience / 2) return true;
  for (CudaBackend* backend : group.backends) backend->stream().synchronize();
  return std::atomic_ref(watch.gave_up).exchange(0) == 0;
}

}  // namespace

GpuGroup::GpuGroup(Members members, CollectivePlan collective_plan, Medium where)
    : Members(std::move(members)),
      plan(std::move(collective_plan)),
      medium(where),
      barrier(plan.ranks(), watchdog->timeout(), first_rank),
      watch(pinned_memory(sizeof(LaunchWatch))),
      graphs(plan.ranks()),
      buffers(std::make_shared<std::vector<std::byte*>>(plan.ranks())),
      published(plan.ranks()) {}

void GpuGroup::launch_together(int rank, cudaGraphExec_t graph) {
  // A process holds up no other's launch, so it needs no watch.
  if (!process_group->is_alone()) return backends.front()->stream().replay(graph);
  graphs[rank] = graph;
  barrier.arrive_and_wait(rank);
  // Patience doubles, so that launches which are merely slow get through in the end.
  std::chrono::nanoseconds patience = std::chrono::milliseconds(20);
  while (rank == 0 && !try_launch(*this, patience)) patience *= 2;
  barrier.arrive_and_wait(rank);
}

GpuLink::GpuLink(std::shared_ptr<GpuGroup> group, int rank, CudaBackend& backend)
    : group_(std::move(group)),
      backend_(backend),
      buffer_(group_->medium, group_->buffers, rank, backend, *group_->process_group) {
  const std::vector<SumSlot> listed = kernel_slots(group_->plan);
  const std::span slots(listed);
  counter_ = backend.allocate(sizeof(EpochCounter), Use::Workspace);
  peers_ = backend.allocate(sizeof(Peer) * group_->plan.ranks(), Use::Workspace);
  slots_ = backend.allocate(slots.size_bytes(), Use::Workspace);
  backend.upload(std::as_bytes(slots), slots_.data());
  exchange_ = {.rank = rank,
               .ranks = group_->plan.ranks(),
               .peers = peers_.data<Peer>(),
               .slots = slots_.data<SumSlot>(),
               .slot_count = static_cast<int>(slots.size()),
               .counter = counter_.data<EpochCounter>(),
               .spin_blocks = group_->spin_blocks,
               .shares_device = group_->sharers(backend) > 1};
  group_->published[rank] = {make_event(), make_event()};
  load_barrier(backend.stream());
}

// The flags follow the sections. They start again from zero, as the inbox and the counters do.
void GpuLink::reserve(const CollectiveSize& size) {
  exchange_.layout = SymmetricLayout::of(group_->plan, size, group_->medium);
  backend_.stream().clear(counter_.data(), sizeof(EpochCounter));
  buffer_.allocate(exchange_.layout.bytes + sizeof(uint64_t) * (kExchangeBlocks + 1) * exchange_.ranks);
}

void GpuLink::connect() {
  backend_.activate();
  buffer_.connect({0, exchange_.ranks});
  std::vector<Peer> peers;
  for (const CollectivePlan::Share& share : group_->plan.shares) {
    std::byte* buffer = buffer_.of(static_cast<int>(peers.size()));
    peers.push_back({buffer, reinterpret_cast<uint64_t*>(buffer + exchange_.layout.bytes), share.vocabulary});
  }
  backend_.upload(std::as_bytes(std::span(peers)), peers_.data());
  backend_.stream().synchronize();
}

Exchange GpuLink::describe() const {
  Exchange exchange = exchange_;
  const bool is_watched = group_->spinning == Spinning::InGraphs && backend_.stream().is_capturing();
  exchange.spins = is_watched || group_->spinning == Spinning::Always;
  exchange.limits = group_->watchdog->limits(group_->first_rank + exchange.rank);
  exchange.limits.watch = group_->watch.data<LaunchWatch>();
  if (is_watched) exchange.limits.step_number = &backend_.slots().header()->number;
  return exchange;
}

void GpuLink::barrier() {
  Stream& stream = backend_.stream();
  if (const Exchange exchange = describe(); exchange.spins) return spin_barrier(stream, exchange);
  if (group_->process_group->is_alone()) {
    event_barrier();
  } else {
    stream.synchronize();
    group_->process_group->barrier();
  }
  stream.fence();
}

void GpuLink::event_barrier() {
  cudaStream_t handle = backend_.stream().handle();
  parity_ = 1 - parity_;
  check(cudaEventRecord(group_->published[exchange_.rank][parity_].get(), handle), "signal the other ranks");
  group_->barrier.arrive_and_wait(exchange_.rank);
  for (int peer = 0; peer < exchange_.ranks; ++peer) {
    if (peer == exchange_.rank) continue;
    check(cudaStreamWaitEvent(handle, group_->published[peer][parity_].get()), "wait for another rank");
  }
}

}  // namespace shardwise::cuda
