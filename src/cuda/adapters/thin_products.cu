// A block takes one tile of rows, which share their factors and are the 16 rows of a tensor-core instruction. A decode
// step waits on latency alone here, so each kernel has its factors in registers before it waits, and then needs one
// trip to L2.

#include "cuda/adapters/launchers.hpp"
#include "cuda/gemm/gemm.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kTileRows = AdapterTile::kRows;

enum class ThinForm : uint8_t { Plain, TensorCores };

/// A tile's row, or -1.
__device__ __forceinline__ int row_in(const AdapterTile& tile, int index) {
  return index < tile.count ? tile.rows[index] : -1;
}

/// For a block with nothing to do. The next kernel relies on this one ending after the one before.
__device__ __forceinline__ void leave_idle() {
  if (blockIdx.x == 0 && blockIdx.y == 0 && blockIdx.z == 0) pdl_wait();
}

constexpr int kShrinkThreads = kTileRows * kChunkRank;  // One for each result.
constexpr int kShrinkWarps = kShrinkThreads / kWarp;
constexpr int kShrinkDepth = 4;  // Slabs that a warp has in flight.

/// The thread's own result.
template <class T>
__device__ __forceinline__ float shrink_plainly(Rows in, const AdapterTile& tile, Rows a, const Leaf& slice) {
  const int row = row_in(tile, thread_index() / kChunkRank);
  const T* weights = a.row<T>(thread_index() % kChunkRank);
  Float4 sums{};
  pdl_wait();
  if (row < 0) return 0;
  for (const Range& run : slice.runs) {
#pragma unroll 4
    for (int k = run.begin; k < run.end; k += 4) {
      const Float4 inputs = load_float4(in.row<T>(row) + k);
      const Float4 factors = load_float4(weights + k);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.at[i] = fmaf(inputs.at[i], factors.at[i], sums.at[i]);
    }
  }
  return (sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]);
}

/// The same. Warps take the slabs in turn, counted from the slice's start, and their sums are then added in order.
template <class T>
__device__ __forceinline__ float shrink_on_tensor_cores(Rows in, const AdapterTile& tile, Rows a, const Leaf& slice) {
  __shared__ float by_warp[kShrinkWarps][kShrinkThreads];
  const Slabs<T> slabs(slice);
  const int group = lane_index() / 4;
  const int rows[2] = {row_in(tile, group), row_in(tile, group + 8)};
  uint4 weights[kShrinkDepth][2];
  const auto fetch_weights = [&](int first) {
#pragma unroll
    for (int i = 0; i < 2 * kShrinkDepth; ++i) {
      const int slab = first + i / 2 * kShrinkWarps;
      weights[i / 2][i % 2] = load_streaming(a.row<T>(group + i % 2 * 8) + slabs.column(slab), slabs.present(slab));
    }
  };
  constexpr int kRound = kShrinkDepth * kShrinkWarps;
  fetch_weights(warp_index());
  for (int slab = warp_index() + kRound; slab < slabs.count(); slab += kShrinkWarps) {
    const T* later = a.row<T>(group + lane_index() % 2 * 8) + slabs.column(slab);
    if (slabs.present(slab)) prefetch_line(later);
  }

  float sums[2][4] = {};
  pdl_wait();
  for (int first = warp_index(); first < slabs.count(); first += kRound) {
    if (first >= kRound) fetch_weights(first);
    uint4 inputs[kShrinkDepth][2];
#pragma unroll
    for (int i = 0; i < 2 * kShrinkDepth; ++i) {
      const int slab = first + i / 2 * kShrinkWarps;
      inputs[i / 2][i % 2] =
          load_cached(in.row<T>(rows[i % 2]) + slabs.column(slab), rows[i % 2] >= 0 && slabs.present(slab));
    }
#pragma unroll
    for (int i = 0; i < 2 * kShrinkDepth; ++i)
      mma_32<T>(sums[i % 2], inputs[i / 2][0], inputs[i / 2][1], weights[i / 2][i % 2]);
  }

#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int rank = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
    by_warp[warp_index()][(group + i % 4 / 2 * 8) * kChunkRank + rank] = sums[i / 4][i % 4];
  }
  __syncthreads();
  float total = 0;
#pragma unroll
  for (const auto& of_warp : by_warp) total += of_warp[thread_index()];
  return total;
}

