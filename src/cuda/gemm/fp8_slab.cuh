#pragma once

// The slabs of an fp8 product on Hopper. A lane's slot of codes is its operand as it is.

#include "cuda/gemm/launchers.hpp"
#include "cuda/gemm/tiles.hpp"
#include "cuda/hopper/ring.cuh"
#include "cuda/hopper/warpgroup.cuh"

namespace shardwise::cuda {

inline constexpr int kFp8TileBytes = blocks_of(WeightFormat::Fp8).tile_bytes();

/// A panel of inputs, and a block's codes and their group scales, in shared memory. A warp has 16 of the outputs.
struct Fp8Slot {
  const std::byte* inputs;
  const std::byte* tiles;
  const std::byte* group_scales;

  /// For 32 of the inputs.
  __device__ __forceinline__ uint4 weights(int step) const {
    const auto* codes = reinterpret_cast<const uint4*>(tiles + warp_index() * 2 * kFp8TileBytes);
    return codes[step * kWarp + slot_of(lane_index() / 4, lane_index() % 4)];
  }

  __device__ __forceinline__ float2 scales() const {
    const float* entries = reinterpret_cast<const float*>(group_scales) + warp_index() * kTileBlocks + lane_index() / 4;
    return {entries[0], entries[8]};
  }
};

/// One whose sums join the others in float32, with its scales.
class Fp8Slab {
 public:
  __device__ __forceinline__ explicit Fp8Slab(const Fp8Slot& slot)
      : inputs_(shared_address(slot.inputs)),
        weights_{slot.weights(0), slot.weights(1), slot.weights(2), slot.weights(3)},
        scales_(slot.scales()) {}

  /// It calls `done` as soon as it has read the inputs. That may load the next slab.
  template <int kTiles, class Done>
  __device__ __forceinline__ void add_to(float (*sums)[4], Done done) {
    constexpr int kFirst = kTiles > 16 ? kTiles / 2 : 0;  // Unequal halves would not share their registers.
    if constexpr (kFirst > 0) add_part<kFirst>(sums, 0, [] {});
    add_part<kTiles - kFirst>(sums + kFirst, 8 * kFirst, done);
  }

 private:
  /// For so many tiles of tokens, whose unscaled sums the registers must hold beside the others.
  template <int kTiles, class Done>
  __device__ __forceinline__ void add_part(float (*sums)[4], int token, Done done) {
    const uint64_t inputs = panel_operand(inputs_ + token * kPanelRowBytes);
    const float2 scales = scales_;
    float unscaled[kTiles][4];
    run_products(unscaled, [&] {
#pragma unroll
      for (int step = 0; step < 4; ++step) group_mma_fp8<kTiles>(unscaled, weights_[step], inputs + 2 * step, step);
    });
    done();
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      float& sum = sums[i / 4][i % 4];
      sum = fmaf(unscaled[i / 4][i % 4], i / 2 % 2 == 0 ? scales.x : scales.y, sum);
      asm volatile("" : "+f"(sum));  // Before the next products, which then take the same registers.
    }
  }

  uint32_t inputs_;
  uint4 weights_[4];
  float2 scales_;
};

/// For a matrix with one scale for a row, whose sums can stay on the tensor cores. They start as zeros, and there is at
/// least one slab. `find()` gives the cursor's slot, and `release(slot)` gives one back.
///
/// Half of a slab is loaded while the other is at work. No product is in flight from one slab to the next, or ptxas
/// would keep the weights of all tile sizes in registers at once.
template <int kTiles, class Find, class Release>
__device__ __forceinline__ void sum_whole_rows(float (&sums)[kTiles][4], RingCursor& cursor, int slabs, Find find,
                                               Release release) {
  cursor.wait_until_filled();
  Fp8Slot slot = find();
  const float2 scales = slot.scales();
  uint4 early[] = {slot.weights(0), slot.weights(1)};
  pin(sums);
#pragma unroll 1
  while (slabs > 0) {
    const uint64_t inputs = panel_operand(shared_address(slot.inputs));
    const auto start = [&](const uint4(&weights)[2], int step) {
      start_products([&] {
        group_mma_fp8<kTiles>(sums, weights[0], inputs + 2 * step, 1);
        group_mma_fp8<kTiles>(sums, weights[1], inputs + 2 * step + 2, 1);
      });
    };
    start(early, 0);
    start({slot.weights(2), slot.weights(3)}, 2);
    const int used = cursor.slot();
    cursor.advance();
    if (--slabs > 0) cursor.wait_until_filled();
    slot = find();
    wait_for_products<1>();
    early[0] = slot.weights(0);
    early[1] = slot.weights(1);
    wait_for_products<0>();
    release(used);
  }
  pin(sums);
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) sums[i / 4][i % 4] *= i / 2 % 2 == 0 ? scales.x : scales.y;
}

}  // namespace shardwise::cuda
