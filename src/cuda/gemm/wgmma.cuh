#pragma once

// Linear layers for tens of rows and more, on Hopper.
//
// A block owns a tile of outputs and tokens. The copy engine fills a ring with slabs of inputs and weights, and brings
// the first weights before the previous kernel has finished. Each warpgroup sums 64 of the outputs. Where tiles are too
// few to occupy the GPU, a cluster of blocks shares one: each sums a subtree of the SumOrder, and they join their sums
// through each other's shared memory.
//
// A Tile is a Tiling with what depends on the operands: kSlab, kRunsStartSlabs, copy_weights and add_leaf.

#include <algorithm>
#include <span>

#include "cuda/gemm/tile_sums.cuh"
#include "cuda/hopper/copies.cuh"
#include "cuda/hopper/ring.cuh"
#include "cuda/hopper/tensor_map.hpp"
#include "cuda/hopper/warpgroup.cuh"

namespace shardwise::cuda::tiled {

inline constexpr int kMaxCluster = 8;

/// A slot has a panel of inputs, then the weights, and then their group scales.
struct Arguments {
  CUtensorMap weights;
  CUtensorMap inputs;
  CUtensorMap scales;
  int weight_bytes;
  int scale_bytes;
  int slot_bytes;
  int slots;
  Linear layer;
  const float* token_scales;
  Leaf leaves[kLeaves];
  int leaves_each;  // For a block of the cluster.
  int tokens_each;  // For a tile. The rest of its room holds stale data, whose sums are dropped.
  bool reads_once;  // Each weight.
  Range tiles;
  Rows out;
};

/// Without kTree, a block sums all its leaves in one chain, which needs a quarter of the registers.
template <class Element, int kGroupCount, int kTokenCount, bool kKeepsTree, int kBlockCount>
struct Tiling {
  using T = Element;
  static constexpr int kGroups = kGroupCount;
  static constexpr int kTokens = kTokenCount;
  static constexpr bool kTree = kKeepsTree;
  static constexpr int kBlocks = kBlockCount;  // For a multiprocessor.
  static constexpr int kOutputs = kGroups * kGroupRows;
  static constexpr int kSummers = kGroups * kWarpgroup;
  static constexpr int kInputBytes = kTokens * kPanelRowBytes;
  static constexpr bool kScalesTokens = false;
  static constexpr bool kJoinsLeaves = false;  // They follow each other, on the edges of slabs, and can be one run.

  // A tile's sums take the ring's place at the end, except for a large tree, which parks its first half there.
  // The ring is then free to run ahead, so such a block can take one tile after another.
  static constexpr bool kParks = kTree && kGroups > 1;
  static constexpr bool kTrades = kParks || kTokens > 192;  // Registers, which only a whole warpgroup can give.
  static constexpr int kThreads = kSummers + (kTrades ? kWarpgroup : 2 * kWarp);
  static constexpr int kSumStride = kOutputs + 4;  // Free of bank conflicts.
  static constexpr int kSumBytes = sizeof(float) * kTokens * kSumStride;

  static SHARDWISE_SHARED int sums_offset(const Arguments& arguments) {
    return kParks ? arguments.slots * arguments.slot_bytes : 0;
  }
  static SHARDWISE_SHARED int tail_offset(const Arguments& arguments) {
    return max_of(arguments.slots * arguments.slot_bytes, sums_offset(arguments) + kSumBytes);
  }

  struct Tail {
    alignas(16) float biases[kOutputs];
    float token_scales[kParks ? 1 : kTokens];  // Parked sums leave no room for them.
    RingBarriers barriers;
  };

