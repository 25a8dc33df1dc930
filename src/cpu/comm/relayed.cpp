#include "cpu/comm/relayed.hpp"

#include <algorithm>
#include <utility>

namespace shardwise {

RelayedCollective::RelayedCollective(CollectivePlan plan, std::shared_ptr<ProcessGroup> process_group,
                                     cpu::CpuBackend& backend)
    : plan_(std::move(plan)),
      process_group_(std::move(process_group)),
      backend_(backend),
      expected_(plan_.ranks()),
      terms_(plan_.slots.size()) {}

Partials RelayedCollective::partials_at(std::byte* data, int owner, int rows) const {
  return {dense_rows(data, DType::Float32, rows, hidden_), plan_.shares[owner].parts};
}

void RelayedCollective::reserve(const CollectiveSize& size) {
  hidden_ = size.hidden;
  partials_ = {};
  partials_ =
      backend_.allocate(plan_.shares[rank()].partials_bytes(size.rows * size.terms, size.hidden), Use::Workspace);
}

void RelayedCollective::all_reduce_add_norm(Partials mine, const ResidualUpdate& update) {
  const int rows = mine.first.count;
  Relay& relay = process_group_->relay();
  for (int other = 0; other < plan_.ranks(); ++other)
    expected_[other] = plan_.shares[other].partials_bytes(rows, hidden_);
  relay.transfer({mine.first.data, expected_[rank()]}, Relay::kEveryone, expected_);
  std::ranges::transform(plan_.slots, terms_.begin(), [&](const SumSlot& slot) -> const float* {
    if (slot.rank < 0) return nullptr;
    const Partials theirs = slot.rank == rank() ? mine : partials_at(relay.incoming(slot.rank).data(), slot.rank, rows);
    return theirs.part(slot.part).row<const float>(0);
  });
  backend_.sum_and_normalize(terms_, update);
}

void RelayedCollective::gather_logits(Rows logits) {
  Relay& relay = process_group_->relay();
  const auto width = [&](int owner) { return static_cast<size_t>(plan_.shares[owner].vocabulary.size()); };
  for (int other = 0; other < plan_.ranks(); ++other) {
    expected_[other] = rank() == 0 ? sizeof(float) * logits.count * width(other) : 0;
  }
  own_logits_.clear();
  for (int row = 0; rank() != 0 && row < logits.count; ++row) {
    own_logits_.insert(own_logits_.end(), logits.row<float>(row), logits.row<float>(row) + width(rank()));
  }
  relay.transfer(std::as_bytes(std::span(own_logits_)), 0, expected_);
  for (int other = 1; rank() == 0 && other < plan_.ranks(); ++other) {
    const size_t bytes = sizeof(float) * width(other);
    for (int row = 0; row < logits.count; ++row) {
      std::ranges::copy(relay.incoming(other).subspan(row * bytes, bytes),
                        logits.at(row, plan_.shares[other].vocabulary.begin));
    }
  }
}

void RelayedCollective::gather(Rows mine, Rows all) {
  Relay& relay = process_group_->relay();
  const size_t bytes = sizeof(float) * mine.count * mine.width;
  std::ranges::fill(expected_, rank() == 0 ? bytes : 0);
  relay.transfer({mine.data, rank() == 0 ? 0 : bytes}, 0, expected_);
  for (int other = 1; rank() == 0 && other < ranks(); ++other)
    std::ranges::copy(relay.incoming(other), all.data + other * bytes);
}

void RelayedCollective::broadcast(int32_t* words, int count) {
  process_group_->broadcast(0, std::as_writable_bytes(std::span(words, count)));
}

}  // namespace shardwise
