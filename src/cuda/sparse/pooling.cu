// Heads that are normed and rotated by themselves, and the keys of groups of tokens. A block takes one head of one row.

#include "cuda/attention/cache_codes.cuh"
#include "cuda/sparse/launchers.hpp"

namespace shardwise::cuda {
namespace pooling {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void turn_kernel(const HeadTurn turn, Rows heads) {
  __shared__ float head[kMaxHeadSize];
  begin_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  T* own = heads.row<T>(row) + blockIdx.y * turn.head_stride;
  for (int d = thread_index(); d < turn.head_stride; d += block_threads()) head[d] = static_cast<float>(own[d]);
  turn.apply<T>(WholeBlock{}, turn.angles_of(row), head);
  for (int d = thread_index(); d < turn.head_stride; d += block_threads()) own[d] = T(head[d]);
}

template <class T>
__global__ void pool_kernel(const Step step, const KeyPool pool, Rows in) {
  __shared__ Float4 shared[kMaxHeadSize / 4];
  begin_kernel();
  float* key = shared[0].at;
  const auto index = static_cast<int>(blockIdx.x);
  if (!KeyPooler<T, WholeBlock>{{}, step, pool, in, index}.run(key)) return;
  const PooledKeys& keys = pool.keys;
  const BatchRow& row = step.rows[index];
  std::byte* to = keys.rows.row(step, row, row.position / keys.rows.ratio);
  if (!keys.has_codes()) {
    for (int d = thread_index(); d < keys.head_stride; d += block_threads()) reinterpret_cast<T*>(to)[d] = T(key[d]);
  } else if (warp_index() == 0) {
    store_head(key, keys.head_stride, reinterpret_cast<CacheCode*>(to),
               reinterpret_cast<CacheScale*>(to + keys.head_stride));
  }
}

}  // namespace
}  // namespace pooling

void turn_heads(Stream& stream, const HeadTurn& turn, Rows heads) {
  with_type(heads.dtype, [&]<class T>(T) {
    stream.launch(pooling::turn_kernel<T>, {dim3(heads.count, heads.width / turn.head_stride), pooling::kThreads}, turn,
                  heads);
  });
}

void pool_keys(Stream& stream, const Step& step, const KeyPool& pool, Rows in) {
  const int threads = round_up(pool.keys.head_stride, kWarp);
  with_type(in.dtype, [&]<class T>(T) {
    stream.launch(pooling::pool_kernel<T>, {dim3(step.row_count), threads}, step, pool, in);
  });
}

}  // namespace shardwise::cuda
