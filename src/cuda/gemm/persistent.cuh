#pragma once

// Linear layers for hundreds of rows and more, on Hopper.
//
// Blocks stay, and take one tile of 128 outputs after another, so the ring fills for the next tile while the last is
// finished. The two blocks of a cluster have neighbouring outputs of the same tokens. Each brings half of those for
// both, since L2 could not feed the tensor cores otherwise. Tokens are the side of the instruction whose size is free,
// so a tile costs what its tokens do, in steps of 16: that evens out the rounds, and suits experts.
//
// A Kind has what depends on the operands: kSlab, kMostTokens, kScales, kKeepsTree, copy_weights and sum_run, whose
// sums start as zeros unless it keeps a tree.

#include <algorithm>
#include <span>

#include "cuda/gemm/gemm.cuh"
#include "cuda/gemm/tile_store.cuh"
#include "cuda/hopper/ring.cuh"

namespace shardwise::cuda::persistent {

inline constexpr int kOutputs = 2 * kGroupRows;
inline constexpr int kSummers = 2 * kWarpgroup;
inline constexpr int kTokenStep = 16;
inline constexpr int kWeightBytes = kOutputs * kPanelRowBytes;  // Of a slab, as are the next.
inline constexpr int kScaleBytes = kOutputs * sizeof(float);

inline constexpr int kFillerRegisters = 24;

struct Arguments {
  CUtensorMap weights;
  CUtensorMap inputs;
  CUtensorMap scales;
  TileOutput out;
  Linear layer;
  Leaf leaves[kLeaves];  // In whole slabs. Without a tree there is one, of one run.
  int tokens_each;
  int box_rows;  // Tokens in one copy.
  int slots;
  int slot_bytes;  // The weights, and then the inputs.
  int across;      // Tiles of tokens.
  int strip;
  int pairs;  // Tiles of outputs, for a cluster.
  bool reads_once;
};

template <class Kind>
struct Shared {
  static constexpr int kParkedQuads = Kind::kKeepsTree ? Kind::kMostTokens / 8 * kSummers : 1;
  static constexpr int kRingBytes = (Kind::kKeepsTree ? 128 : 192) * 1024 + 4 * kScaleBytes;

  std::byte staging[2][TileOutput::kStagingBytes];
  std::byte ring[kRingBytes];  // The slots, and then their scales.
  Float4 parked[kParkedQuads];
  RingBarriers barriers;
};

struct Tile {
  ExpertTile tokens;  // None after the last.
  int pair;