  /// Stands in for LeafFactors.
  struct Factors {
    __device__ Factors(const Matrix&, int) {}
    __device__ void apply(float (&)[kTokens / 8][4]) const {}
  };
};

/// Grid x is the block of the cluster. Tiles with the same weights are neighbours. The largest go through all weights
/// for one strip of tokens at a time, whose inputs then stay in L2.
template <class Tile, class Visitor>
__device__ __forceinline__ void for_each_tile(const Arguments& arguments, Visitor visit) {
  constexpr int kWidestStrip = 8;
  const int across = count_token_tiles(arguments.out.count, arguments.layer, Tile::kTokens);
  const int strip = Tile::kParks || Tile::kScalesTokens ? even_share(across, kWidestStrip) : across;
  const int strip_tiles = strip * ceil_div(arguments.layer.outputs(), Tile::kOutputs);
  const Range tiles = arguments.tiles;
#pragma unroll 1
  for (int tile = tiles.begin + static_cast<int>(blockIdx.y); tile < tiles.end; tile += static_cast<int>(gridDim.y)) {
    const int earlier_strips = Tile::kParks || Tile::kScalesTokens ? tile / strip_tiles : 0;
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
  for (int index = 0; index < (Tile::kJoinsLeaves ? 1 : 2); ++index) {
    const Range run = leaf.runs[index];
#pragma unroll 1
    for (int column = Tile::kRunsStartSlabs || run.size() <= 0 ? run.begin : run.begin & -Tile::kSlab; column < run.end;
         column += Tile::kSlab)
      visit(column, run);
  }
}

/// Brings the codes of a slab that starts at `column`, and their group scales if the slot has room for any.
__device__ __forceinline__ void copy_tiles(const Arguments& arguments, uint32_t to, int row, int column, int tile_bytes,
                                           uint32_t barrier) {
  copy_panel(to, arguments.weights, row / kTileBlocks, column / kBlockInputs * (tile_bytes / kMappedBytes), barrier,
             arguments.reads_once);
  if (arguments.scale_bytes == 0) return;
  copy_panel(to + arguments.weight_bytes, arguments.scales, row / kTileBlocks,
             arguments.layer.weight.scales.group_of(column) * kTileBlocks, barrier);
}

/// For one thread, which brings either the inputs or the weights.
template <class Tile>
__device__ __forceinline__ void fill_ring(const Arguments& arguments, uint32_t ring, RingCursor cursor, bool inputs) {
  const int bytes = inputs ? arguments.tokens_each * kPanelRowBytes : arguments.weight_bytes + arguments.scale_bytes;
  prefetch_map(inputs ? arguments.inputs : arguments.weights);
  if (inputs) pdl_wait();
  for_each_tile<Tile>(arguments, [&](Corner corner) {
#pragma unroll 1
    for (int leaf = 0; leaf < arguments.leaves_each; ++leaf) {
      for_each_slab<Tile>(own_leaf(arguments, leaf), [&](int column, Range) {
        const uint32_t slot = ring + cursor.slot() * arguments.slot_bytes;
        cursor.wait_until_free();
        cursor.expect(bytes);
        if (inputs) {
          copy_panel(slot, arguments.inputs, corner.tokens.first, column, cursor.filled());
        } else {
          Tile::copy_weights(arguments, slot + Tile::kInputBytes, corner.tokens.weights + corner.output, column,
                             cursor.filled());
        }
        cursor.advance();
      });
    }
  });
}

/// A thread's share of a tile's sums.
template <class Tile>
struct Sums {
  static constexpr int kCount = Tile::kTokens / 2;
  float at[Tile::kTokens / 8][4] = {};

  __device__ float& operator[](int i) { return at[i / 4][i % 4]; }

  /// Where sum `i` goes in a [token][output] tile.
  static __device__ int place(int i) { return place_of_sum<Tile::kSumStride>(i) + 16 * warp_index(); }

  __device__ void store(float* tile) { store_sums<Tile::kSumStride>(at, tile + 16 * warp_index()); }

  template <class Term>
  __device__ void add(Term term) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) (*this)[i] += term(i);
  }
};

