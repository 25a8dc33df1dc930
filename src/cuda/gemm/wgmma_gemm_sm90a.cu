// Linear layers for tens of rows and more, on Hopper.
//
// A block owns a tile of outputs and tokens. The copy engine fills a ring with slabs of 64 inputs, and brings the
// first weights before the previous kernel has finished. Each warpgroup sums 64 of the outputs. Where tiles are too
// few to occupy the GPU, a cluster of blocks shares one: each sums a subtree of the SumOrder, and they join their sums
// through each other's shared memory. Quantised weights stay packed in the ring, and are expanded into registers.

#include <algorithm>
#include <span>

#include "cuda/gemm/gemm.cuh"
#include "cuda/hopper/ring.cuh"
#include "cuda/hopper/tensor_map.hpp"
#include "cuda/hopper/warpgroup.cuh"
#include "cuda/kernels/codes.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kMaxCluster = 8;

struct Arguments {
  CUtensorMap weights;
  CUtensorMap inputs;
  Linear layer;
  Leaf leaves[kLeaves];
  int leaves_each;  // For a block of the cluster.
  int slots;
  int tokens_each;  // For a tile. The rest of its room holds stale data, whose sums are dropped.
  Range tiles;
  Rows out;
};

/// Without kTree, a block sums all its leaves in one chain, which needs a quarter of the registers.
template <class Element, int kGroupCount, int kTokenCount, bool kKeepsTree, bool kIsQuantized>
struct Tiling {
  using T = Element;
  static constexpr int kGroups = kGroupCount;
  static constexpr int kTokens = kTokenCount;
  static constexpr bool kTree = kKeepsTree;
  static constexpr bool kQuantized = kIsQuantized;
  static constexpr int kOutputs = kGroups * kGroupRows;
  static constexpr int kSummers = kGroups * kWarpgroup;

  static constexpr int kWeightBytes =
      kQuantized ? round_up(kOutputs * kFormatOf<8>.bytes(), 1024) : kOutputs * kPanelRowBytes;
  static constexpr int kSlotBytes = kWeightBytes + kTokens * kPanelRowBytes;

  // A tile's sums take the ring's place at the end, except for a large tree, which parks its first half there.
  // The ring is then free to run ahead, so such a block can take one tile after another.
  static constexpr bool kParks = kTree && kGroups > 1;
  static constexpr bool kTrades = kParks || kTokens > 192;  // Registers, which only a whole warpgroup can give.
  static constexpr int kThreads = kSummers + (kTrades ? kWarpgroup : 2 * kWarp);
  static constexpr int kBlocks = kParks || (kQuantized && kTokens > 64) ? 1 : 2;  // For a multiprocessor.
  static constexpr int kSumStride = kOutputs + 4;                                 // Free of bank conflicts.
  static constexpr int kSumBytes = sizeof(float) * kTokens * kSumStride;

  static SHARDWISE_SHARED int sums_offset(int slots) { return kParks ? slots * kSlotBytes : 0; }
  static SHARDWISE_SHARED int tail_offset(int slots) {
    return max_of(slots * kSlotBytes, sums_offset(slots) + kSumBytes);
  }

  struct Tail {
    alignas(16) float biases[kOutputs];
    RingBarriers barriers;
  };
};

struct Corner {
  TokenTile tokens;
  int output;
};

/// Grid x is the block of the cluster. Tiles with the same weights are neighbours. The largest go through all weights
/// for one strip of tokens at a time, whose inputs then stay in L2.
template <class Tile, class Visitor>
__device__ __forceinline__ void for_each_tile(const Arguments& arguments, Visitor visit) {
  constexpr int kWidestStrip = 8;
  const int across = count_token_tiles(arguments.out.count, arguments.layer, Tile::kTokens);
  const int strip = Tile::kParks ? even_share(across, kWidestStrip) : across;
  const int strip_tiles = strip * ceil_div(arguments.layer.outputs(), Tile::kOutputs);
  const Range tiles = arguments.tiles;
#pragma unroll 1
  for (int tile = tiles.begin + static_cast<int>(blockIdx.y); tile < tiles.end; tile += static_cast<int>(gridDim.y)) {
    const int earlier_strips = Tile::kParks ? tile / strip_tiles : 0;
    const int first = earlier_strips * strip;
    const int width = min(strip, across - first);
    const int index = tile - earlier_strips * strip_tiles;
    const TokenTile tokens(arguments.layer, arguments.out.count, first + index % width, arguments.tokens_each);
    if (tokens.count > 0) visit(Corner{tokens, index / width * Tile::kOutputs});
    if constexpr (!Tile::kParks) return;
  }
}

