#include "cuda/resources.hpp"

#include <cstring>

#include "core/errors.hpp"

namespace shardwise::cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error if it is of a kind that the device survives.
  if (status == cudaErrorMemoryAllocation) {
    fail(ErrorKind::OutOfMemory, "there is not enough memory to ", action,
         "; free some, use a 16-bit dtype or more GPUs, or send less at once");
  }
  fail(ErrorKind::Device, "CUDA could not ", action, ": ", cudaGetErrorString(status), " (", cudaGetErrorName(status),
       ")");
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "create an event");
  return Event(event);
}

Buffer device_memory(size_t bytes, Use use, MemoryLedger& ledger) {
  if (bytes == 0) return {};
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), str_cat("allocate ", format_bytes(bytes), " on the GPU").c_str());
  return ledger.track(data, bytes, use, cudaFree);
}

Buffer pinned_memory(size_t bytes) {
  if (bytes == 0) return {};
  void* data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
        str_cat("pin ", format_bytes(bytes), " on the host").c_str());
  std::memset(data, 0, bytes);
  return {data, cudaFreeHost};
}

}  // namespace shardwise::cuda
