#pragma once

// Linear layers for a few rows, where the time goes into reading the weights.
//
// A block owns a band of outputs and has one warp for each leaf of the SumOrder. Warps stream their part of
// the weights straight into registers, starting before the previous kernel has finished. Leaves meet
// in shared memory, where the tree, the bias and the activation follow. One row takes the same instructions
// as a full tile, so a row's bits do not depend on the batch.
//
// Memory is idle from a kernel's last load to the next one's first, and a lone warp takes 3 ns for an instruction.
// So whatever can be worked out before the wait is.

#include "cuda/gemm/gemm.cuh"

namespace shardwise::cuda::skinny {

struct Arguments {
  Rows in;
  Linear layer;
  SumOrder order;
  Rows out;
  bool prefetches = false;  // While it waits, a block asks L2 for all of its weights.
  int following_each = 0;   // Bytes of the next product's weights that each of its last blocks asks for, as it ends.
  bool adds = false;        // To a float32 `out`, for a layer without an activation.
  const float* residual = nullptr;  // For a Reader that makes `in` from this row and this norm.
  Norm norm;
};

/// Trades halves between lanes, so that the first product of mma_32 has a slab's first 16 columns.
__device__ __forceinline__ uint4 regrouped(uint4 piece) {
  const bool early = lane_index() % 4 < 2;
  const uint32_t low = __shfl_xor_sync(kAllLanes, early ? piece.z : piece.x, 2);
  const uint32_t high = __shfl_xor_sync(kAllLanes, early ? piece.w : piece.y, 2);
  return early ? uint4{piece.x, piece.y, low, high} : uint4{low, high, piece.z, piece.w};
}

template <class Sums, class Pieces>
__device__ __forceinline__ void arrange([[maybe_unused]] Pieces& pieces) {
  if constexpr (Sums::kRegroups) {
#pragma unroll
    for (uint4& piece : pieces) piece = regrouped(piece);
  }
}

/// Sums on tensor cores. A lane holds inputs for token g of each group of 8.
///
/// Hopper rounds once for 16 columns, whatever their order, so regrouped slabs give the bits of wgmma_gemm.
template <class Element, int kBandRows, int kTokenCount, int kSlabsInFlight, bool kAsTiled = false>
struct TensorCoreSums {
  using T = Element;
  static constexpr int kBand = kBandRows;
  static constexpr int kTokens = kTokenCount;
  static constexpr int kDepth = kSlabsInFlight;
  static constexpr int kInputs = kTokens / 8;
  static constexpr bool kRegroups = kAsTiled;
  static constexpr bool kIsPlain = false;

  float sums[kBand / 16][kInputs][4] = {};

  static __device__ int token_of_input(int input) { return 8 * input + lane_index() / 4; }

  __device__ void add(const uint4 (&weights)[kBand / 8], const uint4 (&inputs)[kInputs]) {
#pragma unroll
    for (int tile = 0; tile < kBand / 16; ++tile) {
#pragma unroll
      for (int group = 0; group < kInputs; ++group) {
        mma_32<T>(sums[tile][group], weights[2 * tile], weights[2 * tile + 1], inputs[group]);
      }
    }
  }

  template <int kStride>
  __device__ void store(float (&to)[kTokens][kStride]) const {
#pragma unroll
    for (int tile = 0; tile < kBand / 16; ++tile) {
#pragma unroll
      for (int i = 0; i < 4 * kInputs; ++i) {
        to[i / 4 * 8 + lane_index() % 4 * 2 + i % 2][16 * tile + i / 2 % 2 * 8 + lane_index() / 4] =
            sums[tile][i / 4][i % 4];
      }
    }
  }
};

/// Sums in float32 multiply-adds, for float32 models and older cards. A lane holds inputs for every token.
template <class Element, int kBandRows, int kTokenCount, int kSlabsInFlight>
struct PlainSums {
  using T = Element;
  static constexpr int kBand = kBandRows;
  static constexpr int kRows = kBand / 8;
  static constexpr int kTokens = kTokenCount;
  static constexpr int kDepth = kSlabsInFlight;
  static constexpr int kInputs = kTokens;
  static constexpr bool kRegroups = false;
  static constexpr bool kIsPlain = true;
  static constexpr int kCount = sizeof(uint4) / sizeof(T);

  float sums[kRows][kTokens] = {};

  static __device__ int token_of_input(int input) { return input; }

  /// A Piece is kCount weights, as they are stored or as floats.
  template <class Piece>
  __device__ void add(const Piece (&weights)[kRows], const uint4 (&inputs)[kInputs]) {
    using Weight = std::conditional_t<std::is_same_v<Piece, uint4>, T, float>;
#pragma unroll
    for (int pair = 0; pair < kRows * kTokens; ++pair) {
      const auto weight = bits_as<Pack<Weight, kCount>>(weights[pair % kRows]);
      const auto input = bits_as<Pack<T, kCount>>(inputs[pair / kRows]);
      float& sum = sums[pair % kRows][pair / kRows];
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        sum = fmaf(static_cast<float>(weight.at[i]), static_cast<float>(input.at[i]), sum);
    }
  }

  template <int kStride>
  __device__ void store(float (&to)[kTokens][kStride]) const {
#pragma unroll
    for (int pair = 0; pair < kRows * kTokens; ++pair) {
      const float sum = reduce_lanes<1, 2>(sums[pair % kRows][pair / kRows], Sum{});
      if (lane_index() % 4 == 0) to[pair / kRows][pair % kRows * 8 + lane_index() / 4] = sum;
    }
  }
};

/// Where a block's leaves meet. It also says where the results go, which would otherwise take registers from the loads.
template <class Sums>
struct Meeting {
  static constexpr int kBand = Sums::kBand;
  static_assert(kBand <= kWarp);

