#pragma once

// Routing for layers of experts. A step's tokens are copied once for each expert that they choose, into slots that are
// sorted by expert, so that an expert's weights are read once for all of its tokens, and not at all without any.

#include <cmath>
#include <cstdint>
#include <cstring>

#include "backend/op_kinds.hpp"
#include "backend/step.hpp"
#include "core/rows.hpp"

namespace shardwise {

SHARDWISE_SHARED float logistic(float value) { return 1 / (1 + expf(-value)); }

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
  int rows = 0;           // The most in one.
  bool are_used = false;  // An earlier product has had them, so this one may read them ahead.
};

/// `experts` and `slots` are [tokens, top_k], with a token's favourite first.
struct Choices {
  int top_k = 0;
  int32_t* experts = nullptr;
  int32_t* slots = nullptr;
  float* weights = nullptr;  // [tokens, terms]
  bool has_extra = false;    // A token has one more term: its shared expert, or its experts' weighted biases.
  bool apart = false;        // Terms are not weighed and added, but each gets a row.

  SHARDWISE_SHARED int terms() const { return top_k + (has_extra ? 1 : 0); }

  /// What a row of the combined results stands for.
  SHARDWISE_SHARED int token_of(int row) const { return apart ? row / terms() : row; }
  SHARDWISE_SHARED Range terms_of(int row) const {
    return apart ? Range{row % terms(), row % terms() + 1} : Range{0, terms()};
  }
};

inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxExpertGroups = 32;

/// From logits to choices and weights. See RouterSpec.
struct Router {
  RouterScore score = RouterScore::Softmax;
  float logit_scale = 1;  // Of a softmax.
  const float* choice_bias = nullptr;
  int groups = 1;
  int top_groups = 1;
  float epsilon = 0;
  float scale = 1;
  const float* expert_scales = nullptr;
  bool weighs_inputs = false;
  bool gates_shared = false;             // Its logit follows the experts'.
  const float* token_experts = nullptr;  // [vocabulary, top_k], if a token's id decides its choices.

  /// The score of a router that is no softmax.
  SHARDWISE_SHARED float own_score(float logit) const {
    constexpr float kLinearFrom = 20;  // Where softplus equals its argument in float32.
    return score == RouterScore::SqrtSoftplus ? sqrtf(logit > kLinearFrom ? logit : log1pf(expf(logit)))
                                              : logistic(logit);
  }

  SHARDWISE_SHARED bool limits_groups() const { return top_groups < groups; }

  /// A score before it is divided by the total. `largest` is the favourite's logit.
  SHARDWISE_SHARED float raw_score(float logit, float largest) const {
    return score == RouterScore::Softmax ? expf((logit - largest) * logit_scale) : own_score(logit);
  }

  SHARDWISE_SHARED float weight(float raw, float total, int expert) const {
    return raw / total * scale * (expert_scales != nullptr ? expert_scales[expert] : 1);
  }
};

struct Routing {
  Rows logits;  // float32 [tokens, experts]
  bool normalizes = false;
  Router router;
  Choices choices;
  ExpertTile* tiles = nullptr;     // Room for one a slot.
  const BatchRow* rows = nullptr;  // The step's.

  /// Under Router::token_experts.
  SHARDWISE_SHARED int32_t fixed_choice(int token, int choice) const {
    const float expert = router.token_experts[ptrdiff_t{rows[token].token} * choices.top_k + choice];
    return expert > 0 ? static_cast<int32_t>(fminf(expert, static_cast<float>(logits.width - 1))) : 0;
  }

  SHARDWISE_SHARED float extra_weight(int token) const {
    return router.gates_shared ? logistic(logits.row<float>(token)[logits.width]) : 1;
  }
};

/// Orders experts by their logits, with ties to the lowest id. NaN has a place too, so a choice is always an expert.
SHARDWISE_SHARED uint64_t rank_expert(float logit, int expert) {
  uint32_t bits = 0;
  memcpy(&bits, &logit, sizeof(bits));
  return uint64_t{bits >> 31 != 0 ? ~bits : bits | 1U << 31} << 32 | static_cast<uint32_t>(INT32_MAX - expert);
}

SHARDWISE_SHARED int expert_of(uint64_t rank) { return INT32_MAX - static_cast<int32_t>(rank); }

}  // namespace shardwise
