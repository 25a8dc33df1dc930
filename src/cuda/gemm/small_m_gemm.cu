// The small-M kernel for weights that are not quantised. They are stored row by row.

#include "cuda/gemm/normed_row.cuh"
#include "cuda/gemm/small_m.cuh"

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
    if (bytes > 0) prefetch_bulk(row + run.begin, bytes);
  }
#endif
}

/// Four 16-bit inputs, and the four that lie 16 further on. A half that is not present is zeros.
__device__ __forceinline__ uint4 load_halves(const void* from, bool has_first, bool has_second) {
  uint4 out{};
  asm volatile(
      "{.reg .pred p, q; setp.ne.b32 p, %5, 0; setp.ne.b32 q, %6, 0;"
      "@p ld.global.v2.u32 {%0,%1}, [%4]; @q ld.global.v2.u32 {%2,%3}, [%4+32];}"
      : "+r"(out.x), "+r"(out.y), "+r"(out.z), "+r"(out.w)
      : "l"(from), "r"(static_cast<int>(has_first)), "r"(static_cast<int>(has_second)));
  return out;
}

/// A leaf's slabs, kDepth at a time. A run's last round is filled up with absent ones, which add nothing.
template <class T, int kDepth>
class Rounds {
 public:
  __device__ explicit Rounds(const Leaf& leaf) : run_(leaf.runs[0]), later_(leaf.runs[1]) { skip_if_empty(); }

  static __device__ int lead() { return static_cast<int>(threadIdx.x % kPieces) * (kWidth / kPieces); }

  /// Where load_halves() starts, to give what regrouped() makes of the pieces at lead().
  static __device__ int regrouped_lead() { return static_cast<int>(threadIdx.x % 2 * 8 + threadIdx.x % 4 / 2 * 4); }

  /// This thread's piece of a slab of the present round, given the row's element at its lead.
  __device__ const T* piece(const T* row, int slot) const { return row + run_.begin + slot * kWidth; }
  __device__ bool present(int slot, int column = lead()) const { return slot * kWidth < run_.size() - column; }
  __device__ bool is_last() const { return run_.size() <= kDepth * kWidth && later_.size() <= 0; }

  __device__ void advance() {
    run_.begin += kDepth * kWidth;
    skip_if_empty();
  }

 private:
  static constexpr int kWidth = Slabs<T>::kWidth;

  __device__ void skip_if_empty() {
    if (run_.size() > 0) return;
    run_ = later_;
    later_ = {};
  }

  Range run_;
  Range later_;
};

template <class T>
__device__ __forceinline__ const T* weight_row(const Matrix& matrix, int output) {
  return reinterpret_cast<const T*>(matrix.data) + ptrdiff_t{min(output, matrix.outputs - 1)} * matrix.inputs;
}

/// A thread's pieces of a band's weights, for one round. The first round is fetched at once.
template <class Sums>
class WeightPieces {
  using T = typename Sums::T;
  using Round = Rounds<T, Sums::kDepth>;
  static constexpr int kRows = Sums::kBand / 8;

 public:
  __device__ __forceinline__ WeightPieces(const Matrix& matrix, int first_output, const Round& round) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      rows_[i] = settled(weight_row<T>(matrix, first_output + 8 * i + lane_index() / 4) + round.lead());
#pragma unroll
    for (int slot = 0; slot < Sums::kDepth; ++slot) fetch(round, slot);
  }

  /// No more than a line, since leaves start on lines: 256 bytes at a time cost GPT-Neo 2.7B 6%.
  __device__ __forceinline__ void fetch(const Round& round, int slot) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      slots[slot][i] = load_weights<128>(round.piece(rows_[i], slot), round.present(slot));
  }

  uint4 slots[Sums::kDepth][kRows];

 private:
  const T* rows_[kRows];
};

