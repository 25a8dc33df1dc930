// A StreamGate for a few rows in two launches, where the general way takes five. Both hold their weights in registers
// before they wait.
//
// The first writes the streams, and multiplies slices of them by the matrices down, before their norm is known. The
// second joins those sums, each times its stream's factor, multiplies them by the matrix up, and gates the streams.
//
// Fewer registers, so that both start beside the product before them, make an H100's step 2% slower. Prefetching the
// next product's weights gains nothing.

#include "cuda/kernels/activation.cuh"
#include "cuda/kernels/tensor_core.cuh"
#include "cuda/sizes.hpp"
#include "cuda/streams/launchers.hpp"

namespace shardwise::cuda {
namespace few_rows {
namespace {

constexpr int kPiece = 8;  // Weights in one load.
constexpr int kDownThreads = 256;
constexpr int kSlice = kPiece * kDownThreads;
constexpr int kDownOutputs = 10;  // Of a block. Four streams of 2,048 and a rank of 320 then make 132 blocks.
constexpr int kUpThreads = 512;
constexpr int kMostStreams = 4;
constexpr int kStreamLanes = kWarp / kMostStreams;
constexpr int kMostRank = 512;
constexpr int kSquares = kGatedOutputs - 1;  // Where a slice's sum of squares lies among its sums.
static_assert(kMostRank + kMostStreams < kGatedOutputs && kMostRank == kUpThreads);

struct Plan {
  StreamGate job;
  float* sums;
  int slices;  // Of one stream.

  __device__ int rank() const { return job.down.weight.outputs; }
  SHARDWISE_SHARED int outputs() const {
    return job.down.weight.outputs + (job.weights.empty() ? 0 : job.streams.streams);
  }
  __device__ float* sums_of(int row, int slice) const { return sums + (row * kGatedSlices + slice) * kGatedOutputs; }
};

template <class T>
__device__ __forceinline__ float dot(uint4 weights, const Float4 (&values)[2], float sum) {
  const auto pack = bits_as<Pack<T, kPiece>>(weights);
#pragma unroll
  for (int i = 0; i < kPiece; ++i) sum = fmaf(static_cast<float>(pack.at[i]), values[i / 4].at[i % 4], sum);
  return sum;
}

/// Lane l gets the warp's sum of value l / 2. Each round halves the values that a lane holds.
template <int kHalf = kWarp / 4>
__device__ __forceinline__ float sum_each(float (&values)[kWarp / 2]) {
  if constexpr (kHalf == 0) {
    return values[0] + __shfl_xor_sync(kAllLanes, values[0], 1);
  } else {
    const bool is_upper = (lane_index() & 2 * kHalf) != 0;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const float lower = values[i];
      const float upper = values[i + kHalf];
      values[i] = (is_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, 2 * kHalf);
    }
    return sum_each<kHalf / 2>(values);
  }
}

/// Grid x is the run of outputs, and y the slice.
template <class T, int kRows>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): its loops are unrolled when it is compiled.
__global__ void __launch_bounds__(kDownThreads, 1) down_kernel(const Plan plan) {
  __shared__ float by_warp[kDownThreads / kWarp][kRows][kWarp / 2];
  pdl_launch_dependents();
  const StreamWrite& write = plan.job.streams;
  const int stream = static_cast<int>(blockIdx.y) / plan.slices;
  const int column = static_cast<int>(blockIdx.y) % plan.slices * kSlice + kPiece * thread_index();
  const bool is_inside = column < write.width();
  const int input = stream * write.width() + (is_inside ? column : 0);
  const int first = static_cast<int>(blockIdx.x) * kDownOutputs;
  uint4 weights[kDownOutputs];
#pragma unroll
  for (int i = 0; i < kDownOutputs; ++i) {
    const bool is_down = first + i < plan.rank();
    const auto* matrix = reinterpret_cast<const T*>(is_down ? plan.job.down.weight.data : plan.job.write.weight.data);
    const ptrdiff_t output = is_down ? first + i : first + i - plan.rank();
    weights[i] = load_streaming(matrix + output * write.to.width + input, is_inside && first + i < plan.outputs());
  }
  const uint4 norm = load_cached(reinterpret_cast<const T*>(write.norm.weight) + input, true);
  pdl_wait();

  // No branch parts these loads, so that they take one trip to L2.
  uint4 from[kRows][2];
  uint4 branch[kRows][2];
  float logits[kRows] = {};  // A weight is twice the sigmoid, so 0 gives 1.
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const bool is_read = is_inside && row < write.to.count;
    if (is_read && !write.weights.empty()) logits[row] = write.weights.row<float>(row)[stream];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      from[row][half] = load_cached(write.from.row<float>(row) + input + 4 * half, is_read && !write.from.empty());
      branch[row][half] =
          load_cached(write.branch.row<float>(row) + column + 4 * half, is_read && !write.branch.empty());
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row >= write.to.count) break;
    const float weight = weigh_by_sigmoid(2, logits[row]);
    float sums[kWarp / 2] = {};
    Float4 values[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      values[half] = bits_as<Float4>(from[row][half]) + bits_as<Float4>(branch[row][half]) * weight;
      if (blockIdx.x == 0 && is_inside) store_float4(write.to.row<float>(row) + input + 4 * half, values[half]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& value = values[half].at[i];
        sums[kDownOutputs] = fmaf(value, value, sums[kDownOutputs]);
        value *= static_cast<float>(bits_as<Pack<T, kPiece>>(norm).at[4 * half + i]) + write.norm.offset;
      }
    }
#pragma unroll
    for (int i = 0; i < kDownOutputs; ++i) sums[i] = dot<T>(weights[i], values, 0);
    const float sum = sum_each(sums);
    if (lane_index() % 2 == 0) by_warp[warp_index()][row][lane_index() / 2] = sum;
  }
  __syncthreads();
  const int row = thread_index() / (kWarp / 2);
  const int index = thread_index() % (kWarp / 2);
  const bool is_kept = index < kDownOutputs ? first + index < plan.outputs() : index == kDownOutputs && blockIdx.x == 0;
  if (row >= write.to.count || !is_kept) return;
  float sum = 0;
