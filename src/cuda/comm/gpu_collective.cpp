#include "cuda/comm/gpu_collective.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "core/errors.hpp"
#include "core/host.hpp"
#include "cuda/comm/gpu_link.hpp"

namespace shardwise::cuda {
namespace {

using Links = std::vector<std::unique_ptr<GpuLink>>;

/// With no link it serves a model of one rank.
class GpuCollective final : public Collective {
 public:
  GpuCollective(const CollectivePlan& plan, int rank, CudaBackend& backend, std::unique_ptr<GpuLink> link,
                std::string transport)
      : rank_(rank),
        share_(plan.shares[rank]),
        published_logits_(rank == 0 ? 0 : padded(plan.shares[rank].vocabulary.size())),
        backend_(backend),
        link_(std::move(link)),
        transport_(std::move(transport)) {}

  int rank() const override { return rank_; }
  std::string transport() const override { return transport_; }

  void reserve(const StepSize& size, int hidden) override {
    hidden_ = hidden;
    partials_ = {};
    partials_ = backend_.allocate(share_.partials_bytes(size.rows, hidden), Use::Workspace);
    if (link_) link_->resize_buffer(half_buffer_bytes(link_->group().plan, size, hidden));
  }

  void connect() override {
    if (link_) link_->connect();
  }

  Partials partials(int rows) override {
    return {dense_rows(partials_.data(), DType::Float32, rows, hidden_), share_.parts};
  }

  void all_reduce_add_norm(Partials mine, const ResidualUpdate& update) override {
    if (!link_) return update_residual(backend_.stream(), mine, update, nullptr);
    const Exchange exchange = link_->begin(mine.first.rows(0, mine.count * mine.first.count));
    update_residual(backend_.stream(), mine, update, &exchange);
  }

  void gather_logits(Rows logits) override {
    if (!link_) return;
    const Rows mine = logits.columns(0, published_logits_);
    cuda::gather_logits(backend_.stream(), link_->begin(mine), mine, logits);
  }

  void broadcast(int32_t* words, int count) override {
    if (!link_) return;
    const Rows all = dense_rows(words, DType::Float32, 1, round_up(count, 4));  // Copied, never computed with.
    const Rows mine = all.rows(0, rank_ == 0 ? 1 : 0);
    cuda::broadcast(backend_.stream(), link_->begin(mine), mine, all);
  }

  void check() const override {
    if (!link_) return;
    AbortFlag& abort_flag = *link_->group().abort_flag.data<AbortFlag>();
    const int32_t cause = std::atomic_ref(abort_flag.cause).load();
    if (cause == AbortFlag::TimedOut) {
      fail(ErrorKind::Timeout,
           timeout_message(abort_flag.waiter, abort_flag.missing, link_->group().barrier.timeout()));
    }
    if (cause != AbortFlag::Aborted) return;
    link_->group().process_group->check();
    fail(ErrorKind::State, kAnotherRankFailed);
  }

  void abort() noexcept override {
    if (!link_) return;
    link_->group().abort_waits();
    link_->group().barrier.abort();
  }

 private:
  int rank_;
  CollectivePlan::Share share_;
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
void run_on_all(const Links& links, FunctionRef<void(Stream&, GpuLink&)> work) {
  for (const auto& link : links) {
    link->backend().activate();
    work(link->backend().stream(), *link);
  }
  for (const auto& link : links) link->backend().stream().synchronize();
  links.front()->group().process_group->barrier();
}

// Drivers can report peer access that does not work.
bool carries_data(const Links& links) {
  const Buffer broken = pinned_memory(sizeof(int32_t));
  run_on_all(links, [](Stream& stream, GpuLink& link) { write_link_pattern(stream, link.describe()); });
  run_on_all(links, [&](Stream& stream, GpuLink& link) {
    check_link_pattern(stream, link.describe(), broken.data<int32_t>());
  });
  return links.front()->group().process_group->all_reduce_min(*broken.data<int32_t>() == 0 ? 1 : 0) == 1;
}

// Spinning needs the ranks' kernels to run at the same time. Those of ranks that share a GPU may not: under a
// profiler, or when their streams share one of its hardware queues, which the second barrier brings out.
bool can_spin(const Links& links) {
  constexpr uint64_t kPatienceNs = 200'000'000;
  const auto two_barriers = [&](bool spins) {
    run_on_all(links, [&](Stream& stream, GpuLink& link) {
      Exchange exchange = link.describe();
      exchange.spins = spins;
      exchange.timeout_ns = kPatienceNs;
      for (int round = 0; round < 2; ++round) {
        stream.fence();
        broadcast(stream, exchange, {}, {});
      }
    });
  };
  two_barriers(false);  // Loads the kernel.
  two_barriers(true);
  run_on_all(links, [](Stream&, GpuLink& link) { link.reset(); });
  const GpuGroup& group = links.front()->group();
  return group.process_group->all_reduce_min(
             std::exchange(*group.abort_flag.data<AbortFlag>(), {}).cause == AbortFlag::None ? 1 : 0) == 1;
}

/// What joining the ranks starts from.
struct Ends {
  const CollectivePlan& plan;
  const std::vector<CudaBackend*>& backends;
  const std::shared_ptr<ProcessGroup>& process_group;
  Seconds timeout;
  std::vector<std::string> gpu_ids;  // Of every rank.

