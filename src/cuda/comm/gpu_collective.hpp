#pragma once

#include <memory>

#include "backend/collective.hpp"
#include "cuda/comm/gpu_link.hpp"
#include "cuda/comm/probes.hpp"

namespace shardwise::cuda {

/// For a stage of one rank.
class LoneCollective final : public Collective {
 public:
  explicit LoneCollective(CudaBackend& backend) : backend_(backend) {}

  int rank() const override { return 0; }
  int ranks() const override { return 1; }
  TransportInfo transport() const override { return {"none"}; }
  void reserve(const CollectiveSize& size) override;
  void connect() override {}
  Partials partials(int rows) override { return {dense_rows(partials_.data(), DType::Float32, rows, hidden_)}; }
  void all_reduce_add_norm(Partials mine, const ResidualUpdate& update) override;
  void normalize(const ResidualUpdate& update) override { backend_.normalize(update); }
  void all_gather_residual(Rows) override {}
  void gather_logits(Rows) override {}
  void gather(Rows, Rows) override {}
  void broadcast(int32_t*, int) override {}
  void check() const override {}
  void abort() noexcept override {}

 private:
  CudaBackend& backend_;
  Buffer partials_;
  int hidden_ = 0;
};

/// For GPU ranks on one host, with our own kernels.
class GpuCollective final : public Collective, public Probed {
 public:
  GpuCollective(std::shared_ptr<GpuGroup> group, int rank, CudaBackend& backend)
      : rank_(rank), backend_(backend), link_(std::move(group), rank, backend) {}

  GpuLink& link() { return link_; }
  CudaBackend& backend() const { return backend_; }

  /// For the link test, which runs both kinds of all-reduce on few rows. It lasts until the next reserve().
  void limit_one_shot(int rows) { one_shot_rows_ = rows; }

  int rank() const override { return rank_; }
  int ranks() const override { return group().plan.ranks(); }
  TransportInfo transport() const override;
  void reserve(const CollectiveSize& size) override;
  void connect() override { link_.connect(); }
  Partials partials(int rows) override;
  void all_reduce_add_norm(Partials mine, const ResidualUpdate& update) override;
  void normalize(const ResidualUpdate& update) override;
  void all_gather_residual(Rows residual) override;
  void gather_logits(Rows logits) override;
  void gather(Rows mine, Rows all) override;
  void broadcast(int32_t* words, int count) override;
  void check() const override { group().watchdog->check(); }
  void abort() noexcept override;

  void attach(const Probes& probes) override { link_.attach(probes); }
  void inject_fault() override { backend_.stream().inject_fault(); }

 private:
  GpuGroup& group() const { return link_.group(); }
  bool is_one_shot(Rows residual) const { return residual.count <= one_shot_rows_; }
  Range own(Rows rows) const { return owned_rows(rows.count, ranks(), rank_); }
  void reduce_scatter(Partials mine, const ResidualUpdate& update);
  void all_gather(Rows rows);

  /// For an exchange whose kernel publishes `mine` and waits, if it spins. Otherwise this does both.
  Exchange begin(Rows mine);

  int rank_;
  CudaBackend& backend_;
  GpuLink link_;
  Buffer partials_;  // Unless they lie in the symmetric buffer.
  int hidden_ = 0;
  int one_shot_rows_ = 0;
};

}  // namespace shardwise::cuda
