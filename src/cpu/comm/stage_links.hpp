#pragma once

#include <memory>

#include "backend/stage_link.hpp"
#include "cpu/comm/symmetric_buffer.hpp"

namespace shardwise {

/// For a model on one host. A rank leaves its message in its buffer, and after one barrier the next stage copies it.
class SharedMemoryStageLink final : public StageLink {
 public:
  /// `peers` and `rank` are the whole model's.
  SharedMemoryStageLink(std::shared_ptr<HostPeers> peers, int rank, int stage_ranks, cpu::CpuBackend& backend);

  std::string transport() const override { return "shared memory"; }
  void reserve(size_t bytes) override;
  void connect() override { buffer_.connect(); }
  void shift(std::span<const std::byte> sent, std::span<std::byte> received) override;
  void check() const override {}
  void abort() noexcept override { buffer_.abort(); }

 private:
  bool is_last() const { return buffer_.rank() + stage_ranks_ >= buffer_.ranks(); }

  SymmetricBuffer buffer_;
  int stage_ranks_;
  size_t capacity_ = 0;
  int parity_ = 0;  // Ticks use two slots in turn, since nobody can be two barriers ahead of a reader.
};

/// For a model on several hosts. A rank waits only for those that it sends to or receives from.
class RelayedStageLink final : public StageLink {
 public:
  /// `processes` are the whole model's.
  RelayedStageLink(std::shared_ptr<ProcessGroup> processes, int stage_ranks, cpu::CpuBackend& backend);

  std::string transport() const override { return "torch.distributed, across hosts"; }
  void reserve(size_t bytes) override;
  void connect() override {}
  void shift(std::span<const std::byte> sent, std::span<std::byte> received) override;
  void check() const override {}
  void abort() noexcept override {}

 private:
  std::shared_ptr<ProcessGroup> processes_;
  int stage_ranks_;
  cpu::CpuBackend& backend_;
  Round round_;
  Buffer counted_;
  size_t capacity_ = 0;
};

}  // namespace shardwise
