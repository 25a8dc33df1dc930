#pragma once

#include <array>
#include <memory>
#include <thread>
#include <vector>

#include "backend/collective_plan.hpp"
#include "cuda/comm/exchange.hpp"
#include "cuda/comm/gpu_region.hpp"
#include "dist/barrier.hpp"
#include "dist/process_group.hpp"

namespace shardwise::cuda {

/// What the GPU ranks of one process share.
struct GpuGroup {
  GpuGroup(CollectivePlan collective_plan, std::vector<CudaBackend*> members, std::shared_ptr<ProcessGroup> processes,
           Medium where, Seconds timeout);

  /// Every rank calls this with its graph of a step. They are launched once all are built.
  void launch_together(int rank, cudaGraphExec_t graph);

  /// Ends every wait of this process's kernels.
  void abort_waits() const;

  CollectivePlan plan;
  std::shared_ptr<ProcessGroup> process_group;
  Medium medium;
  int spin_blocks = kExchangeBlocks;
  Barrier barrier;  // For ranks that are threads of this process.
  Buffer abort_flag;
  Buffer watch;
  std::vector<CudaBackend*> backends;   // Of this process.
  std::vector<cudaGraphExec_t> graphs;  // Those of the step that is being launched.
  std::vector<Peer> peers;
  std::vector<std::array<Event, 2>> published;  // Used in turn, like the halves of a buffer.
  std::jthread watchdog;                        // Sets the abort flag if another process fails.
};

/// One rank's end of the exchanges that exchange.hpp describes. Its GPU must be current for every call.
class GpuLink {
 public:
  GpuLink(std::shared_ptr<GpuGroup> group, int rank, CudaBackend& backend, bool shares_device);

  GpuGroup& group() const { return *group_; }
  CudaBackend& backend() const { return backend_; }

  /// Replaces the buffer. Every rank must do so, with the same size, and then connect, before the next exchange.
  void resize_buffer(size_t half_bytes);

  /// Opens the buffers and flags of ranks in other processes.
  void connect();

  /// Puts the epoch counter and flags back to their start.
  void reset();

  /// The kernel argument for an exchange, with no barrier arranged.
  Exchange describe();

  /// Arranges the next exchange. While a graph is captured that is left to the kernel; otherwise this
  /// publishes `mine`, and makes the stream wait until every other rank has published too.
  Exchange begin(Rows mine);

 private:
  GpuRegion allocate_shared(size_t bytes) const {
    return {group_->medium, bytes, backend_, !group_->process_group->is_alone()};
  }
  size_t flag_bytes() const { return sizeof(uint64_t) * kExchangeBlocks * exchange_.ranks; }
  void event_barrier();

  std::shared_ptr<GpuGroup> group_;
  CudaBackend& backend_;
  GpuRegion buffer_;
  GpuRegion flags_;
  std::vector<GpuRegion> old_buffers_;  // Kept until other processes have closed them.
  std::vector<GpuRegion> peer_buffers_;
  std::vector<GpuRegion> peer_flags_;
  Buffer counter_;
  Buffer peers_;
  Buffer slots_;
  Exchange exchange_;
  bool peers_are_stale_ = true;
  int parity_ = 0;
};

}  // namespace shardwise::cuda
