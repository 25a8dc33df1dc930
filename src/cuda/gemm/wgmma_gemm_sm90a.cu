// Hopper's tiled product for weights that are not quantised. Tensor cores read both operands from the ring.

#include "cuda/gemm/wgmma.cuh"

namespace shardwise::cuda {
namespace {

using namespace tiled;

template <class T, int kGroups, int kTokens, bool kTree>
struct DenseTile : Tiling<T, kGroups, kTokens, kTree, kTree && (kGroups > 1) ? 1 : 2> {
  static constexpr int kSlab = kPanelWidth;
  static constexpr bool kRunsStartSlabs = true;

  static __device__ __forceinline__ void copy_weights(const Arguments& arguments, uint32_t to, int row, int column,
                                                      uint32_t barrier) {
    copy_panel(to, arguments.weights, row, column, barrier, arguments.reads_once);
  }

  static __device__ __forceinline__ void add_leaf(const Arguments&, const Leaf& leaf, const std::byte* ring, int group,
                                                  RingCursor& cursor, float (&sums)[kTokens / 8][4]) {
    constexpr int kSlotBytes = (kTokens + kGroups * kGroupRows) * kPanelRowBytes;
    for_each_slab<DenseTile>(leaf, [&](int column, Range run) {
      cursor.wait_until_filled();
      add_slab(ring + cursor.slot() * kSlotBytes, group, column, run, sums);
      cursor.release();
    });
  }

  static __device__ __forceinline__ void add_slab(const std::byte* slot, int group, int column, Range run,
                                                  float (&sums)[kTokens / 8][4]) {
    const int width = run.end - column;
    const uint64_t weights = panel_operand(shared_address(slot) + (kTokens + group * kGroupRows) * kPanelRowBytes);
    const uint64_t inputs = panel_operand(shared_address(slot));
    const auto multiply = [&](int k) { group_mma<T, kTokens / 8>(sums, weights + k / 8, inputs + k / 8); };
    if (width >= kPanelWidth) {
      run_products(sums, [&] {
#pragma unroll
        for (int k = 0; k < kPanelWidth; k += 16) multiply(k);
      });
    } else {
#pragma unroll 1
      for (int k = 0; k < width; k += 16) run_products(sums, [&] { multiply(k); });
    }
  }
};

template <class Tile>
void launch_dense(Stream& stream, Rows in, const Linear& layer, std::span<const Leaf> leaves, Rows out) {
  const Matrix& matrix = layer.weight;
  Arguments arguments = arguments_for<Tile>(layer, out);
  arguments.weights = map_panels(as_numbers(matrix.rows_at(matrix.data, matrix.outputs)), Tile::kOutputs);
  arguments.weight_bytes = Tile::kOutputs * kPanelRowBytes;
  arguments.inputs = map_panels(in, arguments.tokens_each);
  launch<Tile>(stream, arguments, leaves);
}

}  // namespace

void wgmma_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order) {
  for_each_part(in, order, out, [&]<class T>(T, std::span<const Leaf> leaves, Rows sums) {
    with_usual_tile(stream, in, layer, [&]<int kGroups, int kTokens>() {
      if (keeps_order) return launch_dense<DenseTile<T, kGroups, kTokens, true>>(stream, in, layer, leaves, sums);
      launch_dense<DenseTile<T, kGroups, kTokens, false>>(stream, in, layer, leaves, sums);
    });
  });
}

}  // namespace shardwise::cuda
