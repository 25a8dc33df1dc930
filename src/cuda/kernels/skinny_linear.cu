// Linear layers for a few rows, where the time goes into reading the weights.
//
// A block owns a band of outputs and has one warp for each leaf of the SumOrder. Warps stream their part of
// the row-major weights straight into registers, starting before the previous kernel has finished. Leaves meet
// in shared memory, where the tree, the bias and the activation follow. One row takes the same instructions
// as a full tile, so a row's bits do not depend on the batch.

#include "cuda/kernels/linear.cuh"

namespace shardwise::cuda {
namespace {

struct Arguments {
  Rows in;
  Linear layer;
  SumOrder order;
  Rows out;
  bool prefetches;  // While it waits, a block asks L2 for all of its weights.
};

/// Trades halves between lanes, so that the first product of mma_32 has a slab's first 16 columns.
__device__ __forceinline__ uint4 regrouped(uint4 piece) {
  const bool early = lane_index() % 4 < 2;
  const uint32_t low = __shfl_xor_sync(kAllLanes, early ? piece.z : piece.x, 2);
  const uint32_t high = __shfl_xor_sync(kAllLanes, early ? piece.w : piece.y, 2);
  return early ? uint4{piece.x, piece.y, low, high} : uint4{low, high, piece.z, piece.w};
}

/// Sums on tensor cores. A lane holds inputs for token g of each group of 8.
///
/// Hopper rounds once for 16 columns, whatever their order, so regrouped slabs give the bits of tiled_linear.
template <class Element, int kBandRows, int kTokenCount, int kSlabsInFlight, bool kAsTiled = false>
struct TensorCoreSums {
  using T = Element;
  static constexpr int kBand = kBandRows;
  static constexpr int kTokens = kTokenCount;
  static constexpr int kDepth = kSlabsInFlight;
  static constexpr int kInputs = kTokens / 8;
  static constexpr bool kRegroups = kAsTiled;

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
  static constexpr int kCount = sizeof(uint4) / sizeof(T);

  float sums[kRows][kTokens] = {};

  static __device__ int token_of_input(int input) { return input; }

