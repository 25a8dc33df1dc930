#pragma once

#include "core/shared_block.hpp"
#include "cuda/backend.hpp"

namespace shardwise::cuda {

/// Where buffers and flags live.
enum class Medium : uint8_t { PeerMemory, HostMemory };

/// Memory that the kernels of other ranks address. The GPU that will use it must be current.
class GpuRegion {
 public:
  struct Handle {
    cudaIpcMemHandle_t device;
    SharedBlock::Handle host;
  };

  GpuRegion() = default;

  /// Allocates it. Only if `exported` does it have a handle, with which another process can open it.
  GpuRegion(Medium medium, size_t bytes, CudaBackend& backend, bool exported);
  GpuRegion(Medium medium, const Handle& handle);

  GpuRegion(GpuRegion&&) = default;
  GpuRegion& operator=(GpuRegion&& other) noexcept;

  std::byte* data() const { return memory_.data(); }
  const Handle& handle() const { return handle_; }

 private:
  void pin_block();

  Handle handle_{};
  SharedBlock block_;  // Before the memory, which must be unpinned first.
  Buffer memory_;
};

}  // namespace shardwise::cuda
