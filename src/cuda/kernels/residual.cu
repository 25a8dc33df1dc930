// The all-reduce, the biases, the residual and the next norm, in one kernel. A block takes a row at a time.

#include "cuda/comm/exchange.cuh"
#include "cuda/kernels/launchers.hpp"
#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kMaxThreads = 512;

__device__ void publish_and_wait(const Epoch& epoch, const Partials& mine) {
  for (int part = 0; part < mine.count; ++part) epoch.publish_rows(mine.part(part), part * mine.first.count);
  epoch.barrier();
}

/// Four columns of every rank's partial sums, joined in the plan's order.
__device__ Float4 sum_of_ranks(const Partials& mine, const Exchange& exchange, const Epoch& epoch, int row,
                               int column) {
  Float4 sum{};
  for (int group = 0; group < exchange.slot_count; group += kLeaves) {
    Float4 term[kLeaves];
#pragma unroll
    for (int i = 0; i < kLeaves; ++i) {
      const SumSlot slot = exchange.slots[group + i];
      term[i] = {};
      if (slot.rank < 0) continue;
      const auto* base =
          reinterpret_cast<const float*>(slot.rank == exchange.rank ? mine.first.data : epoch.buffer(slot.rank));
      const ptrdiff_t offset = (ptrdiff_t{slot.part} * mine.first.count + row) * mine.first.width + column;
      term[i] = bits_as<Float4>(__ldcv(reinterpret_cast<const float4*>(base + offset)));
    }
    sum = sum + tree_sum(term);
  }
  return sum;
}

/// Sums over the block, in an order that only its size decides. Two sets of slots take turns, so one barrier is enough.
class BlockSums {
 public:
  __device__ __forceinline__ float operator()(float value) {
    constexpr int kWarps = kMaxThreads / kWarp;
    static_assert(kWarps == 16);
    __shared__ Float4 by_warp[2][kWarps / 4];
    parity_ ^= 1;
    const Float4* quads = by_warp[parity_];
    auto* slots = reinterpret_cast<float*>(by_warp[parity_]);
    if (threadIdx.x < kWarps && threadIdx.x >= blockDim.x / kWarp) slots[threadIdx.x] = 0;
    value = reduce_lanes(value, Sum{});
    if (threadIdx.x % kWarp == 0) slots[threadIdx.x / kWarp] = value;
    __syncthreads();
    const Float4 sum = (quads[0] + quads[1]) + (quads[2] + quads[3]);
    return (sum.at[0] + sum.at[1]) + (sum.at[2] + sum.at[3]);
  }

 private:
  int parity_ = 0;
};

/// Normalises a row whose quad i of this thread starts at column 4 * (i * threads + thread).
template <int kQuads>
__device__ __forceinline__ void normalize(Float4 (&x)[kQuads], const Norm& norm, float share,
                                          const Float4 (&weight)[kQuads], const Float4 (&bias)[kQuads],
                                          BlockSums& sum) {
  float mean = 0;
  if (norm.kind == NormKind::Layer) {
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) mean += x[i / 4].at[i % 4];
    mean = __fmul_rn(sum(mean), share);
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 4 * kQuads; ++i) {
    float& value = x[i / 4].at[i % 4];
    value = 4 * (i / 4 * block_threads() + thread_index()) + i % 4 < norm.width ? value - mean : 0;
    squares = fmaf(value, value, squares);
  }
  const float scale = rsqrtf(fmaf(sum(squares), share, norm.epsilon));
#pragma unroll
  for (int i = 0; i < 4 * kQuads; ++i) {
    x[i / 4].at[i % 4] = fmaf(x[i / 4].at[i % 4] * scale, weight[i / 4].at[i % 4] + norm.offset, bias[i / 4].at[i % 4]);
  }
}

