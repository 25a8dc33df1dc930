#pragma once

// How wide attention brings tiles of the cache into shared memory.

#include "cuda/attention/cache_codes.cuh"

#if __CUDA_ARCH__ >= 900
#define SHARDWISE_SM90(...) asm volatile(__VA_ARGS__)
#else
#define SHARDWISE_SM90(...) __trap()
#endif

namespace shardwise::cuda::wide {

inline constexpr int kThreads = 8 * kWarp;
inline constexpr int kKeys = 32;
inline constexpr int kStride = kMaxKeySize + 8;  // This padding keeps load_matrices free of bank conflicts.

/// Where there is room for four slots, there are bulk copies too, which leave the load unit to the products. Other
/// cards have two slots, and so do codes, which the thread that copied them widens.
inline constexpr int kBulkSlots = 4;

template <class T>
struct RingMemory {
  static constexpr int kOverrun = 64;  // A warp that has fewer values than this reads on, and drops those sums.

  uint64_t filled[kBulkSlots];
  alignas(16) T slots[kBulkSlots][kKeys][kStride];
  T overrun[kOverrun];

  static constexpr size_t spared_without_bulk() { return sizeof(slots) / 2; }
};

/// Each tile of keys is followed by its values, unless they are latents. Rows are filled up with zeros, so that the
/// products need no branches, and a last tile with copies of its last row. The whole block makes each call.
template <class T, class Stored>
class Ring {
 public:
  __device__ Ring(const Attention& layer, RingMemory<T>& memory, bool is_bulk, const CachedHead<Stored>& cache,
                  Range keys)
      : memory_(memory),
        cache_(cache),
        keys_(keys),
        is_bulk_(is_bulk && !kIsCoded<Stored>),
        size_(layer.head_stride),
        takes_turns_(layer.latent == 0),
        pages_(look_up()) {}

  /// Keys from `first_new` on come from this step, and must wait for its earlier kernels.
  __device__ void start(int first_new) {
    if (is_bulk_ && thread_index() < kBulkSlots) {
      SHARDWISE_SM90("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier(thread_index())));
      SHARDWISE_SM90("fence.proxy.async.shared::cta;" :: : "memory");
    }
    __syncthreads();
    for (int i = 1; i < slots(); ++i) {
      if (keys_.size() > 0 && keys_.begin + kKeys > first_new) pdl_wait();
      fetch();
    }
    for (int d = size_ + lead(); d < kMaxKeySize; d += 64) {
      for (int slot = 0; slot < slots(); ++slot) *reinterpret_cast<uint4*>(&memory_.slots[slot][row()][d]) = {};
    }
  }

  /// Waits for the next tile, and for all warps to be done with the last.
  __device__ const T* next() {
    if (!is_bulk_) wait_for_copies();
    if constexpr (kIsCoded<Stored>) {
      const uint32_t factors = Widener<T>::factors(scale_);
#pragma unroll 3
      for (int d = lead(); d < size_; d += 64) Widener<T>::in_place(&memory_.slots[taken_ % 2][row()][d], factors);
    }
    __syncthreads();
    fetch();
    const int slot = taken_ & (slots() - 1);
    if (is_bulk_) {
      SHARDWISE_SM90(
          "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}" ::"r"(
              barrier(slot)),
          "r"(taken_ / kBulkSlots % 2) : "memory");
    }
    ++taken_;
    return memory_.slots[slot][0];
  }

 private:
  __device__ int slots() const { return is_bulk_ ? kBulkSlots : 2; }
  __device__ uint32_t barrier(int slot) const { return shared_address(memory_.filled + slot); }
  static __device__ int row() { return thread_index() / 8; }
  static __device__ int lead() { return thread_index() % 8 * 8; }

  /// Lane i gets the keys of the next page whose number is i modulo 32, so that no tile waits for its address.
  __device__ const Stored* look_up() const {
    const int first = keys_.begin / kPageTokens;
    const int page = first + ((lane_index() - first) & (kWarp - 1));
    return cache_.keys(min(page * kPageTokens, keys_.end - 1) / kPageTokens * kPageTokens);
  }

  __device__ void fetch() {
    if (keys_.size() <= 0) return;
    const bool of_values = takes_turns_ && fetched_ % 2 == 1;
    const int slot = fetched_++ & (slots() - 1);
    const uint64_t page = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(pages_), keys_.begin / kPageTokens);
    const int key = (of_values ? kPageTokens : 0) + (keys_.begin & (kPageTokens - 1)) + min(row(), keys_.size() - 1);
    if constexpr (kIsCoded<Stored>) scale_ = load_scale(cache_.key_scale(bits_as<const Stored*>(page), 0) + key, true);
    copy_row(bits_as<const Stored*>(page) + key * size_, slot);
    if (takes_turns_ && !of_values) return;
    keys_.begin += kKeys;
    if (keys_.size() > 0 && keys_.begin % (kWarp * kPageTokens) == 0) pages_ = look_up();
  }

  /// Eight threads have a row.
  __device__ void copy_row(const CacheCode* from, int slot) {
    for (int d = lead(); d < size_; d += 64) copy_codes_async(&memory_.slots[slot][row()][d], from + d, true);
  }

  __device__ void copy_row(const T* from, int slot) {
    T* to = memory_.slots[slot][row()];
    [[maybe_unused]] const int bytes = size_ * static_cast<int>(sizeof(T));
    if (!is_bulk_) {
      for (int d = lead(); d < size_; d += 64) copy_async(to + d, from + d, true);
      return;
    }
    if (thread_index() == 0)
      SHARDWISE_SM90("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier(slot)),
                     "r"(kKeys * bytes) : "memory");
    if (lead() == 0) {
      SHARDWISE_SM90("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                         shared_address(to)),
                     "l"(from), "r"(bytes), "r"(barrier(slot)) : "memory");
    }
    __syncwarp();
  }

  RingMemory<T>& memory_;
  const CachedHead<Stored>& cache_;
  Range keys_;  // Yet to be fetched.
  bool is_bulk_;
  int size_;
  bool takes_turns_;
  const Stored* pages_;
  uint32_t scale_ = 0;  // Of the row of codes that was fetched last.
  int fetched_ = 0;
  int taken_ = 0;
};

}  // namespace shardwise::cuda::wide
