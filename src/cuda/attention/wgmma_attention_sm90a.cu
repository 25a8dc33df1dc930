// Attention for runs of tokens, on Hopper. Blocks stay, and take some queries of one head at a time. One warpgroup has
// keys and values copied from their pages into a ring, and widens the codes of an fp8 cache. The others have 64 queries
// each. They take turns at the tensor cores, and each weighs a tile of keys while it adds the values of the last.

#include "cuda/attention/cache_codes.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/attention/tile_queue.cuh"
#include "cuda/hopper/copies.cuh"
#include "cuda/hopper/ring.cuh"
#include "cuda/hopper/warpgroup.cuh"

namespace shardwise::cuda {
namespace {

static_assert(FloatingMap::kRows == kPageTokens);

struct Arguments : AttentionArguments {
  FloatingMap in_pages;
  FloatingMap in_rows;  // Of `qkv`.
  int section_heads;
  int* taken;
};

/// Heads of kSize, as panels.
template <int kRows, int kSize>
struct Tile {
  uint4 pieces[kSize / kPanelWidth][kRows][kPanelWidth / 8];

  __device__ uint64_t operand() const { return panel_operand(shared_address(pieces), sizeof(pieces[0])); }

  /// What to add to operand() for the part that starts at a row and a dimension.
  static __device__ constexpr int offset(int row, int d) {
    return (d / kPanelWidth * kRows + row) * (kPanelWidth / 8) + d % kPanelWidth / 8;
  }

  /// Finds the pieces of the rows from `first` on, which is a multiple of 8.
  __device__ auto places(int first) {
    return
        [this, first](int row, int d) { return &pieces[d / kPanelWidth][first + row][d % kPanelWidth / 8 ^ row % 8]; };
  }

  /// A warp has so many rows copied to this slot, once it is free, and zeros after them. `find(row)` gives the address
  /// of every 64th. Only the first lane reports.
  template <class Find>
  __device__ __forceinline__ void fetch(const FloatingMap& map, int rows, const RingCursor& cursor, Find find) {
    constexpr int kPanels = kSize / kPanelWidth;
    const int panel = lane_index() % kPanels;
    const int row = min(lane_index() / kPanels * kPageTokens, kRows - kPageTokens);
    const FloatingBox box(map, find(row < rows ? row : 0), rows - row, panel * kPanelWidth);
    cursor.wait_until_free();
    __syncwarp();  // A lane that neither copies nor reports could otherwise miss a whole lap.
    if (lane_index() < kPanels * kRows / kPageTokens) box.fetch(shared_address(pieces[panel][row]), cursor.filled());
    if (lane_index() == 0) cursor.expect(sizeof(pieces));
  }
};

template <int kSize>
struct Shared {
  // With small heads the softmax takes twice as long as the products, and there are registers for a third group.
  static constexpr int kGroups = kSize <= 64 ? 3 : 2;
  static constexpr int kKeptRegisters = kGroups == 2 ? 40 : 32;
  static constexpr int kQueries = kGroups * kGroupRows;
  static constexpr int kKeys = kSize > 128 ? kPageTokens : 2 * kPageTokens;
  static constexpr int kQuerySlots = kSize > 128 ? 1 : 2;
  static constexpr int kSlots = kSize <= 64 ? kMaxSlots : 5;

  Tile<kQueries, kSize> queries[kQuerySlots];
  Tile<kKeys, kSize> ring[kSlots];
  HeadTile work[kQuerySlots];
  RingBarriers query_barriers;
  RingBarriers barriers;
};

/// The ring's order: a tile's values follow the keys of the next.
struct Entry {
  int tile;
  bool has_values;

