// Hopper's tiled product for quantised weights and 16-bit inputs. Codes stay packed in the ring, and are expanded into
// registers. One kernel takes every format.

#include "cuda/gemm/wgmma.cuh"
#include "cuda/kernels/codes.cuh"

namespace shardwise::cuda {
namespace {

using namespace tiled;

/// This warp's tile as the operands of four products.
template <class T, WeightFormat kOwn, int kOutputs>
__device__ __forceinline__ void expand_tile(const Arguments& arguments, const std::byte* tiles, uint4 (&operands)[4]) {
  constexpr BlockFormat kFormat = kBlocksOf<kOwn>;
  constexpr int kBits = kFormat.bits;
  using Codes = Expander<kOwn, T, true>;
  const std::byte* tile = tiles + warp_index() * kFormat.tile_bytes();
  const int g = lane_index() / 4;
  const int pair = lane_index() % 4;  // Of each 8 inputs.

  BlockScales<kOwn> scales;
  if constexpr (kFormat.groups() > 0) scales = *reinterpret_cast<const BlockScales<kOwn>*>(tile + scales.place(g));
  uint2 entries[2] = {};
  if constexpr (kFormat.has_group_scales && kOwn != WeightFormat::Nvfp4) {
    const int groups = kFormat.has_zeros ? arguments.scale_bytes / (kOutputs * int{sizeof(float)}) : 1;
    const auto* first =
        reinterpret_cast<const uint32_t*>(tiles + kOutputs * kFormat.bytes()) + warp_index() * groups * kTileBlocks + g;
    const uint32_t* last = first + (groups - 1) * kTileBlocks;
    entries[0] = {first[0], first[8]};
    entries[1] = {last[0], last[8]};
  }

  uint2 words[8];  // Of each 8 inputs, for both rows.
#pragma unroll
  for (int eight = 0; eight < (kBits == 8 ? 8 : 4); ++eight) {
    const auto* slot = reinterpret_cast<const uint4*>(tile) + eight / 4 * kWarp + slot_of(g, eight % 4);
    if constexpr (kBits == 8) {
      words[eight] = reinterpret_cast<const uint2*>(slot)[pair / 2];
    } else {
      const uint4 both = *slot;
      words[eight] = {both.x, both.y};
      words[eight + 4] = {both.z, both.w};
    }
  }
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const Codes codes({scales.of(step / 2, step % 2), entries[step / 2]});
    const auto expand = [&](uint32_t word, int row) {
      return codes.pair(row, Codes::aligned(word, pair % (16 / kBits)));
    };
    const uint2 first = words[2 * step];
    const uint2 second = words[2 * step + 1];
    operands[step] = {expand(first.x, 0), expand(first.y, 1), expand(second.x, 0), expand(second.y, 1)};
  }
}

template <class T, int kGroups, int kTokens, bool kTree>
struct QuantizedTile : Tiling<T, kGroups, kTokens, kTree, (kGroups > 2 || kTokens > 64) ? 1 : 2> {
  static constexpr int kSlab = kBlockInputs;
  static constexpr bool kRunsStartSlabs = false;

  struct Factors {
    float of_row[2] = {1, 1};

    __device__ Factors(const Linear& layer, Corner corner) {
      if (layer.weight.format != WeightFormat::Nvfp4) return;
      const int row = corner.tokens.weights + corner.output + kTileBlocks * warp_index() + lane_index() / 4;
      of_row[0] = nvfp4_factor(layer.weight, row);
      of_row[1] = nvfp4_factor(layer.weight, row + 8);
    }

    __device__ void apply(float (&sums)[kTokens / 8][4]) const {
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) sums[i / 4][i % 4] = __fmul_rn(sums[i / 4][i % 4], of_row[i / 2 % 2]);
    }
  };

  static __device__ __forceinline__ void copy_weights(const Arguments& arguments, uint32_t to, int row, int column,
                                                      uint32_t barrier) {
    copy_tiles(arguments, to, row, column, arguments.weight_bytes / (4 * kGroups), barrier);
  }

  static __device__ __forceinline__ void add_slab(const Arguments& arguments, const std::byte* slot, int, int column,
                                                  Range run, float (&sums)[kTokens / 8][4]) {
    const uint64_t inputs = panel_operand(shared_address(slot));
    uint4 weights[4];
    with_codes(arguments.layer.weight.format, [&]<WeightFormat kOwn>() {
      expand_tile<T, kOwn, kGroups * kGroupRows>(arguments, slot + kTokens * kPanelRowBytes, weights);
    });
    if (column < run.begin || column + kSlab > run.end) {
#pragma unroll
      for (int step = 0; step < 4; ++step) weights[step] = run.contains(column + 16 * step) ? weights[step] : uint4{};
    }
#pragma unroll
    for (uint4& operand : weights)
      asm volatile("" : "+r"(operand.x), "+r"(operand.y), "+r"(operand.z), "+r"(operand.w));
    run_products(sums, [&] {
#pragma unroll
      for (int step = 0; step < 4; ++step)
        group_mma_from_registers<T, kTokens / 8>(sums, weights[step], inputs + 2 * step);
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
      if constexpr (kTokens <= 64) {
        if (g_tune[4] == 4)
          return launch_quantized<QuantizedTile<T, 4, kTokens, false>>(stream, in, layer, leaves, sums);
      }
      launch_quantized<QuantizedTile<T, 2, kTokens, false>>(stream, in, layer, leaves, sums);
    });
  });
}

}  // namespace shardwise::cuda
