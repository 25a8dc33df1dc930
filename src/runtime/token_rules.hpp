#pragma once

#include <cstdint>
#include <vector>

namespace shardwise {

/// Added to the logit of the last of `tokens` wherever the others have just been seen. Minus infinity bans it.
struct SequenceBias {
  std::vector<int32_t> tokens;
  float bias = 0;

  template <class Self, class Visit>
  static void visit_fields(Self& entry, Visit& visit) {
    visit(entry.tokens, entry.bias);
  }
};

/// Which tokens are banned, biased or forced where, with the meanings of transformers' logits processors. The requests
/// of one call share them.
struct TokenRules {
  std::vector<SequenceBias> sequence_bias;  // Sorted by their last tokens.
  int no_repeat_ngram_size = 0;
  std::vector<int32_t> suppressed;
  std::vector<int32_t> begin_suppressed;  // Banned for the first new token that is not forced.

  // One of these is taken, whatever is banned: the first when greedy, else any with equal chances.
  std::vector<int32_t> forced_first;  // After a prompt of one token.
  std::vector<int32_t> forced_last;   // At the length limit.

  /// Puts the lists in the order that sampling needs, and makes an infinite bias a large one.
  void normalize();

  /// Throws if an id is outside the vocabulary.
  void validate(int vocabulary) const;

  template <class Self, class Visit>
  static void visit_fields(Self& rules, Visit& visit) {
    visit(rules.sequence_bias, rules.no_repeat_ngram_size, rules.suppressed, rules.begin_suppressed, rules.forced_first,
          rules.forced_last);
  }
};

}  // namespace shardwise
