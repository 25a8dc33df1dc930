// The all-reduce, the biases, the residual and the next norm, in one kernel. A block takes a row at a time.

#include "cuda/comm/exchange.cuh"
#include "cuda/kernels/launchers.hpp"
#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kMaxThreads = 512;

constexpr int kPublishingBlocks = 16;  // Enough to fill a PCIe link.

/// Where a kernel finds the partial sums.
enum class Source : uint8_t {
  Alone,    // There is one rank.
  Buffers,  // In the peers' buffers, after a barrier. The rank sums its OwnShare.
  Packets,  // In its inbox, as they come. It sums all rows.
};

/// The terms of the all-reduce. They are looked up before pdl_wait(), since that takes two dependent loads.
template <Source kSource>
class Terms {
 public:
  __device__ __forceinline__ Terms(const Partials& mine, int terms, const Exchange& exchange, Range held) {
    if constexpr (kSource == Source::Alone) return;
    __shared__ Term table[kMaxSumSlots];
    table_ = table;
    const ptrdiff_t row_bytes = sizeof(float) * mine.first.width;
    for (int i = thread_index(); i < exchange.slot_count; i += block_threads()) {
      const auto [rank, part] = exchange.slots[i];
      const std::byte* rows = nullptr;
      if (rank == exchange.rank) {
        rows = mine.part(part).data;
      } else if (rank >= 0 && kSource == Source::Packets) {
        rows = inbox_of(exchange, rank, exchange.rank) + kPacketFactor * row_bytes * part * mine.first.count;
      } else if (rank >= 0) {
        rows = exchange.peers[rank].buffer + exchange.layout.partials +
               row_bytes * terms * (part * held.size() - held.begin);
      }
      table[i] = {rows, rank};
    }
    __syncthreads();
  }

  /// One quad of every rank's partial sums, joined in the plan's order.
  __device__ __forceinline__ Float4 sum(const Exchange& exchange, const Epoch& epoch, int row, int quad, int quads) {
    Float4 sum{};
    Float4 left{};
#pragma unroll 1
    for (int first = 0; first < exchange.slot_count; first += kAtOnce) {
      const Term* group = table_ + first;
      Float4 term[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const bool reads = kSource == Source::Buffers ? group[i].rank >= 0 : group[i].rank == exchange.rank;
        const auto* from = reinterpret_cast<const float4*>(group[i].rows) + ptrdiff_t{row} * quads + quad;
        term[i] = reads ? bits_as<Float4>(__ldcv(from)) : Float4{};
      }
      if constexpr (kSource == Source::Packets)
        poll(exchange, epoch, group, ptrdiff_t{row} * kPacketFactor * quads + quad, quads, term);
      if (exchange.probes.traffic != nullptr) count(exchange, group);
      const Float4 half = (term[0] + term[1]) + (term[2] + term[3]);
      if (first % kLeaves == 0) {
        left = half;
      } else {
        sum = sum + (left + half);
      }
    }
    return exchange.slot_count == kAtOnce ? sum + left : sum;
  }

 private:
  static constexpr int kAtOnce = kLeaves / 2;  // More would not fit the registers.

  struct Term {
    const std::byte* rows;
    int rank;
  };

