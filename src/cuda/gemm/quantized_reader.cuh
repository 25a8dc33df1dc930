#pragma once

// What the small-M kernel does with quantised weights, which it expands in registers.

#include "cuda/gemm/lane_codes.cuh"
#include "cuda/gemm/small_m.cuh"

namespace shardwise::cuda::skinny {

/// Sums::kDepth counts blocks. The inputs come from the cache, and are fetched only kInputDepth blocks ahead.
template <class SumsType, WeightFormat kOwn, int kBlockCount = 0>
struct Quantized {
  using Sums = SumsType;
  using T = typename Sums::T;
  static constexpr int kBlocks = kBlockCount;
  static_assert(Sums::kBand == kTileBlocks);
  static constexpr int kInputDepth = Sums::kIsPlain ? 1 : 2;
  static constexpr int kPieceWidth = sizeof(uint4) / sizeof(T);
  static constexpr int kPiecesInHalf = 8 / kPieceWidth;
  static constexpr bool kScalesLeaf = kOwn == WeightFormat::Nvfp4 && !Sums::kIsPlain;

  using Codes = LaneCodes<kOwn, !kScalesLeaf>;
  using Inputs = uint4[2 * kPiecesInHalf][Sums::kInputs];

  static __device__ __forceinline__ void add(Sums& sums, const Codes& codes, Inputs& inputs) {
#pragma unroll
    for (int piece = 0; piece < 2 * kPiecesInHalf; ++piece) {
      std::conditional_t<Sums::kIsPlain, Pack<float, kPieceWidth>, uint4> weights[2];
      if constexpr (Sums::kIsPlain) {
#pragma unroll
        for (int row = 0; row < 2; ++row)
          weights[row] =
              codes.template floats<kPieceWidth>(piece / kPiecesInHalf, row, piece % kPiecesInHalf * kPieceWidth);
      } else {
        codes.expand(Expander<kOwn, T, true>(codes.run(piece)), piece, weights);
      }
      arrange<Sums>(weights);
      arrange<Sums>(inputs[piece]);
      sums.add(weights, inputs[piece]);
    }
  }

  /// The first block and the last may hold other inputs too, which count as zeros.
  static __device__ __forceinline__ void sum_run(const Arguments& arguments, Range run, int first_output,
                                                 int first_token, Sums& sums) {
    const Matrix& matrix = arguments.layer.weight;
    const int first_block = run.begin / kBlockInputs;
    typename Codes::Source source(matrix, first_output, first_block);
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

    Codes codes[Sums::kDepth] = {};
    Inputs inputs[kInputDepth];
    const auto load_codes = [&](int block) {
      codes[block % Sums::kDepth].load(source, block, matrix.scales, input + block * kBlockInputs, block < left);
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
    pdl_wait();
#pragma unroll
    for (int block = 0; block < kInputDepth; ++block) load_inputs(block);
#pragma unroll 1
    for (; left > 0; left -= Sums::kDepth) {
#pragma unroll
      for (int block = 0; block < Sums::kDepth; ++block) {
        add(sums, codes[block].in_pieces(), inputs[block % kInputDepth]);
        load_codes(block + Sums::kDepth);
        load_inputs(block + kInputDepth);
      }
      source.advance(Sums::kDepth);
      input += Sums::kDepth * kBlockInputs;
      place += Sums::kDepth * kBlockInputs;
#pragma unroll
      for (const T*& token : tokens) token += Sums::kDepth * kBlockInputs;
    }
  }

  static __device__ __forceinline__ void sum_leaf(const Arguments& arguments, int output, int token, Sums& sums) {
    [[maybe_unused]] const LeafFactors factors =
        kScalesLeaf ? LeafFactors(arguments.layer.weight, output) : LeafFactors();
#pragma unroll 1
    for (int index = 0; index < 2; ++index) {
      const Range run = arguments.order.leaves[warp_index()].runs[index];
      if (index == 0 || run.size() > 0) sum_run(arguments, run, output, token, sums);
    }
    if constexpr (kScalesLeaf) factors.apply(sums.sums[0]);
  }
};

}  // namespace shardwise::cuda::skinny
