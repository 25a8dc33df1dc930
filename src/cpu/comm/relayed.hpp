#pragma once

#include <array>
#include <memory>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/comm/transport.hpp"
#include "dist/process_group.hpp"

namespace shardwise::cpu {

/// For ranks on several hosts. The relay sends straight from the outbox, in a round for each piece. A rank waits only
/// for those that it sends to or receives from.
class RelayedTransport final : public Transport {
 public:
  RelayedTransport(std::shared_ptr<ProcessGroup> processes, CpuBackend& backend);

  int rank() const override { return processes_->rank(); }
  int ranks() const override { return processes_->size(); }
  bool spans_hosts() const override { return true; }
  void reserve(std::span<const size_t> outbox_bytes, size_t inbox_bytes) override;
  void connect() override {}
  void abort() noexcept override {}
  std::span<std::byte> outbox() override { return outbox_; }
  void exchange(int count, Pieces pieces) override;
  std::byte* received(int from, int index) const override { return received_[from][index]; }

 private:
  std::shared_ptr<ProcessGroup> processes_;
  CpuBackend& backend_;
  Round round_;
  Buffer counted_;
  std::span<std::byte> outbox_;
  std::span<std::byte> inbox_;
  std::vector<std::array<std::byte*, kMaxParts>> received_;
};

}  // namespace shardwise::cpu