template <class Tile>
__device__ __forceinline__ void sync_consumers() {
  sync_at<Tile::kSummers>(1);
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
                                         const typename Tile::Factors& factors, RingCursor& cursor, float* tile) {
  Sums<Tile> sums;
  Subtrees<Tile> subtrees;
#pragma unroll 1
  for (int leaf = 0; leaf < (Tile::kJoinsLeaves ? 1 : arguments.leaves_each); ++leaf) {
    if constexpr (Tile::kTree) sums = {};
    Tile::add_leaf(arguments, own_leaf(arguments, leaf), ring, group, cursor, sums.at);
    if constexpr (Tile::kTree) {
      factors.apply(sums.at);
      subtrees.join(leaf, sums, tile);
    }
  }
  if constexpr (!Tile::kTree) factors.apply(sums.at);
  if (!Tile::kParks) sync_consumers<Tile>();  // All have left the ring.
  sums.store(tile);
}

/// Four sums at a shared address, joined over the blocks of the cluster, which has kBlocks at most.
template <int kBlocks>
__device__ __forceinline__ Float4 join(uint32_t address, int first_block = 0) {
  if constexpr (kBlocks > 1) {
    return join<kBlocks / 2>(address, first_block) + join<kBlocks / 2>(address, first_block + kBlocks / 2);
  } else {
    Float4 sums{};
    asm volatile(
        "{.reg .b32 at; .reg .pred p; setp.lt.u32 p, %5, %6; mapa.shared::cluster.u32 at, %4, %5;"
        "@p ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [at];}"
        : "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3])
        : "r"(address), "r"(first_block), "r"(gridDim.x));
    return sums;
  }
}

template <class Tile, int kBlocks>
__device__ __forceinline__ void finish_share(const Arguments& arguments, Corner corner, const float* tile,
                                             const typename Tile::Tail& tail) {
  finish_tile<Tile, kBlocks>(
      arguments.layer, arguments.out, corner, tail.biases,
      [&](int token, int row) {
        const float* at = tile + token * Tile::kSumStride + row;
        const Float4 sums = kBlocks == 1 ? load_float4(at) : join<kBlocks>(shared_address(at));
        return Tile::kScalesTokens ? sums * tail.token_scales[token] : sums;
      },
      static_cast<int>(blockIdx.x), kBlocks <= 2 ? kBlocks : static_cast<int>(gridDim.x));
}

template <class Tile>
__device__ __forceinline__ void finish_together(const Arguments& arguments, Corner corner, const float* tile,
                                                const typename Tile::Tail& tail) {
  gridDim.x == 1 ? sync_consumers<Tile>() : sync_cluster();
  if (gridDim.x == 1) {
    finish_share<Tile, 1>(arguments, corner, tile, tail);
  } else if (gridDim.x == 2) {
    finish_share<Tile, 2>(arguments, corner, tile, tail);
  } else if (gridDim.x <= 4) {
    finish_share<Tile, 4>(arguments, corner, tile, tail);
  } else {
    finish_share<Tile, kMaxCluster>(arguments, corner, tile, tail);
  }
  if (gridDim.x > 1) meet_cluster();  // Everyone has read this block's sums.
  if (Tile::kParks) sync_consumers<Tile>();
}

template <class Tile>
__device__ __forceinline__ void take_tile(const Arguments& arguments, Corner corner, std::byte* ring, int group,
                                          RingCursor& cursor, typename Tile::Tail& tail) {
  auto* tile = reinterpret_cast<float*>(ring + Tile::sums_offset(arguments));
  const auto bias = load_bias<Tile>(arguments.layer, corner);
  const typename Tile::Factors factors(arguments.layer.weight,
                                       corner.tokens.weights + corner.output + 16 * warp_index());
  pdl_wait();
  const bool has_token = Tile::kScalesTokens && thread_index() < corner.tokens.count;
  const float token_scale = has_token ? arguments.token_scales[corner.tokens.first + thread_index()] : 0;
  sum_tile<Tile>(arguments, ring, group, factors, cursor, tile);
  if (thread_index() < Tile::kOutputs) tail.biases[thread_index()] = static_cast<float>(bias);
  if (has_token) tail.token_scales[thread_index()] = token_scale;

  finish_together<Tile>(arguments, corner, tile, tail);
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    tiled_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  begin_product(arguments.layer);
  auto& tail = *reinterpret_cast<typename Tile::Tail*>(memory + Tile::tail_offset(arguments));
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
    for_each_tile<Tile>(arguments,
                        [&](Corner corner) { take_tile<Tile>(arguments, corner, memory, group, cursor, tail); });
  }
}

