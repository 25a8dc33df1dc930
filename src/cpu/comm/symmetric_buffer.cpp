#include "cpu/comm/symmetric_buffer.hpp"

#include <utility>

namespace shardwise {

HostPeers::HostPeers(Range model_ranks, std::shared_ptr<ProcessGroup> group, std::shared_ptr<ThreadBarriers> barriers,
                     Seconds timeout)
    : processes(std::move(group)),
      all_barriers(std::move(barriers)),
      threads(all_barriers->emplace_back(model_ranks.size(), timeout, model_ranks.begin)),
      buffers(model_ranks.size()) {}

SymmetricBuffer::SymmetricBuffer(std::shared_ptr<HostPeers> peers, int rank, cpu::CpuBackend& backend)
    : peers_(std::move(peers)), rank_(rank), backend_(backend) {}

void SymmetricBuffer::reserve(size_t bytes) {
  buffer_ = {};
  blocks_.clear();
  if (peers_->processes->is_alone()) {
    buffer_ = backend_.allocate(bytes, Use::Workspace);
  } else {
    blocks_.resize(ranks());
    blocks_[rank_] = SharedBlock(bytes);
    buffer_ = backend_.count(blocks_[rank_].data(), bytes, Use::Workspace);
  }
  peers_->buffers[rank_] = buffer_.data();
}

void SymmetricBuffer::connect() {
  if (blocks_.empty()) return;
  const auto handles = peers_->processes->all_gather_values<SharedBlock::Handle>({blocks_[rank_].handle()});
  peers_->processes->agree([&] {
    for (int other = 0; other < ranks(); ++other) {
      if (other != rank_) blocks_[other] = SharedBlock(handles[other]);
      peers_->buffers[other] = blocks_[other].data();
    }
  });
}

void SymmetricBuffer::abort() noexcept {
  for (Barrier& barrier : *peers_->all_barriers) barrier.abort();
}

void SymmetricBuffer::barrier() {
  if (peers_->processes->is_alone()) return peers_->threads.arrive_and_wait(rank_);
  peers_->processes->barrier();
}

}  // namespace shardwise
