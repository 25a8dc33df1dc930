// The small kernels that open a step and move its rows about.

#include "cuda/kernels/codes.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void stage_kernel(const int32_t* from, int32_t* to, int words, int row_count, const int32_t* sampled) {
  static_assert(offsetof(BatchRow, token) == 0);
  constexpr int kRowWords = sizeof(BatchRow) / sizeof(int32_t);
  const int index = static_cast<int>(blockIdx.x) * kThreads + thread_index();
  if (index >= words) return;
  const int32_t word = __ldcv(from + index);
  const bool is_token = index < row_count * kRowWords && index % kRowWords == 0;
  to[index] = is_token && word < 0 ? sampled[~word] : word;
}

/// Four columns of a row, or zeros if another rank holds it.
template <class T>
__device__ Quad look_up(const Table& table, int id, int column) {
  if (!table.ids.contains(id)) return {};
  const Matrix& matrix = table.weight;
  if (matrix.is_quantized()) return load_weights<8>(matrix, id - table.ids.begin, column);
  return load_quad(reinterpret_cast<const T*>(matrix.data) + ptrdiff_t{id - table.ids.begin} * matrix.inputs + column);
}

template <class T, class Out>
__global__ void embed_kernel(Step step, Table tokens, Table positions, Rows addend, Rows out) {
  release_next_kernel();
  const int row = static_cast<int>(blockIdx.x);
  const int column = 4 * (static_cast<int>(blockIdx.y) * kThreads + thread_index());
  Quad sum{};
  if (row < step.row_count && column < out.width) {
    sum = look_up<T>(tokens, step.rows[row].token, column) + look_up<T>(positions, step.rows[row].position_id, column);
  }
  wait_for_inputs();
  if (column >= out.width) return;
  if (row < addend.count) sum = sum + load_quad(addend.row<float>(row) + column);
  store_quad(out.row<Out>(row) + column, sum);
}

__global__ void angles_kernel(Step step, const float* frequencies, Rows out) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  for (int pair = thread_index(); 2 * pair < out.width; pair += block_threads()) {
    float2 angle;
    sincosf(static_cast<float>(step.rows[row].position_id) * frequencies[pair], &angle.y, &angle.x);
    reinterpret_cast<float2*>(out.row<float>(row))[pair] = angle;
  }
}

__global__ void select_kernel(Step step, Rows in, Rows out) {
  begin_kernel();
  const int index = static_cast<int>(blockIdx.x);
  const auto* from = reinterpret_cast<const uint4*>(in.at(step.outputs[index].row, 0));
  auto* to = reinterpret_cast<uint4*>(out.at(index, 0));
  const auto count = static_cast<int>(in.width * size_of(in.dtype) / sizeof(uint4));
  for (int i = thread_index(); i < count; i += kThreads) to[i] = from[i];
}

}  // namespace

void stage_step(Queue& queue, const std::byte* from, std::byte* to, size_t bytes, int row_count,
                const int32_t* sampled) {
  const auto words = static_cast<int>(bytes / sizeof(int32_t));
  queue.fence();
  queue.launch(stage_kernel, {dim3(ceil_div(words, kThreads)), kThreads}, reinterpret_cast<const int32_t*>(from),
               reinterpret_cast<int32_t*>(to), words, row_count, sampled);
  queue.fence();  // Kernels read the description before they wait for their inputs.
}

void embed(Queue& queue, const Step& step, const Table& tokens, const Table& positions, Rows addend, Rows out) {
  with_type(tokens.ids.size() > 0 ? tokens.weight.dtype : positions.weight.dtype, [&]<class T>(T) {
    const LaunchShape shape{dim3(out.count, ceil_div(out.width, 4 * kThreads)), kThreads};
    // A rank that holds no row of either table writes zeros, which are the same in both 16-bit types.
    using Narrow = std::conditional_t<std::is_same_v<T, float>, __half, T>;
    queue.launch(out.dtype == DType::Float32 ? embed_kernel<T, float> : embed_kernel<T, Narrow>, shape, step, tokens,
                 positions, addend, out);
  });
}

void rotary_angles(Queue& queue, const Step& step, const float* frequencies, Rows out) {
  queue.launch(angles_kernel, {dim3(out.count), 2 * kWarp}, step, frequencies, out);
}

void select_outputs(Queue& queue, const Step& step, Rows in, Rows out) {
  queue.launch(select_kernel, {dim3(step.output_count), kThreads}, step, in, out);
}

}  // namespace shardwise::cuda
