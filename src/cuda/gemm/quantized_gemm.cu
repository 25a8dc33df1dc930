// The small-M kernel for quantised weights, which it expands in registers. A lane loads its slots of each tile.

#include "cuda/gemm/small_m.cuh"
#include "cuda/kernels/codes.cuh"

namespace shardwise::cuda {
namespace {

using namespace skinny;

/// A lane's share of a tile: 8 inputs in each half of the block, for two rows.
template <int kBits>
struct LaneCodes {
  static constexpr BlockFormat kFormat = kFormatOf<kBits>;

  uint4 slots[kBits / 4] = {};
  ScalePair scales[kBits == 4 ? 2 : 1] = {};

  /// Where this lane's share of a tile lies.
  struct Source {
    const std::byte* slots;
    const std::byte* scales;

    __device__ explicit Source(const std::byte* tile)
        : slots(tile + sizeof(uint4) * slot_of(lane_index() / 4, lane_index() % 4)),
          scales(tile + kFormat.tile_scales() + sizeof(LaneCodes::scales) * (lane_index() / 4)) {}

    __device__ void advance(int tiles) {
      slots += tiles * kFormat.tile_bytes();
      scales += tiles * kFormat.tile_bytes();
    }
  };

  /// Keeps what it has if the tile is not `present`.
  __device__ void load(Source from, int tile, bool present) {
    from.advance(tile);
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i)
      slots[i] = load_streaming(from.slots + sizeof(uint4) * i * kWarp, present, slots[i]);
    if constexpr (kBits == 4) {
      asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.u32 {%0,%1}, [%2];}"
                   : "+r"(scales[0].bits), "+r"(scales[1].bits)
                   : "l"(from.scales), "r"(static_cast<int>(present)));
    } else {
      asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u32 %0, [%1];}"
                   : "+r"(scales[0].bits)
                   : "l"(from.scales), "r"(static_cast<int>(present)));
    }
  }

  /// The word that holds one of the 8 inputs.
  __device__ uint32_t word(int half, int row, int input) const {
    const auto slot = bits_as<Pack<uint32_t, 4>>(slots[kBits == 8 ? half : 0]);
    return slot.at[2 * (kBits == 8 ? input / 4 : half) + row];
  }

  __device__ ScalePair scale(int half) const { return scales[kBits == 4 ? half : 0]; }

  template <class T>
  __device__ uint4 expanded(int half, int row) const {
    Pack<uint32_t, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes = word(half, row, 2 * i);
      const auto both = scale(half).template doubled<T, kBits>(row);
      if constexpr (kBits == 4 && std::is_same_v<T, __half>) {
        pairs.at[i] = i % 2 == 0 ? expand_pair<4>(codes >> 4 * i, both) : expand_next_pair(codes >> 4 * (i - 1), both);
      } else {
        pairs.at[i] = expand_pair<kBits>(codes >> i * kBits % 16, both);
      }
    }
    return bits_as<uint4>(pairs);
  }

  template <int kCount>
  __device__ Pack<float, kCount> floats(int half, int row, int first) const {
    Pack<float, kCount> values;
#pragma unroll
    for (int i = first; i < first + kCount; ++i)
      values.at[i - first] = code_in<kBits>(word(half, row, i), i % (32 / kBits)) * scale(half)[row];
    return values;
  }
};

/// Sums::kDepth counts blocks. The inputs come from the cache, and are fetched only kInputDepth blocks ahead.
template <class SumsType, int kBits, int kBlockCount = 0>
struct Quantized {
  using Sums = SumsType;
  using T = typename Sums::T;
  static constexpr int kBlocks = kBlockCount;
  static_assert(Sums::kBand == kTileBlocks);
  static constexpr int kInputDepth = Sums::kIsPlain ? 1 : 2;
  static constexpr int kPieceWidth = sizeof(uint4) / sizeof(T);
  static constexpr int kPiecesInHalf = 8 / kPieceWidth;
  static constexpr int kTileBytes = kFormatOf<kBits>.tile_bytes();

  using Inputs = uint4[2 * kPiecesInHalf][Sums::kInputs];

