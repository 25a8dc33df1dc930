#pragma once

// What the small-M kernel does with quantised weights, which it expands in registers.

#include "cuda/gemm/lane_codes.cuh"
#include "cuda/gemm/small_m.cuh"

namespace shardwise::cuda::skinny {

/// Asks L2 for some blocks of a row of tiles, and their group scales.
template <WeightFormat kOwn>
__device__ void prefetch_tiles([[maybe_unused]] const Matrix& matrix, [[maybe_unused]] int first_output,
                               [[maybe_unused]] Range blocks) {
#if __CUDA_ARCH__ >= 900
  constexpr int kTileBytes = kBlocksOf<kOwn>.tile_bytes();
  if (blocks.size() <= 0) return;
  const ptrdiff_t first = ptrdiff_t{first_output / kTileBlocks} * ceil_div(matrix.inputs, kBlockInputs) + blocks.begin;
  prefetch_bulk(matrix.data + first * kTileBytes, blocks.size() * kTileBytes);
  if constexpr (kBlocksOf<kOwn>.has_group_scales && kOwn != WeightFormat::Nvfp4) {
    const GroupScales& scales = matrix.scales;
    const Range groups{scales.group_of(blocks.begin * kBlockInputs),
                       scales.group_of(blocks.end * kBlockInputs - 1) + 1};
    prefetch_bulk(scales.data + scales.place(first_output, groups.begin),
                  groups.size() * kTileBlocks * int{sizeof(float)});
  }
#endif
}

/// Moves the sums of a group to those of the leaf, with the factors of rows g and g + 8.
template <int kTiles>
__device__ __forceinline__ void add_scaled(float (&sums)[kTiles][4], float (&unscaled)[kTiles][4], float low,
                                           float high) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) {
    sums[i / 4][i % 4] = fmaf(unscaled[i / 4][i % 4], i % 4 < 2 ? low : high, sums[i / 4][i % 4]);
    unscaled[i / 4][i % 4] = 0;
  }
}

/// Sums::kDepth counts blocks. The inputs come from the cache, and are fetched only kInputDepth blocks ahead. With
/// kIsCoarse, no group is smaller than a block.
template <class SumsType, WeightFormat kOwn, int kBlockCount = 0, bool kIsCoarse = false>
struct Quantized {
  using Sums = SumsType;
  using T = typename Sums::T;
  static constexpr BlockFormat kFormat = kBlocksOf<kOwn>;
  static constexpr int kBlocks = kBlockCount;
  static constexpr int kTiles = Sums::kBand / kTileBlocks;
  static constexpr int kInputDepth = Sums::kIsPlain ? 1 : 2;
  static constexpr int kPieceWidth = sizeof(uint4) / sizeof(T);
  static constexpr int kPiecesInHalf = 8 / kPieceWidth;

  static constexpr bool kScalesLeaf = kOwn == WeightFormat::Nvfp4 && !Sums::kIsPlain;
  // Few tokens have fewer sums than weights. wgmma_gemm scales the weights, so a kernel with its bits must too.
  static constexpr bool kScalesSums = !Sums::kIsPlain && !Sums::kRegroups && Sums::kTokens <= 16 && !kScalesLeaf;
  static constexpr int kEntries = !kFormat.has_group_scales || kScalesLeaf ? 0
                                  : kFormat.has_zeros && !kIsCoarse        ? 2
                                                                           : 1;
  static constexpr bool kHalvesDiffer = kEntries > 1 || kFormat.groups() > 1;

  using Codes = LaneCodes<kOwn, kEntries>;
  using Inputs = uint4[2 * kPiecesInHalf][Sums::kInputs];

  static __device__ __forceinline__ void add(Sums& sums, const Codes (&codes)[kTiles], Inputs& inputs)
    requires Sums::kIsPlain
  {
#pragma unroll
    for (int piece = 0; piece < 2 * kPiecesInHalf; ++piece) {
      const auto of_row = [&](int row) {
        return codes[0].template floats<kPieceWidth>(piece / kPiecesInHalf, row, piece % kPiecesInHalf * kPieceWidth);
      };
      const Pack<float, kPieceWidth> weights[] = {of_row(0), of_row(1)};
      sums.add(weights, inputs[piece]);
    }
  }

