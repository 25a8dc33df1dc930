// The product of fp8 weights and inputs for Ada, and for later cards without Hopper's warpgroups.
//
// A block owns a tile of outputs and tokens, and copies slabs of both operands into a ring, two ahead of the products.
// A warp sums 32 outputs for 64 tokens. A lane's slot of codes is its operand as it is.

#include "cuda/gemm/tile_sums.cuh"
#include "cuda/gemm/tiles.hpp"

namespace shardwise::cuda {
namespace {

template <class Element>
struct Fp8Tile {
  using T = Element;
  static constexpr int kOutputs = 128;
  static constexpr int kTokens = 128;
  static constexpr int kSummers = 8 * kWarp;
};

using Shape = Fp8Tile<__half>;
constexpr int kSlots = 3;
constexpr int kRowPieces = kFp8Slab / sizeof(uint4);
constexpr int kSumStride = Shape::kOutputs + 4;

struct Slot {
  uint4 codes[Shape::kOutputs / kTileBlocks][kFp8Slab / 32][kWarp];
  uint4 inputs[Shape::kTokens][kRowPieces];  // Piece p of row r lies at p ^ (r % 8), free of bank conflicts.
  float scales[Shape::kOutputs];
};

union Shared {
  Slot slots[kSlots];
  struct {
    float sums[Shape::kTokens][kSumStride];
    float biases[Shape::kOutputs];
  } end;
};

/// sums[16 x 8] += a[16 x 32] * b[32 x 8] in E4M3.
__device__ __forceinline__ void mma_fp8([[maybe_unused]] float (&sums)[4], [[maybe_unused]] uint4 a,
                                        [[maybe_unused]] uint32_t b0, [[maybe_unused]] uint32_t b1) {
#if SHARDWISE_HAS_FP8_MMA
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
  __trap();
#endif
}

/// Starts copying the slab from `column` on. What lies outside the matrix or the tile's tokens becomes zeros.
__device__ __forceinline__ void fill(const Fp8Inputs& in, const Matrix& matrix, Corner corner, int column, Slot& slot) {
  constexpr int kTilePieces = 2 * kWarp;
  const int first_row = corner.tokens.weights + corner.output;
  const int blocks = ceil_div(matrix.inputs, kBlockInputs);
#pragma unroll
  for (int index = thread_index(); index < Shape::kOutputs * kRowPieces; index += Shape::kSummers) {
    const int row = first_row + index / (2 * kTilePieces) * kTileBlocks;
    const int block = column / kBlockInputs + index / kTilePieces % 2;
    const bool present = row < matrix.outputs && block >= 0 && block < blocks;
    const ptrdiff_t piece = (ptrdiff_t{row / kTileBlocks} * blocks + block) * kTilePieces + index % kTilePieces;
    copy_async(&slot.codes[0][0][0] + index, reinterpret_cast<const uint4*>(matrix.data) + (present ? piece : 0),
               present);
  }
#pragma unroll
  for (int index = thread_index(); index < Shape::kTokens * kRowPieces; index += Shape::kSummers) {
    const int token = index / kRowPieces;
    const int input = column + index % kRowPieces * int{sizeof(uint4)};
    const bool present = token < corner.tokens.count && input >= 0 && input < in.width;
    copy_async(&slot.inputs[token][index % kRowPieces ^ token % 8],
               in.codes + (present ? ptrdiff_t{corner.tokens.first + token} * in.width + input : 0), present);
  }
  if (const int row = 4 * thread_index(); row < Shape::kOutputs) {
    const bool present = first_row + row < matrix.outputs && column < in.width;
    copy_async(
        slot.scales + row,
        matrix.scales.data + (present ? matrix.scales.place(first_row + row, matrix.scales.group_of(column)) : 0),
        present);
  }
  commit_copies();
}

__device__ __forceinline__ int first_tile() { return warp_index() % 4 * 2; }
__device__ __forceinline__ int first_token() { return warp_index() / 4 * 64; }

__device__ __forceinline__ void add_slab(const Slot& slot, float (&sums)[2][8][4]) {
  uint4 weights[2][4];
  float scales[2][2];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    weights[i / 4][i % 4] = slot.codes[first_tile() + i / 4][i % 4][slot_of(lane_index() / 4, lane_index() % 4)];
    scales[i / 4][i % 2] = slot.scales[(first_tile() + i / 4) * kTileBlocks + i % 2 * 8 + lane_index() / 4];
  }
#pragma unroll
  for (int eight = 0; eight < 8; ++eight) {
    const uint4* row = slot.inputs[first_token() + 8 * eight + lane_index() % 8];
    float unscaled[2][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 inputs = load_matrices<false>(row + ((4 * half + lane_index() / 8) ^ lane_index() % 8));
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        mma_fp8(unscaled[tile], weights[tile][2 * half], inputs.x, inputs.y);
        mma_fp8(unscaled[tile], weights[tile][2 * half + 1], inputs.z, inputs.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sums[i / 4][eight][i % 4] = fmaf(unscaled[i / 4][i % 4], scales[i / 4][i / 2 % 2], sums[i / 4][eight][i % 4]);
  }
}

/// Grid x is the tile of tokens, so that blocks with the same weights are neighbours.
template <class Tile>
__global__ void __launch_bounds__(Tile::kSummers, 1)
    fp8_kernel(const Fp8Inputs in, const Linear layer, const Rows out) {
  extern __shared__ uint4 shared_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  pdl_wait();
  pdl_launch_dependents();
  const Corner corner{TokenTile(layer, in.count, static_cast<int>(blockIdx.x), Tile::kTokens),
                      static_cast<int>(blockIdx.y) * Tile::kOutputs};
  if (corner.tokens.count <= 0) return;
  const auto bias = load_bias<Tile>(layer, corner);

  const int first = first_fp8_slab(layer.weight);
  float sums[2][8][4] = {};
  for (int slab = 1 - kSlots; first + slab * kFp8Slab < in.width; ++slab) {
    wait_for_older_copies<kSlots - 2>();
    __syncthreads();
    const int ahead = slab + kSlots - 1;
    fill(in, layer.weight, corner, first + ahead * kFp8Slab, shared.slots[ahead % kSlots]);
    if (slab >= 0 && first_token() < corner.tokens.count) add_slab(shared.slots[slab % kSlots], sums);
  }
  wait_for_copies();
  __syncthreads();

#pragma unroll
  for (int i = 0; i < 2; ++i)
    store_sums<kSumStride>(sums[i], &shared.end.sums[first_token()][(first_tile() + i) * kTileBlocks]);
  if (thread_index() < Tile::kOutputs) shared.end.biases[thread_index()] = static_cast<float>(bias);
  __syncthreads();
  finish_tile<Tile, 1>(layer, out, corner, shared.end.biases, [&](int token, int row) {
    return load_float4(&shared.end.sums[token][row]) * in.scales[corner.tokens.first + token];
  });
}

}  // namespace

void mma_fp8_gemm(Stream& stream, const Fp8Inputs& in, const Linear& layer, Rows out) {
  const dim3 grid(count_token_tiles(in.count, layer, Shape::kTokens), ceil_div(layer.outputs(), Shape::kOutputs));
  with_16_bit_type(layer.weight.dtype, [&]<class T>(T) {
    stream.launch(fp8_kernel<Fp8Tile<T>>, {grid, Shape::kSummers, sizeof(Shared)}, in, layer, out);
  });
}

}  // namespace shardwise::cuda
