#include "cpu/experts.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

namespace shardwise::cpu {
namespace {

/// The sum of the two largest of at least two values.
float best_two(const float* values, int count) {
  float best = max_of(values[0], values[1]);
  float second = min_of(values[0], values[1]);
  for (int i = 2; i < count; ++i) {
    second = max_of(second, min_of(best, values[i]));
    best = max_of(best, values[i]);
  }
  return best + second;
}

/// What experts and groups are chosen by.
float preference(const Router& router, float logit, int expert) {
  if (router.choice_bias != nullptr) return router.own_score(logit) + router.choice_bias[expert];
  return router.limits_groups() ? router.own_score(logit) : logit;
}

/// Leaves the experts of all but the best groups no chance.
void mask_groups(const Router& router, std::span<float> preferences) {
  const size_t size = preferences.size() / router.groups;
  uint64_t ranks[kMaxExpertGroups];
  for (int group = 0; group < router.groups; ++group)
    ranks[group] = rank_expert(best_two(&preferences[group * size], static_cast<int>(size)), group);
  std::sort(ranks, ranks + router.groups, std::greater{});
  for (int place = router.top_groups; place < router.groups; ++place)
    std::ranges::fill(preferences.subspan(expert_of(ranks[place]) * size, size), -INFINITY);
}

void add_scaled(const float* from, float scale, std::span<float> to) {
  for (size_t i = 0; i < to.size(); ++i) to[i] += scale * from[i];
}

}  // namespace

void choose_experts(const Routing& routing, int token, float* scratch) {
  const Router& router = routing.router;
  const Choices& choices = routing.choices;
  const std::span logits(routing.logits.row<float>(token), routing.logits.width);
  const std::span preferences(scratch, logits.size());
  for (int expert = 0; expert < std::ssize(logits); ++expert)
    preferences[expert] = preference(router, logits[expert], expert);
  if (router.limits_groups()) mask_groups(router, preferences);
  const std::span experts(choices.experts + ptrdiff_t{token} * choices.top_k, choices.top_k);
  uint64_t above = UINT64_MAX;
  for (int32_t& choice : experts) {
    uint64_t best = 0;
    for (int expert = 0; expert < std::ssize(logits); ++expert) {
      if (const uint64_t rank = rank_expert(preferences[expert], expert); rank < above) best = std::max(best, rank);
    }
    above = best;
    choice = expert_of(best);
  }

  for (int i = 0; router.token_experts != nullptr && i < choices.top_k; ++i)
    experts[i] = routing.fixed_choice(token, i);
  const auto score = [&](int expert) { return router.raw_score(logits[expert], logits[experts.front()]); };
  float total = router.epsilon;
  if (routing.normalizes) {
    for (const int32_t expert : experts) total += score(expert);
  } else if (router.score == RouterScore::Softmax) {
    for (int expert = 0; expert < std::ssize(logits); ++expert) total += score(expert);
  } else {
    total = 1;
  }
  float* weights = choices.weights + ptrdiff_t{token} * choices.terms();
  for (int i = 0; i < choices.top_k; ++i) weights[i] = router.weight(score(experts[i]), total, experts[i]);
  if (choices.has_extra) weights[choices.top_k] = routing.extra_weight(token);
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

void permute_pick(const Routing& routing, int pick, Rows in, Rows sorted) {
  const Choices& choices = routing.choices;
  const int token = pick / choices.top_k;
  const std::span to(sorted.row<float>(choices.slots[pick]), in.width);
  std::copy_n(in.row<float>(token), in.width, to.begin());
  if (!routing.router.weighs_inputs) return;
  const float weight = std::exchange(choices.weights[token * choices.terms() + pick % choices.top_k], 1.0F);
  for (float& value : to) value *= weight;
}

void combine_row(const Choices& choices, const ExpertResults& from, int part, int row, Rows to) {
  const int token = choices.token_of(row);
  const Range terms = choices.terms_of(row);
  const ptrdiff_t first = ptrdiff_t{token} * choices.top_k;
  const float* weights = choices.weights + ptrdiff_t{token} * choices.terms();
  const std::span out(to.row<float>(row), to.width);
  std::ranges::fill(out, 0.0F);
  for (int term = terms.begin; term < terms.end; ++term) {
    const float weight = choices.apart ? 1 : weights[term];
    if (term < choices.top_k) {
      add_scaled(from.routed.part(part).row<float>(choices.slots[first + term]), weight, out);
    } else if (from.shared.count > 0) {
      add_scaled(from.shared.part(part).row<float>(token), weight, out);
    } else if (from.biases != nullptr && part == 0) {
      const auto* biases = reinterpret_cast<const float*>(from.biases);
      for (int i = 0; i < choices.top_k; ++i)
        add_scaled(biases + choices.experts[first + i] * out.size(), weights[i], out);
    }
  }
}

}  // namespace shardwise::cpu
