// Hopper's tiled product for quantised weights and 16-bit inputs. Codes stay packed in the ring, and are expanded into
// registers. One kernel takes every format.

#include "cuda/gemm/lane_codes.cuh"
#include "cuda/gemm/wgmma.cuh"

namespace shardwise::cuda {
namespace {

using namespace tiled;

/// Has it worked out once. The compiler would rather do that again for each slab.
__device__ __forceinline__ int settled(int offset) {
  asm volatile("" : "+r"(offset));
  return offset;
}

/// A warp's tile of a slot. With kHasOneGroup, both halves are known to have the same group scales.
template <class T, WeightFormat kOwn, int kOutputs, bool kHasOneGroup>
class WarpCodes {
  static constexpr BlockFormat kFormat = kBlocksOf<kOwn>;
  using Codes = TileCodes<kOwn>;

 public:
  /// Where a lane's share lies, in bytes from the slot's tiles.
  struct Places {
    int slots[kFormat.bits == 8 ? 4 : 1];
    int scales[2];  // The block's own, or the group scales of each half.

    __device__ __forceinline__ explicit Places(int groups) {
      const int g = lane_index() / 4;
      const int t = lane_index() % 4;
      const int tile = warp_index() * kFormat.tile_bytes();
#pragma unroll
      for (int i = 0; i < std::size(slots); ++i)
        slots[i] = settled(tile + int{sizeof(uint4)} * slot_of(g, kFormat.bits == 8 ? i : t) +
                           (kFormat.bits == 8 ? t / 2 * 8 : 0));
      const int entry = kOutputs * kFormat.bytes() + int{sizeof(float)} * (warp_index() * groups * kTileBlocks + g);
      scales[0] = settled(kFormat.groups() > 0 ? tile + BlockScales<kOwn>::place(g) : entry);
      scales[1] = kHasOneGroup ? scales[0] : settled(entry + (groups - 1) * kTileBlocks * int{sizeof(float)});
    }
  };

  __device__ __forceinline__ WarpCodes(const std::byte* tiles, const Places& places) : tiles_(tiles), places_(places) {
    if constexpr (kFormat.bits == 4) codes_.slots[0] = *reinterpret_cast<const uint4*>(tiles + places.slots[0]);
    if constexpr (kFormat.groups() > 0)
      codes_.scales = *reinterpret_cast<const BlockScales<kOwn>*>(tiles + places.scales[0]);
#pragma unroll
    for (int half = 0; half < Codes::kEntries; ++half) {
      const auto* entries = reinterpret_cast<const uint32_t*>(tiles + places.scales[half]);
      codes_.entries[half] = {entries[0], entries[8]};
    }
  }

  /// The operands for the two sixteens of a half, which are zero unless they are `wanted(sixteen)`.
  template <class Wanted>
  __device__ __forceinline__ void expand(int half, uint4* operands, Wanted wanted) const {
    uint4 rows[2];
    if constexpr (kFormat.bits == 4) {
      codes_.template expand_scaled<T>(half, rows, wanted);
    } else {  // Of each 8 inputs a lane needs one pair, so it reads words that a neighbour reads too.
      Pack<uint32_t, 4> pairs[2];
#pragma unroll
      for (int eight = 0; eight < 4; ++eight) {
        Expander<kOwn, T, true> weights(codes_.run(half, 0));
        weights.keep_if(wanted(eight / 2));
        const auto words =
            *reinterpret_cast<const Pack<uint32_t, 2>*>(tiles_ + places_.slots[eight] + half * kWarp * sizeof(uint4));
#pragma unroll
        for (int row = 0; row < 2; ++row)
          pairs[row].at[eight] = weights.pair(row, weights.aligned(words.at[row], lane_index() % 2));
      }
      rows[0] = bits_as<uint4>(pairs[0]);
      rows[1] = bits_as<uint4>(pairs[1]);
    }
    operands[0] = {rows[0].x, rows[1].x, rows[0].y, rows[1].y};
    operands[1] = {rows[0].z, rows[1].z, rows[0].w, rows[1].w};
#pragma unroll
    for (int i = 0; i < 2; ++i)
      asm volatile("" : "+r"(operands[i].x), "+r"(operands[i].y), "+r"(operands[i].z), "+r"(operands[i].w));
  }

