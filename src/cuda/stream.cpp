#include "cuda/stream.hpp"

#include <algorithm>
#include <utility>

namespace shardwise::cuda {
namespace {

cudaLaunchAttributeValue cluster_of(const LaunchShape& shape) {
  return {.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1}};
}

}  // namespace

Stream::Stream(int architecture) : architecture_(architecture) {
  cudaStream_t stream = nullptr;
  int most_urgent = 0;  // So that a step overtakes a vision tower's work.
  check(cudaDeviceGetStreamPriorityRange(nullptr, &most_urgent), "describe the GPU");
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, most_urgent), "create a stream");
  stream_.reset(stream);
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "name the current GPU");
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, ordinal), "describe the GPU");
    return value;
  };
  multiprocessors_ = attribute(cudaDevAttrMultiProcessorCount);
  shared_bytes_ = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card_ = 10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "describe the driver");
  can_overlap_ = architecture >= 90 && driver >= 12030;  // Graphs of older drivers cannot express it.
}

void Stream::synchronize() const {
  if (waiter_) waiter_();
  check(cudaStreamSynchronize(handle()), "finish its work");
}

cudaError_t Stream::fault() const {
  if (has_injected_fault_) return cudaErrorLaunchFailure;
  const cudaError_t status = cudaStreamQuery(handle());
  return status == cudaErrorNotReady ? cudaSuccess : status;
}

void Stream::replay(cudaGraphExec_t graph) const {
  if (!has_injected_fault_) check(cudaGraphLaunch(graph, handle()), "launch a graph");
}

void Stream::call_library(FunctionRef<void(cudaStream_t)> issue) {
  fence();
  if (!is_capturing()) return issue(handle());
  check(cudaStreamBeginCapture(handle(), cudaStreamCaptureModeRelaxed), "capture a library's work");
  cudaGraph_t captured = nullptr;
  try {
    issue(handle());
  } catch (...) {
    if (cudaStreamEndCapture(handle(), &captured) == cudaSuccess) cudaGraphDestroy(captured);
    throw;
  }
  check(cudaStreamEndCapture(handle(), &captured), "capture a library's work");
  const Owned<cudaGraph_t, cudaGraphDestroy> child(captured);
  cudaGraphNode_t previous = last_node_;
  check(cudaGraphAddChildGraphNode(&last_node_, graph_, &previous, previous != nullptr ? 1 : 0, captured),
        "add a library's work to a graph");
}

void Stream::clear(void* data, size_t bytes) {
  check(cudaMemsetAsync(data, 0, bytes, handle()), "clear memory");
  fence();
}

void Stream::configure(void* kernel, size_t shared_bytes) {
  if (!configured_.insert(kernel).second) return;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  const auto set = [&](cudaFuncAttribute name, size_t value) {
    check(cudaFuncSetAttribute(kernel, name, static_cast<int>(value)), "give a kernel its shared memory");
  };
  // The limit belongs to the kernel, whichever stream launches it, so it is always the most there is.
  if (shared_bytes > 0)
    return set(cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes_ - attributes.sharedSizeBytes);
  if (architecture_ < 70) return;  // Pascal's shared memory is its own.

  // Loads in flight are held in the L1 cache, so kernels that stream weights want most of the memory that it
  // shares with shared memory: on an H200 a decode step took 25% longer at 100% than at 70%, and 6% longer at 70%
  // than at 40%. Their small neighbours get the same split, because only kernels that agree on it can overlap.
  constexpr size_t kSmallBytes = 20 << 10;
  constexpr size_t kSmallPercent = 10;
  const size_t two_blocks = std::min<size_t>(100, 210 * attributes.sharedSizeBytes / shared_bytes_);
  set(cudaFuncAttributePreferredSharedMemoryCarveout,
      attributes.sharedSizeBytes <= kSmallBytes ? kSmallPercent : two_blocks);
}

void Stream::launch_untyped(void* kernel, const LaunchShape& shape, void** arguments) {
  configure(kernel, shape.shared_bytes);
  ++position_;
  const bool overlap = std::exchange(may_overlap_, true) && can_overlap_;
  if (is_capturing()) return add_node(kernel, shape, arguments, overlap);
  if (has_injected_fault_) return;

  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) attributes[count++] = {.id = cudaLaunchAttributeClusterDimension, .val = cluster_of(shape)};
  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = handle(),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

void Stream::add_node(void* kernel, const LaunchShape& shape, void** arguments, bool overlap) {
  const cudaKernelNodeParams parameters{.func = kernel,
                                        .gridDim = shape.grid,
                                        .blockDim = dim3(shape.threads),
                                        .sharedMemBytes = static_cast<unsigned>(shape.shared_bytes),
                                        .kernelParams = arguments,
                                        .extra = nullptr};
  cudaGraphNode_t node = nullptr;
  const size_t waits_for = last_node_ != nullptr && !overlap ? 1 : 0;
  check(cudaGraphAddKernelNode(&node, graph_, waits_for > 0 ? &last_node_ : nullptr, waits_for, &parameters),
        "add a kernel to a graph");
  if (shape.cluster > 1) {
    const cudaLaunchAttributeValue cluster = cluster_of(shape);
    check(cudaGraphKernelNodeSetAttribute(node, cudaLaunchAttributeClusterDimension, &cluster),
          "add a cluster to a graph");
  }
  cudaGraphNode_t previous = std::exchange(last_node_, node);
  if (previous == nullptr || !overlap) return;

  cudaGraphEdgeData edge{};
  edge.from_port = cudaGraphKernelNodePortProgrammatic;
  edge.type = cudaGraphDependencyTypeProgrammatic;
#if CUDART_VERSION >= 13000
  check(cudaGraphAddDependencies(graph_, &previous, &node, &edge, 1), "order a graph's kernels");
#else
  check(cudaGraphAddDependencies_v2(graph_, &previous, &node, &edge, 1), "order a graph's kernels");
#endif
}

Graph Stream::capture(FunctionRef<void()> issue) {
  check(cudaGraphCreate(&graph_, 0), "create a graph");
  const Owned<cudaGraph_t, cudaGraphDestroy> nodes(graph_);
  last_node_ = nullptr;
  try {
    issue();
  } catch (...) {
    graph_ = nullptr;
    throw;
  }
  graph_ = nullptr;

  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, nodes.get(), 0), "build a graph");
  Graph graph(executable);
  check(cudaGraphUpload(executable, handle()), "upload a graph");
  return graph;
}

}  // namespace shardwise::cuda
