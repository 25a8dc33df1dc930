#include "cpu/experts.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

namespace shardwise::cpu {

void choose_experts(const Routing& routing, int token) {
  const std::span logits(routing.logits.row<float>(token), routing.logits.width);
  const ptrdiff_t first = ptrdiff_t{token} * routing.choices.top_k;
  const std::span experts(routing.choices.experts + first, routing.choices.top_k);
  uint64_t above = UINT64_MAX;
  for (int32_t& choice : experts) {
    uint64_t best = 0;
    for (int expert = 0; expert < std::ssize(logits); ++expert) {
      if (const uint64_t rank = rank_expert(logits[expert], expert); rank < above) best = std::max(best, rank);
    }
    above = best;
    choice = expert_of(best);
  }
  const auto weight = [&](int expert) { return std::exp(logits[expert] - logits[experts.front()]); };
  float total = 0;
  const int counted = routing.normalizes ? routing.choices.top_k : routing.logits.width;
  for (int i = 0; i < counted; ++i) total += weight(routing.normalizes ? experts[i] : i);
  for (int i = 0; i < std::ssize(experts); ++i) routing.choices.weights[first + i] = weight(experts[i]) / total;
}

ExpertTiles sort_choices(const Routing& routing, int tile_rows) {
  const int picks = routing.logits.count * routing.choices.top_k;
  std::vector<int32_t> next(routing.logits.width);
  for (int pick = 0; pick < picks; ++pick) ++next[routing.choices.experts[pick]];
  ExpertTiles list{routing.tiles, 0, tile_rows};
  for (int expert = 0, first = 0; expert < std::ssize(next); ++expert) {
    const int end = first + std::exchange(next[expert], first);
    for (; first < end; first += routing.tiles[list.count++].count)
      routing.tiles[list.count] = {expert, first, std::min(tile_rows, end - first)};
  }
  for (int pick = 0; pick < picks; ++pick) routing.choices.slots[pick] = next[routing.choices.experts[pick]]++;
  return list;
}

void combine_token(const Choices& choices, int token, Rows from, Rows to) {
  const int first = token * choices.top_k;
  auto* out = to.row<float>(token);
  if (choices.weights == nullptr) {
    std::copy_n(from.row<float>(choices.slots[first]), to.width, out);
    return;
  }
  std::fill_n(out, to.width, 0.0F);
  for (int pick = first; pick < first + choices.top_k; ++pick) {
    const float* slot = from.row<float>(choices.slots[pick]);
    const float weight = choices.weights[pick];
    for (int i = 0; i < to.width; ++i) out[i] += weight * slot[i];
  }
}

}  // namespace shardwise::cpu