/// kRegroupsEarly keeps shuffles off the path from the wait to the result, at the price of twice the loads of inputs.
template <bool kRegroupsEarly, class Sums>
__device__ __forceinline__ void sum_dense_leaf(const Arguments& arguments, int first_output, int first_token,
                                               Sums& sums) {
  using T = typename Sums::T;
  const Matrix& matrix = arguments.layer.weight;
  const Rows& in = arguments.in;
  const Leaf leaf = arguments.order.leaves[warp_index()];
  Rounds<T, Sums::kDepth> round(leaf);
  WeightPieces<Sums> weights(matrix, first_output, round);
  if (arguments.prefetches && !round.is_last() && lane_index() < Sums::kBand)
    prefetch_row(weight_row<T>(matrix, first_output + lane_index()), leaf);

  const int input_lead = kRegroupsEarly ? round.regrouped_lead() : round.lead();
  const T* tokens[Sums::kInputs];
  bool has_token[Sums::kInputs];
#pragma unroll
  for (int i = 0; i < Sums::kInputs; ++i) {
    const int token = first_token + Sums::token_of_input(i);
    tokens[i] = settled(in.row<T>(token) + input_lead);
    has_token[i] = token < in.count;
  }
  uint4 inputs[Sums::kDepth][Sums::kInputs];
  const auto fetch_inputs = [&](int slot) {
#pragma unroll
    for (int i = 0; i < Sums::kInputs; ++i) {
      const T* from = round.piece(tokens[i], slot);
      const bool present = has_token[i] && round.present(slot, input_lead);
      inputs[slot][i] = kRegroupsEarly
                            ? load_halves(from, present, has_token[i] && round.present(slot, input_lead + 16))
                            : load_cached(from, present);
    }
  };
  const auto await_inputs = [&] {
    pdl_wait();
#pragma unroll
    for (int slot = 0; slot < Sums::kDepth; ++slot) fetch_inputs(slot);
  };
  const auto add = [&](int slot) {
    if constexpr (!kRegroupsEarly) arrange<Sums>(inputs[slot]);
    sums.add(weights.slots[slot], inputs[slot]);
  };

  if (kRegroupsEarly && round.is_last()) {
#pragma unroll
    for (auto& pieces : weights.slots) arrange<Sums>(pieces);
    await_inputs();
#pragma unroll
    for (int slot = 0; slot < Sums::kDepth; ++slot) add(slot);
    return;
  }
  await_inputs();
  while (!round.is_last()) {
    round.advance();
#pragma unroll
    for (int slot = 0; slot < Sums::kDepth; ++slot) {
      arrange<Sums>(weights.slots[slot]);
      add(slot);
      weights.fetch(round, slot);
      fetch_inputs(slot);
    }
  }
  // If this is also the first round, the weights are here long before the inputs.
#pragma unroll
  for (auto& pieces : weights.slots) arrange<Sums>(pieces);
#pragma unroll
  for (int slot = 0; slot < Sums::kDepth; ++slot) add(slot);
}

template <class SumsType, bool kRegroupsEarly = false>
struct Dense {
  using Sums = SumsType;
  static_assert(Sums::kRegroups || !kRegroupsEarly);

  // With fewer blocks, these forms have too few loads in flight. Zero lets the compiler choose.
  static constexpr bool kIs16Bit = sizeof(typename Sums::T) == 2;
  static constexpr bool kIsBounded =
      Sums::kIsPlain ? !kIs16Bit && Sums::kBand == 16 : kIs16Bit && Sums::kBand * Sums::kDepth == 64;
  static constexpr int kBlocks = kIsBounded ? (Sums::kBand == 16 ? 3 : 2) : 0;

  static __device__ __forceinline__ void sum_leaf(const Arguments& arguments, int output, int token, Sums& sums) {
    sum_dense_leaf<kRegroupsEarly>(arguments, output, token, sums);
  }
};

/// A lane's piece of a slab of inputs, if the warp holds eight slabs in order.
__device__ __forceinline__ uint4 handed_round(const uint4& held, int slab) {
  const int holder = slab % (kWarp / kPieces) * kPieces + lane_index() % kPieces;
  const auto take = [&](uint32_t word) { return __shfl_sync(kAllLanes, word, holder); };
  return {take(held.x), take(held.y), take(held.z), take(held.w)};
}

