#pragma once

// The device side of an exchange, for kernels to fuse with their own work.

#include "cuda/comm/exchange.hpp"
#include "cuda/kernels/common.cuh"

namespace shardwise::cuda {

/// One block's part in one exchange. Build it after pdl_wait().
class Epoch {
 public:
  Epoch() = default;
  __device__ explicit Epoch(const Exchange& exchange)
      : exchange_(exchange), number_(*static_cast<volatile uint64_t*>(&exchange.counter->completed) + 1) {}

  /// Read it with __ldcv, since this multiprocessor's cache may hold what was there two exchanges ago.
  __device__ std::byte* buffer(int rank) const {
    return exchange_.peers[rank].buffer + number_ % 2 * exchange_.half_bytes;
  }

  /// Copies every gridDim.x-th row to this rank's buffer, where they lie dense from `first_row` on.
  __device__ void publish_rows(Rows mine, int first_row) const {
    const int quads = mine.width / 4;
    for (int row = static_cast<int>(blockIdx.x); row < mine.count; row += static_cast<int>(gridDim.x)) {
      const auto* from = reinterpret_cast<const uint4*>(mine.at(row, 0));
      uint4* to = reinterpret_cast<uint4*>(buffer(exchange_.rank)) + ptrdiff_t{first_row + row} * quads;
#pragma unroll 2
      for (int i = thread_index(); i < quads; i += block_threads()) to[i] = __ldcg(from + i);
    }
  }

  /// Returns once the same block of every rank has published, or waiting has become pointless.
  __device__ void barrier() const {
    const int first_flag = static_cast<int>(blockIdx.x) * exchange_.ranks;
    __syncthreads();
    for (int peer = thread_index(); peer < exchange_.ranks; peer += block_threads()) {
      if (peer != exchange_.rank) store_release(exchange_.peers[peer].flags + first_flag + exchange_.rank, number_);
    }
    for (int peer = thread_index(); peer < exchange_.ranks; peer += block_threads()) {
      if (peer != exchange_.rank) wait_for(exchange_.peers[exchange_.rank].flags + first_flag + peer, peer);
    }
    __syncthreads();
  }

  /// Every block must end with this. The last one advances the epoch counter.
  __device__ void finish() const {
    __syncthreads();
    if (thread_index() != 0) return;
    const unsigned others = gridDim.x - 1;
    if (others == 0 || atomicInc(&exchange_.counter->blocks_done, others) == others)
      exchange_.counter->completed = number_;
  }

 private:
  __device__ void wait_for(const uint64_t* flag, int peer) const {
    constexpr unsigned kSpinsBetweenLooks = 1024;  // The abort flag is across the bus.
    volatile AbortFlag& abort_flag = *exchange_.abort_flag;
    uint64_t start = 0;
    for (unsigned spin = 1; load_acquire(flag) < number_; ++spin) {
      if (spin % kSpinsBetweenLooks != 0) continue;
      if (abort_flag.cause != AbortFlag::None) return;
      if (start == 0) start = nanoseconds();
      const uint64_t waited = nanoseconds() - start;
      if (launch_is_stuck(waited)) return;
      if (waited < exchange_.timeout_ns) continue;
      abort_flag.waiter = exchange_.rank;
      abort_flag.missing = peer;
      __threadfence_system();
      abort_flag.cause = AbortFlag::TimedOut;
    }
  }

  __device__ bool launch_is_stuck(uint64_t waited) const {
    volatile LaunchWatch& watch = *exchange_.watch;
    if (exchange_.step_number == nullptr || *exchange_.step_number <= watch.launched) return false;
    if (watch.gave_up == 0 && waited < watch.patience_ns) return false;
    watch.gave_up = 1;
    return true;
  }

  static __device__ uint64_t nanoseconds() {
    uint64_t time = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  }

  static __device__ void store_release(uint64_t* flag, uint64_t value) {
#if __CUDA_ARCH__ >= 700
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
#else
    __threadfence_system();
    *static_cast<volatile uint64_t*>(flag) = value;
#endif
  }

  static __device__ uint64_t load_acquire(const uint64_t* flag) {
    uint64_t value = 0;
#if __CUDA_ARCH__ >= 700
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
#else
    value = *static_cast<const volatile uint64_t*>(flag);
    __threadfence_system();
#endif
    return value;
  }

  Exchange exchange_;
  uint64_t number_ = 0;
};

}  // namespace shardwise::cuda
