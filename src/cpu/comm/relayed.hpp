#pragma once

#include <memory>
#include <vector>

#include "backend/collective.hpp"
#include "backend/collective_plan.hpp"
#include "cpu/backend.hpp"
#include "dist/process_group.hpp"

namespace shardwise {

/// For CPU ranks on several hosts. Each sends its partial sums to all others and adds them in the plan's order, so the
/// bits are those of one host.
class RelayedCollective final : public Collective {
 public:
  RelayedCollective(CollectivePlan plan, std::shared_ptr<ProcessGroup> process_group, cpu::CpuBackend& backend);

  int rank() const override { return process_group_->rank(); }
  int ranks() const override { return plan_.ranks(); }
  std::string transport() const override { return "torch.distributed, across hosts"; }
  void reserve(const CollectiveSize& size) override;
  void connect() override {}
  Partials partials(int rows) override { return partials_at(partials_.data(), rank(), rows); }
  void all_reduce_add_norm(Partials mine, const ResidualUpdate& update) override;
  void normalize(const ResidualUpdate& update) override { backend_.normalize(update); }
  void all_gather_residual(Rows) override {}
  void gather(Rows mine, Rows all) override;
  void gather_logits(Rows logits) override;
  void broadcast(int32_t* words, int count) override;
  void check() const override {}
  void abort() noexcept override {}

 private:
  Partials partials_at(std::byte* data, int owner, int rows) const;
  void transfer(std::span<const std::byte> bytes, bool to_all);

  CollectivePlan plan_;
  std::shared_ptr<ProcessGroup> process_group_;
  cpu::CpuBackend& backend_;
  Buffer partials_;
  Round round_;
  std::vector<float> own_logits_;
  std::vector<size_t> expected_;
  std::vector<const float*> terms_;
  int hidden_ = 0;
};

}  // namespace shardwise