__device__ __forceinline__ const Leaf& own_leaf(const Arguments& arguments, int index) {
  return arguments.leaves[blockIdx.x * arguments.leaves_each + index];
}

/// Calls `visit(column, run)` for each slab of a leaf. The last of a run may reach beyond it, and where slabs are
/// blocks, so may the first.
template <class Tile, class Visitor>
__device__ __forceinline__ void for_each_slab(const Leaf& leaf, Visitor visit) {
#pragma unroll 1
  for (const Range& run : leaf.runs) {
#pragma unroll 1
    for (int column = Tile::kQuantized && run.size() > 0 ? run.begin & -kBlockInputs : run.begin; column < run.end;
         column += kPanelWidth)
      visit(column, run);
  }
}

__device__ __forceinline__ void copy_panel(uint32_t to, const CUtensorMap& from, int row, int column,
                                           uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          to),
      "l"(&from), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

/// For one thread, which brings either the inputs or the weights.
template <class Tile>
__device__ __forceinline__ void fill_ring(const Arguments& arguments, uint32_t ring, RingCursor cursor, bool inputs) {
  const CUtensorMap& from = inputs ? arguments.inputs : arguments.weights;
  const bool tiles = Tile::kQuantized && !inputs;
  const int row_bytes = tiles ? static_cast<int>(size_of(arguments.layer.weight.stored())) : kPanelRowBytes;
  const int bytes = (inputs ? arguments.tokens_each : Tile::kOutputs) * row_bytes;
  asm volatile("prefetch.tensormap [%0];" ::"l"(&from));
  if (inputs) pdl_wait();
  for_each_tile<Tile>(arguments, [&](Corner corner) {
#pragma unroll 1
    for (int leaf = 0; leaf < arguments.leaves_each; ++leaf) {
      for_each_slab<Tile>(own_leaf(arguments, leaf), [&](int column, Range) {
        cursor.wait_until_free();
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(cursor.filled()), "r"(bytes) : "memory");
        copy_panel(ring + cursor.slot() * Tile::kSlotBytes + (inputs ? Tile::kWeightBytes : 0), from,
                   inputs ? corner.tokens.first : (corner.tokens.weights + corner.output) / (tiles ? kTileBlocks : 1),
                   tiles ? column / kBlockInputs * (kTileBlocks / kMappedBytes) * row_bytes : column, cursor.filled());
        cursor.advance();
      });
    }
  });
}

/// This warp's tile as the operands of four products.
template <class T, int kBits>
__device__ __forceinline__ void expand_tile(const std::byte* tiles, uint4 (&operands)[4]) {
  constexpr BlockFormat kFormat = kFormatOf<kBits>;
  const std::byte* tile = tiles + warp_index() * kFormat.tile_bytes();
  const int g = lane_index() / 4;
  const int pair = lane_index() % 4;  // Of each 8 inputs.
  const int shift = pair * kBits % 16;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const ScalePair scales = reinterpret_cast<const ScalePair*>(
        tile + kFormat.tile_scales())[place_of_scale(kFormat, g, 16 * step / kFormat.group) / 2];
    const auto words = [&](int eight) {
      const int slot = (kBits == 8 ? eight / 4 * kWarp : 0) + slot_of(g, eight % 4);
      return reinterpret_cast<const uint2*>(tile)[2 * slot + (kBits == 8 ? pair / 2 : eight / 4)];
    };
    const auto expand = [&](uint32_t word, int row) {
      return expand_pair<kBits>(word >> shift, scales.doubled<T, kBits>(row));
    };
    const uint2 first = words(2 * step);
    const uint2 second = words(2 * step + 1);
    operands[step] = {expand(first.x, 0), expand(first.y, 1), expand(second.x, 0), expand(second.y, 1)};
  }
}

