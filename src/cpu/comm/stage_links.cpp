#include "cpu/comm/stage_links.hpp"

#include <algorithm>
#include <utility>

#include "core/errors.hpp"

namespace shardwise {
namespace {

void require_reserved(size_t sent, size_t received, size_t capacity) {
  if (const size_t bytes = std::max(sent, received); bytes > capacity) {
    fail(ErrorKind::State, "a message of ", bytes, " bytes between stages exceeds the ", capacity, " reserved");
  }
}

}  // namespace

SharedMemoryStageLink::SharedMemoryStageLink(std::shared_ptr<HostPeers> peers, int rank, int stage_ranks,
                                             cpu::CpuBackend& backend)
    : buffer_(std::move(peers), rank, backend), stage_ranks_(stage_ranks) {}

void SharedMemoryStageLink::reserve(size_t bytes) {
  capacity_ = 0;
  buffer_.reserve(is_last() ? 0 : 2 * bytes);
  capacity_ = bytes;
}

void SharedMemoryStageLink::shift(std::span<const std::byte> sent, std::span<std::byte> received) {
  require_reserved(sent.size(), received.size(), capacity_);
  parity_ = 1 - parity_;
  const auto slot_of = [&](int rank) { return buffer_.of(rank) + parity_ * capacity_; };
  if (!is_last()) std::ranges::copy(sent, slot_of(buffer_.rank()));
  buffer_.barrier();
  if (const int before = buffer_.rank() - stage_ranks_; before >= 0) {
    std::copy_n(slot_of(before), received.size(), received.data());
  }
}

RelayedStageLink::RelayedStageLink(std::shared_ptr<ProcessGroup> processes, int stage_ranks, cpu::CpuBackend& backend)
    : processes_(std::move(processes)), stage_ranks_(stage_ranks), backend_(backend), round_(processes_->size()) {}

void RelayedStageLink::reserve(size_t bytes) {
  capacity_ = 0;
  counted_ = {};
  round_.memory = {};
  round_.memory = RelayMemory(2 * bytes);
  counted_ = backend_.count(round_.memory.bytes().data(), 2 * bytes, Use::Workspace);
  capacity_ = bytes;
}

void RelayedStageLink::shift(std::span<const std::byte> sent, std::span<std::byte> received) {
  require_reserved(sent.size(), received.size(), capacity_);
  const int before = processes_->rank() - stage_ranks_;
  const int after = processes_->rank() + stage_ranks_;
  if (after < processes_->size()) {
    round_.to[after] = round_.memory.bytes().first(sent.size());
    std::ranges::copy(sent, round_.to[after].begin());
  }
  if (before >= 0) round_.from[before] = round_.memory.bytes().subspan(capacity_, received.size());
  processes_->transfer(round_);
  if (before >= 0) std::ranges::copy(round_.from[before], received.begin());
}

}  // namespace shardwise
