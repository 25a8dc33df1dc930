// The GPU's side of a product on the CPU. Both kernels can be part of a graph.

#include "cuda/comm/exchange.cuh"
#include "cuda/offload/launchers.hpp"

namespace shardwise::cuda {
namespace {

constexpr int kMailThreads = 512;
constexpr int kMailBlocks = 32;
constexpr int kQuadsEach = 2;  // In flight for each thread.

__device__ int mail_worker() { return static_cast<int>(blockIdx.x) * kMailThreads + thread_index(); }
__device__ int mail_workers() { return static_cast<int>(gridDim.x) * kMailThreads; }

template <class T>
__device__ void send_bias(const Linear& layer, float* to) {
  const int quads = layer.outputs() / 4;
  const int tiles = layer.has_experts() ? layer.tiles.count : 1;
  for (int index = mail_worker(); index < tiles * quads; index += mail_workers()) {
    const ExpertTile tile = layer.has_experts() ? layer.tiles.tiles[index / quads] : ExpertTile{.count = 1};
    const int at = 4 * (tile.expert * quads + index % quads);
    if (tile.count > 0) store_float4(to + at, load_float4_or_zero<T>(layer.bias, at));
  }
}

/// Like a block's first product of experts, it holds later kernels back until the routing is done.
template <class T>
__global__ void __launch_bounds__(kMailThreads) post_kernel(const HostChannel channel, const HostJob job, Rows in) {
  pdl_wait();
  pdl_launch_dependents();
  const int quads = in.width / 4;
  for (int index = mail_worker(); index < in.count * quads; index += mail_workers())
    store_float4(channel.inputs + ptrdiff_t{4} * index, load_float4(in.row<T>(index / quads) + index % quads * 4));
  if (job.first.bias != nullptr) send_bias<T>(job.first, channel.bias);
  const auto* tiles = reinterpret_cast<const int32_t*>(job.first.tiles.tiles);
  for (int word = mail_worker(); word < job.first.tiles.count * int{sizeof(ExpertTile) / 4}; word += mail_workers())
    reinterpret_cast<int32_t*>(channel.tiles)[word] = tiles[word];
  if (mail_worker() == mail_workers() - 1) channel.mailbox->job = job;
  __threadfence_system();
  __syncthreads();
  if (thread_index() != 0 || atomicAdd(&channel.counter->blocks_done, 1) + 1 < gridDim.x) return;
  __threadfence();
  channel.counter->blocks_done = 0;
  store_release(&channel.mailbox->posted, ++channel.counter->posted);
}

/// It needs no deadline: the CPU's thread waits for nothing, and answers even if its product fails.
template <class T>
__global__ void __launch_bounds__(kMailThreads) collect_kernel(const HostChannel channel, Rows out) {
  begin_kernel();
  if (thread_index() == 0) {
    const uint64_t posted = *static_cast<const volatile uint64_t*>(&channel.counter->posted);
    while (load_acquire(&channel.mailbox->done) < posted) {
    }
  }
  __syncthreads();
  const int quads = out.width / 4;
  const int all = out.count * quads;
  for (int first = mail_worker(); first < all; first += kQuadsEach * mail_workers()) {
    float4 values[kQuadsEach];
#pragma unroll
    for (int i = 0; i < kQuadsEach; ++i)
      values[i] = __ldcv(reinterpret_cast<const float4*>(channel.results) + min(first + i * mail_workers(), all - 1));
#pragma unroll
    for (int i = 0; i < kQuadsEach; ++i) {
      const int index = first + i * mail_workers();
      if (index < all) store_float4(out.row<T>(index / quads) + index % quads * 4, bits_as<Float4>(values[i]));
    }
  }
}

LaunchShape shape_for(Rows rows) {
  return {dim3(min_of(ceil_div(rows.count * rows.width, 4 * kQuadsEach * kMailThreads), kMailBlocks)), kMailThreads};
}

}  // namespace

void post_job(Stream& stream, const HostChannel& channel, const HostJob& job, Rows in) {
  with_type(in.dtype, [&]<class T>(T) { stream.launch(post_kernel<T>, shape_for(in), channel, job, in); });
}

void collect_job(Stream& stream, const HostChannel& channel, Rows out) {
  with_type(out.dtype, [&]<class T>(T) { stream.launch(collect_kernel<T>, shape_for(out), channel, out); });
}

}  // namespace shardwise::cuda