/// A thread's share of a tile's sums.
template <class Tile>
struct Sums {
  static constexpr int kCount = Tile::kTokens / 2;
  float at[Tile::kTokens / 8][4] = {};

  __device__ float& operator[](int i) { return at[i / 4][i % 4]; }

  /// Where sum `i` goes in a [token][output] tile.
  static __device__ int place(int i) {
    const int token = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
    return token * Tile::kSumStride + 16 * warp_index() + i / 2 % 2 * 8 + lane_index() / 4;
  }

  __device__ void store(float* tile) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) tile[place(i)] = (*this)[i];
  }

  template <class Term>
  __device__ void add(Term term) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) (*this)[i] += term(i);
  }

  __device__ void add_quantized_leaf(const Leaf& leaf, const std::byte* ring, bool has_8_bits, RingCursor& cursor) {
    using T = typename Tile::T;
    for_each_slab<Tile>(leaf, [&](int column, Range run) {
      const std::byte* slot = ring + cursor.slot() * Tile::kSlotBytes;
      const uint64_t inputs = panel_operand(shared_address(slot) + Tile::kWeightBytes);
      uint4 weights[4];
      cursor.wait_until_filled();
      has_8_bits ? expand_tile<T, 8>(slot, weights) : expand_tile<T, 4>(slot, weights);
      if (column < run.begin || column + kPanelWidth > run.end) {
#pragma unroll
        for (int step = 0; step < 4; ++step) weights[step] = run.contains(column + 16 * step) ? weights[step] : uint4{};
      }
#pragma unroll
      for (uint4& operand : weights)
        asm volatile("" : "+r"(operand.x), "+r"(operand.y), "+r"(operand.z), "+r"(operand.w));
      run_products(at, [&] {
#pragma unroll
        for (int step = 0; step < 4; ++step)
          group_mma_from_registers<T, Tile::kTokens / 8>(at, weights[step], inputs + 2 * step);
      });
      cursor.release();
    });
  }

  __device__ void add_leaf(const Leaf& leaf, uint32_t ring, int group, RingCursor& cursor) {
    for_each_slab<Tile>(leaf, [&](int column, Range run) {
      const int width = run.end - column;
      const uint32_t slot = ring + cursor.slot() * Tile::kSlotBytes;
      const uint64_t weights = panel_operand(slot + group * kGroupRows * kPanelRowBytes);
      const uint64_t inputs = panel_operand(slot + Tile::kWeightBytes);
      const auto multiply = [&](int k) { group_mma<typename Tile::T>(at, weights + k / 8, inputs + k / 8); };
      cursor.wait_until_filled();
      if (width >= kPanelWidth) {
        run_products(at, [&] {
#pragma unroll
          for (int k = 0; k < kPanelWidth; k += 16) multiply(k);
        });
      } else {
#pragma unroll 1
        for (int k = 0; k < width; k += 16) run_products(at, [&] { multiply(k); });
      }
      cursor.release();
    });
  }
};

template <class Tile>
__device__ __forceinline__ void sync_consumers() {
  asm volatile("bar.sync 1, %0;" ::"n"(Tile::kSummers) : "memory");
}

/// The subtrees of one, two and four leaves that wait for their right halves.
template <class Tile>
struct Subtrees {
  Sums<Tile> one;
  Sums<Tile> two;
  Sums<Tile> four;

  /// Turns a leaf's `sums` into those of the largest subtree that ends with it.
  __device__ __forceinline__ void join(int leaf, Sums<Tile>& sums, float* parked) {
    if (leaf % 2 == 1) sums.add([&](int i) { return one[i]; });
    if (leaf % 4 == 3) sums.add([&](int i) { return two[i]; });
    if (leaf == 7) sums.add([&](int i) { return Tile::kParks ? parked[sums.place(i)] : four[i]; });
    if (leaf % 2 == 0) one = sums;
    if (leaf % 4 == 1) two = sums;
    if (leaf == 3 && Tile::kParks) sums.store(parked);
    if (leaf == 3 && !Tile::kParks) four = sums;
  }
};

