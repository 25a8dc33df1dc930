// The skinny kernel for quantised weights, which it expands in registers. A lane loads its slots of each tile.

#include "cuda/kernels/codes.cuh"
#include "cuda/kernels/skinny.cuh"

namespace shardwise::cuda {
namespace {

using namespace skinny;

/// A leaf as a list of the blocks that it touches. Its two runs share none.
class Blocks {
 public:
  __device__ explicit Blocks(const Leaf& leaf)
      : leaf_(leaf), first_(touched(leaf.runs[0])), second_(touched(leaf.runs[1])) {}

  static __device__ Range touched(Range run) {
    const int first = run.begin / kBlockInputs;
    return {first, run.size() > 0 ? ceil_div(run.end, kBlockInputs) : first};
  }

  __device__ int count() const { return first_.size() + second_.size(); }
  __device__ int at(int index) const {
    return index + (index < first_.size() ? first_.begin : second_.begin - first_.size());
  }
  __device__ Range run_at(int index) const {
    return index < first_.size() ? leaf_.runs[0] : index < count() ? leaf_.runs[1] : Range{};
  }

 private:
  Leaf leaf_;
  Range first_;
  Range second_;
};

/// A lane's share of a tile: 8 inputs in each half of the block, for two rows.
template <int kBits>
struct LaneCodes {
  static constexpr BlockFormat kFormat = kFormatOf<kBits>;

  uint4 slots[kBits / 4];
  Pack<ScalePair, kBits == 4 ? 2 : 1> scales;

  __device__ void load(const std::byte* tile, bool present) {
    const int g = lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i)
      slots[i] = load_streaming(tile + sizeof(uint4) * (i * kWarp + slot_of(g, lane_index() % 4)), present);
    const std::byte* from = tile + kFormat.tile_scales() + sizeof(scales) * g;
    scales = {};
    if constexpr (kBits == 4) {
      asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.u32 {%0,%1}, [%2];}"
                   : "+r"(scales.at[0].bits), "+r"(scales.at[1].bits)
                   : "l"(from), "r"(static_cast<int>(present)));
    } else {
      asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u32 %0, [%1];}"
                   : "+r"(scales.at[0].bits)
                   : "l"(from), "r"(static_cast<int>(present)));
    }
  }

  /// The word that holds one of the 8 inputs.
  __device__ uint32_t word(int half, int row, int input) const {
    const auto slot = bits_as<Pack<uint32_t, 4>>(slots[kBits == 8 ? half : 0]);
    return slot.at[2 * (kBits == 8 ? input / 4 : half) + row];
  }

  __device__ ScalePair scale(int half) const { return scales.at[kBits == 4 ? half : 0]; }

  template <class T>
  __device__ uint4 expanded(int half, int row) const {
    Pack<uint32_t, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs.at[i] = expand_pair<kBits>(word(half, row, 2 * i) >> i * kBits % 16, scale(half).template doubled<T>(row));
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
  static constexpr int kTiles = Sums::kBand / kTileBlocks;
  static constexpr int kInputDepth = Sums::kTokens <= 16 && !Sums::kIsPlain ? 2 : 1;
  static constexpr int kPieceWidth = sizeof(uint4) / sizeof(T);
  static constexpr int kPiecesInHalf = 8 / kPieceWidth;
  static constexpr int kTileBytes = kFormatOf<kBits>.tile_bytes();

  using Inputs = uint4[2 * kPiecesInHalf][Sums::kInputs];

  static __device__ __forceinline__ void add(Sums& sums, const LaneCodes<kBits> (&codes)[kTiles], Inputs& inputs) {
#pragma unroll
    for (int piece = 0; piece < 2 * kPiecesInHalf; ++piece) {
      std::conditional_t<Sums::kIsPlain, Pack<float, kPieceWidth>, uint4> weights[2 * kTiles];
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        if constexpr (Sums::kIsPlain) {
          weights[i] = codes[i / 2].template floats<kPieceWidth>(piece / kPiecesInHalf, i % 2,
                                                                 piece % kPiecesInHalf * kPieceWidth);
        } else {
          weights[i] = codes[i / 2].template expanded<T>(piece, i % 2);
        }
      }
      arrange<Sums>(weights);
      arrange<Sums>(inputs[piece]);
      sums.add(weights, inputs[piece]);
    }
  }

  static __device__ __forceinline__ void sum_leaf(const Arguments& arguments, int first_output, int first_token,
                                                  Sums& sums) {
    const Matrix& matrix = arguments.layer.weight;
    const Rows& in = arguments.in;
    const Blocks blocks(arguments.order.leaves[warp_index()]);
    const std::byte* tiles[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const int row = min(first_output + i * kTileBlocks, matrix.outputs - kTileBlocks);
      tiles[i] = matrix.data + ptrdiff_t{row / kTileBlocks} * ceil_div(matrix.inputs, kBlockInputs) * kTileBytes;
    }

    LaneCodes<kBits> codes[Sums::kDepth][kTiles];
    Inputs inputs[kInputDepth];
    const auto load_codes = [&](int slot, int index) {
#pragma unroll
      for (int i = 0; i < kTiles; ++i)
        codes[slot][i].load(tiles[i] + blocks.at(index) * kTileBytes, index < blocks.count());
    };
    const auto load_inputs = [&](int slot, int index) {
      const int first = blocks.at(index) * kBlockInputs + lane_index() % 4 * 8;
      const Range run = blocks.run_at(index);
#pragma unroll
      for (int i = 0; i < 2 * kPiecesInHalf * Sums::kInputs; ++i) {
        const int piece = i / Sums::kInputs;
        const int half = first + piece / kPiecesInHalf * kBlockInputs / 2;
        const int token = first_token + Sums::token_of_input(i % Sums::kInputs);
        inputs[slot][piece][i % Sums::kInputs] = load_cached(
            in.row<T>(token) + half + piece % kPiecesInHalf * kPieceWidth, token < in.count && run.contains(half));
      }
    };

#pragma unroll
    for (int slot = 0; slot < Sums::kDepth; ++slot) load_codes(slot, slot);
    if (const int index = Sums::kDepth + lane_index();
        index < min(blocks.count(), arguments.prefetched / kBlockInputs)) {
#pragma unroll
      for (const std::byte* tile : tiles) prefetch(tile + blocks.at(index) * kTileBytes, kTileBytes);
    }
    wait_for_inputs();
#pragma unroll
    for (int slot = 0; slot < kInputDepth; ++slot) load_inputs(slot, slot);
    for (int first = 0; first < blocks.count(); first += Sums::kDepth) {
#pragma unroll
      for (int slot = 0; slot < Sums::kDepth; ++slot) {
        add(sums, codes[slot], inputs[slot % kInputDepth]);
        load_codes(slot, first + slot + Sums::kDepth);
        load_inputs(slot % kInputDepth, first + slot + kInputDepth);
      }
    }
  }
};