 private:
  const std::byte* tiles_;
  const Places& places_;
  Codes codes_{};
};

template <class T, int kGroups, int kTokens, bool kTree>
struct QuantizedTile : Tiling<T, kGroups, kTokens, kTree, (kTokens > 64) ? 1 : 2> {
  static constexpr int kSlab = kBlockInputs;
  static constexpr bool kRunsStartSlabs = !kTree;
  static constexpr bool kJoinsLeaves = !kTree;

  using Factors = LeafFactors;

  static __device__ __forceinline__ void copy_weights(const Arguments& arguments, uint32_t to, int row, int column,
                                                      uint32_t barrier) {
    copy_tiles(arguments, to, row, column, arguments.weight_bytes / (4 * kGroups), barrier);
  }

  static __device__ __forceinline__ void add_leaf(const Arguments& arguments, const Leaf& leaf, const std::byte* ring,
                                                  int, RingCursor& cursor, float (&sums)[kTokens / 8][4]) {
    constexpr int kOutputs = kGroups * kGroupRows;
    with_quantized_format(arguments.layer.weight.format, [&]<WeightFormat kOwn>() {
      if constexpr (kOwn == WeightFormat::AffineInt4 && !kTree && kTokens <= 64) {  // Where each instruction counts.
        if (count_groups(arguments) == 1)
          return add_slabs<WarpCodes<T, kOwn, kOutputs, true>>(arguments, leaf, ring, cursor, sums);
      }
      add_slabs<WarpCodes<T, kOwn, kOutputs, !kBlocksOf<kOwn>.has_zeros>>(arguments, leaf, ring, cursor, sums);
    });
  }

  /// Of a row of a slab.
  static __device__ int count_groups(const Arguments& arguments) {
    return arguments.scale_bytes / (kGroups * kGroupRows * int{sizeof(float)});
  }

  template <class Codes>
  static __device__ __forceinline__ void add_slabs(const Arguments& arguments, const Leaf& leaf, const std::byte* ring,
                                                   RingCursor& cursor, float (&sums)[kTokens / 8][4]) {
    const typename Codes::Places places(count_groups(arguments));
    int held = -1;  // The slot whose products may still be running.
    pin(sums);
    for_each_slab<QuantizedTile>(leaf, [&](int column, Range run) {
      const std::byte* slot = ring + cursor.slot() * arguments.slot_bytes;
      const uint64_t inputs = panel_operand(shared_address(slot));
      cursor.wait_until_filled();
      const Codes codes(slot + kTokens * kPanelRowBytes, places);
#pragma unroll
      for (int half = 0; half < 2; ++half) {  // Each is expanded while the one before is multiplied.
        uint4 weights[2];
        codes.expand(half, weights,
                     [&](int sixteen) { return !kTree || run.contains(column + 32 * half + 16 * sixteen); });
        start_products([&] {
#pragma unroll
          for (int i = 0; i < 2; ++i)
            group_mma_from_registers<T, kTokens / 8>(sums, weights[i], inputs + 4 * half + 2 * i);
        });
        // Anywhere else, this wait makes ptxas run the products one by one. A tree has no registers for more.
        wait_for_products<kTree ? 0 : 1>();
        if (half == 0) cursor.release(held);
      }
      held = cursor.slot();
      cursor.advance();
    });
    wait_for_products<0>();
    pin(sums);
    cursor.release(held);
  }
};

template <class Tile>
void launch_quantized(Stream& stream, Rows in, const Linear& layer, std::span<const Leaf> leaves, Rows out) {
  Arguments arguments = arguments_for<Tile>(layer, out);
  map_codes<Tile>(arguments, 1);
  arguments.inputs = map_panels(in, arguments.tokens_each);
  launch<Tile>(stream, arguments, leaves);
}

}  // namespace

void wgmma_quantized_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out,
                          bool keeps_order) {
  for_each_part(in, order, out, [&]<class T>(T, std::span<const Leaf> leaves, Rows sums) {
    if (keeps_order) {
      return with_usual_tile(stream, in, layer, [&]<int kGroups, int kTokens>() {
        launch_quantized<QuantizedTile<T, kGroups, kTokens, true>>(stream, in, layer, leaves, sums);
      });
    }
    // Expanding costs the same for any number of tokens, so tiles take as many as fit, and small ones need many warps.
    with_ceiling<16, 32, 64, 128, 192, 224, 256>(even_share(rows_together(in, layer), 256), [&](auto tokens) {
      constexpr int kTokens = decltype(tokens)::value;
      launch_quantized<QuantizedTile<T, 2, kTokens, false>>(stream, in, layer, leaves, sums);
    });
  });
}

}  // namespace shardwise::cuda
