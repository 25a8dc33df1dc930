// Routing for layers of experts. The host never learns the choices, so a graph can hold the whole layer.

#include "cuda/kernels/common.cuh"
#include "cuda/moe/launchers.hpp"

namespace shardwise::cuda {
namespace {

constexpr int kThreads = 256;

struct Larger {
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return max_of(a, b); }
};

/// A warp takes a token.
__global__ void choose_kernel(Routing routing) {
  begin_kernel();
  const int token = static_cast<int>(blockIdx.x);
  const float* logits = routing.logits.row<float>(token);
  const Choices& choices = routing.choices;
  const int first = token * choices.top_k;
  uint64_t above = UINT64_MAX;
  float largest = 0;
  float total = 0;
  for (int choice = 0; choice < choices.top_k; ++choice) {
    uint64_t best = 0;
    for (int expert = lane_index(); expert < routing.logits.width; expert += kWarp) {
      if (const uint64_t rank = rank_expert(logits[expert], expert); rank < above) best = max_of(best, rank);
    }
    above = reduce_lanes(best, Larger{});
    const float logit = logits[expert_of(above)];
    if (choice == 0) largest = logit;
    total += expf(logit - largest);
    if (lane_index() == choice % kWarp) choices.experts[first + choice] = expert_of(above);
  }
  if (!routing.normalizes) {
    total = 0;
    for (int expert = lane_index(); expert < routing.logits.width; expert += kWarp)
      total += expf(logits[expert] - largest);
    total = reduce_lanes(total, Sum{});
  }
  for (int pick = first + lane_index(); pick < first + choices.top_k; pick += kWarp)
    choices.weights[pick] = expf(logits[choices.experts[pick]] - largest) / total;
}

/// The sum of the lanes up to and with this one.
__device__ int running_sum(int value) {
#pragma unroll
  for (int gap = 1; gap < kWarp; gap *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, gap);
    if (lane_index() >= gap) value += below;
  }
  return value;
}

/// One block counts and sorts. The order of an expert's slots is left to chance, and changes no result.
__global__ void sort_kernel(Routing routing, ExpertTiles list) {
  extern __shared__ int next_slot[];
  const int experts = routing.logits.width;
  const int picks = routing.logits.count * routing.choices.top_k;
  pdl_launch_dependents();
  for (int expert = thread_index(); expert < experts; expert += kThreads) next_slot[expert] = 0;
  pdl_wait();
  __syncthreads();
  for (int pick = thread_index(); pick < picks; pick += kThreads)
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
      for (int i = 0; i < own_tiles; ++i)
        routing.tiles[tiles - own_tiles + i] = {expert, slots - count + i * list.rows,
                                                min(list.rows, count - i * list.rows)};
      slots = __shfl_sync(kAllLanes, slots, kWarp - 1);
      tiles = __shfl_sync(kAllLanes, tiles, kWarp - 1);
    }
    for (int unused = tiles + lane_index(); unused < list.count; unused += kWarp) routing.tiles[unused] = {};
  }
  __syncthreads();
  for (int pick = thread_index(); pick < picks; pick += kThreads)
    routing.choices.slots[pick] = atomicAdd(&next_slot[routing.choices.experts[pick]], 1);
}

__global__ void permute_kernel(Choices choices, Rows in, Rows sorted) {
  begin_kernel();
  const auto pick = static_cast<int>(blockIdx.x);
  copy_row(in.rows(pick / choices.top_k, 1), sorted.rows(choices.slots[pick], 1));
}

__global__ void combine_kernel(Choices choices, Partials from, Partials to) {
  begin_kernel();
  const auto token = static_cast<int>(blockIdx.x);
  const auto part = static_cast<int>(blockIdx.z);
  const int column = 4 * (static_cast<int>(blockIdx.y) * kThreads + thread_index());
  if (column >= to.first.width) return;
  const int first = token * choices.top_k;
  const auto result = [&](int pick) { return load_float4(from.part(part).row<float>(choices.slots[pick]) + column); };
  Float4 sum{};
  if (choices.weights == nullptr) {
    sum = result(first);
  } else {
#pragma unroll 4
    for (int pick = first; pick < first + choices.top_k; ++pick) sum = sum + result(pick) * choices.weights[pick];
  }
  store_float4(to.part(part).row<float>(token) + column, sum);
}

/// A size that most experts' tokens fit into, and that the products have kernels for.
int choose_tile_rows(int tokens, int usual) {
  constexpr int kSmallM = 16;
  if (tokens <= kSmallM) return usual <= 2 ? min_of(tokens, 8) : tokens;
  return min_of(tokens, usual <= 3 ? 8 : usual <= 20 ? 32 : usual <= 48 ? 64 : 128);
}

}  // namespace

ExpertTiles route(Stream& stream, const Routing& routing, Rows in, Rows sorted) {
  const int experts = routing.logits.width;
  const int rows = choose_tile_rows(in.count, ceil_div(sorted.count, experts));
  const int used = min_of(experts, sorted.count);
  const ExpertTiles list{routing.tiles, rows == in.count ? used : used + (sorted.count - used) / rows, rows};
  stream.launch(choose_kernel, {dim3(in.count), kWarp}, routing);
  stream.launch(sort_kernel, {dim3(1), kThreads, sizeof(int) * experts}, routing, list);
  stream.launch(permute_kernel, {dim3(sorted.count), kThreads}, routing.choices, in, sorted);
  return list;
}

void combine_experts(Stream& stream, const Choices& choices, Partials from, Partials to) {
  const dim3 grid(to.first.count, ceil_div(to.first.width, 4 * kThreads), to.count);
  stream.launch(combine_kernel, {grid, kThreads}, choices, from, to);
}

}  // namespace shardwise::cuda