  static __device__ __forceinline__ void add(Sums& sums, const LaneCodes<kBits>& codes, Inputs& inputs) {
#pragma unroll
    for (int piece = 0; piece < 2 * kPiecesInHalf; ++piece) {
      std::conditional_t<Sums::kIsPlain, Pack<float, kPieceWidth>, uint4> weights[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (Sums::kIsPlain) {
          weights[i] =
              codes.template floats<kPieceWidth>(piece / kPiecesInHalf, i, piece % kPiecesInHalf * kPieceWidth);
        } else {
          weights[i] = codes.template expanded<T>(piece, i);
        }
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
    const ptrdiff_t row_of_tiles = ptrdiff_t{ceil_div(matrix.inputs, kBlockInputs)} * kTileBytes;
    typename LaneCodes<kBits>::Source source(matrix.data + first_output / kTileBlocks * row_of_tiles +
                                             first_block * kTileBytes);
    int left = run.size() > 0 ? ceil_div(run.end, kBlockInputs) - first_block : 0;

    const int column = first_block * kBlockInputs + lane_index() % 4 * 8;
    int place = column - run.begin;
    const T* tokens[Sums::kInputs];
    unsigned sizes[Sums::kInputs];
#pragma unroll
    for (int i = 0; i < Sums::kInputs; ++i) {
      const int token = first_token + Sums::token_of_input(i);
      tokens[i] = arguments.in.row<T>(token) + column;
      sizes[i] = token < arguments.in.count ? run.size() : 0;
    }

    LaneCodes<kBits> codes[Sums::kDepth];
    Inputs inputs[kInputDepth];
    const auto load_codes = [&](int block) { codes[block % Sums::kDepth].load(source, block, block < left); };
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
        add(sums, codes[block], inputs[block % kInputDepth]);
        load_codes(block + Sums::kDepth);
        load_inputs(block + kInputDepth);
      }
      source.advance(Sums::kDepth);
      place += Sums::kDepth * kBlockInputs;
#pragma unroll
      for (const T*& token : tokens) token += Sums::kDepth * kBlockInputs;
    }
  }

  static __device__ __forceinline__ void sum_leaf(const Arguments& arguments, int output, int token, Sums& sums) {
#pragma unroll 1
    for (int index = 0; index < 2; ++index) {
      const Range run = arguments.order.leaves[warp_index()].runs[index];
      if (index == 0 || run.size() > 0) sum_run(arguments, run, output, token, sums);
    }
  }
};

// Where blocks come in several rounds, many shallow ones hide each other's start and end.
template <class T, int kBits, bool kAsTiled>
void launch_codes_on_tensor_cores(Stream& stream, const Arguments& arguments) {
  const bool one_round = count_token_tiles(1, arguments.layer, 8) * arguments.layer.outputs() / kTileBlocks <=
                         2 * stream.multiprocessors();
  if (rows_together(arguments.in, arguments.layer) > 8)
    return launch<Quantized<TensorCoreSums<T, 16, 16, 4, kAsTiled>, kBits, 2>>(stream, arguments);
  if (one_round) return launch<Quantized<TensorCoreSums<T, 16, 8, 4, kAsTiled>, kBits, 2>>(stream, arguments);
  launch<Quantized<TensorCoreSums<T, 16, 8, 2, kAsTiled>, kBits, kAsTiled ? 3 : 4>>(stream, arguments);
}

constexpr int kExpandingWarps = 8;

/// A warp takes a tile.
template <class T, int kBits>
__global__ void expand_kernel(const std::byte* tiles, Matrix to) {
  const int block = static_cast<int>(blockIdx.y) * kExpandingWarps + warp_index();
  const int blocks = ceil_div(to.inputs, kBlockInputs);
  pdl_launch_dependents();
  LaneCodes<kBits> codes;
  const std::byte* first = tiles + ptrdiff_t{blockIdx.x} * blocks * LaneCodes<kBits>::kFormat.tile_bytes();
  codes.load(typename LaneCodes<kBits>::Source(first), block, block < blocks);
  pdl_wait();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = static_cast<int>(blockIdx.x) * kTileBlocks + i / 2 * 8 + lane_index() / 4;
    const int column = block * kBlockInputs + i % 2 * kBlockInputs / 2 + lane_index() % 4 * 8;
    const Pack<float, 8> values = codes.template floats<8>(i % 2, i / 2, 0);
    Pack<T, 8> rounded;
#pragma unroll
    for (int k = 0; k < 8; ++k) rounded.at[k] = T(values.at[k]);
    if (column < to.inputs)
      *reinterpret_cast<Pack<T, 8>*>(reinterpret_cast<T*>(to.data) + ptrdiff_t{row} * to.inputs + column) = rounded;
  }
}

}  // namespace

void quantized_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order) {
  const Arguments arguments{in, layer, order, out};
  with_bits(layer.weight, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    if (!has_tensor_cores(stream, in.dtype)) {
      return with_type(in.dtype, [&]<class T>(T) {
        if (rows_together(in, layer) == 1) return launch<Quantized<PlainSums<T, 16, 1, 4>, kBits>>(stream, arguments);
        launch<Quantized<PlainSums<T, 16, 4, 2>, kBits>>(stream, arguments);
      });
    }
    with_16_bit_type(in.dtype, [&]<class T>(T) {
      if (keeps_order && stream.has_warpgroups())
        return launch_codes_on_tensor_cores<T, kBits, true>(stream, arguments);
      launch_codes_on_tensor_cores<T, kBits, false>(stream, arguments);
    });
  });
}

void expand_weights(Stream& stream, const Matrix& from, int first, const Matrix& to) {
  const dim3 grid(to.outputs / kTileBlocks, ceil_div(from.width(), kExpandingWarps));
  with_bits(from, [&](auto bits) {
    with_type(to.dtype, [&]<class T>(T) {
      stream.launch(expand_kernel<T, decltype(bits)::value>, {grid, kExpandingWarps * kWarp},
                    from.data + first * from.row_bytes(), to);
    });
  });
}

}  // namespace shardwise::cuda