  __device__ int output() const { return (2 * pair + static_cast<int>(blockIdx.x)) * kOutputs; }
  __device__ int weight_row(const Linear& layer) const { return tokens.expert * layer.outputs_each + output(); }
};

/// All weights meet one strip of tokens at a time, whose inputs then stay in L2.
__device__ __forceinline__ Tile find_tile(const Arguments& arguments, int index) {
  if (index >= arguments.across * arguments.pairs) return {};
  if (arguments.layer.has_experts()) {
    const auto* listed = reinterpret_cast<const int*>(arguments.layer.tiles.tiles + index / arguments.pairs);
    return {{__ldcg(listed), __ldcg(listed + 1), __ldcg(listed + 2)}, index % arguments.pairs};
  }
  const int earlier = index / (arguments.strip * arguments.pairs) * arguments.strip;
  const int width = min(arguments.strip, arguments.across - earlier);
  index -= earlier * arguments.pairs;
  const int first = (earlier + index % width) * arguments.tokens_each;
  return {{0, first, min(arguments.tokens_each, arguments.out.rows.count - first)}, index / width};
}

/// Each tile is looked up while the one before is at work.
template <class Visitor>
__device__ __forceinline__ void for_each_tile(const Arguments& arguments, Visitor visit) {
  auto index = static_cast<int>(blockIdx.y);
  Tile next = find_tile(arguments, index);
#pragma unroll 1
  while (next.tokens.count > 0) {
    const Tile tile = next;
    next = find_tile(arguments, index += static_cast<int>(gridDim.y));
    visit(tile);
  }
}

/// For one thread, which brings either the inputs or the weights. The latter do not wait for the previous kernel.
template <class Kind>
__device__ __forceinline__ void fill_ring(const Arguments& arguments, uint32_t ring, RingCursor cursor, bool inputs) {
  prefetch_map(inputs ? arguments.inputs : arguments.weights);
  if (inputs) pdl_wait();
  const int box = arguments.box_rows;
  for_each_tile(arguments, [&](const Tile& tile) {
    const int rows = round_up(tile.tokens.count, box);
#pragma unroll 1
    for (int index = 0; index < (Kind::kKeepsTree ? 2 * kLeaves : 1); ++index) {
      const Range run = arguments.leaves[index / 2].runs[index % 2];
#pragma unroll 1
      for (int column = run.begin; column < run.end; column += Kind::kSlab, cursor.advance()) {
        const uint32_t slot = ring + cursor.slot() * arguments.slot_bytes;
        cursor.wait_until_free();
        cursor.expect(inputs ? rows * kPanelRowBytes : kWeightBytes + (Kind::kScales ? kScaleBytes : 0));
        if (inputs) {
#pragma unroll 1
          for (int row = static_cast<int>(blockIdx.x) * box; row < rows; row += 2 * box) {
            copy_panel_to_pair(slot + kWeightBytes + row * kPanelRowBytes, arguments.inputs, tile.tokens.first + row,
                               column, cursor.filled());
          }
        } else {
          Kind::copy_weights(arguments, slot,
                             ring + arguments.slots * arguments.slot_bytes + cursor.slot() * kScaleBytes,
                             tile.weight_row(arguments.layer), column, cursor.filled());
        }
      }
    }
  });
}

template <int kTiles, class Term>
__device__ __forceinline__ void for_each_sum(Term term) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) term(i / 4, i % 4);
}

/// `sum_run(leaf, to)` gives a leaf's sums. Those of the first four wait in shared memory.
template <int kTiles, class SumRun>
__device__ __forceinline__ void sum_tree(float (&sums)[kTiles][4], Float4* parked, SumRun sum_run) {
  static_assert(kLeaves == 8);
  Float4* own = parked + thread_index();
  float second[kTiles][4] = {};
  float third[kTiles][4] = {};
#pragma unroll 1
  for (int first = 0; first < kLeaves; first += 4) {
    sum_run(first, sums);
    sum_run(first + 1, second);
    for_each_sum<kTiles>([&](int tile, int i) { sums[tile][i] += second[tile][i]; });
    sum_run(first + 2, second);
    sum_run(first + 3, third);
    for_each_sum<kTiles>([&](int tile, int i) { sums[tile][i] += second[tile][i] + third[tile][i]; });
    if (first == 0) for_each_sum<kTiles>([&](int tile, int i) { own[tile * kSummers].at[i] = sums[tile][i]; });
  }
  for_each_sum<kTiles>([&](int tile, int i) { sums[tile][i] += own[tile * kSummers].at[i]; });
}

template <class Kind>
__device__ __forceinline__ void take_tiles(const Arguments& arguments, Shared<Kind>& shared, int group,
                                           RingCursor cursor) {
  constexpr int kTiles = Kind::kMostTokens / 8;
  pdl_wait();
  // Products in a function that is called are not pipelined, so these must not be left to the compiler's estimate.
  for_each_tile(arguments, [&](const Tile& tile) __attribute__((always_inline)) {
    TileStore<typename Kind::T, Kind::kScales> store(arguments.layer, arguments.out, tile.tokens,
                                                     tile.output() + group * kGroupRows);
    float sums[kTiles][4];
    const int steps = __shfl_sync(kAllLanes, ceil_div(tile.tokens.count, kTokenStep), 0);
    with_constant<1, Kind::kMostTokens / kTokenStep>(steps, [&](auto known) __attribute__((always_inline)) {
      constexpr int kUsed = decltype(known)::value * kTokenStep / 8;
      float used[kUsed][4] = {};
      const auto sum_run = [&](int leaf, auto& to) __attribute__((always_inline)) {
        const auto slabs = [&](int run) { return ceil_div(arguments.leaves[leaf].runs[run].size(), Kind::kSlab); };
        Kind::sum_run(arguments, shared.ring, group, cursor, slabs(0) + (Kind::kKeepsTree ? slabs(1) : 0), to);
      };
      if constexpr (Kind::kKeepsTree) {
        sum_tree(used, shared.parked, sum_run);
      } else {
        sum_run(0, used);
      }
      for_each_sum<kTiles>([&](int tile, int i) { sums[tile][i] = tile < kUsed ? used[tile % kUsed][i] : 0; });
    });
    store.finish(sums, shared_address(shared.staging[group]), 1 + group);
  });
  wait_for_stores();
}

