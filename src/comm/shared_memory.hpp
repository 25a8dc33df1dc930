#pragma once

#include <array>
#include <memory>
#include <vector>

#include "comm/barrier.hpp"
#include "comm/collective.hpp"
#include "cpu/backend.hpp"
#include "model/shard_plan.hpp"

namespace shardwise {

/// What CPU ranks in one process share.
struct SharedMemoryGroup {
  /// What a rank shows the others during one exchange.
  struct alignas(64) Offer {
    Partials partials;
    Rows logits;
    std::array<int32_t, kMaxOutputs> tokens{};
  };

  SharedMemoryGroup(ShardPlan shard_plan, Seconds timeout)
      : plan(std::move(shard_plan)), barrier(plan.ranks(), timeout), offers(plan.ranks()) {}

  ShardPlan plan;
  Barrier barrier;

  /// Exchanges alternate between two offers a rank. Nobody can be two barriers ahead of a reader, so one
  /// barrier an exchange is enough.
  std::vector<std::array<Offer, 2>> offers;
};

/// Ranks read each other's partial sums where they lie, and each sums them all.
class SharedMemoryCollective final : public Collective {
 public:
  SharedMemoryCollective(std::shared_ptr<SharedMemoryGroup> group, int rank, cpu::CpuBackend& backend);

  int rank() const override { return rank_; }
  std::string transport() const override { return group_->plan.ranks() > 1 ? "shared memory" : "none"; }
  void reserve(const StepSize& size, int hidden) override;
  Partials partials(int rows) override;
  void reduce_into(Partials mine, const ResidualUpdate& update) override;
  void gather_logits(Rows logits) override;
  void broadcast_tokens(int32_t* tokens, int count) override;
  void check() const override {}
  void abort() noexcept override { group_->barrier.abort(); }

 private:
  SharedMemoryGroup::Offer& my_next_offer() { return group_->offers[rank_][turn_]; }
  const SharedMemoryGroup::Offer& offer_of(int rank) const { return group_->offers[rank][1 - turn_]; }
  void exchange();

  std::shared_ptr<SharedMemoryGroup> group_;
  int rank_;
  int parts_;
  cpu::CpuBackend& backend_;
  std::array<Buffer, 2> partials_;
  std::vector<const float*> terms_;
  int hidden_ = 0;
  int turn_ = 0;
};

}  // namespace shardwise