  __device__ Entry(int index, int count)
      : tile(index % 2 == 0 ? max(index / 2 - 1, 0) : min(index + 1, count - 1) / 2),
        has_values(index % 2 == 0 ? index > 0 : index == count - 1) {}
};

/// Brings what one tile of queries sees. It calls `nears_end` a little before its last copies.
template <class T, int kSize, class NearsEnd>
__device__ __forceinline__ void fill_ring(const Arguments& arguments, const HeadTile& work, Shared<kSize>& shared,
                                          RingCursor& cursor, NearsEnd nears_end) {
  constexpr int kKeys = Shared<kSize>::kKeys;
  const CachedHead<T> cache(arguments, work.tile.first, arguments.layer.kv_head_of(work.head));
  const Range keys = work.tile.keys(arguments.layer);
  const int count = 2 * max(ceil_div(keys.size(), kKeys), 1);
#pragma unroll 1
  for (int index = 0; index < count; ++index, cursor.advance()) {
    if (index == count - 2) nears_end();
    const Entry entry(index, count);
    const int start = keys.begin + entry.tile * kKeys;
    shared.ring[cursor.slot()].fetch(arguments.in_pages, keys.end - start, cursor, [&](int row) {
      return cache.keys(start + row) + (entry.has_values ? kPageTokens * arguments.layer.head_stride : 0);
    });
  }
}

/// Starts copying the codes of the first pages of some keys, or those of their values.
template <class T, int kSize, int kPages>
__device__ __forceinline__ void fetch_codes(PageWidener<T, kSize> (&wideners)[kPages],
                                            const CachedHead<CacheCode>& cache, int size, Range keys, bool has_values,
                                            Tile<kPages * kPageTokens, kSize>& slot) {
  const int values = has_values ? kPageTokens : 0;
#pragma unroll
  for (int i = 0; i < kPages; ++i) {
    const int rows = keys.size() - i * kPageTokens;
    const CacheCode* page = cache.keys(keys.begin + (rows > 0 ? i * kPageTokens : 0));
    wideners[i].fetch(page + values * size, cache.key_scale(page, 0) + values, size, rows, size,
                      slot.places(i * kPageTokens));
  }
}

/// The same from codes, for the whole warpgroup. A slot's copies are on their way while the slot before is widened.
/// That slows the products, so tokens of this step come from `qkv`, where append_to_cache has left them rounded.
template <class T, int kSize, class NearsEnd>
__device__ __forceinline__ void fill_ring_from_codes(const Arguments& arguments, const HeadTile& work,
                                                     Shared<kSize>& shared, RingCursor& cursor, NearsEnd nears_end) {
  constexpr int kKeys = Shared<kSize>::kKeys;
  constexpr int kPages = kKeys / kPageTokens;
  const Attention& layer = arguments.layer;
  const QueryTile& tile = work.tile;
  const int size = layer.head_stride;
  const int kv_head = layer.kv_head_of(work.head);
  const CachedHead<CacheCode> cache(arguments, tile.first, kv_head);
  const Range keys = tile.keys(layer);
  const int count = 2 * max(ceil_div(keys.size(), kKeys), 1);
  PageWidener<T, kSize> arriving[kPages];
  RingCursor behind = cursor;
  bool has_arrivals = false;
#pragma unroll 1
  for (int index = 0; index <= count; ++index) {
    if (index == count - 2) nears_end();
    const Entry entry(index, count);
    const int start = keys.begin + entry.tile * kKeys;
    const bool widens = index < count && (!layer.appends || start < tile.first.position - tile.earlier);
    PageWidener<T, kSize> arrived[kPages];
#pragma unroll
    for (int i = 0; i < kPages; ++i) arrived[i] = arriving[i];
    auto& slot = shared.ring[cursor.slot()];
    if (widens) {
      cursor.wait_until_free();
      fetch_codes(arriving, cache, size, {start, keys.end}, entry.has_values, slot);
    } else if (index < count && warp_index() % 4 == 0) {
      slot.fetch(arguments.in_rows, keys.end - start, cursor, [&](int row) {
        return arguments.qkv.row<T>(tile.rows.begin + start + row - tile.first.position) +
               (entry.has_values ? layer.value_column(kv_head) : layer.key_column(kv_head));
      });
      if (lane_index() > 0) cursor.fill();
    } else if (index < count) {
      cursor.wait_until_free();
      cursor.fill();
    }
    commit_copies();
    if (has_arrivals) {
      wait_for_older_copies<1>();
#pragma unroll
      for (int i = 0; i < kPages; ++i) arrived[i].finish(shared.ring[behind.slot()].places(i * kPageTokens));
      publish_shared();
      behind.fill();
    }
    has_arrivals = widens;
    if (index > 0) behind.advance();
    if (index < count) cursor.advance();
  }
}

/// The first warp takes the tiles. The others are needed only for codes.
template <class T, class Stored, int kSize>
__device__ __forceinline__ void supply(const Arguments& arguments, Shared<kSize>& shared) {
  const bool leads = warp_index() % 4 == 0;
  if (!leads && !kIsCoded<Stored>) return;
  TileQueue<Shared<kSize>::kQueries> queue(arguments, arguments.section_heads, arguments.taken);
  RingCursor queries(shared.query_barriers, Shared<kSize>::kQuerySlots);
  RingCursor cursor(shared.barriers, Shared<kSize>::kSlots);
  for (;; queries.advance()) {
    const HeadTile& work = shared.work[queries.slot()];
    if (leads) {
      const HeadTile next = queue.take();
      queries.wait_until_free();
      pdl_wait();
      if (lane_index() == 0) shared.work[queries.slot()] = next;
      if (lane_index() == 0 && next.head < 0) queries.fill();
      if (next.head >= 0) {
        shared.queries[queries.slot()].fetch(arguments.in_rows, next.tile.rows.size(), queries, [&](int row) {
          return arguments.qkv.row<T>(next.tile.rows.begin + row) + next.head * arguments.layer.head_stride;
        });
      }
      __syncwarp();
    }
    const auto ask = [&] { leads ? queue.ask_for_next() : void(); };
    if constexpr (kIsCoded<Stored>) {
      constexpr int kSuppliers = 4;  // The barrier after those of the turns.
      sync_at<kWarpgroup>(kSuppliers);
      pdl_wait();
      if (work.head < 0) return;
      fill_ring_from_codes<T>(arguments, work, shared, cursor, ask);
      sync_at<kWarpgroup>(kSuppliers);
    } else {
      if (work.head < 0) return;
      fill_ring<T>(arguments, work, shared, cursor, ask);
    }
  }
}

/// A warpgroup's 64 queries of each tile.
template <class T, int kSize>
class Attender {
  using Memory = Shared<kSize>;
  static constexpr int kKeys = Memory::kKeys;
  using State = RunningSoftmax<T, kSize, kKeys>;

