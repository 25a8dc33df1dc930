// The exchanges that only move data. The all-reduce is part of cuda/kernels/residual.cu.

#include "cuda/comm/exchange.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kExchangeThreads = 256;
constexpr int kCopyBlocks = 256;  // When nothing spins.

/// Calls `visit(index, row, quad)` for this thread's share of `rows` x `quads`. Ranks that run the same grid
/// split the work alike, so block i reads only what block i of each peer wrote.
template <class Visitor>
__device__ void for_my_quads(int rows, int quads, Visitor visit) {
  const int stride = static_cast<int>(gridDim.x) * kExchangeThreads;
#pragma unroll 4
  for (int i = static_cast<int>(blockIdx.x) * kExchangeThreads + thread_index(); i < rows * quads; i += stride) {
    visit(i, i / quads, i % quads);
  }
}

__device__ void copy_to_buffer(const Epoch& epoch, int rank, Rows mine) {
  auto* buffer = reinterpret_cast<uint4*>(epoch.buffer(rank));
  for_my_quads(mine.count, mine.width / 4, [&](int i, int row, int quad) {
    buffer[i] = __ldcg(reinterpret_cast<const uint4*>(mine.at(row, 0)) + quad);
  });
}

__device__ void copy_from_buffer(const Epoch& epoch, int rank, Rows to) {
  const auto* buffer = reinterpret_cast<const uint4*>(epoch.buffer(rank));
  for_my_quads(to.count, to.width / 4,
               [&](int i, int row, int quad) { reinterpret_cast<uint4*>(to.at(row, 0))[quad] = __ldcv(buffer + i); });
}

__device__ Epoch join(const Exchange& exchange, Rows mine) {
  pdl_wait();
  const Epoch epoch(exchange);
  if (exchange.spins) {
    copy_to_buffer(epoch, exchange.rank, mine);
    epoch.barrier();
  }
  pdl_launch_dependents();
  return epoch;
}

__global__ void publish_kernel(Exchange exchange, Rows mine) {
  pdl_wait();
  copy_to_buffer(Epoch(exchange), exchange.rank, mine);
}

__global__ void gather_kernel(Exchange exchange, Rows mine, Rows logits) {
  const Epoch epoch = join(exchange, mine);
  for (int peer = 1; exchange.rank == 0 && peer < exchange.ranks; ++peer) {
    const Range columns = exchange.peers[peer].vocabulary;
    copy_from_buffer(epoch, peer, logits.columns(columns.begin, round_up(columns.size(), kTile)));
  }
  epoch.finish();
}

__global__ void broadcast_kernel(Exchange exchange, Rows mine, Rows words) {
  const Epoch epoch = join(exchange, mine);
  if (exchange.rank != 0) copy_from_buffer(epoch, 0, words);
  epoch.finish();
}

__device__ uint64_t link_pattern(int writer, int index) { return derive_key(writer, index); }

constexpr int kPatternWords = kLinkPatternBytes / sizeof(uint64_t);

__global__ void write_pattern_kernel(Exchange exchange) {
  reinterpret_cast<uint64_t*>(exchange.peers[exchange.rank].buffer)[thread_index()] =
      link_pattern(exchange.rank, thread_index());
  for (int peer = thread_index(); peer < exchange.ranks; peer += kPatternWords) {
    exchange.peers[peer].flags[exchange.rank] = link_pattern(exchange.rank, peer);
  }
}

__global__ void check_pattern_kernel(Exchange exchange, int32_t* broken) {
  for (int peer = 0; peer < exchange.ranks; ++peer) {
    const volatile auto* buffer = reinterpret_cast<uint64_t*>(exchange.peers[peer].buffer);
    if (buffer[thread_index()] != link_pattern(peer, thread_index())) *broken = 1;
    if (thread_index() != 0) continue;
    volatile uint64_t& flag = exchange.peers[exchange.rank].flags[peer];
    if (flag != link_pattern(peer, exchange.rank)) *broken = 1;
    flag = 0;
  }
}

}  // namespace

void publish(Stream& stream, const Exchange& exchange, Rows mine) {
  if (mine.empty()) return;
  const int blocks = min_of(ceil_div(mine.count * (mine.width / 4), kExchangeThreads), 4 * kCopyBlocks);
  stream.launch(publish_kernel, {dim3(blocks), kExchangeThreads}, exchange, mine);
}

void gather_logits(Stream& stream, const Exchange& exchange, Rows mine, Rows logits) {
  stream.launch(gather_kernel, {dim3(exchange.spins ? exchange.spin_blocks : kCopyBlocks), kExchangeThreads}, exchange,
                mine, logits);
}

void broadcast(Stream& stream, const Exchange& exchange, Rows mine, Rows words) {
  const int blocks =
      min_of(ceil_div(words.width / 4, kExchangeThreads), exchange.spins ? exchange.spin_blocks : kCopyBlocks);
  stream.launch(broadcast_kernel, {dim3(max_of(blocks, 1)), kExchangeThreads}, exchange, mine, words);
}

void write_link_pattern(Stream& stream, const Exchange& exchange) {
  stream.fence();
  stream.launch(write_pattern_kernel, {dim3(1), kPatternWords}, exchange);
}

void check_link_pattern(Stream& stream, const Exchange& exchange, int32_t* broken) {
  stream.fence();
  stream.launch(check_pattern_kernel, {dim3(1), kPatternWords}, exchange, broken);
}

}  // namespace shardwise::cuda