template <class Tile>
__device__ __forceinline__ void sum_tile(const Arguments& arguments, const std::byte* ring, int group,
                                         RingCursor& cursor, float* tile) {
  Sums<Tile> sums;
  Subtrees<Tile> subtrees;
#pragma unroll 1
  for (int leaf = 0; leaf < arguments.leaves_each; ++leaf) {
    if constexpr (Tile::kTree) sums = {};
    if constexpr (Tile::kQuantized) {
      sums.add_quantized_leaf(own_leaf(arguments, leaf), ring, arguments.layer.weight.format == WeightFormat::Int8,
                              cursor);
    } else {
      sums.add_leaf(own_leaf(arguments, leaf), shared_address(ring), group, cursor);
    }
    if constexpr (Tile::kTree) subtrees.join(leaf, sums, tile);
  }
  if (!Tile::kParks) sync_consumers<Tile>();  // All have left the ring.
  sums.store(tile);
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// Four sums at a shared address, joined over the blocks of the cluster.
template <int kBlocks>
__device__ __forceinline__ Float4 join(uint32_t address, int first_block = 0) {
  if constexpr (kBlocks > 1) {
    return join<kBlocks / 2>(address, first_block) + join<kBlocks / 2>(address, first_block + kBlocks / 2);
  } else {
    Float4 sums;
    asm volatile("{.reg .b32 at; mapa.shared::cluster.u32 at, %4, %5; ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [at];}"
                 : "=f"(sums.at[0]), "=f"(sums.at[1]), "=f"(sums.at[2]), "=f"(sums.at[3])
                 : "r"(address), "r"(first_block));
    return sums;
  }
}

/// Applies the bias, activation and gate. A thread has four columns of the result, and the blocks of the cluster
/// share the tokens out.
template <class Tile, int kBlocks>
__device__ __forceinline__ void finish_tile(const Arguments& arguments, Corner corner, const float* tile,
                                            const float* biases) {
  constexpr int kAtOnce = min_of(4, kMaxCluster / kBlocks);  // Tokens.
  const Activation activation = arguments.layer.activation;
  const int shift = arguments.layer.gated ? 1 : 0;
  const Rows out = arguments.out.rows(corner.tokens.first, corner.tokens.count);
  constexpr int kQuads = Tile::kOutputs / 4;
  const int output = (thread_index() << shift) % kQuads * 4 >> shift;
  const int row = shift != 0 ? gate_row(output) : output;
  const int column = (corner.output >> shift) + output;
  const int step = Tile::kSummers / kQuads * kBlocks << shift;
  if (column >= out.width) return;

#pragma unroll 1
  for (int first = (thread_index() << shift) / kQuads * kBlocks + static_cast<int>(blockIdx.x); first < out.count;
       first += kAtOnce * step) {
    const auto total = [&](int i, int at) {
      const float* sums = tile + min(first + i * step, out.count - 1) * Tile::kSumStride + at;
      return (kBlocks == 1 ? load_float4(sums) : join<kBlocks>(shared_address(sums))) + load_float4(biases + at);
    };
    Float4 values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) values[i] = total(i, row);
    apply_limit(limited_gate, arguments.layer.gate_limit, values);
    activate(activation, values);
    if (shift != 0) {
      Float4 ups[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) ups[i] = total(i, row + kGateGroup);
      apply_limit(limited_up, arguments.layer.gate_limit, ups);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) values[i] = values[i] * ups[i];
    }
    const auto store = [&]<class Out>(Out) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * step < out.count) store_float4(out.row<Out>(first + i * step) + column, values[i]);
      }
    };
    out.dtype == DType::Float32 ? store(float{}) : store(typename Tile::T{});
  }
}

