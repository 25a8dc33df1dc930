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

/// The warpgroup that only copies keeps so many registers, and the others of its block share the rest.
template <int kKept = 40>
__device__ __forceinline__ void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kKept));
}
template <int kKept = 40, int kOthers = 2>
__device__ __forceinline__ void take_registers() {
  constexpr int kAll = 512 / (kOthers + 1) / 8 * 8 * (kOthers + 1);
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((kAll - kKept) / kOthers / 8 * 8));
}

/// Names the part of a panel that starts at a shared address. A transposed operand may go on in further panels, which
/// lie `panel_bytes` apart.
__device__ __forceinline__ uint64_t panel_operand(uint32_t address, int panel_bytes = 16) {
  constexpr uint64_t kEightRows = 8 * kPanelRowBytes >> 4;
  constexpr uint64_t kSwizzled = uint64_t{1} << 62;
  return kSwizzled | kEightRows << 32 | panel_bytes / 16 << 16 | (address & 0x3ffff) >> 4;
}

/// Keeps other uses of the sums from moving past this point.
template <int kTiles>
__device__ __forceinline__ void pin(float (&sums)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

/// A barrier for some warps of a block. Number 0 is that of __syncthreads().
template <int kThreads>
__device__ __forceinline__ void sync_at(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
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
#define SHARDWISE_NAMES_24 SHARDWISE_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SHARDWISE_NAMES_32 SHARDWISE_NAMES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SHARDWISE_NAMES_40 SHARDWISE_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SHARDWISE_NAMES_48 SHARDWISE_NAMES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define SHARDWISE_NAMES_56 SHARDWISE_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define SHARDWISE_NAMES_64 SHARDWISE_NAMES_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define SHARDWISE_NAMES_72 SHARDWISE_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define SHARDWISE_NAMES_80 SHARDWISE_NAMES_72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define SHARDWISE_NAMES_88 SHARDWISE_NAMES_80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define SHARDWISE_NAMES_96 SHARDWISE_NAMES_88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define SHARDWISE_NAMES_104 SHARDWISE_NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define SHARDWISE_NAMES_112 SHARDWISE_NAMES_104 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define SHARDWISE_NAMES_120 SHARDWISE_NAMES_112 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define SHARDWISE_NAMES_128 SHARDWISE_NAMES_120 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define SHARDWISE_TILE(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SHARDWISE_SUMS_8 SHARDWISE_TILE(0), SHARDWISE_TILE(1)
#define SHARDWISE_SUMS_16 SHARDWISE_SUMS_8, SHARDWISE_TILE(2), SHARDWISE_TILE(3)
#define SHARDWISE_SUMS_24 SHARDWISE_SUMS_16, SHARDWISE_TILE(4), SHARDWISE_TILE(5)
#define SHARDWISE_SUMS_32 SHARDWISE_SUMS_24, SHARDWISE_TILE(6), SHARDWISE_TILE(7)
#define SHARDWISE_SUMS_40 SHARDWISE_SUMS_32, SHARDWISE_TILE(8), SHARDWISE_TILE(9)
#define SHARDWISE_SUMS_48 SHARDWISE_SUMS_40, SHARDWISE_TILE(10), SHARDWISE_TILE(11)
#define SHARDWISE_SUMS_56 SHARDWISE_SUMS_48, SHARDWISE_TILE(12), SHARDWISE_TILE(13)
#define SHARDWISE_SUMS_64 SHARDWISE_SUMS_56, SHARDWISE_TILE(14), SHARDWISE_TILE(15)
#define SHARDWISE_SUMS_72 SHARDWISE_SUMS_64, SHARDWISE_TILE(16), SHARDWISE_TILE(17)
#define SHARDWISE_SUMS_80 SHARDWISE_SUMS_72, SHARDWISE_TILE(18), SHARDWISE_TILE(19)
#define SHARDWISE_SUMS_88 SHARDWISE_SUMS_80, SHARDWISE_TILE(20), SHARDWISE_TILE(21)
#define SHARDWISE_SUMS_96 SHARDWISE_SUMS_88, SHARDWISE_TILE(22), SHARDWISE_TILE(23)
#define SHARDWISE_SUMS_104 SHARDWISE_SUMS_96, SHARDWISE_TILE(24), SHARDWISE_TILE(25)
#define SHARDWISE_SUMS_112 SHARDWISE_SUMS_104, SHARDWISE_TILE(26), SHARDWISE_TILE(27)
#define SHARDWISE_SUMS_120 SHARDWISE_SUMS_112, SHARDWISE_TILE(28), SHARDWISE_TILE(29)
#define SHARDWISE_SUMS_128 SHARDWISE_SUMS_120, SHARDWISE_TILE(30), SHARDWISE_TILE(31)
#define SHARDWISE_NAMES_36 SHARDWISE_NAMES_32 ",%32,%33,%34,%35"
#define SHARDWISE_SUMS_36 SHARDWISE_SUMS_32, SHARDWISE_TILE(8)
#define SHARDWISE_NAMES_44 SHARDWISE_NAMES_40 ",%40,%41,%42,%43"
#define SHARDWISE_SUMS_44 SHARDWISE_SUMS_40, SHARDWISE_TILE(10)
#define SHARDWISE_NAMES_52 SHARDWISE_NAMES_48 ",%48,%49,%50,%51"
#define SHARDWISE_SUMS_52 SHARDWISE_SUMS_48, SHARDWISE_TILE(12)
#define SHARDWISE_NAMES_60 SHARDWISE_NAMES_56 ",%56,%57,%58,%59"
#define SHARDWISE_SUMS_60 SHARDWISE_SUMS_56, SHARDWISE_TILE(14)

// An instruction's columns, its sums for a thread, and the numbers of the operands that follow those and `adds`.
#define SHARDWISE_FOR_WIDTHS(X) \
  X(16, 8, 9, 10, 11, 12, 13) X(32, 16, 17, 18, 19, 20, 21) \
  X(48, 24, 25, 26, 27, 28, 29) X(64, 32, 33, 34, 35, 36, 37) \
  X(80, 40, 41, 42, 43, 44, 45) X(96, 48, 49, 50, 51, 52, 53) \
  X(112, 56, 57, 58, 59, 60, 61) X(128, 64, 65, 66, 67, 68, 69) \
  X(144, 72, 73, 74, 75, 76, 77) X(160, 80, 81, 82, 83, 84, 85) \
  X(176, 88, 89, 90, 91, 92, 93) X(192, 96, 97, 98, 99, 100, 101) \
  X(208, 104, 105, 106, 107, 108, 109) X(224, 112, 113, 114, 115, 116, 117) \
  X(240, 120, 121, 122, 123, 124, 125) X(256, 128, 129, 130, 131, 132, 133)
#define SHARDWISE_FOR_ODD_WIDTHS(X) \
  X(72, 36, 37, 38, 39, 40, 41) X(88, 44, 45, 46, 47, 48, 49) \
  X(104, 52, 53, 54, 55, 56, 57) X(120, 60, 61, 62, 63, 64, 65)

#define SHARDWISE_WGMMA_OF(types, columns, count, operands, ...)                            \
  if constexpr (8 * kTiles == (columns))                                                    \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #count ", 0;"                            \
                 "wgmma.mma_async.sync.aligned.m64n" #columns types " "                     \
                 "{" SHARDWISE_NAMES_##count "}, " operands ";}"                            \
                 : SHARDWISE_SUMS_##count : "r"(adds), __VA_ARGS__);
#define SHARDWISE_WGMMA(...)                                                                \
  if constexpr (std::is_same_v<T, __half>) { SHARDWISE_WGMMA_OF("k16.f32.f16.f16", __VA_ARGS__) } \
  else { SHARDWISE_WGMMA_OF("k16.f32.bf16.bf16", __VA_ARGS__) }
#define SHARDWISE_HELD(x, y, z, w, b) "{%" #x ", %" #y ", %" #z ", %" #w "}, %" #b ", p, 1, 1"
#define SHARDWISE_HELD_OPERANDS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b)

#define SHARDWISE_FROM_PANELS(columns, count, x, y, ...) \
  SHARDWISE_WGMMA(columns, count, "%" #x ", %" #y ", p, 1, 1, 0, 0", "l"(a), "l"(b))
#define SHARDWISE_FROM_REGISTERS(columns, count, ...) \
  SHARDWISE_WGMMA(columns, count, SHARDWISE_HELD(__VA_ARGS__) ", 0", SHARDWISE_HELD_OPERANDS)
#define SHARDWISE_TRANSPOSED(columns, count, ...) \
  SHARDWISE_WGMMA(columns, count, SHARDWISE_HELD(__VA_ARGS__) ", 1", SHARDWISE_HELD_OPERANDS)
#define SHARDWISE_FP8(columns, count, ...) \
  SHARDWISE_WGMMA_OF("k32.f32.e4m3.e4m3", columns, count, SHARDWISE_HELD(__VA_ARGS__), SHARDWISE_HELD_OPERANDS)
// clang-format on

/// Whether the first table has so many tiles. Others would compile to nothing.
SHARDWISE_SHARED constexpr bool has_width(int tiles) { return tiles > 0 && tiles <= 32 && tiles % 2 == 0; }

// Unless one of these `adds`, it drops the old sums.
// NOLINTBEGIN(readability-function-cognitive-complexity): the branches are decided when they are compiled.

/// sums[64 x 8 kTiles] += a[64 x 16] * b[8 kTiles x 16]^T, from panels.
template <class T, int kTiles>
__device__ __forceinline__ void group_mma(float (*sums)[4], uint64_t a, uint64_t b, int adds = 1) {
  static_assert(has_width(kTiles));
  SHARDWISE_FOR_WIDTHS(SHARDWISE_FROM_PANELS)
}

/// The same with `a` in registers, as for mma().
template <class T, int kTiles>
__device__ __forceinline__ void group_mma_from_registers(float (*sums)[4], uint4 a, uint64_t b, int adds = 1) {
  static_assert(has_width(kTiles));
  SHARDWISE_FOR_WIDTHS(SHARDWISE_FROM_REGISTERS)
}

/// sums[64 x 8 kTiles] += a[64 x 16] * b[16 x 8 kTiles], with `b` 16 rows of some panels.
template <class T, int kTiles>
__device__ __forceinline__ void group_mma_transposed(float (*sums)[4], uint4 a, uint64_t b, int adds = 1) {
  static_assert(has_width(kTiles));
  SHARDWISE_FOR_WIDTHS(SHARDWISE_TRANSPOSED)
}

/// sums[64 x 8 kTiles] += a[64 x 32] * b[8 kTiles x 32]^T in E4M3.
template <int kTiles>
__device__ __forceinline__ void group_mma_fp8(float (*sums)[4], uint4 a, uint64_t b, int adds) {
  static_assert(has_width(kTiles) || (kTiles >= 8 && kTiles <= 16));
  SHARDWISE_FOR_WIDTHS(SHARDWISE_FP8)
  SHARDWISE_FOR_ODD_WIDTHS(SHARDWISE_FP8)
}
// NOLINTEND(readability-function-cognitive-complexity)

}  // namespace shardwise::cuda
