#pragma once

// Matrix instructions and asynchronous copies of sm_80 and later. Launchers never choose a kernel that uses
// them for an older target; if one did, it would trap rather than compute nothing.
//
// In the comments on fragments, a lane is (g, t) = (lane / 4, lane % 4).

#include "cuda/kernels/common.cuh"

#if __CUDA_ARCH__ >= 800
#define SHARDWISE_SM80(...) asm volatile(__VA_ARGS__)
#else
#define SHARDWISE_SM80(...) __trap()
#endif

namespace shardwise::cuda {

/// sums[16 x 8] += a[16 x 16] * b[16 x 8]. A lane's sums are rows g and g + 8 of columns 2t and 2t + 1.
template <class T>
__device__ __forceinline__ void mma(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, __half>) {
    SHARDWISE_SM80(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" : "+"
                                                                                                                    "f"(sums[0]),
        "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  } else {
    SHARDWISE_SM80("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                   : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                   : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  }
}

/// A float as the sum of two TF32 values, to 22 bits. The instruction ignores the rest of the second.
struct SplitFloats {
  uint32_t large[4];
  uint32_t small[4];

  __device__ explicit SplitFloats(uint4 bits) {
    const auto values = bits_as<Pack<uint32_t, 4>>(bits);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      large[i] = (values.at[i] + 0x1000) & 0xffffe000;
      small[i] = __float_as_uint(__uint_as_float(values.at[i]) - __uint_as_float(large[i]));
    }
  }
};

/// sums[16 x 8] += a[16 x 16] * b[16 x 8] in TF32, with operands as for mma_32.
__device__ __forceinline__ void mma_tf32(float (&sums)[4], const uint32_t* a_low, const uint32_t* a_high,
                                         const uint32_t* b) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    // clang-format off
    SHARDWISE_SM80("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                   : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                   : "r"(a_low[i]), "r"(a_high[i]), "r"(a_low[i + 1]), "r"(a_high[i + 1]), "r"(b[i]), "r"(b[i + 1]));
    // clang-format on
  }
}

/// mma() over 64 bytes of inputs, straight from row-major memory: a lane brings piece t of rows g and g + 8 of `a`, and
/// of column g of `b`. That permutes the inputs, but in the same way on both sides.
template <class T>
__device__ __forceinline__ void mma_32(float (&sums)[4], uint4 a_low, uint4 a_high, uint4 b) {
  if constexpr (std::is_same_v<T, float>) {
    const SplitFloats low(a_low);
    const SplitFloats high(a_high);
    const SplitFloats across(b);
    float own[4] = {};  // Tensor cores round towards zero, which a long chain would add up.
    mma_tf32(own, low.small, high.small, across.large);
    mma_tf32(own, low.large, high.large, across.small);
    mma_tf32(own, low.large, high.large, across.large);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += own[i];
  } else {
    mma<T>(sums, {a_low.x, a_high.x, a_low.y, a_high.y}, b.x, b.y);
    mma<T>(sums, {a_low.z, a_high.z, a_low.w, a_high.w}, b.z, b.w);
  }
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Loads four 8 x 8 matrices from shared memory. Lanes 8i to 8i + 7 point to the rows of matrix i.
template <bool kTransposed>
__device__ __forceinline__ uint4 load_matrices(const void* row) {
  uint4 out{};
  if constexpr (kTransposed) {
    SHARDWISE_SM80("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(out.x), "=r"(out.y),
                   "=r"(out.z), "=r"(out.w) : "r"(shared_address(row)) : "memory");
  } else {
    SHARDWISE_SM80("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(out.x), "=r"(out.y),
                   "=r"(out.z), "=r"(out.w) : "r"(shared_address(row)) : "memory");
  }
  return out;
}

/// A lane's offset for load_matrices on a 16 x 16 tile whose quarters are taken down, then across.
__device__ __forceinline__ int quarters_down(int stride) { return lane_index() % 16 * stride + lane_index() / 16 * 8; }

/// The same, with the quarters taken across, then down.
__device__ __forceinline__ int quarters_across(int stride) {
  return (lane_index() / 16 * 8 + lane_index() % 8) * stride + lane_index() / 8 % 2 * 8;
}

/// Starts copying 16 bytes to shared memory, or zeros, with nothing read, if not `present`.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool present) {
  SHARDWISE_SM80("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(present ? 16 : 0) : "memory");
}

/// Waits for this thread's copies. Other threads' need a barrier too.
__device__ __forceinline__ void wait_for_copies() { SHARDWISE_SM80("cp.async.wait_all;" :: : "memory"); }

/// Ends a group of this thread's copies.
__device__ __forceinline__ void commit_copies() { SHARDWISE_SM80("cp.async.commit_group;" :: : "memory"); }

/// Waits for all groups but the last few.
template <int kPending>
__device__ __forceinline__ void wait_for_older_copies() {
  SHARDWISE_SM80("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Transposes an 8 x 8 matrix of 16-bit values, of which a lane has columns 2t and 2t + 1 of row g.
__device__ __forceinline__ uint32_t transposed(uint32_t pair) {
  SHARDWISE_SM80("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    return bits_as<uint32_t>(static_cast<__half2_raw>(__floats2half2_rn(low, high)));
  } else {
    return bits_as<uint32_t>(static_cast<__nv_bfloat162_raw>(__floats2bfloat162_rn(low, high)));
  }
}

/// Two tiles of sums as the left side of another product.
template <class T>
__device__ __forceinline__ uint4 packed(const float (*sums)[4]) {
  return {pack_pair<T>(sums[0][0], sums[0][1]), pack_pair<T>(sums[0][2], sums[0][3]),
          pack_pair<T>(sums[1][0], sums[1][1]), pack_pair<T>(sums[1][2], sums[1][3])};
}

/// 16 bytes that are read once and that no running kernel writes, or `out` if not `present`. The load stays
/// where it is written, so that one placed before pdl_wait() is really issued before it.
__device__ __forceinline__ uint4 load_streaming(const void* from, bool present, uint4 out = {}) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0;"
      "@p ld.global.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];}"
      : "+r"(out.x), "+r"(out.y), "+r"(out.z), "+r"(out.w)
      : "l"(from), "r"(static_cast<int>(present)));
#else
  if (present) out = __ldg(static_cast<const uint4*>(from));
#endif
  return out;
}

/// For Hopper. Has L2 drop the lines of an access first, and so keep what the small kernels need.
__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// As load_streaming. On Hopper, L2 fetches kBytes around them, and drops those first.
template <int kBytes>
__device__ __forceinline__ uint4 load_weights(const void* from, bool present, uint4 out = {}) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0;"
      "@p ld.global.L1::no_allocate.L2::cache_hint.L2::%7B.v4.u32 {%0,%1,%2,%3}, [%4], %6;}"
      : "+r"(out.x), "+r"(out.y), "+r"(out.z), "+r"(out.w)
      : "l"(from), "r"(static_cast<int>(present)), "l"(evict_first()), "n"(kBytes));
  return out;
#else
  return load_streaming(from, present, out);
#endif
}

/// Keeps the word if it is not `present`. The load stays where it is written.
__device__ __forceinline__ void load_word(uint32_t& word, const void* from, bool present) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u32 %0, [%1];}"
               : "+r"(word)
               : "l"(from), "r"(static_cast<int>(present)));
}

/// 16 bytes of an earlier kernel's output, or zeros if not `present`, without a branch.
__device__ __forceinline__ uint4 load_cached(const void* from, bool present) {
  uint4 out{};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0,%1,%2,%3}, [%4];}"
               : "+r"(out.x), "+r"(out.y), "+r"(out.z), "+r"(out.w)
               : "l"(from), "r"(static_cast<int>(present)));
  return out;
}

}  // namespace shardwise::cuda
