// Linear layers for many rows, with the bits of small_m_gemm, where there is no wgmma_gemm.
//
// A block owns a tile of outputs and tokens, and takes the leaves in turn. Its threads fetch the next slabs into their
// registers while its warps multiply the ones in shared memory.

#include "cuda/gemm/gemm.cuh"

namespace shardwise::cuda {
namespace {

struct BlockedArguments {
  Rows in;
  Linear layer;
  SumOrder order;
  Range leaves;
  Rows out;
};

/// A slab of a tile's weights and then of its inputs, as [piece][row]. The offsets avoid bank conflicts.
template <int kRows>
struct SharedSlab {
  uint4 pieces[kPieces][kRows + 8];

  __device__ uint4* rows(int piece) { return pieces[piece] + piece % 2 * 4 + piece / 2 * 2; }
};

struct Place {
  int output;
  int token;
};

/// A warp's 32 x 32 sums, on tensor cores.
template <class Element>
struct TensorCoreTile {
  using T = Element;
  static constexpr int kOutputs = 32;
  static constexpr int kTokens = 32;
  static constexpr int kWarpsDown = 4;
  static constexpr int kSlabs = 2;  // Between two barriers.
  static constexpr int kCount = 32;

  float sums[kCount / 4][4] = {};

  static __device__ int piece() { return lane_index() % 4; }

  __device__ void add(const uint4* weights, const uint4* inputs) {
    const int row = lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i)
      mma_32<T>(sums[i], weights[i / 4 * 16 + row], weights[i / 4 * 16 + 8 + row], inputs[i % 4 * 8 + row]);
  }

  __device__ void finish(float (&to)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i] = sums[i / 4][i % 4];
  }

  static __device__ Place place(int i) {
    return {i / 16 * 16 + i / 2 % 2 * 8 + lane_index() / 4, i / 4 % 4 * 8 + lane_index() % 4 * 2 + i % 2};
  }
};

/// A warp's 32 x 16 sums, in multiply-adds. Each piece of the slabs has a chain of its own, on a quarter of the warp.
template <class Element>
struct PlainTile {
  using T = Element;
  static constexpr int kOutputs = 32;
  static constexpr int kTokens = 16;
  static constexpr int kWarpsDown = 2;
  static constexpr int kSlabs = 2;
  static constexpr int kCount = 16;
  static constexpr int kSide = 8;
  static constexpr int kDepth = sizeof(uint4) / sizeof(T);

  float sums[kSide * kSide] = {};

  static __device__ int piece() { return lane_index() / 8; }
  static __device__ Place place_of_chain(int i) {
    return {i % kSide * 4 + lane_index() % 8 / 2, i / kSide * 2 + lane_index() % 2};
  }

  __device__ void add(const uint4* weights, const uint4* inputs) {
    Pack<T, kDepth> down[kSide];
    Pack<T, kDepth> across[kSide];
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      down[i] = bits_as<Pack<T, kDepth>>(weights[place_of_chain(i).output]);
      across[i] = bits_as<Pack<T, kDepth>>(inputs[place_of_chain(i * kSide).token]);
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kSide * kSide; ++i)
        sums[i] = fmaf(static_cast<float>(down[i % kSide].at[k]), static_cast<float>(across[i / kSide].at[k]), sums[i]);
    }
  }

  /// Joins the four chains. At each step a lane keeps half of its sums, and hands the others over.
  __device__ void finish(float (&to)[kCount]) const {
    const auto joined = [](float low, float high, int bit) {
      const bool keeps_high = (lane_index() & bit) != 0;
      return (keeps_high ? high : low) + __shfl_xor_sync(kAllLanes, keeps_high ? low : high, bit);
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      to[i] = joined(joined(sums[i], sums[i + kCount], 8), joined(sums[i + 2 * kCount], sums[i + 3 * kCount], 8), 16);
    }
  }

  static __device__ Place place(int i) { return place_of_chain(piece() * kCount + i); }
};

template <class Tile>
struct Blocking {
  static constexpr int kWarpsAcross = 2;
  static constexpr int kThreads = Tile::kWarpsDown * kWarpsAcross * kWarp;
  static constexpr int kOutputs = Tile::kWarpsDown * Tile::kOutputs;
  static constexpr int kTokens = kWarpsAcross * Tile::kTokens;
  static constexpr int kRowsAtOnce = kThreads / kPieces;
  static constexpr int kFetches = (kOutputs + kTokens) / kRowsAtOnce;

  union Shared {
    SharedSlab<kOutputs + kTokens> slabs[2][Tile::kSlabs];
    float sums[kTokens][kOutputs + 4];
  };

  static __device__ Place corner_of_warp() {
    return {warp_index() % Tile::kWarpsDown * Tile::kOutputs, warp_index() / Tile::kWarpsDown * Tile::kTokens};
  }
};

/// A thread's part in bringing slabs to shared memory.
template <class Tile, class Block = Blocking<Tile>, class T = typename Tile::T>
class Fetcher {
 public:
  __device__ Fetcher(const BlockedArguments& arguments, Place corner) {
    const Matrix& matrix = arguments.layer.weight;
#pragma unroll
    for (int i = 0; i < Block::kFetches; ++i) {
      rows_[i] = i * Block::kRowsAtOnce < Block::kOutputs
                     ? reinterpret_cast<const T*>(matrix.data) +
                           ptrdiff_t{min(corner.output + row(i), matrix.outputs - 1)} * matrix.inputs
                     : arguments.in.row<T>(min(corner.token + row(i) - Block::kOutputs, arguments.in.count - 1));
    }
  }

