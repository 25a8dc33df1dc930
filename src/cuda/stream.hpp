#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <type_traits>
#include <unordered_set>

#include "core/dtype.hpp"
#include "core/function_ref.hpp"
#include "cuda/resources.hpp"

namespace shardwise::cuda {

inline constexpr int kOldestOfCuda13 = 75;

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  size_t shared_bytes = 0;
  int cluster = 1;  // Blocks along x.
};

/// A rank's stream. Kernels are launched through it, or captured into a graph.
///
/// On Hopper a kernel may start while the one before it is still running (programmatic dependent launch), so
/// every kernel must call pdl_wait() before it touches what an earlier kernel of the step reads or
/// writes.
class Stream {
 public:
  /// Uses the current device, for which the build holds code of `architecture` (90 for sm_90).
  explicit Stream(int architecture);

  cudaStream_t handle() const { return stream_.get(); }
  int architecture() const { return architecture_; }
  int card() const { return card_; }  // Its own architecture.
  /// Whether the kernels in hopper/ run here. Unlike others, they do not on newer cards.
  bool has_warpgroups() const { return architecture_ == 90 && card_ == 90; }
  int multiprocessors() const { return multiprocessors_; }
  size_t shared_bytes() const { return shared_bytes_; }

  template <class... Params>
  void launch(void (*kernel)(Params...), const LaunchShape& shape, std::type_identity_t<Params>... arguments) {
    std::array<void*, sizeof...(Params)> pointers{static_cast<void*>(&arguments)...};
    launch_untyped(reinterpret_cast<void*>(kernel), shape, pointers.data());
  }

  template <class... Params>
  void load(void (*kernel)(Params...)) {
    configure(reinterpret_cast<void*>(kernel), 0);
  }

  /// Has a library queue work on the stream that it is given. In a graph that becomes a child graph, through a capture
  /// that ends at once.
  void call_library(FunctionRef<void(cudaStream_t)> issue);

  /// The next kernel starts only after all earlier work has ended.
  void fence() {
    may_overlap_ = false;
    ++position_;
  }

  /// Grows with each launch and each fence.
  uint64_t position() const { return position_; }

  /// Builds a graph from the launches that `issue` makes, without running them. Nodes are added one by one,
  /// because a stream capture would break if another thread of the process synchronised the device.
  Graph capture(FunctionRef<void()> issue);
  void replay(cudaGraphExec_t graph) const;
  bool is_capturing() const { return graph_ != nullptr; }

  void clear(void* data, size_t bytes);
  void synchronize() const;

  /// synchronize() calls it first, so that it can wait in a way that can be given up.
  void set_waiter(std::function<void()> waiter) { waiter_ = std::move(waiter); }

  /// The error that has ended the stream's work, if any. Any thread may ask.
  cudaError_t fault() const;

  /// See Probed.
  void inject_fault() { has_injected_fault_ = true; }

 private:
  void launch_untyped(void* kernel, const LaunchShape& shape, void** arguments);
  void configure(void* kernel, size_t shared_bytes);
  void add_node(void* kernel, const LaunchShape& shape, void** arguments, bool overlap);

  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  int architecture_;
  int card_ = 0;
  int multiprocessors_ = 0;
  int shared_bytes_ = 0;  // The most for a block.
  bool can_overlap_ = false;
  bool may_overlap_ = false;  // For the next kernel.
  uint64_t position_ = 0;
  std::function<void()> waiter_;
  std::atomic<bool> has_injected_fault_{false};
  cudaGraph_t graph_ = nullptr;
  cudaGraphNode_t last_node_ = nullptr;
  std::unordered_set<void*> configured_;
};

inline bool has_tensor_cores(const Stream& stream, DType dtype) {
  return stream.architecture() >= 80 && dtype != DType::Float32;
}

}  // namespace shardwise::cuda
