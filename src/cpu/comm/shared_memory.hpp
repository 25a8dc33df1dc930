#pragma once

#include <memory>
#include <vector>

#include "backend/collective.hpp"
#include "backend/collective_plan.hpp"
#include "cpu/comm/symmetric_buffer.hpp"

namespace shardwise {

/// Each rank works in a symmetric buffer, which the others can read. They sum its partial sums where they lie.
class SharedMemoryCollective final : public Collective {
 public:
  SharedMemoryCollective(CollectivePlan plan, std::shared_ptr<HostPeers> peers, int rank, cpu::CpuBackend& backend);

  /// What reserve() takes.
  static size_t bytes_for(const CollectivePlan& plan, int rank, const CollectiveSize& size);

  int rank() const override { return rank_; }
  int ranks() const override { return plan_.ranks(); }
  std::string transport() const override { return plan_.ranks() > 1 ? "shared memory" : "none"; }
  void reserve(const CollectiveSize& size) override;
  void connect() override { buffer_.connect(); }
  Partials partials(int rows) override { return partials_of(rank_, rows); }
  void all_reduce_add_norm(Partials mine, const ResidualUpdate& update) override;
  void normalize(const ResidualUpdate& update) override { backend_.normalize(update); }
  void all_gather_residual(Rows) override {}
  void gather(Rows mine, Rows all) override;
  void gather_logits(Rows logits) override;
  void broadcast(int32_t* words, int count) override;
  void check() const override {}
  void abort() noexcept override { buffer_.abort(); }

 private:
  Partials partials_of(int rank, int rows) const;
  std::byte* outputs_of(int rank) const;

  CollectivePlan plan_;
  int rank_;
  cpu::CpuBackend& backend_;
  SymmetricBuffer buffer_;
  std::vector<const float*> terms_;
  CollectiveSize size_;
  int hidden_ = 0;
  int parity_ = 0;
};

}  // namespace shardwise
