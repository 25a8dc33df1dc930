#include "cuda/comm/gpu_link.hpp"

#include <atomic>
#include <condition_variable>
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

void run_watchdog(const std::stop_token& stop, const GpuGroup& group) {
  constexpr std::chrono::milliseconds kBetweenLooks{100};
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleeper;
  while (!sleeper.wait_for(lock, stop, kBetweenLooks, [&] { return stop.stop_requested(); })) {
    if (group.process_group->is_broken()) return group.abort_waits();
  }
}

}  // namespace

GpuGroup::GpuGroup(CollectivePlan collective_plan, std::vector<CudaBackend*> members,
                   std::shared_ptr<ProcessGroup> processes, Medium where, Seconds timeout)
    : plan(std::move(collective_plan)),
      process_group(std::move(processes)),
      medium(where),
      barrier(plan.ranks(), timeout),
      abort_flag(pinned_memory(sizeof(AbortFlag))),
      watch(pinned_memory(sizeof(LaunchWatch))),
      backends(std::move(members)),
      graphs(plan.ranks()),
      peers(plan.ranks()),
      published(plan.ranks()) {
  for (int rank = 0; rank < plan.ranks(); ++rank) peers[rank].vocabulary = plan.shares[rank].vocabulary;
  if (!process_group->is_alone()) watchdog = std::jthread(run_watchdog, std::cref(*this));
}

void GpuGroup::abort_waits() const {
  int32_t quiet = AbortFlag::None;
  std::atomic_ref(abort_flag.data<AbortFlag>()->cause).compare_exchange_strong(quiet, AbortFlag::Aborted);
}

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

GpuLink::GpuLink(std::shared_ptr<GpuGroup> group, int rank, CudaBackend& backend, bool shares_device)
    : group_(std::move(group)), backend_(backend) {
  const std::span slots(group_->plan.slots);
  counter_ = backend.allocate(sizeof(EpochCounter), Use::Workspace);
  peers_ = backend.allocate(sizeof(Peer) * group_->peers.size(), Use::Workspace);
  slots_ = backend.allocate(slots.size_bytes(), Use::Workspace);
  backend.upload(std::as_bytes(slots), slots_.data());
  exchange_ = {.rank = rank,
               .ranks = group_->plan.ranks(),
               .peers = peers_.data<Peer>(),
               .slots = slots_.data<SumSlot>(),
               .slot_count = static_cast<int>(slots.size()),
               .counter = counter_.data<EpochCounter>(),
               .abort_flag = group_->abort_flag.data<AbortFlag>(),
               .timeout_ns = static_cast<uint64_t>(group_->barrier.timeout().count() * 1e9),
               .watch = group_->watch.data<LaunchWatch>(),
               .spin_blocks = group_->spin_blocks,
               .shares_device = shares_device};

  flags_ = allocate_shared(flag_bytes());
  group_->peers[rank].flags = reinterpret_cast<uint64_t*>(flags_.data());
  group_->published[rank] = {make_event(), make_event()};
  resize_buffer(kLinkPatternBytes);
  reset();
}

void GpuLink::resize_buffer(size_t half_bytes) {
  peer_buffers_.clear();
  if (!group_->process_group->is_alone()) old_buffers_.push_back(std::move(buffer_));
  buffer_ = {};
  buffer_ = allocate_shared(2 * half_bytes);
  exchange_.half_bytes = half_bytes;
  group_->peers[exchange_.rank].buffer = buffer_.data();
  peers_are_stale_ = true;
}

void GpuLink::connect() {
  ProcessGroup& process_group = *group_->process_group;
  if (process_group.is_alone()) return;
  const auto handles = process_group.all_gather_values<GpuRegion::Handle>({buffer_.handle(), flags_.handle()});
  old_buffers_.clear();
  process_group.agree([&] {
    for (int rank = 0; rank < process_group.size(); ++rank) {
      if (rank == process_group.rank()) continue;
      Peer& peer = group_->peers[rank];
      peer.buffer = peer_buffers_.emplace_back(group_->medium, handles[2 * rank]).data();
      if (peer.flags != nullptr) continue;
      peer.flags = reinterpret_cast<uint64_t*>(peer_flags_.emplace_back(group_->medium, handles[2 * rank + 1]).data());
    }
  });
  peers_are_stale_ = true;
}

void GpuLink::reset() {
  Stream& stream = backend_.stream();
  stream.clear(counter_.data(), sizeof(EpochCounter));
  stream.clear(flags_.data(), flag_bytes());
  stream.synchronize();
}

Exchange GpuLink::describe() {
  if (std::exchange(peers_are_stale_, false)) backend_.upload(std::as_bytes(std::span(group_->peers)), peers_.data());
  return exchange_;
}

Exchange GpuLink::begin(Rows mine) {
  Exchange exchange = describe();
  Stream& stream = backend_.stream();
  exchange.spins = stream.is_capturing();
  if (exchange.spins) {
    if (group_->process_group->is_alone()) exchange.step_number = &backend_.slots().header()->number;
    return exchange;
  }

  publish(stream, exchange, mine);
  if (group_->process_group->is_alone()) {
    event_barrier();
  } else {
    stream.synchronize();
    group_->process_group->barrier();
  }
  stream.fence();
  return exchange;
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
