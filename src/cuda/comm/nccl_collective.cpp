#include "cuda/comm/nccl_collective.hpp"

#include <utility>

namespace shardwise::cuda {

NcclCollective::NcclCollective(CollectivePlan plan, const std::shared_ptr<ProcessGroup>& process_group,
                               CudaBackend& backend, bool reproducible, const std::vector<std::string>& folders,
                               Seconds timeout)
    : plan_(std::move(plan)),
      process_group_(process_group),
      backend_(backend),
      keeps_order_(reproducible),
      peers_(plan_.ranks()),
      nccl_(process_group, backend, folders, timeout) {}

void NcclCollective::reserve(const StepSize& size, int hidden) {
  hidden_ = hidden;
  partials_ = {};
  buffers_ = {};
  partials_ = backend_.allocate(plan_.shares[rank()].partials_bytes(size.rows, hidden), Use::Workspace);
  const size_t buffer_bytes = half_buffer_bytes(plan_, size, keeps_order_ ? hidden : 0);
  buffers_ = backend_.allocate(buffer_bytes * plan_.ranks(), Use::Workspace);
  for (int other = 0; other < plan_.ranks(); ++other) {
    peers_[other] = {.buffer = buffers_.data() + other * buffer_bytes, .vocabulary = plan_.shares[other].vocabulary};
  }

  const auto peers = std::as_bytes(std::span(peers_));
  const auto slots = std::as_bytes(std::span(plan_.slots));
  tables_ = backend_.allocate(sizeof(EpochCounter) + peers.size() + slots.size(), Use::Workspace);
  std::byte* const peers_at = tables_.data() + sizeof(EpochCounter);
  backend_.stream().clear(tables_.data(), sizeof(EpochCounter));
  backend_.upload(peers, peers_at);
  backend_.upload(slots, peers_at + peers.size());
  exchange_ = {.rank = rank(),
               .ranks = plan_.ranks(),
               .peers = reinterpret_cast<Peer*>(peers_at),
               .slots = reinterpret_cast<SumSlot*>(peers_at + peers.size()),
               .slot_count = static_cast<int>(plan_.slots.size()),
               .counter = tables_.data<EpochCounter>()};
}

Partials NcclCollective::partials(int rows) {
  return {dense_rows(partials_.data(), DType::Float32, rows, hidden_), plan_.shares[rank()].parts};
}

void NcclCollective::all_reduce_add_norm(Partials mine, const ResidualUpdate& update) {
  const size_t values = static_cast<size_t>(mine.first.count) * hidden_;
  if (!keeps_order_) {
    nccl_.sum(mine.first.row<float>(0), values);
    return update_residual(backend_.stream(), mine, update, nullptr);
  }
  std::vector<Nccl::Message> sent;
  std::vector<Nccl::Message> received;
  for (int other = 0; other < plan_.ranks(); ++other) {
    if (other == rank()) continue;
    sent.push_back({other, mine.first.data, sizeof(float) * values * mine.count});
    received.push_back({other, peers_[other].buffer, sizeof(float) * values * plan_.shares[other].parts});
  }
  nccl_.transfer(sent, received);
  update_residual(backend_.stream(), mine, update, &exchange_);
}

void NcclCollective::gather_logits(Rows logits) {
  const auto message = [&](int owner, int other_end) {
    return Nccl::Message{other_end, peers_[owner].buffer,
                         sizeof(float) * logits.count * padded(peers_[owner].vocabulary.size())};
  };
  if (rank() != 0) {
    publish(backend_.stream(), exchange_, logits.columns(0, padded(peers_[rank()].vocabulary.size())));
    return nccl_.transfer({message(rank(), 0)}, {});
  }
  std::vector<Nccl::Message> received;
  for (int other = 1; other < plan_.ranks(); ++other) received.push_back(message(other, other));
  nccl_.transfer({}, received);
  cuda::gather_logits(backend_.stream(), exchange_, {}, logits);
}

void NcclCollective::broadcast(int32_t* words, int count) {
  nccl_.broadcast(reinterpret_cast<std::byte*>(words), sizeof(int32_t) * count);
}

}  // namespace shardwise::cuda
