#include "runtime/card_budget.hpp"

#include <algorithm>

#include "cache/cache_manager.hpp"
#include "model/weight_placement.hpp"

namespace shardwise {
namespace {

constexpr int kUsualLength = 8192;  // The cache has room for a sequence of so many tokens.
constexpr int kUsualBatch = 64;     // And the workspace for the logits of so many.

size_t workspace_for(const ModelSpec& spec, const ShardPlan& plan, int rank, const Requirements& needed, Setup setup,
                     int step_tokens) {
  setup.step_tokens = step_tokens;
  setup.batch = std::max(setup.batch, kUsualBatch);
  setup.length = std::max(setup.length, std::min(spec.context, kUsualLength));
  return estimate_rank(spec, plan, rank, needed, setup).workspace;
}

size_t cache_for(const Requirements& needed, int step_tokens, int batch, int length) {
  const CacheGroups groups{needed.cache.windows, step_tokens, needed.cache.state_pages};
  return groups.pages_for(length) * batch * needed.cache.page_bytes;
}

/// A band holds at least two tiles of rows, with their scales.
size_t band_bytes_for(const Requirements& needed, size_t wanted) {
  size_t least = 0;
  size_t most = 0;
  for (const DeclaredWeight& weight : needed.weights) {
    if (!weight.is_offloaded()) continue;
    least = std::max(least, weight.matrix().row_bytes() * 4 * kTile);
    most = std::max(most, 2 * weight.bytes());
  }
  return std::max(least, std::min(wanted, most));
}

}  // namespace

// A step that streams costs one transfer of the host's weights whatever its size, so steps are as large as can be.
std::optional<CardBudget> budget_card(const ModelSpec& spec, const ShardPlan& plan, int rank, Requirements& needed,
                                      Setup setup, size_t free) {
  constexpr size_t kMostBandBytes = 128 << 20;
  constexpr int kLeastStepTokens = 256;
  if (!setup.may_offload()) return std::nullopt;
  const size_t band_bytes = setup.forced ? setup.forced->band_bytes : std::min(free / 128, kMostBandBytes);
  const auto workspace = [&](int tokens) { return workspace_for(spec, plan, rank, needed, setup, tokens); };
  const auto least_cache = [&](int tokens) {
    const size_t usual = std::min(cache_for(needed, tokens, 1, std::min(spec.context, kUsualLength)), free / 4);
    return setup.kv_cache_bytes.value_or(std::max(usual, cache_for(needed, tokens, setup.batch, setup.length)));
  };
  const size_t headroom = free / 32;
  const int usual_tokens = traits_of(setup).max_batched_tokens;
  const size_t beside = std::max(workspace(usual_tokens) + headroom, least_cache(usual_tokens) / 9);
  if (!setup.forced && needed.device_bytes() + least_cache(usual_tokens) + beside <= free) return std::nullopt;

  needed.scratch.band_bytes = band_bytes;
  CardBudget budget{.step_tokens = workspace(4 * usual_tokens) <= free / 16 ? 4 * usual_tokens : 2 * usual_tokens};
  while (budget.step_tokens > kLeastStepTokens && workspace(budget.step_tokens) > free / 3) budget.step_tokens /= 2;
  budget.working = workspace(budget.step_tokens) + headroom;
  const size_t for_batches = needed.cache.page_bytes > 0 ? free / 10 : 0;
  budget.kv_cache = setup.kv_cache_bytes.value_or(std::max(least_cache(budget.step_tokens), for_batches));
  place_weights(needed,
                setup.forced ? setup.forced->weight_bytes : free - std::min(free, budget.working + budget.kv_cache));
  needed.scratch.band_bytes = band_bytes_for(needed, band_bytes);
  return budget;
}

}  // namespace shardwise
