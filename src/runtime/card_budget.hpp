#pragma once

// How a rank that may offload shares its card among weights, the KV cache and the workspace.

#include <optional>

#include "runtime/footprint.hpp"

namespace shardwise {

/// What is kept beside the weights.
struct CardBudget {
  int step_tokens = 0;
  size_t kv_cache = 0;
  size_t working = 0;  // The workspace of such a step, and some headroom.

  /// The KV cache takes all that is left once the weights are loaded. On a card too small even for those that must
  /// stay, it gets a share.
  size_t cache_within(size_t free) const { return free - std::min(working, free / 4 * 3); }
};

/// Places the weights of `needed` for a rank that has `free` bytes. Nothing if the setup does not offload, or all fits.
std::optional<CardBudget> budget_card(const ModelSpec& spec, const ShardPlan& plan, int rank, Requirements& needed,
                                      Setup setup, size_t free);

}  // namespace shardwise
