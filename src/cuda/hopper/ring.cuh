#pragma once

// Slots of shared memory that some warps fill and others read, in turn.

#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {

inline constexpr int kMaxSlots = 8;

struct RingBarriers {
  uint64_t filled[kMaxSlots];
  uint64_t freed[kMaxSlots];

  /// Every thread of the block calls this.
  __device__ void start(int fillers, int reading_warps) {
    if (const int slot = thread_index(); slot < kMaxSlots) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(filled + slot)), "r"(fillers));
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(freed + slot)), "r"(reading_warps));
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
  }
};

/// One thread's place in the ring.
class RingCursor {
 public:
  __device__ RingCursor(RingBarriers& barriers, int slots) : barriers_(barriers), slots_(slots) {}

  __device__ int slot() const { return slot_; }

  /// The barrier that copies into this slot report to.
  __device__ uint32_t filled() const { return shared_address(barriers_.filled + slot_); }

  __device__ void wait_until_filled() const { wait(filled(), lap_); }
  __device__ void wait_until_free() const { wait(freed(slot_), lap_ ^ 1); }

  /// Two ways for a filler to be done with the slot: once so many bytes have been copied into it, or at once.
  __device__ void expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(filled()), "r"(bytes) : "memory");
  }
  __device__ void fill() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(filled()) : "memory"); }

  /// For a whole warp that has read the slot.
  __device__ void release() {
    release(slot_);
    advance();
  }

  /// The same for a slot that it has advanced from, or for none if that is negative.
  __device__ void release(int slot) const {
    __syncwarp();
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(freed(slot)),
                 "r"(static_cast<int>(lane_index() == 0 && slot >= 0))
                 : "memory");
  }

  /// The same for a ring that both blocks of a cluster of two fill.
  __device__ void release_to_pair(int slot) const {
    __syncwarp();
    asm volatile(
        "{.reg .pred p; .reg .b32 at; setp.ne.b32 p, %2, 0; mapa.shared::cluster.u32 at, %0, %1;"
        "@p mbarrier.arrive.shared::cluster.b64 _, [at];}" ::"r"(freed(slot)),
        "r"(lane_index() % 2), "r"(static_cast<int>(lane_index() < 2 && slot >= 0))
        : "memory");
  }

  __device__ void advance() {
    if (++slot_ < slots_) return;
    slot_ = 0;
    lap_ ^= 1;
  }

 private:
  __device__ uint32_t freed(int slot) const { return shared_address(barriers_.freed + slot); }

  static __device__ void wait(uint32_t barrier, int lap) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}" ::"r"(
            barrier),
        "r"(lap)
        : "memory");
  }

  RingBarriers& barriers_;
  int slots_;
  int slot_ = 0;
  int lap_ = 0;  // Its parity.
};

}  // namespace shardwise::cuda
