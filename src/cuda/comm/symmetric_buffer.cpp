#include "cuda/comm/symmetric_buffer.hpp"

#include <thread>
#include <utility>

namespace shardwise::cuda {
namespace {

Buffer pin(const SharedBlock& block) {
  std::byte* host = block.data();
  check(cudaHostRegister(host, block.handle().bytes, cudaHostRegisterMapped), "pin shared memory");
  void* device = nullptr;
  const cudaError_t status = cudaHostGetDevicePointer(&device, host, 0);
  if (status != cudaSuccess) cudaHostUnregister(host);
  check(status, "map shared memory");
  return {device, [host](std::byte*) { cudaHostUnregister(host); }};
}

bool is_claimed(const SharedBlock& block, int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    if (block.is_claimed_by_another(rank)) return true;
  }
  return false;
}

}  // namespace

void SymmetricBuffer::allocate(size_t bytes) {
  release();
  auto own = std::make_unique<Mapping>();
  if (bytes == 0) return;
  if (medium_ == Medium::HostMemory && processes_.is_alone()) {
    own->memory = pinned_memory(bytes);
  } else if (medium_ == Medium::HostMemory) {
    own->block = SharedBlock(bytes);
    own->memory = pin(own->block);
  } else if (processes_.is_alone()) {
    own->memory = backend_.allocate(bytes, Use::Workspace);
  } else {
    constexpr size_t kBlock = 2 << 20;  // A handle to less would share its neighbours too.
    own->block = SharedBlock(1);
    own->memory = device_memory(round_up(bytes, kBlock));
    counted_ = backend_.count(own->memory.data(), round_up(bytes, kBlock), Use::Workspace);
    check(cudaIpcGetMemHandle(&handle_.device, own->memory.data()), "share GPU memory with another process");
  }
  if (medium_ == Medium::PeerMemory) {
    backend_.stream().clear(own->memory.data(), bytes);
    backend_.stream().synchronize();
  }
  handle_.block = own->block.handle();
  (*addresses_)[rank_] = own->memory.data();
  own_ = std::move(own);
}

void SymmetricBuffer::connect(Range ranks) {
  if (processes_.is_alone()) return;
  const auto handles = processes_.all_gather_values<Handle>({handle_});
  processes_.agree([&] {
    for (int rank = ranks.begin; rank < ranks.end; ++rank) {
      if (rank != rank_ && handles[rank].block.bytes > 0) map(rank, handles[rank]);
    }
  });
}

void SymmetricBuffer::map(int rank, const Handle& handle) {
  Mapping& peer = peers_.emplace_back(Mapping{.block = SharedBlock(handle.block)});
  if (medium_ == Medium::HostMemory) {
    peer.memory = pin(peer.block);
  } else {
    peer.block.claim(rank_);
    void* data = nullptr;
    check(cudaIpcOpenMemHandle(&data, handle.device, cudaIpcMemLazyEnablePeerAccess),
          "open another process's GPU memory");
    peer.memory = {data, cudaIpcCloseMemHandle};
  }
  (*addresses_)[rank] = peer.memory.data();
}

void SymmetricBuffer::release() noexcept {
  if (!peers_.empty()) cudaStreamSynchronize(backend_.stream().handle());
  peers_.clear();
  counted_ = {};
  handle_ = {};
  std::unique_ptr<Mapping> own = std::move(own_);
  if (!own || medium_ != Medium::PeerMemory || processes_.is_alone()) return;

  const int ranks = processes_.size();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(250);
  while (is_claimed(own->block, ranks) && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (!is_claimed(own->block, ranks)) return;
  std::thread([own = std::move(own), ranks, ordinal = backend_.ordinal()] {
    allow_calls_during_captures(ordinal);
    while (is_claimed(own->block, ranks)) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }).detach();
}

}  // namespace shardwise::cuda
