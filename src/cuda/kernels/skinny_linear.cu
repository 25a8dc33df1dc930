// Linear layers for a few rows, where the time goes into reading the weights.
//
// A block owns a band of outputs and has one warp for each leaf of the SumOrder. Warps stream their part of
// the row-major weights straight into registers, starting before the previous kernel has finished. Leaves meet
// in shared memory, where the tree, the bias and the activation follow. One row takes the same instructions
// as a full tile, so a row's bits do not depend on the batch.

#include "cuda/kernels/activation.cuh"
#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {
namespace {

struct Arguments {
  Rows in;
  Linear layer;
  SumOrder order;
  Rows out;
  bool prefetches;  // While it waits, a block asks L2 for all of its weights.
};

/// Sums on tensor cores. A lane holds inputs for token g of each group of 8.
template <class Element, int kBandRows, int kTokenCount, int kSlabsInFlight>
struct TensorCoreSums {
  using T = Element;
  static constexpr int kBand = kBandRows;
  static constexpr int kTokens = kTokenCount;
  static constexpr int kDepth = kSlabsInFlight;
  static constexpr int kInputs = kTokens / 8;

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
template <class Element, int kTokenCount>
struct PlainSums {
  using T = Element;
  static constexpr int kBand = 16;
  static constexpr int kTokens = kTokenCount;
  static constexpr int kDepth = kTokens == 1 ? 4 : 2;
  static constexpr int kInputs = kTokens;
  static constexpr int kCount = sizeof(uint4) / sizeof(T);

  float sums[2][kTokens] = {};

  static __device__ int token_of_input(int input) { return input; }

  __device__ void add(const uint4 (&weights)[2], const uint4 (&inputs)[kInputs]) {
#pragma unroll
    for (int pair = 0; pair < 2 * kTokens; ++pair) {
      const auto weight = bits_as<Pack<T, kCount>>(weights[pair % 2]);
      const auto input = bits_as<Pack<T, kCount>>(inputs[pair / 2]);
      float& sum = sums[pair % 2][pair / 2];
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        sum = fmaf(static_cast<float>(weight.at[i]), static_cast<float>(input.at[i]), sum);
    }
  }

  template <int kStride>
  __device__ void store(float (&to)[kTokens][kStride]) const {
#pragma unroll
    for (int pair = 0; pair < 2 * kTokens; ++pair) {
      const float sum = reduce_lanes<1, 2>(sums[pair % 2][pair / 2], Sum{});
      if (lane_index() % 4 == 0) to[pair / 2][pair % 2 * 8 + lane_index() / 4] = sum;
    }
  }
};

/// A leaf as a list of slabs: 64 bytes of a row, of which four lanes take 16 each.
template <class T>
class Slabs {
 public:
  static constexpr int kWidth = 64 / sizeof(T);

  __device__ explicit Slabs(const Leaf& leaf)
      : first_(leaf.runs[0]), second_(leaf.runs[1]), first_count_(ceil_div(first_.size(), kWidth)) {}

  __device__ int count() const { return first_count_ + ceil_div(second_.size(), kWidth); }

  /// This lane's first column in a slab.
  __device__ int column(int slab) const {
    const int start = slab < first_count_ ? first_.begin : second_.begin - first_count_ * kWidth;
    return start + slab * kWidth + lane_index() % 4 * (kWidth / 4);
  }

  __device__ bool present(int slab) const { return column(slab) < (slab < first_count_ ? first_.end : second_.end); }

 private:
  Range first_;
  Range second_;
  int first_count_;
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

#pragma unroll
  for (int slot = 0; slot < Sums::kDepth; ++slot) load_weights(slot, slot);
  if (arguments.prefetches && slabs.count() > Sums::kDepth && lane_index() < Sums::kBand)
    prefetch_row(weight_row(lane_index()), leaf);
  wait_for_inputs();
#pragma unroll
  for (int slot = 0; slot < Sums::kDepth; ++slot) load_inputs(slot, slot);