  int sharers(const CudaBackend* backend) const {
    return static_cast<int>(std::ranges::count(gpu_ids, backend->gpu_id()));
  }
};

Links make_links(const Ends& ends, Medium medium) {
  int spin_blocks = kExchangeBlocks;
  // A spinning block can take a whole multiprocessor, and a cluster needs several free ones side by side.
  for (CudaBackend* backend : ends.backends) {
    spin_blocks = std::clamp(backend->stream().multiprocessors() / (2 * ends.sharers(backend)), 1, spin_blocks);
  }
  spin_blocks = ends.process_group->all_reduce_min(spin_blocks);
  Links links;
  ends.process_group->agree([&] {
    const auto group = std::make_shared<GpuGroup>(ends.plan, ends.backends, ends.process_group, medium, ends.timeout);
    group->spin_blocks = spin_blocks;
    for (CudaBackend* backend : ends.backends) {
      backend->activate();
      const int rank = ends.process_group->rank() + static_cast<int>(links.size());
      links.push_back(std::make_unique<GpuLink>(group, rank, *backend, ends.sharers(backend) > 1));
    }
  });
  links.front()->connect();
  return links;
}

/// Empty if the ranks cannot reach each other's memory.
Links try_peer_memory(const Ends& ends) {
  if (!enable_peer_access(ends.backends)) return {};
  try {
    Links links = make_links(ends, Medium::PeerMemory);
    if (carries_data(links)) return links;
  } catch (const Error& error) {  // Between processes, only opening the memory shows whether that is possible.
    if (error.kind() != ErrorKind::Device || ends.process_group->is_alone()) throw;
  }
  return {};
}

Links make_working_links(const Ends& ends) {
  const auto forced = environment("SHARDWISE_GPU_TRANSPORT");
  if (forced && *forced != "host") {
    fail(ErrorKind::Config, "SHARDWISE_GPU_TRANSPORT=", *forced, " is unknown; set it to host, or unset it");
  }
  if (ends.process_group->all_reduce_min(forced ? 0 : 1) == 1) {
    if (Links links = try_peer_memory(ends); !links.empty()) return links;
  }
  if (Links links = make_links(ends, Medium::HostMemory); carries_data(links)) return links;
  fail(ErrorKind::Device, "the GPUs cannot exchange data, even through host memory; use tp=1 or device=\"cpu\"");
}

/// Processes take turns on a GPU that they share, so each barrier would cost a time slice. SHARDWISE_GPU_SPIN makes
/// them spin all the same, so that one GPU can test what runs on several.
bool should_spin(const Ends& ends) {
  if (ends.process_group->is_alone()) return true;
  return ends.process_group->all_reduce_min(
             ends.sharers(ends.backends.front()) == 1 || environment("SHARDWISE_GPU_SPIN") ? 1 : 0) == 1;
}

}  // namespace

std::vector<std::unique_ptr<Collective>> connect_gpus(const CollectivePlan& plan,
                                                      const std::vector<CudaBackend*>& backends,
                                                      const std::shared_ptr<ProcessGroup>& process_group,
                                                      Seconds timeout) {
  // Ranks must agree on which steps are graphs, because graphs wait for each other in another way.
  int graph_rows = kMaxGraphRows;
  for (const CudaBackend* backend : backends) graph_rows = std::min(graph_rows, backend->capturable_rows());
  graph_rows = process_group->all_reduce_min(graph_rows);

  std::vector<std::unique_ptr<Collective>> collectives;
  if (plan.ranks() == 1) {
    backends.front()->use_graphs(
        [&stream = backends.front()->stream()](cudaGraphExec_t graph) { stream.replay(graph); }, graph_rows, true);
    collectives.push_back(std::make_unique<GpuCollective>(plan, 0, *backends.front(), nullptr, "none"));
    return collectives;
  }
  Ends ends{plan, backends, process_group, timeout, process_group->all_gather(backends.front()->gpu_id())};
  for (size_t index = 1; index < backends.size(); ++index) ends.gpu_ids.push_back(backends[index]->gpu_id());

  Links links = make_working_links(ends);
  const bool spins = should_spin(ends) && can_spin(links);
  GpuGroup& group = links.front()->group();
  const std::string transport = str_cat(group.medium == Medium::PeerMemory ? "peer memory" : "pinned host memory",
                                        spins                       ? ""
                                        : process_group->is_alone() ? ", ordered by events"
                                                                    : ", ordered by the host");
  for (size_t index = 0; index < backends.size(); ++index) {
    const int rank = process_group->rank() + static_cast<int>(index);
    if (spins)
      backends[index]->use_graphs([&group, rank](cudaGraphExec_t graph) { group.launch_together(rank, graph); },
                                  graph_rows, false);
    collectives.push_back(
        std::make_unique<GpuCollective>(plan, rank, *backends[index], std::move(links[index]), transport));
  }
  return collectives;
}

}  // namespace shardwise::cuda