/// The grid is (chunks, slices, tiles).
template <class T, ThinForm kForm>
__global__ void __launch_bounds__(kShrinkThreads, 2) shrink_kernel(Shrinking job) {
  pdl_launch_dependents();
  const AdapterTile& tile = job.tiles.tiles[blockIdx.z];
  const Range chunks = job.factors.chunks_of(tile.adapter);
  const int own = static_cast<int>(blockIdx.x);
  if (own >= chunks.size()) return leave_idle();
  const Matrix& all = job.factors.a;
  const Rows a =
      dense_rows(all.data, all.dtype, all.outputs, all.inputs).rows((chunks.begin + own) * kChunkRank, kChunkRank);
  const Leaf slice = job.slices[blockIdx.y];
  const float scale = job.factors.scales[chunks.begin + own];
  const int row = row_in(tile, thread_index() / kChunkRank);
  float sum = 0;
  if constexpr (kForm == ThinForm::Plain) {
    sum = shrink_plainly<T>(job.in, tile, a, slice);
  } else {
    sum = shrink_on_tensor_cores<T>(job.in, tile, a, slice);
  }
  if (row < 0) return;
  const Rows& out = job.shrunk.first;
  out.row<float>(static_cast<int>(blockIdx.y) * out.count + row)[own * kChunkRank + thread_index() % kChunkRank] =
      scale * sum;
}

constexpr int kStrips = 4;  // Of kTile columns, for a warp.
constexpr int kExpandThreads = 4 * kWarp;
constexpr int kExpandColumns = kExpandThreads / kWarp * kStrips * kTile;  // For a block.
constexpr int kChunkQuads = kTileRows * kChunkRank / 4;

/// As load_cached.
__device__ __forceinline__ uint2 load_8_bytes(const void* from, bool present) {
  uint2 out{};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.u32 {%0,%1}, [%2];}"
               : "+r"(out.x), "+r"(out.y)
               : "l"(from), "r"(static_cast<int>(present)));
  return out;
}

/// One chunk of a tile's shrunk rows, in the model's type.
template <class T>
using ShrunkChunk = Pack<T, 4>[kTileRows][kChunkRank / 4];

/// A warp's rows of B for one chunk. Of each strip, lane (g, t) sums columns 4t to 4t + 3 for rows g and g + 8.
template <class T, ThinForm kForm>
class Strips {
 public:
  /// `rows` is the chunk's row for the warp's first column, and `width` the columns that are left from there.
  __device__ __forceinline__ void fetch(const T* rows, int width) {
    // The instruction's column n, in the strip's half j, stands for column 4 * (n / 2) + 2 * j + n % 2.
    const int group = lane_index() / 4;
    const T* own = rows + (group / 2 * 4 + group % 2) * kChunkRank + lane_index() % 4 * 4;
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      weights_[i / 2][i % 2] = load_8_bytes(own + (i / 2 * kTile + i % 2 * 2) * kChunkRank, i / 2 * kTile < width);
    }
  }

  __device__ __forceinline__ void add(const ShrunkChunk<T>& shrunk, Float4 (&sums)[2][kStrips]) const {
    const auto low = bits_as<uint2>(shrunk[lane_index() / 4][lane_index() % 4]);
    const auto high = bits_as<uint2>(shrunk[lane_index() / 4 + 8][lane_index() % 4]);
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      float* upper = sums[0][i / 2].at + i % 2 * 2;
      float* lower = sums[1][i / 2].at + i % 2 * 2;
      float tile[4] = {upper[0], upper[1], lower[0], lower[1]};
      mma<T>(tile, {low.x, high.x, low.y, high.y}, weights_[i / 2][i % 2].x, weights_[i / 2][i % 2].y);
      upper[0] = tile[0];
      upper[1] = tile[1];
      lower[0] = tile[2];
      lower[1] = tile[3];
    }
  }

 private:
  uint2 weights_[kStrips][2];
};

template <class T>
class Strips<T, ThinForm::Plain> {
 public:
  __device__ __forceinline__ void fetch(const T* rows, int width) {
    rows_ = rows;
    width_ = width;
  }

  __device__ __forceinline__ void add(const ShrunkChunk<T>& shrunk, Float4 (&sums)[2][kStrips]) const {
#pragma unroll 1
    for (int quad = 0; quad < kChunkRank / 4; ++quad) {
      const Float4 inputs[2] = {load_float4(shrunk[lane_index() / 4][quad].at),
                                load_float4(shrunk[lane_index() / 4 + 8][quad].at)};
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i) {
        const int column = i / 4 * kTile + lane_index() % 4 * 4 + i % 4;
        if (column >= width_) continue;
        const Float4 weights = load_float4(rows_ + column * kChunkRank + 4 * quad);
#pragma unroll
        for (int k = 0; k < 8; ++k) {
          float& sum = sums[k / 4][i / 4].at[i % 4];
          sum = fmaf(inputs[k / 4].at[k % 4], weights.at[k % 4], sum);
        }
      }
    }
  }

 private:
  const T* rows_ = nullptr;
  int width_ = 0;
};

