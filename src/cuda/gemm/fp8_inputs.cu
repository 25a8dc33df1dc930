// Rounds a product's inputs to fp8.

#include "cuda/gemm/fp8_words.cuh"

namespace shardwise::cuda {
namespace {

/// A block takes a row, and a thread 16 inputs at a time. It keeps its first ones in registers.
template <class T>
__global__ void __launch_bounds__(1024) round_kernel(Rows in, Fp8Inputs out) {
  using Sixteen = Pack<T, 16>;
  begin_kernel();
  const auto load = [&](int piece) {
    const uint4* from = in.row<uint4>(0) + blockIdx.x * in.stride / 8 + 2 * piece;
    return 16 * piece < in.width ? bits_as<Sixteen>(Pack<uint4, 2>{{from[0], from[1]}})
                                 : bits_as<Sixteen>(Pack<uint4, 2>{});
  };
  const Sixteen first = load(thread_index());
  const auto for_each_piece = [&](auto visit) {
    for (int piece = thread_index(); 16 * piece < out.width; piece += block_threads())
      visit(piece, piece == thread_index() ? first : load(piece));
  };

  uint32_t sizes = 0;
  for_each_piece([&](int, const Sixteen& values) { sizes = larger_sizes(sizes, bits_as<Pack<uint32_t, 8>>(values)); });
  const float inverse = settle_scale<T>(sizes, out);
  auto* row = reinterpret_cast<uint2*>(out.codes + size_t{blockIdx.x} * out.width);
  for_each_piece([&](int piece, const Sixteen& values) {
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      row[place_of_quad(4 * piece + word) / 2] = {fp8_word(values.at + 4 * word, inverse),
                                                  fp8_word(values.at + 8 + 4 * word, inverse)};
    }
  });
}

}  // namespace

void round_to_fp8(Stream& stream, Rows in, const Fp8Inputs& out) {
  const int threads = min_of(round_up(out.width / 16, kWarp), 1024);
  with_16_bit_type(in.dtype, [&]<class T>(T) { stream.launch(round_kernel<T>, {dim3(in.count), threads}, in, out); });
}

}  // namespace shardwise::cuda
