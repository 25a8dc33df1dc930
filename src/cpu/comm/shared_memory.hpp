#pragma once

#include <memory>
#include <vector>

#include "backend/collective.hpp"
#include "backend/collective_plan.hpp"
#include "cpu/backend.hpp"
#include "dist/barrier.hpp"
#include "dist/process_group.hpp"

namespace shardwise {

/// What the CPU ranks of one process share.
struct SharedMemoryGroup {
  SharedMemoryGroup(CollectivePlan collective_plan, std::shared_ptr<ProcessGroup> processes, Seconds timeout)
      : plan(std::move(collective_plan)),
        process_group(std::move(processes)),
        threads(plan.ranks(), timeout),
        buffers(plan.ranks()) {}

  CollectivePlan plan;
  std::shared_ptr<ProcessGroup> process_group;
  Barrier threads;  // For ranks that are threads of this process.
  std::vector<std::byte*> buffers;
};

/// Each rank works in a symmetric buffer, which the others can read. They sum its partial sums where they lie.
class SharedMemoryCollective final : public Collective {
 public:
  SharedMemoryCollective(std::shared_ptr<SharedMemoryGroup> group, int rank, cpu::CpuBackend& backend);

  /// What reserve() takes.
  static size_t bytes_for(const CollectivePlan& plan, int rank, const CollectiveSize& size);

  int rank() const override { return rank_; }
  int ranks() const override { return group_->plan.ranks(); }
  std::string transport() const override { return group_->plan.ranks() > 1 ? "shared memory" : "none"; }
  void reserve(const CollectiveSize& size) override;
  void connect() override;
  Partials partials(int rows) override { return partials_of(rank_, rows); }
  void all_reduce_add_norm(Partials mine, const ResidualUpdate& update) override;
  void normalize(const ResidualUpdate& update) override { backend_.normalize(update); }
  void all_gather_residual(Rows) override {}
  void gather(Rows mine, Rows all) override;
  void gather_logits(Rows logits) override;
  void broadcast(int32_t* words, int count) override;
  void check() const override {}
  void abort() noexcept override { group_->threads.abort(); }

 private:
  Partials partials_of(int rank, int rows) const;
  std::byte* outputs_of(int rank) const;
  void barrier();

  std::shared_ptr<SharedMemoryGroup> group_;
  int rank_;
  cpu::CpuBackend& backend_;
  Buffer buffer_;
  std::vector<SharedBlock> blocks_;  // Every process's buffer, by rank.
  std::vector<const float*> terms_;
  CollectiveSize size_;
  int hidden_ = 0;
  int parity_ = 0;
};

}  // namespace shardwise
