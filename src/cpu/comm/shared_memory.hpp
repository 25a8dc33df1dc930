#pragma once

#include <array>
#include <deque>
#include <memory>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/comm/transport.hpp"
#include "dist/barrier.hpp"
#include "dist/process_group.hpp"

namespace shardwise::cpu {

/// Every barrier between the threads of one model, so that a failing rank can end them all.
using ThreadBarriers = std::deque<Barrier>;

/// Some ranks on one host: threads of this process if `processes` is alone, and otherwise its processes.
struct HostPeers {
  HostPeers(Range model_ranks, std::shared_ptr<ProcessGroup> group, std::shared_ptr<ThreadBarriers> barriers,
            Seconds timeout);

  std::shared_ptr<ProcessGroup> processes;
  std::shared_ptr<ThreadBarriers> all_barriers;
  Barrier& threads;
  std::vector<std::byte*> buffers;
};

/// An exchange is one barrier, after which ranks read each other's outboxes where they lie. A rank uses two outboxes in
/// turn: nobody can be two barriers ahead of a reader, so nothing is overwritten too soon.
class SharedMemoryTransport final : public Transport {
 public:
  SharedMemoryTransport(std::shared_ptr<HostPeers> peers, int rank, CpuBackend& backend);

  /// What reserve() takes.
  static size_t bytes_for(size_t outbox_bytes) { return 2 * outbox_bytes; }

  int rank() const override { return rank_; }
  int ranks() const override { return static_cast<int>(received_.size()); }
  bool spans_hosts() const override { return false; }
  void reserve(std::span<const size_t> outbox_bytes, size_t inbox_bytes) override;
  void connect() override;
  void abort() noexcept override;
  std::span<std::byte> outbox() override { return {outbox_of(rank_), outbox_bytes_[rank_]}; }
  void exchange(int count, Pieces pieces) override;
  std::byte* received(int from, int index) const override { return received_[from][index]; }

 private:
  std::byte* outbox_of(int rank) const { return peers_->buffers[rank] + parity_ * outbox_bytes_[rank]; }

  std::shared_ptr<HostPeers> peers_;
  int rank_;
  CpuBackend& backend_;
  std::vector<SharedBlock> blocks_;  // Every process's buffer, by rank.
  Buffer buffer_;
  std::vector<size_t> outbox_bytes_;
  std::vector<std::array<std::byte*, kMaxParts>> received_;
  int parity_ = 0;
};

}  // namespace shardwise::cpu
