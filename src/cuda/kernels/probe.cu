// Kernels that ask the device about itself.

#include "cuda/kernels/launchers.hpp"
#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kProbeThreads = 256;
constexpr int kLoads = 8;  // In flight for each thread.

__global__ void read_kernel(const uint4* data, uint32_t* never_written) {
  const uint4* mine = data + size_t{blockIdx.x} * kProbeThreads * kLoads + threadIdx.x;
  uint4 loaded[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) loaded[i] = load_streaming(mine + i * kProbeThreads, true);
  uint32_t mixed = 0;
#pragma unroll
  for (const uint4& value : loaded) mixed ^= value.x ^ value.y ^ value.z ^ value.w;
  if (never_written != nullptr) *never_written = mixed;
}

}  // namespace

cudaError_t loaded_architecture(int& architecture) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, read_kernel);
  architecture = attributes.ptxVersion;
  return status;
}

void read_memory(Stream& stream, const std::byte* data, size_t bytes) {
  stream.fence();
  stream.launch(read_kernel, {dim3(bytes / (sizeof(uint4) * kProbeThreads * kLoads)), kProbeThreads},
                reinterpret_cast<const uint4*>(data), nullptr);
}

}  // namespace shardwise::cuda
