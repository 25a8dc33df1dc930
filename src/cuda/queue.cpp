#include "cuda/queue.hpp"

#include <utility>

namespace shardwise::cuda {

Queue::Queue(int architecture) : architecture_(architecture) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  stream_.reset(stream);
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "name the current GPU");
  check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, ordinal), "describe the GPU");
}

void Queue::synchronize() const { check(cudaStreamSynchronize(stream()), "finish its work"); }

void Queue::clear(void* data, size_t bytes) {
  check(cudaMemsetAsync(data, 0, bytes, stream()), "clear memory");
  fence();
}

void Queue::configure(void* kernel, size_t shared_bytes) {
  const auto [entry, first_use] = configured_.try_emplace(kernel, 0);
  if (first_use) {
    // Loads in flight are held in the L1 cache, so kernels that stream weights want most of the memory that it
    // shares with shared memory: on an H200 a decode step took 25% longer at 100% than at 70%, and 6% longer at 70%
    // than at 40%. Their small neighbours get the same split, because only kernels that agree on it can overlap.
    constexpr size_t kSmallSharedBytes = 20 << 10;
    constexpr int kSharedPercent = 10;
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
    if (attributes.sharedSizeBytes + shared_bytes <= kSmallSharedBytes) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, kSharedPercent),
            "load a kernel");
    }
  }
  if (shared_bytes <= entry->second) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes)),
        "give a kernel its shared memory");
  entry->second = shared_bytes;
}

void Queue::launch_untyped(void* kernel, const LaunchShape& shape, void** arguments) {
  configure(kernel, shape.shared_bytes);
  const bool overlap = std::exchange(may_overlap_, true) && architecture_ >= 90;
  if (recording()) return add_node(kernel, shape, arguments, overlap);

  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = stream(),
                                  .attrs = &attribute,
                                  .numAttrs = overlap ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

void Queue::add_node(void* kernel, const LaunchShape& shape, void** arguments, bool overlap) {
  const cudaKernelNodeParams parameters{.func = kernel,
                                        .gridDim = shape.grid,
                                        .blockDim = dim3(shape.threads),
                                        .sharedMemBytes = static_cast<unsigned>(shape.shared_bytes),
                                        .kernelParams = arguments,
                                        .extra = nullptr};
  cudaGraphNode_t node = nullptr;
  check(cudaGraphAddKernelNode(&node, graph_, nullptr, 0, &parameters), "add a kernel to a graph");
  cudaGraphNode_t previous = std::exchange(last_node_, node);
  if (previous == nullptr) return;

  cudaGraphEdgeData edge{};
  if (overlap) {
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
  }
#if CUDART_VERSION >= 13000
  check(cudaGraphAddDependencies(graph_, &previous, &node, &edge, 1), "order a graph's kernels");
#else
  check(cudaGraphAddDependencies_v2(graph_, &previous, &node, &edge, 1), "order a graph's kernels");
#endif
}

Graph Queue::record(FunctionRef<void()> issue) {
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
  check(cudaGraphUpload(executable, stream()), "upload a graph");
  return graph;
}

}  // namespace shardwise::cuda