 public:
  __device__ __forceinline__ Attender(const Arguments& arguments, Memory& shared, int group)
      : arguments_(arguments),
        shared_(shared),
        group_(group),
        queries_(shared.query_barriers, Memory::kQuerySlots),
        cursor_(shared.barriers, Memory::kSlots) {
    if (group == Memory::kGroups - 1) pass_turn();
  }

  /// Returns false after the last.
  __device__ __forceinline__ bool take_tile() {
    queries_.wait_until_filled();
    const HeadTile work = shared_.work[queries_.slot()];
    if (__shfl_sync(kAllLanes, work.head, 0) < 0) return false;
    const Attention& layer = arguments_.layer;
    const Scorer scorer(layer, work.head);
    const Range keys = work.tile.keys(layer);
    int left = __shfl_sync(kAllLanes, ceil_div(keys.size(), kKeys), 0);
    int start = keys.begin;
    const Range plain = State::plain_starts(layer, scorer, work.tile);
    State state;
    uint4 weights[kKeys / 16];

    cursor_.wait_until_filled();
    int key_slot = multiply_keys(state);
    wait_for_products<0>();
    release_keys(state, key_slot, --left);
    float2 factors = state.weigh(layer, scorer, work.tile, start, plain);
    pack(state, weights);
    cursor_.wait_until_filled();
#pragma unroll 1
    while (left > 0) {
      sync_at<2 * kWarpgroup>(1 + group_);
      key_slot = multiply_keys(state);
      const int value_slot = add_values(state, weights, factors);
      pass_turn();
      wait_for_products<1>();
      release_keys(state, key_slot, --left);
      factors = state.weigh(layer, scorer, work.tile, start += kKeys, plain);
      pin(state.scores);
      cursor_.wait_until_filled();  // Its loop also keeps ptxas from moving the next wait above the softmax.
      release_values(state, value_slot);
      pack(state, weights);
    }
    release_values(state, add_values(state, weights, factors));
    state.write(scorer, work.tile.warp_output(arguments_, work.head));
    return true;
  }

 private:
  __device__ __forceinline__ void pass_turn() const {
    const int next = group_ + 1 < Memory::kGroups ? group_ + 1 : 0;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * kWarpgroup) : "memory");
  }

  __device__ __forceinline__ int next_slot() {
    const int slot = cursor_.slot();
    cursor_.advance();
    return slot;
  }

  // Each of these two starts its products, and returns the slot that they read.

  __device__ __forceinline__ int multiply_keys(State& state) {
    const auto& tile = shared_.queries[queries_.slot()];
    const uint64_t queries = tile.operand() + tile.offset(group_ * kGroupRows, 0);
    const int slot = next_slot();
    const auto& keys = shared_.ring[slot];
    pin(state.scores);
    start_products([&] {
#pragma unroll
      for (int d = 0; d < kSize; d += 16)
        group_mma<T, kKeys / 8>(state.scores, queries + tile.offset(0, d), keys.operand() + keys.offset(0, d), d);
    });
    return slot;
  }

