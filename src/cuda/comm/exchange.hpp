#pragma once

// How GPU ranks exchange data.
//
// Each rank has a symmetric buffer, which the others can read, in its own memory or in pinned host memory. Every
// collective is one-shot: copy your data to your buffer, pass a barrier, and read the peers' buffers. Even and odd
// epochs use different halves. No rank can be two barriers ahead of a reader, so one barrier an exchange is enough.
//
// Inside a graph, the barrier spins on flags, block with block. Outside, it goes through the host, because launching
// a kernel for the first time can wait for the whole device, and so for a peer that is spinning.

#include <cstdint>

#include "backend/ops.hpp"
#include "cuda/stream.hpp"

namespace shardwise::cuda {

inline constexpr int kExchangeBlocks = 32;  // The most that ever spin.

/// What every rank knows about one rank.
struct Peer {
  std::byte* buffer = nullptr;
  uint64_t* flags = nullptr;  // [kExchangeBlocks, ranks]: the last exchange that each block of each rank has joined.
  Range vocabulary;
};

/// A rank's count of exchanges. Kernels advance it themselves, so that a graph can be replayed.
struct EpochCounter {
  uint64_t completed = 0;
  unsigned blocks_done = 0;
};

/// Why waits fail. It lives in pinned memory, and the ranks of a process share it.
struct AbortFlag {
  enum Cause : int32_t { None, Aborted, TimedOut };

  int32_t cause = None;
  int32_t waiter = 0;
  int32_t missing = 0;
};

/// Lets spinning kernels out of a launch that is stuck half-way. It lives in pinned memory, and all ranks share it.
///
/// Between two ranks' launches, another thread can make a call that waits for the device and holds up the second
/// launch; cudaFree does. So a kernel waits only `patience_ns` in a step that not every rank has launched. The
/// step then runs to its end on wrong data, and the host launches it again, which overwrites all that it wrote.
struct LaunchWatch {
  uint64_t launched = 0;  // The last step that every rank has launched.
  uint64_t patience_ns = 0;
  uint64_t gave_up = 0;
};

struct Exchange {
  int rank = 0;
  int ranks = 1;
  const Peer* peers = nullptr;
  const SumSlot* slots = nullptr;
  int slot_count = 0;
  size_t half_bytes = 0;
  EpochCounter* counter = nullptr;
  AbortFlag* abort_flag = nullptr;
  uint64_t timeout_ns = 0;
  LaunchWatch* watch = nullptr;
  const uint64_t* step_number = nullptr;  // On the device; null outside a graph.

  int spin_blocks = 1;  // The same on every rank, and so few that those of ranks sharing a GPU all fit on it.
  bool spins = false;   // If not, publish() and a barrier on the host have come before.

  /// Waiting blocks of the next kernel could then crowd out the peer that this kernel is waiting for.
  bool shares_device = false;
};

/// Copies 4-byte elements to this rank's buffer, for an exchange that does not spin.
void publish(Stream& stream, const Exchange& exchange, Rows mine);

/// The exchanges of Collective::gather_logits and Collective::broadcast. `mine` is what this rank
/// publishes: its columns of `logits`, or rank 0's `words`.
void gather_logits(Stream& stream, const Exchange& exchange, Rows mine, Rows logits);
void broadcast(Stream& stream, const Exchange& exchange, Rows mine, Rows words);

/// Tests a link in both directions. Writing puts a pattern in this rank's buffer and in every peer's flags;
/// checking, after all ranks have written, sets `*broken` unless every pattern arrived, and clears the flags.
void write_link_pattern(Stream& stream, const Exchange& exchange);
void check_link_pattern(Stream& stream, const Exchange& exchange, int32_t* broken);

inline constexpr size_t kLinkPatternBytes = 4096;

}  // namespace shardwise::cuda
