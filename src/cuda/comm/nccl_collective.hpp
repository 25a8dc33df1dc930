#pragma once

#include <memory>
#include <vector>

#include "backend/collective.hpp"
#include "backend/collective_plan.hpp"
#include "cuda/comm/exchange.hpp"
#include "cuda/comm/nccl.hpp"

namespace shardwise::cuda {

/// For GPU ranks on several hosts. Its steps are never graphs.
///
/// NCCL's sum has an order of its own. To keep the plan's, NCCL only brings each rank's data into a buffer for it on
/// this GPU, and the kernels for one host read those buffers.
class NcclCollective final : public Collective {
 public:
  NcclCollective(CollectivePlan plan, const std::shared_ptr<ProcessGroup>& process_group, CudaBackend& backend,
                 bool reproducible, const std::vector<std::string>& folders, Seconds timeout);

  int rank() const override { return process_group_->rank(); }
  std::string transport() const override { return "NCCL, across hosts"; }
  void reserve(const StepSize& size, int hidden) override;
  void connect() override {}
  Partials partials(int rows) override;
  void all_reduce_add_norm(Partials mine, const ResidualUpdate& update) override;
  void gather_logits(Rows logits) override;
  void broadcast(int32_t* words, int count) override;
  void check() const override { process_group_->check(); }
  void abort() noexcept override {}

 private:
  CollectivePlan plan_;
  std::shared_ptr<ProcessGroup> process_group_;
  CudaBackend& backend_;
  bool keeps_order_;
  int hidden_ = 0;
  std::vector<Peer> peers_;
  Exchange exchange_;
  Buffer partials_;
  Buffer buffers_;
  Buffer tables_;  // What the exchange points to.
  Nccl nccl_;      // Last, so that its kernels end before their memory is freed.
};

}  // namespace shardwise::cuda