template <class Kind>
__global__ void __launch_bounds__(kSummers + kWarpgroup, 1)
    persistent_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<Kind>*>(memory);
  begin_product(arguments.layer);
  shared.barriers.start(2, 2 * kSummers / kWarp);
  sync_cluster();
  const RingCursor cursor(shared.barriers, arguments.slots);
  if (const int group = warpgroup_index(); group == 2) {
    give_registers<kFillerRegisters>();
    if (lane_index() == 0 && warp_index() % 4 < 2)
      fill_ring<Kind>(arguments, shared_address(shared.ring), cursor, warp_index() % 4 == 1);
  } else {
    take_registers<kFillerRegisters>();
    take_tiles<Kind>(arguments, shared, group, cursor);
    meet_cluster();  // The other block no longer reports to this one's barriers.
  }
}

/// The tokens of a tile with which the rounds take the least time.
inline int choose_tokens(int rows, int pairs, int clusters, int most) {
  const auto cost = [&](int tokens) {
    constexpr int kChange = 48;  // What a tile costs besides, in tokens: its end, and the power to bring its weights.
    return ceil_div(ceil_div(rows, tokens) * pairs, clusters) * (tokens + kChange);
  };
  int best = most;
  for (int tokens = most; tokens > 0; tokens -= kTokenStep) best = cost(tokens) < cost(best) ? tokens : best;
  return round_up(even_share(rows, best), kTokenStep);
}

/// All but the maps and the leaves.
template <class Kind>
Arguments plan(const Stream& stream, const Linear& layer, Rows out, bool adds) {
  constexpr int kStripTokens = 2048;
  Arguments arguments{.out = {layer, out, adds}, .layer = layer, .pairs = ceil_div(layer.outputs(), 2 * kOutputs)};
  if (layer.has_experts()) {
    arguments.tokens_each = round_up(layer.tiles.rows, 2 * kTokenStep);
    arguments.box_rows = arguments.tokens_each % 64 == 0 ? 2 * kTokenStep : kTokenStep;
    arguments.across = layer.tiles.count;
  } else {
    arguments.tokens_each = choose_tokens(out.count, arguments.pairs, stream.multiprocessors() / 2, Kind::kMostTokens);
    arguments.box_rows = arguments.tokens_each / 2;
    arguments.across = ceil_div(out.count, arguments.tokens_each);
    arguments.strip = even_share(arguments.across, kStripTokens / arguments.tokens_each);
    arguments.reads_once = arguments.across == 1;
  }
  arguments.slot_bytes = kWeightBytes + arguments.tokens_each * kPanelRowBytes;
  arguments.slots = min_of(Shared<Kind>::kRingBytes / (arguments.slot_bytes + kScaleBytes), kMaxSlots);
  return arguments;
}

template <class Kind>
void launch(Stream& stream, const Arguments& arguments) {
  const int clusters = min_of(arguments.across * arguments.pairs, stream.multiprocessors() / 2);
  stream.launch(persistent_kernel<Kind>, {dim3(2, clusters), kSummers + kWarpgroup, sizeof(Shared<Kind>), 2},
                arguments);
}

}  // namespace shardwise::cuda::persistent
