#pragma once

#include <memory>

#include "backend/stage_link.hpp"
#include "cpu/comm/transport.hpp"

namespace shardwise::cpu {

/// A shift is one exchange among all ranks of the model.
class CpuStageLink final : public StageLink {
 public:
  CpuStageLink(std::unique_ptr<Transport> transport, int stage_ranks);

  TransportInfo transport() const override { return {transport_->describe()}; }
  void reserve(size_t bytes) override;
  void connect() override { transport_->connect(); }
  void shift(std::span<const std::byte> sent, std::span<std::byte> received) override;
  void check() const override {}
  void abort() noexcept override { transport_->abort(); }

 private:
  std::unique_ptr<Transport> transport_;
  int stage_ranks_;
  size_t capacity_ = 0;
};

}  // namespace shardwise::cpu
