// Copies weights from a caller's memory on the same GPU.

#include "cuda/kernels/common.cuh"
#include "cuda/kernels/launchers.hpp"

namespace shardwise::cuda {
namespace {

// A block takes a tile of this many rows and a warp's columns, so that it uses whole sectors of a transposed source
// too.
constexpr int kCopiedRows = 16;
constexpr int kCopiedPack = 8;

template <class From, class To, int kWidth>
__global__ void __launch_bounds__(kCopiedRows* kWarp) strided_copy_kernel(StridedCopy copy, int tiles_across) {
  const auto tile = static_cast<int>(blockIdx.x);
  const int row = tile / tiles_across * kCopiedRows + warp_index();
  const int column = (tile % tiles_across * kWarp + lane_index()) * kWidth;
  if (row >= copy.rows.count || column >= copy.columns.count) return;
  const auto in = *reinterpret_cast<const Pack<From, kWidth>*>(copy.source(row, column));
  Pack<To, kWidth> out;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) out.at[i] = To(static_cast<float>(in.at[i]));
  *reinterpret_cast<Pack<To, kWidth>*>(copy.target(row, column)) = out;
}

}  // namespace

// The fences keep it from overlapping other kernels, which read weights before they wait.
void copy_strided(Stream& stream, const StridedCopy& copy) {
  const int width = copy.moves_in_packs(kCopiedPack) ? kCopiedPack : 1;
  const int across = ceil_div(copy.columns.count, kWarp * width);
  const LaunchShape shape{dim3(across * ceil_div(copy.rows.count, kCopiedRows)), kCopiedRows * kWarp};
  stream.fence();
  with_type(copy.from.dtype, [&]<class From>(From) {
    with_type(copy.to.dtype, [&]<class To>(To) {
      stream.launch(width > 1 ? strided_copy_kernel<From, To, kCopiedPack> : strided_copy_kernel<From, To, 1>, shape,
                    copy, across);
    });
  });
  stream.fence();
}

}  // namespace shardwise::cuda
