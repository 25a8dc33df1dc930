#pragma once

// A lane's share of a quantised tile.

#include "cuda/kernels/codes.cuh"

namespace shardwise::cuda {

/// 8 inputs in each half of the block, for two rows, with their scales. Without kHasEntries it lacks the group scales.
template <WeightFormat kOwn, bool kHasEntries = true>
struct LaneCodes {
  static constexpr BlockFormat kFormat = kBlocksOf<kOwn>;
  static constexpr int kBits = kFormat.bits;
  static constexpr int kEntries = !kHasEntries || !kFormat.has_group_scales ? 0 : kFormat.has_zeros ? 2 : 1;

  uint4 slots[kBits / 4];
  BlockScales<kOwn> scales;
  uint2 entries[max_of(kEntries, 1)];

  /// Where this lane's share of a tile lies.
  struct Source {
    const std::byte* slots;
    const std::byte* scales;
    const float* entries;  // Of the row's first group.

    __device__ Source(const Matrix& matrix, int first_output, int block) {
      const int g = lane_index() / 4;
      const std::byte* tile =
          matrix.data + (ptrdiff_t{first_output / kTileBlocks} * ceil_div(matrix.inputs, kBlockInputs) + block) *
                            kFormat.tile_bytes();
      slots = tile + sizeof(uint4) * slot_of(g, lane_index() % 4);
      scales = tile + BlockScales<kOwn>::place(g);
      entries = matrix.scales.data + ptrdiff_t{first_output} * matrix.scales.count + g;
    }

    __device__ void advance(int tiles) {
      slots += tiles * kFormat.tile_bytes();
      scales += tiles * kFormat.tile_bytes();
    }
  };

  /// Loads the tile so many after `from`, whose first input is `input`. Keeps what it has if that is not `present`.
  __device__ void load(Source from, int tile, const GroupScales& groups, int input, bool present) {
    load_slots(from, tile, present);
    load_scales(from, tile, groups, input, present);
  }

  __device__ void load_slots(Source from, int tile, bool present) {
    from.advance(tile);
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i)
      slots[i] = load_streaming(from.slots + sizeof(uint4) * i * kWarp, present, slots[i]);
  }

  __device__ void load_scales(Source from, int tile, const GroupScales& groups, int input, bool present) {
    from.advance(tile);
    if constexpr (BlockScales<kOwn>::kWords == 1) load_word(scales.words.at[0], from.scales, present);
    if constexpr (BlockScales<kOwn>::kWords == 2) {
      asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.u32 {%0,%1}, [%2];}"
                   : "+r"(scales.words.at[0]), "+r"(scales.words.at[1])
                   : "l"(from.scales), "r"(static_cast<int>(present)));
    }
    if constexpr (kEntries > 0) {
#pragma unroll
      for (int half = 0; half < kEntries; ++half) {
        const float* entry = from.entries + kTileBlocks * groups.group_of(input + half * kLeastGroup);
        load_word(entries[half].x, entry, present);
        load_word(entries[half].y, entry + 8, present);
      }
    }
  }

  /// From shared memory, where `halves` has the group scales of each half of the block.
  __device__ void read(const std::byte* tile, const uint32_t (&halves)[2][kTileBlocks]) {
    const int g = lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i)
      slots[i] = reinterpret_cast<const uint4*>(tile)[i * kWarp + slot_of(g, lane_index() % 4)];
    if constexpr (kFormat.groups() > 0) scales = *reinterpret_cast<const BlockScales<kOwn>*>(tile + scales.place(g));
#pragma unroll
    for (int half = 0; half < kEntries; ++half) entries[half] = {halves[half][g], halves[half][g + 8]};
  }

  __device__ RunScales<kOwn> run(int half) const {
    return {scales.of(half, lane_index() % 4 / 2), entries[kEntries > 1 ? half : 0]};
  }

  /// The word that holds one of the 8 inputs.
  __device__ uint32_t word(int half, int row, int input) const {
    const auto slot = bits_as<Pack<uint32_t, 4>>(slots[kBits == 8 ? half : 0]);
    return slot.at[2 * (kBits == 8 ? input / 4 : half) + row];
  }

  /// Both rows of a half, as mma_32 takes them.
  template <class Expander>
  __device__ void expand(const Expander& expander, int half, uint4 (&rows)[2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Pack<uint32_t, 4> pairs;
#pragma unroll
      for (int i = 0; i < 4; i += 16 / kBits) expander.expand(row, word(half, row, 2 * i), pairs.at + i);
      rows[row] = bits_as<uint4>(pairs);
    }
  }

  template <int kCount>
  __device__ Pack<float, kCount> floats(int half, int row, int first) const {
    Pack<float, kCount> values;
#pragma unroll
    for (int i = first; i < first + kCount; ++i)
      values.at[i - first] = run(half).weight(row, word(half, row, i), i % (32 / kBits));
    return values;
  }

 private:
  static __device__ void load_word(uint32_t& word, const void* from, bool present) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u32 %0, [%1];}"
                 : "+r"(word)
                 : "l"(from), "r"(static_cast<int>(present)));
  }
};

}  // namespace shardwise::cuda
