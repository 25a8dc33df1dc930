// Attention for runs of tokens, on Hopper. A block takes some queries of one head. One warpgroup copies keys and
// values from their pages into a ring. The others have 64 queries each, and while one is at its softmax the
// tensor cores work for another. The first also widens the codes of an fp8 cache, so the others see no difference.

#include "cuda/attention/cache_codes.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/hopper/ring.cuh"
#include "cuda/hopper/warpgroup.cuh"

namespace shardwise::cuda {
namespace {

// With small heads the softmax takes twice as long as the products, and there are registers for a third group.
template <int kSize>
constexpr int kGroups = kSize <= 64 ? 3 : 2;
template <int kSize>
constexpr int kQueries = kGroups<kSize> * kGroupRows;
template <int kSize>
constexpr int kThreads = (kGroups<kSize> + 1) * kWarpgroup;
constexpr int kSlots = 4;

__device__ __forceinline__ int own_head() { return static_cast<int>(blockIdx.x); }

/// Heads of kSize, as panels.
template <int kRows, int kSize>
struct Tile {
  uint4 pieces[kSize / kPanelWidth][kRows][kPanelWidth / 8];

  __device__ uint64_t operand() const { return panel_operand(shared_address(pieces)); }

  /// What to add to operand() for the part that starts at a row and a dimension.
  static __device__ constexpr int offset(int row, int d) {
    return (d / kPanelWidth * kRows + row) * (kPanelWidth / 8) + d % kPanelWidth / 8;
  }

  /// Finds the pieces of the rows from `first` on, which is a multiple of 8.
  __device__ auto places(int first) {
    return
        [this, first](int row, int d) { return &pieces[d / kPanelWidth][first + row][d % kPanelWidth / 8 ^ row % 8]; };
  }

  /// A warpgroup starts copying `rows` x `width` elements to the 64 rows from `first` on. The rest of those become
  /// zero.
  template <class T>
  __device__ void fetch(int first, const T* from, int stride, int rows, int width) {
    constexpr int kAtOnce = kWarpgroup / (kPanelWidth / 8);  // Rows.
    const int row = thread_index() % kWarpgroup / 8;
    const int piece = thread_index() % 8;
    uint4* to = &pieces[0][first + row][piece ^ row % 8];
    from += row * stride + 8 * piece;
#pragma unroll 1
    for (int down = row; down < kPageTokens; down += kAtOnce, to += offset(kAtOnce, 0), from += kAtOnce * stride) {
#pragma unroll
      for (int d = 0; d < kSize; d += kPanelWidth) {
        copy_async(to + offset(0, d), from + d, down < rows && d + 8 * piece < width);
      }
    }
  }
};

template <int kSize>
struct SharedTiles {
  static constexpr int kKeys = kSize > 128 ? kPageTokens : 2 * kPageTokens;
  Tile<kQueries<kSize>, kSize> queries;
  Tile<kKeys, kSize> ring[kSlots];  // Keys and values take turns.
  RingBarriers barriers;
};

template <class T, int kSize>
__device__ __forceinline__ void fetch_queries(const AttentionArguments& arguments, const QueryTile& tile,
                                              SharedTiles<kSize>& shared) {
  const int size = arguments.layer.head_stride;
#pragma unroll 1
  for (int first = 0; first < kQueries<kSize>; first += kGroupRows) {
    const T* queries = arguments.qkv.row<T>(tile.rows.begin + first) + own_head() * size;
    shared.queries.fetch(first, queries, static_cast<int>(arguments.qkv.stride), tile.rows.size() - first, size);
  }
}

/// The slot counts as filled once this thread's copies have arrived.
__device__ __forceinline__ void report_copies(RingCursor& cursor) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(cursor.filled()) : "memory");
  cursor.advance();
}

