#pragma once

// A slab of an fp8 product on Hopper. A lane's slot of codes is its operand as it is.

#include "cuda/gemm/launchers.hpp"
#include "cuda/gemm/tiles.hpp"
#include "cuda/hopper/warpgroup.cuh"

namespace shardwise::cuda {

inline constexpr int kFp8TileBytes = blocks_of(WeightFormat::Fp8).tile_bytes();

/// A panel of inputs, and the warp's 16 outputs of a block's codes and their group scales.
class Fp8Slab {
 public:
  /// All are in shared memory.
  __device__ __forceinline__ void load(uint32_t inputs, const std::byte* tiles, const std::byte* group_scales) {
    const uint4* codes = reinterpret_cast<const uint4*>(tiles + warp_index() * 2 * kFp8TileBytes) +
                         slot_of(lane_index() / 4, lane_index() % 4);
    const float* entries = reinterpret_cast<const float*>(group_scales) + warp_index() * kTileBlocks + lane_index() / 4;
    inputs_ = inputs;
#pragma unroll
    for (int step = 0; step < 4; ++step) weights_[step] = codes[step * kWarp];
    scales_ = {entries[0], entries[8]};
  }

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

}  // namespace shardwise::cuda
