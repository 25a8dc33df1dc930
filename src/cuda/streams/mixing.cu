// The kernels around the products of a stream mixer, for any number of rows.

#include "cuda/kernels/activation.cuh"
#include "cuda/streams/launchers.hpp"

namespace shardwise::cuda {
namespace mixing {
namespace {

constexpr int kThreads = 512;

/// Four columns of a stream, as a StreamWrite leaves them. `weight` is the stream's.
__device__ __forceinline__ Float4 written(const StreamWrite& job, int row, int stream, int column, float weight) {
  const int width = job.width();
  Float4 sum{};
  if (job.mixes) {
#pragma unroll 4
    for (int of = 0; of < job.streams; ++of)
      sum = sum + load_float4(job.from.row<float>(row) + of * width + column) * job.mixing(row, of, stream);
  } else if (!job.from.empty()) {
    sum = load_float4(job.from.row<float>(row) + stream * width + column);
  }
  return job.branch.empty() ? sum : sum + load_float4(job.branch.row<float>(row) + column) * weight;
}

template <class T>
__device__ __forceinline__ Float4 norm_weights(const Norm& norm, int column) {
  return load_float4_or_zero<T>(norm.weight, column) + Float4{{norm.offset, norm.offset, norm.offset, norm.offset}};
}

/// Grid x is the row. y is the stream, unless one norm spans all.
template <class T>
__global__ void __launch_bounds__(kThreads) write_kernel(const StreamWrite job) {
  begin_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  const int width = job.width();
  const Range streams = even_part(job.streams, static_cast<int>(gridDim.y), static_cast<int>(blockIdx.y));
  float* to = job.to.row<float>(row);
  float squares = 0;
  for (int stream = streams.begin; stream < streams.end; ++stream) {
    const float weight = job.weight(row, stream);
    for (int column = 4 * thread_index(); column < width; column += 4 * kThreads) {
      const Float4 values = written(job, row, stream, column, weight);
      store_float4(to + stream * width + column, values);
      for (const float value : values.at) squares = fmaf(value, value, squares);
    }
  }
  if (job.normed.empty()) return;
  const float scale =
      job.scale * rsqrtf(reduce_block(squares, Sum{}, 0.0F) / static_cast<float>(job.norm.width) + job.norm.epsilon);
  for (int stream = streams.begin; stream < streams.end; ++stream) {
    for (int column = stream * width + 4 * thread_index(); column < (stream + 1) * width; column += 4 * kThreads)
      store_float4(job.normed.row<T>(row) + column,
                   load_float4(to + column) * scale * norm_weights<T>(job.norm, column));
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) sum_kernel(Rows gates, Rows normed, Rows out) {
  begin_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  const int column = 4 * (static_cast<int>(blockIdx.y) * kThreads + thread_index());
  if (column >= out.width) return;
  Float4 sum{};
#pragma unroll 4
  for (int first = column; first < normed.width; first += out.width) {
    const Float4 gate = load_float4(gates.row<T>(row) + first);
    const Float4 value = load_float4(normed.row<T>(row) + first);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum.at[i] += weigh_by_sigmoid(value.at[i], gate.at[i]);
  }
  store_float4(out.row<T>(row) + column, sum);
}

/// For one warp. A lane holds one column of two lines of the matrix.
__device__ void write_weights(const StreamCollapse& job, int row) {
  static_assert(kMaxStreams * kMaxStreams == 2 * kWarp);
  const int column = lane_index() % kMaxStreams;
  const auto line = [](int half) { return lane_index() / kMaxStreams + half * kMaxStreams / 2; };
  const auto is_inside = [&](int half) { return column < job.streams && line(half) < job.streams; };
  float* to = job.weights.row<float>(row);
  float cells[2];
#pragma unroll
  for (int half = 0; half < 2; ++half)
    cells[half] = is_inside(half) ? job.logit(row, (2 + line(half)) * job.streams + column) : -FLT_MAX;
  if (lane_index() < job.streams) to[lane_index()] = job.logit(row, job.streams + lane_index());
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float largest = reduce_lanes<1, kMaxStreams / 2>(cells[half], Max{});
    cells[half] = is_inside(half) ? expf(cells[half] - largest) : 0;
  }
#pragma unroll 1
  for (int iteration = 0; iteration < job.iterations; ++iteration) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = reduce_lanes<1, kMaxStreams / 2>(cells[half], Sum{}) + (iteration == 0 ? 0 : job.epsilon);
      cells[half] = is_inside(half) ? __fdividef(cells[half], sum) + (iteration == 0 ? job.epsilon : 0) : 0;
    }
    const float sum = reduce_lanes<kMaxStreams>(cells[0] + cells[1], Sum{}) + job.epsilon;
#pragma unroll
    for (int half = 0; half < 2; ++half) cells[half] = is_inside(half) ? __fdividef(cells[half], sum) : 0;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (is_inside(half)) to[(1 + line(half)) * job.streams + column] = cells[half];
  }
}

/// Grid x is the row. Sinkhorn's iterations wait for each other, and so run in a block of their own.
template <class T>
__global__ void __launch_bounds__(kThreads) collapse_kernel(const StreamCollapse job) {
  __shared__ float reads[kMaxStreams];
  begin_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  if (blockIdx.y == 0) return job.write_out<T>(WholeBlock{}, row, reads);
  if (warp_index() == 0) write_weights(job, row);
}

}  // namespace
}  // namespace mixing

void write_streams(Stream& stream, const StreamWrite& job, DType dtype) {
  const dim3 grid(job.to.count, job.norm.width > job.width() ? 1 : job.streams);
  with_type(dtype, [&]<class T>(T) { stream.launch(mixing::write_kernel<T>, {grid, mixing::kThreads}, job); });
}

void sum_gated_streams(Stream& stream, Rows gates, Rows normed, Rows out) {
  const dim3 grid(out.count, ceil_div(out.width, 4 * mixing::kThreads));
  with_type(out.dtype,
            [&]<class T>(T) { stream.launch(mixing::sum_kernel<T>, {grid, mixing::kThreads}, gates, normed, out); });
}

void collapse_streams(Stream& stream, const StreamCollapse& job) {
  const dim3 grid(job.out.count, job.weights.empty() ? 1 : 2);
  with_type(job.out.dtype,
            [&]<class T>(T) { stream.launch(mixing::collapse_kernel<T>, {grid, mixing::kThreads}, job); });
}

}  // namespace shardwise::cuda