  __device__ void fetch(const Slabs<T>& slabs, int first) {
#pragma unroll
    for (int i = 0; i < Tile::kSlabs * Block::kFetches; ++i) {
      const int slab = first + i / Block::kFetches;
      pieces_[i] = load_cached(rows_[i % Block::kFetches] + slabs.column(slab), slabs.present(slab));
    }
  }

  template <class Slab>
  __device__ void store(Slab (&to)[Tile::kSlabs]) const {
#pragma unroll
    for (int i = 0; i < Tile::kSlabs * Block::kFetches; ++i)
      to[i / Block::kFetches].rows(thread_index() % kPieces)[row(i % Block::kFetches)] = pieces_[i];
  }

 private:
  static __device__ int row(int fetch) { return fetch * Block::kRowsAtOnce + thread_index() / kPieces; }

  const T* rows_[Block::kFetches];
  uint4 pieces_[Tile::kSlabs * Block::kFetches];
};

/// Turns a leaf's `sums` into those of the largest subtree that ends with it. `waiting` holds left halves.
template <int kLevels, int kCount>
__device__ __forceinline__ void join_leaf(int leaf, float (&sums)[kCount], float (&waiting)[kLevels][kCount]) {
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    if ((leaf + 1) % (1 << level) != 0) continue;
    const bool is_right = (leaf >> level) % 2 == 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) waiting[level][i] = sums[i] = is_right ? waiting[level][i] + sums[i] : sums[i];
  }
}

template <class Tile, class Block = Blocking<Tile>>
__device__ __forceinline__ void sum_tile(const BlockedArguments& arguments, Place corner,
                                         typename Block::Shared& shared) {
  using T = typename Tile::T;
  const auto slabs_of = [&](int leaf) {
    return Slabs<T>(leaf < arguments.leaves.size() ? arguments.order.leaves[arguments.leaves.begin + leaf] : Leaf{});
  };
  const Place own = Block::corner_of_warp();
  Fetcher<Tile> fetcher(arguments, corner);
  float sums[Tile::kCount] = {};
  float waiting[3][Tile::kCount] = {};
  int side = 0;
  fetcher.fetch(slabs_of(0), 0);
#pragma unroll 1
  for (int leaf = 0; leaf < arguments.leaves.size(); ++leaf) {
    const Slabs<T> slabs = slabs_of(leaf);
    Tile tile;
    bool more = true;
#pragma unroll 1
    for (int next = Tile::kSlabs; more; next += Tile::kSlabs, side ^= 1) {
      fetcher.store(shared.slabs[side]);
      more = next < slabs.count();
      fetcher.fetch(more ? slabs : slabs_of(leaf + 1), more ? next : 0);
      __syncthreads();
#pragma unroll
      for (auto& slab : shared.slabs[side]) {
        const uint4* rows = slab.rows(Tile::piece());
        tile.add(rows + own.output, rows + Block::kOutputs + own.token);
      }
    }
    tile.finish(sums);
    join_leaf(leaf, sums, waiting);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Tile::kCount; ++i)
    shared.sums[own.token + Tile::place(i).token][own.output + Tile::place(i).output] = sums[i];
  __syncthreads();
}

template <class Tile, class Block = Blocking<Tile>>
__global__ void __launch_bounds__(Block::kThreads) blocked_kernel(const BlockedArguments arguments) {
  using T = typename Tile::T;
  extern __shared__ __align__(16) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Block::Shared*>(memory);
  begin_product(arguments.layer);
  pdl_wait();
  const Linear& layer = arguments.layer;
  const int across = count_token_tiles(arguments.in.count, layer, Block::kTokens);
  const auto block = static_cast<int>(blockIdx.x);
  const TokenTile tile(layer, arguments.in.count, block % across, Block::kTokens);
  if (tile.count <= 0) return;
  const Place corner{block / across * Block::kOutputs, tile.first};
  sum_tile<Tile>(arguments, {tile.weights + corner.output, corner.token}, shared);

  const int results = layer.gated ? Block::kOutputs / 2 : Block::kOutputs;
  for (int token = thread_index() / results; token < tile.count; token += Block::kThreads / results) {
    const auto total = [&](int row) {
      const auto* bias = reinterpret_cast<const T*>(layer.bias);
      return shared.sums[token][row] +
             (bias != nullptr ? static_cast<float>(bias[tile.weights + corner.output + row]) : 0);
    };
    write_result<T>(layer, corner.output, thread_index() % results, total, arguments.out.rows(corner.token + token, 1));
  }
}

template <class Tile, class Block = Blocking<Tile>>
bool launch(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out) {
  const int tiles = count_token_tiles(in.count, layer, Block::kTokens) * ceil_div(layer.outputs(), Block::kOutputs);
  if (rows_together(in, layer) < Block::kTokens || 2 * tiles < stream.multiprocessors()) return false;
  for (int part = 0; part < order.part_count; ++part) {
    stream.launch(blocked_kernel<Tile>, {dim3(tiles), Block::kThreads, sizeof(typename Block::Shared)},
                  {in, layer, order, order.parts[part], out.rows(part * in.count, in.count)});
  }
  return true;
}

}  // namespace

bool blocked_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order) {
  if (splits_floats(stream, in.dtype, keeps_order)) return launch<TensorCoreTile<float>>(stream, in, layer, order, out);
  bool launched = false;
  if (has_tensor_cores(stream, in.dtype)) {
    with_16_bit_type(in.dtype,
                     [&]<class T>(T) { launched = launch<TensorCoreTile<T>>(stream, in, layer, order, out); });
  } else {
    with_type(in.dtype, [&]<class T>(T) { launched = launch<PlainTile<T>>(stream, in, layer, order, out); });
  }
  return launched;
}

}  // namespace shardwise::cuda