/// Only the kHasPostNormOrScale form has a norm or a scale for the sum.
// NOLINTBEGIN(readability-function-cognitive-complexity): most of its branches are decided when it is compiled.
template <class T, int kQuads, bool kExchanges, bool kHasPostNormOrScale>
__global__ void __launch_bounds__(kMaxThreads)
    residual_kernel(Partials mine, ResidualUpdate update, Exchange exchange) {
  if (!kExchanges || !exchange.shares_device) pdl_launch_dependents();
  const int first_column = 4 * thread_index();
  const auto is_mine = [&](int offset) { return first_column + offset < update.residual.width; };
  const auto for_my_columns = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (const int offset = 4 * i * block_threads(); is_mine(offset)) visit(i, offset);
    }
  };
  // Without branches, so that all of a row's loads are on their way before one is used.
  const auto load_row = [&](Float4(&to)[kQuads], const float* from, bool present) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const int offset = 4 * i * block_threads();
      to[i] = bits_as<Float4>(load_cached(from + offset, present && is_mine(offset)));
    }
  };
  const float share = 1.0F / static_cast<float>(max(update.norm.width, update.sum_norm.width));
  Float4 added[kQuads] = {};
  Float4 weight[kQuads] = {};
  Float4 bias[kQuads] = {};
  Float4 sum_weight[kQuads] = {};
  Float4 sum_bias[kQuads] = {};
  for_my_columns([&](int i, int offset) {
    const int column = first_column + offset;
    added[i] = load_float4_or_zero<T>(update.biases[0], column) + load_float4_or_zero<T>(update.biases[1], column);
    weight[i] = load_float4_or_zero<T>(update.norm.weight, column);
    bias[i] = load_float4_or_zero<T>(update.norm.bias, column);
    if (!kHasPostNormOrScale) return;
    sum_weight[i] = load_float4_or_zero<T>(update.sum_norm.weight, column);
    sum_bias[i] = load_float4_or_zero<T>(update.sum_norm.bias, column);
  });
  auto row = static_cast<int>(blockIdx.x);
  float* residual = settled(update.residual.row<float>(row) + first_column);
  const float* partial = settled(mine.first.row<float>(row) + first_column);
  T* normed = settled(update.normed.row<T>(row) + first_column);
  pdl_wait();

  BlockSums block_sums;
  Epoch epoch;
  if constexpr (kExchanges) {
    epoch = Epoch(exchange);
    if (exchange.spins) publish_and_wait(epoch, mine);
    pdl_launch_dependents();
  }

  // Only an exchange has fewer blocks than rows.
  for (; !kExchanges || row < update.residual.count; row += static_cast<int>(gridDim.x)) {
    Float4 x[kQuads];
    Float4 sums[kQuads];
    load_row(x, residual, !update.starts_residual);
    load_row(sums, partial, !kExchanges && mine.count > 0);
    const float scale = kHasPostNormOrScale && update.scales != nullptr ? update.scales[row * update.scale_stride] : 1;
    for_my_columns([&](int i, int offset) {
      if (mine.count == 0) return;
      const Float4 sum = kExchanges ? sum_of_ranks(mine, exchange, epoch, row, first_column + offset) : sums[i];
      sums[i] = (kHasPostNormOrScale ? sum * scale : sum) + added[i];
      if (!kHasPostNormOrScale) x[i] = x[i] + sums[i];
    });
    if constexpr (kHasPostNormOrScale) {
      if (update.sum_norm.weight != nullptr) normalize(sums, update.sum_norm, share, sum_weight, sum_bias, block_sums);
      for_my_columns([&](int i, int) { x[i] = x[i] + sums[i]; });
    }
    const auto store_residual = [&](int i, int offset) { store_float4(residual + offset, x[i]); };
    if (mine.count > 0 && !update.norm.replaces_residual) for_my_columns(store_residual);
    if (update.norm.weight != nullptr) normalize(x, update.norm, share, weight, bias, block_sums);
    for_my_columns([&](int i, int offset) { store_float4(normed + offset, x[i]); });
    if (update.norm.replaces_residual) for_my_columns(store_residual);
    if (!kExchanges) break;
    residual += gridDim.x * update.residual.stride;
    normed += gridDim.x * update.normed.stride;
  }
  if constexpr (kExchanges) epoch.finish();
}
// NOLINTEND(readability-function-cognitive-complexity)

}  // namespace

void update_residual(Stream& stream, Partials mine, const ResidualUpdate& update, const Exchange* exchange) {
  const int quads = update.residual.width / 4;
  const int rows = update.residual.count;
  const int blocks = exchange != nullptr && exchange->spins ? min_of(rows, exchange->spin_blocks) : rows;
  with_type(update.normed.dtype, [&]<class T>(T) {
    with_ceiling<1, 2, 4, kMaxHidden / 4 / kMaxThreads>(ceil_div(quads, kMaxThreads), [&](auto each) {
      constexpr int kQuads = decltype(each)::value;
      const auto usual =
          exchange != nullptr ? residual_kernel<T, kQuads, true, false> : residual_kernel<T, kQuads, false, false>;
      const auto with_post_norm =
          exchange != nullptr ? residual_kernel<T, kQuads, true, true> : residual_kernel<T, kQuads, false, true>;
      stream.launch(update.sum_norm.weight != nullptr || update.scales != nullptr ? with_post_norm : usual,
                    {dim3(blocks), round_up(ceil_div(quads, kQuads), kWarp)}, mine, update,
                    exchange != nullptr ? *exchange : Exchange{});
    });
  });
}

}  // namespace shardwise::cuda
