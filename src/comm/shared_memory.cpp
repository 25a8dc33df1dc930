#include "comm/shared_memory.hpp"

#include <algorithm>
#include <utility>

namespace shardwise {

SharedMemoryCollective::SharedMemoryCollective(std::shared_ptr<SharedMemoryGroup> group, int rank,
                                               cpu::CpuBackend& backend)
    : group_(std::move(group)),
      rank_(rank),
      parts_(group_->plan.shard(rank).mlp_order.part_count),
      backend_(backend),
      terms_(group_->plan.slots().size()) {}

void SharedMemoryCollective::reserve(const StepSize& size, int hidden) {
  hidden_ = hidden;
  partials_ = {};
  for (Buffer& buffer : partials_) {
    buffer = backend_.allocate(sizeof(float) * parts_ * size.rows * hidden, Use::Workspace);
  }
}

Partials SharedMemoryCollective::partials(int rows) {
  return {dense_rows(partials_[turn_].data(), DType::Float32, rows, hidden_), parts_};
}

void SharedMemoryCollective::exchange() {
  group_->barrier.arrive_and_wait(rank_);
  turn_ = 1 - turn_;
}

void SharedMemoryCollective::reduce_into(Partials mine, const ResidualUpdate& update) {
  my_next_offer().partials = mine;
  exchange();
  std::ranges::transform(group_->plan.slots(), terms_.begin(), [&](const SumSlot& slot) {
    return slot.rank < 0 ? nullptr : offer_of(slot.rank).partials.part(slot.part).row<const float>(0);
  });
  backend_.sum_and_normalize(terms_, update);
}

// The others' logits stay put until the token broadcast, which rank 0 joins only after reading them.
void SharedMemoryCollective::gather_logits(Rows logits) {
  my_next_offer().logits = logits;
  exchange();
  if (rank_ != 0) return;
  for (int other = 1; other < group_->plan.ranks(); ++other) {
    const Range columns = group_->plan.shard(other).vocabulary;
    for (int row = 0; row < logits.count; ++row) {
      std::copy_n(offer_of(other).logits.row<float>(row), columns.size(), logits.row<float>(row) + columns.begin);
    }
  }
}

void SharedMemoryCollective::broadcast_tokens(int32_t* tokens, int count) {
  if (rank_ == 0) std::copy_n(tokens, count, my_next_offer().tokens.begin());
  exchange();
  if (rank_ != 0) std::copy_n(offer_of(0).tokens.begin(), count, tokens);
}

}  // namespace shardwise