template <class T, int kSize>
__device__ __forceinline__ void fill_ring(const AttentionArguments& arguments, const QueryTile& tile,
                                          SharedTiles<kSize>& shared) {
  constexpr int kPages = SharedTiles<kSize>::kKeys / kPageTokens;
  const int size = arguments.layer.head_stride;
  const CachedHead<T> cache(arguments, tile.first, arguments.layer.kv_head_of(own_head()));
  const Range keys = tile.keys(arguments.layer);
  pdl_wait();
  fetch_queries<T>(arguments, tile, shared);
  RingCursor cursor(shared.barriers, kSlots);
  for (int start = keys.begin; start < keys.end; start += kPages * kPageTokens) {
    const T* pages[kPages];
#pragma unroll
    for (int i = 0; i < kPages; ++i)
      pages[i] = cache.keys(start + (start + i * kPageTokens < keys.end ? i * kPageTokens : 0));
#pragma unroll 1
    for (int values = 0; values < 2; ++values) {
      cursor.wait_until_free();
#pragma unroll
      for (int i = 0; i < kPages; ++i) {
        shared.ring[cursor.slot()].fetch(i * kPageTokens, pages[i] + values * kPageTokens * size, size,
                                         keys.end - start - i * kPageTokens, size);
      }
      report_copies(cursor);
    }
  }
  wait_for_copies();
}

/// The same from codes. A slot's copies are on their way while the slot before is widened. That slows the products by a
/// third, so tokens of this step come from `qkv`, where append_to_cache has left them rounded.
template <class T, int kSize>
__device__ __forceinline__ void fill_ring_from_codes(const AttentionArguments& arguments, const QueryTile& tile,
                                                     SharedTiles<kSize>& shared) {
  constexpr int kPages = SharedTiles<kSize>::kKeys / kPageTokens;
  const int size = arguments.layer.head_stride;
  const CachedHead<CacheCode> cache(arguments, tile.first, arguments.layer.kv_head_of(own_head()));
  const Range keys = tile.keys(arguments.layer);
  pdl_wait();
  fetch_queries<T>(arguments, tile, shared);
  RingCursor fetching(shared.barriers, kSlots);
  constexpr int kKeys = kPages * kPageTokens;
  const int count = 2 * ceil_div(keys.size(), kKeys);
  const int old_keys = arguments.layer.appends ? tile.first.position - tile.earlier - keys.begin : keys.size();
  const int coded = min(2 * ceil_div(max(old_keys, 0), kKeys), count);
  PageWidener<T, kSize> arriving[kPages];
#pragma unroll 1
  for (int index = 0; index <= coded; ++index) {
    PageWidener<T, kSize> arrived[kPages];
#pragma unroll
    for (int i = 0; i < kPages; ++i) arrived[i] = arriving[i];
    if (index < coded) {
      const int start = keys.begin + index / 2 * kPages * kPageTokens;
      const int values = index % 2 * kPageTokens;
      const CacheCode* pages[kPages];
#pragma unroll
      for (int i = 0; i < kPages; ++i)
        pages[i] = cache.keys(start + (start + i * kPageTokens < keys.end ? i * kPageTokens : 0));
      fetching.wait_until_free();
#pragma unroll
      for (int i = 0; i < kPages; ++i) {
        arriving[i].fetch(pages[i] + values * size, cache.key_scale(pages[i], 0) + values, size,
                          keys.end - start - i * kPageTokens, size,
                          shared.ring[fetching.slot()].places(i * kPageTokens));
      }
      fetching.advance();
    }
    commit_copies();
    wait_for_older_copies<1>();
    if (index == 0) continue;
    const int slot = (index - 1) % kSlots;
#pragma unroll
    for (int i = 0; i < kPages; ++i) arrived[i].finish(shared.ring[slot].places(i * kPageTokens));
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(shared.barriers.filled + slot)) : "memory");
  }
  const int kv_head = arguments.layer.kv_head_of(own_head());
