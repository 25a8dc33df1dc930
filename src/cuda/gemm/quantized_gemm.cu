// The small-M kernel for quantised weights, on tensor cores.

#include "cuda/gemm/quantized_reader.cuh"

namespace shardwise::cuda {
namespace {

using namespace skinny;

// Where blocks come in several rounds, many shallow ones hide each other's start and end.
template <class T, WeightFormat kOwn, bool kAsTiled>
void launch_on_tensor_cores(Stream& stream, const Arguments& arguments) {
  constexpr int kShallowBlocks = kAsTiled || has_group_scales(kOwn) ? 3 : 4;  // Which their registers allow.
  const bool one_round = count_token_tiles(1, arguments.layer, 8) * arguments.layer.outputs() / kTileBlocks <=
                         2 * stream.multiprocessors();
  if (rows_together(arguments.in, arguments.layer) > 8)
    return launch<Quantized<TensorCoreSums<T, 16, 16, 4, kAsTiled>, kOwn, 2>>(stream, arguments);
  if (one_round) return launch<Quantized<TensorCoreSums<T, 16, 8, 4, kAsTiled>, kOwn, 2>>(stream, arguments);
  launch<Quantized<TensorCoreSums<T, 16, 8, 2, kAsTiled>, kOwn, kShallowBlocks>>(stream, arguments);
}

}  // namespace

void quantized_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order) {
  if (!has_tensor_cores(stream, in.dtype)) return plain_quantized_gemm(stream, in, layer, order, out);
  const Arguments arguments{in, layer, order, out, false, following_each(in, layer, out)};
  with_quantized_format(layer.weight.format, [&]<WeightFormat kOwn>() {
    with_16_bit_type(in.dtype, [&]<class T>(T) {
      if (keeps_order && stream.has_warpgroups()) return launch_on_tensor_cores<T, kOwn, true>(stream, arguments);
      launch_on_tensor_cores<T, kOwn, false>(stream, arguments);
    });
  });
}

}  // namespace shardwise::cuda
