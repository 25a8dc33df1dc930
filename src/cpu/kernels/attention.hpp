#pragma once

// Attention over the paged cache, a page at a time with a running softmax.
//
// A page holds both operands as packed matrices: keys as [tokens / kPanel][head size][kPanel], and values
// as [head size / kPanel][tokens][kPanel]. Page edges depend only on the position, and a page that a query
// cannot see changes none of its bits, so prefill and decode give the same result.
//
// A page of latents has the layout of values. Its keys are transposed from there as they are needed.

#include "cpu/kernels/activation.hpp"
#include "cpu/kernels/cache_codes.hpp"
#include "cpu/kernels/product.hpp"
#include "cpu/kernels/twin_product.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

inline constexpr float kMasked = -__builtin_inff();
inline constexpr float kLog2E = 1.44269504F;

inline void rotate_head(RotaryLayout layout, int pairs, const float* angles, float* head) {
  const bool halves = layout == RotaryLayout::Halves;
  for (int pair = 0; pair < pairs; ++pair, angles += 2) {
    const int first = halves ? pair : 2 * pair;
    const int second = first + (halves ? pairs : 1);
    const float a = head[first];
    const float b = head[second];
    head[first] = a * angles[0] - b * angles[1];
    head[second] = b * angles[0] + a * angles[1];
  }
}

template <class Stored>
SHARDWISE_SHARED void narrow_panel(const float* from, Stored* to, DType dtype) {
  if constexpr (requires { store(to, Vec{}); }) {
    for (int i = 0; i < kPanel; i += kLanes) store(to + i, load(from + i));
  } else {
    convert(from, DType::Float32, to, dtype, kPanel);
  }
}

inline void append(const Attention& layer, int kv_head, float* qkv, const float* angles, std::byte* page, int slot) {
  const Range readers = layer.readers(kv_head);
  for (int head = readers.begin; head < readers.end; ++head) {
    rotate_head(layer.rotary_layout, layer.rotary_pairs, angles, qkv + ptrdiff_t{head} * layer.head_stride);
  }
  if (!layer.appends) return;
  float* key = qkv + layer.key_column(kv_head);
  const float* value = qkv + layer.value_column(kv_head);
  rotate_head(layer.rotary_layout, layer.rotary_pairs, angles, key);

  if (layer.has_codes()) {
    std::byte* scales = layer.values(page, kv_head) + layer.slab_bytes();
    encode_key(key, layer.head_stride, layer.keys(page, kv_head), scales, slot);
    return encode_value(value, layer.head_stride, layer.values(page, kv_head), scales + kPageTokens, slot);
  }
  with_storage(layer.cache_type, [&]<class Stored>(Stored) {
    auto* keys = reinterpret_cast<Stored*>(layer.keys(page, kv_head)) +
                 ptrdiff_t{slot / kPanel} * kPanel * layer.head_stride + slot % kPanel;
    auto* values = reinterpret_cast<Stored*>(layer.values(page, kv_head)) + ptrdiff_t{slot} * kPanel;
    for (ptrdiff_t d = 0; d < layer.head_stride; d += kPanel) {
      Stored narrowed[kPanel];
      narrow_panel(key + d, narrowed, layer.cache_type);
      for (int i = 0; i < kPanel; ++i) keys[(d + i) * kPanel] = narrowed[i];
      narrow_panel(value + d, values + d * kPageTokens, layer.cache_type);
    }
  });
}

inline void store_latent(const Attention& layer, const float* latent, std::byte* page, int slot) {
  if (layer.has_codes())
    return encode_value(latent, layer.head_stride, layer.keys(page, 0), layer.keys(page, 0) + layer.slab_bytes(), slot);
  with_storage(layer.cache_type, [&]<class Stored>(Stored) {
    auto* to = reinterpret_cast<Stored*>(layer.keys(page, 0)) + ptrdiff_t{slot} * kPanel;
    for (ptrdiff_t d = 0; d < layer.head_stride; d += kPanel)
      narrow_panel(latent + d, to + d * kPageTokens, layer.cache_type);
  });
}