  __device__ __forceinline__ void poll(const Exchange& exchange, const Epoch& epoch, const Term* group, ptrdiff_t place,
                                       int quads, Float4 (&term)[kAtOnce]) {
    const auto is_remote = [&](int i) { return group[i].rank >= 0 && group[i].rank != exchange.rank; };
    for (int missing = 0; missing >= 0;) {
      Packets low[kAtOnce];
      Packets high[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (!is_remote(i)) continue;
        const uint4* from = reinterpret_cast<const uint4*>(group[i].rows + epoch.inbox_offset(exchange)) + place;
        low[i] = Packets::load(from);
        high[i] = Packets::load(from + quads);
      }
      missing = -1;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (!is_remote(i)) continue;
        term[i] = bits_as<Float4>(uint4{low[i].words.x, low[i].words.z, high[i].words.x, high[i].words.z});
        if (!low[i].have(epoch.tag()) || !high[i].have(epoch.tag())) missing = group[i].rank;
      }
      if (missing >= 0 && !waiter_.goes_on(exchange.limits, model_rank(exchange, missing))) return;
    }
  }

  // Packets in a rank's own memory were counted by their sender. Looks in vain are not counted.
  static __device__ void count(const Exchange& exchange, const Term* group) {
    if (kSource == Source::Packets && exchange.layout.sender_stride > 0) return;
    for (int i = 0; i < kAtOnce; ++i) {
      if (group[i].rank >= 0 && group[i].rank != exchange.rank)
        count_traffic(exchange, group[i].rank, sizeof(Float4) * (kSource == Source::Packets ? kPacketFactor : 1));
    }
  }

  const Term* table_ = nullptr;
  Waiter waiter_;
};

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
template <class T, int kQuads, Source kSource, bool kHasPostNormOrScale>
__global__ void __launch_bounds__(kMaxThreads, 1)
    residual_kernel(Partials mine, ResidualUpdate update, Exchange exchange, OwnShare own) {
  constexpr bool kPolls = kSource == Source::Packets;
  if (!kPolls || !exchange.shares_device) pdl_launch_dependents();
  auto row = static_cast<int>(blockIdx.x);
  if constexpr (kSource == Source::Buffers) {
    const int publishers = own.published.count > 0 ? kPublishingBlocks : 0;
    if (row < publishers) {
      pdl_wait();
      return send_partials(exchange, mine, update.residual.count, own.published, publishers);
    }
    row += own.rows.begin - publishers;
  }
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
  const int terms = kHasPostNormOrScale ? update.terms : 1;
  const float kept = kHasPostNormOrScale && update.residual_scale != nullptr ? *update.residual_scale : 1;
  float* residual = settled(update.residual.row<float>(row) + first_column);
  const float* partial = settled(mine.first.row<float>(row * terms) + first_column);
  T* normed = settled(update.normed.row<T>(row) + first_column);
  Terms<kSource> of_ranks(mine, terms, exchange, own.held);
  pdl_wait();

  BlockSums block_sums;
  Epoch epoch;
  if constexpr (kSource != Source::Alone) epoch = Epoch(exchange);
  if constexpr (kPolls) {
    if (exchange.spins) epoch.send_packets(exchange, mine);
    pause_if_probed(exchange);
  }

  // A spinning all-reduce caps its grid, so a block may take several rows. Others only send.
  for (; !kPolls || row < update.residual.count; row += static_cast<int>(gridDim.x)) {
    Float4 x[kQuads];
    load_row(x, residual, !update.starts_residual);
    for (int term = 0; term < terms; ++term) {
      Float4 sums[kQuads];
      load_row(sums, partial + term * mine.first.stride, kSource == Source::Alone && mine.count > 0);
      const int source = row * terms + term;
      const float scale = kHasPostNormOrScale && update.scales != nullptr ? update.scales[source] : 1;
      for_my_columns([&](int i, int offset) {
        if (mine.count == 0) return;
        if constexpr (kSource != Source::Alone)
          sums[i] = of_ranks.sum(exchange, epoch, source, (first_column + offset) / 4, update.residual.width / 4);
        // Every peer is sending this block's last row by now, so later kernels cannot crowd out what it waits for.
        // One thread speaks for the whole block, so a thread that has no columns to wait for must not.
        if (kPolls && term + 1 == terms && row + gridDim.x >= update.residual.count) pdl_launch_dependents();
        sums[i] = (kHasPostNormOrScale ? sums[i] * scale : sums[i]) + added[i];
        if (!kHasPostNormOrScale) x[i] = x[i] + sums[i];
      });
      if constexpr (kHasPostNormOrScale) {
        if (update.sum_norm.weight != nullptr)
          normalize(sums, update.sum_norm, share, sum_weight, sum_bias, block_sums);
        for_my_columns([&](int i, int) { x[i] = x[i] + sums[i] * update.branch_scale; });
      }
    }
    if constexpr (kHasPostNormOrScale) for_my_columns([&](int i, int) { x[i] = x[i] * kept; });
    const auto store_residual = [&](int i, int offset) { store_float4(residual + offset, x[i]); };
    if (mine.count > 0 && !update.norm.replaces_residual) for_my_columns(store_residual);
    if (update.norm.weight != nullptr) normalize(x, update.norm, share, weight, bias, block_sums);
    for_my_columns([&](int i, int offset) { store_float4(normed + offset, x[i]); });
    if (update.norm.replaces_residual) for_my_columns(store_residual);
    if (kSource == Source::Buffers && own.stages_normed) {
      const ptrdiff_t place = row - owned_rows(update.residual.count, exchange.ranks, exchange.rank).begin;
      T* staged = reinterpret_cast<T*>(epoch.staging(exchange, exchange.rank)) + place * update.normed.width;
      for_my_columns([&](int i, int offset) {
        store_float4(staged + first_column + offset, x[i]);
        count_own_traffic(exchange, 4 * sizeof(T));
      });
    }
    if (!kPolls) break;
    residual += gridDim.x * update.residual.stride;
    normed += gridDim.x * update.normed.stride;
  }
  if constexpr (kPolls) epoch.finish(exchange);
}
// NOLINTEND(readability-function-cognitive-complexity)

template <Source kSource>
void launch_residual(Stream& stream, int blocks, Partials mine, const ResidualUpdate& update, const Exchange& exchange,
                     const OwnShare& own) {
  const int quads = update.residual.width / 4;
  with_type(update.normed.dtype, [&]<class T>(T) {
    with_ceiling<1, 2, 4, kMaxHidden / 4 / kMaxThreads>(ceil_div(quads, kMaxThreads), [&](auto each) {
      constexpr int kQuads = decltype(each)::value;
      stream.launch(update.sum_norm.weight != nullptr || update.scales != nullptr || update.branch_scale != 1 ||
                            update.residual_scale != nullptr
                        ? residual_kernel<T, kQuads, kSource, true>
                        : residual_kernel<T, kQuads, kSource, false>,
                    {dim3(blocks), round_up(ceil_div(quads, kQuads), kWarp)}, mine, update, exchange, own);
    });
  });
}

}  // namespace

void update_residual(Stream& stream, Partials mine, const ResidualUpdate& update) {
  launch_residual<Source::Alone>(stream, update.residual.count, mine, update, {}, {});
}

void reduce_one_shot(Stream& stream, Partials mine, const ResidualUpdate& update, const Exchange& exchange) {
  const int sent = mine.count * mine.first.count * Epoch::inboxes_written(exchange);
  const int blocks = exchange.spins ? min_of(sent, exchange.spin_blocks) : update.residual.count;
  launch_residual<Source::Packets>(stream, blocks, mine, update, exchange, {});
}

void reduce_own_rows(Stream& stream, Partials mine, const ResidualUpdate& update, const Exchange& exchange,
                     const OwnShare& own) {
  const int blocks = own.rows.size() + (own.published.count > 0 ? kPublishingBlocks : 0);
  if (blocks > 0) launch_residual<Source::Buffers>(stream, blocks, mine, update, exchange, own);
}

}  // namespace shardwise::cuda
