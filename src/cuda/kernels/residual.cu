// The all-reduce, the biases, the residual and the next norm, in one kernel. A block takes a row at a time.

#include "comm/exchange.cuh"
#include "cuda/kernels/common.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kMaxThreads = 512;

__device__ void publish_and_meet(const Turn& turn, const Partials& mine) {
  for (int part = 0; part < mine.count; ++part) turn.publish_rows(mine.part(part), part * mine.first.count);
  turn.meet();
}

/// Four columns of every rank's partial sums, joined in the plan's order.
__device__ Quad sum_of_ranks(const Partials& mine, const Exchange& exchange, const Turn& turn, int row, int column) {
  Quad sum{};
  for (int group = 0; group < exchange.slot_count; group += kLeaves) {
    Quad term[kLeaves];
#pragma unroll
    for (int i = 0; i < kLeaves; ++i) {
      const SumSlot slot = exchange.slots[group + i];
      term[i] = {};
      if (slot.rank < 0) continue;
      const auto* base =
          reinterpret_cast<const float*>(slot.rank == exchange.rank ? mine.first.data : turn.box(slot.rank));
      const ptrdiff_t offset = (ptrdiff_t{slot.part} * mine.first.count + row) * mine.first.width + column;
      term[i] = bits_as<Quad>(__ldcv(reinterpret_cast<const float4*>(base + offset)));
    }
    sum = sum + tree_sum(term);
  }
  return sum;
}

/// Normalises a row whose quad i of this thread starts at column 4 * (i * threads + thread).
template <int kQuads>
__device__ __forceinline__ void normalize(Quad (&x)[kQuads], const Norm& norm, const Quad (&weight)[kQuads],
                                          const Quad (&bias)[kQuads]) {
  const auto count = static_cast<float>(norm.width);
  float mean = 0;
  if (norm.kind == NormKind::Layer) {
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) mean += x[i / 4].at[i % 4];
    mean = reduce_block(mean, Sum{}, 0.0F) / count;
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 4 * kQuads; ++i) {
    float& value = x[i / 4].at[i % 4];
    value = 4 * (i / 4 * block_threads() + thread_index()) + i % 4 < norm.width ? value - mean : 0;
    squares = fmaf(value, value, squares);
  }
  const float scale = rsqrtf(reduce_block(squares, Sum{}, 0.0F) / count + norm.epsilon);
#pragma unroll
  for (int i = 0; i < 4 * kQuads; ++i) {
    x[i / 4].at[i % 4] = fmaf(x[i / 4].at[i % 4] * scale, weight[i / 4].at[i % 4] + norm.offset, bias[i / 4].at[i % 4]);
  }
}

/// Only the kElaborate form has a norm or a scale for the sum.
// NOLINTBEGIN(readability-function-cognitive-complexity): most of its branches are decided when it is compiled.
template <class T, int kQuads, bool kExchanges, bool kElaborate>
__global__ void __launch_bounds__(kMaxThreads)
    residual_kernel(Partials mine, ResidualUpdate update, Exchange exchange) {
  if (!kExchanges || !exchange.shares_device) release_next_kernel();
  const auto for_my_columns = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const int column = 4 * (i * block_threads() + thread_index());
      if (column < update.residual.width) visit(i, column);
    }
  };
  Quad added[kQuads] = {};
  Quad weight[kQuads] = {};
  Quad bias[kQuads] = {};
  Quad sum_weight[kQuads] = {};
  Quad sum_bias[kQuads] = {};
  for_my_columns([&](int i, int column) {
    added[i] = load_quad_or_zero<T>(update.biases[0], column) + load_quad_or_zero<T>(update.biases[1], column);
    weight[i] = load_quad_or_zero<T>(update.norm.weight, column);
    bias[i] = load_quad_or_zero<T>(update.norm.bias, column);
    if (!kElaborate) return;
    sum_weight[i] = load_quad_or_zero<T>(update.sum_norm.weight, column);
    sum_bias[i] = load_quad_or_zero<T>(update.sum_norm.bias, column);
  });
  wait_for_inputs();

  Turn turn;
  if constexpr (kExchanges) {
    turn = Turn(exchange);
    if (exchange.spins) publish_and_meet(turn, mine);
    release_next_kernel();
  }

  for (int row = static_cast<int>(blockIdx.x); row < update.residual.count; row += static_cast<int>(gridDim.x)) {
    float* residual = update.residual.row<float>(row);
    Quad x[kQuads] = {};
    Quad sums[kQuads] = {};
    const float scale = kElaborate && update.scales != nullptr ? update.scales[row * update.scale_stride] : 1;
    for_my_columns([&](int i, int column) {
      if (!update.starts_residual) x[i] = load_quad(residual + column);
      if (mine.count == 0) return;
      const Quad sum =
          kExchanges ? sum_of_ranks(mine, exchange, turn, row, column) : load_quad(mine.first.row<float>(row) + column);
      sums[i] = (kElaborate ? sum * scale : sum) + added[i];
      if (!kElaborate) x[i] = x[i] + sums[i];
    });
    if constexpr (kElaborate) {
      if (update.sum_norm.weight != nullptr) normalize(sums, update.sum_norm, sum_weight, sum_bias);
      for_my_columns([&](int i, int) { x[i] = x[i] + sums[i]; });
    }
    const auto store_residual = [&](int i, int column) { store_quad(residual + column, x[i]); };
    if (mine.count > 0 && !update.norm.replaces_residual) for_my_columns(store_residual);
    if (update.norm.weight != nullptr) normalize(x, update.norm, weight, bias);
    for_my_columns([&](int i, int column) { store_quad(update.normed.row<T>(row) + column, x[i]); });
    if (update.norm.replaces_residual) for_my_columns(store_residual);
  }
  if constexpr (kExchanges) turn.finish();
}
// NOLINTEND(readability-function-cognitive-complexity)

}  // namespace

void update_residual(Queue& queue, Partials mine, const ResidualUpdate& update, const Exchange* exchange) {
  const int quads = update.residual.width / 4;
  const int rows = update.residual.count;
  const int blocks = exchange != nullptr && exchange->spins ? min_of(rows, exchange->spin_blocks) : rows;
  with_type(update.normed.dtype, [&]<class T>(T) {
    with_ceiling<1, 2, 4, kMaxHidden / 4 / kMaxThreads>(ceil_div(quads, kMaxThreads), [&](auto each) {
      constexpr int kQuads = decltype(each)::value;
      const auto usual =
          exchange != nullptr ? residual_kernel<T, kQuads, true, false> : residual_kernel<T, kQuads, false, false>;
      const auto elaborate =
          exchange != nullptr ? residual_kernel<T, kQuads, true, true> : residual_kernel<T, kQuads, false, true>;
      queue.launch(update.sum_norm.weight != nullptr || update.scales != nullptr ? elaborate : usual,
                   {dim3(blocks), round_up(ceil_div(quads, kQuads), kWarp)}, mine, update,
                   exchange != nullptr ? *exchange : Exchange{});
    });
  });
}

}  // namespace shardwise::cuda