/// The number of blocks that share each of `tiles` tiles.
template <class Tile>
int choose_cluster(int tiles, std::span<const Leaf> leaves, int multiprocessors, bool is_quantized) {
  constexpr int kLeastInputs = 256;  // With fewer for each block, joining a large tile takes longer than it saves.
  int inputs = 0;
  for (const Leaf& leaf : leaves) inputs += leaf.runs[0].size() + leaf.runs[1].size();
  const auto pays = [&](int cluster) {
    // Small tiles wait on memory. Some room stays free, for the next kernel to fetch its weights.
    if (Tile::kGroups == 1) return 2 * cluster * tiles <= 3 * multiprocessors;
    // Large clusters pack less well: of 132 multiprocessors, threes fill 117, and fours and eights 120.
    const int room = cluster <= 2   ? multiprocessors
                     : cluster == 3 ? multiprocessors * 7 / 8
                                    : multiprocessors * 10 / 11;
    // These start while other blocks still hold places, and one cluster that has to wait doubles the time.
    if (is_quantized && Tile::kBlocks == 2) return cluster * tiles <= (cluster <= 2 ? 2 * room : room * 7 / 4);
    return cluster * tiles <= room && inputs / cluster >= kLeastInputs;
  };
  for (int cluster = static_cast<int>(leaves.size()); cluster > 1; --cluster) {
    const bool may_be_uneven = Tile::kJoinsLeaves && (Tile::kBlocks == 2 || cluster == 3);
    if ((may_be_uneven || leaves.size() % cluster == 0) && pays(cluster)) return cluster;
  }
  return 1;
}

template <class Tile>
int count_tiles(int rows, const Linear& layer) {
  return count_token_tiles(rows, layer, Tile::kTokens) * ceil_div(layer.outputs(), Tile::kOutputs);
}

/// The arguments that say what is multiplied, less the maps. Tiles share the tokens evenly, because the copy engine is
/// slow at filling in rows that do not exist.
template <class Tile>
Arguments arguments_for(const Linear& layer, Rows out) {
  const int rows = rows_together(out, layer);
  return {.layer = layer,
          .tokens_each = even_share(rows, Tile::kTokens),
          .reads_once = rows <= Tile::kTokens && !layer.has_experts(),
          .out = out};
}

/// Maps so many blocks of a quantised matrix for a slab, and the group scales that change along a row.
template <class Tile>
void map_codes(Arguments& arguments, int blocks) {
  const Matrix& matrix = arguments.layer.weight;
  arguments.weights = map_tiles(matrix, Tile::kOutputs, blocks);
  arguments.weight_bytes = Tile::kOutputs * blocks * blocks_of(matrix.format).bytes();
  if (!has_group_scales(matrix.format) || matrix.format == WeightFormat::Nvfp4) return;
  const int groups = max_of(kBlockInputs >> matrix.scales.shift, 1);
  arguments.scales = map_group_scales(matrix, Tile::kOutputs, groups);
  arguments.scale_bytes = Tile::kOutputs * groups * int{sizeof(float)};
}

/// Many wide experts have more tiles than a grid has rows.
template <class Tile>
void launch_range(Stream& stream, Arguments arguments, Range tiles, int cluster) {
  for (int first = tiles.begin; first < tiles.end; first += kMaxGridY) {
    arguments.tiles = {first, min_of(first + kMaxGridY, tiles.end)};
    const int count = arguments.tiles.size();
    stream.launch(tiled_kernel<Tile>,
                  {.grid = dim3(cluster, Tile::kParks ? min_of(count, stream.multiprocessors()) : count),
                   .threads = Tile::kThreads,
                   .shared_bytes = Tile::tail_offset(arguments) + sizeof(typename Tile::Tail),
                   .cluster = cluster},
                  arguments);
  }
}

