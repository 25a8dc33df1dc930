#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "cpu/backend.hpp"
#include "dist/barrier.hpp"
#include "dist/process_group.hpp"

namespace shardwise {

/// Every barrier between the threads of one model, so that a failing rank can end them all.
using ThreadBarriers = std::deque<Barrier>;

/// Some CPU ranks on one host: threads of this process if `processes` is alone, and otherwise its processes.
struct HostPeers {
  HostPeers(Range model_ranks, std::shared_ptr<ProcessGroup> group, std::shared_ptr<ThreadBarriers> barriers,
            Seconds timeout);

  std::shared_ptr<ProcessGroup> processes;
  std::shared_ptr<ThreadBarriers> all_barriers;
  Barrier& threads;
  std::vector<std::byte*> buffers;
};

/// A rank's buffer, which its peers can read, and its view of theirs.
class SymmetricBuffer {
 public:
  SymmetricBuffer(std::shared_ptr<HostPeers> peers, int rank, cpu::CpuBackend& backend);

  int rank() const { return rank_; }
  int ranks() const { return static_cast<int>(peers_->buffers.size()); }

  /// As those of Collective.
  void reserve(size_t bytes);
  void connect();
  void abort() noexcept;

  std::byte* of(int rank) const { return peers_->buffers[rank]; }
  void barrier();

 private:
  std::shared_ptr<HostPeers> peers_;
  int rank_;
  cpu::CpuBackend& backend_;
  std::vector<SharedBlock> blocks_;  // Every process's buffer, by rank.
  Buffer buffer_;
};

}  // namespace shardwise
