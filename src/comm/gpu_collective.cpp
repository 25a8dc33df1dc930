#include "comm/gpu_collective.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "comm/gpu_link.hpp"
#include "core/errors.hpp"
#include "core/host.hpp"

namespace shardwise::cuda {
namespace {

using Links = std::vector<std::unique_ptr<GpuLink>>;

/// With no link it serves a model of one rank.
class GpuCollective final : public Collective {
 public:
  GpuCollective(const ShardPlan& plan, int rank, CudaBackend& backend, std::unique_ptr<GpuLink> link,
                std::string transport)
      : rank_(rank),
        parts_(plan.shard(rank).mlp_order.part_count),
        published_logits_(rank == 0 ? 0 : padded(plan.shard(rank).vocabulary.size())),
        backend_(backend),
        link_(std::move(link)),
        transport_(std::move(transport)) {}

  int rank() const override { return rank_; }
  std::string transport() const override { return transport_; }

  void reserve(const StepSize& size, int hidden) override {
    hidden_ = hidden;
    partials_ = {};
    partials_ = backend_.allocate(sizeof(float) * parts_ * size.rows * hidden, Use::Workspace);
    if (!link_) return;
    const ShardPlan& plan = link_->group().plan;
    size_t elements = kMaxOutputs;
    for (int rank = 0; rank < plan.ranks(); ++rank) {
      const Shard& shard = plan.shard(rank);
      elements = std::max({elements, static_cast<size_t>(size.rows) * shard.mlp_order.part_count * hidden,
                           static_cast<size_t>(size.outputs) * padded(shard.vocabulary.size())});
    }
    link_->resize_box(sizeof(float) * elements);
  }

  Partials partials(int rows) override { return {dense_rows(partials_.data(), DType::Float32, rows, hidden_), parts_}; }

  void reduce_into(Partials mine, const ResidualUpdate& update) override {
    if (!link_) return update_residual(backend_.queue(), mine, update, nullptr);
    const Exchange exchange = link_->begin(mine.first.rows(0, mine.count * mine.first.count));
    update_residual(backend_.queue(), mine, update, &exchange);
  }

  void gather_logits(Rows logits) override {
    if (!link_) return;
    const Rows mine = logits.columns(0, published_logits_);
    cuda::gather_logits(backend_.queue(), link_->begin(mine), mine, logits);
  }

  void broadcast_tokens(int32_t* tokens, int count) override {
    if (!link_) return;
    const Rows words = dense_rows(tokens, DType::Float32, 1, round_up(count, 4));  // Copied, never computed with.
    const Rows mine = words.rows(0, rank_ == 0 ? 1 : 0);
    cuda::broadcast_tokens(backend_.queue(), link_->begin(mine), mine, words);
  }

  void check() const override {
    if (!link_) return;
    Alarm& alarm = *link_->group().alarm.data<Alarm>();
    const int32_t cause = std::atomic_ref(alarm.cause).load();
    if (cause == Alarm::TimedOut) fail_timeout(alarm.waiter, alarm.missing, link_->group().barrier.timeout());
    if (cause == Alarm::Aborted) fail(ErrorKind::State, "rank ", rank_, " stopped because another rank failed");
  }

  void abort() noexcept override {
    if (!link_) return;
    std::atomic_ref(link_->group().alarm.data<Alarm>()->cause).store(Alarm::Aborted);
    link_->group().barrier.abort();
  }

