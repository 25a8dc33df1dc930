#pragma once

// How GPU ranks on one host exchange data.
//
// Each rank has a symmetric buffer, which the others can address, in its own memory or in pinned host memory. It has
// three sections (SymmetricLayout):
//
// - Staging. A rank writes there, passes a barrier, and the others read. Even and odd epochs use different halves. No
//   rank can be two barriers ahead of a reader, so one barrier an exchange is enough.
// - The inbox of the one-shot all-reduce. Peers write packets into it, each 8 bytes with a value and the epoch's tag,
//   and the rank polls those. That takes one trip over the link, and nothing needs clearing. It has two halves too. In
//   host memory a rank writes only to its own inbox, which all others poll.
// - The partial sums of the two-shot all-reduce: barrier, each rank sums its own rows into its staging, barrier,
//   all-gather. The second barrier frees the partial sums for the next product.

#include <algorithm>
#include <cstdint>
#include <vector>

#include "backend/collective_plan.hpp"
#include "backend/ops.hpp"
#include "cuda/comm/layout.hpp"
#include "cuda/comm/probes.hpp"
#include "cuda/stream.hpp"

namespace shardwise::cuda {

inline constexpr int kExchangeBlocks = 32;  // The most that ever spin.
inline constexpr int kMaxSumSlots = 256;    // Terms of an all-reduce, and so ranks of a stage.

/// What every rank knows about one rank.
struct Peer {
  std::byte* buffer = nullptr;
  /// [kExchangeBlocks + 1, ranks]: the last exchange that each block of each rank has joined, and then its last
  /// barrier.
  uint64_t* flags = nullptr;
  Range vocabulary;
};

/// The plan's slots, as kernels take them. They add half a tree at a time, and up to four ranks need only one half.
inline std::vector<SumSlot> kernel_slots(const CollectivePlan& plan) {
  const std::vector<SumSlot>& all = plan.slots;
  const bool has_gaps = all.size() == kLeaves && std::max({all[1].rank, all[3].rank, all[5].rank, all[7].rank}) < 0;
  return has_gaps ? std::vector{all[0], all[2], all[4], all[6]} : all;
}

/// A rank's counts. Kernels advance them, so that a graph can be replayed.
struct EpochCounter {
  uint64_t completed = 0;
  uint64_t barriers = 0;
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
  uint64_t gave_up = 0;  // The step in which nobody waits any more, if there is one.
};

/// What ends a kernel's wait, other than the arrival of what it waits for.
struct WaitLimits {
  int rank = 0;  // In the whole model.
  AbortFlag* abort_flag = nullptr;
  uint64_t timeout_ns = 0;
  LaunchWatch* watch = nullptr;
  const uint64_t* step_number = nullptr;  // On the device. Null unless the launch is watched.
};

struct Exchange {
  int rank = 0;
  int ranks = 1;
  const Peer* peers = nullptr;
  const SumSlot* slots = nullptr;
  int slot_count = 0;
  SymmetricLayout layout;
  EpochCounter* counter = nullptr;
  WaitLimits limits;

  int spin_blocks = 1;  // The same on every rank, and so few that those of ranks sharing a GPU all fit on it.
  bool spins = false;   // If not, the data was published and a barrier passed before the kernel.

  /// Waiting blocks of the next kernel could then crowd out the peer that this kernel is waiting for.
  bool shares_device = false;

  Probes probes;
};

/// One of `count` pieces of each rank's rows. Through host memory, a rank sends a piece while it sums the one before.
struct Chunk {
  int index = 0;
  int count = 1;

  SHARDWISE_SHARED Range of(Range rows) const {
    const Range part = even_part(rows.size(), count, index);
    return {rows.begin + part.begin, rows.begin + part.end};
  }
};

/// A rank's work in one launch of the two-shot all-reduce.
struct OwnShare {
  Range rows;                   // That it sums.
  Range held;                   // The tokens whose partial sums the peers' buffers hold.
  bool stages_normed = false;   // Its normed rows also go to its staging, for all_gather_rows.
  Chunk published{.count = 0};  // What publish_partials would send meanwhile, if anything.
};

// Launchers. Those of the all-reduce itself are in cuda/kernels/residual.cu.

/// Later kernels start once every rank has come this far. One block spins.
void spin_barrier(Stream& stream, const Exchange& exchange);

/// Loads that kernel. Its first launch would otherwise wait for the device, and so for a peer that spins.
void load_barrier(Stream& stream);

/// Copies rows to this rank's staging. Their bytes are a multiple of 16, as are all rows' here.
void publish(Stream& stream, const Exchange& exchange, Rows mine);

/// Sends the packets of a one-shot all-reduce that does not spin.
void publish_packets(Stream& stream, const Exchange& exchange, Partials mine);

/// Copies a chunk of the other ranks' tokens to this rank's symmetric partial sums.
void publish_partials(Stream& stream, const Exchange& exchange, Partials mine, int tokens, Chunk chunk);

/// After a barrier: fills the rows that others own, from their staging.
void all_gather_rows(Stream& stream, const Exchange& exchange, Rows rows);

/// The exchanges of Collective with these names. `mine` is what this rank publishes, and is empty if it has nothing to.
void gather_logits(Stream& stream, const Exchange& exchange, Rows mine, Rows logits);
void gather(Stream& stream, const Exchange& exchange, Rows mine, Rows all);
void broadcast(Stream& stream, const Exchange& exchange, Rows mine, Rows words);

/// Sets a counter that another process waits for, after all earlier work; and waits for the counter of rank `writer`.
void signal_count(Stream& stream, uint64_t* counter, uint64_t count);
void wait_for_count(Stream& stream, const uint64_t* counter, uint64_t count, int writer, const WaitLimits& limits);

}  // namespace shardwise::cuda