  alignas(16) std::byte* corner;
  int tokens;
  int columns;
  float sums[kLeaves][Sums::kTokens][kBand + 4];
  float biases[kBand];

  /// Joins the leaves of result `index` of the block, if it has one, and stores it `rows_down` below its token's row.
  __device__ __forceinline__ void finish(const Arguments& arguments, Range leaves, int index, int rows_down) const {
    const int token = index / kBand;
    if (token >= tokens || index % kBand >= columns) return;
    const auto total = [&](int row) {
      float term[kLeaves];
#pragma unroll
      for (int i = 0; i < kLeaves; ++i) term[i] = i < leaves.size() ? sums[leaves.begin + i][token][row] : 0;
      return tree_sum(term) + biases[row];
    };
    const ptrdiff_t offset = (rows_down + token) * arguments.out.stride + index % kBand;
    if (arguments.adds) {  // Each gets one term, so the order is fixed. Unlike a load, this is not waited for.
      atomicAdd(settled(reinterpret_cast<float*>(corner)) + offset, total(index % kBand));
    } else {
      store_result<typename Sums::T>(arguments.layer, index % kBand, total, corner, arguments.out.dtype, offset);
    }
  }
};

/// Asks L2 for a multiple of 16 bytes. For sm_90 and later.
__device__ __forceinline__ void prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

inline constexpr int kPrefetchingBlocks = 128;

/// Memory would be idle during the all-reduce that follows a block's last product. More than this gains nothing.
inline int following_each(Rows in, const Linear& layer, Rows out) {
  if (layer.has_experts() || out.dtype == in.dtype) return 0;
  constexpr size_t kFollowingBytes = 4 << 20;
  constexpr size_t kLineBytes = 128;
  return static_cast<int>(min_of(kFollowingBytes, layer.following_bytes) / kPrefetchingBlocks / kLineBytes *
                          kLineBytes);
}

/// Asks L2 for the start of the weights that are read next.
__device__ __forceinline__ void prefetch_following([[maybe_unused]] const Arguments& arguments) {
#if __CUDA_ARCH__ >= 900
  const unsigned place = gridDim.y - 1 - blockIdx.y;
  if (arguments.following_each == 0 || place >= kPrefetchingBlocks || blockIdx.x != 0 || thread_index() != 0) return;
  prefetch_bulk(arguments.layer.following + place * arguments.following_each, arguments.following_each);
#endif
}

/// A Reader has the Sums, a function that adds a warp's leaf to them, and the blocks that a multiprocessor should hold.
template <class Reader, class Sums = typename Reader::Sums>
__global__ void __launch_bounds__(kLeaves* kWarp, Reader::kBlocks) small_m_kernel(const Arguments arguments) {
  using T = typename Sums::T;
  constexpr int kBand = Sums::kBand;
  __shared__ Meeting<Sums> meeting;
  begin_product(arguments.layer);

  const Linear& layer = arguments.layer;
  const int first_output = static_cast<int>(blockIdx.z * gridDim.y + blockIdx.y) * kBand;
  const TokenTile tile(layer, arguments.in.count, static_cast<int>(blockIdx.x), Sums::kTokens, true);
  if (first_output >= layer.outputs() || tile.count <= 0) return;
  const int outputs = min(kBand, layer.outputs() - first_output);
  T bias(0.0F);
  if (layer.bias != nullptr && thread_index() < outputs) {
    bias = reinterpret_cast<const T*>(layer.bias)[tile.weights + first_output + thread_index()];
  }
  if (thread_index() == 0) {
    const int column = result_column(layer, first_output, 0);
    meeting.corner = arguments.out.at(tile.first, column);
    meeting.tokens = tile.count;
    meeting.columns = min(layer.gated ? kBand / 2 : kBand, arguments.out.width - column);
  }

  Sums sums;
  Reader::sum_leaf(arguments, tile.weights + first_output, tile.first, sums);
  prefetch_following(arguments);
  sums.store(meeting.sums[warp_index()]);
  if (thread_index() < kBand) meeting.biases[thread_index()] = static_cast<float>(bias);
  __syncthreads();

  constexpr int kResults = Sums::kTokens * kBand;
  if (arguments.order.parts[0].size() == kLeaves) {  // The usual case, in which the compiler knows every bound.
#pragma unroll
    for (int first = 0; first < kResults; first += kLeaves * kWarp)
      meeting.finish(arguments, {0, kLeaves}, first + thread_index(), 0);
    return;
  }
  for (int part = 0; part < arguments.order.part_count; ++part) {
#pragma unroll 1
    for (int index = thread_index(); index < meeting.tokens * kBand; index += block_threads())
      meeting.finish(arguments, arguments.order.parts[part], index, part * arguments.in.count);
  }
}

template <class Reader, class Sums = typename Reader::Sums>
void launch(Stream& stream, const Arguments& arguments) {
  const int bands = ceil_div(arguments.layer.outputs(), Sums::kBand);
  const int layers = ceil_div(bands, kMaxGridY);
  // Blocks with the same weights are neighbours, and find them in L2.
  const dim3 grid(count_token_tiles(arguments.in.count, arguments.layer, Sums::kTokens), ceil_div(bands, layers),
                  layers);
  stream.launch(small_m_kernel<Reader>, {grid, arguments.order.leaf_count * kWarp}, arguments);
}

}  // namespace shardwise::cuda::skinny
