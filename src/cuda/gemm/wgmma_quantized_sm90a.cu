// Hopper's tiled product for quantised weights and 16-bit inputs. Codes stay packed in the ring, and are expanded into
// registers. One kernel takes every format.

#include "cuda/gemm/wgmma.cuh"
#include "cuda/kernels/codes.cuh"

namespace shardwise::cuda {
namespace {

using namespace tiled;

/// A warp's tile. Of each 8 inputs a lane needs one pair, so it reads words that its neighbours read too.
template <class T, WeightFormat kOwn, int kOutputs>
class WarpCodes {
  static constexpr BlockFormat kFormat = kBlocksOf<kOwn>;
  static constexpr int kBits = kFormat.bits;
  using Weights = Expander<kOwn, T, true>;

 public:
  __device__ __forceinline__ WarpCodes(const Arguments& arguments, const std::byte* tiles) {
    const std::byte* tile = tiles + warp_index() * kFormat.tile_bytes();
    const int g = lane_index() / 4;
    if constexpr (kFormat.groups() > 0) scales_ = *reinterpret_cast<const BlockScales<kOwn>*>(tile + scales_.place(g));
    if constexpr (kFormat.has_group_scales && kOwn != WeightFormat::Nvfp4) {
      const int groups = kFormat.has_zeros && arguments.scale_bytes > kOutputs * int{sizeof(float)} ? 2 : 1;
      const auto* first = reinterpret_cast<const uint32_t*>(tiles + kOutputs * kFormat.bytes()) +
                          warp_index() * groups * kTileBlocks + g;
      const uint32_t* last = first + (groups - 1) * kTileBlocks;
      entries_[0] = {first[0], first[8]};
      entries_[1] = {last[0], last[8]};
    }
    slots_ = reinterpret_cast<const uint4*>(tile);
  }

  /// Reads what a half of the block needs. In 4 bits both come at once.
  __device__ __forceinline__ void read(int half) {
#pragma unroll
    for (int eight = 0; eight < 4; ++eight) {
      const uint4* slot = slots_ + slot_of(lane_index() / 4, eight);
      if constexpr (kBits == 8) {
        words_[4 * half + eight] = reinterpret_cast<const uint2*>(slot + half * kWarp)[lane_index() % 4 / 2];
      } else if (half == 0) {
        const uint4 both = *slot;
        words_[eight] = {both.x, both.y};
        words_[eight + 4] = {both.z, both.w};
      }
    }
  }

  /// The operand for 16 inputs, which is zero unless they are `wanted`.
  __device__ __forceinline__ uint4 operand(int step, bool wanted) const {
    Weights weights({scales_.of(step / 2, step % 2), entries_[step / 2]});
    weights.keep_if(wanted);
    const auto expand = [&](uint32_t word, int row) {
      return weights.pair(row, Weights::aligned(word, lane_index() % (16 / kBits)));
    };
    const uint2 first = words_[2 * step];
    const uint2 second = words_[2 * step + 1];
    return {expand(first.x, 0), expand(first.y, 1), expand(second.x, 0), expand(second.y, 1)};
  }

 private:
  const uint4* slots_;
  BlockScales<kOwn> scales_{};
  uint2 entries_[2] = {};
  uint2 words_[8];  // Of each 8 inputs, for both rows.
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
    with_quantized_format(arguments.layer.weight.format, [&]<WeightFormat kOwn>() {
      int held = -1;  // The slot whose products may still be running.
      pin(sums);
      for_each_slab<QuantizedTile>(leaf, [&](int column, Range run) {
        const std::byte* slot = ring + cursor.slot() * arguments.slot_bytes;
        const uint64_t inputs = panel_operand(shared_address(slot));
        cursor.wait_until_filled();
        WarpCodes<T, kOwn, kGroups * kGroupRows> codes(arguments, slot + kTokens * kPanelRowBytes);
#pragma unroll
        for (int step = 0; step < 4; step += 2) {  // Each half is expanded while the one before is multiplied.
          codes.read(step / 2);
          uint4 weights[2];
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            weights[i] = codes.operand(step + i, !kTree || run.contains(column + 16 * (step + i)));
            asm volatile("" : "+r"(weights[i].x), "+r"(weights[i].y), "+r"(weights[i].z), "+r"(weights[i].w));
          }
          start_products([&] {
#pragma unroll
            for (int i = 0; i < 2; ++i)
              group_mma_from_registers<T, kTokens / 8>(sums, weights[i], inputs + 2 * (step + i));
          });
          // Anywhere else, this wait makes ptxas run the products one by one. A tree has no registers for more.
          wait_for_products<kTree ? 0 : 1>();
          if (step == 0 && held >= 0) cursor.release(held);
        }
        held = cursor.slot();
        cursor.advance();
      });
      wait_for_products<0>();
      pin(sums);
      if (held >= 0) cursor.release(held);
    });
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
    with_ceiling<32, 64, 128, 192, 224, 256>(even_share(rows_together(in, layer), 256), [&](auto tokens) {
      constexpr int kTokens = decltype(tokens)::value;
      launch_quantized<QuantizedTile<T, 2, kTokens, false>>(stream, in, layer, leaves, sums);
    });
  });
}

}  // namespace shardwise::cuda