/// The softmax of one query so far. Scores are exponents of 2.
struct RunningSoftmax {
  Vec totals;
  float largest;
};

/// Adds ALiBi's bias to a page of scores, and masks those that the query cannot see. `own` is its position counted from
/// the page's first key; keys before `first` are out of its window.
inline void mask_page(float* scores, int first, int own, float slope) {
  for (int i = 0; i < kPageTokens; i += kLanes) {
    const Vec distance = lane_numbers() + static_cast<float>(i - own);
    const Ints visible = (distance <= 0.0F) & (distance >= static_cast<float>(first - own));
    store(scores + i, visible ? fma(distance, splat(slope), load(scores + i)) : splat(kMasked));
  }
}

/// As AttentionSpec::bfloat16_alibi describes, for a page whose first key is at `start`.
inline void add_bfloat16_alibi(float* scores, int start, float slope, float scale) {
  const auto rounded = [](Vec value) { return as_floats(__builtin_convertvector(to_bfloat16(value), Words) << 16); };
  for (int i = 0; i < kPageTokens; i += kLanes) {
    const Vec bias = rounded(rounded(splat(slope)) * rounded(lane_numbers() + static_cast<float>(start + i)));
    store(scores + i, fma(bias, splat(scale * kLog2E), load(scores + i)));
  }
}

/// Moves a query's reference point up to the largest score of a page, and rescales its `output` to that.
inline void raise_largest(const float* scores, RunningSoftmax& state, float* output, int head_stride) {
  Vec top = load(scores);
#pragma GCC unroll 16
  for (int i = kLanes; i < kPageTokens; i += kLanes) top = max(top, load(scores + i));
  const float largest = max_lanes(top);
  if (largest > state.largest) {
    const Vec shrink = exp2_of_negative(splat(state.largest - largest));
    for (int d = 0; d < head_stride; d += kLanes) store(output + d, load(output + d) * shrink);
    state = {state.totals * shrink, largest};
  }
}

/// Turns a page of scores into weights.
inline void weigh_page(float* scores, RunningSoftmax& state) {
  const Vec largest = splat(state.largest);
  Vec total{};
#pragma GCC unroll 16
  for (int i = 0; i < kPageTokens; i += kLanes) {
    const Vec weight = exp2_of_negative(load(scores + i) - largest);
    store(scores + i, weight);
    total += weight;
  }
  state.totals += total;
}

/// What a task keeps for each query from page to page.
struct Queries {
  float* values;   // [query][head size], scaled.
  float* outputs;  // The same shape.
  float* scores;   // [query][kPageTokens]
  float* keys;     // Of a page of latents.
  float* widened;  // A slab of codes.
  RunningSoftmax softmax[kAttentionRows];
  int firsts[kAttentionRows];  // The first and the last key that each sees.
  int positions[kAttentionRows];
  float slopes[kAttentionRows];
  int key_limit;
};

/// Turns some queries' scores for the page at `start` into weights.
inline void weigh_scores(const Attention& layer, int start, Queries& queries, Range rows) {
  for (int q = rows.begin; q < rows.end; ++q) {
    float* own = queries.scores + ptrdiff_t{q} * kPageTokens;
    const int first = queries.firsts[q] - start;
    const int last = min_of(queries.positions[q], queries.key_limit - 1) - start;
    if (layer.bfloat16_alibi) add_bfloat16_alibi(own, start, queries.slopes[q], layer.scale);
    if (layer.cap > 0) cap_values(own, kPageTokens, layer.cap * kLog2E);
    const float slope = layer.bfloat16_alibi ? 0 : queries.slopes[q] * kLog2E;
    if (first > 0 || last < kPageTokens - 1 || slope != 0) mask_page(own, first, last, slope);
    raise_largest(own, queries.softmax[q], queries.outputs + ptrdiff_t{q} * layer.head_stride, layer.head_stride);
  }
  for (int q = rows.begin; q < rows.end; ++q)
    weigh_page(queries.scores + ptrdiff_t{q} * kPageTokens, queries.softmax[q]);
}

