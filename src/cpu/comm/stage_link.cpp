#include "cpu/comm/stage_link.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/errors.hpp"

namespace shardwise::cpu {

CpuStageLink::CpuStageLink(std::unique_ptr<Transport> transport, int stage_ranks)
    : transport_(std::move(transport)), stage_ranks_(stage_ranks) {}

void CpuStageLink::reserve(size_t bytes) {
  std::vector<size_t> outbox_bytes(transport_->ranks());
  std::fill(outbox_bytes.begin(), outbox_bytes.end() - stage_ranks_, bytes);
  capacity_ = 0;
  transport_->reserve(outbox_bytes, transport_->rank() < stage_ranks_ ? 0 : bytes);
  capacity_ = bytes;
}

void CpuStageLink::shift(std::span<const std::byte> sent, std::span<std::byte> received) {
  if (const size_t bytes = std::max(sent.size(), received.size()); bytes > capacity_) {
    fail(ErrorKind::State, "a message of ", bytes, " bytes between stages exceeds the ", capacity_, " reserved");
  }
  const int rank = transport_->rank();
  if (rank + stage_ranks_ < transport_->ranks()) std::ranges::copy(sent, transport_->outbox().begin());
  transport_->exchange(1, [&](int from, int to, int) {
    return to == from + stage_ranks_ ? Extent{.bytes = from == rank ? sent.size() : received.size()} : Extent{};
  });
  if (rank >= stage_ranks_) std::copy_n(transport_->received(rank - stage_ranks_, 0), received.size(), received.data());
}

}  // namespace shardwise::cpu
