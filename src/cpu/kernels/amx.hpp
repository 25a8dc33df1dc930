#pragma once

// AMX's eight tile registers. The compiler's own wrappers do not tell it that they touch memory.

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.hpp"

namespace shardwise::cpu::amx {

inline constexpr int kTileBytes = 64;  // Of a row.

struct alignas(64) TileShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

SHARDWISE_SHARED void configure_tiles(const TileShapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }
SHARDWISE_SHARED void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
SHARDWISE_SHARED void clear_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
SHARDWISE_SHARED void load_tile(const void* from, ptrdiff_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

/// For data that should not push other data out of the first-level cache.
template <int kTile>
SHARDWISE_SHARED void stream_tile(const void* from, ptrdiff_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
SHARDWISE_SHARED void store_tile(void* to, ptrdiff_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

/// sums[row][output] += the sum over 16 pairs of inputs[row][pair] . weights[pair][output]
template <int kSums, int kInputs, int kWeights>
SHARDWISE_SHARED void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kWeights));
}

}  // namespace shardwise::cpu::amx
