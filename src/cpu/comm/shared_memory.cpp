// A buffer holds two sets of partial sums, which all-reduces use in turn: nobody can be two barriers ahead of a
// reader, so one barrier each is enough. A broadcast takes a turn too. After them come the logits of any rank but 0.

#include "cpu/comm/shared_memory.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace shardwise {

SharedMemoryCollective::SharedMemoryCollective(CollectivePlan plan, std::shared_ptr<HostPeers> peers, int rank,
                                               cpu::CpuBackend& backend)
    : plan_(std::move(plan)),
      rank_(rank),
      backend_(backend),
      buffer_(std::move(peers), rank, backend),
      terms_(plan_.slots.size()) {}

size_t SharedMemoryCollective::bytes_for(const CollectivePlan& plan, int rank, const CollectiveSize& size) {
  const size_t each_output = rank == 0 ? 0 : sizeof(float) * plan.shares[rank].vocabulary.size();
  return 2 * plan.shares[rank].partials_bytes(size.rows * size.terms, size.hidden) +
         std::max(each_output * size.whole_rows, rank == 0 ? 0 : sizeof(float) * kMaxGatheredWords * size.outputs);
}

void SharedMemoryCollective::reserve(const CollectiveSize& size) {
  size_ = size;
  hidden_ = size.hidden;
  buffer_.reserve(bytes_for(plan_, rank_, size));
}

Partials SharedMemoryCollective::partials_of(int rank, int rows) const {
  const CollectivePlan::Share& share = plan_.shares[rank];
  std::byte* first = buffer_.of(rank) + parity_ * share.partials_bytes(size_.rows * size_.terms, hidden_);
  return {dense_rows(first, DType::Float32, rows, hidden_), share.parts};
}

std::byte* SharedMemoryCollective::outputs_of(int rank) const {
  return buffer_.of(rank) + 2 * plan_.shares[rank].partials_bytes(size_.rows * size_.terms, hidden_);
}

void SharedMemoryCollective::all_reduce_add_norm(Partials mine, const ResidualUpdate& update) {
  buffer_.barrier();
  std::ranges::transform(plan_.slots, terms_.begin(), [&](const SumSlot& slot) {
    return slot.rank < 0 ? nullptr : partials_of(slot.rank, mine.first.count).part(slot.part).row<const float>(0);
  });
  backend_.sum_and_normalize(terms_, update);
  parity_ = 1 - parity_;
}

void SharedMemoryCollective::gather_logits(Rows logits) {
  const auto shown_by = [&](int rank) {
    return dense_rows(outputs_of(rank), DType::Float32, logits.count, plan_.shares[rank].vocabulary.size());
  };
  const auto copy = [](Rows from, Rows to, int width) {
    for (int row = 0; row < from.count; ++row) std::copy_n(from.row<float>(row), width, to.row<float>(row));
  };
  if (rank_ != 0) copy(logits, shown_by(rank_), shown_by(rank_).width);
  buffer_.barrier();
  for (int other = 1; rank_ == 0 && other < plan_.ranks(); ++other) {
    const Range columns = plan_.shares[other].vocabulary;
    copy(shown_by(other), logits.columns(columns.begin, columns.size()), columns.size());
  }
}

void SharedMemoryCollective::gather(Rows mine, Rows all) {
  const size_t bytes = sizeof(float) * mine.count * mine.width;
  if (rank_ != 0) std::memcpy(outputs_of(rank_), mine.data, bytes);
  buffer_.barrier();
  for (int other = 1; rank_ == 0 && other < ranks(); ++other)
    std::memcpy(all.data + other * bytes, outputs_of(other), bytes);
  buffer_.barrier();
}

void SharedMemoryCollective::broadcast(int32_t* words, int count) {
  std::byte* shown = partials_of(0, size_.rows).first.data;
  if (rank_ == 0) std::memcpy(shown, words, sizeof(int32_t) * count);
  buffer_.barrier();
  if (rank_ != 0) std::memcpy(words, shown, sizeof(int32_t) * count);
  parity_ = 1 - parity_;
}

}  // namespace shardwise