/// Adds one key/value head's part of a page, whose `tokens` are filled, to some queries. `next` is the part after it.
template <class Stored>
void attend_page(const Attention& layer, const std::byte* part, const std::byte* next, Range tokens, Queries& queries,
                 Range rows) {
  const ptrdiff_t size = layer.head_stride;
  const ptrdiff_t slab = kPageTokens * size;
  const auto* keys = reinterpret_cast<const Stored*>(part);
  const auto* next_keys = reinterpret_cast<const Stored*>(next);
  float* scores = queries.scores + ptrdiff_t{rows.begin} * kPageTokens;
  const auto multiply_slab = [&](const Product<Stored>& product, int panels) {
    constexpr int kBytes = sizeof(Stored);
    if (rows.size() <= kTileRows && tokens.size() == kPageTokens) {
      // With a stream for each byte of an element, the part's elements count as the bytes of one stream.
      const UpcomingStreams streams{next + (product.weights - keys), product.panel_stride, 2 * slab};
      multiply_rows(product.template fetching<kBytes>(streams), {0, rows.size()}, panels);
    } else if (rows.size() <= kBytes * kTileRows) {
      multiply(product, rows.size(), panels);
    } else {  // Many tiles share the prefetching out.
      multiply(product.template fetching<1>(product.upcoming), rows.size(), panels);
    }
  };

  multiply_slab({queries.values + rows.begin * size, size, keys, size * kPanel, layer.head_stride, scores, kPageTokens,
                 false, Upcoming::at(next_keys, size * kPanel)},
                ceil_div(tokens.size(), kPanel));
  weigh_scores(layer, tokens.begin, queries, rows);

  // Values past the filled tokens belong to nobody and may be NaN, so they are not even multiplied by zero.
  constexpr ptrdiff_t kValuePanel = ptrdiff_t{kPageTokens} * kPanel;
  multiply_slab({scores, kPageTokens, keys + slab, kValuePanel, tokens.size(), queries.outputs + rows.begin * size,
                 size, true, Upcoming::at(next_keys + slab, kValuePanel)},
                layer.head_stride / kPanel);
}

/// The same for a full page of two heads, `apart` heads from each other, with kRows queries each.
template <class Stored, int kRows>
void attend_pair(const Attention& layer, const std::byte* part, const std::byte* next, int apart, int start,
                 Queries& queries, int row) {
  const ptrdiff_t size = layer.head_stride;
  const ptrdiff_t part_size = 2 * kPageTokens * size;
  const ptrdiff_t rows_apart = ptrdiff_t{apart} * kRows;
  TwinStreams<Stored> streams{reinterpret_cast<const Stored*>(part), reinterpret_cast<const Stored*>(next), part_size,
                              apart * part_size};
  const TwinRows values{queries.values + row * size, size, rows_apart * size};
  const TwinRows outputs{queries.outputs + row * size, size, rows_apart * size};
  const TwinRows scores{queries.scores + ptrdiff_t{row} * kPageTokens, kPageTokens, rows_apart * kPageTokens};
  multiply_twins<kRows, false>(streams, values, layer.head_stride, scores, kPageTokens);
  for (const int first : {row, row + apart * kRows}) weigh_scores(layer, start, queries, {first, first + kRows});
  multiply_twins<kRows, true>(streams, scores, kPageTokens, outputs, layer.head_stride);
}

/// Adds a page of latents to the first `count` queries.
template <class Stored>
void attend_latents(const Attention& layer, const std::byte* part, const std::byte* next, Range tokens,
                    Queries& queries, int count) {
  constexpr ptrdiff_t kValuePanel = ptrdiff_t{kPageTokens} * kPanel;
  const ptrdiff_t size = layer.head_stride;
  const auto* latents = reinterpret_cast<const Stored*>(part);
  const int panels = ceil_div(tokens.size(), kPanel);
  for (ptrdiff_t d = 0; d < size; d += kLanes) {
    for (ptrdiff_t token = 0; token < ptrdiff_t{panels} * kPanel; token += kLanes) {
      const Stored* from = latents + d / kPanel * kValuePanel + token * kPanel + d % kPanel;
      float* to = queries.keys + (token / kPanel * size + d) * kPanel + token % kPanel;
      Vec block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) block[i] = load(from + ptrdiff_t{i} * kPanel);
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to + ptrdiff_t{i} * kPanel, block[i]);
    }
  }
  const auto* next_latents = reinterpret_cast<const Stored*>(next);
  multiply(Product<float, 1>{queries.values, size, queries.keys, size * kPanel, layer.head_stride, queries.scores,
                             kPageTokens, false, Upcoming::at(next_latents, size * kPanel)},
           count, panels);
  weigh_scores(layer, tokens.begin, queries, {0, count});
  const ptrdiff_t skipped = (size - layer.latent) * kPageTokens;
  multiply(Product<Stored, 1>{queries.scores, kPageTokens, latents + skipped, kValuePanel, tokens.size(),
                              queries.outputs, size, true, Upcoming::at(next_latents + skipped, kValuePanel)},
           count, layer.latent / kPanel);
}

