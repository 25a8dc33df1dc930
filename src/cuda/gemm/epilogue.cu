// What a linear layer does after a product that could not do it itself.

#include "cuda/gemm/launchers.hpp"
#include "cuda/kernels/activation.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kEpilogueThreads = 256;
constexpr int kQuads = 2;  // A thread's share: one group of gate rows, and 16 bytes of a 16-bit type.
static_assert(4 * kQuads == kGateGroup);

template <class T, class In, class Out>
__global__ void epilogue_kernel(Partials product, Linear layer, Rows out) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.y);
  const int first = (static_cast<int>(blockIdx.x) * kEpilogueThreads + thread_index()) * kGateGroup;
  if (first >= out.width) return;
  const auto biased = [&](int column) {
    Float4 sum = load_float4(product.first.row<In>(row) + column);
    if constexpr (std::is_same_v<In, float>) {
#pragma unroll 4
      for (int part = 1; part < product.count; ++part)
        sum = sum + load_float4(product.first.row<In>(part * out.count + row) + column);
    }
    return sum + load_float4_or_zero<T>(layer.bias, column);
  };
  const int column = layer.gated ? gate_row(first) : first;
  Float4 values[kQuads];
  Float4 ups[kQuads];
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    values[quad] = biased(column + 4 * quad);
    ups[quad] = layer.gated ? biased(column + 4 * quad + kGateGroup) : Float4{{1, 1, 1, 1}};
  }
  apply_gate(layer, values, ups);
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) store_float4(out.row<Out>(row) + first + 4 * quad, values[quad]);
}

}  // namespace

void linear_epilogue(Stream& stream, Partials product, const Linear& layer, Rows out) {
  with_type(layer.weight.dtype, [&]<class T>(T) {
    const auto from_floats =
        out.dtype == DType::Float32 ? epilogue_kernel<T, float, float> : epilogue_kernel<T, float, T>;
    stream.launch(product.first.dtype == DType::Float32 ? from_floats : epilogue_kernel<T, T, T>,
                  {dim3(ceil_div(out.width, kGateGroup * kEpilogueThreads), out.count), kEpilogueThreads}, product,
                  layer, out);
  });
}

}  // namespace shardwise::cuda
