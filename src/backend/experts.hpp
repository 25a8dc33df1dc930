#pragma once

// Routing for layers of experts. A step's tokens are copied once for each expert that they choose, into slots that are
// sorted by expert, so that an expert's weights are read once for all of its tokens, and not at all without any.

#include <cstdint>
#include <cstring>

#include "core/rows.hpp"

namespace shardwise {

/// Neighbouring slots of one expert.
struct ExpertTile {
  int32_t expert = 0;
  int32_t first = 0;
  int32_t count = 0;
};

/// A list in the back end's memory. Only the back end knows how much of it is in use; the other tiles are empty.
struct ExpertTiles {
  const ExpertTile* tiles = nullptr;
  int count = 0;
  int rows = 0;  // The most in one.
};

/// The arrays are [tokens, top_k], with a token's likeliest expert first.
struct Choices {
  int top_k = 0;
  int32_t* experts = nullptr;
  int32_t* slots = nullptr;
  float* weights = nullptr;

  /// Each choice as a token of its own, without its weight.
  Choices one_by_one() const { return {.top_k = 1, .experts = experts, .slots = slots}; }
};

struct Routing {
  Rows logits;  // float32 [tokens, experts]
  bool normalizes = false;
  Choices choices;
  ExpertTile* tiles = nullptr;  // Room for one a slot.
};

/// Orders experts by their logits, with ties to the lowest id. NaN has a place too, so a choice is always an expert.
SHARDWISE_SHARED uint64_t rank_expert(float logit, int expert) {
  uint32_t bits = 0;
  memcpy(&bits, &logit, sizeof(bits));
  return uint64_t{bits >> 31 != 0 ? ~bits : bits | 1U << 31} << 32 | static_cast<uint32_t>(INT32_MAX - expert);
}

SHARDWISE_SHARED int expert_of(uint64_t rank) { return INT32_MAX - static_cast<int32_t>(rank); }

}  // namespace shardwise