/// For a lone row. A warp loads the inputs of eight slabs at once and hands them round, which leaves its registers to
/// the weights. The bits are those of sum_dense_leaf.
template <class T, int kDepth>
struct LoneRow {
  using Sums = TensorCoreSums<T, 16, 8, kDepth>;
  static constexpr int kBlocks = 16 / kDepth;

  static __device__ __forceinline__ void sum_leaf(const Arguments& arguments, int first_output, int token, Sums& sums) {
    constexpr int kAtOnce = kWarp / kPieces;
    static_assert(kDepth % kAtOnce == 0);
    Rounds<T, kDepth> round(arguments.order.leaves[warp_index()]);
    WeightPieces<Sums> weights(arguments.layer.weight, first_output, round);

    const T* row = settled(arguments.in.row<T>(token) + round.lead());
    uint4 inputs[kDepth / kAtOnce];
    const auto fetch_inputs = [&](int first) {
      const int slot = first + lane_index() / kPieces;
      inputs[first / kAtOnce] = load_cached(round.piece(row, slot), round.present(slot));
    };
    const auto add = [&](int slot) { sums.add(weights.slots[slot], {handed_round(inputs[slot / kAtOnce], slot)}); };
    pdl_wait();
#pragma unroll
    for (int first = 0; first < kDepth; first += kAtOnce) fetch_inputs(first);
    while (!round.is_last()) {
      round.advance();
#pragma unroll
      for (int slot = 0; slot < kDepth; ++slot) {
        add(slot);
        weights.fetch(round, slot);
        if (slot % kAtOnce == kAtOnce - 1) fetch_inputs(slot / kAtOnce * kAtOnce);
      }
    }
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) add(slot);
  }
};

/// For a lone row that it norms itself. The first block also stores that, for whatever else reads it.
template <class T, int kDepth>
struct NormedRow {
  using Sums = TensorCoreSums<T, 16, 8, kDepth>;
  static constexpr int kBlocks = kDepth == 4 ? 3 : 2;

  static __device__ __forceinline__ void sum_leaf(const Arguments& arguments, int first_output, int, Sums& sums) {
    const Leaf& leaf = arguments.order.leaves[warp_index()];
    const NormedLeaf<T> row(arguments.norm, leaf.runs[0]);
    Rounds<T, kDepth> round(leaf);
    WeightPieces<Sums> weights(arguments.layer.weight, first_output, round);
    pdl_wait();
    const uint4 inputs = row.take(arguments.residual, first_output == 0 ? arguments.in.row<T>(0) : nullptr);
#pragma unroll 1
    for (int first = 0;; first += kDepth) {
      const bool is_last = round.is_last();
      round.advance();
#pragma unroll
      for (int slot = 0; slot < kDepth; ++slot) {
        sums.add(weights.slots[slot], {handed_round(inputs, first + slot)});
        weights.fetch(round, slot);
      }
      if (is_last) return;
    }
  }
};

/// If all blocks of a product fit on the GPU at once, the weights that they fetch before the wait cost no time, and
/// each later round costs a trip to memory. On an H100 this takes 11% off a step of one eighth of Llama-3 8B.
template <class T>
bool launch_lone_row(Stream& stream, const Arguments& arguments) {
  if (!stream.has_warpgroups() || arguments.in.count > 1 || arguments.layer.has_experts()) return false;
  const int blocks = ceil_div(arguments.layer.outputs() / 16, stream.multiprocessors());  // For a multiprocessor.
  const int slabs = ceil_div(arguments.in.width, Slabs<T>::kWidth * arguments.order.leaf_count);
  if (blocks > 2 || slabs <= 4) return false;
  if (blocks == 1 && slabs > 8) {
    launch<LoneRow<T, 16>>(stream, arguments);
  } else {
    launch<LoneRow<T, 8>>(stream, arguments);
  }
  return true;
}