/// What attend_page or attend_latents does, for codes.
inline void attend_codes(const Attention& layer, const std::byte* part, const std::byte* next, Range tokens,
                         Queries& queries, Range rows) {
  constexpr ptrdiff_t kValuePanel = ptrdiff_t{kPageTokens} * kPanel;
  const ptrdiff_t size = layer.head_stride;
  const ptrdiff_t slab = kPageTokens * size;
  const std::byte* scales = part + layer.slabs() * slab;
  for (int i = 0; i < layer.slabs(); ++i) __builtin_prefetch(next + layer.slabs() * slab + ptrdiff_t{i} * kPageTokens);
  if (layer.latent > 0) {
    widen_values(part, scales, layer.head_stride, tokens.size(), queries.widened);
    const auto* latents = reinterpret_cast<const std::byte*>(queries.widened);
    return attend_latents<float>(layer, latents, latents, tokens, queries, rows.size());
  }
  float* scores = queries.scores + ptrdiff_t{rows.begin} * kPageTokens;
  widen_keys(part, scales, layer.head_stride, tokens.size(), queries.widened);
  multiply(Product<float, 1>{queries.values + rows.begin * size, size, queries.widened, size * kPanel,
                             layer.head_stride, scores, kPageTokens, false, Upcoming::at(next, size * kPanel)},
           rows.size(), ceil_div(tokens.size(), kPanel));
  weigh_scores(layer, tokens.begin, queries, rows);
  widen_values(part + slab, scales + kPageTokens, layer.head_stride, tokens.size(), queries.widened);
  multiply(Product<float, 1>{scores, kPageTokens, queries.widened, kValuePanel, tokens.size(),
                             queries.outputs + rows.begin * size, size, true, Upcoming::at(next + slab, kValuePanel)},
           rows.size(), layer.head_stride / kPanel);
}

template <class Stored>
void attend_pages(const AttentionTask& task, Range tokens, Queries& queries) {
  const Attention& layer = *task.layer;
  const Range heads = task.kv_heads;
  const int first_reader = layer.readers(heads.begin).begin;
  // Several heads mean one token. Larger groups leave no registers for a second head, and a rank can hold half a group.
  const bool takes_pairs = !layer.has_codes() && layer.group <= 2 && task.queries.size() == heads.size() * layer.group;
  const auto attend_one = layer.has_codes() ? attend_codes : attend_page<Stored>;
  const auto attend_two = layer.group == 1 ? attend_pair<Stored, 1> : attend_pair<Stored, 2>;
  for (int start = tokens.begin / kPageTokens * kPageTokens; start < tokens.end; start += kPageTokens) {
    const Range filled{start, min_of(start + kPageTokens, tokens.end)};
    const int entry = start / kPageTokens * layer.cache_groups;
    std::byte* page = task.pages[entry];
    const bool goes_on = filled.end < tokens.end || task.part + 1 < task.parts;
    std::byte* next_page = goes_on ? task.pages[entry + layer.cache_groups] : page;
    if (layer.latent > 0 && !layer.has_codes()) {
      attend_latents<Stored>(layer, layer.keys(page, 0), layer.keys(next_page, 0), filled, queries,
                             task.queries.size());
      continue;
    }
    const int pairs = takes_pairs && filled.size() == kPageTokens ? heads.size() / 2 : 0;
    for (int pair = 0, head = heads.begin; pair < pairs; ++pair, ++head) {
      const std::byte* next = pair + 1 < pairs ? layer.keys(page, head + 1) : layer.keys(next_page, heads.begin);
      attend_two(layer, layer.keys(page, head), next, pairs, start, queries, pair * layer.group);
    }
    for (int head = heads.begin + 2 * pairs; head < heads.end; ++head) {
      const Range readers = layer.readers(head);
      const Range rows = heads.size() == 1 ? Range{0, task.queries.size()}
                                           : Range{readers.begin - first_reader, readers.end - first_reader};
      const std::byte* next = head + 1 < heads.end ? layer.keys(page, head + 1) : layer.keys(next_page, heads.begin);
      attend_one(layer, layer.keys(page, head), next, filled, queries, rows);
    }
  }
}

