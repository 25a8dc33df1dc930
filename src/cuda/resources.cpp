#include "cuda/resources.hpp"

#include <algorithm>
#include <cstring>

#include "core/errors.hpp"
#include "core/host.hpp"

namespace shardwise::cuda {

bool has_unified_memory() {
  int ordinal = 0;
  int integrated = 0;
  check(cudaGetDevice(&ordinal), "name the current GPU");
  check(cudaDeviceGetAttribute(&integrated, cudaDevAttrIntegrated, ordinal), "describe the GPU");
  return integrated != 0;
}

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

// With unified memory, the driver counts the page cache as used, though the kernel gives it up on demand.
size_t free_memory() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "report its free memory");
  return has_unified_memory() ? std::min(total, Host().free_bytes()) : free;
}

void allow_calls_during_captures(int ordinal) {
  cudaSetDevice(ordinal);
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
}

Buffer device_memory(size_t bytes, Use use, MemoryLedger& ledger) {
  ledger.require_room(bytes);
  const auto memory = std::make_shared<Buffer>(device_memory(bytes));
  return bytes == 0 ? Buffer() : ledger.track(memory->data(), bytes, use, [memory](std::byte*) { *memory = {}; });
}

Buffer device_memory(size_t bytes) {
  if (bytes == 0) return {};
  void* data = nullptr;
  // Taking more unified memory than is free can swap or kill, where a card's own memory would only refuse.
  const bool overdraws = has_unified_memory() && !Host().has_room_for(bytes);
  check(overdraws ? cudaErrorMemoryAllocation : cudaMalloc(&data, bytes),
        str_cat("allocate ", format_bytes(bytes), " on the GPU").c_str());
  return {data, cudaFree};
}

static void* pin(size_t bytes) {
  void* data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
        str_cat("pin ", format_bytes(bytes), " on the host").c_str());
  return data;
}

Buffer pinned_memory(size_t bytes) {
  if (bytes == 0) return {};
  return {std::memset(pin(bytes), 0, bytes), cudaFreeHost};
}

Buffer pinned_memory(size_t bytes, Use use, MemoryLedger& ledger) {
  return bytes == 0 ? Buffer{} : ledger.track(pin(bytes), bytes, use, cudaFreeHost);
}

}  // namespace shardwise::cuda
