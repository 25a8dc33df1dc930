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
  static constexpr int kOutputs = 256;
  static constexpr int kSummers = 8 * kWarp;
  static constexpr int kSumStride = kOutputs + 4;

  /// The codes follow it.
  struct Slot {
    uint4 inputs[kTokens][8];  // Odd tokens have their halves swapped, which avoids bank conflicts.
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

template <WeightFormat kOwn>
using TileCodes = LaneCodes<kOwn, kOwn != WeightFormat::Nvfp4>;

struct CodesArguments {
  Rows in;
  Linear layer;
  Rows out;  // One below the other, for each share of the inputs.
};

/// Starts copying a block. A warp brings its own two tiles, or the matrix's last in place of one beyond it.
template <class Tile, WeightFormat kOwn>
__device__ __forceinline__ void fill(const CodesArguments& arguments, Corner corner, int block, std::byte* to) {
  const Matrix& matrix = arguments.layer.weight;
  constexpr int kTileBytes = kBlocksOf<kOwn>.tile_bytes();
  auto& slot = *reinterpret_cast<typename Tile::Slot*>(to);
  const int tile = thread_index() / 16;
  const int lane = thread_index() % 16;
  const int row = min(corner.tokens.weights + corner.output + tile * kTileBlocks, matrix.outputs - kTileBlocks);
  const std::byte* codes =
      matrix.data + (ptrdiff_t{row / kTileBlocks} * ceil_div(matrix.inputs, kBlockInputs) + block) * kTileBytes;
#pragma unroll
  for (int first = 0; first < kTileBytes; first += 16 * sizeof(uint4)) {
    const int at = first + lane * int{sizeof(uint4)};
    if (at < kTileBytes) copy_async(to + sizeof(slot) + tile * kTileBytes + at, codes + at, true);
  }
  if (lane < 4 * TileCodes<kOwn>::kEntries) {
    const int group = matrix.scales.group_of(block * kBlockInputs + lane / 4 * kLeastGroup);
    copy_async(&slot.entries[tile][lane / 4][lane % 4 * 4],
               matrix.scales.data + matrix.scales.place(row, group) + lane % 4 * 4, true);
  }
#pragma unroll
  for (int first = 0; first < Tile::kTokens; first += Tile::kSummers / 8) {
    const int token = first + thread_index() / 8;
    const int input = block * kBlockInputs + thread_index() % 8 * 8;
    const bool present = token < corner.tokens.count && input < matrix.inputs;
    copy_async(&slot.inputs[token][thread_index() % 8 ^ token % 2 * 4],
               arguments.in.row<typename Tile::T>(corner.tokens.first + (present ? token : 0)) + (present ? input : 0),
               present);
  }
}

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
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint4 weights[2][2];
#pragma unroll
    for (int i = 0; i < 2; ++i) codes[i].expand(Expander<kOwn, T, true>(codes[i].run(half)), half, weights[i]);
#pragma unroll
    for (int eight = 0; eight < Tile::kTokens / 8; ++eight) {
      const uint4 inputs = slot.inputs[8 * eight + lane_index() / 4][4 * half ^ lane_index() % 8];
#pragma unroll
      for (int i = 0; i < 2; ++i) mma_32<T>(sums[i][eight], weights[i][0], weights[i][1], inputs);
    }
  }
}

template <class Tile, WeightFormat kOwn>
__device__ __forceinline__ void sum_share(const CodesArguments& arguments, Corner corner, std::byte* ring,
                                          float (&sums)[2][Tile::kTokens / 8][4]) {
  const int all = ceil_div(arguments.layer.weight.inputs, kBlockInputs);
  const Range blocks{static_cast<int>(all * blockIdx.z / gridDim.z),
                     static_cast<int>(all * (blockIdx.z + 1) / gridDim.z)};
  const auto slot = [&](unsigned block) {
    return ring + block % Tile::kSlots * Tile::slot_bytes(kBlocksOf<kOwn>.tile_bytes());
  };
#pragma unroll 1
  for (int block = blocks.begin + 1 - Tile::kSlots; block < blocks.end; ++block) {
    wait_for_older_copies<Tile::kSlots - 2>();
    __syncthreads();
    if (const int ahead = block + Tile::kSlots - 1; ahead < blocks.end)
      fill<Tile, kOwn>(arguments, corner, ahead, slot(ahead));
    commit_copies();
    if (block >= blocks.begin) add_block<Tile, kOwn>(slot(block), sums);
  }
}

/// Grid x is the tile of tokens, so that blocks with the same weights are neighbours, and z the share of the inputs.
template <class Tile>
__global__ void __launch_bounds__(Tile::kSummers, 2) codes_kernel(const CodesArguments arguments) {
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
                       corner, 0, end.biases, [&](int token, int row) { return load_float4(&end.sums[token][row]); });
}

template <class Tile>
void launch_codes(Stream& stream, Rows in, const Linear& layer, Rows out, std::span<std::byte> scratch) {
  constexpr int kLeastBlocks = 8;  // For a share.
  dim3 grid(count_token_tiles(in.count, layer, Tile::kTokens), ceil_div(layer.outputs(), Tile::kOutputs));
  const size_t room = scratch.size() / (sizeof(float) * in.count * layer.outputs());
  const int wanted =
      min_of(2 * stream.multiprocessors() / static_cast<int>(grid.x * grid.y), layer.weight.width() / kLeastBlocks);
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
    with_ceiling<32, 64>(rows_together(in, layer), [&](auto tokens) {
      launch_codes<CodesTile<T, decltype(tokens)::value>>(stream, in, layer, out, scratch);
    });
  });
}

}  // namespace shardwise::cuda