  __device__ void add(const uint4 (&weights)[kRows], const uint4 (&inputs)[kInputs]) {
#pragma unroll
    for (int pair = 0; pair < kRows * kTokens; ++pair) {
      const auto weight = bits_as<Pack<T, kCount>>(weights[pair % kRows]);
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

/// Asks L2 for a row's part of a leaf.
template <class T>
__device__ void prefetch_row([[maybe_unused]] const T* row, [[maybe_unused]] const Leaf& leaf) {
#if __CUDA_ARCH__ >= 900
#pragma unroll
  for (const Range& run : leaf.runs) {
    const int bytes = run.size() * static_cast<int>(sizeof(T));
    if (bytes > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row + run.begin), "r"(bytes));
  }
#endif
}

template <class Sums>
__device__ __forceinline__ void sum_leaf(const Arguments& arguments, int first_output, int first_token, Sums& sums) {
  using T = typename Sums::T;
  constexpr int kRows = Sums::kBand / 8;
  const Matrix& matrix = arguments.layer.weight;
  const Rows& in = arguments.in;
  const Leaf leaf = arguments.order.leaves[warp_index()];
  const Slabs<T> slabs(leaf);
  const auto weight_row = [&](int row) {
    return reinterpret_cast<const T*>(matrix.data) +
           ptrdiff_t{min(first_output + row, matrix.outputs - 1)} * matrix.inputs;
  };
  const T* rows[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) rows[i] = weight_row(8 * i + lane_index() / 4);
  const T* tokens[Sums::kInputs];
#pragma unroll
  for (int i = 0; i < Sums::kInputs; ++i) tokens[i] = in.row<T>(first_token + Sums::token_of_input(i));

  uint4 weights[Sums::kDepth][kRows];
  uint4 inputs[Sums::kDepth][Sums::kInputs];
  const auto load_weights = [&](int slot, int slab) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      weights[slot][i] = load_streaming(rows[i] + slabs.column(slab), slabs.present(slab));
  };
  const auto load_inputs = [&](int slot, int slab) {
#pragma unroll
    for (int i = 0; i < Sums::kInputs; ++i) {
      inputs[slot][i] = load_cached(tokens[i] + slabs.column(slab),
                                    first_token + Sums::token_of_input(i) < in.count && slabs.present(slab));
    }
  };
  const auto arrange = []([[maybe_unused]] auto& pieces) {
    if constexpr (Sums::kRegroups) {
#pragma unroll
      for (uint4& piece : pieces) piece = regrouped(piece);
    }
  };
  const auto add_slabs = [&](int first, bool weights_are_arranged) {
#pragma unroll
    for (int slot = 0; slot < Sums::kDepth; ++slot) {
      if (!weights_are_arranged) arrange(weights[slot]);
      arrange(inputs[slot]);
      sums.add(weights[slot], inputs[slot]);
      load_weights(slot, first + slot + Sums::kDepth);
      load_inputs(slot, first + slot + Sums::kDepth);
    }
  };

#pragma unroll
  for (int slot = 0; slot < Sums::kDepth; ++slot) load_weights(slot, slot);
  if (arguments.prefetches && slabs.count() > Sums::kDepth && lane_index() < Sums::kBand)
    prefetch_row(weight_row(lane_index()), leaf);
  wait_for_inputs();
#pragma unroll
  for (int slot = 0; slot < Sums::kDepth; ++slot) load_inputs(slot, slot);

  int slab = 0;
  if (Sums::kRegroups &&
      arguments.prefetches) {  // Where latency counts, this is done while the inputs are on their way.
#pragma unroll
    for (auto& pieces : weights) arrange(pieces);
    add_slabs(0, true);
    slab = Sums::kDepth;
  }
  for (; slab < slabs.count(); slab += Sums::kDepth) add_slabs(slab, false);
}

// Regrouping must not cost the usual form its third block. Zero lets the compiler choose.
template <class Sums>
__global__ void __launch_bounds__(kLeaves* kWarp, Sums::kRegroups&& Sums::kBand* Sums::kDepth == 64 ? 3 : 0)
    skinny_kernel(const Arguments arguments) {
  using T = typename Sums::T;
  constexpr int kBand = Sums::kBand;
  __shared__ float leaf_sums[kLeaves][Sums::kTokens][kBand + 4];
  __shared__ float biases[kBand];
  static_assert(kBand <= kWarp);
  release_next_kernel();

  const Linear& layer = arguments.layer;
  const int first_output = static_cast<int>(blockIdx.z * gridDim.y + blockIdx.y) * kBand;
  const int first_token = static_cast<int>(blockIdx.x) * Sums::kTokens;
  if (first_output >= layer.weight.outputs) return;
  const int outputs = min(kBand, layer.weight.outputs - first_output);
  const int tokens = min(Sums::kTokens, arguments.in.count - first_token);
  T bias(0.0F);
  if (layer.bias != nullptr && thread_index() < outputs) {
    bias = reinterpret_cast<const T*>(layer.bias)[first_output + thread_index()];
  }

  Sums sums;
  sum_leaf(arguments, first_output, first_token, sums);
  sums.store(leaf_sums[warp_index()]);
  if (thread_index() < kBand) biases[thread_index()] = static_cast<float>(bias);
  __syncthreads();

  for (int part = 0; part < arguments.order.part_count; ++part) {
    const Range leaves = arguments.order.parts[part];
    for (int index = thread_index(); index < tokens * kBand; index += block_threads()) {
      const int token = index / kBand;
      if (layer.gated && index % kBand >= kBand / 2) continue;
      const auto total = [&](int row) {
        float term[kLeaves];
#pragma unroll
        for (int i = 0; i < kLeaves; ++i) term[i] = i < leaves.size() ? leaf_sums[leaves.begin + i][token][row] : 0;
        return tree_sum(term) + biases[row];
      };
      write_result<T>(layer, first_output, index % kBand, total,
                      arguments.out.rows(part * arguments.in.count + first_token + token, 1));
    }
  }
}

template <class Sums>
void launch(Queue& queue, const Arguments& arguments) {
  constexpr int kMaxGridY = 65535;
  const int bands = ceil_div(arguments.layer.weight.outputs, Sums::kBand);
  const int layers = ceil_div(bands, kMaxGridY);
  // Blocks with the same weights are neighbours, and find them in L2.
  const dim3 grid(ceil_div(arguments.in.count, Sums::kTokens), ceil_div(bands, layers), layers);
  queue.launch(skinny_kernel<Sums>, {grid, arguments.order.leaf_count * kWarp}, arguments);
}

// More rows take a wider band, so that each load of the inputs serves more weights. More depth pays only where warps
// are few, because its registers leave no room for the next kernel's blocks.
template <class T, bool kAsTiled>
void launch_on_tensor_cores(Queue& queue, const Arguments& arguments) {
  constexpr int kFewWarps = 4;  // For each multiprocessor.
  const int warps = arguments.layer.weight.outputs / 16 * arguments.order.leaf_count;
  const bool deep =
      warps <= kFewWarps * queue.multiprocessors() && arguments.in.width > 128 * arguments.order.leaf_count;
  if (arguments.in.count > 8) return launch<TensorCoreSums<T, 32, 16, 4, kAsTiled>>(queue, arguments);
  if (deep) return launch<TensorCoreSums<T, 16, 8, 8, kAsTiled>>(queue, arguments);
  launch<TensorCoreSums<T, 16, 8, 4, kAsTiled>>(queue, arguments);
}

}  // namespace

void skinny_linear(Queue& queue, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order) {
  // Prefetching takes 15% off a step of OPT-125m, whose products wait on latency, and adds 5% to larger models'.
  constexpr size_t kPrefetchedBytes = 6 << 20;
  const Matrix& matrix = layer.weight;
  const Arguments arguments{in, layer, order, out,
                            size_of(matrix.dtype) * matrix.outputs * matrix.inputs <= kPrefetchedBytes};
  if (!has_tensor_cores(queue, in.dtype)) {
    with_type(in.dtype, [&]<class T>(T) {
      if (in.count == 1) return launch<PlainSums<T, 16, 1, 4>>(queue, arguments);
      if (in.count <= kPlainSkinnyRows) return launch<PlainSums<T, 16, 4, 2>>(queue, arguments);
      launch<PlainSums<T, 32, 16, 1>>(queue, arguments);
    });
    return;
  }
  with_16_bit_type(in.dtype, [&]<class T>(T) {
    if (keeps_order && queue.has_warpgroups()) return launch_on_tensor_cores<T, true>(queue, arguments);
    if (in.count <= 16) return launch_on_tensor_cores<T, false>(queue, arguments);
    launch<TensorCoreSums<T, 32, 32, 2>>(queue, arguments);
  });
}

}  // namespace shardwise::cuda
