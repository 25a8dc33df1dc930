#pragma once

// Attention over the paged cache, a page at a time with a running softmax.
//
// A page holds both operands as packed matrices: keys as [tokens / kPanel][head size][kPanel], and values
// as [head size / kPanel][tokens][kPanel]. Page edges depend only on the position, and a page that a query
// cannot see changes none of its bits, so prefill and decode give the same result.

#include "cpu/kernels/product.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

inline constexpr float kMasked = -__builtin_inff();

inline void rotate(const Attention& layer, const float* angles, float* head) {
  const bool halves = layer.rotary_layout == RotaryLayout::Halves;
  for (int pair = 0; pair < layer.rotary_pairs; ++pair, angles += 2) {
    const int first = halves ? pair : 2 * pair;
    const int second = first + (halves ? layer.rotary_pairs : 1);
    const float a = head[first];
    const float b = head[second];
    head[first] = a * angles[0] - b * angles[1];
    head[second] = b * angles[0] + a * angles[1];
  }
}

inline void append(const Attention& layer, int kv_head, float* qkv, const float* angles, std::byte* page, int slot) {
  const Range readers = layer.readers(kv_head);
  for (int head = readers.begin; head < readers.end; ++head) {
    rotate(layer, angles, qkv + ptrdiff_t{head} * layer.head_stride);
  }
  float* key = qkv + layer.key_column(kv_head);
  const float* value = qkv + layer.value_column(kv_head);
  rotate(layer, angles, key);

  with_storage(layer.cache_type, [&]<class Stored>(Stored) {
    auto* keys = reinterpret_cast<Stored*>(layer.keys(page, kv_head)) +
                 ptrdiff_t{slot / kPanel} * kPanel * layer.head_stride + slot % kPanel;
    auto* values = reinterpret_cast<Stored*>(layer.values(page, kv_head)) + ptrdiff_t{slot} * kPanel;
    for (ptrdiff_t d = 0; d < layer.head_stride; d += kPanel) {
      Stored narrowed[kPanel];
      convert(key + d, DType::Float32, narrowed, layer.cache_type, kPanel);
      for (int i = 0; i < kPanel; ++i) keys[(d + i) * kPanel] = narrowed[i];
      convert(value + d, DType::Float32, values + d * kPageTokens, layer.cache_type, kPanel);
    }
  });
}

/// The softmax of one query so far.
struct RunningSoftmax {
  float largest;
  float total;
};

/// Turns a page of raw scores into weights, and rescales the query's `output` to their reference point.
/// `own` is the query's position counted from the page's first key; keys before `first` are out of its window.
inline void weigh_page(float* scores, int first, int own, float scale, float slope, RunningSoftmax& state,
                       float* output, int head_stride) {
  constexpr int kVectors = kPageTokens / kLanes;
  Vec score[kVectors];
  Vec top = splat(kMasked);
  for (int v = 0; v < kVectors; ++v) {
    const Vec distance = lane_numbers() + static_cast<float>(v * kLanes - own);
    const Vec biased = fma(load(scores + ptrdiff_t{v} * kLanes), splat(scale), distance * slope);
    score[v] = ((distance <= 0.0F) & (distance >= static_cast<float>(first - own))) ? biased : splat(kMasked);
    top = max(top, score[v]);
  }
  const float largest = max_of(state.largest, max_lanes(top));
  Vec total{};
  for (int v = 0; v < kVectors; ++v) {
    const Vec weight = exp(score[v] - largest);
    store(scores + ptrdiff_t{v} * kLanes, weight);
    total += weight;
  }
  if (largest != state.largest) {
    const Vec shrink = exp(splat(state.largest - largest));
    for (int d = 0; d < head_stride; d += kLanes) store(output + d, load(output + d) * shrink);
    state = {largest, state.total * shrink[0]};
  }
  state.total += sum_lanes(total);
}

template <class Stored>
void attend_stored(const AttentionTask& task) {
  const Attention& layer = *task.layer;
  const ptrdiff_t size = layer.head_stride;
  const Range readers = layer.readers(task.kv_head);
  const int count = task.queries.size();
  const auto token_of = [&](int query) { return (task.queries.begin + query) / readers.size(); };
  const auto head_of = [&](int query) { return readers.begin + (task.queries.begin + query) % readers.size(); };
  float* queries = task.scratch;
  float* outputs = queries + kAttentionRows * size;
  float* scores = outputs + kAttentionRows * size;

  RunningSoftmax softmax[kAttentionRows];
  int positions[kAttentionRows];
  float slopes[kAttentionRows];
  for (int q = 0; q < count; ++q) {
    std::memcpy(queries + q * size, task.qkv.row<float>(token_of(q)) + head_of(q) * size, sizeof(float) * size);
    softmax[q] = {-__FLT_MAX__, 0};  // Finite, so that a page with no visible key gives weights of zero.
    positions[q] = task.first_position + token_of(q);
    slopes[q] = layer.alibi_slopes != nullptr ? layer.alibi_slopes[layer.heads.begin + head_of(q)] : 0;
  }
  std::memset(outputs, 0, sizeof(float) * count * size);

  const int end = task.first_position + token_of(count - 1) + 1;
  const int first_page = layer.first_visible(task.first_position + token_of(0)) / kPageTokens;
  for (int start = first_page * kPageTokens; start < end; start += kPageTokens) {
    std::byte* page = task.pages[start / kPageTokens];
    std::byte* next_page = start + kPageTokens < end ? task.pages[start / kPageTokens + 1] : page;
    const auto* keys = reinterpret_cast<const Stored*>(layer.keys(page, task.kv_head));
    const auto* values = reinterpret_cast<const Stored*>(layer.values(page, task.kv_head));
    const auto to_next_page =
        (reinterpret_cast<intptr_t>(next_page) - reinterpret_cast<intptr_t>(page)) / intptr_t{sizeof(Stored)};
    const int filled = min_of(kPageTokens, end - start);

    multiply<Stored>({queries, size, keys, size * kPanel, layer.head_stride, scores, kPageTokens, false, to_next_page},
                     count, ceil_div(filled, kPanel));
    for (int q = 0; q < count; ++q) {
      weigh_page(scores + ptrdiff_t{q} * kPageTokens, layer.first_visible(positions[q]) - start, positions[q] - start,
                 layer.scale, slopes[q], softmax[q], outputs + q * size, layer.head_stride);
    }
    // Values past `filled` belong to nobody and may be NaN, so they are not even multiplied by zero.
    multiply<Stored>(
        {scores, kPageTokens, values, ptrdiff_t{kPageTokens} * kPanel, filled, outputs, size, true, to_next_page},
        count, layer.head_stride / kPanel);
  }

  for (int q = 0; q < count; ++q) {
    float* out = task.out.row<float>(token_of(q)) + head_of(q) * size;
    for (int d = 0; d < size; d += kLanes) store(out + d, load(outputs + q * size + d) / softmax[q].total);
  }
}

inline void attend(const AttentionTask& task) {
  with_storage(task.layer->cache_type, [&]<class Stored>(Stored) { attend_stored<Stored>(task); });
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
