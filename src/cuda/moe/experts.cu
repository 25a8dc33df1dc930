// Routing for layers of experts. The host never learns the choices, so a graph can hold the whole layer.

#include "cuda/kernels/tensor_core.cuh"
#include "cuda/moe/choice.cuh"
#include "cuda/moe/launchers.hpp"

namespace shardwise::cuda {
namespace {

constexpr int kThreads = 256;

constexpr int kFewTokens = kThreads / kWarp;
constexpr int kUsualExperts = 512;

/// A warp takes a token.
template <int kEach>
__global__ void choose_kernel(const Routing routing) {
  pdl_launch_dependents();
  Chooser<kEach> chooser(routing);
  pdl_wait();
  const auto token = static_cast<int>(blockIdx.x);
  const Choices& choices = routing.choices;
  chooser.choose(token, choices.experts + token * choices.top_k, choices.weights + token * choices.terms());
}

/// For a whole block.
__device__ void copy_weighted(Rows from, float weight, Rows to) {
  const auto copy = [&]<class T>(T) {
    for (int column = 4 * thread_index(); column < from.width; column += 4 * kThreads)
      store_float4(to.row<T>(0) + column, load_float4(from.row<T>(0) + column) * weight);
  };
  switch (from.dtype) {
    case DType::Float32:
      return copy(float{});
    case DType::Float16:
      return copy(__half{});
    case DType::BFloat16:
      return copy(__nv_bfloat16{});
  }
}

/// Copies a token to its slot, and settles the weight of that choice. For a whole block.
__device__ void permute(const Routing& routing, Rows token, float weight, Rows slot) {
  const Choices& choices = routing.choices;
  const auto pick = static_cast<int>(blockIdx.x);
  const bool weighs = routing.router.weighs_inputs;
  weighs ? copy_weighted(token, weight, slot) : copy_row(token, slot);
  __syncthreads();
  if (thread_index() == 0)
    choices.weights[pick / choices.top_k * choices.terms() + pick % choices.top_k] = weighs ? 1 : weight;
}

/// All of routing in one launch, for a few tokens. Each block chooses for all of them, and then places one choice. An
/// expert's tile has the number of its first choice.
template <int kEach>
__global__ void __launch_bounds__(kThreads) route_few_kernel(const Routing routing, Rows in, Rows sorted) {
  __shared__ int32_t experts[kThreads];
  __shared__ float weights[kFewTokens][kWarp + 1];
  pdl_launch_dependents();
  const Choices& choices = routing.choices;
  const auto pick = static_cast<int>(blockIdx.x);
  const int token = pick / choices.top_k;
  const int choice = pick % choices.top_k;
  Chooser<kEach> chooser(routing);
  pdl_wait();
  if (warp_index() < in.count)
    chooser.choose(warp_index(), experts + warp_index() * choices.top_k, weights[warp_index()]);
  __syncthreads();
  const int expert = experts[pick];
  const int other = thread_index() < sorted.count ? experts[thread_index()] : INT32_MAX;
  const int first = __syncthreads_count(other < expert);
  const int count = __syncthreads_count(other == expert);
  const int earlier = __syncthreads_count(other == expert && thread_index() < pick);
  if (thread_index() == 0) {
    routing.tiles[pick] = earlier == 0 ? ExpertTile{expert, first, count} : ExpertTile{};
    choices.experts[pick] = expert;
    choices.slots[pick] = first + earlier;
    if (choices.has_extra && choice == 0)
      choices.weights[token * choices.terms() + choices.top_k] = weights[token][choices.top_k];
  }
  permute(routing, in.rows(token, 1), weights[token][choice], sorted.rows(first + earlier, 1));
}

/// One block counts and sorts. The order of an expert's slots is left to chance, and changes no result.
__global__ void __launch_bounds__(4 * kThreads) sort_kernel(Routing routing, ExpertTiles list) {
  extern __shared__ int next_slot[];
  const int experts = routing.logits.width;
  const int picks = routing.logits.count * routing.choices.top_k;
  pdl_launch_dependents();
  for (int expert = thread_index(); expert < experts; expert += block_threads()) next_slot[expert] = 0;
  pdl_wait();
  __syncthreads();
  for (int pick = thread_index(); pick < picks; pick += block_threads())
    atomicAdd(&next_slot[routing.choices.experts[pick]], 1);
  __syncthreads();
  if (warp_index() == 0) {
    int slots = 0;
    int tiles = 0;
    for (int expert = lane_index(); expert < round_up(experts, kWarp); expert += kWarp) {
      const int count = expert < experts ? next_slot[expert] : 0;
      const int own_tiles = ceil_div(count, list.rows);
      slots += running_sum(count);
      tiles += running_sum(own_tiles);
      if (expert < experts) next_slot[expert] = slots - count;
      const int each = min(round_up(ceil_div(count, max(own_tiles, 1)), kTile), list.rows);
      for (int i = 0; i < own_tiles; ++i)
        routing.tiles[tiles - own_tiles + i] = {expert, slots - count + i * each, min(each, count - i * each)};
      slots = __shfl_sync(kAllLanes, slots, kWarp - 1);
      tiles = __shfl_sync(kAllLanes, tiles, kWarp - 1);
    }
    for (int unused = tiles + lane_index(); unused < list.count; unused += kWarp) routing.tiles[unused] = {};
  }
  __syncthreads();
  for (int pick = thread_index(); pick < picks; pick += block_threads())
    routing.choices.slots[pick] = atomicAdd(&next_slot[routing.choices.experts[pick]], 1);
}

__global__ void permute_kernel(const Routing routing, Rows in, Rows sorted) {
  begin_kernel();
  const Choices& choices = routing.choices;
  const auto pick = static_cast<int>(blockIdx.x);
  const int token = pick / choices.top_k;
  permute(routing, in.rows(token, 1), choices.weights[token * choices.terms() + pick % choices.top_k],
          sorted.rows(choices.slots[pick], 1));
}

/// T is the type of the biases. The routing is in L2 before the wait; see begin_product.
template <class T>
__global__ void combine_kernel(const Choices choices, const ExpertResults from, Partials to, bool adds) {
  constexpr int kAtOnce = 9;  // Eight choices and a shared expert are the usual most.
  pdl_launch_dependents();
  const auto row = static_cast<int>(blockIdx.x);
  const auto part = static_cast<int>(blockIdx.z);
  const int column = 4 * (static_cast<int>(blockIdx.y) * kThreads + thread_index());
  if (column >= to.first.width) return;
  const int token = choices.token_of(row);
  const Range terms = choices.terms_of(row);
  const float* weights = choices.weights + token * choices.terms();
  float* out = to.part(part).row<float>(row) + column;
  Float4 sum{};
  Float4 old{};
  if (terms.end > choices.top_k && from.biases != nullptr && part == 0) {
#pragma unroll 4
    for (int i = 0; i < choices.top_k; ++i)
      sum = sum + load_float4_or_zero<T>(
                      from.biases, __ldcg(choices.experts + token * choices.top_k + i) * to.first.width + column) *
                      __ldcg(weights + i);
  }
  const int end = from.shared.count > 0 ? terms.end : min(terms.end, choices.top_k);
  for (int first = terms.begin; first < end; first += kAtOnce) {
    const float* rows[kAtOnce];
    float scales[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int term = min(first + i, end - 1);
      const int slot = __ldcg(choices.slots + token * choices.top_k + min(term, choices.top_k - 1));
      rows[i] = settled(term < choices.top_k ? from.routed.part(part).row<float>(slot)
                                             : from.shared.part(part).row<float>(token));
      scales[i] = choices.apart ? 1 : __ldcg(weights + term);
    }
    pdl_wait();
    old = bits_as<Float4>(load_cached(out, adds));
    Float4 results[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) results[i] = bits_as<Float4>(load_cached(rows[i] + column, first + i < end));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sum = sum + results[i] * scales[i];
  }
  pdl_wait();
  store_float4(out, adds ? old + sum : sum);
}

/// A size that most experts' tokens fit into, and that the products have kernels for.
int choose_tile_rows(int tokens, int usual, int most) {
  constexpr int kSmallM = 16;
  if (tokens <= kSmallM) return usual <= 2 ? min_of(tokens, 8) : tokens;
  return min_of(tokens, usual <= 3 ? 8 : usual <= 20 ? 32 : usual <= 48 ? 64 : usual <= 96 ? 128 : most);
}

}  // namespace

ExpertTiles route(Stream& stream, const Routing& routing, Rows in, Rows sorted, int most_rows) {
  const int experts = routing.logits.width;
  const int each = ceil_div(experts, kWarp);
  if (in.count <= kFewTokens && experts <= kUsualExperts && routing.choices.top_k <= kWarp &&
      routing.router.token_experts == nullptr) {
    with_ceiling<4, 8, kUsualExperts / kWarp>(each, [&](auto size) {
      stream.launch(route_few_kernel<decltype(size)::value>, {dim3(sorted.count), kThreads}, routing, in, sorted);
    });
    return {routing.tiles, sorted.count, in.count};
  }
  const int rows = choose_tile_rows(in.count, ceil_div(sorted.count, experts), most_rows);
  const int used = min_of(experts, sorted.count);
  const ExpertTiles list{routing.tiles, rows == in.count ? used : used + (sorted.count - used) / rows, rows};
  with_ceiling<4, kUsualExperts / kWarp, kMaxExperts / kWarp>(
      each, [&](auto size) { stream.launch(choose_kernel<decltype(size)::value>, {dim3(in.count), kWarp}, routing); });
  stream.launch(sort_kernel, {dim3(1), sorted.count > 8 * kThreads ? 4 * kThreads : kThreads, sizeof(int) * experts},
                routing, list);
  stream.launch(permute_kernel, {dim3(sorted.count), kThreads}, routing, in, sorted);
  return list;
}

void combine_experts(Stream& stream, const Choices& choices, const ExpertResults& from, Partials to, bool adds) {
  const dim3 grid(to.first.count, ceil_div(to.first.width, 4 * kThreads), to.count);
  with_type(from.dtype,
            [&]<class T>(T) { stream.launch(combine_kernel<T>, {grid, kThreads}, choices, from, to, adds); });
}

}  // namespace shardwise::cuda
