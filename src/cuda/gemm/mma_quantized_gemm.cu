// Quantised weights times tens of rows, for cards from sm_80 without Hopper's warpgroups.
//
// A block owns a tile of outputs and tokens, and copies its blocks of codes and their inputs into a ring. A warp
// expands 32 outputs in registers, for all of the tokens. One kernel takes every format. Where tiles are too few to
// occupy the GPU, blocks share the inputs out, and linear_epilogue joins their sums.

#include "cuda/gemm/lane_codes.cuh"
#include "cuda/gemm/tile_sums.cuh"

namespace shardwise::cuda {
namespace {

template <class Element, int kTokenCount>
struct CodesTile {
  using T = Element;
  static constexpr int kTokens = kTokenCount;
  static constexpr int kOutputs = 128;
  static constexpr int kSummers = 4 * kWarp;
  static constexpr int kBlocks = 3;  // For a multiprocessor.
  static constexpr int kSumStride = kOutputs + 4;

  /// The codes follow it.
  struct Slot {
    uint4 inputs[kTokens][8];  // See place_of_piece.
    uint32_t entries[kOutputs / kTileBlocks][2][kTileBlocks];
  };

  struct End {
    float sums[kTokens][kSumStride];
    float biases[kOutputs];
  };

  static constexpr int kSlots = 3;
  static SHARDWISE_SHARED int slot_bytes(int tile_bytes) {
    return int{sizeof(Slot)} + kOutputs / kTileBlocks * tile_bytes;
  }
};

struct CodesArguments {
  Rows in;
  Linear layer;
  Rows out;  // One below the other, for each share of the inputs.
};

/// Neither ldmatrix nor a quad's loads of whole pieces then meet a bank conflict.
__device__ __forceinline__ int place_of_piece(int token, int piece) { return piece ^ (token % 2 * 4 + token % 8 / 2); }

/// A thread's share of copying one block after another. A warp brings its own two tiles, or the matrix's last in place
/// of one beyond it.
template <class Tile, WeightFormat kOwn>
class Copier {
  static constexpr int kTileBytes = kBlocksOf<kOwn>.tile_bytes();
  static constexpr int kAtOnce = Tile::kSummers / 8;  // Tokens.
  using Slot = typename Tile::Slot;
  using T = typename Tile::T;

 public:
  __device__ __forceinline__ Copier(const CodesArguments& arguments, Corner corner, int block) {
    const Matrix& matrix = arguments.layer.weight;
    const int row = min(corner.tokens.weights + corner.output + tile() * kTileBlocks, matrix.outputs - kTileBlocks);
    codes_ = settled(matrix.data + sizeof(uint4) * lane() +
                     (ptrdiff_t{row / kTileBlocks} * ceil_div(matrix.inputs, kBlockInputs) + block) * kTileBytes);
    entries_ = matrix.scales.data + matrix.scales.place(row, 0) + lane() % 4 * 4;
#pragma unroll
    for (int i = 0; i < Tile::kTokens / kAtOnce; ++i) {  // The last stands in for absent ones.
      const int own = corner.tokens.first + min(i * kAtOnce + token(), corner.tokens.count - 1);
      inputs_[i] = settled(arguments.in.row<T>(own) + 8 * piece());
    }
  }

  __device__ __forceinline__ void start(const Matrix& matrix, int block, std::byte* to) {
    auto& slot = *reinterpret_cast<Slot*>(to);
#pragma unroll
    for (int first = 0; first < kTileBytes; first += 16 * sizeof(uint4)) {
      const int at = first + lane() * int{sizeof(uint4)};
      if (at < kTileBytes) copy_async(to + sizeof(slot) + tile() * kTileBytes + at, codes_ + first, true);
    }
    codes_ += kTileBytes;
    const int input = block * kBlockInputs;
    if (lane() < 4 * TileCodes<kOwn>::kEntries) {
      copy_async(&slot.entries[tile()][lane() / 4][lane() % 4 * 4],
                 entries_ + kTileBlocks * matrix.scales.group_of(input + lane() / 4 * kLeastGroup), true);
    }
#pragma unroll
    for (int i = 0; i < Tile::kTokens / kAtOnce; ++i) {
      copy_async(&slot.inputs[i * kAtOnce + token()][place_of_piece(token(), piece())], inputs_[i] + input,
                 8 * piece() < matrix.inputs - input);
    }
  }

 private:
  static __device__ int tile() { return thread_index() / 16; }
  static __device__ int lane() { return thread_index() % 16; }
  static __device__ int token() { return thread_index() / 8; }
  static __device__ int piece() { return thread_index() % 8; }

