#include "cpu/comm/relayed.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardwise {

RelayedCollective::RelayedCollective(CollectivePlan plan, std::shared_ptr<ProcessGroup> process_group,
                                     cpu::CpuBackend& backend)
    : plan_(std::move(plan)),
      process_group_(std::move(process_group)),
      backend_(backend),
      round_(plan_.ranks()),
      expected_(plan_.ranks()),
      terms_(plan_.slots.size()) {}

Partials RelayedCollective::partials_at(std::byte* data, int owner, int rows) const {
  return {dense_rows(data, DType::Float32, rows, hidden_), plan_.shares[owner].parts};
}

void RelayedCollective::transfer(std::span<const std::byte> bytes, bool to_all) {
  size_t used = bytes.size();
  const size_t needed = std::accumulate(expected_.begin(), expected_.end(), used);
  if (round_.memory.bytes().size() < needed) round_.memory = RelayMemory(needed);
  const std::span<std::byte> memory = round_.memory.bytes();
  std::ranges::copy(bytes, memory.begin());
  for (int other = 0; other < ranks(); used += expected_[other++]) {
    round_.to[other] = memory.first(to_all || other == 0 ? bytes.size() : 0);
    round_.from[other] = memory.subspan(used, expected_[other]);
  }
  process_group_->transfer(round_);
}

void RelayedCollective::reserve(const CollectiveSize& size) {
  hidden_ = size.hidden;
  partials_ = {};
  partials_ =
      backend_.allocate(plan_.shares[rank()].partials_bytes(size.rows * size.terms, size.hidden), Use::Workspace);
}

void RelayedCollective::all_reduce_add_norm(Partials mine, const ResidualUpdate& update) {
  const int rows = mine.first.count;
  for (int other = 0; other < plan_.ranks(); ++other)
    expected_[other] = plan_.shares[other].partials_bytes(rows, hidden_);
  transfer({mine.first.data, expected_[rank()]}, true);
  std::ranges::transform(plan_.slots, terms_.begin(), [&](const SumSlot& slot) -> const float* {
    if (slot.rank < 0) return nullptr;
    const Partials theirs = slot.rank == rank() ? mine : partials_at(round_.from[slot.rank].data(), slot.rank, rows);
    return theirs.part(slot.part).row<const float>(0);
  });
  backend_.sum_and_normalize(terms_, update);
}

void RelayedCollective::gather_logits(Rows logits) {
  const auto width = [&](int owner) { return static_cast<size_t>(plan_.shares[owner].vocabulary.size()); };
  for (int other = 0; other < plan_.ranks(); ++other) {
    expected_[other] = rank() == 0 ? sizeof(float) * logits.count * width(other) : 0;
  }
  own_logits_.clear();
  for (int row = 0; rank() != 0 && row < logits.count; ++row) {
    own_logits_.insert(own_logits_.end(), logits.row<float>(row), logits.row<float>(row) + width(rank()));
  }
  transfer(std::as_bytes(std::span(own_logits_)), false);
  for (int other = 1; rank() == 0 && other < plan_.ranks(); ++other) {
    const size_t bytes = sizeof(float) * width(other);
    for (int row = 0; row < logits.count; ++row) {
      std::ranges::copy(round_.from[other].subspan(row * bytes, bytes),
                        logits.at(row, plan_.shares[other].vocabulary.begin));
    }
  }
}

void RelayedCollective::gather(Rows mine, Rows all) {
  const size_t bytes = sizeof(float) * mine.count * mine.width;
  std::ranges::fill(expected_, rank() == 0 ? bytes : 0);
  transfer({mine.data, rank() == 0 ? 0 : bytes}, false);
  for (int other = 1; rank() == 0 && other < ranks(); ++other)
    std::ranges::copy(round_.from[other], all.data + other * bytes);
}

void RelayedCollective::broadcast(int32_t* words, int count) {
  process_group_->broadcast(0, std::as_writable_bytes(std::span(words, count)));
}

}  // namespace shardwise
