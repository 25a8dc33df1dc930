#include "cuda/comm/nccl_collective.hpp"

#include <utility>

namespace shardwise::cuda {
namespace {

Nccl::Message message_of(int other, Rows dense) {
  return {other, dense.data, size_of(dense.dtype) * dense.count * dense.width};
}

}  // namespace

NcclCollective::NcclCollective(CollectivePlan plan, const std::shared_ptr<ProcessGroup>& process_group,
                               CudaBackend& backend, const GpuOptions& options, int graph_rows)
    : plan_(std::move(plan)),
      process_group_(process_group),
      backend_(backend),
      keeps_order_(options.reproducible),
      peers_(plan_.ranks()),
      nccl_(process_group, backend, options.library_folders, options.timeout) {
  for (auto* messages : {&sent_, &received_}) messages->reserve(size_t{kMaxParts} * ranks());
  if (nccl_.can_be_captured())
    backend.use_graphs([this](cudaGraphExec_t graph) { nccl_.replay(graph); }, graph_rows, false);
}

void NcclCollective::reserve(const CollectiveSize& size) {
  hidden_ = size.hidden;
  one_shot_rows_ = one_shot_rows(Medium::Nccl, ranks(), size);
  partials_ = {};
  buffers_ = {};
  partials_ = backend_.allocate(plan_.shares[rank()].partials_bytes(size.rows * size.terms, hidden_), Use::Workspace);
  const int summed = std::max(std::min(size.rows, one_shot_rows_), ceil_div(size.rows, ranks()));
  const size_t buffer_bytes =
      std::max(gathered_bytes(plan_, size), keeps_order_ ? most_partials_bytes(plan_, size, summed) : 0);
  buffers_ = backend_.allocate(buffer_bytes * ranks(), Use::Workspace);
  for (int other = 0; other < ranks(); ++other)
    peers_[other] = {.buffer = buffers_.data() + other * buffer_bytes, .vocabulary = plan_.shares[other].vocabulary};

  const auto peers = std::as_bytes(std::span(peers_));
  const std::vector<SumSlot> listed = kernel_slots(plan_);
  const auto slots = std::as_bytes(std::span(listed));
  tables_ = backend_.allocate(sizeof(EpochCounter) + peers.size() + slots.size(), Use::Workspace);
  std::byte* const peers_at = tables_.data() + sizeof(EpochCounter);
  backend_.stream().clear(tables_.data(), sizeof(EpochCounter));
  backend_.upload(peers, peers_at);
  backend_.upload(slots, peers_at + peers.size());
  backend_.stream().synchronize();
  exchange_ = {.rank = rank(),
               .ranks = ranks(),
               .peers = reinterpret_cast<Peer*>(peers_at),
               .slots = reinterpret_cast<SumSlot*>(peers_at + peers.size()),
               .slot_count = static_cast<int>(listed.size()),
               .counter = tables_.data<EpochCounter>()};
}

Partials NcclCollective::partials(int rows) {
  return {dense_rows(partials_.data(), DType::Float32, rows, hidden_), plan_.shares[rank()].parts};
}

Range NcclCollective::summed_by(int rank, Rows residual) const {
  return is_two_shot(residual) ? owned_rows(residual.count, ranks(), rank) : Range{0, residual.count};
}

void NcclCollective::all_reduce_add_norm(Partials mine, const ResidualUpdate& update) {
  if (!keeps_order_) {
    nccl_.sum(mine.first.row<float>(0), static_cast<size_t>(mine.first.count) * mine.first.width);
    return update_residual(backend_.stream(), mine, update);
  }
  const Range own = summed_by(rank(), update.residual);
  sent_.clear();
  received_.clear();
  for (int other = 0; other < ranks(); ++other) {
    if (other == rank()) continue;
    const Range theirs = summed_by(other, update.residual);
    const Partials brought{
        dense_rows(peers_[other].buffer, DType::Float32, own.size() * update.terms, mine.first.width)};
    for (int part = 0; part < mine.count; ++part)
      sent_.push_back(
          message_of(other, mine.part(part).rows(theirs.begin * update.terms, theirs.size() * update.terms)));
    for (int part = 0; part < plan_.shares[other].parts; ++part)
      received_.push_back(message_of(other, brought.part(part)));
  }
  nccl_.transfer(sent_, received_);
  reduce_own_rows(backend_.stream(), mine, update, exchange_, {.rows = own, .held = own});
  if (is_two_shot(update.residual)) all_gather(update.normed);
}

void NcclCollective::all_gather(Rows rows) {
  sent_.clear();
  received_.clear();
  for (int other = 0; other < ranks(); ++other) {
    if (other == rank()) continue;
    sent_.push_back(message_of(other, owned_rows(rows, ranks(), rank())));
    received_.push_back(message_of(other, owned_rows(rows, ranks(), other)));
  }
  nccl_.transfer(sent_, received_);
}

void NcclCollective::normalize(const ResidualUpdate& update) {
  if (!is_two_shot(update.residual)) return backend_.normalize(update);
  reduce_own_rows(backend_.stream(), {.count = 0}, update, exchange_, {.rows = summed_by(rank(), update.residual)});
  all_gather(update.normed);
}

void NcclCollective::all_gather_residual(Rows residual) {
  if (is_two_shot(residual)) all_gather(residual);
}

void NcclCollective::gather_logits(Rows logits) {
  const auto staged = [&](int owner) {
    return dense_rows(peers_[owner].buffer, DType::Float32, logits.count, padded(peers_[owner].vocabulary.size()));
  };
  if (rank() != 0) {
    publish(backend_.stream(), exchange_, logits.columns(0, staged(rank()).width));
    return nccl_.transfer({{message_of(0, staged(rank()))}}, {});
  }
  received_.clear();
  for (int other = 1; other < ranks(); ++other) received_.push_back(message_of(other, staged(other)));
  nccl_.transfer({}, received_);
  cuda::gather_logits(backend_.stream(), exchange_, {}, logits);
}

void NcclCollective::gather(Rows mine, Rows all) {
  if (rank() != 0) return nccl_.transfer({{message_of(0, mine)}}, {});
  received_.clear();
  for (int other = 1; other < ranks(); ++other)
    received_.push_back(message_of(other, all.rows(other * mine.count, mine.count)));
  nccl_.transfer({}, received_);
}

void NcclCollective::broadcast(int32_t* words, int count) {
  nccl_.broadcast(reinterpret_cast<std::byte*>(words), sizeof(int32_t) * count);
}

void NcclStageLink::shift(std::span<const std::byte> sent, std::span<std::byte> received) {
  const int rank = process_group_->rank();
  nccl_.transfer({{{rank + ranks_each_, const_cast<std::byte*>(sent.data()), sent.size()}}},
                 {{{rank - ranks_each_, received.data(), received.size()}}});
}

}  // namespace shardwise::cuda