template <class T, int kBits, bool kAsTiled>
void launch_on_tensor_cores(Queue& queue, const Arguments& arguments) {
  if (arguments.in.count > 8) return launch<Quantized<TensorCoreSums<T, 32, 16, 2, kAsTiled>, kBits>>(queue, arguments);
  launch<Quantized<TensorCoreSums<T, 16, 8, 4, kAsTiled>, kBits, 3>>(queue, arguments);
}

constexpr int kExpandingWarps = 8;

/// A warp takes a tile.
template <class T, int kBits>
__global__ void expand_kernel(const std::byte* tiles, Matrix to) {
  const int block = static_cast<int>(blockIdx.y) * kExpandingWarps + warp_index();
  const int blocks = ceil_div(to.inputs, kBlockInputs);
  release_next_kernel();
  LaneCodes<kBits> codes;
  codes.load(tiles + (ptrdiff_t{blockIdx.x} * blocks + block) * LaneCodes<kBits>::kFormat.tile_bytes(), block < blocks);
  wait_for_inputs();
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

void quantized_linear(Queue& queue, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order) {
  const Arguments arguments{in, layer, order, out, 0};
  with_bits(layer.weight, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    if (!has_tensor_cores(queue, in.dtype)) {
      return with_type(in.dtype, [&]<class T>(T) {
        if (in.count == 1) return launch<Quantized<PlainSums<T, 16, 1, 4>, kBits>>(queue, arguments);
        launch<Quantized<PlainSums<T, 16, 4, 2>, kBits>>(queue, arguments);
      });
    }
    with_16_bit_type(in.dtype, [&]<class T>(T) {
      if (keeps_order && queue.has_warpgroups()) return launch_on_tensor_cores<T, kBits, true>(queue, arguments);
      launch_on_tensor_cores<T, kBits, false>(queue, arguments);
    });
  });
}

void expand_weights(Queue& queue, const Matrix& from, int first, const Matrix& to) {
  const dim3 grid(to.outputs / kTileBlocks, ceil_div(from.width(), kExpandingWarps));
  with_bits(from, [&](auto bits) {
    with_type(to.dtype, [&]<class T>(T) {
      queue.launch(expand_kernel<T, decltype(bits)::value>, {grid, kExpandingWarps * kWarp},
                   from.data + first * from.row_bytes(), to);
    });
  });
}

}  // namespace shardwise::cuda
