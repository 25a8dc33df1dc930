#pragma once

// Hopper's matrix instructions, which a warpgroup of four warps issues together. They exist only on sm_90a.
//
// Operands in shared memory lie in panels: rows of 64 16-bit elements, in which the 16-byte piece p of row r is
// stored at p ^ (r % 8). A panel starts on a multiple of 1024 bytes.

#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {

inline constexpr int kWarpgroup = 4 * kWarp;
inline constexpr int kGroupRows = 64;  // Of a warpgroup's sums. Each warp has 16, laid out as for mma().
inline constexpr int kPanelWidth = 64;
inline constexpr int kPanelRowBytes = 2 * kPanelWidth;

/// The same in all lanes, and in a form that lets the compiler see so.
__device__ __forceinline__ int warpgroup_index() { return __shfl_sync(kAllLanes, thread_index() / kWarpgroup, 0); }

/// The warpgroup that only copies gives most of its registers to the two or three others of its block.
template <int kOthers = 2>
__device__ __forceinline__ void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kOthers == 2 ? 40 : 32));
}
template <int kOthers = 2>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kOthers == 2 ? 232 : 160));
}

/// Names the part of a panel that starts at a shared address.
__device__ __forceinline__ uint64_t panel_operand(uint32_t address) {
  constexpr uint64_t kEightRows = 8 * kPanelRowBytes >> 4;
  constexpr uint64_t kSwizzled = uint64_t{1} << 62;
  return kSwizzled | kEightRows << 32 | 1 << 16 | (address & 0x3ffff) >> 4;
}