  for (int slab = 0; slab < slabs.count(); slab += Sums::kDepth) {
#pragma unroll
    for (int slot = 0; slot < Sums::kDepth; ++slot) {
      sums.add(weights[slot], inputs[slot]);
      load_weights(slot, slab + slot + Sums::kDepth);
      load_inputs(slot, slab + slot + Sums::kDepth);
    }
  }
}

template <class Sums>
__global__ void __launch_bounds__(kLeaves* kWarp) skinny_kernel(const Arguments arguments) {
  using T = typename Sums::T;
  constexpr int kBand = Sums::kBand;
  __shared__ float leaf_sums[kLeaves][Sums::kTokens][kBand + 4];
  __shared__ float biases[kBand];
  release_next_kernel();

  const Linear& layer = arguments.layer;
  const int first_output = static_cast<int>(blockIdx.x) * kBand;
  const int first_token = static_cast<int>(blockIdx.y) * Sums::kTokens;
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

  const int shift = layer.gated ? 1 : 0;
  const Rows& out = arguments.out;
  for (int part = 0; part < arguments.order.part_count; ++part) {
    const Range leaves = arguments.order.parts[part];
    for (int index = thread_index(); index < tokens * kBand; index += block_threads()) {
      const int token = index / kBand;
      const int output = index % kBand;
      if (output >= outputs >> shift) continue;
      const auto total = [&](int row) {
        float term[kLeaves];
#pragma unroll
        for (int i = 0; i < kLeaves; ++i) term[i] = i < leaves.size() ? leaf_sums[leaves.begin + i][token][row] : 0;
        return tree_sum(term) + biases[row];
      };
      float value = activate(layer.activation, total(layer.gated ? gate_row(output) : output));
      if (layer.gated) value *= total(gate_row(output) + kGateGroup);
      const int row = part * arguments.in.count + first_token + token;
      const int column = (first_output >> shift) + output;
      if (out.dtype == DType::Float32) {
        out.row<float>(row)[column] = value;
      } else {
        out.row<T>(row)[column] = T(value);
      }
    }
  }
}

template <class Sums>
void launch(Queue& queue, const Arguments& arguments) {
  const dim3 grid(ceil_div(arguments.layer.weight.outputs, Sums::kBand), ceil_div(arguments.in.count, Sums::kTokens));
  queue.launch(skinny_kernel<Sums>, {grid, arguments.order.leaf_count * kWarp}, arguments);
}

}  // namespace

void skinny_linear(Queue& queue, Rows in, const Linear& layer, const SumOrder& order, Rows out) {
  // Prefetching takes 15% off a step of OPT-125m, whose products wait on latency, and adds 5% to larger models'.
  constexpr size_t kPrefetchedBytes = 6 << 20;
  const Matrix& matrix = layer.weight;
  const Arguments arguments{in, layer, order, out,
                            size_of(matrix.dtype) * matrix.outputs * matrix.inputs <= kPrefetchedBytes};
  if (!has_tensor_cores(queue, in.dtype)) {
    with_type(in.dtype, [&]<class T>(T) {
      (in.count == 1 ? launch<PlainSums<T, 1>> : launch<PlainSums<T, 4>>)(queue, arguments);
    });
    return;
  }
  // More rows take a wider band, so that each load of the inputs serves more weights. Twice the depth was slower,
  // because its registers leave no room for the next kernel's blocks.
  with_16_bit_type(in.dtype, [&]<class T>(T) {
    if (in.count <= 8) return launch<TensorCoreSums<T, 16, 8, 4>>(queue, arguments);
    if (in.count <= 16) return launch<TensorCoreSums<T, 32, 16, 4>>(queue, arguments);
    launch<TensorCoreSums<T, 32, 32, 2>>(queue, arguments);
  });
}

}  // namespace shardwise::cuda
