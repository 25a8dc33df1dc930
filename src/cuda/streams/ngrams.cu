// Embeddings of hashed n-grams. The table lies in the host's memory, and a step reads its few rows across the bus.

#include "cuda/kernels/common.cuh"
#include "cuda/streams/launchers.hpp"

namespace shardwise::cuda {
namespace ngrams {
namespace {

constexpr int kThreads = 256;
constexpr int kRowThreads = 1024;

template <class T>
__global__ void embed_kernel(const Step step, const NgramTable table, Rows out) {
  begin_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  const int column = 4 * (static_cast<int>(blockIdx.y) * kThreads + thread_index());
  if (column >= out.width) return;
  const std::byte* from = nullptr;
  if (row < step.row_count) {
    if (column == 0) table.remember(step, row);
    from = table.row_for(step, row, column / table.weight.inputs);
  }
  store_float4(out.row<float>(row) + column, load_float4_or_zero<T>(from, column % table.weight.inputs));
}

/// Grid x is the row and y the stream.
template <class T, bool kConvolves>
__global__ void __launch_bounds__(kRowThreads) inject_kernel(const Step step, const NgramInjection job) {
  begin_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  const auto stream = static_cast<int>(blockIdx.y);
  kConvolves ? job.add_convolution<T>(WholeBlock{}, step, row, stream)
             : job.add_value<T>(WholeBlock{}, step, row, stream);
}

}  // namespace
}  // namespace ngrams

void embed_ngrams(Stream& stream, const Step& step, const NgramTable& table, Rows out) {
  const LaunchShape shape{dim3(out.count, ceil_div(out.width, 4 * ngrams::kThreads)), ngrams::kThreads};
  with_type(table.weight.dtype, [&]<class T>(T) { stream.launch(ngrams::embed_kernel<T>, shape, step, table, out); });
}

void inject_ngrams(Stream& stream, const Step& step, const NgramInjection& job) {
  const LaunchShape shape{dim3(step.row_count, job.streams), ngrams::kRowThreads};
  with_type(job.projected.dtype, [&]<class T>(T) {
    stream.launch(ngrams::inject_kernel<T, false>, shape, step, job);
    stream.launch(ngrams::inject_kernel<T, true>, shape, step, job);
  });
}

}  // namespace shardwise::cuda
