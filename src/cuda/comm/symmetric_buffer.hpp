#pragma once

#include <memory>
#include <vector>

#include "cuda/backend.hpp"
#include "cuda/comm/layout.hpp"
#include "dist/process_group.hpp"

namespace shardwise::cuda {

/// Where each rank's buffer lies, for this process's kernels. Its ranks share the list.
using Addresses = std::shared_ptr<std::vector<std::byte*>>;

/// One rank's part of a buffer that every rank of a group has, and that the others' kernels address. The rank's GPU
/// must be current for every call.
///
/// CUDA leaves it undefined what happens to GPU memory that is freed while another process maps it. So a rank first
/// unmaps its peers', and then waits for them to unmap its own or to end. If they take long, a thread frees it later.
class SymmetricBuffer {
 public:
  SymmetricBuffer(Medium medium, Addresses addresses, int rank, CudaBackend& backend, ProcessGroup& process_group)
      : medium_(medium), addresses_(std::move(addresses)), rank_(rank), backend_(backend), processes_(process_group) {}
  ~SymmetricBuffer() { release(); }
  SymmetricBuffer(const SymmetricBuffer&) = delete;
  SymmetricBuffer& operator=(const SymmetricBuffer&) = delete;

  /// Replaces this rank's buffer with zeros. Every rank must do so, and then connect, before any is used.
  void allocate(size_t bytes);

  /// Maps the buffers of those `ranks` that are in other processes.
  void connect(Range ranks);

  std::byte* of(int rank) const { return (*addresses_)[rank]; }

 private:
  struct Handle {
    cudaIpcMemHandle_t device;
    SharedBlock::Handle block;
  };

  /// In host memory the block is the buffer. Otherwise the processes that map the buffer hold claims on it.
  struct Mapping {
    SharedBlock block;  // Before the memory, which must go first.
    Buffer memory;
  };

  void map(int rank, const Handle& handle);
  void release() noexcept;

  Medium medium_;
  Addresses addresses_;
  int rank_;
  CudaBackend& backend_;
  ProcessGroup& processes_;
  Handle handle_{};
  std::unique_ptr<Mapping> own_;
  Buffer counted_;  // The ledger's entry for memory that may outlive the ledger.
  std::vector<Mapping> peers_;
};

}  // namespace shardwise::cuda
