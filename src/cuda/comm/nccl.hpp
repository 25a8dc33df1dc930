#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "backend/transport_info.hpp"
#include "cuda/backend.hpp"
#include "dist/process_group.hpp"

namespace shardwise::cuda {

/// A process group's NCCL communicator. NCCL is found at run time, and its operations take their place in the back
/// end's stream.
///
/// NCCL has no deadlines. So a thread ends its waits when the process group breaks, and breaks the process group when
/// NCCL is stuck.
class Nccl {
 public:
  /// One side of a transfer.
  struct Message {
    int rank;
    std::byte* data;
    size_t bytes;
  };

  Nccl(std::shared_ptr<ProcessGroup> process_group, CudaBackend& backend, const std::vector<std::string>& folders,
       Seconds timeout);
  ~Nccl();
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;

  void sum(float* values, size_t count);
  void broadcast(std::byte* data, size_t bytes);                                    // From rank 0.
  void transfer(std::span<const Message> sent, std::span<const Message> received);  // Empty ones are left out.

  TransportInfo transport() const { return {process_group_->spans_hosts() ? "NCCL, across hosts" : "NCCL"}; }

  /// Whether every rank's NCCL can run inside a graph.
  bool can_be_captured() const { return can_be_captured_; }

  /// Launches a graph that holds its operations.
  void replay(cudaGraphExec_t graph);

 private:
  struct Api;

  void start(const std::vector<std::string>& folders, Seconds timeout);
  void run(FunctionRef<int(void* communicator, cudaStream_t stream)> operation);
  void report_timeout(Seconds timeout) const;
  bool is_busy() const { return is_calling_ || cudaEventQuery(done_.get()) == cudaErrorNotReady; }
  void watch(const std::stop_token& stop, Seconds timeout);
  void check(int status, const char* action) const;

  std::shared_ptr<ProcessGroup> process_group_;
  CudaBackend& backend_;
  std::shared_ptr<const Api> api_;
  bool can_be_captured_ = false;
  std::timed_mutex in_use_;
  std::atomic<void*> communicator_{nullptr};
  std::atomic<uint64_t> calls_{0};
  std::atomic<bool> is_calling_{false};
  Event done_ = make_event();  // Follows the last operation.
  std::jthread watchdog_;
};

}  // namespace shardwise::cuda
