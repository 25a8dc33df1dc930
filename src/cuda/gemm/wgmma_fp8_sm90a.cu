// Hopper's tiled product for fp8 weights and inputs. A lane's slot of codes is its operand as it is.

#include "cuda/gemm/tiles.hpp"
#include "cuda/gemm/wgmma.cuh"

namespace shardwise::cuda {
namespace {

using namespace tiled;

constexpr int kFp8TileBytes = blocks_of(WeightFormat::Fp8).tile_bytes();

template <class T, int kGroups, int kTokens, bool kStaysResident = false>
struct Fp8Tile : Tiling<T, kGroups, kTokens, false, (kTokens > 64) ? 1 : 2> {
  static constexpr int kSlab = kFp8Slab;
  static constexpr bool kRunsStartSlabs = true;
  static constexpr bool kScalesTokens = true;
  static constexpr bool kJoinsLeaves = true;
  static constexpr bool kFinishesInRegisters = kStaysResident;
  static constexpr int kAtOnce = (kTokens > 128 ? kTokens / 2 : kTokens) / 8;  // Registers hold no more unscaled sums.

  static __device__ __forceinline__ void copy_weights(const Arguments& arguments, uint32_t to, int row, int column,
                                                      uint32_t barrier) {
    copy_tiles(arguments, to, row, column, kFp8TileBytes, barrier);
  }

  static __device__ __forceinline__ void add_leaf(const Arguments& arguments, const Leaf& leaf, const std::byte* ring,
                                                  int, RingCursor& cursor, float (&sums)[kTokens / 8][4]) {
    for_each_slab<Fp8Tile>(leaf, [&](int, Range) {
      cursor.wait_until_filled();
      add_slab(ring + cursor.slot() * arguments.slot_bytes, sums);
      cursor.release();
    });
  }

  static __device__ __forceinline__ void add_slab(const std::byte* slot, float (&sums)[kTokens / 8][4]) {
    const std::byte* tiles = slot + kTokens * kPanelRowBytes;
    const uint4* codes = reinterpret_cast<const uint4*>(tiles + warp_index() * 2 * kFp8TileBytes) +
                         slot_of(lane_index() / 4, lane_index() % 4);
    const float* entries = reinterpret_cast<const float*>(tiles + kGroups * kGroupRows * kSlab) +
                           warp_index() * kTileBlocks + lane_index() / 4;
    const uint4 weights[] = {codes[0], codes[kWarp], codes[2 * kWarp], codes[3 * kWarp]};
    const float scales[] = {entries[0], entries[8]};
#pragma unroll
    for (int first = 0; first < kTokens / 8; first += kAtOnce) {
      const uint64_t inputs = panel_operand(shared_address(slot) + 8 * first * kPanelRowBytes);
      float unscaled[kAtOnce][4];
      run_products(unscaled, [&] {
#pragma unroll
        for (int step = 0; step < 4; ++step) group_mma_fp8(unscaled, weights[step], inputs + 2 * step, step);
      });
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i) {
        float& sum = sums[first + i / 4][i % 4];
        sum = fmaf(unscaled[i / 4][i % 4], scales[i / 2 % 2], sum);
        asm volatile("" : "+f"(sum));  // Before the next products, which then take the same registers.
      }
    }
  }
};

template <class Tile>
void launch_fp8(Stream& stream, const Fp8Inputs& in, const Linear& layer, Rows out) {
  Arguments arguments = arguments_for<Tile>(layer, out);
  map_codes<Tile>(arguments, kFp8Slab / kBlockInputs);
  arguments.inputs = map_byte_panels(in.codes, in.count, in.width, arguments.tokens_each);
  arguments.token_scales = in.scales;
  const int first = first_fp8_slab(layer.weight);
  Leaf leaves[kLeaves];
  for (int leaf = 0; leaf < kLeaves; ++leaf) {
    const Range slabs = even_part(ceil_div(in.width - first, kFp8Slab), kLeaves, leaf);
    leaves[leaf].runs[0] = {first + slabs.begin * kFp8Slab, first + slabs.end * kFp8Slab};
  }
  launch<Tile>(stream, arguments, leaves);
}

}  // namespace

void wgmma_fp8_gemm(Stream& stream, const Fp8Inputs& in, const Linear& layer, Rows out) {
  // The largest tiles pay only if they occupy the GPU.
  const int tiles = count_tiles<Fp8Tile<__half, 2, 256>>(in.count, layer);
  const bool has_many = tiles >= stream.multiprocessors() * 2 / 3;
  const int each = even_share(rows_together(out, layer), has_many ? 256 : 128);
  // Starting and ending a block take a fifth of such a tile's time. So blocks stay, unless a last round needs clusters.
  const bool stays = each > 192 && !layer.has_experts() && can_finish_in_registers(layer, out) &&
                     5 * tiles >= 4 * round_up(tiles, stream.multiprocessors());
  with_16_bit_type(layer.weight.dtype, [&]<class T>(T) {
    if (stays) return launch_fp8<Fp8Tile<T, 2, 256, true>>(stream, in, layer, out);
    with_ceiling<32, 64, 128, 192, 256>(each, [&](auto tokens) {
      constexpr int kTokens = decltype(tokens)::value;
      launch_fp8<Fp8Tile<T, kTokens <= 64 ? 1 : 2, kTokens>>(stream, in, layer, out);
    });
  });
}

}  // namespace shardwise::cuda
