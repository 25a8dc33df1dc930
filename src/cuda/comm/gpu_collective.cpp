#include "cuda/comm/gpu_collective.hpp"

#include <algorithm>

namespace shardwise::cuda {

void LoneCollective::reserve(const CollectiveSize& size) {
  hidden_ = size.hidden;
  partials_ = {};
  partials_ = backend_.allocate(sizeof(float) * size.rows * size.terms * size.hidden, Use::Workspace);
}

void LoneCollective::all_reduce_add_norm(Partials mine, const ResidualUpdate& update) {
  backend_.update_alone(mine, update);
}

TransportInfo GpuCollective::transport() const {
  TransportInfo info = transport_of(group().medium);
  info.waits_outside_kernels = group().spinning == Spinning::Never;
  if (info.waits_outside_kernels)
    info.name += group().process_group->is_alone() ? ", ordered by events" : ", ordered by the host";
  return info;
}

void GpuCollective::reserve(const CollectiveSize& size) {
  hidden_ = size.hidden;
  one_shot_rows_ = one_shot_rows(group().medium, ranks(), size);
  partials_ = {};
  link_.reserve(size);
  if (group().medium == Medium::PeerMemory) return;
  partials_ =
      backend_.allocate(group().plan.shares[rank_].partials_bytes(size.rows * size.terms, hidden_), Use::Workspace);
}

Partials GpuCollective::partials(int rows) {
  std::byte* data = group().medium == Medium::PeerMemory ? link_.symmetric_partials() : partials_.data();
  return {dense_rows(data, DType::Float32, rows, hidden_), group().plan.shares[rank_].parts};
}

void GpuCollective::all_reduce_add_norm(Partials mine, const ResidualUpdate& update) {
  if (!is_one_shot(update.residual)) {
    reduce_scatter(mine, update);
    return all_gather(update.normed);
  }
  const Exchange exchange = link_.describe();
  if (!exchange.spins) {
    publish_packets(backend_.stream(), exchange, mine);
    link_.barrier();
  }
  reduce_one_shot(backend_.stream(), mine, update, exchange);
}

void GpuCollective::reduce_scatter(Partials mine, const ResidualUpdate& update) {
  const Exchange exchange = link_.describe();
  const int tokens = update.residual.count;
  const bool copies = group().medium == Medium::HostMemory;
  const int chunks = copies ? chunks_through_host(tokens) : 1;
  if (copies) publish_partials(backend_.stream(), exchange, mine, tokens, {0, chunks});
  for (int index = 0; index < chunks; ++index) {
    link_.barrier();
    reduce_own_rows(backend_.stream(), mine, update, exchange,
                    {.rows = Chunk{index, chunks}.of(own(update.residual)),
                     .held = {0, tokens},
                     .stages_normed = true,
                     .published = {index + 1, index + 1 < chunks ? chunks : 0}});
  }
}

void GpuCollective::all_gather(Rows rows) {
  link_.barrier();
  all_gather_rows(backend_.stream(), link_.describe(), rows);
}

void GpuCollective::normalize(const ResidualUpdate& update) {
  if (is_one_shot(update.residual)) return backend_.normalize(update);
  reduce_own_rows(backend_.stream(), {.count = 0}, update, link_.describe(),
                  {.rows = own(update.residual), .stages_normed = true});
  all_gather(update.normed);
}

void GpuCollective::all_gather_residual(Rows residual) {
  if (is_one_shot(residual)) return;
  publish(backend_.stream(), link_.describe(), owned_rows(residual, ranks(), rank_));
  all_gather(residual);
}

Exchange GpuCollective::begin(Rows mine) {
  const Exchange exchange = link_.describe();
  if (exchange.spins) return exchange;
  publish(backend_.stream(), exchange, mine);
  link_.barrier();
  return exchange;
}

void GpuCollective::gather_logits(Rows logits) {
  const Rows mine = logits.columns(0, rank_ == 0 ? 0 : padded(group().plan.shares[rank_].vocabulary.size()));
  cuda::gather_logits(backend_.stream(), begin(mine), mine, logits);
}

void GpuCollective::gather(Rows mine, Rows all) {
  if (rank_ == 0) mine.width = 0;
  cuda::gather(backend_.stream(), begin(mine), mine, all);
}

void GpuCollective::broadcast(int32_t* words, int count) {
  const auto most = static_cast<int>(std::min<size_t>(link_.describe().layout.staging_half / sizeof(int32_t), 1 << 30));
  for (int first = 0; first < count; first += most) {
    // Copied, never computed with.
    const Rows all = dense_rows(words + first, DType::Float32, 1, round_up(std::min(most, count - first), 4));
    const Rows mine = all.rows(0, rank_ == 0 ? 1 : 0);
    cuda::broadcast(backend_.stream(), begin(mine), mine, all);
  }
}

void GpuCollective::abort() noexcept {
  group().watchdog->abort_waits();
  group().barrier.abort();
}

}  // namespace shardwise::cuda
