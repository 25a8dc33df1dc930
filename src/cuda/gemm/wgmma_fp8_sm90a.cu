// Hopper's tiled product for fp8 weights and inputs.

#include "cuda/gemm/fp8_slab.cuh"
#include "cuda/gemm/wgmma.cuh"

namespace shardwise::cuda {
namespace {

using namespace tiled;

template <class T, int kGroups, int kTokens, bool kWholeRows = false>
struct Fp8Tile : Tiling<T, kGroups, kTokens, false, (kTokens > 64) ? 1 : 2> {
  static constexpr int kSlab = kFp8Slab;
  static constexpr bool kRunsStartSlabs = true;
  static constexpr bool kScalesTokens = true;
  static constexpr bool kJoinsLeaves = true;

  static __device__ __forceinline__ void copy_weights(const Arguments& arguments, uint32_t to, int row, int column,
                                                      uint32_t barrier) {
    copy_tiles(arguments, to, row, column, kFp8TileBytes, barrier);
  }

  static __device__ __forceinline__ void add_leaf(const Arguments& arguments, const Leaf& leaf, const std::byte* ring,
                                                  int, RingCursor& cursor, float (&sums)[kTokens / 8][4]) {
    const auto find = [&] {
      const std::byte* slot = ring + cursor.slot() * arguments.slot_bytes;
      const std::byte* tiles = slot + kTokens * kPanelRowBytes;
      return Fp8Slot{slot, tiles, tiles + kGroups * kGroupRows * kSlab};
    };
    if constexpr (kWholeRows) {
      if (const int slabs = ceil_div(leaf.runs[0].size(), kSlab); slabs > 0)
        sum_whole_rows(sums, cursor, slabs, find, [&](int slot) { cursor.release(slot); });
      return;
    }
    for_each_slab<Fp8Tile>(leaf, [&](int, Range) {
      cursor.wait_until_filled();
      Fp8Slab(find()).add_to<kTokens / 8>(sums, [] {});
      cursor.release();
    });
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
  const bool sums_whole_rows = layer.weight.scales.count == 1;
  // The largest tiles pay only if they occupy the GPU. With whole rows smaller ones wait for L2, so there it is enough
  // that clusters of two do.
  const int tiles = count_tiles<Fp8Tile<__half, 2, 256>>(in.count, layer);
  const bool has_many =
      tiles >= (sums_whole_rows ? stream.multiprocessors() * 5 / 11 : stream.multiprocessors() * 2 / 3);
  const int each = even_share(rows_together(out, layer), has_many ? 256 : 128);
  with_16_bit_type(layer.weight.dtype, [&]<class T>(T) {
    with_ceiling<32, 64, 128, 192, 256>(each, [&](auto tokens) {
      constexpr int kTokens = decltype(tokens)::value;
      if constexpr (kTokens > 64) {  // With fewer, the time goes into reading the weights.
        if (sums_whole_rows) return launch_fp8<Fp8Tile<T, 2, kTokens, true>>(stream, in, layer, out);
      }
      launch_fp8<Fp8Tile<T, kTokens <= 64 ? 1 : 2, kTokens>>(stream, in, layer, out);
    });
  });
}

}  // namespace shardwise::cuda
