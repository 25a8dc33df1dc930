#include "cpu/comm/shared_memory.hpp"

#include <algorithm>
#include <utility>

namespace shardwise::cpu {

HostPeers::HostPeers(Range model_ranks, std::shared_ptr<ProcessGroup> group, std::shared_ptr<ThreadBarriers> barriers,
                     Seconds timeout)
    : processes(std::move(group)),
      all_barriers(std::move(barriers)),
      threads(all_barriers->emplace_back(model_ranks.size(), timeout, model_ranks.begin)),
      buffers(model_ranks.size()) {}

SharedMemoryTransport::SharedMemoryTransport(std::shared_ptr<HostPeers> peers, int rank, CpuBackend& backend)
    : peers_(std::move(peers)),
      rank_(rank),
      backend_(backend),
      outbox_bytes_(peers_->buffers.size()),
      received_(peers_->buffers.size()) {}

void SharedMemoryTransport::reserve(std::span<const size_t> outbox_bytes, size_t) {
  std::ranges::fill(outbox_bytes_, 0);
  buffer_ = {};
  blocks_.clear();
  const size_t bytes = bytes_for(outbox_bytes[rank_]);
  if (peers_->processes->is_alone()) {
    buffer_ = backend_.allocate(bytes, Use::Workspace);
  } else {
    blocks_.resize(ranks());
    blocks_[rank_] = SharedBlock(bytes);
    buffer_ = backend_.count(blocks_[rank_].data(), bytes, Use::Workspace);
  }
  peers_->buffers[rank_] = buffer_.data();
  std::ranges::copy(outbox_bytes, outbox_bytes_.begin());
}

void SharedMemoryTransport::connect() {
  if (blocks_.empty()) return;
  const auto handles = peers_->processes->all_gather_values<SharedBlock::Handle>({blocks_[rank_].handle()});
  peers_->processes->agree([&] {
    for (int other = 0; other < ranks(); ++other) {
      if (other != rank_) blocks_[other] = SharedBlock(handles[other]);
      peers_->buffers[other] = blocks_[other].data();
    }
  });
}

void SharedMemoryTransport::abort() noexcept {
  for (Barrier& barrier : *peers_->all_barriers) barrier.abort();
}

void SharedMemoryTransport::exchange(int count, Pieces pieces) {
  if (peers_->processes->is_alone()) {
    peers_->threads.arrive_and_wait(rank_);
  } else {
    peers_->processes->barrier();
  }
  for (int from = 0; from < ranks(); ++from) {
    for (int index = 0; index < count; ++index) {
      const Extent piece = pieces(from, rank_, index);
      received_[from][index] = piece.bytes == 0 ? nullptr : outbox_of(from) + piece.offset;
    }
  }
  parity_ = 1 - parity_;
}

}  // namespace shardwise::cpu
