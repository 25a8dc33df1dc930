#pragma once

#include <array>
#include <memory>
#include <vector>

#include "comm/barrier.hpp"
#include "comm/exchange.hpp"
#include "cuda/backend.hpp"
#include "model/shard_plan.hpp"

namespace shardwise::cuda {

/// Where boxes and flags live.
enum class Medium : uint8_t { PeerMemory, HostMemory };

/// What the GPU ranks of one process share.
struct GpuGroup {
  GpuGroup(ShardPlan shard_plan, std::vector<CudaBackend*> members, Medium where, Seconds timeout);

  /// Every rank calls this with its graph of a step. Rank 0 launches them once all are built.
  void launch_together(int rank, cudaGraphExec_t graph);

  ShardPlan plan;
  Medium medium;
  int spin_blocks = kExchangeBlocks;
  Barrier barrier;
  Buffer alarm;
  Buffer watch;
  std::vector<CudaBackend*> backends;
  std::vector<cudaGraphExec_t> graphs;  // Those of the step that is being launched.
  std::vector<Peer> peers;
  std::vector<std::array<Event, 2>> published;  // Used in turn, like the halves of a box.
};

/// One rank's end of the exchanges that exchange.hpp describes. Its GPU must be current for every call.
class GpuLink {
 public:
  GpuLink(std::shared_ptr<GpuGroup> group, int rank, CudaBackend& backend, bool shares_device);

  GpuGroup& group() const { return *group_; }
  CudaBackend& backend() const { return backend_; }

  /// Replaces the box. Every rank must do so, with the same size, before the next exchange.
  void resize_box(size_t half_bytes);

  /// Puts the clock and flags back to their start.
  void reset();

  /// The kernel argument for an exchange, with no meeting arranged.
  Exchange describe();

  /// Arranges the next exchange. While a graph is recorded that is left to the kernel; otherwise this
  /// publishes `mine`, and makes the queue wait until every other rank has published too.
  Exchange begin(Rows mine);

 private:
  Buffer allocate_shared(size_t bytes);
  size_t flag_bytes() const { return sizeof(uint64_t) * kExchangeBlocks * exchange_.ranks; }

  std::shared_ptr<GpuGroup> group_;
  CudaBackend& backend_;
  Buffer box_;
  Buffer flags_;
  Buffer clock_;
  Buffer peers_;
  Buffer slots_;
  Exchange exchange_;
  bool peers_are_stale_ = true;
  int turn_ = 0;
};

}  // namespace shardwise::cuda
