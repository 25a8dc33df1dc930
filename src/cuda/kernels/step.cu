// The small kernels that open a step and move its rows about.

#include "cuda/kernels/activation.cuh"
#include "cuda/kernels/codes.cuh"
#include "cuda/kernels/launchers.hpp"

namespace shardwise::cuda {
namespace {

constexpr int kThreads = 256;

/// A thread copies 16 bytes.
__global__ void stage_kernel(const int4* from, int4* to, int count, int row_count, const SequenceSlot* slots) {
  static_assert(sizeof(RowToken) == sizeof(int4) && sizeof(BatchRow) % sizeof(int4) == 0);
  constexpr int kRowPieces = sizeof(BatchRow) / sizeof(int4);
  const int index = static_cast<int>(blockIdx.x) * kThreads + thread_index();
  if (index >= count) return;
  const int4 words = __ldcv(from + index);
  const bool starts_row = index < kRowPieces * row_count && index % kRowPieces == 0;
  to[index] = starts_row ? bits_as<int4>(propose(bits_as<RowToken>(words), slots)) : words;
}

/// Four columns of a row, or zeros if another rank holds it.
template <class T>
__device__ Float4 look_up(const Table& table, int id, int column) {
  if (!table.ids.contains(id)) return {};
  const Matrix& matrix = table.weight;
  if (matrix.is_quantized()) return load_int8_weights(matrix, id - table.ids.begin, column);
  return load_float4(reinterpret_cast<const T*>(matrix.data) + ptrdiff_t{id - table.ids.begin} * matrix.inputs +
                     column);
}

template <class T, class Out>
__global__ void embed_kernel(Step step, Tables tables, Rows addend, Rows out) {
  pdl_launch_dependents();
  const int row = static_cast<int>(blockIdx.x);
  const int column = 4 * (static_cast<int>(blockIdx.y) * kThreads + thread_index());
  Float4 sum{};
  if (row < step.row_count && column < out.width) {
    const BatchRow own = step.rows[row];
    sum = look_up<T>(tables.tokens, own.token, column) * tables.token_scale +
          look_up<T>(tables.token_types, own.token_type, column) +
          look_up<T>(tables.positions, own.position_id, column);
  }
  pdl_wait();
  if (column >= out.width) return;
  if (row < addend.count) sum = sum + load_float4(addend.row<float>(row) + column);
  store_float4(out.row<Out>(row) + column, sum);
}

__global__ void angles_kernel(Step step, Rotary rotary, Rows out) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  for (int pair = thread_index(); 2 * pair < out.width; pair += block_threads()) {
    float2 angle;
    sincosf(rotary.angle(step.rows[row], pair, out.width / 2), &angle.y, &angle.x);
    reinterpret_cast<float2*>(out.row<float>(row))[pair] = {rotary.gain * angle.x, rotary.gain * angle.y};
  }
}

__global__ void select_kernel(Step step, Rows in, Rows out) {
  begin_kernel();
  const int index = static_cast<int>(blockIdx.x);
  copy_row(in.rows(step.outputs[index].row, 1), out.rows(index, 1));
}

__global__ void cap_kernel(Rows logits, float scale, float cap) {
  begin_kernel();
  const int column = 4 * (static_cast<int>(blockIdx.x) * kThreads + thread_index());
  if (column >= logits.width) return;
  float* place = logits.row<float>(static_cast<int>(blockIdx.y)) + column;
  Float4 values = load_float4(place);
#pragma unroll
  for (float& value : values.at) value = cap > 0 ? capped(value * scale, cap) : value * scale;
  store_float4(place, values);
}

template <class T>
__global__ void gate_kernel(Gating gating, Rows factors, Rows values) {
  begin_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  const int column = 4 * (static_cast<int>(blockIdx.y) * kThreads + thread_index());
  if (column >= values.width) return;
  const Float4 factor = load_float4(factors.row<T>(row) + column);
  Float4 quad = load_float4(values.row<T>(row) + column) * gating.scale;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    quad.at[i] = gating.sigmoid ? weigh_by_sigmoid(quad.at[i], factor.at[i]) : quad.at[i] * factor.at[i];
  store_float4(values.row<T>(row) + column, quad);
}

/// A recurrent state has hundreds of pages, too many for a call each.
struct PageList {
  static constexpr size_t kMost = 128;
  const uint4* from[kMost];
  uint4* to[kMost];
};

constexpr int kCopiedEach = 4;

__global__ void copy_kernel(const PageList list, size_t count) {
  begin_kernel();
  const size_t first = size_t{blockIdx.x} * kThreads * kCopiedEach + threadIdx.x;
  uint4 pieces[kCopiedEach];
#pragma unroll
  for (size_t i = 0; i < kCopiedEach; ++i) {
    if (first + i * kThreads < count) pieces[i] = list.from[blockIdx.y][first + i * kThreads];
  }
#pragma unroll
  for (size_t i = 0; i < kCopiedEach; ++i) {
    if (first + i * kThreads < count) list.to[blockIdx.y][first + i * kThreads] = pieces[i];
  }
}

}  // namespace