inline void attend(const AttentionTask& task) {
  const Attention& layer = *task.layer;
  const ptrdiff_t size = layer.head_stride;
  const Range readers = layer.readers(task.kv_heads);
  const int count = task.queries.size();
  const BatchRow& first = task.rows[0];
  const auto token_of = [&](int query) { return (task.queries.begin + query) / readers.size(); };
  const auto head_of = [&](int query) { return readers.begin + (task.queries.begin + query) % readers.size(); };
  const auto last_seen = [&](int query) {
    const int token = token_of(query);
    return first.position + (layer.causal ? token + layer.keys_ahead(task.rows[token]) : task.qkv.count - 1);
  };

  Queries queries;
  queries.key_limit = first.key_limit;
  queries.values = task.scratch;
  queries.outputs = queries.values + kAttentionRows * size;
  queries.scores = queries.outputs + kAttentionRows * size;
  queries.keys = queries.scores + ptrdiff_t{kAttentionRows} * kPageTokens;
  queries.widened = queries.keys + kPageTokens * size;
  for (int q = 0; q < count; ++q) {
    const float* query = task.qkv.row<float>(token_of(q)) + head_of(q) * size;
    for (int d = 0; d < size; d += kLanes)
      store(queries.values + q * size + d, load(query + d) * (layer.scale * kLog2E));
    queries.softmax[q] = {Vec{}, -__FLT_MAX__};  // Finite, so that a page with no visible key gives weights of zero.
    if (layer.sinks != nullptr && task.part == 0) queries.softmax[q] = {Vec{1}, layer.sinks[head_of(q)] * kLog2E};
    queries.firsts[q] = layer.first_visible(first.position + token_of(q));
    queries.positions[q] = last_seen(q);
    queries.slopes[q] = layer.alibi_slopes != nullptr ? layer.alibi_slopes[layer.heads.begin + head_of(q)] : 0;
  }
  std::memset(queries.outputs, 0, sizeof(float) * count * size);

  Range seen{layer.first_visible(first.position + token_of(0)), min_of(last_seen(count - 1) + 1, first.key_limit)};
  const int first_page = seen.begin / kPageTokens;
  const Range pages = even_part(ceil_div(seen.end, kPageTokens) - first_page, task.parts, task.part);
  if (task.parts > 1)
    seen = {max_of(seen.begin, (first_page + pages.begin) * kPageTokens),
            min_of(seen.end, (first_page + pages.end) * kPageTokens)};
  with_storage(layer.cache_type, [&]<class Stored>(Stored) { attend_pages<Stored>(task, seen, queries); });

  for (int q = 0; q < count; ++q) {
    const ptrdiff_t width = layer.value_width();
    const float total = sum_lanes(queries.softmax[q].totals);
    const bool is_part = task.parts > 1;
    float* out = is_part ? task.partial + q * (width + 2) : task.out.row<float>(token_of(q)) + head_of(q) * width;
    if (is_part) {
      out[width] = queries.softmax[q].largest;
      out[width + 1] = total;
    }
    const float share = is_part ? 1 : 1 / total;
    for (int d = 0; d < width; d += kLanes) store(out + d, load(queries.outputs + q * size + d) * share);
  }
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