template <class Tile>
__device__ __forceinline__ void finish_together(const Arguments& arguments, Corner corner, const float* tile,
                                                const float* biases) {
  const auto sync = [] { gridDim.x == 1 ? sync_consumers<Tile>() : sync_cluster(); };
  sync();
  if (gridDim.x == 1) finish_tile<Tile, 1>(arguments, corner, tile, biases);
  if (gridDim.x == 2) finish_tile<Tile, 2>(arguments, corner, tile, biases);
  if (gridDim.x == 4) finish_tile<Tile, 4>(arguments, corner, tile, biases);
  if (gridDim.x == kMaxCluster) finish_tile<Tile, kMaxCluster>(arguments, corner, tile, biases);
  sync();  // Everyone has read this block's sums.
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    tiled_kernel(const __grid_constant__ Arguments arguments) {
  using T = typename Tile::T;
  extern __shared__ __align__(1024) std::byte memory[];
  begin_product(arguments.layer);
  auto& tail = *reinterpret_cast<typename Tile::Tail*>(memory + Tile::tail_offset(arguments.slots));
  tail.barriers.start(2, Tile::kSummers / kWarp);
  RingCursor cursor(tail.barriers, arguments.slots);
  const int group = warpgroup_index();
  if (group == Tile::kGroups) {
    if constexpr (Tile::kTrades) give_registers();
    if (lane_index() == 0 && warp_index() % 4 < 2) {
      fill_ring<Tile>(arguments, shared_address(memory), cursor, warp_index() % 4 == 1);
    }
  } else {
    if constexpr (Tile::kTrades) take_registers();
    auto* tile = reinterpret_cast<float*>(memory + Tile::sums_offset(arguments.slots));
    for_each_tile<Tile>(arguments, [&](Corner corner) {
      const Linear& layer = arguments.layer;
      const int output =
          min(corner.tokens.weights + corner.output + thread_index() % Tile::kOutputs, layer.weight.outputs - 1);
      const T bias = layer.bias != nullptr ? reinterpret_cast<const T*>(layer.bias)[output] : T(0.0F);
      pdl_wait();
      sum_tile<Tile>(arguments, memory, group, cursor, tile);
      if (thread_index() < Tile::kOutputs) tail.biases[thread_index()] = static_cast<float>(bias);

      finish_together<Tile>(arguments, corner, tile, tail.biases);
    });
  }
}

/// The number of blocks that share each of `tiles` tiles.
template <class Tile>
int choose_cluster(int tiles, std::span<const Leaf> leaves, int multiprocessors) {
  constexpr int kLeastInputs = 256;  // With fewer for each block, joining a large tile takes longer than it saves.
  int inputs = 0;
  for (const Leaf& leaf : leaves) inputs += leaf.runs[0].size() + leaf.runs[1].size();
  const auto pays = [&](int cluster) {
    // Small tiles wait on memory. Some room stays free, for the next kernel to fetch its weights.
    if (Tile::kGroups == 1) return 2 * cluster * tiles <= 3 * multiprocessors;
    if (Tile::kQuantized && Tile::kBlocks == 2) return cluster * tiles <= 2 * multiprocessors;
    const int room = cluster > 2 ? multiprocessors * 10 / 11 : multiprocessors;  // Large clusters pack less well.
    return cluster * tiles <= room && inputs / cluster >= kLeastInputs;
  };
  int cluster = 1;
  while (cluster < std::ssize(leaves) && pays(2 * cluster)) cluster *= 2;
  return cluster;
}

template <class Tile>
int count_tiles(Rows in, const Linear& layer) {
  return count_token_tiles(in.count, layer, Tile::kTokens) * ceil_div(layer.outputs(), Tile::kOutputs);
}

template <class Tile>
void launch(Stream& stream, Rows in, const Linear& layer, std::span<const Leaf> leaves, Rows out) {
  const Matrix& matrix = layer.weight;
  const int multiprocessors = stream.multiprocessors();
  // Tiles share the tokens evenly, because the copy engine is slow at filling in rows that do not exist.
  const int tokens_each = even_share(rows_together(in, layer), Tile::kTokens);
  Arguments arguments{
      .weights = Tile::kQuantized ? map_tiles(matrix, Tile::kOutputs)
                                  : map_panels(as_numbers(matrix.rows_at(matrix.data, matrix.outputs)), Tile::kOutputs),
      .inputs = map_panels(in, tokens_each),
      .layer = layer,
      .tokens_each = tokens_each,
      .out = out};
  std::ranges::copy(leaves, arguments.leaves);
  const auto launch_tiles = [&](Range tiles) {
    const int cluster = choose_cluster<Tile>(tiles.size(), leaves, multiprocessors);
    const bool alone =
        Tile::kBlocks == 1 || (!Tile::kQuantized && Tile::kGroups > 1 && tiles.size() <= multiprocessors);
    const int ring_bytes = (Tile::kTokens > 128 ? 208
                            : alone             ? 160
                                                : 96)
                           << 10;  // Otherwise two blocks share a multiprocessor.
    arguments.tiles = tiles;
    arguments.leaves_each = static_cast<int>(leaves.size()) / cluster;
    arguments.slots = min_of(ring_bytes / Tile::kSlotBytes, kMaxSlots);
    stream.launch(tiled_kernel<Tile>,
                  {.grid = dim3(cluster, Tile::kParks ? min_of(tiles.size(), multiprocessors) : tiles.size()),
                   .threads = Tile::kThreads,
                   .shared_bytes = Tile::tail_offset(arguments.slots) + sizeof(typename Tile::Tail),
                   .cluster = cluster},
                  arguments);
  };

  // Large tiles that would leave most of the GPU idle in the last round go to clusters, in a launch of their own.
  // An expert's tokens come in any order, so all of its tiles must add alike.
  const int tiles = count_tiles<Tile>(in, layer);
  const int rest = Tile::kTokens > 64 && !layer.has_experts() && tiles > multiprocessors ? tiles % multiprocessors : 0;
  if (rest == 0 || choose_cluster<Tile>(rest, leaves, multiprocessors) == 1) return launch_tiles({0, tiles});
  launch_tiles({0, tiles - rest});
  launch_tiles({tiles - rest, tiles});
}

template <class T, bool kTree, bool kQuantized>
void launch_part(Stream& stream, Rows in, const Linear& layer, std::span<const Leaf> leaves, Rows out) {
  using Medium = Tiling<T, 1, 64, kTree, kQuantized>;
  constexpr int64_t kSmallProduct = int64_t{1} << 31;
  const bool small = int64_t{in.count} * layer.outputs() * layer.weight.inputs <= kSmallProduct &&
                     count_tiles<Medium>(in, layer) <= 2 * stream.multiprocessors();
  const int rows = rows_together(in, layer);
  if (rows <= 32) return launch<Tiling<T, 1, 32, kTree, kQuantized>>(stream, in, layer, leaves, out);
  if (rows <= 64 || small) return launch<Medium>(stream, in, layer, leaves, out);
  if (even_share(rows, 128) <= 96) return launch<Tiling<T, 2, 96, kTree, kQuantized>>(stream, in, layer, leaves, out);
  launch<Tiling<T, 2, 128, kTree, kQuantized>>(stream, in, layer, leaves, out);
}

// Expanding costs the same for any number of tokens, so tiles take as many as fit, and small ones need many warps.
template <class T>
void launch_quantized_part(Stream& stream, Rows in, const Linear& layer, std::span<const Leaf> leaves, Rows out) {
  with_ceiling<32, 64, 128, 192, 224, 256>(even_share(rows_together(in, layer), 256), [&](auto tokens) {
    launch<Tiling<T, 2, decltype(tokens)::value, false, true>>(stream, in, layer, leaves, out);
  });
}

}  // namespace

void wgmma_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order) {
  with_16_bit_type(in.dtype, [&]<class T>(T) {
    for (int part = 0; part < order.part_count; ++part) {
      const std::span leaves(order.leaves + order.parts[part].begin, order.parts[part].size());
      const auto dense = keeps_order ? launch_part<T, true, false> : launch_part<T, false, false>;
      const auto quantized = keeps_order ? launch_part<T, true, true> : launch_quantized_part<T>;
      const Rows sums = out.rows(part * in.count, in.count);
      switch (layer.weight.format) {
        case WeightFormat::Dense:
          dense(stream, in, layer, leaves, sums);
          break;
        case WeightFormat::Int8:
        case WeightFormat::Int4:
          quantized(stream, in, layer, leaves, sums);
          break;
      }
    }
  });
}

}  // namespace shardwise::cuda
