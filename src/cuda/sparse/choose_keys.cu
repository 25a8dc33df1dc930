// A KeyChoice: one kernel scores every group that a row sees, and another finds the best by their scores' digits.

#include "cuda/kernels/tensor_core.cuh"
#include "cuda/sparse/launchers.hpp"

namespace shardwise::cuda {
namespace choosing {
namespace {

/// Some of the step's rows.
struct Job {
  Step step;
  KeyChoice choice;
  Range rows;
  int rows_each;  // That a block scores. It keeps its keys while they belong to one sequence.
  float* scores;
  int stride;

  __device__ float* scores_of(int row) const { return scores + ptrdiff_t{row - rows.begin} * stride; }

  __device__ Range own_rows() const {
    const int first = rows.begin + static_cast<int>(blockIdx.y) * rows_each;
    return {first, min(first + rows_each, rows.end)};
  }

  /// The groups that a row has to score.
  __device__ int groups_of(int row) const {
    const int seen = choice.keys.seen_by(step.rows[row]);
    return seen > choice.top_k ? seen : 0;
  }

  template <class T>
  __device__ float weight(int row, int head) const {
    return head >= choice.heads ? 0 : choice.weights.empty() ? 1 : static_cast<float>(choice.weights.row<T>(row)[head]);
  }
};

constexpr int kScoreWarps = 4;
constexpr int kMostSlabs = kMaxIndexHeadSize / 32;

/// A warp keeps tiles of 16 keys in its registers, and takes 8 heads at a time through them.
template <class T, int kSlabs>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): most of its loops are unrolled when it is compiled.
__global__ void __launch_bounds__(kScoreWarps* kWarp) score_kernel(const Job job) {
  constexpr int kTiles = kMostSlabs / kSlabs;
  begin_kernel();
  const PooledKeys& pooled = job.choice.keys;
  const int first = (static_cast<int>(blockIdx.x) * kScoreWarps + warp_index()) * 16 * kTiles;
  const int lead = lane_index() % 4 * 8;
  const auto group_of = [&](int half) { return first + 8 * half + lane_index() / 4; };
  uint4 keys[2 * kTiles][kSlabs];
  int held_table = -1;
  int held_end = 0;
#pragma unroll 1
  for (int row = job.own_rows().begin; row < job.own_rows().end; ++row) {
    const int end = min(job.groups_of(row), first + 16 * kTiles);
    if (end <= first) continue;
    const BatchRow& own = job.step.rows[row];
    if (own.page_table != held_table || end > held_end) {
#pragma unroll
      for (int half = 0; half < 2 * kTiles; ++half) {
        const T* key = pooled.rows.row<const T>(job.step, own, min(group_of(half), end - 1)) + lead;
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab)
          keys[half][slab] = load_cached(key + 32 * slab, 32 * slab + lead < pooled.head_stride);
      }
      held_table = own.page_table;
      held_end = end;
    }
    float scores[2 * kTiles] = {};
#pragma unroll 2
    for (int head = 0; head < job.choice.heads; head += 8) {
      const int queried = head + lane_index() / 4;
      const T* query = job.choice.queries.row<T>(row) + queried * pooled.head_stride + lead;
      const float weights[] = {job.weight<T>(row, head + lane_index() % 4 * 2),
                               job.weight<T>(row, head + lane_index() % 4 * 2 + 1)};
      float products[kTiles][4] = {};
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const uint4 part =
            load_cached(query + 32 * slab, queried < job.choice.heads && 32 * slab + lead < pooled.head_stride);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile)
          mma_32<T>(products[tile], keys[2 * tile][slab], keys[2 * tile + 1][slab], part);
      }
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i)
        scores[i / 2] = fmaf(fmaxf(products[i / 4][i % 4], 0), weights[i % 2], scores[i / 2]);
    }
#pragma unroll
    for (int half = 0; half < 2 * kTiles; ++half) {
      const float score = reduce_lanes<1, 2>(scores[half], Sum{});
      if (lead == 0 && group_of(half) < end) job.scores_of(row)[group_of(half)] = score;
    }
  }
}

/// Without tensor cores, a warp takes one key.
template <class T>
__global__ void __launch_bounds__(kScoreWarps* kWarp) plain_score_kernel(const Job job) {
  begin_kernel();
  const int size = job.choice.keys.head_stride;
  const int group = static_cast<int>(blockIdx.x) * kScoreWarps + warp_index();
  for (int row = job.own_rows().begin; row < job.own_rows().end; ++row) {
    if (group >= job.groups_of(row)) continue;
    const T* key = job.choice.keys.rows.row<const T>(job.step, job.step.rows[row], group);
    float score = 0;
    for (int head = 0; head < job.choice.heads; ++head) {
      const T* query = job.choice.queries.row<T>(row) + head * size;
      float product = 0;
      for (int d = lane_index(); d < size; d += kWarp)
        product = fmaf(static_cast<float>(query[d]), static_cast<float>(key[d]), product);
      score = fmaf(fmaxf(reduce_lanes(product, Sum{}), 0), job.weight<T>(row, head), score);
    }
    if (lane_index() == 0) job.scores_of(row)[group] = score;
  }
}

constexpr int kSelectThreads = 1024;
constexpr int kDigitBits = 11;
constexpr int kDigits = 1 << kDigitBits;
static_assert(kDigits == 2 * kSelectThreads);

