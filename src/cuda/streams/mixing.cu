// The kernels around the products of a stream mixer, for any number of rows.

#include "cuda/streams/streams.cuh"

namespace shardwise::cuda {
namespace mixing {
namespace {

constexpr int kThreads = 512;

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

struct OneWarp {
  __device__ int worker() const { return lane_index(); }
  __device__ int workers() const { return kWarp; }
  __device__ void sync() const { __syncwarp(); }
};

/// Grid x is the row. Sinkhorn's iterations wait for each other, and so run in a block of their own.
template <class T>
__global__ void __launch_bounds__(kThreads) collapse_kernel(const StreamCollapse job) {
  __shared__ float shared[kMaxStreams * kMaxStreams];
  begin_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  if (blockIdx.y == 0) return job.write_out<T>(WholeBlock{}, row, shared);
  if (warp_index() == 0) job.write_weights(OneWarp{}, row, shared);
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