 private:
  int rank_;
  int parts_;
  int published_logits_;
  CudaBackend& backend_;
  std::unique_ptr<GpuLink> link_;
  std::string transport_;
  Buffer partials_;
  int hidden_ = 0;
};

bool enable_peer_access(const std::vector<CudaBackend*>& backends) {
  for (CudaBackend* from : backends) {
    from->activate();
    for (const CudaBackend* to : backends) {
      if (to->ordinal() == from->ordinal()) continue;
      const cudaError_t status = cudaDeviceEnablePeerAccess(to->ordinal(), 0);
      cudaGetLastError();
      if (status != cudaSuccess && status != cudaErrorPeerAccessAlreadyEnabled) return false;
    }
  }
  return true;
}

/// Queues `work` on every rank, then waits for all.
void run_on_all(const Links& links, FunctionRef<void(Queue&, GpuLink&)> work) {
  for (const auto& link : links) {
    link->backend().activate();
    work(link->backend().queue(), *link);
  }
  for (const auto& link : links) link->backend().queue().synchronize();
}

// Drivers can report peer access that does not work.
bool carries_data(const Links& links) {
  const Buffer broken = pinned_memory(sizeof(int32_t));
  run_on_all(links, [](Queue& queue, GpuLink& link) { write_link_pattern(queue, link.describe()); });
  run_on_all(links,
             [&](Queue& queue, GpuLink& link) { check_link_pattern(queue, link.describe(), broken.data<int32_t>()); });
  return *broken.data<int32_t>() == 0;
}

// Spinning needs the ranks' kernels to run at the same time. Those of ranks that share a GPU may not: under a
// profiler, or when their streams share one of its hardware queues, which the second meeting brings out.
bool can_spin(const Links& links) {
  constexpr uint64_t kPatienceNs = 200'000'000;
  const auto meet_twice = [&](bool spins) {
    run_on_all(links, [&](Queue& queue, GpuLink& link) {
      Exchange exchange = link.describe();
      exchange.spins = spins;
      exchange.timeout_ns = kPatienceNs;
      for (int meeting = 0; meeting < 2; ++meeting) {
        queue.fence();
        broadcast_tokens(queue, exchange, {}, {});
      }
    });
  };
  meet_twice(false);  // Loads the kernel.
  meet_twice(true);
  run_on_all(links, [](Queue&, GpuLink& link) { link.reset(); });
  return std::exchange(*links.front()->group().alarm.data<Alarm>(), {}).cause == Alarm::None;
}

Links make_links(const ShardPlan& plan, const std::vector<CudaBackend*>& backends, Medium medium, Seconds timeout) {
  const auto group = std::make_shared<GpuGroup>(plan, backends, medium, timeout);
  const auto sharers = [&](const CudaBackend* backend) {
    return static_cast<int>(std::ranges::count(backends, backend->ordinal(), &CudaBackend::ordinal));
  };
  for (CudaBackend* backend : backends) {  // One spinning block can take a whole multiprocessor.
    group->spin_blocks = std::clamp(backend->queue().multiprocessors() / sharers(backend), 1, group->spin_blocks);
  }
  Links links;
  for (CudaBackend* backend : backends) {
    backend->activate();
    const bool shares_device = sharers(backend) > 1;
    links.push_back(std::make_unique<GpuLink>(group, static_cast<int>(links.size()), *backend, shares_device));
  }
  return links;
}

Links make_working_links(const ShardPlan& plan, const std::vector<CudaBackend*>& backends, Seconds timeout) {
  const auto forced = environment("SHARDWISE_GPU_TRANSPORT");
  if (forced && *forced != "host") {
    fail(ErrorKind::Config, "SHARDWISE_GPU_TRANSPORT=", *forced, " is unknown; set it to host, or unset it");
  }
  for (const Medium medium : {Medium::PeerMemory, Medium::HostMemory}) {
    if (medium == Medium::PeerMemory && (forced || !enable_peer_access(backends))) continue;
    Links links = make_links(plan, backends, medium, timeout);
    if (carries_data(links)) return links;
  }
  fail(ErrorKind::Device, "the GPUs cannot exchange data, even through host memory; use tp=1 or device=\"cpu\"");
}

}  // namespace

std::vector<std::unique_ptr<Collective>> connect_gpus(const ShardPlan& plan, const std::vector<CudaBackend*>& backends,
                                                      Seconds timeout) {
  std::vector<std::unique_ptr<Collective>> collectives;
  if (plan.ranks() == 1) {
    backends.front()->use_graphs([&queue = backends.front()->queue()](cudaGraphExec_t graph) { queue.replay(graph); });
    collectives.push_back(std::make_unique<GpuCollective>(plan, 0, *backends.front(), nullptr, "none"));
    return collectives;
  }
  Links links = make_working_links(plan, backends, timeout);
  const bool spins = can_spin(links);
  GpuGroup& group = links.front()->group();
  const std::string transport = str_cat(group.medium == Medium::PeerMemory ? "peer memory" : "pinned host memory",
                                        spins ? "" : ", ordered by events");
  for (int rank = 0; rank < plan.ranks(); ++rank) {
    if (spins)
      backends[rank]->use_graphs([&group, rank](cudaGraphExec_t graph) { group.launch_together(rank, graph); });
    collectives.push_back(
        std::make_unique<GpuCollective>(plan, rank, *backends[rank], std::move(links[rank]), transport));
  }
  return collectives;
}

}  // namespace shardwise::cuda
