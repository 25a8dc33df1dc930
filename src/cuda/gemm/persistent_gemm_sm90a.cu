// The operands of Hopper's persistent product: 16-bit ones, which tensor cores read from the ring, and fp8.

#include "cuda/gemm/fp8_slab.cuh"
#include "cuda/gemm/persistent.cuh"

namespace shardwise::cuda {
namespace {

using namespace persistent;

template <class Element, bool kTree>
struct DenseKind {
  using T = Element;
  static constexpr int kSlab = kPanelWidth;
  static constexpr int kMostTokens = kTree ? kPersistentTokens / 2 : kPersistentTokens;
  static constexpr bool kScales = false;
  static constexpr bool kKeepsTree = kTree;

  static __device__ __forceinline__ void copy_weights(const Arguments& arguments, uint32_t to, uint32_t, int row,
                                                      int column, uint32_t barrier) {
    copy_panel(to, arguments.weights, row, column, barrier, arguments.reads_once);
  }

  /// A slab's products start before those of the last have ended.
  template <int kTiles>
  static __device__ __forceinline__ void sum_run(const Arguments& arguments, const std::byte* ring, int group,
                                                 RingCursor& cursor, int slabs, float (&sums)[kTiles][4]) {
    int last = -1;
    pin(sums);
#pragma unroll 1
    for (; slabs > 0; --slabs, cursor.advance()) {
      const uint32_t slot = shared_address(ring) + cursor.slot() * arguments.slot_bytes;
      const uint64_t weights = panel_operand(slot + group * kGroupRows * kPanelRowBytes);
      const uint64_t inputs = panel_operand(slot + kWeightBytes);
      cursor.wait_until_filled();
      start_products([&] {
#pragma unroll
        for (int k = 0; k < kSlab; k += 16)
          group_mma<T, kTiles>(sums, weights + k / 8, inputs + k / 8, !kTree || k > 0 || last >= 0);
      });
      wait_for_products<1>();
      cursor.release_to_pair(last);
      last = cursor.slot();
    }
    wait_for_products<0>();
    pin(sums);
    cursor.release_to_pair(last);
  }
};

template <class Element, bool kWholeRows>
struct Fp8Kind {
  using T = Element;
  static constexpr int kSlab = kFp8Slab;
  static constexpr int kMostTokens = kPersistentTokens;
  static constexpr bool kScales = true;
  static constexpr bool kKeepsTree = false;

  static __device__ __forceinline__ void copy_weights(const Arguments& arguments, uint32_t to, uint32_t scales, int row,
                                                      int column, uint32_t barrier) {
    copy_panel(to, arguments.weights, row / kTileBlocks, column / kBlockInputs * (kFp8TileBytes / kMappedBytes),
               barrier, arguments.reads_once);
    copy_panel(scales, arguments.scales, row / kTileBlocks,
               arguments.layer.weight.scales.group_of(column) * kTileBlocks, barrier);
  }

  /// A slab's weights are loaded while the sums of the last are scaled.
  template <int kTiles>
  static __device__ __forceinline__ void sum_run(const Arguments& arguments, const std::byte* ring, int,
                                                 RingCursor& cursor, int slabs, float (&sums)[kTiles][4]) {
    const auto find = [&] {
      const std::byte* slot = ring + cursor.slot() * arguments.slot_bytes;
      return Fp8Slot{slot + kWeightBytes, slot,
                     ring + arguments.slots * arguments.slot_bytes + cursor.slot() * kScaleBytes};
    };
    if constexpr (kWholeRows)
      return sum_whole_rows(sums, cursor, slabs, find, [&](int slot) { cursor.release_to_pair(slot); });
    cursor.wait_until_filled();
    Fp8Slab slab(find());
#pragma unroll 1
    while (slabs > 0) {
      slab.add_to<kTiles>(sums, [&] {
        cursor.release_to_pair(cursor.slot());
        cursor.advance();
        if (--slabs > 0) cursor.wait_until_filled();
        slab = Fp8Slab(find());
      });
    }
  }
};

template <class Kind>
void launch_dense(Stream& stream, Rows in, const Linear& layer, std::span<const Leaf> leaves, Rows out, bool adds) {
  const Matrix& matrix = layer.weight;
  Arguments arguments = plan<Kind>(stream, layer, out, adds);
  arguments.weights = map_panels(as_numbers(matrix.rows_at(matrix.data, matrix.outputs)), kOutputs);
  arguments.inputs = map_panels(in, arguments.box_rows);
  std::ranges::copy(leaves, arguments.leaves);
  launch<Kind>(stream, arguments);
}

}  // namespace

void persistent_gemm(Stream& stream, Rows in, const Linear& layer, Rows out, bool adds) {
  const Leaf all[] = {{.runs = {{0, in.width}}}};
  with_16_bit_type(in.dtype, [&]<class T>(T) { launch_dense<DenseKind<T, false>>(stream, in, layer, all, out, adds); });
}

bool persistent_ordered_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool adds) {
  if (order.parts[0].size() != kLeaves) return false;
  const auto is_ragged = [&](Range run) { return run.size() % kPanelWidth != 0 && run.end != in.width; };
  for (const Leaf& leaf : order.leaves) {
    if (leaf.runs[0].size() <= 0 || std::ranges::any_of(leaf.runs, is_ragged)) return false;
  }
  with_16_bit_type(in.dtype,
                   [&]<class T>(T) { launch_dense<DenseKind<T, true>>(stream, in, layer, order.leaves, out, adds); });
  return true;
}

void persistent_fp8_gemm(Stream& stream, const Fp8Inputs& in, const Linear& layer, Rows out, bool adds) {
  with_16_bit_type(layer.weight.dtype, [&]<class T>(T) {
    Arguments arguments = plan<Fp8Kind<T, false>>(stream, layer, out, adds);
    arguments.weights = map_tiles(layer.weight, kOutputs, kFp8Slab / kBlockInputs);
    arguments.scales = map_group_scales(layer.weight, kOutputs, 1);
    arguments.inputs = map_byte_panels(in.codes, in.count, in.width, arguments.box_rows);
    arguments.out.token_scales = in.scales;
    arguments.leaves[0].runs[0] = {first_fp8_slab(layer.weight), in.width};
    (layer.weight.scales.count == 1 ? launch<Fp8Kind<T, true>> : launch<Fp8Kind<T, false>>)(stream, arguments);
  });
}

}  // namespace shardwise::cuda