#pragma unroll 1
  for (int index = coded; index < count; ++index) {
    const int start = keys.begin + index / 2 * kKeys;
    const T* from = arguments.qkv.row<T>(tile.rows.begin + start - tile.first.position) +
                    (index % 2 == 0 ? arguments.layer.key_column(kv_head) : arguments.layer.value_column(kv_head));
    const auto stride = static_cast<int>(arguments.qkv.stride);
    fetching.wait_until_free();
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kPageTokens)
      shared.ring[fetching.slot()].fetch(first, from + first * stride, stride, keys.end - start - first, size);
    report_copies(fetching);
  }
  wait_for_copies();
}

template <class T, int kSize>
__device__ __forceinline__ void attend(const AttentionArguments& arguments, const QueryTile& tile, int group,
                                       SharedTiles<kSize>& shared) {
  constexpr int kKeys = SharedTiles<kSize>::kKeys;
  const Attention& layer = arguments.layer;
  const Scorer scorer(layer, own_head());
  const Range keys = tile.keys(layer);
  RingCursor cursor(shared.barriers, kSlots);
  const auto next_tile = [&] {
    cursor.wait_until_filled();
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // Shows the copies to the tensor cores.
    return shared.ring[cursor.slot()].operand();
  };
  using QueryRows = Tile<kQueries<kSize>, kSize>;
  using KeyRows = Tile<kKeys, kSize>;
  const uint64_t queries = shared.queries.operand() + QueryRows::offset(group * kGroupRows, 0);
  RunningSoftmax<T, kSize, kKeys> state;
  pdl_wait();
  for (int start = keys.begin; start < keys.end; start += kKeys) {
    const uint64_t key_tile = next_tile();
    run_products(state.scores, [&] {
#pragma unroll
      for (int d = 0; d < kSize; d += 16) {
        group_mma<T>(state.scores, queries + QueryRows::offset(0, d), key_tile + KeyRows::offset(0, d), d);
      }
    });
    cursor.release();

    state.weigh(layer, scorer, tile, start);
    uint4 weights[kKeys / 16];
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      weights[i] = state.weights(16 * i);
      asm volatile("" : "+r"(weights[i].x), "+r"(weights[i].y), "+r"(weights[i].z), "+r"(weights[i].w));
    }

    const uint64_t value_tile = next_tile();
    run_products(state.output, [&] {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
        for (int d = 0; d < kSize; d += kPanelWidth) {
          group_mma<T>(state.output + d / 8, weights[key / 16], value_tile + KeyRows::offset(key, d));
        }
      }
    });
    cursor.release();
  }
  state.write(scorer, tile.warp_output(arguments, own_head()));
}

template <class T, class Stored, int kSize>
__global__ void __launch_bounds__(kThreads<kSize>, 1)
    attention_kernel(const __grid_constant__ AttentionArguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedTiles<kSize>*>(memory);
  pdl_launch_dependents();
  const QueryTile tile(arguments.step, kQueries<kSize>);
  if (tile.rows.size() == 0) return;
  shared.barriers.start(kWarpgroup, kGroups<kSize> * kWarpgroup / kWarp);
  if (const int group = warpgroup_index(); group == kGroups<kSize>) {
    give_registers<kGroups<kSize>>();
    if constexpr (kIsCoded<Stored>) {
      fill_ring_from_codes<T>(arguments, tile, shared);
    } else {
      fill_ring<T>(arguments, tile, shared);
    }
  } else {
    take_registers<kGroups<kSize>>();
    attend<T>(arguments, tile, group, shared);
  }
}

}  // namespace

void wgmma_attention(Stream& stream, const AttentionArguments& arguments) {
  with_16_bit_type(arguments.layer.cache_type, [&]<class T>(T) {
    with_stored<T>(arguments.layer, [&]<class Stored>(Stored) {
      with_ceiling<64, 128, kMaxUsualHeadSize>(arguments.layer.head_stride, [&](auto size) {
        constexpr int kSize = decltype(size)::value;
        stream.launch(attention_kernel<T, Stored, kSize>,
                      {QueryTile::grid(arguments, kQueries<kSize>), kThreads<kSize>, sizeof(SharedTiles<kSize>)},
                      arguments);
      });
    });
  });
}

}  // namespace shardwise::cuda
