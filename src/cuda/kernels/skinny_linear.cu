// The skinny kernel for weights that are not quantised. They are stored row by row.

#include "cuda/kernels/skinny.cuh"

namespace shardwise::cuda {
namespace {

using namespace skinny;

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
__device__ __forceinline__ void sum_dense_leaf(const Arguments& arguments, int first_output, int first_token,
                                               Sums& sums) {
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
  const auto add_slabs = [&](int first, bool weights_are_arranged) {
#pragma unroll
    for (int slot = 0; slot < Sums::kDepth; ++slot) {
      if (!weights_are_arranged) arrange<Sums>(weights[slot]);
      arrange<Sums>(inputs[slot]);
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
  // Where latency counts, this is done while the inputs are on their way.
  if (Sums::kRegroups && arguments.prefetches) {
#pragma unroll
    for (auto& pieces : weights) arrange<Sums>(pieces);
    add_slabs(0, true);
    slab = Sums::kDepth;
  }
  for (; slab < slabs.count(); slab += Sums::kDepth) add_slabs(slab, false);
}

template <class SumsType>
struct Dense {
  using Sums = SumsType;
  // Regrouping must not cost the usual form its third block. Zero lets the compiler choose.
  static constexpr int kBlocks = Sums::kRegroups && Sums::kBand * Sums::kDepth == 64 ? 3 : 0;

  static __device__ __forceinline__ void sum_leaf(const Arguments& arguments, int output, int token, Sums& sums) {
    sum_dense_leaf(arguments, output, token, sums);
  }
};

// More rows take a wider band, so that each load of the inputs serves more weights. More depth pays only where warps
// are few, because its registers leave no room for the next kernel's blocks.
template <class T, bool kAsTiled>
void launch_on_tensor_cores(Queue& queue, const Arguments& arguments) {
  constexpr int kFewWarps = 4;  // For each multiprocessor.
  const int warps =
      count_token_tiles(1, arguments.layer, 8) * arguments.layer.outputs() / 16 * arguments.order.leaf_count;
  const bool deep =
      warps <= kFewWarps * queue.multiprocessors() && arguments.in.width > 128 * arguments.order.leaf_count;
  if (rows_together(arguments.in, arguments.layer) > 8)
    return launch<Dense<TensorCoreSums<T, 32, 16, 4, kAsTiled>>>(queue, arguments);
  if (deep) return launch<Dense<TensorCoreSums<T, 16, 8, 8, kAsTiled>>>(queue, arguments);
  launch<Dense<TensorCoreSums<T, 16, 8, 4, kAsTiled>>>(queue, arguments);
}

}  // namespace

void skinny_linear(Queue& queue, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order) {
  // Prefetching takes 15% off a step of OPT-125m, whose products wait on latency, and adds 5% to larger models'.
  constexpr size_t kPrefetchedBytes = 6 << 20;
  const Matrix& matrix = layer.weight;
  const Arguments arguments{in, layer, order, out, matrix.row_bytes() * matrix.outputs <= kPrefetchedBytes};
  if (splits_floats(queue, in.dtype, keeps_order)) {
    if (rows_together(in, layer) <= 8) return launch<Dense<TensorCoreSums<float, 16, 8, 4>>>(queue, arguments);
    return launch<Dense<TensorCoreSums<float, 32, 32, 2>>>(queue, arguments);
  }
  if (!has_tensor_cores(queue, in.dtype)) {
    with_type(in.dtype, [&]<class T>(T) {
      if (rows_together(in, layer) == 1) return launch<Dense<PlainSums<T, 16, 1, 4>>>(queue, arguments);
      if (rows_together(in, layer) <= kPlainSkinnyRows) return launch<Dense<PlainSums<T, 16, 4, 2>>>(queue, arguments);
      launch<Dense<PlainSums<T, 32, 16, 1>>>(queue, arguments);
    });
    return;
  }
  with_16_bit_type(in.dtype, [&]<class T>(T) {
    if (keeps_order && queue.has_warpgroups()) return launch_on_tensor_cores<T, true>(queue, arguments);
    if (rows_together(in, layer) <= 16) return launch_on_tensor_cores<T, false>(queue, arguments);
    launch<Dense<TensorCoreSums<T, 32, 32, 2>>>(queue, arguments);
  });
}

}  // namespace shardwise::cuda
