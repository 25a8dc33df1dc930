#include "runtime/token_rules.hpp"

#include <algorithm>
#include <cmath>

#include "core/errors.hpp"
#include "runtime/request.hpp"

namespace shardwise {

void TokenRules::normalize() {
  constexpr float kLargestBias = 1e30F;  // It outweighs any logit, and sums of it stay finite.
  for (SequenceBias& entry : sequence_bias) {
    if (entry.tokens.empty()) fail(ErrorKind::Input, "a biased sequence is empty; give at least one token");
    entry.bias = std::min(entry.bias, kLargestBias);
  }
  std::ranges::stable_sort(sequence_bias, {}, [](const SequenceBias& entry) { return entry.tokens.back(); });
  std::ranges::sort(forced_first);
  std::ranges::sort(forced_last);
}

void TokenRules::validate(int vocabulary) const {
  for (const SequenceBias& entry : sequence_bias) validate_ids(entry.tokens, "biased token", vocabulary);
  for (const auto* ids : {&suppressed, &begin_suppressed}) validate_ids(*ids, "suppressed token", vocabulary);
  for (const auto* ids : {&forced_first, &forced_last}) validate_ids(*ids, "forced token", vocabulary);
}

}  // namespace shardwise