/// Keeps other uses of the sums from moving past this point.
template <int kTiles>
__device__ __forceinline__ void pin(float (&sums)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

/// Starts the products that `issue` makes, as one group.
template <class Issue>
__device__ __forceinline__ void start_products(Issue issue) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  issue();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all groups but the last few.
template <int kPending>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Runs the products that `issue` adds to `sums`, and waits for them.
template <int kTiles, class Issue>
__device__ __forceinline__ void run_products(float (&sums)[kTiles][4], Issue issue) {
  pin(sums);
  start_products(issue);
  wait_for_products<0>();
  pin(sums);
}

// clang-format off
#define SHARDWISE_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SHARDWISE_NAMES_16 SHARDWISE_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SHARDWISE_NAMES_32 SHARDWISE_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SHARDWISE_NAMES_48 SHARDWISE_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SHARDWISE_NAMES_64 SHARDWISE_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SHARDWISE_SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SHARDWISE_SUMS_8(i) SHARDWISE_SUMS_4(i), SHARDWISE_SUMS_4((i) + 1)
#define SHARDWISE_SUMS_16(i) SHARDWISE_SUMS_8(i), SHARDWISE_SUMS_8((i) + 2)
#define SHARDWISE_SUMS_32(i) SHARDWISE_SUMS_16(i), SHARDWISE_SUMS_16((i) + 4)
#define SHARDWISE_SUMS_48(i) SHARDWISE_SUMS_32(i), SHARDWISE_SUMS_16((i) + 8)
#define SHARDWISE_SUMS_64(i) SHARDWISE_SUMS_48(i), SHARDWISE_SUMS_16((i) + 12)

#define SHARDWISE_WGMMA_OF(types, columns, count, adds, operands, ...) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " adds ", 0;"            \
               "wgmma.mma_async.sync.aligned.m64n" #columns types " "  \
               "{" SHARDWISE_NAMES_##count "}, " operands ";}"         \
               : SHARDWISE_SUMS_##count(0) : __VA_ARGS__)
#define SHARDWISE_WGMMA(...)                                                                   \
  if constexpr (std::is_same_v<T, __half>) SHARDWISE_WGMMA_OF("k16.f32.f16.f16", __VA_ARGS__); \
  else SHARDWISE_WGMMA_OF("k16.f32.bf16.bf16", __VA_ARGS__)
// clang-format on

/// sums[64 x 8 kTiles] += a[64 x 16] * b[8 kTiles x 16]^T, from panels. Unless it `adds`, the old sums are dropped.
template <class T, int kTiles>
__device__ __forceinline__ void group_mma(float (&sums)[kTiles][4], uint64_t a, uint64_t b, int adds = 1) {
  if constexpr (kTiles == 4) {
    SHARDWISE_WGMMA(32, 16, "%18", "%16, %17, p, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds));
  } else if constexpr (kTiles == 8) {
    SHARDWISE_WGMMA(64, 32, "%34", "%32, %33, p, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds));
  } else if constexpr (kTiles == 12) {
    SHARDWISE_WGMMA(96, 48, "%50", "%48, %49, p, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds));
  } else {
    static_assert(kTiles == 16);
    SHARDWISE_WGMMA(128, 64, "%66", "%64, %65, p, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds));
  }
}

/// The same with `a` in registers, as for mma().
template <class T, int kTiles>
__device__ __forceinline__ void group_mma_from_registers(float (*sums)[4], uint4 a, uint64_t b) {
#define SHARDWISE_OPERANDS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b)
  if constexpr (kTiles == 2) {
    SHARDWISE_WGMMA(16, 8, "1", "{%8, %9, %10, %11}, %12, p, 1, 1, 0", SHARDWISE_OPERANDS);
  } else if constexpr (kTiles == 4) {
    SHARDWISE_WGMMA(32, 16, "1", "{%16, %17, %18, %19}, %20, p, 1, 1, 0", SHARDWISE_OPERANDS);
  } else if constexpr (kTiles == 8) {
    SHARDWISE_WGMMA(64, 32, "1", "{%32, %33, %34, %35}, %36, p, 1, 1, 0", SHARDWISE_OPERANDS);
  } else if constexpr (kTiles == 12) {
    SHARDWISE_WGMMA(96, 48, "1", "{%48, %49, %50, %51}, %52, p, 1, 1, 0", SHARDWISE_OPERANDS);
  } else {
    static_assert(kTiles >= 16);
    SHARDWISE_WGMMA(128, 64, "1", "{%64, %65, %66, %67}, %68, p, 1, 1, 0", SHARDWISE_OPERANDS);
    if constexpr (kTiles > 16) group_mma_from_registers<T, kTiles - 16>(sums + 16, a, b + 128 * kPanelRowBytes / 16);
  }
#undef SHARDWISE_OPERANDS
}

/// sums[64 x 8 kTiles] += a[64 x 32] * b[8 kTiles x 32]^T in E4M3, with `a` in registers. Unless it `adds`, the old
/// sums are dropped.
template <int kTiles>
__device__ __forceinline__ void group_mma_fp8(float (&sums)[kTiles][4], uint4 a, uint64_t b, int adds) {
#define SHARDWISE_FP8(...) \
  SHARDWISE_WGMMA_OF("k32.f32.e4m3.e4m3", __VA_ARGS__, "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(adds))
  if constexpr (kTiles == 4) {
    SHARDWISE_FP8(32, 16, "%21", "{%16, %17, %18, %19}, %20, p, 1, 1");
  } else if constexpr (kTiles == 8) {
    SHARDWISE_FP8(64, 32, "%37", "{%32, %33, %34, %35}, %36, p, 1, 1");
  } else if constexpr (kTiles == 12) {
    SHARDWISE_FP8(96, 48, "%53", "{%48, %49, %50, %51}, %52, p, 1, 1");
  } else {
    static_assert(kTiles == 16);
    SHARDWISE_FP8(128, 64, "%69", "{%64, %65, %66, %67}, %68, p, 1, 1");
  }
#undef SHARDWISE_FP8
}

/// Eight tiles of sums[64 x 64] += a[64 x 16] * b[16 x 64], with `a` as for mma() and `b` 16 rows of a panel.
template <class T>
__device__ __forceinline__ void group_mma(float (*sums)[4], uint4 a, uint64_t b) {
  SHARDWISE_WGMMA(64, 32, "1", "{%32, %33, %34, %35}, %36, p, 1, 1, 1", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

}  // namespace shardwise::cuda