#pragma unroll
  for (const auto& part : by_warp) sum += part[row][index];
  plan.sums_of(row, static_cast<int>(blockIdx.y))[index < kDownOutputs ? first + index : kSquares] = sum;
}

/// A warp takes one column of all streams, with kStreamLanes lanes for each.
template <class T, int kRows, int kPieces>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): its loops are unrolled when it is compiled.
__global__ void __launch_bounds__(kUpThreads, 1) up_kernel(const Plan plan) {
  __shared__ Float4 inputs[kRows][kMostRank / 4];
  pdl_launch_dependents();
  const StreamWrite& write = plan.job.streams;
  const int column = static_cast<int>(blockIdx.x) * (kUpThreads / kWarp) + warp_index();
  const int stream = lane_index() / kStreamLanes;
  const bool is_inside = stream < write.streams;
  const int output = (is_inside ? stream : 0) * write.width() + column;
  const auto piece = [&](int i) { return kPiece * (i * kStreamLanes + lane_index() % kStreamLanes); };
  const T* own = reinterpret_cast<const T*>(plan.job.up.weight.data) + ptrdiff_t{output} * plan.rank();
  uint4 weights[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) weights[i] = load_streaming(own + piece(i), is_inside && piece(i) < plan.rank());
  const float norm = norm_weight<T>(write.norm, output);
  const float inverse_width = __frcp_rn(static_cast<float>(write.width()));
  const int index = min(thread_index(), plan.outputs() - 1);
  pdl_wait();

  float normed[kRows] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row >= write.to.count) break;
    const float value = write.to.row<float>(row)[output];
    float squares[kMostStreams] = {};
    float parts[kMostStreams] = {};
#pragma unroll 1
    for (int slice = 0; slice < plan.slices; ++slice) {
#pragma unroll
      for (int s = 0; s < kMostStreams; ++s) {
        const float* sums = plan.sums_of(row, min(s, write.streams - 1) * plan.slices + slice);
        squares[s] += sums[kSquares];
        parts[s] += sums[index];
      }
    }
    float sum = 0;
#pragma unroll
    for (int s = 0; s < kMostStreams; ++s) {
      const float scale = write.scale * rsqrtf(fmaf(squares[s], inverse_width, write.norm.epsilon));
      if (s < write.streams) sum = fmaf(parts[s], scale, sum);
      if (s == stream && is_inside) normed[row] = value * scale * norm;
    }
    const bool is_input = thread_index() < plan.rank();
    inputs[row][thread_index() / 4].at[thread_index() % 4] = is_input ? weigh_by_sigmoid(sum, sum) : 0;
    if (!is_input && thread_index() < plan.outputs() && blockIdx.x == 0)
      plan.job.weights.row<float>(row)[thread_index() - plan.rank()] = sum;
  }
  __syncthreads();
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row >= write.to.count) break;
    float gate = 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const Float4 values[] = {inputs[row][piece(i) / 4], inputs[row][piece(i) / 4 + 1]};
      gate = dot<T>(weights[i], values, gate);
    }
    gate = reduce_lanes<1, kStreamLanes / 2>(gate, Sum{});
    const float sum = reduce_lanes<kStreamLanes>(weigh_by_sigmoid(normed[row], gate), Sum{});
    if (lane_index() == 0) plan.job.out.row<T>(row)[column] = T(sum);
  }
}

}  // namespace
}  // namespace few_rows

bool gate_few_rows(Stream& stream, const StreamGate& job, float* sums) {
  using namespace few_rows;
  const StreamWrite& write = job.streams;
  const Plan plan{job, sums, ceil_div(write.width(), kSlice)};
  if (job.out.count > kGatedRows || job.out.dtype == DType::Float32 || write.streams > kMostStreams || write.mixes ||
      write.streams * plan.slices > kGatedSlices || plan.outputs() > kMostRank)
    return false;
  with_16_bit_type(job.out.dtype, [&]<class T>(T) {
    with_ceiling<1, kGatedRows>(job.out.count, [&](auto rows) {
      constexpr int kRows = decltype(rows)::value;
      stream.launch(down_kernel<T, kRows>,
                    {dim3(ceil_div(plan.outputs(), kDownOutputs), write.streams * plan.slices), kDownThreads}, plan);
      constexpr int kInputs = kPiece * kStreamLanes;
      with_ceiling<5, kMostRank / kInputs>(ceil_div(job.down.weight.outputs, kInputs), [&](auto pieces) {
        stream.launch(up_kernel<T, kRows, decltype(pieces)::value>,
                      {dim3(write.width() / (kUpThreads / kWarp)), kUpThreads}, plan);
      });
    });
  });
  return true;
}

}  // namespace shardwise::cuda
