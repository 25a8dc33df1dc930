#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "cuda/backend.hpp"
#include "cuda/comm/exchange.hpp"
#include "dist/process_group.hpp"

namespace shardwise::cuda {

/// Ends the waits of this process's kernels once a rank has failed: another process, or the GPU of another thread. All
/// stages share it.
class Watchdog {
 public:
  /// `process_group` is the whole model's.
  Watchdog(std::vector<CudaBackend*> backends, std::shared_ptr<ProcessGroup> process_group, Seconds timeout);

  /// For the kernels of a rank of the model.
  WaitLimits limits(int rank) const;
  Seconds timeout() const { return timeout_; }

  /// Kernels wait for less than the timeout while links are tested.
  void set_patience(Seconds patience) { patience_ = patience; }

  bool watches_threads() const { return process_group_->is_alone(); }

  void abort_waits() const;

  /// Throws if a wait has failed, or would.
  void check() const;

  /// Waits for a rank's stream. One that waits for an event of a failed GPU may never end, so soon after such a failure
  /// this throws.
  void wait_for(const Stream& stream) const;

  /// After a trial whose waits may fail: whether one timed out. That is then forgotten.
  bool take_timeout() const;

  /// Waits for the streams of all threads, whose kernels may address a buffer that is about to be freed.
  void drain() const;

  /// Call it before the first back end goes.
  void stop();

 private:
  bool wait_unless_failed(const Stream& stream) const;
  void watch(const std::stop_token& stop);
  AbortFlag& flag() const { return *abort_flag_.data<AbortFlag>(); }

  std::vector<CudaBackend*> backends_;
  std::shared_ptr<ProcessGroup> process_group_;
  Seconds timeout_;
  Seconds patience_;
  Buffer abort_flag_;
  std::atomic<int> failed_rank_{-1};
  cudaError_t failure_ = cudaSuccess;  // Written before the rank.
  std::jthread thread_;
};

}  // namespace shardwise::cuda