/// The blocks that cover a segment. Those of a gated matrix take both segments.
SHARDWISE_SHARED int blocks_across(Range segment) { return ceil_div(segment.size(), kExpandColumns); }

/// Four of an earlier kernel's results, or zeros if not `present`.
template <class T>
__device__ __forceinline__ Pack<T, 4> load_quad(const T* from, bool present) {
  if constexpr (std::is_same_v<T, float>) {
    return bits_as<Pack<T, 4>>(load_cached(from, present));
  } else {
    return bits_as<Pack<T, 4>>(load_8_bytes(from, present));
  }
}

/// What a block does with its columns of a tile. A gated matrix has two sides, the gates and the up values. The
/// constructor works out every address that is needed right after the wait.
template <class T, class Sum, int kSides, ThinForm kForm>
class Expander {
 public:
  __device__ __forceinline__ Expander(const Expansion& job, const AdapterTile& tile) : job_(job) {
    int segment = 0;
    int block = static_cast<int>(blockIdx.x);
    while (kSides == 1 && block >= blocks_across(job.factors.segments[segment]))
      block -= blocks_across(job.factors.segments[segment++]);
    const Range columns = job.factors.segments[segment];
    const int skipped = block * kExpandColumns + warp_index() * kStrips * kTile;
    chunk_values_ = columns.size() * kChunkRank;
    width_ = columns.size() - skipped;
    column_ = columns.begin + skipped + lane_index() % 4 * 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows_[half] = row_in(tile, lane_index() / 4 + 8 * half);
      products_[half] = settled(job.sums.row<Sum>(rows_[half]) + (kSides == 2 ? gate_row(column_) : column_));
    }
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      const AdapterFactors::Place place = job.factors.place_of(tile.adapter, segment + side);
      chunks_[side] = place.chunks.size();
      first_rows_[side] = place.first_row + skipped;
    }
    const int staged_row = row_in(tile, thread_index() % kChunkQuads / 4);
    const Range staged = job.factors.place_of(tile.adapter, segment + staged_side() % kSides).chunks;
    staged_chunks_ = staged_row >= 0 && staged_side() < kSides ? staged.size() : 0;
    shrunk_ = settled(job.shrunk.first.row<float>(staged_row) + staged.begin * kChunkRank + thread_index() % 4 * 4);
  }

  __device__ __forceinline__ int chunks() const { return max(chunks_[0], chunks_[kSides - 1]); }

  __device__ __forceinline__ void run() {
    __shared__ ShrunkChunk<T> shrunk[kSides];
    fetch(0);
    pdl_wait();
    Float4 parts[kLeaves];
    load_parts(0, parts);
    Pack<Sum, 4> products[kSides][2][kStrips];
    for_each_quad([&](int side, int half, int strip) {
      products[side][half][strip] =
          load_quad(products_[half] + strip * kSides * kTile + side * kGateGroup, has_quad(half, strip));
    });
    stage(parts, shrunk);
    Float4 sums[kSides][2][kStrips];
    for_each_quad([&](int side, int half, int strip) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[side][half][strip].at[i] = static_cast<float>(products[side][half][strip].at[i]);
    });
    add(0, shrunk, sums);
