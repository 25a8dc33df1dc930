#pragma once

// Which all-reduce a step takes, and the memory for it. It needs no CUDA header, so that any build can plan for a GPU.

#include <algorithm>
#include <cstdint>

#include "backend/batch.hpp"
#include "backend/collective_plan.hpp"
#include "backend/transport_info.hpp"
#include "core/rows.hpp"

namespace shardwise::cuda {

/// What carries the data. In the first two lie the symmetric buffers and flags.
enum class Medium : uint8_t { PeerMemory, HostMemory, Nccl };

inline TransportInfo transport_of(Medium medium) {
  if (medium == Medium::PeerMemory) return {"peer memory"};
  return {.name = "pinned host memory", .through_host_memory = true};
}

/// The most tokens whose all-reduce is one-shot. Both kinds give the same bits.
///
/// The limits are estimates of where the one-shot's extra bytes cost as much as the two-shot's barriers: about 10 us at
/// 370 GB/s between peers, and 20 us at 25 GB/s through the host. `shardwise bench --collectives` shows the real ones.
inline int one_shot_rows(Medium medium, int ranks, const CollectiveSize& size) {
  constexpr size_t kKibibytes[][3] = {
      // 2 ranks, up to 4, more
      {1024, 512, 256},  // PeerMemory
      {128, 64, 32},     // HostMemory
      {1024, 512, 256},  // Nccl, in reproducible mode
  };
  const size_t limit = kKibibytes[static_cast<int>(medium)][ranks <= 2 ? 0 : ranks <= 4 ? 1 : 2] << 10;
  return static_cast<int>(std::max<size_t>(limit / (sizeof(float) * size.hidden * size.terms), 1));
}

/// Through host memory, the pieces in which a rank sends its partial sums. The bus carries both directions at once.
inline int chunks_through_host(int rows) { return std::clamp(rows / 256, 1, 8); }

inline constexpr int kPacketFactor = 2;  // A packet has a tag beside each value.

/// What a rank's staging must hold for Collective's gathers, whose messages are not cut.
inline size_t gathered_bytes(const CollectivePlan& plan, const CollectiveSize& size) {
  size_t bytes = sizeof(float) * kMaxGatheredWords * size.outputs;
  for (const CollectivePlan::Share& share : plan.shares)
    bytes = std::max(bytes, sizeof(float) * size.whole_rows * padded(share.vocabulary.size()));
  return bytes;
}

/// The bytes of `tokens` tokens' partial sums, on the rank that has most.
inline size_t most_partials_bytes(const CollectivePlan& plan, const CollectiveSize& size, int tokens) {
  return std::ranges::max(plan.shares, {}, &CollectivePlan::Share::parts)
      .partials_bytes(tokens * size.terms, size.hidden);
}

/// The sections of a symmetric buffer, which exchange.hpp describes. They are the same on every rank.
struct SymmetricLayout {
  size_t staging_half = 0;  // Staging comes first.
  size_t inbox = 0;
  size_t inbox_half = 0;
  size_t sender_stride = 0;  // Within a half. Zero if a rank writes only to its own inbox.
  size_t partials = 0;
  size_t bytes = 0;

  static SymmetricLayout of(const CollectivePlan& plan, const CollectiveSize& size, Medium medium) {
    const auto aligned = [](size_t bytes) { return round_up<size_t>(bytes, 256); };
    const int ranks = plan.ranks();
    const size_t packets = aligned(
        kPacketFactor * most_partials_bytes(plan, size, std::min(size.rows, one_shot_rows(medium, ranks, size))));
    SymmetricLayout layout;
    layout.staging_half =
        aligned(std::max(gathered_bytes(plan, size), sizeof(float) * ceil_div(size.rows, ranks) * size.hidden));
    layout.inbox = 2 * layout.staging_half;
    layout.sender_stride = medium == Medium::PeerMemory ? packets : 0;
    layout.inbox_half = medium == Medium::PeerMemory ? ranks * packets : packets;
    layout.partials = layout.inbox + 2 * layout.inbox_half;
    layout.bytes = layout.partials + most_partials_bytes(plan, size, size.rows);
    return layout;
  }
};

inline constexpr int kStageMessages = 2;  // That a stage may have sent, and the next not yet taken.

}  // namespace shardwise::cuda
