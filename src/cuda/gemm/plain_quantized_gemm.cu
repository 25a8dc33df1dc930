// Quantised weights as floats: the small-M kernel without tensor cores, and bands for cuBLASLt.

#include "cuda/gemm/quantized_reader.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kExpandingWarps = 8;

/// A warp takes a tile.
template <class T, WeightFormat kOwn>
__global__ void expand_kernel(Matrix from, T* to) {
  using Codes = LaneCodes<kOwn>;
  const int block = static_cast<int>(blockIdx.y) * kExpandingWarps + warp_index();
  const int first_row = static_cast<int>(blockIdx.x) * kTileBlocks;
  pdl_launch_dependents();
  Codes codes{};
  codes.load(typename Codes::Source(from, first_row, block), 0, from.scales, block * kBlockInputs,
             block * kBlockInputs < from.inputs);
  codes = codes.in_pieces();
  pdl_wait();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = first_row + i / 2 * 8 + lane_index() / 4;
    const int column = block * kBlockInputs + i % 2 * kBlockInputs / 2 + lane_index() % 4 * 8;
    const Pack<float, 8> values = codes.template floats<8>(i % 2, i / 2, 0);
    Pack<T, 8> rounded;
#pragma unroll
    for (int k = 0; k < 8; ++k) rounded.at[k] = T(values.at[k]);
    if (column < from.inputs) *reinterpret_cast<Pack<T, 8>*>(to + ptrdiff_t{row} * from.inputs + column) = rounded;
  }
}

}  // namespace

void plain_quantized_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out) {
  using namespace skinny;
  const Arguments arguments{in, layer, order, out};
  with_quantized_format(layer.weight.format, [&]<WeightFormat kOwn>() {
    with_type(in.dtype, [&]<class T>(T) {
      if (rows_together(in, layer) == 1) return launch<Quantized<PlainSums<T, 16, 1, 4>, kOwn>>(stream, arguments);
      launch<Quantized<PlainSums<T, 16, 4, 2>, kOwn>>(stream, arguments);
    });
  });
}

void expand_weights(Stream& stream, const Matrix& from, std::byte* to) {
  const dim3 grid(from.outputs / kTileBlocks, ceil_div(from.width(), kExpandingWarps));
  with_quantized_format(from.format, [&]<WeightFormat kOwn>() {
    with_type(from.dtype, [&]<class T>(T) {
      stream.launch(expand_kernel<T, kOwn>, {grid, kExpandingWarps * kWarp}, from, reinterpret_cast<T*>(to));
    });
  });
}

}  // namespace shardwise::cuda