#pragma unroll 1
    for (int chunk = 1; chunk < chunks(); ++chunk) {
      load_parts(chunk, parts);
      __syncthreads();
      stage(parts, shrunk);
      fetch(chunk);
      add(chunk, shrunk, sums);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) finish(half, sums[0][half], sums[kSides - 1][half]);
  }

 private:
  template <class Visitor>
  static __device__ __forceinline__ void for_each_quad(Visitor visit) {
#pragma unroll
    for (int i = 0; i < kSides * 2 * kStrips; ++i) visit(i / (2 * kStrips), i / kStrips % 2, i % kStrips);
  }

  /// A thread brings four of a chunk's shrunk values for this side, if there is one.
  static __device__ __forceinline__ int staged_side() { return thread_index() / kChunkQuads; }

  __device__ __forceinline__ bool has_quad(int half, int strip) const {
    return rows_[half] >= 0 && strip * kTile < width_;
  }

  __device__ __forceinline__ void fetch(int chunk) {
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      const ptrdiff_t first = ptrdiff_t{first_rows_[side]} * kChunkRank + ptrdiff_t{chunk} * chunk_values_;
      strips_[side].fetch(reinterpret_cast<const T*>(job_.factors.b.data) + first, chunk < chunks_[side] ? width_ : 0);
    }
  }

  __device__ __forceinline__ void load_parts(int chunk, Float4 (&parts)[kLeaves]) const {
    const float* from = shrunk_ + chunk * kChunkRank;
#pragma unroll
    for (int part = 0; part < kLeaves; ++part, from += job_.shrunk.first.count * job_.shrunk.first.stride)
      parts[part] = bits_as<Float4>(load_cached(from, chunk < staged_chunks_ && part < job_.shrunk.count));
  }

  static __device__ __forceinline__ void stage(const Float4 (&parts)[kLeaves], ShrunkChunk<T> (&shrunk)[kSides]) {
    const int quad = thread_index() % kChunkQuads;
    if (staged_side() < kSides) store_float4(shrunk[staged_side()][quad / 4][quad % 4].at, tree_sum(parts));
    __syncthreads();
  }

  __device__ __forceinline__ void add(int chunk, const ShrunkChunk<T> (&shrunk)[kSides],
                                      Float4 (&sums)[kSides][2][kStrips]) const {
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      if (chunk < chunks_[side]) strips_[side].add(shrunk[side], sums[side]);
    }
  }

  template <class Out>
  __device__ __forceinline__ void store(int half, const Float4 (&values)[kStrips]) const {
    Out* to = job_.out.row<Out>(rows_[half]) + column_;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if (strip * kTile < width_) store_float4(to + strip * kTile, values[strip]);
    }
  }

  __device__ __forceinline__ void finish(int half, Float4 (&values)[kStrips], Float4 (&ups)[kStrips]) const {
    if (rows_[half] < 0) return;
    if constexpr (kSides == 2) {
      apply_limit(limited_gate, job_.gate_limit, values);
      apply_limit(limited_up, job_.gate_limit, ups, job_.up_offset);
    }
    activate(job_.activation, values);
    if constexpr (kSides == 2) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) values[strip] = values[strip] * ups[strip];
    }
    std::is_same_v<Sum, float>&& job_.out.dtype == DType::Float32 ? store<float>(half, values) : store<T>(half, values);
  }

  const Expansion& job_;
  int chunk_values_;  // Of B.
  int width_;         // The segment's columns from the warp's first on.
  int column_;        // The thread's first.
  int rows_[2];
  const Sum* products_[2];
  int chunks_[kSides];
  int first_rows_[kSides];  // The warp's, of B.
  int staged_chunks_;
  const float* shrunk_;
  Strips<T, kForm> strips_[kSides];
};

/// The grid is (blocks across, tiles).
template <class T, class Sum, int kSides, ThinForm kForm>
__global__ void __launch_bounds__(kExpandThreads, sizeof(Sum) * kSides < 8 ? 4 : 3) expand_kernel(Expansion job) {
  static_assert(kSides * kChunkQuads <= kExpandThreads);
  pdl_launch_dependents();
  const AdapterTile& tile = job.tiles.tiles[blockIdx.y];
  Expander<T, Sum, kSides, kForm> expander(job, tile);
  if (tile.count == 0 || (expander.chunks() == 0 && !job.activates())) return leave_idle();
  expander.run();
}

/// Calls `visit.operator()<T, kForm>()`.
template <class Visitor>
void with_thin_form(const Stream& stream, DType dtype, Visitor visit) {
  if (!has_tensor_cores(stream, dtype))
    return with_type(dtype, [&]<class T>(T) { visit.template operator()<T, ThinForm::Plain>(); });
  with_16_bit_type(dtype, [&]<class T>(T) { visit.template operator()<T, ThinForm::TensorCores>(); });
}

}  // namespace

void shrink_adapters(Stream& stream, const Shrinking& job) {
  with_thin_form(stream, job.in.dtype, [&]<class T, ThinForm kForm>() {
    stream.launch(shrink_kernel<T, kForm>,
                  {.grid = dim3(job.factors.most_chunks, job.shrunk.count, job.tiles.count), .threads = kShrinkThreads},
                  job);
  });
}

void expand_adapters(Stream& stream, const Expansion& job) {
  int blocks = 0;
  for (const Range& segment : std::span(job.factors.segments).first(job.gated ? 1 : job.factors.segment_count))
    blocks += blocks_across(segment);
  with_thin_form(stream, job.factors.b.dtype, [&]<class T, ThinForm kForm>() {
    const auto from_floats = job.gated ? expand_kernel<T, float, 2, kForm> : expand_kernel<T, float, 1, kForm>;
    const auto from_own_type = job.gated ? expand_kernel<T, T, 2, kForm> : expand_kernel<T, T, 1, kForm>;
    stream.launch(job.sums.dtype == DType::Float32 ? from_floats : from_own_type,
                  {.grid = dim3(blocks, job.tiles.count), .threads = kExpandThreads}, job);
  });
}

}  // namespace shardwise::cuda