  static __device__ __forceinline__ void add(Sums& sums, const Codes (&codes)[kTiles], Inputs& inputs)
    requires(!Sums::kIsPlain)
  {
    arrange<Sums>(inputs[0]);
    arrange<Sums>(inputs[1]);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float unscaled[Sums::kInputs][4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Expander<kOwn, T, !kScalesSums> expander(codes[tile].run(half));
        uint4 weights[] = {codes[tile].expanded(expander, half, 0), codes[tile].expanded(expander, half, 1)};
        arrange<Sums>(weights);
#pragma unroll
        for (int i = 0; i < Sums::kInputs; ++i)
          mma_32<T>(kScalesSums ? unscaled[i] : sums.sums[tile][i], weights[0], weights[1], inputs[half][i]);
        if (kScalesSums && (half == 1 || kHalvesDiffer))
          add_scaled(sums.sums[tile], unscaled, expander.factor(0), expander.factor(1));
      }
    }
  }

  /// The first block and the last may hold other inputs too, which count as zeros.
  template <int... kTile>
  static __device__ __forceinline__ void sum_run(const Arguments& arguments, Range run, int first_output,
                                                 int first_token, Sums& sums, std::integer_sequence<int, kTile...>) {
    const Matrix& matrix = arguments.layer.weight;
    const int first_block = run.begin / kBlockInputs;
    typename Codes::Source sources[] = {
        {matrix, kTile == 0 ? first_output : min(first_output + kTile * kTileBlocks, matrix.outputs - kTileBlocks),
         first_block}...};
    int left = run.size() > 0 ? ceil_div(run.end, kBlockInputs) - first_block : 0;
    int input = first_block * kBlockInputs;

    const int column = input + lane_index() % 4 * 8;
    int place = column - run.begin;
    const T* tokens[Sums::kInputs];
    unsigned sizes[Sums::kInputs];
#pragma unroll
    for (int i = 0; i < Sums::kInputs; ++i) {
      const int token = first_token + Sums::token_of_input(i);
      tokens[i] = arguments.in.row<T>(token) + column;
      sizes[i] = token < arguments.in.count ? run.size() : 0;
    }

    Codes codes[Sums::kDepth][kTiles];
    Inputs inputs[kInputDepth];
    const auto load_codes = [&](int block) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        codes[block % Sums::kDepth][tile].load(sources[tile], block, matrix.scales, input + block * kBlockInputs,
                                               block < left);
    };
    const auto load_inputs = [&](int block) {
#pragma unroll
      for (int i = 0; i < 2 * kPiecesInHalf * Sums::kInputs; ++i) {
        const int piece = i / Sums::kInputs;
        const int half = block * kBlockInputs + piece / kPiecesInHalf * kBlockInputs / 2;
        inputs[block % kInputDepth][piece][i % Sums::kInputs] =
            load_cached(tokens[i % Sums::kInputs] + half + piece % kPiecesInHalf * kPieceWidth,
                        static_cast<unsigned>(place + half) < sizes[i % Sums::kInputs]);
      }
    };

#pragma unroll
    for (int block = 0; block < Sums::kDepth; ++block) load_codes(block);
    if (kTiles == 1 && lane_index() == 0)
      prefetch_tiles<kOwn>(matrix, first_output,
                           {first_block + Sums::kDepth, first_block + min(left, arguments.prefetched_blocks)});
    pdl_wait();
#pragma unroll
    for (int block = 0; block < kInputDepth; ++block) load_inputs(block);
#pragma unroll 1
    for (; left > 0; left -= Sums::kDepth) {
#pragma unroll
      for (int block = 0; block < Sums::kDepth; ++block) {
        add(sums, codes[block], inputs[block % kInputDepth]);
        load_codes(block + Sums::kDepth);
        load_inputs(block + kInputDepth);
      }
      (sources[kTile].advance(Sums::kDepth), ...);
      input += Sums::kDepth * kBlockInputs;
      place += Sums::kDepth * kBlockInputs;
#pragma unroll
      for (const T*& token : tokens) token += Sums::kDepth * kBlockInputs;
    }
  }

  static __device__ __forceinline__ void sum_leaf(const Arguments& arguments, int output, int token, Sums& sums) {
    [[maybe_unused]] float factors[2 * kTiles];
    if constexpr (kScalesLeaf) {
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i)
        factors[i] = nvfp4_factor(arguments.layer.weight, output + 8 * i + lane_index() / 4);
    }
#pragma unroll 1
    for (int index = 0; index < 2; ++index) {
      const Range run = arguments.order.leaves[warp_index()].runs[index];
      if (index == 0 || run.size() > 0)
        sum_run(arguments, run, output, token, sums, std::make_integer_sequence<int, kTiles>{});
    }
    if constexpr (kScalesLeaf) {
#pragma unroll
      for (int i = 0; i < 4 * Sums::kInputs * kTiles; ++i)
        sums.sums[i / 4 % kTiles][i / 4 / kTiles][i % 4] *= factors[i / 2 % (2 * kTiles)];
    }
  }
};

}  // namespace shardwise::cuda::skinny