void stage_step(Stream& stream, const std::byte* from, std::byte* to, size_t bytes, int row_count,
                const SequenceSlot* slots) {
  const auto count = static_cast<int>(bytes / sizeof(int4));
  stream.fence();
  stream.launch(stage_kernel, {dim3(ceil_div(count, kThreads)), kThreads}, reinterpret_cast<const int4*>(from),
                reinterpret_cast<int4*>(to), count, row_count, slots);
  stream.fence();  // Kernels read the description before they wait for their inputs.
}

void embed(Stream& stream, const Step& step, const Tables& tables, Rows addend, Rows out) {
  with_type((tables.tokens.ids.size() > 0      ? tables.tokens
             : tables.positions.ids.size() > 0 ? tables.positions
                                               : tables.token_types)
                .weight.dtype,
            [&]<class T>(T) {
              const LaunchShape shape{dim3(out.count, ceil_div(out.width, 4 * kThreads)), kThreads};
              // A rank that holds no row of any table writes zeros, which are the same in both 16-bit types.
              using Narrow = std::conditional_t<std::is_same_v<T, float>, __half, T>;
              stream.launch(out.dtype == DType::Float32 ? embed_kernel<T, float> : embed_kernel<T, Narrow>, shape, step,
                            tables, addend, out);
            });
}

void rotary_angles(Stream& stream, const Step& step, const Rotary& rotary, Rows out) {
  stream.launch(angles_kernel, {dim3(out.count), 2 * kWarp}, step, rotary, out);
}

void cap_logits(Stream& stream, Rows logits, float scale, float cap) {
  stream.launch(cap_kernel, {dim3(ceil_div(logits.width, 4 * kThreads), logits.count), kThreads}, logits, scale, cap);
}

void gate(Stream& stream, const Gating& gating, Rows factors, Rows values) {
  with_type(values.dtype, [&]<class T>(T) {
    stream.launch(gate_kernel<T>, {dim3(values.count, ceil_div(values.width, 4 * kThreads)), kThreads}, gating, factors,
                  values);
  });
}

void copy_pages(Stream& stream, std::span<const PageCopy> copies, std::span<std::byte* const> addresses, size_t bytes) {
  const size_t count = bytes / sizeof(uint4);
  stream.fence();
  for (; !copies.empty(); copies = copies.subspan(min_of(copies.size(), PageList::kMost))) {
    PageList list{};
    const size_t pages = min_of(copies.size(), PageList::kMost);
    for (size_t i = 0; i < pages; ++i) {
      list.from[i] = reinterpret_cast<const uint4*>(addresses[copies[i].from]);
      list.to[i] = reinterpret_cast<uint4*>(addresses[copies[i].to]);
    }
    stream.launch(copy_kernel, {dim3(ceil_div<size_t>(count, kThreads * kCopiedEach), pages), kThreads}, list, count);
  }
  stream.fence();
}

void select_outputs(Stream& stream, const Step& step, Rows in, Rows out) {
  stream.launch(select_kernel, {dim3(step.output_count), kThreads}, step, in, out);
}

}  // namespace shardwise::cuda
