// The exchanges that only move data. The all-reduce is part of cuda/kernels/residual.cu.

#include "cuda/comm/exchange.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kExchangeThreads = 256;
constexpr int kCopyBlocks = 256;  // When nothing spins.

SHARDWISE_SHARED int words_in_row(Rows rows) {
  return static_cast<int>(rows.width * size_of(rows.dtype) / sizeof(uint4));
}

/// Calls `visit(index, word)` for this thread's share of the 16-byte words of `rows`. Ranks that run the same grid
/// split the work alike, so block i reads only what block i of each peer wrote.
template <class Visitor>
__device__ void for_my_words(Rows rows, Visitor visit) {
  const int stride = static_cast<int>(gridDim.x) * kExchangeThreads;
  const int words = words_in_row(rows);
#pragma unroll 4
  for (int i = static_cast<int>(blockIdx.x) * kExchangeThreads + thread_index(); i < rows.count * words; i += stride)
    visit(i, reinterpret_cast<uint4*>(rows.at(i / words, 0)) + i % words);
}

__device__ void copy_to_staging(const Exchange& exchange, const Epoch& epoch, Rows mine) {
  auto* staging = reinterpret_cast<uint4*>(epoch.staging(exchange, exchange.rank));
  for_my_words(mine, [&](int i, const uint4* word) {
    staging[i] = __ldcg(word);
    count_own_traffic(exchange, sizeof(uint4));
  });
}

__device__ void copy_from_staging(const Exchange& exchange, const Epoch& epoch, int rank, Rows to) {
  const auto* staging = reinterpret_cast<const uint4*>(epoch.staging(exchange, rank));
  for_my_words(to, [&](int i, uint4* word) {
    *word = __ldcv(staging + i);
    count_traffic(exchange, rank, sizeof(uint4));
  });
}

__device__ Epoch join(const Exchange& exchange, Rows mine) {
  pdl_wait();
  const Epoch epoch(exchange);
  if (exchange.spins) {
    copy_to_staging(exchange, epoch, mine);
    epoch.barrier(exchange);
  }
  pdl_launch_dependents();
  return epoch;
}

__global__ void barrier_kernel(Exchange exchange) {
  if (!exchange.shares_device) pdl_launch_dependents();
  pdl_wait();
  const uint64_t number = *static_cast<volatile uint64_t*>(&exchange.counter->barriers) + 1;
  block_barrier(exchange, kExchangeBlocks, number);
  if (thread_index() == 0) exchange.counter->barriers = number;
}

__global__ void publish_kernel(Exchange exchange, Rows mine) {
  begin_kernel();
  copy_to_staging(exchange, Epoch(exchange), mine);
}

__global__ void packets_kernel(Exchange exchange, Partials mine) {
  begin_kernel();
  Epoch(exchange).send_packets(exchange, mine);
}

__global__ void partials_kernel(Exchange exchange, Partials mine, int tokens, Chunk chunk) {
  begin_kernel();
  pause_if_probed(exchange);
  send_partials(exchange, mine, tokens, chunk, static_cast<int>(gridDim.x));
}

/// A block takes a row. Each rank starts after its own, so that the ranks read from different peers.
__global__ void all_gather_kernel(Exchange exchange, Rows rows) {
  begin_kernel();
  const Epoch epoch(exchange);
  const int row =
      (owned_rows(rows.count, exchange.ranks, exchange.rank).end + static_cast<int>(blockIdx.x)) % rows.count;
  const int owner = ((row + 1) * exchange.ranks - 1) / rows.count;
  if (owner != exchange.rank) {
    const ptrdiff_t place = row - owned_rows(rows.count, exchange.ranks, owner).begin;
    copy_words(reinterpret_cast<const uint4*>(epoch.staging(exchange, owner)) + place * words_in_row(rows),
               reinterpret_cast<uint4*>(rows.at(row, 0)), words_in_row(rows),
               [&] { count_traffic(exchange, owner, sizeof(uint4)); });
  }
  epoch.finish(exchange);
}