template <class Tile>
void launch(Stream& stream, Arguments arguments, std::span<const Leaf> leaves) {
  const Linear& layer = arguments.layer;
  const bool is_quantized = layer.weight.is_quantized();
  const int multiprocessors = stream.multiprocessors();
  std::ranges::copy(leaves, arguments.leaves);
  arguments.slot_bytes = round_up(Tile::kInputBytes + arguments.weight_bytes + arguments.scale_bytes, 1024);
  const auto cluster_for = [&](int tiles) {
    return choose_cluster<Tile>(tiles, leaves, multiprocessors, is_quantized);
  };
  const auto launch_tiles = [&](Range tiles) {
    const int cluster = cluster_for(tiles.size());
    const bool alone = Tile::kBlocks == 1 || (!is_quantized && Tile::kGroups > 1 && tiles.size() <= multiprocessors);
    const int ring_kilobytes = Tile::kTokens > 128 ? 208 : alone ? 160 : 96;  // Or two blocks share a multiprocessor.
    arguments.leaves_each = static_cast<int>(leaves.size()) / cluster;
    if constexpr (Tile::kJoinsLeaves) {
      const Range all{leaves.front().runs[0].begin, leaves.back().runs[0].end};
      arguments.leaves_each = 1;
      for (int block = 0; block < cluster; ++block) {
        const Range slabs = even_part(ceil_div(all.size(), Tile::kSlab), cluster, block);
        arguments.leaves[block].runs[0] = {all.begin + slabs.begin * Tile::kSlab, all.begin + slabs.end * Tile::kSlab};
      }
    }
    arguments.slots = min_of((ring_kilobytes << 10) / arguments.slot_bytes, kMaxSlots);
    launch_range<Tile>(stream, arguments, tiles, cluster);
  };

  // Large tiles that would leave most of the GPU idle in the last round go to clusters, in a launch of their own.
  // An expert's tokens come in any order, so all of its tiles must add alike.
  const int tiles = count_tiles<Tile>(arguments.out.count, layer);
  const int rest = Tile::kTokens > 64 && !layer.has_experts() && tiles > multiprocessors ? tiles % multiprocessors : 0;
  if (rest == 0 || cluster_for(rest) == 1) return launch_tiles({0, tiles});
  launch_tiles({0, tiles - rest});
  launch_tiles({tiles - rest, tiles});
}

/// Calls `launch.operator()<kGroups, kTokens>()` with a tile that has room for a tree.
template <class Launch>
void with_usual_tile(const Stream& stream, Rows in, const Linear& layer, Launch launch) {
  constexpr int64_t kSmallProduct = int64_t{1} << 31;
  const bool small = int64_t{in.count} * layer.outputs() * layer.weight.inputs <= kSmallProduct &&
                     count_tiles<Tiling<__half, 1, 64, false, 2>>(in.count, layer) <= 2 * stream.multiprocessors();
  const int rows = rows_together(in, layer);
  if (rows <= 32) return launch.template operator()<1, 32>();
  if (rows <= 64 || small) return launch.template operator()<1, 64>();
  if (even_share(rows, 128) <= 96) return launch.template operator()<2, 96>();
  launch.template operator()<2, 128>();
}

/// Calls `launch(T{}, leaves, sums)` for each part of an order.
template <class Launch>
void for_each_part(Rows in, const SumOrder& order, Rows out, Launch launch) {
  with_16_bit_type(in.dtype, [&](auto type) {
    for (int part = 0; part < order.part_count; ++part) {
      launch(type, std::span(order.leaves + order.parts[part].begin, order.parts[part].size()),
             out.rows(part * in.count, in.count));
    }
  });
}

}  // namespace shardwise::cuda::tiled
