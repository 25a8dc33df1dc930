// A lone rank's residual and norm, for hundreds of rows. A block takes a row. It keeps nothing else in registers, so
// that a multiprocessor has many rows on their way.

#include "cuda/gemm/fp8_words.cuh"
#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kRowQuads = 4;  // For a thread.
constexpr int kRowThreads = 512;

__device__ __forceinline__ int column_of(int quad) { return 4 * (quad * block_threads() + thread_index()); }

/// Takes a layer norm's mean off, and returns the factor that norms the rest.
__device__ __forceinline__ float centre(Float4 (&x)[kRowQuads], const Norm& norm) {
  const WholeBlock block;
  const float share = 1.0F / static_cast<float>(norm.width);
  float sum = 0;
  if (norm.kind == NormKind::Layer) {
#pragma unroll
    for (int i = 0; i < 4 * kRowQuads; ++i) sum += x[i / 4].at[i % 4];
    const float mean = block.sum(sum) * share;
#pragma unroll
    for (int i = 0; i < 4 * kRowQuads; ++i) x[i / 4].at[i % 4] -= column_of(i / 4) + i % 4 < norm.width ? mean : 0;
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 4 * kRowQuads; ++i) squares = fmaf(x[i / 4].at[i % 4], x[i / 4].at[i % 4], squares);
  return rsqrtf(fmaf(block.sum(squares), share, norm.epsilon));
}

template <class T, bool kAdds>
__global__ void __launch_bounds__(kRowThreads, kAdds ? 2 : 3)
    many_rows_kernel(Rows partials, const ResidualUpdate update, Fp8Inputs rounded) {
  const auto row = static_cast<int>(blockIdx.x);
  const int width = update.residual.width;
  float* residual = settled(update.residual.row<float>(row));
  const auto load = [&](const float* from, int quad) {
    return bits_as<Float4>(load_cached(from + column_of(quad), column_of(quad) < width));
  };
  begin_kernel();
  Float4 x[kRowQuads];
  Float4 terms[kRowQuads];
#pragma unroll
  for (int i = 0; i < kRowQuads; ++i) {
    x[i] = load(residual, i);
    if (kAdds) terms[i] = load(partials.row<float>(row), i);
  }
#pragma unroll
  for (int i = 0; i < kRowQuads && kAdds; ++i) {
    if (column_of(i) >= width) break;
    x[i] = x[i] + (terms[i] + load_float4_or_zero<T>(update.biases[0], column_of(i)));
    store_float4(residual + column_of(i), x[i]);
  }

  const Norm& norm = update.norm;
  const float scale = centre(x, norm);
  Pack<T, 4> normed[kRowQuads] = {};
  uint32_t sizes = 0;
#pragma unroll
  for (int i = 0; i < kRowQuads; ++i) {
    if (column_of(i) >= width) break;
    const Float4 weight = load_float4_or_zero<T>(norm.weight, column_of(i));
    const Float4 bias = load_float4_or_zero<T>(norm.bias, column_of(i));
#pragma unroll
    for (int j = 0; j < 4; ++j) normed[i].at[j] = T(fmaf(x[i].at[j] * scale, weight.at[j] + norm.offset, bias.at[j]));
    *reinterpret_cast<Pack<T, 4>*>(update.normed.row<T>(row) + column_of(i)) = normed[i];
    sizes = larger_sizes(sizes, bits_as<Pack<uint32_t, 2>>(normed[i]));
  }
  if (rounded.codes == nullptr) return;
  const float inverse = settle_scale<T>(sizes, rounded);
  auto* words = reinterpret_cast<uint32_t*>(rounded.codes + size_t{1} * row * rounded.width);
#pragma unroll
  for (int i = 0; i < kRowQuads; ++i) {
    if (column_of(i) < rounded.width) words[place_of_quad(column_of(i) / 4)] = fp8_word(normed[i].at, inverse);
  }
}

}  // namespace

bool is_usual_update(const ResidualUpdate& update) {
  return update.normed.dtype != DType::Float32 && update.residual.width <= 4 * kRowQuads * kRowThreads &&
         update.norm.weight != nullptr && !update.norm.replaces_residual && !update.starts_residual &&
         update.biases[1] == nullptr && update.sum_norm.weight == nullptr && update.scales == nullptr &&
         update.branch_scale == 1 && update.residual_scale == nullptr;
}

void update_many_rows(Stream& stream, Partials mine, const ResidualUpdate& update, const Fp8Inputs& rounded) {
  const int threads = round_up(ceil_div(update.residual.width, 4 * kRowQuads), kWarp);
  with_16_bit_type(update.normed.dtype, [&]<class T>(T) {
    stream.launch(mine.count > 0 ? many_rows_kernel<T, true> : many_rows_kernel<T, false>,
                  {dim3(update.residual.count), threads}, mine.first, update, rounded);
  });
}

}  // namespace shardwise::cuda
