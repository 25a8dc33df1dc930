#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "backend/collective_plan.hpp"
#include "cuda/comm/exchange.hpp"
#include "cuda/comm/symmetric_buffer.hpp"
#include "cuda/comm/watchdog.hpp"
#include "dist/barrier.hpp"
#include "dist/process_group.hpp"

namespace shardwise::cuda {

/// When ranks wait for each other inside kernels. Otherwise threads wait on events, and processes drain their streams
/// and meet on the host.
enum class Spinning : uint8_t {
  Never,
  InGraphs,  // For threads: launching a kernel for the first time can wait for the whole device, and so for a peer.
  Always,
};

/// Some ranks that are to be joined, as one process sees them.
struct Members {
  std::vector<CudaBackend*> backends;  // Of this process.
  std::shared_ptr<ProcessGroup> process_group;
  std::shared_ptr<Watchdog> watchdog;
  int first_rank = 0;                // The model's number for the first of all members.
  std::vector<std::string> gpu_ids;  // Of every rank of the model.

  int sharers(const CudaBackend& backend) const {
    return static_cast<int>(std::ranges::count(gpu_ids, backend.gpu_id()));
  }
};

/// What the GPU ranks of one stage share within a process.
struct GpuGroup : Members {
  GpuGroup(Members members, CollectivePlan collective_plan, Medium where);

  /// Every rank calls this with its graph of a step. They are launched once all are built.
  void launch_together(int rank, cudaGraphExec_t graph);

  CollectivePlan plan;
  Medium medium;
  Spinning spinning = Spinning::Never;
  int spin_blocks = kExchangeBlocks;
  Barrier barrier;  // For ranks that are threads of this process.
  Buffer watch;
  std::vector<cudaGraphExec_t> graphs;  // Those of the step that is being launched.
  Addresses buffers;
  std::vector<std::array<Event, 2>> published;  // Used in turn, like the halves of a buffer.
};

/// One rank's end of the exchanges that exchange.hpp describes. Its GPU must be current for every call.
class GpuLink {
 public:
  GpuLink(std::shared_ptr<GpuGroup> group, int rank, CudaBackend& backend);
  ~GpuLink() { group_->watchdog->drain(); }
  GpuLink(const GpuLink&) = delete;
  GpuLink& operator=(const GpuLink&) = delete;

  GpuGroup& group() const { return *group_; }

  /// As those of Collective.
  void reserve(const CollectiveSize& size);
  void connect();

  void attach(const Probes& probes) { exchange_.probes = probes; }
  std::byte* symmetric_partials() const { return buffer_.of(exchange_.rank) + exchange_.layout.partials; }

  /// The kernel argument for the next exchange.
  Exchange describe() const;

  /// Makes the stream wait until every other rank's has come this far.
  void barrier();

 private:
  void event_barrier();

  std::shared_ptr<GpuGroup> group_;
  CudaBackend& backend_;
  SymmetricBuffer buffer_;
  Buffer counter_;
  Buffer peers_;
  Buffer slots_;
  Exchange exchange_;
  int parity_ = 0;
};

}  // namespace shardwise::cuda