// More rows take a wider band, so that each load of the inputs serves more weights. More depth pays only where warps
// are few, because its registers leave no room for the next kernel's blocks.
template <class T, bool kAsTiled, bool kRegroupsEarly = false>
void launch_on_tensor_cores(Stream& stream, const Arguments& arguments) {
  constexpr int kFewWarps = 4;  // For each multiprocessor.
  const int warps =
      count_token_tiles(1, arguments.layer, 8) * arguments.layer.outputs() / 16 * arguments.order.leaf_count;
  const bool deep =
      warps <= kFewWarps * stream.multiprocessors() && arguments.in.width > 128 * arguments.order.leaf_count;
  if (rows_together(arguments.in, arguments.layer) > 8)
    return launch<Dense<TensorCoreSums<T, 32, 16, 4, kAsTiled>, kRegroupsEarly>>(stream, arguments);
  if (deep) return launch<Dense<TensorCoreSums<T, 16, 8, 8, kAsTiled>, kRegroupsEarly>>(stream, arguments);
  launch<Dense<TensorCoreSums<T, 16, 8, 4, kAsTiled>, kRegroupsEarly>>(stream, arguments);
}

Arguments arguments_for(Rows in, const Linear& layer, const SumOrder& order, Rows out) {
  // Small products wait on latency, and others on memory. Prefetching speeds up the first and slows the second.
  constexpr size_t kSmallBytes = 6 << 20;
  const Matrix& matrix = layer.weight;
  const bool is_small = matrix.row_bytes() * matrix.outputs <= kSmallBytes;
  return {in, layer, order, out, is_small, is_small ? 0 : following_each(in, layer, out)};
}

}  // namespace

void add_row_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows sums) {
  Arguments arguments = arguments_for(in, layer, order, sums);
  arguments.adds = true;
  with_16_bit_type(in.dtype, [&]<class T>(T) {
    if (!launch_lone_row<T>(stream, arguments)) launch_on_tensor_cores<T, false>(stream, arguments);
  });
}

void normed_row_gemm(Stream& stream, const ResidualUpdate& update, const Linear& layer, const SumOrder& order,
                     Rows out) {
  Arguments arguments = arguments_for(update.normed, layer, order, out);
  arguments.residual = update.residual.row<float>(0);
  arguments.norm = update.norm;
  const bool fits = layer.outputs() / 16 <= 2 * stream.multiprocessors();
  with_16_bit_type(update.normed.dtype, [&]<class T>(T) {
    fits ? launch<NormedRow<T, 8>>(stream, arguments) : launch<NormedRow<T, 4>>(stream, arguments);
  });
}

void small_m_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order) {
  const Arguments arguments = arguments_for(in, layer, order, out);
  if (splits_floats(stream, in.dtype, keeps_order)) {
    if (rows_together(in, layer) <= 8) return launch<Dense<TensorCoreSums<float, 16, 8, 4>>>(stream, arguments);
    return launch<Dense<TensorCoreSums<float, 32, 32, 2>>>(stream, arguments);
  }
  if (!has_tensor_cores(stream, in.dtype)) {
    with_type(in.dtype, [&]<class T>(T) {
      if (rows_together(in, layer) == 1) return launch<Dense<PlainSums<T, 16, 1, 4>>>(stream, arguments);
      if (rows_together(in, layer) <= kPlainSmallM) return launch<Dense<PlainSums<T, 16, 4, 2>>>(stream, arguments);
      launch<Dense<PlainSums<T, 32, 16, 1>>>(stream, arguments);
    });
    return;
  }
  with_16_bit_type(in.dtype, [&]<class T>(T) {
    if (keeps_order && stream.has_warpgroups()) {
      if (arguments.prefetches) return launch_on_tensor_cores<T, true, true>(stream, arguments);
      return launch_on_tensor_cores<T, true>(stream, arguments);
    }
    if (launch_lone_row<T>(stream, arguments)) return;
    if (rows_together(in, layer) <= 16) return launch_on_tensor_cores<T, false>(stream, arguments);
    launch<Dense<TensorCoreSums<T, 32, 32, 2>>>(stream, arguments);
  });
}

}  // namespace shardwise::cuda