  const std::byte* codes_;
  const float* entries_;
  const T* inputs_[Tile::kTokens / kAtOnce];
};

template <class Tile, WeightFormat kOwn>
__device__ __forceinline__ void add_block(const std::byte* from, float (&sums)[2][Tile::kTokens / 8][4]) {
  using T = typename Tile::T;
  const auto& slot = *reinterpret_cast<const typename Tile::Slot*>(from);
  TileCodes<kOwn> codes[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int tile = 2 * warp_index() + i;
    codes[i].read(from + sizeof(slot) + tile * kBlocksOf<kOwn>.tile_bytes(), slot.entries[tile]);
  }
  constexpr bool kTakesPieces = kBlocksOf<kOwn>.bits == 8;
  const int token = kTakesPieces ? lane_index() / 4 : lane_index() % 8;
  const int piece = kTakesPieces ? lane_index() % 4 : lane_index() / 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint4 weights[2][2];
#pragma unroll
    for (int i = 0; i < 2; ++i) codes[i].template expand_scaled<T>(half, weights[i], [](int) { return true; });
#pragma unroll
    for (int eight = 0; eight < Tile::kTokens / 8; ++eight) {
      const uint4* own = &slot.inputs[8 * eight + token][place_of_piece(token, 4 * half + piece)];
      const uint4 inputs = kTakesPieces ? *own : load_matrices<false>(own);
#pragma unroll
      for (int i = 0; i < 2; ++i) mma_32<T>(sums[i][eight], weights[i][0], weights[i][1], inputs);
    }
  }
}

template <class Tile, WeightFormat kOwn>
__device__ __forceinline__ void sum_share(const CodesArguments& arguments, Corner corner, std::byte* ring,
                                          float (&sums)[2][Tile::kTokens / 8][4]) {
  const Matrix& matrix = arguments.layer.weight;
  const int all = ceil_div(matrix.inputs, kBlockInputs);
  const Range blocks{static_cast<int>(all * blockIdx.z / gridDim.z),
                     static_cast<int>(all * (blockIdx.z + 1) / gridDim.z)};
  const int slot_bytes = Tile::slot_bytes(kBlocksOf<kOwn>.tile_bytes());
  Copier<Tile, kOwn> copier(arguments, corner, blocks.begin);
  int filling = 0;  // In bytes. The slot after it is the next to be read.
#pragma unroll 1
  for (int block = blocks.begin + 1 - Tile::kSlots; block < blocks.end; ++block) {
    wait_for_older_copies<Tile::kSlots - 2>();
    __syncthreads();
    if (const int ahead = block + Tile::kSlots - 1; ahead < blocks.end) copier.start(matrix, ahead, ring + filling);
    commit_copies();
    filling = filling < (Tile::kSlots - 1) * slot_bytes ? filling + slot_bytes : 0;
    if (block >= blocks.begin) add_block<Tile, kOwn>(ring + filling, sums);
  }
}

/// Grid x is the tile of tokens, so that blocks with the same weights are neighbours, and z the share of the inputs.
template <class Tile>
__global__ void __launch_bounds__(Tile::kSummers, Tile::kBlocks) codes_kernel(const CodesArguments arguments) {
  extern __shared__ uint4 shared_memory[];
  const Linear& layer = arguments.layer;
  pdl_wait();
  pdl_launch_dependents();
  const Corner corner{TokenTile(layer, arguments.in.count, static_cast<int>(blockIdx.x), Tile::kTokens),
                      static_cast<int>(blockIdx.y) * Tile::kOutputs};
  if (corner.tokens.count <= 0) return;

  float sums[2][Tile::kTokens / 8][4] = {};
  with_quantized_format(layer.weight.format, [&]<WeightFormat kOwn>() {
    sum_share<Tile, kOwn>(arguments, corner, reinterpret_cast<std::byte*>(shared_memory), sums);
  });
  const auto bias = load_bias<Tile>(layer, corner);
  __syncthreads();

  auto& end = *reinterpret_cast<typename Tile::End*>(shared_memory);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int first = (2 * warp_index() + i) * kTileBlocks;
    LeafFactors(layer.weight, corner.tokens.weights + corner.output + first).apply(sums[i]);
    store_sums<Tile::kSumStride>(sums[i], &end.sums[0][first]);
  }
  end.biases[thread_index()] = static_cast<float>(bias);
  __syncthreads();
  finish_tile<Tile, 1>(layer, arguments.out.rows(static_cast<int>(blockIdx.z) * arguments.in.count, arguments.in.count),
                       corner, end.biases, [&](int token, int row) { return load_float4(&end.sums[token][row]); });
}

template <class Tile>
void launch_codes(Stream& stream, Rows in, const Linear& layer, Rows out, std::span<std::byte> scratch) {
  constexpr int kLeastBlocks = 8;  // For a share.
  dim3 grid(count_token_tiles(in.count, layer, Tile::kTokens), ceil_div(layer.outputs(), Tile::kOutputs));
  const size_t room = scratch.size() / (sizeof(float) * in.count * layer.outputs());
  const int wanted = min_of(Tile::kBlocks * stream.multiprocessors() / static_cast<int>(grid.x * grid.y),
                            layer.weight.width() / kLeastBlocks);
  const int shares = layer.has_experts() ? 1 : max_of(static_cast<int>(min_of<size_t>(wanted, room)), 1);
  grid.z = shares;

  const int tile_bytes = blocks_of(layer.weight.format).tile_bytes();
  const LaunchShape shape{grid, Tile::kSummers,
                          max_of<size_t>(Tile::kSlots * Tile::slot_bytes(tile_bytes), sizeof(typename Tile::End))};
  if (shares == 1) return stream.launch(codes_kernel<Tile>, shape, {in, layer, out});
  const Partials sums{dense_rows(scratch.data(), DType::Float32, in.count, layer.outputs()), shares};
  stream.launch(codes_kernel<Tile>, shape, {in, {.weight = layer.weight}, sums.first});
  linear_epilogue(stream, sums, layer, out);
}

}  // namespace

void mma_quantized_gemm(Stream& stream, Rows in, const Linear& layer, Rows out, std::span<std::byte> scratch) {
  with_16_bit_type(in.dtype, [&]<class T>(T) {
    with_ceiling<16, 32, 64>(rows_together(in, layer), [&](auto tokens) {
      launch_codes<CodesTile<T, decltype(tokens)::value>>(stream, in, layer, out, scratch);
    });
  });
}

}  // namespace shardwise::cuda