  __device__ __forceinline__ int add_values(State& state, const uint4 (&weights)[kKeys / 16], float2 factors) {
    if (__any_sync(kAllLanes, factors.x != 1 || factors.y != 1)) state.shrink(factors);
    cursor_.wait_until_filled();
    const int slot = next_slot();
    const auto& values = shared_.ring[slot];
    pin(state.output);
    start_products([&] {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16)
        group_mma_transposed<T, kSize / 8>(state.output, weights[key / 16], values.operand() + values.offset(key, 0));
    });
    return slot;
  }

  __device__ __forceinline__ void release_keys(State& state, int slot, int left) {
    pin(state.scores);
    cursor_.release(slot);
    if (left <= 0) queries_.release();
  }

  __device__ __forceinline__ void release_values(State& state, int slot) {
    wait_for_products<0>();
    pin(state.output);
    cursor_.release(slot);
  }

  static __device__ __forceinline__ void pack(const State& state, uint4 (&weights)[kKeys / 16]) {
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      weights[i] = state.weights(16 * i);
      asm volatile("" : "+r"(weights[i].x), "+r"(weights[i].y), "+r"(weights[i].z), "+r"(weights[i].w));
    }
  }

  const Arguments& arguments_;
  Memory& shared_;
  int group_;
  RingCursor queries_;
  RingCursor cursor_;
};

template <class T, class Stored, int kSize>
__global__ void __launch_bounds__((Shared<kSize>::kGroups + 1) * kWarpgroup, 1)
    attention_kernel(const __grid_constant__ Arguments arguments) {
  using Memory = Shared<kSize>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Memory*>(memory);
  constexpr int kReadingWarps = Memory::kGroups * kWarpgroup / kWarp;
  pdl_launch_dependents();
  shared.query_barriers.start(1, kReadingWarps);
  shared.barriers.start(kIsCoded<Stored> ? kWarpgroup : 1, kReadingWarps);
  if (const int group = warpgroup_index(); group == Memory::kGroups) {
    give_registers<Memory::kKeptRegisters>();
    supply<T, Stored>(arguments, shared);
  } else {
    take_registers<Memory::kKeptRegisters, Memory::kGroups>();
    Attender<T, kSize> attender(arguments, shared, group);
    pdl_wait();
    while (attender.take_tile()) {
    }
  }
}

int count_section_heads(const AttentionArguments& arguments) {
  constexpr int64_t kSectionBytes = 24 << 20;
  const Attention& layer = arguments.layer;
  const int keys = layer.visible(arguments.step.max_context);
  const int64_t fitting = kSectionBytes / (int64_t{4} * layer.head_stride * keys);
  const int kv_heads = even_share(layer.kv_heads.size(), static_cast<int>(max_of<int64_t>(fitting, 1)));
  return min_of(kv_heads * layer.group, layer.heads.size());
}

}  // namespace

void wgmma_attention(Stream& stream, const AttentionArguments& given, int* taken) {
  const Attention& layer = given.layer;
  const Step& step = given.step;
  const Arguments arguments{given,
                            {dense_rows(given.qkv.data, given.qkv.dtype, 0, layer.head_stride), kPanelWidth},
                            {given.qkv.columns(0, layer.head_stride), kPanelWidth},
                            count_section_heads(given),
                            taken};
  with_16_bit_type(layer.cache_type, [&]<class T>(T) {
    with_stored<T>(layer, [&]<class Stored>(Stored) {
      with_ceiling<64, 128, kMaxUsualHeadSize>(layer.head_stride, [&](auto size) {
        constexpr int kSize = decltype(size)::value;
        using Memory = Shared<kSize>;
        const int most = (step.sequence_count - step.decode_sequences) * ceil_div(step.max_query_len, Memory::kQueries);
        const int blocks =
            min_of(min_of(most, stream.multiprocessors()) * layer.heads.size(), stream.multiprocessors());
        stream.launch(attention_kernel<T, Stored, kSize>,
                      {dim3(blocks), (Memory::kGroups + 1) * kWarpgroup, sizeof(Memory)}, arguments);
      });
    });
  });
}

}  // namespace shardwise::cuda
