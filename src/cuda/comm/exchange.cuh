#pragma once

// The device side of an exchange, for kernels to fuse with their own work.

#include "cuda/comm/exchange.hpp"
#include "cuda/kernels/common.cuh"

namespace shardwise::cuda {

__device__ __forceinline__ void store_release(uint64_t* flag, uint64_t value) {
#if __CUDA_ARCH__ >= 700
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
#else
  __threadfence_system();
  *static_cast<volatile uint64_t*>(flag) = value;
#endif
}

__device__ __forceinline__ uint64_t load_acquire(const uint64_t* flag) {
  uint64_t value = 0;
#if __CUDA_ARCH__ >= 700
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
#else
  value = *static_cast<const volatile uint64_t*>(flag);
  __threadfence_system();
#endif
  return value;
}

/// Two values, each beside its tag. Only 8 bytes are sure to arrive together, so both tags are needed.
struct Packets {
  uint4 words;

  __device__ static Packets load(const uint4* from) {
    uint4 words;
    asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from));
    return {words};
  }

  __device__ static void store(uint4* to, uint32_t first, uint32_t second, uint32_t tag) {
    asm volatile("st.volatile.global.v4.u32 [%0], {%1,%2,%3,%2};" ::"l"(to), "r"(first), "r"(tag), "r"(second)
                 : "memory");
  }

  __device__ bool have(uint32_t tag) const { return words.y == tag && words.w == tag; }
};

/// A thread's patience, over all of its waits in one kernel.
class Waiter {
 public:
  /// Call it after each look in vain for data of the model's rank `missing`.
  __device__ __forceinline__ bool goes_on(const WaitLimits& limits, int missing) {
    constexpr unsigned kSpinsBetweenLooks = 1024;  // The abort flag is across the bus.
    if (!gave_up_ && ++spins_ % kSpinsBetweenLooks == 0) gave_up_ = is_pointless(limits, missing);
    return !gave_up_;
  }

  __device__ void wait_for(const uint64_t* flag, uint64_t count, const WaitLimits& limits, int missing) {
    while (load_acquire(flag) < count && goes_on(limits, missing)) {
    }
  }

 private:
  __device__ bool is_pointless(const WaitLimits& limits, int missing) {
    volatile AbortFlag& abort_flag = *limits.abort_flag;
    if (abort_flag.cause != AbortFlag::None) return true;
    if (start_ == 0) start_ = nanoseconds();
    const uint64_t waited = nanoseconds() - start_;
    if (limits.step_number != nullptr && launch_is_stuck(*limits.watch, *limits.step_number, waited)) return true;
    if (waited < limits.timeout_ns) return false;
    abort_flag.waiter = limits.rank;
    abort_flag.missing = missing;
    __threadfence_system();
    abort_flag.cause = AbortFlag::TimedOut;
    return true;
  }

  // Ranks that are launched late must not wait either, since the others have overwritten their packets by then.
  static __device__ bool launch_is_stuck(volatile LaunchWatch& watch, uint64_t step, uint64_t waited) {
    if (watch.gave_up == step) return true;
    if (step <= watch.launched || waited < watch.patience_ns) return false;
    watch.gave_up = step;
    return true;
  }

  static __device__ uint64_t nanoseconds() {
    uint64_t time = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  }

  uint64_t start_ = 0;
  unsigned spins_ = 0;
  bool gave_up_ = false;
};

__device__ __forceinline__ int model_rank(const Exchange& exchange, int peer) {
  return exchange.limits.rank - exchange.rank + peer;
}

__device__ __forceinline__ void count_traffic(const Exchange& exchange, int owner, unsigned bytes) {
  if (exchange.probes.traffic != nullptr) atomicAdd(exchange.probes.traffic + owner, bytes);
}

/// A rank's own buffer is across a link only if it lies in host memory.
__device__ __forceinline__ void count_own_traffic(const Exchange& exchange, unsigned bytes) {
  if (exchange.layout.sender_stride == 0) count_traffic(exchange, exchange.rank, bytes);
}

/// See Probes. Most pauses are short, so that a long one lets the other ranks get far ahead.
__device__ __forceinline__ void pause_if_probed(const Exchange& exchange) {
  if (exchange.probes.max_delay_cycles == 0) return;
  const long long start = clock64();
  const uint64_t bits = derive_key(start, warp_index());
  while (clock64() - start < (exchange.probes.max_delay_cycles >> bits % 64)) {
  }
}

/// Returns once the block of every rank that uses this row of flags has come here, or waiting has become pointless.
__device__ __forceinline__ void block_barrier(const Exchange& exchange, int flag_row, uint64_t number) {
  const int first_flag = flag_row * exchange.ranks;
  __syncthreads();
  for (int peer = thread_index(); peer < exchange.ranks; peer += block_threads()) {
    if (peer != exchange.rank) store_release(exchange.peers[peer].flags + first_flag + exchange.rank, number);
  }
  Waiter waiter;
  for (int peer = thread_index(); peer < exchange.ranks; peer += block_threads()) {
    if (peer == exchange.rank) continue;
    waiter.wait_for(exchange.peers[exchange.rank].flags + first_flag + peer, number, exchange.limits,
                    model_rank(exchange, peer));
  }
  __syncthreads();
  pause_if_probed(exchange);
}

