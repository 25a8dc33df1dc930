// The small-M kernel for quantised weights, on tensor cores.

#include "cuda/gemm/quantized_reader.cuh"

namespace shardwise::cuda {
namespace {

using namespace skinny;

// Where blocks come in several rounds, many shallow ones hide each other's start and end.
template <class T, WeightFormat kOwn, bool kAsTiled, bool kIsCoarse = false>
void launch_for_few(Stream& stream, const Arguments& arguments) {
  const bool one_round = count_token_tiles(1, arguments.layer, 8) * arguments.layer.outputs() / kTileBlocks <=
                         g_tune[2] * stream.multiprocessors();
  if (one_round) return launch<Quantized<TensorCoreSums<T, 16, 8, 4, kAsTiled>, kOwn, 2, kIsCoarse>>(stream, arguments);
  constexpr bool kIsLarge =
      kAsTiled || (kBlocksOf<kOwn>.has_group_scales && kOwn != WeightFormat::Nvfp4 && !kIsCoarse);  // In registers.
  launch<Quantized<TensorCoreSums<T, 16, 8, 2, kAsTiled>, kOwn, kIsLarge ? 3 : 4, kIsCoarse>>(stream, arguments);
}

template <class T, WeightFormat kOwn>
void launch_on_tensor_cores(Stream& stream, const Arguments& arguments, bool keeps_order) {
  const int rows = rows_together(arguments.in, arguments.layer);
  if (keeps_order && stream.has_warpgroups()) {
    if (rows <= 8) return launch_for_few<T, kOwn, true>(stream, arguments);
    return launch<Quantized<TensorCoreSums<T, 16, 16, 4, true>, kOwn, 2>>(stream, arguments);
  }
  if (rows > 16 && !keeps_order) return launch<Quantized<TensorCoreSums<T, 64, 32, 2>, kOwn, 1>>(stream, arguments);
  constexpr bool kMayBeCoarse = kOwn == WeightFormat::AffineInt4;
  if (kMayBeCoarse && arguments.layer.weight.scales.shift >= 6) {
    if (rows <= 8) return launch_for_few<T, kOwn, false, kMayBeCoarse>(stream, arguments);
    return launch<Quantized<TensorCoreSums<T, 16, 16, 4>, kOwn, 2, kMayBeCoarse>>(stream, arguments);
  }
  if (rows <= 8) return launch_for_few<T, kOwn, false>(stream, arguments);
  launch<Quantized<TensorCoreSums<T, 16, 16, 4>, kOwn, 2>>(stream, arguments);
}

}  // namespace

int g_tune[16] = {0, 0, 2};

void quantized_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order) {
  if (!has_tensor_cores(stream, in.dtype)) return plain_quantized_gemm(stream, in, layer, order, out);
  const bool ends_block = out.dtype != in.dtype;
  const Arguments arguments{
      .in = in,
      .layer = layer,
      .order = order,
      .out = out,
      .following_each =
          layer.has_experts()
              ? 0
              : static_cast<int>(min_of(size_t(g_tune[ends_block ? 1 : 3]) << 20, layer.following_bytes) / 16384 * 128),
      .prefetched_blocks = g_tune[0]};
  with_quantized_format(layer.weight.format, [&]<WeightFormat kOwn>() {
    with_16_bit_type(in.dtype, [&]<class T>(T) { launch_on_tensor_cores<T, kOwn>(stream, arguments, keeps_order); });
  });
}

}  // namespace shardwise::cuda
