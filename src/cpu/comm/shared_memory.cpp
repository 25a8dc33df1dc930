// A box holds two sets of partial sums, which all-reduces use in turn: nobody can be two meetings ahead of a
// reader, so one meeting each is enough. A broadcast takes a turn too. After them come the logits of any rank but 0.

#include "cpu/comm/shared_memory.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace shardwise {

SharedMemoryCollective::SharedMemoryCollective(std::shared_ptr<SharedMemoryGroup> group, int rank,
                                               cpu::CpuBackend& backend)
    : group_(std::move(group)), rank_(rank), backend_(backend), terms_(group_->plan.slots.size()) {}

size_t SharedMemoryCollective::bytes_for(const CollectivePlan& plan, int rank, const StepSize& size, int hidden) {
  const size_t each_output = rank == 0 ? 0 : sizeof(float) * plan.shares[rank].vocabulary.size();
  return 2 * plan.shares[rank].partials_bytes(size.rows, hidden) + each_output * size.outputs;
}

void SharedMemoryCollective::reserve(const StepSize& size, int hidden) {
  size_ = size;
  hidden_ = hidden;
  box_ = {};
  blocks_.clear();
  const size_t bytes = bytes_for(group_->plan, rank_, size, hidden);
  if (group_->team->is_alone()) {
    box_ = backend_.allocate(bytes, Use::Workspace);
  } else {
    blocks_.resize(group_->plan.ranks());
    blocks_[rank_] = SharedBlock(bytes);
    box_ = backend_.count(blocks_[rank_].data(), bytes, Use::Workspace);
  }
  group_->boxes[rank_] = box_.data();
}

void SharedMemoryCollective::connect() {
  if (blocks_.empty()) return;
  const auto handles = group_->team->gather<SharedBlock::Handle>({blocks_[rank_].handle()});
  group_->team->agree([&] {
    for (int other = 0; other < std::ssize(handles); ++other) {
      if (other != rank_) blocks_[other] = SharedBlock(handles[other]);
      group_->boxes[other] = blocks_[other].data();
    }
  });
}

Partials SharedMemoryCollective::partials_of(int rank, int rows) const {
  const CollectivePlan::Share& share = group_->plan.shares[rank];
  std::byte* first = group_->boxes[rank] + turn_ * share.partials_bytes(size_.rows, hidden_);
  return {dense_rows(first, DType::Float32, rows, hidden_), share.parts};
}

std::byte* SharedMemoryCollective::outputs_of(int rank) const {
  return group_->boxes[rank] + 2 * group_->plan.shares[rank].partials_bytes(size_.rows, hidden_);
}

void SharedMemoryCollective::meet() {
  if (group_->team->is_alone()) return group_->threads.arrive_and_wait(rank_);
  group_->team->meet();
}

void SharedMemoryCollective::reduce_into(Partials mine, const ResidualUpdate& update) {
  meet();
  std::ranges::transform(group_->plan.slots, terms_.begin(), [&](const SumSlot& slot) {
    return slot.rank < 0 ? nullptr : partials_of(slot.rank, mine.first.count).part(slot.part).row<const float>(0);
  });
  backend_.sum_and_normalize(terms_, update);
  turn_ = 1 - turn_;
}

void SharedMemoryCollective::gather_logits(Rows logits) {
  const auto shown_by = [&](int rank) {
    return dense_rows(outputs_of(rank), DType::Float32, logits.count, group_->plan.shares[rank].vocabulary.size());
  };
  const auto copy = [](Rows from, Rows to, int width) {
    for (int row = 0; row < from.count; ++row) std::copy_n(from.row<float>(row), width, to.row<float>(row));
  };
  if (rank_ != 0) copy(logits, shown_by(rank_), shown_by(rank_).width);
  meet();
  for (int other = 1; rank_ == 0 && other < group_->plan.ranks(); ++other) {
    const Range columns = group_->plan.shares[other].vocabulary;
    copy(shown_by(other), logits.columns(columns.begin, columns.size()), columns.size());
  }
}

void SharedMemoryCollective::broadcast(int32_t* words, int count) {
  std::byte* shown = partials_of(0, size_.rows).first.data;
  if (rank_ == 0) std::memcpy(shown, words, sizeof(int32_t) * count);
  meet();
  if (rank_ != 0) std::memcpy(words, shown, sizeof(int32_t) * count);
  turn_ = 1 - turn_;
}

}  // namespace shardwise