/// Where the packets from `sender` to `receiver` lie in even epochs. A row has its first two columns of every four, and
/// then the other two, so that a warp writes whole cache lines.
__device__ __forceinline__ std::byte* inbox_of(const Exchange& exchange, int sender, int receiver) {
  const SymmetricLayout& layout = exchange.layout;
  return exchange.peers[layout.sender_stride > 0 ? receiver : sender].buffer + layout.inbox +
         sender * layout.sender_stride;
}

/// One block's part in one exchange. Build it after pdl_wait().
class Epoch {
 public:
  Epoch() = default;
  __device__ explicit Epoch(const Exchange& exchange)
      : number_(*static_cast<volatile uint64_t*>(&exchange.counter->completed) + 1) {
    pause_if_probed(exchange);
  }

  /// Never zero, as a new inbox is. It repeats after 2^31 epochs: a packet that has lain so long is taken for a new one
  /// only if its place is next used in that very epoch.
  __device__ uint32_t tag() const { return static_cast<uint32_t>(number_) | 1U << 31; }
  __device__ size_t inbox_offset(const Exchange& exchange) const { return number_ % 2 * exchange.layout.inbox_half; }

  /// Read it with __ldcv, since this multiprocessor's cache may hold what was there two exchanges ago.
  __device__ std::byte* staging(const Exchange& exchange, int rank) const {
    return exchange.peers[rank].buffer + number_ % 2 * exchange.layout.staging_half;
  }

  /// Block i with block i of each peer.
  __device__ void barrier(const Exchange& exchange) const {
    block_barrier(exchange, static_cast<int>(blockIdx.x), number_);
  }

  /// For the whole grid. A block sends one row to one inbox at a time.
  __device__ void send_packets(const Exchange& exchange, Partials mine) const {
    const int quads = mine.first.width / 4;
    const int inboxes = inboxes_written(exchange);
    for (int task = static_cast<int>(blockIdx.x); task < mine.count * mine.first.count * inboxes;
         task += static_cast<int>(gridDim.x)) {
      const int row = task / inboxes;
      const int receiver = (exchange.rank + 1 + task % inboxes) % exchange.ranks;
      const auto* from = reinterpret_cast<const uint4*>(mine.first.row<float>(row));
      uint4* to = reinterpret_cast<uint4*>(inbox_of(exchange, exchange.rank, receiver) + inbox_offset(exchange)) +
                  ptrdiff_t{row} * kPacketFactor * quads;
      for (int i = thread_index(); i < quads; i += 2 * block_threads()) {
        const int next = i + block_threads();
        const uint4 values[2] = {__ldcg(from + i), next < quads ? __ldcg(from + next) : uint4{}};
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          if (j == 1 && next >= quads) break;
          uint4* place = to + (j == 0 ? i : next);
          Packets::store(place, values[j].x, values[j].y, tag());
          Packets::store(place + quads, values[j].z, values[j].w, tag());
          count_traffic(exchange, exchange.layout.sender_stride > 0 ? receiver : exchange.rank, 2 * sizeof(Packets));
        }
      }
    }
  }

  SHARDWISE_SHARED static int inboxes_written(const Exchange& exchange) {
    return exchange.layout.sender_stride > 0 ? exchange.ranks - 1 : 1;
  }

  /// Every block of an exchange's last kernel must end with this. The last one advances the epoch counter.
  __device__ void finish(const Exchange& exchange) const {
    __syncthreads();
    if (thread_index() != 0) return;
    const unsigned others = gridDim.x - 1;
    if (others == 0 || atomicInc(&exchange.counter->blocks_done, others) == others)
      exchange.counter->completed = number_;
  }

 private:
  uint64_t number_ = 0;
};

/// For a whole block: `count` words, with several loads in flight.
template <class Counter>
__device__ __forceinline__ void copy_words(const uint4* from, uint4* to, int count, Counter count_word) {
  constexpr int kAhead = 4;
  for (int first = thread_index(); first < count; first += kAhead * block_threads()) {
    uint4 words[kAhead];
#pragma unroll
    for (int j = 0; j < kAhead; ++j) {
      if (first + j * block_threads() < count) words[j] = __ldcv(from + first + j * block_threads());
    }
#pragma unroll
    for (int j = 0; j < kAhead; ++j) {
      if (first + j * block_threads() >= count) break;
      to[first + j * block_threads()] = words[j];
      count_word();
    }
  }
}

/// publish_partials, for the first `blocks` blocks of a grid.
__device__ __forceinline__ void send_partials(const Exchange& exchange, Partials mine, int tokens, Chunk chunk,
                                              int blocks) {
  const int terms = mine.first.count / tokens;
  Partials shown = mine;
  shown.first.data = exchange.peers[exchange.rank].buffer + exchange.layout.partials;
  int row =
      static_cast<int>(blockIdx.x);  // Counts on from range to range, so that short ones do not all go to block 0.
  for (int owner = 0; owner < exchange.ranks; ++owner) {
    const Range range = chunk.of(owned_rows(tokens, exchange.ranks, owner));
    for (int part = 0; owner != exchange.rank && part < mine.count; ++part) {
      for (; row < range.size() * terms; row += blocks) {
        const int place = range.begin * terms + row;
        copy_words(reinterpret_cast<const uint4*>(mine.part(part).row<float>(place)),
                   reinterpret_cast<uint4*>(shown.part(part).row<float>(place)), mine.first.width / 4,
                   [&] { count_own_traffic(exchange, sizeof(uint4)); });
      }
      row -= range.size() * terms;
    }
  }
}

}  // namespace shardwise::cuda