/// Without `rows_each`, a peer's data is its columns of the vocabulary.
__global__ void gather_kernel(Exchange exchange, Rows mine, Rows all, int rows_each) {
  const Epoch epoch = join(exchange, mine);
  for (int peer = 1; exchange.rank == 0 && peer < exchange.ranks; ++peer) {
    const Range columns = exchange.peers[peer].vocabulary;
    copy_from_staging(exchange, epoch, peer,
                      rows_each > 0 ? all.rows(peer * rows_each, rows_each)
                                    : all.columns(columns.begin, round_up(columns.size(), kTile)));
  }
  epoch.finish(exchange);
}

__global__ void broadcast_kernel(Exchange exchange, Rows mine, Rows words) {
  const Epoch epoch = join(exchange, mine);
  if (exchange.rank != 0) copy_from_staging(exchange, epoch, 0, words);
  epoch.finish(exchange);
}

__global__ void signal_kernel(uint64_t* counter, uint64_t count) { store_release(counter, count); }

__global__ void wait_kernel(const uint64_t* counter, uint64_t count, int writer, WaitLimits limits) {
  Waiter().wait_for(counter, count, limits, writer);
}

LaunchShape shape_to_copy(Rows rows, int most_blocks) {
  return {dim3(std::clamp(ceil_div(rows.count * words_in_row(rows), kExchangeThreads), 1, most_blocks)),
          kExchangeThreads};
}

int most_blocks(const Exchange& exchange) { return exchange.spins ? exchange.spin_blocks : kCopyBlocks; }

}  // namespace

void spin_barrier(Stream& stream, const Exchange& exchange) {
  stream.launch(barrier_kernel, {dim3(1), kWarp}, exchange);
}

void load_barrier(Stream& stream) { stream.load(barrier_kernel); }

void publish(Stream& stream, const Exchange& exchange, Rows mine) {
  if (!mine.empty()) stream.launch(publish_kernel, shape_to_copy(mine, 4 * kCopyBlocks), exchange, mine);
}

void publish_packets(Stream& stream, const Exchange& exchange, Partials mine) {
  const int blocks = mine.count * mine.first.count * Epoch::inboxes_written(exchange);
  stream.launch(packets_kernel, {dim3(blocks), kExchangeThreads}, exchange, mine);
}

void publish_partials(Stream& stream, const Exchange& exchange, Partials mine, int tokens, Chunk chunk) {
  stream.launch(partials_kernel, {dim3(min_of(mine.first.count, kExchangeBlocks)), kExchangeThreads}, exchange, mine,
                tokens, chunk);
}

void all_gather_rows(Stream& stream, const Exchange& exchange, Rows rows) {
  const int others = rows.count - owned_rows(rows.count, exchange.ranks, exchange.rank).size();
  stream.launch(all_gather_kernel, {dim3(max_of(others, 1)), kExchangeThreads}, exchange, rows);
}

void gather_logits(Stream& stream, const Exchange& exchange, Rows mine, Rows logits) {
  stream.launch(gather_kernel, {dim3(most_blocks(exchange)), kExchangeThreads}, exchange, mine, logits, 0);
}

// Rank 0's `mine` has no columns, and the others' `all` may be anything.
void gather(Stream& stream, const Exchange& exchange, Rows mine, Rows all) {
  const Rows each = exchange.rank == 0 ? all.rows(0, mine.count) : mine;
  stream.launch(gather_kernel, shape_to_copy(each, most_blocks(exchange)), exchange, mine, all, mine.count);
}

void broadcast(Stream& stream, const Exchange& exchange, Rows mine, Rows words) {
  stream.launch(broadcast_kernel, shape_to_copy(words, most_blocks(exchange)), exchange, mine, words);
}

void signal_count(Stream& stream, uint64_t* counter, uint64_t count) {
  stream.fence();
  stream.launch(signal_kernel, {dim3(1), 1}, counter, count);
  stream.fence();
}

void wait_for_count(Stream& stream, const uint64_t* counter, uint64_t count, int writer, const WaitLimits& limits) {
  stream.fence();
  stream.launch(wait_kernel, {dim3(1), 1}, counter, count, writer, limits);
  stream.fence();
}

}  // namespace shardwise::cuda
