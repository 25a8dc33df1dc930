// Rounds a product's inputs to fp8.

#include <cuda_fp8.h>

#include "cuda/gemm/launchers.hpp"
#include "cuda/kernels/common.cuh"

namespace shardwise::cuda {
namespace {

/// The power of two that brings a size into (224, 448]. NaN if that is not finite.
__device__ float fp8_scale(float largest) {
  constexpr uint32_t kToNextPower = 0x1fffff;  // Carries into the exponent from above 1.75 on.
  const int exponent = static_cast<int>((__float_as_uint(largest) + kToNextPower) >> 23) - 8;
  return isfinite(largest) ? __uint_as_float(max(exponent, 1) << 23) : NAN;
}

/// Four inputs, in the order of a word of codes.
template <class T>
__device__ uint32_t fp8_word(const T* values, float inverse) {
  const auto two = [&](int first) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2(
        {static_cast<float>(values[first]) * inverse, static_cast<float>(values[first + 2]) * inverse}, __NV_SATFINITE,
        __NV_E4M3);
  };
  return two(0) | two(1) << 16;
}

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

  uint32_t sizes = 0;  // As bits, NaN is larger than any number.
  for_each_piece([&](int, const Sixteen& values) {
#pragma unroll
    for (const uint32_t pair : bits_as<Pack<uint32_t, 8>>(values).at) sizes = __vmaxu2(sizes, pair & 0x7fff7fff);
  });
  const uint32_t largest =
      reduce_block(max(sizes >> 16, sizes & 0xffff), [](uint32_t a, uint32_t b) { return max(a, b); }, 0U);
  const float scale = fp8_scale(static_cast<float>(bits_as<T>(static_cast<uint16_t>(largest))));
  if (thread_index() == 0) out.scales[blockIdx.x] = scale;

  const float inverse = 1 / scale;
  auto* row = reinterpret_cast<uint2*>(out.codes + size_t{blockIdx.x} * out.width);
  for_each_piece([&](int piece, const Sixteen& values) {
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      row[piece / 2 * 4 + 2 * word + piece % 2] = {fp8_word(values.at + 4 * word, inverse),
                                                   fp8_word(values.at + 8 + 4 * word, inverse)};
    }
  });
}

}  // namespace

Fp8Inputs round_to_fp8(Stream& stream, Rows in, std::byte* scratch) {
  const int width = round_up(in.width, 32);
  const Fp8Inputs out{scratch, reinterpret_cast<float*>(scratch + size_t{1} * in.count * width), in.count, width};
  const int threads = min_of(round_up(width / 16, kWarp), 1024);
  with_16_bit_type(in.dtype, [&]<class T>(T) { stream.launch(round_kernel<T>, {dim3(in.count), threads}, in, out); });
  return out;
}

}  // namespace shardwise::cuda