/// The sum of the values of the threads before this one.
__device__ int sum_before(int value, int (&by_warp)[kWarp]) {
  const int up_to_own = running_sum(value);
  if (lane_index() == kWarp - 1) by_warp[warp_index()] = up_to_own;
  __syncthreads();
  return reduce_lanes(lane_index() < warp_index() ? by_warp[lane_index()] : 0, Sum{}) + up_to_own - value;
}

/// A block takes one row. Three rounds find the rank of the last score to choose, a digit at a time from the top.
__global__ void __launch_bounds__(kSelectThreads) select_kernel(const Job job) {
  __shared__ int counts[kDigits];
  __shared__ int by_warp[2][kWarp];
  __shared__ int2 found;  // The digit, and how many that have it are wanted.
  pdl_launch_dependents();
  const int row = job.rows.begin + static_cast<int>(blockIdx.x);
  const int groups = job.groups_of(row);
  counts[thread_index()] = counts[kSelectThreads + thread_index()] = 0;
  pdl_wait();
  if (groups == 0) return;
  const float* scores = job.scores_of(row);
  const auto rank_of = [&](int group) { return static_cast<uint32_t>(rank_expert(scores[group] + 0.0F, 0) >> 32); };
  __syncthreads();

  uint32_t last = 0;
  uint32_t known = 0;  // The bits of it that have been found.
  int wanted = job.choice.top_k;
#pragma unroll 1
  for (int top = 32; top > 0; top -= kDigitBits) {
    const int shift = max(top - kDigitBits, 0);
#pragma unroll 4
    for (int group = thread_index(); group < groups; group += kSelectThreads) {
      const uint32_t rank = rank_of(group);
      if ((rank & known) == last) atomicAdd(&counts[(rank & ~known) >> shift], 1);
    }
    __syncthreads();
    const int digit = kDigits - 1 - 2 * thread_index();
    const int2 own{counts[digit], counts[digit - 1]};
    counts[digit] = counts[digit - 1] = 0;
    const int left = wanted - sum_before(own.x + own.y, by_warp[0]);
    if (left > 0 && left <= own.x + own.y) found = left <= own.x ? int2{digit, left} : int2{digit - 1, left - own.x};
    __syncthreads();
    last |= static_cast<uint32_t>(found.x) << shift;
    known = ~0U << shift;
    wanted = found.y;
  }

  // A warp takes a run of groups, so that the chosen ones stay in order.
  const int each = round_up(ceil_div(groups, kWarp), kWarp);
  const Range own{min(each * warp_index(), groups), min(each * (warp_index() + 1), groups)};
  int2 count{};  // Of better scores, and of equal ones.
#pragma unroll 4
  for (int group = own.begin + lane_index(); group < own.end; group += kWarp) {
    count.x += rank_of(group) > last ? 1 : 0;
    count.y += rank_of(group) == last ? 1 : 0;
  }
  int better = __shfl_sync(kAllLanes, sum_before(count.x, by_warp[0]), 0);
  int equal = __shfl_sync(kAllLanes, sum_before(count.y, by_warp[1]), 0);
  int32_t* chosen = job.choice.chosen + ptrdiff_t{row} * job.choice.top_k;
  const unsigned lower_lanes = (1U << lane_index()) - 1;
#pragma unroll 4
  for (int first = own.begin; first < own.end; first += kWarp) {
    const int group = first + lane_index();
    const uint32_t rank = rank_of(min(group, own.end - 1));
    const unsigned betters = __ballot_sync(kAllLanes, group < own.end && rank > last);
    const unsigned equals = __ballot_sync(kAllLanes, group < own.end && rank == last);
    const int equal_before = equal + __popc(equals & lower_lanes);
    if (group < own.end && (rank > last || (rank == last && equal_before < wanted)))
      chosen[better + __popc(betters & lower_lanes) + min(equal_before, wanted)] = group;
    better += __popc(betters);
    equal += __popc(equals);
  }
}

void launch(Stream& stream, const Job& job) {
  const DType dtype = job.choice.queries.dtype;
  const auto shape = [&](int keys_of_warp) {
    return LaunchShape{dim3(ceil_div(job.stride, kScoreWarps * keys_of_warp), ceil_div(job.rows.size(), job.rows_each)),
                       kScoreWarps * kWarp};
  };
  if (has_tensor_cores(stream, dtype)) {
    with_16_bit_type(dtype, [&]<class T>(T) {
      with_ceiling<kMostSlabs / 2, kMostSlabs>(ceil_div(job.choice.keys.head_stride, 32), [&](auto slabs) {
        stream.launch(score_kernel<T, decltype(slabs)::value>, shape(16 * kMostSlabs / slabs), job);
      });
    });
  } else {
    with_type(dtype, [&]<class T>(T) { stream.launch(plain_score_kernel<T>, shape(1), job); });
  }
  stream.launch(select_kernel, {dim3(job.rows.size()), kSelectThreads}, job);
}

}  // namespace
}  // namespace choosing

void choose_keys(Stream& stream, const Step& step, const KeyChoice& choice, std::span<float> scores) {
  constexpr int kPromptRows = 16;
  const int stride = step.max_context / choice.keys.rows.ratio;
  const auto at_once = static_cast<int>(min_of<size_t>(scores.size() / stride, step.row_count));
  for (int first = 0; first < step.row_count;) {
    const bool decodes = first < step.decode_rows;
    const Range rows{first, min_of(first + at_once, decodes ? step.decode_rows : step.row_count)};
    choosing::launch(stream, {step, choice, rows, decodes ? step.max_decode_run : kPromptRows, scores.data(), stride});
    first = rows.end;
  }
}

}  // namespace shardwise::cuda
