#pragma once

#include <memory>
#include <vector>

#include "backend/collective.hpp"
#include "cpu/backend.hpp"
#include "cpu/comm/exchange_sizes.hpp"
#include "cpu/comm/transport.hpp"

namespace shardwise::cpu {

/// The collectives of CPU ranks, over any transport. A row is summed by the same kernel in the same order wherever that
/// happens, so the bits depend on neither the algorithm nor the transport.
class CpuCollective final : public Collective {
 public:
  CpuCollective(CollectivePlan plan, std::unique_ptr<Transport> transport, CpuBackend& backend);

  int rank() const override { return transport_->rank(); }
  int ranks() const override { return plan_.ranks(); }
  TransportInfo transport() const override { return {ranks() > 1 ? transport_->describe() : "none"}; }
  void reserve(const CollectiveSize& size) override;
  void connect() override { transport_->connect(); }
  Partials partials(int rows) override;
  void all_reduce_add_norm(Partials mine, const ResidualUpdate& update) override;
  void normalize(const ResidualUpdate& update) override;
  void all_gather_residual(Rows residual) override { all_gather_rows(residual); }
  void gather_logits(Rows logits) override;
  void gather(Rows mine, Rows all) override;
  void broadcast(int32_t* words, int count) override;
  void check() const override {}
  void abort() noexcept override { transport_->abort(); }

 private:
  /// Each points `terms_` at the first row that this rank sums.
  void exchange_all_partials(Partials mine);
  void scatter_partials(Partials mine, const ResidualUpdate& update);

  /// Fills in the other ranks' `owned_rows`.
  void all_gather_rows(Rows rows);
  void gather_some_logits(Rows logits);

  CollectivePlan plan_;
  std::unique_ptr<Transport> transport_;
  CpuBackend& backend_;
  ExchangeSizes sizes_;
  std::vector<const float*> terms_;  // By slot of the plan.
};

}  // namespace shardwise::cpu
