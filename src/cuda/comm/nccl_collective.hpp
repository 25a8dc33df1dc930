#pragma once

#include <memory>
#include <vector>

#include "backend/collective.hpp"
#include "backend/stage_link.hpp"
#include "cuda/comm/exchange.hpp"
#include "cuda/comm/nccl.hpp"
#include "cuda/open.hpp"

namespace shardwise::cuda {

/// For GPU ranks that are processes, on any hosts.
///
/// NCCL's sum has an order of its own. To keep the plan's, NCCL only brings each rank's data into a buffer for it on
/// this GPU, and the kernels for one host read those buffers.
class NcclCollective final : public Collective {
 public:
  /// It has the back end replay steps of up to `graph_rows`.
  NcclCollective(CollectivePlan plan, const std::shared_ptr<ProcessGroup>& process_group, CudaBackend& backend,
                 const GpuOptions& options, int graph_rows);

  int rank() const override { return process_group_->rank(); }
  int ranks() const override { return plan_.ranks(); }
  TransportInfo transport() const override { return nccl_.transport(); }
  void reserve(const CollectiveSize& size) override;
  void connect() override {}
  Partials partials(int rows) override;
  void all_reduce_add_norm(Partials mine, const ResidualUpdate& update) override;
  void normalize(const ResidualUpdate& update) override;
  void all_gather_residual(Rows residual) override;
  void gather_logits(Rows logits) override;
  void gather(Rows mine, Rows all) override;
  void broadcast(int32_t* words, int count) override;
  void check() const override { process_group_->check(); }
  void abort() noexcept override {}

 private:
  bool is_two_shot(Rows residual) const { return keeps_order_ && residual.count > one_shot_rows_; }

  /// The tokens that a rank sums and norms.
  Range summed_by(int rank, Rows residual) const;
  void all_gather(Rows rows);

  CollectivePlan plan_;
  std::shared_ptr<ProcessGroup> process_group_;
  CudaBackend& backend_;
  bool keeps_order_;
  int hidden_ = 0;
  int one_shot_rows_ = 0;
  std::vector<Peer> peers_;
  std::vector<Nccl::Message> sent_;
  std::vector<Nccl::Message> received_;
  Exchange exchange_;
  Buffer partials_;
  Buffer buffers_;
  Buffer tables_;  // What the exchange points to.
  Nccl nccl_;      // Last, so that its kernels end before their memory is freed.
};

/// Joins stages of `ranks_each` processes.
class NcclStageLink final : public StageLink {
 public:
  NcclStageLink(int ranks_each, CudaBackend& backend, const GpuOptions& options)
      : ranks_each_(ranks_each),
        process_group_(options.process_group),
        nccl_(process_group_, backend, options.library_folders, options.timeout) {}

  TransportInfo transport() const override { return nccl_.transport(); }
  void reserve(size_t) override {}
  void connect() override {}
  void shift(std::span<const std::byte> sent, std::span<std::byte> received) override;
  void check() const override { process_group_->check(); }
  void abort() noexcept override {}

 private:
  int ranks_each_;
  std::shared_ptr<ProcessGroup> process_group_;
  Nccl nccl_;
};

}  // namespace shardwise::cuda
