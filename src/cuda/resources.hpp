#pragma once

// Status checks and owners for the CUDA runtime's handles.

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

#include "core/buffer.hpp"

namespace shardwise::cuda {

/// Throws unless `status` is success. `action` completes "CUDA could not ...".
void check(cudaError_t status, const char* action);

template <class Handle, cudaError_t (*kDestroy)(Handle)>
struct Destroyer {
  void operator()(Handle handle) const { kDestroy(handle); }
};

template <class Handle, cudaError_t (*kDestroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Handle, kDestroy>>;

using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

Event make_event(unsigned flags = cudaEventDisableTiming);

/// Whether the current GPU has no memory but the host's, as on Jetson and DGX Spark.
bool has_unified_memory();

/// Bytes that the current device can still give.
size_t free_memory();

/// For a thread of our own: makes a GPU current, and keeps the thread's calls from breaking another's stream capture.
void allow_calls_during_captures(int ordinal);

/// Memory of the current device, not zeroed, and counted in `ledger` if there is one.
Buffer device_memory(size_t bytes);
Buffer device_memory(size_t bytes, Use use, MemoryLedger& ledger);

/// Zeroed page-locked host memory that kernels on any device can address.
Buffer pinned_memory(size_t bytes);

/// The same as the system gives it, for gigabytes that are about to be filled.
Buffer pinned_memory(size_t bytes, Use use, MemoryLedger& ledger);

}  // namespace shardwise::cuda
