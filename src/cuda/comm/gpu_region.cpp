#include "cuda/comm/gpu_region.hpp"

#include <utility>

namespace shardwise::cuda {

GpuRegion::GpuRegion(Medium medium, size_t bytes, CudaBackend& backend, bool exported) {
  if (!exported) {
    memory_ = medium == Medium::PeerMemory ? backend.allocate(bytes, Use::Workspace) : pinned_memory(bytes);
  } else if (medium == Medium::PeerMemory) {
    constexpr size_t kBlock = 2 << 20;  // A handle to less would share its neighbours too.
    memory_ = backend.allocate(round_up(bytes, kBlock), Use::Workspace);
    check(cudaIpcGetMemHandle(&handle_.device, memory_.data()), "share GPU memory with another process");
  } else {
    block_ = SharedBlock(bytes);
    handle_.host = block_.handle();
    pin_block();
  }
}

GpuRegion::GpuRegion(Medium medium, const Handle& handle) : handle_(handle) {
  if (medium == Medium::HostMemory) {
    block_ = SharedBlock(handle.host);
    pin_block();
    return;
  }
  void* data = nullptr;
  check(cudaIpcOpenMemHandle(&data, handle.device, cudaIpcMemLazyEnablePeerAccess),
        "open another process's GPU memory");
  memory_ = {data, cudaIpcCloseMemHandle};
}

GpuRegion& GpuRegion::operator=(GpuRegion&& other) noexcept {
  handle_ = other.handle_;
  memory_ = std::move(other.memory_);
  block_ = std::move(other.block_);
  return *this;
}

void GpuRegion::pin_block() {
  std::byte* host = block_.data();
  check(cudaHostRegister(host, block_.handle().bytes, cudaHostRegisterMapped), "pin shared memory");
  void* device = nullptr;
  const cudaError_t status = cudaHostGetDevicePointer(&device, host, 0);
  if (status != cudaSuccess) cudaHostUnregister(host);
  check(status, "map shared memory");
  memory_ = {device, [host](std::byte*) { cudaHostUnregister(host); }};
}

}  // namespace shardwise::cuda
